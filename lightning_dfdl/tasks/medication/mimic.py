"""MIMIC-III's own tables. The large ones are read in chunks."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lightning_dfdl.errors import DataError
from lightning_dfdl.tables.chunks import read_chunks
from lightning_dfdl.tasks.medication.visits import Omissions, Visit, sex_of

TABLES = ("ADMISSIONS", "PATIENTS", "DIAGNOSES_ICD", "PRESCRIPTIONS")
CHUNK_ROWS = 200_000
_OLDEST = 90  # MIMIC moves the birth of anyone over 89 back by three centuries
_DATE = r"\d{4}-\d\d-\d\d.*|"


def _find(folder: Path, name: str) -> Path:
    files = {path.name.upper(): path for path in folder.iterdir()}
    if (path := files.get(f"{name}.CSV") or files.get(f"{name}.CSV.GZ")) is None:
        raise DataError(f"{folder} has no {name}.csv or {name}.csv.gz. It needs MIMIC-III's {', '.join(TABLES)}.")
    return path


def _rows(path: Path, columns: Sequence[str], date: str = "") -> Iterator[tuple[Any, ...]]:
    for chunk in read_chunks(path, columns, CHUNK_ROWS):
        if date and len(odd := chunk[date][~chunk[date].str.fullmatch(_DATE)]):
            raise DataError(
                f"{path}, row {odd.index[0] + 2}: {odd.iloc[0]!r} is not a date as MIMIC writes them. "
                "Use the file as it was published, since a spreadsheet rewrites dates and codes."
            )
        yield from zip(*(chunk[name].str.strip().tolist() for name in columns), strict=True)


def _first_day_drugs(path: Path, key: str, omitted: Omissions) -> dict[str, set[str]]:
    days: dict[str, str] = {}
    drugs: dict[str, set[str]] = {}
    for admission, start, drug in _rows(path, ["hadm_id", "startdate", key], date="startdate"):
        if not (day := start[:10]):
            omitted.add("prescriptions without a start date were left out")
        elif admission not in days or day < days[admission]:
            days[admission], drugs[admission] = day, {drug}
        elif day == days[admission]:
            drugs[admission].add(drug)
    return drugs


def _age(birth: str, time: str) -> float:
    return min(int(time[:4]) - int(birth[:4]) - (time[5:10] < birth[5:10]), _OLDEST) if birth and time else math.nan


def read_mimic(folder: Path, drug_key: str, omitted: Omissions) -> list[Visit]:
    """Return each admission with the drugs of its first day of prescriptions, as ``drug`` or ``ndc`` names them."""
    admissions, patients, diagnosed, prescribed = (_find(folder, name) for name in TABLES)
    people = {who: (sex_of(sex), born) for who, sex, born in _rows(patients, ["subject_id", "gender", "dob"], "dob")}
    diagnoses = defaultdict(list)
    for admission, code in _rows(diagnosed, ["hadm_id", "icd9_code"]):
        diagnoses[admission].append(code)
    drugs, visits = _first_day_drugs(prescribed, drug_key, omitted), []
    for patient, admission, time in _rows(admissions, ["subject_id", "hadm_id", "admittime"], "admittime"):
        sex, birth = people.get(patient, ("", ""))
        found = tuple(diagnoses.pop(admission, ())), tuple(sorted(drugs.pop(admission, ())))
        visits.append(Visit(patient, time, *found, _age(birth, time), sex))
    for admission in diagnoses.keys() | drugs.keys():
        omitted.add("admissions that ADMISSIONS does not list were left out", admission)
    return visits
