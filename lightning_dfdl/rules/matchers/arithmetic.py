"""Sums and products of columns, which keep track of how far rounding may have moved them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from typing import NamedTuple

from lightning_dfdl.errors import RuleError
from lightning_dfdl.frames import Field
from lightning_dfdl.frames.cells import duration_of, kind_of, time_of
from lightning_dfdl.frames.column import Array
from lightning_dfdl.rules.matchers.base import Style

ROUNDING = 2.0**-52
_KINDS = {
    ("number", "+-*/", "number"): "number",
    ("duration", "+-", "duration"): "duration",
    ("time", "+-", "duration"): "time",
    ("duration", "+", "time"): "time",
    ("time", "-", "time"): "duration",
    ("duration", "*/", "number"): "duration",
    ("number", "*", "duration"): "duration",
    ("duration", "/", "duration"): "number",
}
NAMES = {"number": "a number", "time": "a date", "duration": "a duration"}


class Amount(NamedTuple):
    """Values, and the most by which each may differ from the decimal that was meant."""

    values: Array
    error: Array = 0.0


class Expression:
    """One side of a comparison."""

    def parts(self) -> "Iterator[Expression]":
        """Yield it and all that it is made of."""
        yield self

    def amount(self, cells: Mapping[Field, Amount], constant: Callable[[float], Array]) -> Amount:
        """Return its value, given its fields' amounts and the maker of their kind of array."""
        raise NotImplementedError

    def kind(self, kinds: Mapping[Field, str | None]) -> str | None:
        """Return whether it is a ``number``, a ``time`` or a ``duration``, or ``None`` if its cells do not show it."""
        raise NotImplementedError

    def degree(self, field: Field) -> int:
        """Return 0 if it does not read a field, 1 if it is a straight line in it, and more if not."""
        return 0

    def text(self, style: Style) -> str:
        """Return it as it is written."""
        raise NotImplementedError


@dataclass(frozen=True)
class Cell(Expression):
    """A column."""

    field: Field

    def amount(self, cells: Mapping[Field, Amount], constant: Callable[[float], Array]) -> Amount:
        return cells[self.field]

    def kind(self, kinds: Mapping[Field, str | None]) -> str | None:
        return kinds[self.field]

    def degree(self, field: Field) -> int:
        return int(field == self.field)

    def text(self, style: Style) -> str:
        return style.field(self.field)


@dataclass(frozen=True)
class Constant(Expression):
    """A number, a duration or a date."""

    value: float | timedelta | date

    def amount(self, cells: Mapping[Field, Amount], constant: Callable[[float], Array]) -> Amount:
        value = self.value
        number = (
            duration_of(value)
            if isinstance(value, timedelta)
            else time_of(value)[0]
            if isinstance(value, date)
            else value
        )
        return Amount(constant(number), constant(abs(number) * ROUNDING * (number % 1 != 0)))

    def kind(self, kinds: Mapping[Field, str | None]) -> str | None:
        return kind_of(self.value)

    def text(self, style: Style) -> str:
        return style.bound(self.value)


@dataclass(frozen=True)
class Operation(Expression):
    """``left + right``, and likewise with ``-``, ``*`` and ``/``. Division by zero has no value."""

    left: Expression
    op: str
    right: Expression

    def parts(self) -> Iterator[Expression]:
        yield from (self, *self.left.parts(), *self.right.parts())

    def amount(self, cells: Mapping[Field, Amount], constant: Callable[[float], Array]) -> Amount:
        (left, of_left), (right, of_right) = (side.amount(cells, constant) for side in (self.left, self.right))
        left = left * constant(1.0)  # whole numbers could overflow
        if self.op in "+-":
            values, error = left + right if self.op == "+" else left - right, of_left + of_right
        elif self.op == "*":
            values, error = left * right, abs(left) * of_right + abs(right) * of_left
        elif isinstance(right, int | float) and not right:
            raise RuleError("It divides by zero in every row. Correct the divisor.")
        else:
            values = left / right + constant(0.0) / right  # the second is NaN where the divisor is 0
            error = (of_left + abs(values) * of_right) / abs(right)
        return Amount(values, error + abs(values) * constant(ROUNDING))

    def kind(self, kinds: Mapping[Field, str | None]) -> str | None:
        left, right = self.left.kind(kinds), self.right.kind(kinds)
        if left is None or right is None:
            return None
        for (first, ops, second), kind in _KINDS.items():
            if (first, second) == (left, right) and self.op in ops:
                return kind
        raise RuleError(f"{NAMES[left].capitalize()} {self.op} {NAMES[right]} has no meaning. {UNITS}")

    def degree(self, field: Field) -> int:
        left, right = self.left.degree(field), self.right.degree(field)
        return max(left, right) if self.op in "+-" else left + right * (1 if self.op == "*" else 2)

    def text(self, style: Style) -> str:
        left, right = (side.text(style) for side in (self.left, self.right))
        if isinstance(self.left, Operation) and self.op in "*/" and self.left.op in "+-":
            left = f"({left})"
        if isinstance(self.right, Operation) and (self.op in "*/" or self.right.op in "+-"):
            right = f"({right})"
        return f"{left} {'times' if style.in_words and self.op == '*' else self.op} {right}"


UNITS = "A duration needs a unit, as in 30 days, and meets only dates and other durations."
