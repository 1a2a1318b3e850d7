"""Matchers of values: categories, numbers and dates."""

import math
import operator
import unicodedata
from collections.abc import Callable, Hashable, Iterable
from dataclasses import KW_ONLY, InitVar, dataclass
from datetime import date, datetime, time, timedelta
from functools import cached_property
from typing import Any

import numpy as np

from lightning_dfdl.errors import RuleError, suggest
from lightning_dfdl.rules.columns import Column, Columns
from lightning_dfdl.rules.declarative import listed
from lightning_dfdl.rules.matchers.base import Anchor, FieldMatcher, Matcher, each, holds_numbers
from lightning_dfdl.rules.predictions import Bools
from lightning_dfdl.rules.records import Field, items, read_field
from lightning_dfdl.rules.values import date_in, is_date, moment_of, number_of

OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": lambda first, second: (first < second) | (first > second),  # false for NaN, like the others
}


@dataclass(frozen=True)
class Missing(FieldMatcher):
    """The field has no value: it is ``None``, NaN, blank text or an empty list.

    Args:
        field: The field.

    >>> Missing("savings")({"savings": float("nan")}), Missing("savings")({"savings": 0})
    (True, False)
    """

    field: Field

    def _holds(self, value: Any) -> bool:
        return all(isinstance(item, str) and not item.strip() for item in items(value))

    def _of_numbers(self, column: Column) -> Bools:
        return np.asarray(column != column)


def spellings(value: Any) -> set[Hashable]:
    """Return what a record may hold for ``value``. Text equals text exactly, and a number or date by its value."""
    text = str(value)
    found = {value, text}
    if not text.isascii():
        found |= {unicodedata.normalize(form, text) for form in ("NFC", "NFD")}
    if text.casefold() in ("true", "false"):
        return found | {text.casefold() == "true", text.lower(), text.upper(), text.title()}
    if (day := date_in(text)) is not None:
        moment = day if isinstance(day, datetime) else datetime.combine(day, time.min)
        days = [moment.date(), str(moment.date())] if moment.time() == time.min else []
        return found | {moment, str(moment), moment.isoformat(), *days}
    try:
        number = int(value) if text.lstrip("+-").isdecimal() else float(value)
    except (TypeError, ValueError):
        return found
    if isinstance(number, float) and abs(number) < 1e30 and not number.is_integer():
        found.add(float(np.float32(number)))
    return found | {number}


@dataclass(frozen=True, init=False)
class OneOf(FieldMatcher):
    """The field equals one of these values.

    The text ``"250.00"`` equals the number 250, but not the text ``"250"``, which may be another code.

    Args:
        values: Texts, numbers, truth values or dates.
        field: The field. Without one, the record is the value.

    >>> OneOf(["own", "mortgage"], "housing")({"housing": "rent"})
    False
    """

    values: tuple[Any, ...]
    field: Field

    def __init__(self, values: Iterable[Any], field: Field = None) -> None:
        vars(self).update(values=listed(values, "The list of values"), field=field)

    @cached_property
    def _spellings(self) -> frozenset[Hashable]:
        return frozenset().union(*map(spellings, self.values))

    @cached_property
    def numbers(self) -> tuple[float, ...]:
        """The numbers that match, in order. A fraction is there in both single and double precision."""
        return tuple(sorted(key for key in self._spellings if isinstance(key, int | float) and key == key))

    @cached_property
    def _by_type(self) -> dict[Any, Column]:
        return {}

    def _holds(self, value: Any) -> bool:
        return not self._spellings.isdisjoint(items(value))

    def _of_numbers(self, column: Column) -> Bools:
        if (wanted := self._by_type.get(column.dtype)) is None:
            wanted = self._by_type[column.dtype] = _held_exactly(self.numbers, column.dtype)
        if len(wanted) == 1:
            return np.asarray(column == wanted)
        return np.isin(column, wanted) if len(wanted) > 64 else np.asarray((column[:, None] == wanted).any(1))

    def _anchors(self) -> list[Anchor]:
        return [Anchor(self.field, "value", key) for key in self._spellings]


def _held_exactly(numbers: Iterable[float], dtype: np.dtype[Any]) -> Column:
    """Return those of the numbers that a type can hold."""
    kept = []
    for number in numbers:
        try:
            with np.errstate(all="ignore"):
                kept += [number] if np.array(number).astype(dtype).item() == number else []
        except OverflowError:
            continue
    return np.array(kept, dtype)


class Equals(OneOf):
    """The field equals this value, in the sense of ``OneOf``.

    Args:
        value: A text, a number, a truth value or a date.
        field: The field. Without one, the record is the value.

    >>> Equals(4, "stage")({"stage": 4.0})
    True
    """

    def __init__(self, value: Any, field: Field = None) -> None:
        if isinstance(value, list | tuple | set | dict):
            raise RuleError(f"Equals takes one value and got {value!r}. Use OneOf for several.")
        super().__init__([value], field)


@dataclass(frozen=True)
class Between(FieldMatcher):
    """The number, or the date, lies from ``low`` to ``high``.

    Args:
        low: The lower bound. A date stands for its whole day.
        high: The upper bound.
        field: The field. Without one, the record is the value.
        include_high: Whether ``high`` itself matches. ``False`` lets ranges tile a line.
        include_low: Whether ``low`` itself matches. ``False`` stores the next value above it as ``low``.

    >>> minor = Between(high=18, field="age", include_high=False)
    >>> minor({"age": 17}), minor({"age": 18})
    (True, False)
    """

    low: Any = -math.inf
    high: Any = math.inf
    field: Field = None
    include_high: bool = True
    _: KW_ONLY
    include_low: InitVar[bool] = True

    def __post_init__(self, include_low: bool) -> None:
        try:
            if not include_low:
                vars(self)["low"] = _next(self.low)
            dated = isinstance(self.low, date) or isinstance(self.high, date)
            ordered = self._moments[0] <= self._moments[1] if dated else self.low <= self.high
        except (TypeError, OverflowError):
            raise RuleError(f"The bounds are {self.low!r} and {self.high!r}. Give two numbers or two dates.") from None
        if not ordered:
            raise RuleError(f"The range from {self.low} to {self.high} is empty. Put the lower bound first.")

    @cached_property
    def dated(self) -> bool:
        """Whether the bounds are dates."""
        return isinstance(self.low, date) or isinstance(self.high, date)

    @property
    def above(self) -> float | None:
        """The round number that ``low`` is just above, if there is one, as 65 for ``age > 65``."""
        below = None if self.dated else math.nextafter(self.low, -math.inf)
        return below if below is not None and len(repr(below)) + 2 < len(repr(float(self.low))) else None

    @cached_property
    def _moments(self) -> tuple[Any, Any]:
        high = self.high
        if self.include_high and isinstance(high, date) and not isinstance(high, datetime):
            high = datetime.combine(high, time.max)
        return (
            datetime.min if self.low == -math.inf else moment_of(self.low),
            datetime.max if high == math.inf else moment_of(high),
        )

    @cached_property
    def _by_type(self) -> dict[Any, tuple[Any, Any]]:
        return {}

    def bounds(self, dtype: Any) -> tuple[Any, Any]:
        """Return the least and the greatest matching number for a NumPy type, as Python numbers.

        Single precision rounds the bounds first, so that a reading of 37.8 is not under 37.8.
        """
        if (found := self._by_type.get(dtype)) is None:
            found = self._by_type[dtype] = self._bounds(np.dtype(dtype))
        return found

    def _bounds(self, dtype: np.dtype[Any]) -> tuple[Any, Any]:
        if dtype.kind != "f":
            low = self.low if math.isinf(self.low) else math.ceil(self.low)
            if math.isinf(self.high):
                return low, self.high
            return low, math.floor(self.high) if self.include_high else math.ceil(self.high) - 1
        kind: Any = np.float32 if dtype == np.float32 else np.float64
        with np.errstate(all="ignore"):
            low = kind(self.low) if self.above is None else np.nextafter(kind(self.above), kind(math.inf))
            high = kind(self.high) if self.include_high else np.nextafter(kind(self.high), kind(-math.inf))
        return float(low), float(high)

    def _holds(self, value: Any) -> bool:
        if type(value) in (int, float) and not self.dated:
            return bool(self.low <= value < self.high or (self.include_high and value == self.high))
        if self.dated:
            low, high = self._moments
            found = [moment for moment in map(moment_of, items(value)) if moment is not None]
        elif str(getattr(value, "dtype", "")).endswith("float32"):
            low, high = self.bounds(np.float32)
            return any(low <= number <= high for number in items(value))
        else:
            low, high, found = self.low, self.high, [number_of(item) for item in items(value)]
        return any(low <= item < high or (self.include_high and item == high) for item in found)

    def _of_numbers(self, column: Column) -> Bools | None:
        if self.dated:
            return None
        if column.dtype.itemsize < 4:  # too narrow to compare with any bound
            column = column.astype(np.float64)
        low, high = self.bounds(column.dtype)
        if low == -math.inf:
            return np.asarray(column <= high)
        return np.asarray(column >= low if high == math.inf else (column >= low) & (column <= high))


def _next(bound: Any) -> Any:
    if isinstance(bound, date):
        return bound + (timedelta(microseconds=1) if isinstance(bound, datetime) else timedelta(days=1))
    return math.nextafter(bound, math.inf)


@dataclass(frozen=True)
class Compare(Matcher):
    """One field stands to another as ``field op factor * other``. A record in which either has no value never matches.

    Args:
        field: The field on the left. Numbers are compared in double precision, and dates as dates.
        op: ``"<"``, ``"<="``, ``">"``, ``">="``, ``"=="`` or ``"!="``. The last two also compare texts.
        other: The field on the right. To compare with a fixed number, use ``Between`` or ``Equals``.
        factor: What ``other`` is multiplied by.

    >>> Compare("amount", ">", "savings", factor=20)({"amount": 5000, "savings": 100})
    True
    """

    field: Field
    op: str
    other: Field
    factor: float = 1

    def __post_init__(self) -> None:
        if self.op == "=":
            vars(self)["op"] = "=="
        if self.op not in OPERATORS:
            raise RuleError(f"{self.op!r} is no comparison. {suggest('', OPERATORS)}")
        if not isinstance(self.other, str | int):
            raise RuleError(f"`other` is {self.other!r}. Name a field, or use Between to compare with a number.")
        if isinstance(self.factor, str) or not math.isfinite(self.factor):
            raise RuleError(f"`factor` is {self.factor!r}. Give a number.")
        vars(self)["factor"] = float(self.factor)

    def _pair(self, first: Any, second: Any) -> bool:
        test = OPERATORS[self.op]
        if self.factor == 1 and (is_date(first) or is_date(second)):
            moments = moment_of(first), moment_of(second)
            return None not in moments and test(*moments)
        try:
            return bool(test(float(number_of(first)), self.factor * number_of(second)))
        except RuleError:
            if self.factor != 1 or self.op not in ("==", "!="):
                raise
        texts = str(first).strip(), str(second).strip()
        return all(texts) and test(*texts)

    def _holds(self, left: Any, right: Any) -> bool:
        if type(left) in (int, float) and type(right) in (int, float):
            return bool(OPERATORS[self.op](float(left), self.factor * right))
        return any(self._pair(first, second) for first in items(left) for second in items(right))

    def __call__(self, record: Any) -> bool:
        return self._holds(read_field(record, self.field), read_field(record, self.other))

    def of_batch(self, columns: Columns) -> Bools | None:
        left, right = columns.column(self.field), columns.column(self.other)
        if left is None or right is None:
            return None
        if holds_numbers(left) and holds_numbers(right):
            return np.asarray(OPERATORS[self.op](left, np.multiply(right, self.factor, dtype=np.float64)))
        return each(self._holds, left, right)

    def fields_read(self) -> tuple[Field, ...]:
        return tuple(dict.fromkeys((self.field, self.other)))
