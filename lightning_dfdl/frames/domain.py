"""The values that a column takes in the data, and new cells in its own type and spelling."""

import math
from collections.abc import Hashable, Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta
from functools import cached_property
from typing import Any

import numpy as np

from lightning_dfdl.errors import RuleError
from lightning_dfdl.frames.cells import DAY, EPOCH, SECOND, like, number_of, plain
from lightning_dfdl.frames.column import Cells, Column, Floats, concatenated, objects

_LAST_TIME = (datetime(9999, 1, 1) - EPOCH).days * DAY
_FIRST_TIME = (datetime(100, 1, 1) - EPOCH).days * DAY


class Domain:
    """What counterfactuals need to know of one column.

    Numbers, times and durations all lie on a *line*, on which times count microseconds.

    Attributes:
        column: The data's cells, or the items of its lists.
        declared: The categories that its type lists, whether or not a row holds them.
        ordered: Whether those have an order.
    """

    def __init__(self, column: Column, declared: Sequence[object] = (), *, ordered: bool = False) -> None:
        self.column, self.declared, self.ordered = column.items[0] if column.items else column, declared, ordered
        self._cells_for: dict[Hashable, Cells] = {}

    def detached(self) -> "Domain":
        """Return it without a view of the rows that it came from."""
        return Domain(Column(self.column.cells.copy(), self.column.use), self.declared, ordered=self.ordered)

    @staticmethod
    def joined(parts: "Sequence[Domain]") -> "Domain":
        """Return the values of several parts of the data together."""
        first = parts[0]
        cells = concatenated([part.column.cells for part in parts])
        return Domain(Column(cells, first.column.use), first.declared, ordered=first.ordered)

    @cached_property
    def values(self) -> list[Any]:
        """The different values that it holds, or that its type lists."""
        flags = [False, True] if self.column.type == ("flag", False, False, False) else []
        found = [*self.column.categories[0], *self.declared, *flags]
        return list(dict.fromkeys(value for value in found if value is not None and isinstance(value, Hashable)))

    def on_line(self, column: Column) -> Floats:
        """Return where the cells of a column like this one lie on the line. A code of another family is NaN."""
        kind = self.column.type.kind
        if kind in ("time", "duration"):
            return column.times.clock if kind == "time" else column.durations
        if self.column.type.codes:
            return column.mapped(_number_or_nan).astype(np.float64)
        return np.asarray(column.numbers, dtype=np.float64)

    @cached_property
    def points(self) -> Floats:
        """Where each row with a value lies on the line, in order."""
        line = self.on_line(self.column)
        return np.sort(line[np.isfinite(line)])

    @cached_property
    def step(self) -> float:
        """The distance between neighbouring values: 1 for whole numbers, a day, a second, or 0 for any fraction."""
        if self.column.type.kind in ("time", "duration"):
            return SECOND if (self.points % DAY).any() else DAY
        return 0.0 if (self.points % 1).any() or not len(self.points) else 1.0

    def cells_at(self, points: Floats, kind: str = "number") -> Cells:
        """Return the cells at some points of the line. ``kind`` is that of a column which shows none."""
        dtype, own = self.column.cells.dtype, self.column.type
        kind = own.kind if own.kind in ("time", "duration") else kind
        if dtype.kind in "Mm":
            return points.astype(np.int64).astype(f"{dtype.kind}8[us]").astype(dtype)
        if kind == "number" and dtype.kind in "fiub":
            with np.errstate(all="ignore"):
                cells = points.astype(dtype)
            return cells if dtype.kind == "f" or (cells == points).all() else points
        if kind == "number":
            values: list[Any] = [int(point) if point % 1 == 0 else point for point in points.tolist()]
        elif kind == "duration":
            values = [timedelta(microseconds=point) for point in points.clip(-_LAST_TIME, _LAST_TIME).tolist()]
        else:
            moments = (EPOCH + timedelta(microseconds=at) for at in points.clip(_FIRST_TIME, _LAST_TIME).tolist())
            values = list(map(self._time_like, moments))
        return objects(map(_written, values) if own.text else values)

    def _time_like(self, moment: datetime) -> date:
        if self.column.type.kind != "time" or self.column.times.timeless.any():
            return moment.date()
        example = self.values[0]
        zone = (datetime.fromisoformat(example.replace("Z", "+00:00")) if isinstance(example, str) else example).tzinfo
        return moment.replace(tzinfo=zone)

    @cached_property
    def _spellings(self) -> dict[Hashable, Any]:
        return {self.column.use.key(value): value for value in self.values[::-1] if isinstance(value, str)}

    def cells_for(self, literals: tuple[Any, ...]) -> Cells:
        """Return a rule's values as cells: in the data's own spelling, and as numbers or dates where it holds those."""
        try:
            return self._cells_for[literals]
        except (KeyError, TypeError):
            cells = self._converted(literals)
        with suppress(TypeError):
            self._cells_for[literals] = cells
        return cells

    def _converted(self, literals: tuple[Any, ...]) -> Cells:
        column = self.column
        if column.type.text or (self.declared and isinstance(self.declared[0], str)):
            texts = (str(own) if isinstance(own, int | float | date) and own == own else own for own in literals)
            return objects(
                self._spellings.get(column.use.key(own), own) if isinstance(own, str) else own for own in texts
            )
        dtype = column.cells.dtype
        example = dtype.type(0) if column.numeric and column.type.kind != "empty" else next(iter(self.values), None)
        values = [plain(like(example, value)) if np.ndim(value) == 0 else value for value in literals]
        if dtype.kind == "M" and all(isinstance(value, date | None) for value in values):
            return np.array(values, dtype="M8[us]").astype(dtype)
        if column.numeric and all(isinstance(value, int | float | None) for value in values):
            numbers = np.array([math.nan if value is None else value for value in values])
            return numbers if numbers.dtype.kind == dtype.kind != "f" else self.cells_at(numbers.astype(np.float64))
        return objects(values)


def _number_or_nan(value: object) -> float:
    try:
        return number_of(value)
    except RuleError:
        return math.nan


def _written(value: object) -> str:
    return f"{value.days} days {value % timedelta(1)}" if isinstance(value, timedelta) else str(value)
