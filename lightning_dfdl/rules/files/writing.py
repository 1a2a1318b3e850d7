"""Writing a rule file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from lightning_dfdl._files import StrPath
from lightning_dfdl.errors import DataError, RuleError
from lightning_dfdl.rules.files.generators import VERBS
from lightning_dfdl.rules.files.notes import is_reserved
from lightning_dfdl.rules.files.rows import COLUMNS, row_of
from lightning_dfdl.rules.files.table import DOCUMENTS, SUFFIXES, VERSION
from lightning_dfdl.rules.rule import LEVELS, Rule
from lightning_dfdl.tables.delimited import write_delimited
from lightning_dfdl.tables.documents import write_document

_MENUS = {"level": LEVELS, "counterfactual": ("satisfy", *VERBS[:-1])}


def _row(rule: Rule, regression: bool) -> dict[str, str]:
    try:
        if rule.where is not None:
            raise RuleError("its `where` is code")
        if clash := [name for name in rule.notes if is_reserved(name, COLUMNS)]:
            raise RuleError(f"its note {clash[0]!r} has the name of a column")
        return {**row_of(rule, regression=regression), "source": rule.source, **rule.notes}
    except RuleError as error:
        raise RuleError(f"Rule {rule.name!r} cannot be written to a file: {error}. Keep it in Python.") from None


def rows_of_rules(rules: Sequence[Rule], *, regression: bool = False) -> list[dict[str, str]]:
    """Return each rule's cells by column. A rule that needs code is refused."""
    return [_row(rule, regression) for rule in rules]


def write_rules(
    path: StrPath,
    rules: Sequence[Rule],
    *,
    regression: bool = False,
    further_sheets: Mapping[str, Sequence[Sequence[str]]] | None = None,
    menus: Mapping[str, Sequence[str]] | None = None,
) -> None:
    """Write rules in the kind of file that the suffix names. A workbook also gets ``further_sheets`` and ``menus``."""
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise DataError(f"{path} names no format of rule file. End it with one of: {', '.join(SUFFIXES)}.")
    rows, own = rows_of_rules(rules, regression=regression), COLUMNS
    used = dict.fromkeys(name for row in rows for name in row)
    columns = [*(name for name in own if name in used), *(name for name in used if name not in own)]
    table = [columns, *([str(row.get(name, "")) for name in columns] for row in rows)]
    if suffix in DOCUMENTS:
        entries = [
            {name: text for name, text in zip(columns, row, strict=True) if text or name not in own}
            for row in table[1:]
        ]
        write_document(path, {"version": VERSION, "rules": entries})
    elif suffix == ".xlsx":
        from lightning_dfdl.tables.workbook import write_workbook  # openpyxl takes a while to load

        write_workbook(path, {"rules": table, **(further_sheets or {})}, {**_MENUS, **(menus or {})}, VERSION)
    else:
        write_delimited(path, table, "\t" if suffix == ".tsv" else ",")


def write_upgraded(path: StrPath, rules: Sequence[Rule]) -> dict[str, str]:
    """Write rules of format 1 in format 2, and return the new name of each note that would have become a column."""
    notes = dict.fromkeys(name for rule in rules for name in rule.notes)
    renamed = {name: f"note on {name}" for name in notes if is_reserved(name, COLUMNS)}
    kept = [replace(rule, notes={renamed.get(name, name): text for name, text in rule.notes.items()}) for rule in rules]
    write_rules(path, kept)
    return renamed
