"""Visits: cleaning their codes, counting what is left out, and splitting them by patient."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_dfdl._files import StrPath
from lightning_dfdl.errors import DataError
from lightning_dfdl.tables import Table
from lightning_dfdl.tasks.medication import codes

Record = dict[str, Any]  # diagnoses, age, sex, and the history as (diagnoses, drugs) pairs
_SEXES = {"": "", "f": "F", "female": "F", "m": "M", "male": "M"}


@dataclass(frozen=True)
class Visit:
    """``time`` sorts a patient's visits as text. An unknown age is NaN, and an unknown sex is empty."""

    patient: str
    time: str
    diagnoses: tuple[str, ...]
    drugs: tuple[str, ...]
    age: float = math.nan
    sex: str = ""


class Omissions:
    """Counts all that could not be used, by reason."""

    def __init__(self) -> None:
        self.counts: dict[str, Counter[str]] = defaultdict(Counter)

    def add(self, reason: str, item: str = "") -> None:
        """Count one."""
        self.counts[reason][item] += 1

    def totals(self) -> dict[str, int]:
        """Return the count for each reason."""
        return {reason: items.total() for reason, items in self.counts.items()}

    def __str__(self) -> str:
        lines = []
        for reason, items in self.counts.items():
            commonest = ", ".join(f"{item!r} ({count:,})" for item, count in items.most_common(3) if item)
            lines.append(f"{items.total():,} {reason}" + (f", such as {commonest}" if commonest else ""))
        return "\n".join(lines)


def listed(text: str) -> list[str]:
    """Split a cell of codes."""
    return [item for item in re.split(r"[\s,;|]+", text) if item]


def sex_of(text: str) -> str:
    """Read a cell that says F or M, or nothing."""
    if text.casefold() not in _SEXES:
        raise DataError(f"{text!r} is not a sex. Write F or M, or leave it empty.")
    return _SEXES[text.casefold()]


@dataclass(frozen=True)
class DrugMap:
    """From the drugs of a data set to ATC codes. ``key`` is the column by which it knows them."""

    key: str
    classes: Mapping[str, Sequence[str]]

    @classmethod
    def read(cls, path: StrPath) -> "DrugMap":
        """Read a table with ``atc`` and one of ``drug_id``, ``ndc`` and ``drug``. Letter case does not count."""
        keys = ("drug_id", "ndc", "drug")
        table = Table(path, [keys, "atc"])
        classes: dict[str, list[str]] = defaultdict(list)
        drugs, cells = table.column(keys, str.casefold, codes=table.name(keys) == "ndc"), table.column("atc", listed)
        table.check()
        for drug, found in zip(drugs, cells, strict=True):
            classes[drug] += found
        return cls(str(table.name(keys)), dict(classes))


def cleaned(raw: Iterable[Visit], drug_map: DrugMap | None, omitted: Omissions) -> list[Visit]:
    """Return the visits that have a valid diagnosis and a drug with an ATC class, with the codes in one form."""
    visits = []
    for visit in raw:
        diagnoses, drugs = [], set()
        for text in visit.diagnoses:
            if (code := codes.icd9(text)) is None:
                omitted.add("diagnoses that are not ICD-9 codes were left out", text)
            elif code not in diagnoses:
                diagnoses.append(code)
        for drug in visit.drugs:
            stated = [drug] if drug_map is None else drug_map.classes.get(drug.strip().casefold(), ())
            if not (classes := {name for name in map(codes.drug_class, stated) if name}):
                omitted.add("drugs without an ATC class were left out", drug)
            drugs |= classes
        if diagnoses and drugs:
            visits.append(
                Visit(visit.patient, visit.time, tuple(diagnoses), tuple(sorted(drugs)), visit.age, visit.sex)
            )
        else:
            omitted.add("visits without a diagnosis or without a drug were left out")
    if not visits:
        raise DataError(
            f"No visit has both an ICD-9 diagnosis and a drug with an ATC class:\n{omitted}\n"
            "If the drugs are names or ids, give a --drug-map that knows them."
        )
    return visits


def split_by_patient(visits: Sequence[Visit], seed: int) -> tuple[list[Visit], list[Visit], list[Visit]]:
    """Return the visits of two thirds of the patients for training, and of a sixth each for validation and test."""
    patients = sorted({visit.patient for visit in visits})
    if len(patients) < 6:
        raise DataError(f"There are {len(patients)} usable patients, and a split needs 6. Give more data.")
    places = np.random.default_rng(seed).permutation(len(patients)) % 6
    part_of = dict(zip(patients, np.array([0, 0, 0, 0, 1, 2])[places].tolist(), strict=True))
    train, validation, test = ([visit for visit in visits if part_of[visit.patient] == part] for part in range(3))
    return train, validation, test


def _precedes(past: Visit, visit: Visit) -> bool:
    """Surely earlier. Two rows of one day, or one without a day, may be one visit with the same drugs."""
    return past.time < visit.time and not visit.time.startswith(past.time)


def as_samples(visits: Sequence[Visit], labels: Sequence[str]) -> list[tuple[Record, Any]]:
    """Return ``(record, target)`` pairs. A record holds the drugs of earlier visits, and never its own."""
    by_patient, places = defaultdict(list), {label: place for place, label in enumerate(labels)}
    for visit in visits:
        by_patient[visit.patient].append(visit)
    samples = []
    for visit in visits:
        history = [(past.diagnoses, past.drugs) for past in by_patient[visit.patient] if _precedes(past, visit)]
        target = np.zeros(len(labels), dtype=np.float32)
        target[[places[drug] for drug in visit.drugs]] = 1
        record = {"diagnoses": list(visit.diagnoses), "age": visit.age, "sex": visit.sex, "history": tuple(history)}
        samples.append((record, target))
    return samples
