"""Writing a rule file, in format 1 where that can hold the rules."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lightning_dfdl._files import StrPath
from lightning_dfdl.errors import DataError, RuleError
from lightning_dfdl.rules.files.format1.when import KINDS
from lightning_dfdl.rules.files.format1.writing import rows_of
from lightning_dfdl.rules.files.format2.rows import misspelt_condition, row_of
from lightning_dfdl.rules.files.generators import VERBS
from lightning_dfdl.rules.files.table import COLUMNS, DOCUMENTS, SUFFIXES
from lightning_dfdl.rules.rule import LEVELS, Rule
from lightning_dfdl.tables.delimited import write_delimited
from lightning_dfdl.tables.documents import write_document
from lightning_dfdl.tables.sheet import key

Rows = list[dict[str, str]]
_MENUS: dict[int, dict[str, Sequence[str]]] = {
    1: {"match": KINDS},
    2: {"level": LEVELS, "counterfactual": ("satisfy", *VERBS[:-1])},
}


def _rows(rules: Sequence[Rule], version: int, regression: bool) -> Rows:
    rows, reserved = [], {*map(key, COLUMNS[version]), "match"}
    for rule in rules:
        try:
            if rule.where is not None:
                raise RuleError("its `where` is code")
            if clash := [
                name for name in rule.notes if key(name) in reserved or (version > 1 and misspelt_condition(name))
            ]:
                raise RuleError(f"its note {clash[0]!r} has the name of a column")
            remarks = {"source": rule.source, **rule.notes}
            rows += rows_of(rule, remarks) if version == 1 else [row_of(rule, regression=regression) | remarks]
        except RuleError as error:
            raise RuleError(f"Rule {rule.name!r} cannot be written to a file: {error}. Keep it in Python.") from None
    return rows


def write_rules(
    path: StrPath,
    rules: Sequence[Rule],
    *,
    version: int | None = None,
    regression: bool = False,
    further_sheets: Mapping[str, Sequence[Sequence[str]]] | None = None,
    menus: Mapping[str, Sequence[str]] | None = None,
) -> None:
    """Write rules in the kind of file that the suffix names. A workbook also gets ``further_sheets`` and ``menus``."""
    suffix, rows = Path(path).suffix.lower(), None
    if suffix not in SUFFIXES:
        raise DataError(f"{path} names no format of rule file. End it with one of: {', '.join(SUFFIXES)}.")
    with suppress(RuleError):
        rows = None if version == 2 else _rows(rules, 1, regression)
    version, rows = (2, _rows(rules, 2, regression)) if rows is None else (1, rows)
    used, own = dict.fromkeys(name for row in rows for name in row), COLUMNS[version]
    columns = [*(name for name in own if name in used), *(name for name in used if name not in own)]
    table = [columns, *([str(row.get(name, "")) for name in columns] for row in rows)]
    if suffix in DOCUMENTS:
        entries = [
            {name: text for name, text in zip(columns, row, strict=True) if text or name not in own}
            for row in table[1:]
        ]
        write_document(path, {"version": version, "rules": entries})
    elif suffix == ".xlsx":
        from lightning_dfdl.tables.workbook import write_workbook  # openpyxl takes a while to load

        write_workbook(path, {"rules": table, **(further_sheets or {})}, {**_MENUS[version], **(menus or {})}, version)
    else:
        write_delimited(path, table, "\t" if suffix == ".tsv" else ",")


def write_upgraded(path: StrPath, rules: Sequence[Rule]) -> dict[str, str]:
    """Write rules of format 1 in format 2, and return the new name of each note that would have become a column."""
    notes = dict.fromkeys(name for rule in rules for name in rule.notes)
    reserved = set(map(key, COLUMNS[2]))
    renamed = {name: f"note on {name}" for name in notes if key(name) in reserved or misspelt_condition(name)}
    kept = [replace(rule, notes={renamed.get(name, name): text for name, text in rule.notes.items()}) for rule in rules]
    write_rules(path, kept, version=2)
    return renamed
