"""Ranges of numbers, of dates, and of codes."""

import math
import re
from dataclasses import KW_ONLY, InitVar, dataclass
from datetime import date, datetime, timedelta
from functools import cached_property
from typing import Any

import numpy as np

from lightning_dfdl.errors import RuleError
from lightning_dfdl.frames import CellError, Column, Field, Frame
from lightning_dfdl.frames.cells import DAY, number_of, time_of
from lightning_dfdl.frames.column import Array
from lightning_dfdl.rules.matchers.base import Condition, Or, Region, Style

FLIPPED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_FAMILY = re.compile(r"([A-Za-z]*)(\d+)(?:\.(\w*))?")
_CODE_DIGITS = 3  # as in ICD-9, whose chapters are written as ranges of numbers


@dataclass(frozen=True)
class Between(Condition):
    """The number, or the date, lies from ``low`` to ``high``.

    In a column that also holds codes such as ``V58``, two whole numbers are a range of codes, with their sub-codes.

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
    settable = True

    def __post_init__(self, include_low: bool) -> None:
        try:
            if not include_low:
                vars(self)["low"] = _next(self.low)
            (low, high), day = self._ends, DAY - 1 if type(self.high) is date else 0
            ordered = low <= high + day if self.dated else self.low <= self.high
        except (TypeError, OverflowError):
            raise RuleError(f"The bounds are {self.low!r} and {self.high!r}. Give two numbers or two dates.") from None
        if not ordered:
            raise RuleError(f"The range from {self.low} to {self.high} is empty. Put the lower bound first.")

    @property
    def typed(self) -> bool:
        return True

    @cached_property
    def dated(self) -> bool:
        """Whether the bounds are dates."""
        return isinstance(self.low, date) or isinstance(self.high, date)

    @cached_property
    def above(self) -> float | None:
        """The round number that ``low`` is just above, if there is one, as 65 for ``age > 65``."""
        below = None if self.dated else math.nextafter(self.low, -math.inf)
        return below if below is not None and len(repr(below)) + 2 < len(repr(float(self.low))) else None

    @cached_property
    def _ends(self) -> tuple[float, float]:
        """The bounds as they were typed, with times on their own clocks."""
        if self.dated:
            low, high = (end if end in (-math.inf, math.inf) else time_of(end)[0] for end in (self.low, self.high))
            return low, high
        return self.low if self.above is None else self.above, self.high

    @cached_property
    def _whole(self) -> bool:
        ends = (self.low, self.high)
        return not self.dated and self.include_high and all(0 <= end < 1e9 and end % 1 == 0 for end in ends)

    def bind(self, frame: Frame) -> Condition:
        own = frame.type_of(self.field)
        if own.codes and self._whole:
            return CodeRange(str(int(self.low)), str(int(self.high)), self.field, as_numbers=True)
        if own.kind == "duration" or (not own.text and own.kind == ("number" if self.dated else "time")):
            remedy = "Give the number a unit, as in 30 days." if own.kind == "duration" else "Correct the rule."
            holds = {"number": "numbers", "time": "dates", "duration": "durations"}[own.kind]
            raise RuleError(
                f"{self.field!r} holds {holds}, and the bound is a {'date' if self.dated else 'number'}. {remedy}"
            )
        return self

    def test(self, *columns: Column) -> Array:
        (column,), (low, high) = columns, self._ends
        if self.dated:
            (lower, low), (upper, high) = (_comparable(column, end) for end in (self.low, self.high))
            low, high = column.constant(low), column.constant(high)
        else:
            self._refuse_sub_codes(column)
            lower = upper = column.numbers
            low, high = (column.constant(column.held(end)) for end in (low, high))
        under = upper <= high if self.include_high else upper < high
        if self.low == -math.inf:
            return under
        over = lower >= low if self.above is None else lower > low
        return over if self.high == math.inf and self.include_high else over & under

    def _refuse_sub_codes(self, column: Column) -> None:
        """Whether the text 459.81 lies between 390 and 459 must not hang on the rows that come with it."""
        if not column.numeric and self._whole and len(f"{self.low:.0f}") == len(f"{self.high:.0f}") == _CODE_DIGITS:
            texts = column.passes(lambda value: isinstance(value, str))
            if (unclear := texts & (column.numbers > self.high) & (column.numbers < self.high + 1)).any():
                raise CellError(
                    f"{column.cells[unclear][0]!r} is inside the range as a code, and outside it as a number. For "
                    f"codes "
                    f'write between "{self.low:.0f}" and "{self.high:.0f}". Give numbers as numbers, and not as text.',
                    int(unclear.argmax()),
                )

    def region(self, frame: Frame) -> Region:
        (low, high), whole_day = self._ends, self.include_high and type(self.high) is date
        open_ends = self.above is not None, whole_day or not self.include_high
        return Region(self.field, low, high + DAY * whole_day, open_ends, "time" if self.dated else "number")

    def opposites(self) -> list[Condition]:
        found: list[Condition] = []
        if self.low != -math.inf:
            edge = self.low if self.above is None else self.above
            found.append(Between(high=edge, field=self.field, include_high=self.above is not None))
        if self.high != math.inf:
            found.append(Between(self.high, field=self.field, include_low=not self.include_high))
        return found

    def clause(self, style: Style) -> tuple[str, str, str]:
        name = style.field(self.field)
        low, high = style.bound(self.low if self.above is None else self.above), style.bound(self.high)
        lower, upper = ">=" if self.above is None else ">", "<=" if self.include_high else "<"
        if self.low == -math.inf:
            return name, upper, high
        if self.high == math.inf and self.include_high:
            return name, lower, low
        if self.dated and low == high and self.include_high:
            return name, "=", low
        if (lower, upper) == (">=", "<="):
            return name, "between", f"{low} and {high}"
        return (
            (name, lower, f"{low} and {upper} {high}")
            if style.in_words
            else (f"{low} {FLIPPED[lower]} {name}", upper, high)
        )


def _next(bound: Any) -> Any:
    if isinstance(bound, date):
        return bound + (timedelta(microseconds=1) if isinstance(bound, datetime) else timedelta(days=1))
    return math.nextafter(bound, math.inf)


def _comparable(column: Column, bound: Any) -> tuple[Array, float]:
    """Against a date, a moment is its own day. Against a moment without a zone, it is the time on its own clock."""
    times = column.times
    if not isinstance(bound, date):
        return times.clock, bound
    clock, offset, timeless = time_of(bound)
    if timeless or math.isnan(offset):
        if timeless or not times.timeless.any():
            return times.days if timeless else times.clock, clock
        if times.timeless.all():
            return times.clock, clock // DAY * DAY
        return np.where(times.timeless & (times.clock == clock // DAY * DAY), clock, times.clock), clock
    if np.isnan(times.offset).all() and column.numeric:
        raise RuleError(f"its condition compares with {bound}, which has a time zone")
    if (unzoned := np.isnan(times.offset) & ~np.isnan(times.clock)).any():
        raise CellError(
            f"{bound} has a time zone, and this cell has none. Give both one, or neither.", int(unzoned.argmax())
        )
    return times.instants, clock - offset


@dataclass(frozen=True)
class CodeRange(Condition):
    """The code lies from ``low`` to ``high``, or is a sub-code of one that does. A code of another family is outside.

    With ``as_numbers`` the rule gave numbers, so it does not say whether 4280 is a sub-code of 428.

    >>> [CodeRange("E10", "E14")(code) for code in ("E09", "e11", "E14.9", "E149", "I10")]
    [False, True, True, True, False]
    """

    low: str
    high: str
    field: Field = None
    as_numbers: bool = False
    settable = True

    def __post_init__(self) -> None:
        ends = [_FAMILY.fullmatch(end) for end in (self.low, self.high)]
        if not (ends[0] and ends[1] and len(ends[0][1]) == len(ends[1][1])):
            raise RuleError(f"{self.low} to {self.high} is no range of codes. Write one such as E10-E14.")
        vars(self)["_digits"] = max(len(ends[0][2]), len(ends[1][2]))
        if (self._place(self.low) or ("",)) > (*(self._place(self.high) or ()), "~"):
            raise RuleError(f"The range from {self.low} to {self.high} is empty. Put the lower code first.")

    @property
    def typed(self) -> bool:
        return self.low[0].isdigit()

    def _place(self, code: str) -> tuple[str, ...] | None:
        """Return a code's letters and then each of its digits, in the order in which codes sort."""
        found, width = _FAMILY.match(code.strip()), vars(self)["_digits"]
        if not found or len(found[1]) != sum(map(str.isalpha, self.low)):
            return None
        if len(found[2]) > width and (found[3] is not None or self.as_numbers):
            if found[3] is None and width == _CODE_DIGITS:
                raise RuleError(
                    f'{code!r} may be a sub-code without its dot. If so, write between "{self.low}" and "{self.high}".'
                )
            return None
        return found[1].upper(), *found[2].zfill(width), *(found[3] or "").upper()

    def _holds(self, value: object) -> bool:
        place = self._place(value if isinstance(value, str) else f"{number_of(value):.15g}")
        low, high = self._place(self.low) or (), self._place(self.high) or ()
        return place is not None and low <= place and place[: len(high)] <= high

    def bind(self, frame: Frame) -> Condition:
        own = frame.type_of(self.field)
        if not own.text and own.kind not in ("empty", "number" * self.typed):
            raise RuleError(f"It looks for the codes {self.low} to {self.high} in {self.field!r}, which holds no text.")
        return self

    def test(self, *columns: Column) -> Array:
        return columns[0].passes(self._holds)

    def region(self, frame: Frame) -> Region:
        return Region(self.field, values=(self.low, self.high), from_data=True)

    def clause(self, style: Style) -> tuple[str, str, str]:
        return style.field(self.field), "between", f"{style.quoted(self.low)} and {style.quoted(self.high)}"


@dataclass(frozen=True)
class Band(Condition):
    """The number lies in a range that was typed as a value, such as ``18-25``. A word, or another band, is outside."""

    range: Between
    settable = True

    @property
    def fields(self) -> tuple[Field, ...]:
        return self.range.fields

    def test(self, *columns: Column) -> Array:
        numbers = columns[0].mapped(lambda value: value if _NUMBER.fullmatch(str(value).strip()) else None)
        return self.range.test(Column(numbers.astype(np.float64), columns[0].use))

    def clause(self, style: Style) -> tuple[str, str, str]:
        return self.range.clause(style)


_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_BAND = re.compile(rf"({_NUMBER.pattern})(?:\+|(?:[-\u2013]|\.\.)({_NUMBER.pattern}))")
_CODES = re.compile(r"([A-Za-z]{1,3}\d+(?:\.\d+)?)(?:[-\u2013]|\.\.)([A-Za-z]{1,3}\d+(?:\.\d+)?)")


def range_spelt(text: str, field: Field) -> Between | CodeRange | None:
    """Return the range that a value such as ``18-25``, ``65+`` or ``E10-E14`` spells, if it spells one."""
    try:
        if found := _BAND.fullmatch(text):
            return Between(float(found[1]), float(found[2] or math.inf), field)
        return CodeRange(found[1], found[2], field) if (found := _CODES.fullmatch(text)) else None
    except RuleError:
        return None


def either(conditions: list[Condition]) -> Condition:
    """Return the condition that one of these holds."""
    return conditions[0] if len(conditions) == 1 else Or(tuple(conditions))
