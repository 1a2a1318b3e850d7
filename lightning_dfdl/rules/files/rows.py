"""From the rows of a sheet to rules, and back."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any

from lightning_dfdl.errors import DataError, RuleError, suggest, suggester
from lightning_dfdl.frames.records import TEXT
from lightning_dfdl.rules.consequences import Consequence, Distribution, Unchanged, parts_of
from lightning_dfdl.rules.files.cells import MAX_RULES, Cells, read_reach
from lightning_dfdl.rules.files.counterfactual import default_generator, generator_text, read_generator
from lightning_dfdl.rules.files.decision_tables import condition_columns
from lightning_dfdl.rules.files.labels import Labels
from lightning_dfdl.rules.files.notes import question_notes
from lightning_dfdl.rules.files.syntax import Word, number, number_text
from lightning_dfdl.rules.files.then import ThenReader, then_text
from lightning_dfdl.rules.files.when import WhenReader
from lightning_dfdl.rules.files.when_text import WhenWriter, exception_of
from lightning_dfdl.rules.matchers import Always, And, Matcher, Not, OneOf, Or, leaves
from lightning_dfdl.rules.rule import LEVELS, MUST_TARGET, Rule, default_reach, parts, swept
from lightning_dfdl.tables.sheet import Sheet, key

COLUMNS = ("name", "when", "unless", "then", "level", "target", "counterfactual", "source", "applies_to", "enabled")
MAX_CELL, MAX_CELL_WITH_LISTS = 10_000, 1_000_000
_LISTED = re.compile(r', (?:"[^"]*"|[^\s",]+)(?=,|\Z)')
_FAILED: Any = object()


def read_rows(sheet: Sheet, labels: Labels, columns: Sequence[str] | None) -> list[Rule]:
    """Return the rules of a sheet, and note its problems in it. With ``columns``, a field must be one of them."""
    reader = _Reader(sheet, labels, columns)
    rows = reader.cells.rows()
    if len(rows) > MAX_RULES:
        raise DataError(f"{sheet.path} has more than the limit of {MAX_RULES:,} rules. Split it.")
    for row in rows:
        for place, cell in enumerate(sheet.rows[row]):
            if len(cell) > MAX_CELL and _is_too_long(cell):
                sheet.report(row, place, f"It is longer than the limit of {MAX_CELL:,} characters. Split the rule.")
                return []
    question_notes(reader.cells)
    return [rule for row, name in zip(rows, reader.names(rows), strict=True) if (rule := reader.rule(row, name))]


def _is_too_long(cell: str) -> bool:
    """A long list of words or codes is quick to read, so its items count only towards the larger limit."""
    return len(cell) > MAX_CELL_WITH_LISTS or len(_LISTED.sub("", cell)) > MAX_CELL


def _column_check(columns: Sequence[str]) -> Callable[[str], None]:
    known, nearest = set(map(key, columns)), suggester(columns)

    def check(name: str) -> None:
        if key(name) not in known and name != TEXT:
            raise RuleError(f"The data has no column {name[:60]!r}. {nearest(name[:60])}")

    return check


class _Reader:
    def __init__(self, sheet: Sheet, labels: Labels, columns: Sequence[str] | None) -> None:
        self._conditions, self._labels, self._comma = condition_columns(sheet), labels, sheet.decimal_comma
        self.cells = Cells(sheet, [*COLUMNS, *(column.name for column in self._conditions)])
        self._when = WhenReader(decimal_comma=self._comma, check=None if columns is None else _column_check(columns))
        self._then = ThenReader(labels, self._when.field, decimal_comma=self._comma)
        self._consequences = cache(self._read_then)
        self._uncalculated = "formula" in sheet.typed.values()  # such a cell looks empty

    def names(self, rows: Sequence[int]) -> list[str]:
        """A rule without a name gets one from its content, so that it outlives sorting and new rows."""
        cells, first, counts = self.cells, dict[str, int](), Counter[str]()
        names = [cells.text(row, "name") for row in rows]
        for row, name in zip(rows, names, strict=True):
            if name and first.setdefault(name, row) != row:
                message = f"{cells.place(first[name]).capitalize()} has this name too. Give each row its own."
                cells.report(row, "name", message)
        for place, row in enumerate(rows):
            if names[place]:
                continue
            when, then = self._stated(row), cells.text(row, "then")
            if not when and place and cells.text(rows[place - 1], "when") and cells.text(rows[place - 1], "name"):
                message = (
                    "It has no name and no condition, so it applies to every row. If that is meant, write `always`."
                )
                cells.report(row, "when", message, doubt=True)
            stem = " ".join((f"{when[:200]}: {then[:200]}" if when else then[:200]).split())[:80].strip() or "rule"
            while not names[place] or names[place] in first:
                counts[stem] += 1
                names[place] = f"{stem} ({counts[stem]})" if counts[stem] > 1 else stem
            first[names[place]] = row
        return names

    def _stated(self, row: int) -> str:
        texts = (own.condition(self.cells.text(row, own.name)) for own in self._conditions if not own.exception)
        return " and ".join(filter(None, texts))

    def _condition(self, row: int, *, exception: bool) -> Any:
        """Return what a row's cells say together: all those under ``when``, or any of those under ``unless``."""
        found = [
            self._read(row, own.name, lambda cell: (text := own.checked(cell)) and self._when.read(text))  # noqa: B023
            for own in self._conditions
            if own.exception == exception
        ]
        if any(part is _FAILED for part in found):
            return _FAILED
        parts = [part for part in found if isinstance(part, Matcher)]
        return reduce(lambda a, b: (Or if exception else And)((a, b)), parts) if parts else None

    def _read(self, row: int, name: str, parse: Callable[[str], Any], default: Any = None) -> Any:
        text = self.cells.text(row, name)
        if not text and not self._uncalculated:
            return default
        return self.cells.attempt(row, name, lambda: parse(text) if text else default, failed=_FAILED)

    def _read_then(self, text: str) -> tuple[Any, tuple[Consequence, ...]]:
        then = self._then.read(text)
        if problems := self._labels.problems_of(found := parts_of(then)):
            raise RuleError(" ".join(problems))
        return then, found

    def _target(self, text: str) -> float:
        value = number(Word(text, 0), decimal_comma="," in text)
        if not 0 < value <= 1:
            hint = f"Did you mean {text}%?" if 1 < value <= 100 and "%" not in text else "Write one such as 99%."
            raise RuleError(f"{text} is not a share of the rows. {hint}")
        return value

    def rule(self, row: int, name: str) -> Rule | None:
        cells = self.cells
        when, unless = self._condition(row, exception=False), self._condition(row, exception=True)
        said, reach = self._read(row, "then", self._consequences), self._read(row, "applies_to", read_reach)
        level, target = self._read(row, "level", _level, "should"), self._read(row, "target", self._target)
        if said is None:
            cells.report(row, "then", "It is empty. Write what follows, such as a label, or never and a label.")
        if when is _FAILED or unless is _FAILED:
            return None
        if unless is not None:
            when = Not(unless) if when is None else And((when, Not(unless)))
        when = Always() if when is None else when
        generator = self._read(
            row, "counterfactual", lambda text: read_generator(text, when, self._when, decimal_comma=self._comma)
        )
        if said is None or any(value is _FAILED for value in (said, reach, level, target, generator)):
            return None
        then, found = said
        if not cells.text(row, "counterfactual"):
            generator = default_generator(when, found, level)
            if any(isinstance(part, Unchanged) for part in found) and (generator is None or _fixes_every_value(when)):
                cells.report(row, "counterfactual", "Say what must not change the answer, as in 'set sex: F, M'.")
                return None
        if (level == "must" or target is not None) and any(isinstance(part, Distribution) for part in found):
            message = "No single row can break a rule that shares out probabilities. Write it as 'X at least 70%'."
            cells.report(row, "level" if level == "must" else "target", message)
            return None
        try:
            return Rule(name, when, then, generator, applies_to=reach, level=level, target=target, **cells.remarks(row))
        except RuleError as error:
            blamed = "target" if level == "hint" and target is not None else "counterfactual" if generator else "then"
            cells.report(row, blamed, str(error).removeprefix(f"Rule {name!r}: "))
            return None


def _level(text: str) -> str:
    if text.casefold() not in LEVELS:
        raise RuleError(f"{text[:60]!r} is no level. {suggest(text[:60], LEVELS)}")
    return text.casefold()


def _fixes_every_value(when: Any) -> bool:
    return all(isinstance(leaf, OneOf) and len(leaf.values) == 1 for leaf in leaves(when))


def row_of(rule: Rule, *, regression: bool) -> dict[str, str]:
    """Return a rule's cells, without its source and notes."""
    (when, unless), writer = exception_of(rule.when), WhenWriter()
    default = default_generator(rule.when, parts(rule), rule.level)
    invariant = any(isinstance(part, Unchanged) for part in parts(rule))
    implied = swept(rule) or (not invariant and rule.counterfactual == default)
    usual = MUST_TARGET if rule.level == "must" else None
    row = {
        "name": rule.name,
        "when": "" if type(when) is Always and unless is None else writer.text(when),
        "unless": "" if unless is None else writer.text(unless),
        "then": then_text(rule.then, regression=regression),
        "level": "" if rule.level == "should" else rule.level,
        "target": "" if rule.target is None or rule.target == usual else number_text(rule.target, percent=True),
        "counterfactual": "" if implied else generator_text(rule.counterfactual, rule.when),
    }
    if any(map(_is_too_long, [*row.values(), rule.source, *map(str, rule.notes.values())])):
        raise RuleError(f"a cell would be longer than the limit of {MAX_CELL:,} characters")
    return row | ({} if rule.applies_to == default_reach(rule.counterfactual) else {"applies_to": str(rule.applies_to)})
