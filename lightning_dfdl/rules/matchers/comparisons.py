"""Conditions that compare columns with each other."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property, reduce
from operator import or_

import numpy as np

from lightning_dfdl.errors import RuleError, suggest
from lightning_dfdl.frames import CellError, Column, Field, Frame
from lightning_dfdl.frames.cells import DAY
from lightning_dfdl.frames.column import Array, Bools
from lightning_dfdl.rules.matchers.arithmetic import NAMES, UNITS, Amount, Cell, Constant, Expression, Operation
from lightning_dfdl.rules.matchers.base import Condition, Not, Region, Style

NEGATED = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}


def _compared(left: Amount, op: str, right: Amount) -> Array:
    """Two amounts are equal where rounding explains their difference. NaN meets no comparison."""
    equal = (left.values == right.values) | (abs(left.values - right.values) < left.error + right.error)
    under, over = left.values < right.values, left.values > right.values
    found = equal if op == "==" else under | over if op == "!=" else under if op[0] == "<" else over
    return found | equal if op in ("<=", ">=", "==") else found & ~equal


def _kind(kind: str) -> str | None:
    return None if kind == "empty" else kind if kind in NAMES else "number"


class Relation(Condition):
    """``left op right``. A row in which a column has no value never matches."""

    op: str
    settable = True

    @property
    def sides(self) -> tuple[Expression, Expression]:
        """What it compares."""
        raise NotImplementedError

    @cached_property
    def _parts(self) -> list[Expression]:
        return [part for side in self.sides for part in side.parts()]

    @cached_property
    def fields(self) -> tuple[Field, ...]:
        return tuple(dict.fromkeys(part.field for part in self._parts if isinstance(part, Cell)))

    @property
    def typed(self) -> bool:
        return self.op not in ("==", "!=") or not all(isinstance(side, Cell) for side in self.sides)

    @property
    def divisors(self) -> list[Expression]:
        """What it divides by."""
        return [part.right for part in self._parts if isinstance(part, Operation) and part.op == "/"]

    def _reads_words(self, types: Sequence[tuple[str, bool]]) -> bool:
        """Texts equal each other as categories do, so the codes 250.10 and 250.1 differ."""
        kinds = {kind for kind, _ in types}
        return not self.typed and ("category" in kinds or (all(text for _, text in types) and "time" not in kinds))

    def bind(self, frame: Frame) -> Condition:
        types = {field: frame.type_of(field) for field in self.fields}
        if not self._reads_words([own[:2] for own in types.values()]):
            left, right = (side.kind({f: _kind(own.kind) for f, own in types.items()}) for side in self.sides)
            if left and right and left != right and all(own.kind != "category" for own in types.values()):
                raise RuleError(f"It compares {NAMES[left]} with {NAMES[right]}. {UNITS}")
        return self

    def test(self, *columns: Column) -> Array:
        if self._reads_words([column.type[:2] for column in columns]):
            use = columns[0].use
            left, right = (column.mapped(lambda value: use.key(str(value))) for column in (columns[0], columns[-1]))
            return ((left == right) == (self.op == "==")) & ~columns[0].missing & ~columns[-1].missing
        by_day = self._by_day(columns)
        with np.errstate(all="ignore"):
            if by_day is None or by_day.all() or not by_day.any():
                return self._holds(columns, by_day=by_day is not None and bool(by_day.all()))
            return np.where(by_day, self._holds(columns, by_day=True), self._holds(columns, by_day=False))

    def _times(self, columns: Sequence[Column]) -> list[Column]:
        """Return the columns of times. Beside one, a text that shows no kind is read, and refused, as one too."""
        kinds = [column.type.kind for column in columns]
        wanted = ("time", "category") if "time" in kinds else ()
        return [column for column, kind in zip(columns, kinds, strict=True) if kind in wanted]

    def _by_day(self, columns: Sequence[Column]) -> Bools | None:
        """Return the rows in which a date meets a moment, which then counts as its own day."""
        if not (times := [column.times for column in self._times(columns)]):
            return None
        fixed = any(isinstance(part, Constant) and isinstance(part.value, date) for part in self._parts)
        by_day = reduce(or_, (own.timeless for own in times)) | fixed
        zoned = np.array([~np.isnan(own.offset) for own in times])
        mixed = zoned.any(axis=0) & ~zoned.all(axis=0) & ~by_day
        if mixed.any() and (mixed := mixed & ~np.isnan([own.clock for own in times]).any(axis=0)).any():
            raise CellError(
                f"Of {list(self.fields)}, only some have a time zone. Give all one, or none.", int(mixed.argmax())
            )
        return np.asarray(by_day)

    def _amounts(self, columns: Sequence[Column], *, by_day: bool) -> dict[Field, Amount]:
        times = self._times(columns)

        def amount(column: Column) -> Amount:
            if any(column is own for own in times):
                return Amount(column.times.days if by_day else column.times.instants)
            if column.type.kind == "duration":
                return Amount(column.durations)
            numbers, rounding = column.numbers, column.constant(float(np.finfo(column.precision).eps) / 2)
            return Amount(numbers, abs(numbers) * rounding * (numbers != numbers.round()))

        return dict(zip(self.fields, map(amount, columns), strict=True))

    def _holds(self, columns: Sequence[Column], *, by_day: bool) -> Array:
        cells = self._amounts(columns, by_day=by_day)
        left, right = (side.amount(cells, columns[0].constant) for side in self.sides)
        return _compared(left, self.op, right)

    def region(self, frame: Frame) -> Region:
        if self.op == "==" and not self.typed:
            return Region(self.fields[0], copied=frame.cells(self.fields[-1]))
        found = (self.solved(frame, field) for field in self.fields if self.op != "!=")
        return next(filter(None, found), None) or super().region(frame)

    def solved(self, frame: Frame, field: Field) -> Region | None:
        """Return where it holds along a field, if its two sides differ by a straight line in that."""
        columns, gap = [frame.column(own) for own in self.fields], Operation(self.sides[0], "-", self.sides[1])
        if gap.degree(field) != 1 or any(own.items or own.type.kind == "category" for own in columns):
            return None
        kinds = {_kind(column.type.kind) for column in columns}
        kind = _kind(frame.type_of(field).kind) or ("time" if "time" in kinds else "number")
        cells: Mapping[Field, Amount] = self._amounts(columns, by_day=False)
        unit = 1.0 if kind == "number" else DAY

        def gap_at(value: Array) -> Array:
            return gap.amount({**cells, field: Amount(value + np.zeros(len(frame)))}, np.float64).values

        with np.errstate(all="ignore"):
            slope = (gap_at(unit) - gap_at(0.0)) / unit
            root = -gap_at(0.0) / slope
            root -= gap_at(root) / slope  # once more, since the slope was rounded
        upward, strict = (slope > 0) == (self.op[0] == ">"), self.op in ("<", ">")
        if self.op in ("==", "!="):
            return Region(field, root, root, kind=kind)
        return Region(
            field, np.where(upward, root, -math.inf), np.where(upward, math.inf, root), (strict, strict), kind
        )

    def opposites(self) -> list[Condition]:
        return [dataclasses.replace(self, op=NEGATED[self.op])] if self.op != "==" else [Not(self)]  # type: ignore[type-var]

    def clause(self, style: Style) -> tuple[str, str, str]:
        return self.sides[0].text(style), self.op.replace("==", "="), self.sides[1].text(style)


@dataclass(frozen=True)
class Formula(Relation):
    """A comparison of sums and products of columns, numbers and durations, such as ``amount / duration > 500``."""

    left: Expression
    op: str
    right: Expression

    def __post_init__(self) -> None:
        if not self.fields:
            raise RuleError("It compares no column. Name one.")

    @property
    def sides(self) -> tuple[Expression, Expression]:
        return self.left, self.right


@dataclass(frozen=True)
class Compare(Relation):
    """One field stands to another as ``field op factor * other``. A record in which either has no value never matches.

    Args:
        field: The field on the left. Numbers are compared as the decimals that they were typed as, and dates as dates.
        op: ``"<"``, ``"<="``, ``">"``, ``">="``, ``"=="`` or ``"!="``. The last two also compare texts.
        other: The field on the right. To compare with a fixed number, use ``Between`` or ``Equals``.
        factor: What ``other`` is multiplied by.

    >>> Compare("payment", ">=", "income", factor=0.28)({"payment": 28, "income": 100})
    True
    """

    field: Field
    op: str
    other: Field
    factor: float = 1

    def __post_init__(self) -> None:
        if self.op == "=":
            vars(self)["op"] = "=="
        if self.op not in NEGATED:
            raise RuleError(f"{self.op!r} is no comparison. {suggest('', NEGATED)}")
        if not isinstance(self.other, str | int):
            raise RuleError(f"`other` is {self.other!r}. Name a field, or use Between to compare with a number.")
        if isinstance(self.factor, str) or not math.isfinite(self.factor):
            raise RuleError(f"`factor` is {self.factor!r}. Give a number.")
        vars(self)["factor"] = float(self.factor)

    @property
    def sides(self) -> tuple[Expression, Expression]:
        other = Cell(self.other)
        return Cell(self.field), other if self.factor == 1 else Operation(Constant(self.factor), "*", other)

    def clause(self, style: Style) -> tuple[str, str, str]:
        """Without a factor, a cell would read ``a = b`` as a word and ``a > 3`` as a number, so it gets one."""
        left, verb, right = super().clause(style)
        named = all(isinstance(name, str) and not name[:1].isdigit() for name in (self.field, self.other))
        return left, verb, right if style.in_words or self.factor != 1 or (named and self.typed) else f"1 * {right}"
