"""From the rows of a rule file of format 1 to rules. A soft rule takes several rows."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from lightning_dfdl.errors import DataError, RuleError
from lightning_dfdl.migrations.sheet_1_cells import ThenReader, parse_field, parse_generator, parse_kind, parse_matcher
from lightning_dfdl.rules.consequences import SUM_TOLERANCE, AnyOf, Consequence, parts_of
from lightning_dfdl.rules.files.cells import MAX_RULES, Cells, looks_like_a_condition, read_reach
from lightning_dfdl.rules.files.labels import Labels
from lightning_dfdl.rules.files.notes import slip_of
from lightning_dfdl.rules.rule import Rule
from lightning_dfdl.tables.numbers import parse_number
from lightning_dfdl.tables.sheet import Sheet, key

COLUMNS = (
    "name",
    "field",
    "match",
    "value",
    "then",
    "probability",
    "counterfactual",
    "source",
    "applies_to",
    "enabled",
)
_SHARED = ("field", "match", "value", "counterfactual", "applies_to")  # stated once for all the rows of a rule


@dataclass
class _Group:
    name: str
    rows: list[int] = field(default_factory=list)
    stated: float = 0.0  # the sum of the probabilities that are written out


def read_rows(sheet: Sheet, labels: Labels) -> list[Rule]:
    """Return the rules of a sheet, and note its problems in it."""
    reader = _Reader(sheet, labels)
    return [rule for group in reader.groups() if (rule := reader.rule(group)) is not None]


class _Reader:
    def __init__(self, sheet: Sheet, labels: Labels) -> None:
        self.sheet, self._labels, self._then = sheet, labels, ThenReader(labels)
        self._cells = cells = Cells(sheet, COLUMNS)
        self._cell, self._report, self._attempt = cells.text, cells.report, cells.attempt
        for name, place in cells.notes.items():
            if near := slip_of(name, cells.unused):
                sheet.doubt("header", f"{name!r} is kept as a note. Did you mean {near!r}?")
            if (looks_like_a_condition(name) or key(name) in ("level", "target")) and cells.used(place):
                remedy = "To make it count, convert the file with `dfdl rules upgrade`."
                sheet.doubt("header", f"{name!r} is only a note in a sheet with a 'match' column. {remedy}")

    def _probability(self, row: int) -> float:
        text = self._cell(row, "probability")
        value = parse_number(text, decimal_comma="," in text) if text else 1.0
        if not 0 <= value <= 1:
            hint = f"Did you mean {text}%?" if 1 < value <= 100 and "%" not in text else "Write 0 to 1, or 0% to 100%."
            raise RuleError(f"{text} is not a probability. {hint}")
        return value

    def _continues(self, row: int, group: _Group) -> bool:
        """A row with no name belongs to the rule above if it is what remains of merged cells."""
        own = [(self._cell(row, name), self._cell(group.rows[0], name)) for name in ("field", "match", "value")]
        if not any(text for text, _ in own):
            return bool(self._cell(row, "then"))
        return 0 < group.stated < 1 - SUM_TOLERANCE and all(text in ("", above) for text, above in own)

    def groups(self) -> list[_Group]:
        groups: list[_Group] = []
        by_name: dict[str, _Group] = {}
        group = None
        for row in self._cells.rows():
            name = self._cell(row, "name")
            if name in by_name:
                group = by_name[name]
            elif name or group is None or not self._continues(row, group):
                groups.append(group := _Group(name))
                if name:
                    by_name[name] = group
                if len(groups) > MAX_RULES:
                    raise DataError(f"{self.sheet.path} has more than the limit of {MAX_RULES:,} rules. Split it.")
            group.rows.append(row)
            if self._cell(row, "probability"):
                group.stated += self._attempt(row, "probability", lambda: self._probability(row)) or 0.0  # noqa: B023
        self._name_the_rest(groups, set(by_name))
        return groups

    def _name_the_rest(self, groups: list[_Group], taken: set[str]) -> None:
        """Names come from the content, so that they outlive sorting and new rows."""
        counts: Counter[str] = Counter()
        for group in (group for group in groups if not group.name):
            field_name, match, value = (self._cell(group.rows[0], name) for name in ("field", "match", "value"))
            stem = " ".join(f"{field_name} {match.casefold()} {value[:200]}".split())[:60].strip()
            while not group.name or group.name in taken:
                counts[stem] += 1
                group.name = f"{stem} ({counts[stem]})" if counts[stem] > 1 else stem
            taken.add(group.name)

    def _stating_row(self, group: _Group, name: str) -> int:
        """Return the row of a rule that fills a shared cell, and note those that say otherwise."""
        filled = [row for row in group.rows if self._cell(row, name)] or group.rows[:1]
        fold = str.casefold if name in ("match", "applies_to") else str
        for row in filled[1:]:
            if fold(self._cell(row, name)) != fold(self._cell(filled[0], name)):
                first = self._cells.place(filled[0])
                self._report(
                    row, name, f"It differs from {first}, which has the same name. Make them equal, or rename one."
                )
        return filled[0]

    def _matcher(self, rows: dict[str, int]) -> Any:
        kind = self._attempt(rows["match"], "match", lambda: parse_kind(self._cell(rows["match"], "match")))
        where = self._attempt(rows["field"], "field", lambda: parse_field(self._cell(rows["field"], "field")))
        value, comma = self._cells.raw(rows["value"], "value"), self.sheet.decimal_comma
        if kind is None:
            return None
        if kind == "regex" and value.strip() and value != value.strip():
            self._report(
                rows["value"],
                "value",
                "The space at its start or end is part of the regex. Remove it, or write [ ].",
                doubt=True,
            )
        return self._attempt(
            rows["value"], "value", lambda: parse_matcher(kind, value, where, decimal_comma=comma), textual=True
        )

    def _consequences(self, group: _Group) -> Any:
        """Rows that name one concept share out the probability. Any other row adds a consequence of its own."""
        shares: dict[str, float] = {}
        others: list[Consequence] = []
        before, last = len(self.sheet.problems), group.rows[0]
        for row in group.rows:
            parts = self._attempt(row, "then", lambda: self._then.parts(self._cell(row, "then")))  # noqa: B023
            probability = self._attempt(row, "probability", lambda: self._probability(row))  # noqa: B023
            if parts is None or probability is None:
                continue
            if len(parts) == 1 and isinstance(parts[0], AnyOf) and len(parts[0].concepts) == 1:
                if parts[0].concepts[0] in shares:
                    self._report(row, "then", "An earlier row of this rule names it too. Remove one of them.")
                shares[parts[0].concepts[0]], last = probability, row
            elif probability == 1:
                others += parts
            else:
                self._report(
                    row, "probability", "Only a row that names one label or concept takes a probability. Empty it."
                )
        if len(self.sheet.problems) > before:
            return None
        total = math.fsum(shares.values())
        if shares and abs(total - 1) > SUM_TOLERANCE:
            remedy = "Add a row of the same name for the rest" if total < 1 else "Lower them, or rename a row"
            self._report(
                last, "probability", f"The probabilities of {group.name!r} sum to {total:g}, not to 1. {remedy}."
            )
            return None
        then = [*([shares] if len(shares) > 1 else shares), *others]
        for problem in self._labels.problems_of(parts_of(then)):
            self._report(last, "then", problem)
        return then[0] if len(then) == 1 else then

    def rule(self, group: _Group) -> Rule | None:
        rows = {name: self._stating_row(group, name) for name in _SHARED}
        matcher, then = self._matcher(rows), self._consequences(group)
        reach = self._attempt(
            rows["applies_to"], "applies_to", lambda: read_reach(self._cell(rows["applies_to"], "applies_to"))
        )
        text, comma = self._cell(rows["counterfactual"], "counterfactual"), self.sheet.decimal_comma
        generator = self._attempt(
            rows["counterfactual"], "counterfactual", lambda: parse_generator(text, matcher, decimal_comma=comma)
        )
        if matcher is None or then is None:
            return None
        remarks = [{"source": found["source"], **found["notes"]} for found in map(self._cells.remarks, group.rows)]
        merged = {name: "; ".join(dict.fromkeys(filter(None, (row[name] for row in remarks)))) for name in remarks[0]}
        return Rule(group.name, matcher, then, generator, applies_to=reach, source=merged.pop("source"), notes=merged)
