"""A plain table with one visit in each row."""

import math
import re

from lightning_dfdl._files import StrPath
from lightning_dfdl.errors import DataError
from lightning_dfdl.tables import Table
from lightning_dfdl.tables.cells import NO_NUMBER
from lightning_dfdl.tasks.medication.visits import Visit, listed, sex_of

_DIAGNOSES, _DRUGS = ("icd9", "diagnoses"), ("drugs", "drug_ids", "atc")
_PATIENT, _TIME = ("patient", "patient_id", "subject_id"), ("date", "year")


def _stated(text: str) -> str:
    return "" if text.casefold() in NO_NUMBER else text


def _time(text: str) -> str:
    if not re.fullmatch(r"\d{4}(-\d\d-\d\d([ T][\d:.]+)?)?|", text):
        raise DataError(f"{text!r} is not a year or a date. Write one such as 2009 or 2009-12-31.")
    return text.replace("T", " ")


def _drugs(text: str, *, are_names: bool) -> list[str]:
    return [name.strip() for name in re.split(r"[;|]", text) if name.strip()] if are_names else listed(text)


def read_visits(path: StrPath, *, drugs_are_names: bool = False) -> list[Visit]:
    """Return the rows as they are written. Without a patient, a row is a patient of its own.

    Names may hold spaces and commas, so only semicolons and bars divide them.
    """
    table = Table(path, [_DIAGNOSES, _DRUGS])
    columns = (
        table.column(_PATIENT, _stated),
        table.column(_TIME, lambda text: _time(_stated(text))),
        table.column(_DIAGNOSES, listed, codes=True),
        table.column(_DRUGS, lambda text: _drugs(text, are_names=drugs_are_names)),
        table.column("age", lambda text: table.number(text) if _stated(text) else math.nan),
        table.column(("sex", "gender"), lambda text: sex_of(_stated(text))),
    )
    table.check()
    if table.name(_PATIENT) and not table.name(_TIME):
        raise DataError(f"{path} names patients, and a history needs their visits' order. Add a column 'date'.")
    return [
        Visit(patient or f"row {row}", time, tuple(diagnoses), tuple(drugs), age, sex)
        for row, (patient, time, diagnoses, drugs, age, sex) in enumerate(zip(*columns, strict=True))
    ]
