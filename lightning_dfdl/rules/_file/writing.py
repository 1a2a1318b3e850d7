"""From rules to the rows of a rule file."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from lightning_dfdl._files import StrPath
from lightning_dfdl.errors import DataError, RuleError
from lightning_dfdl.rules._file.counterfactual import generator_text
from lightning_dfdl.rules._file.table import COLUMNS, DOCUMENTS, SUFFIXES, VERSION
from lightning_dfdl.rules._file.then import label_text, then_text
from lightning_dfdl.rules._file.when import KINDS, matcher_cells
from lightning_dfdl.rules.consequences import AnyOf, Distribution
from lightning_dfdl.rules.rule import Rule, default_reach, parts
from lightning_dfdl.tables.delimited import write_delimited
from lightning_dfdl.tables.documents import write_document
from lightning_dfdl.tables.sheet import key


def _outcomes(rule: Rule) -> dict[str, str]:
    """Return the ``then`` and ``probability`` of each of a rule's rows."""
    soft = [part for part in parts(rule) if isinstance(part, Distribution)]
    hard = [part for part in parts(rule) if not isinstance(part, Distribution)]
    if len(soft) > 1 or (soft and len(hard) == 1 and isinstance(hard[0], AnyOf) and len(hard[0].concepts) == 1):
        raise RuleError("it shares out a probability twice, and rows of one name do so once")
    rows: dict[str, str] = {}
    for part in soft:
        stated = next(
            then
            for then in (rule.then if isinstance(rule.then, Sequence) else [rule.then])
            if isinstance(then, Mapping)
        )
        rows |= {label_text(name): repr(float(p)) for name, p in zip(part.concepts, stated.values(), strict=True)}
    as_read = [then for then in vars(rule).get("_rows", ()) if then not in rows]
    return rows | dict.fromkeys(as_read or ([then_text(hard)] if hard else []), "")


def _rows(rule: Rule) -> list[dict[str, str]]:
    try:
        if clash := [name for name in rule.notes if key(name) in map(key, COLUMNS)]:
            raise RuleError(f"its note {clash[0]!r} has the name of a column")
        shared = {
            "name": rule.name,
            **matcher_cells(rule.when),
            "counterfactual": generator_text(rule.counterfactual, rule.when),
        }
        outcomes = _outcomes(rule)
    except RuleError as error:
        raise RuleError(f"Rule {rule.name!r} cannot be written to a file: {error}. Keep it in Python.") from None
    if rule.applies_to != default_reach(rule.counterfactual):
        shared["applies_to"] = str(rule.applies_to)
    remarks = {"source": rule.source, **rule.notes}
    return [
        {**shared, "then": then, "probability": probability, **vars(rule).get("_rows", {}).get(then, remarks)}
        for then, probability in outcomes.items()
    ]


def write_rules(
    path: StrPath, rules: Sequence[Rule], further_sheets: Mapping[str, Sequence[Sequence[str]]] | None = None
) -> None:
    """Write rules in the format that the suffix names."""
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise DataError(f"{path} names no format of rule file. End it with one of: {', '.join(SUFFIXES)}.")
    rows = [row for rule in rules for row in _rows(rule)]
    used = dict.fromkeys(name for row in rows for name in row)
    columns = [*(name for name in COLUMNS if name in used), *(name for name in used if name not in COLUMNS)]
    table = [columns, *([str(row.get(name, "")) for name in columns] for row in rows)]
    if suffix in DOCUMENTS:
        entries = [
            {name: text for name, text in zip(columns, row, strict=True) if text or name not in COLUMNS}
            for row in table[1:]
        ]
        write_document(path, {"version": VERSION, "rules": entries})
    elif suffix == ".xlsx":
        from lightning_dfdl.tables.workbook import write_workbook  # openpyxl takes a while to load

        write_workbook(path, {"rules": table, **(further_sheets or {})}, {"match": KINDS}, VERSION)
    else:
        write_delimited(path, table, "\t" if suffix == ".tsv" else ",")
