"""What a training table shows of each column, and the ramps in which the network reads it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from lightning_dfdl.errors import DataError, RuleError
from lightning_dfdl.frames import Column, Field, Frame, Use
from lightning_dfdl.frames.cells import SECOND, plain
from lightning_dfdl.frames.column import Floats
from lightning_dfdl.predicting.columns import as_code_cells, as_number_cells
from lightning_dfdl.rules import Rule, RuleSet
from lightning_dfdl.rules.consequences import Direction
from lightning_dfdl.rules.matchers import Between, Condition, Missing, OneOf, Region, as_condition, leaves
from lightning_dfdl.rules.regions import closed
from lightning_dfdl.rules.rule import swept

Category = str | float
_RAMPS, _MOST_CATEGORIES, _MOST_EDGES = 12, 100, 24
_EDGE_WIDTH = 1e-3  # of a column's range
_STRAIGHT = 0.5  # the standard deviation of the ramp that spans a whole column


class Ramp(NamedTuple):
    """One input of the network. It rises from 0 at ``low`` to 1 at ``high``, less ``centre``, times ``scale``.

    A gap, and any cell outside ``least`` to ``most``, has ``fill`` in place of that rise. So one form serves a number's
    ramp, a category's indicator and the mark of a gap, which has no rise.
    """

    low: float
    high: float
    least: float = -math.inf
    most: float = math.inf
    fill: float = 0.0
    centre: float = 0.0
    scale: float = 1.0


class Reading(NamedTuple):
    """How one column is read.

    Attributes:
        kind: ``number``, ``time``, ``duration`` or ``category``. Times and durations count seconds.
        categories: Those that it knows. A cell is read as its place among them.
        ordered: How many of them, from the first on, have an order.
        span: The least and the greatest value in training.
        ramps: Its inputs. A column without any is not read.
    """

    name: Field
    kind: str
    categories: tuple[Category, ...] = ()
    ordered: int = 0
    span: tuple[float, float] = (0.0, 0.0)
    ramps: tuple[Ramp, ...] = ()


def readings_of(frame: Frame, rules: RuleSet, trained: Sequence[Rule], left_out: Sequence[Field]) -> list[Reading]:
    """Return how to read each column, so that the network can follow the directions and learn the ``trained`` rules."""
    directions = [(rule, own) for rule in rules if (own := swept(rule))]
    conditions = [leaf for rule in trained for leaf in leaves(as_condition(rule.when).bound(frame))]
    for field in (*left_out, *(own.field for _, own in directions)):
        frame.cells(field)  # refuses an unknown column
    found = []
    for name in frame.names:
        source = _Source(
            frame,
            name,
            [(rule, one) for rule, one in directions if frame.name_of(one.field) == name],
            [leaf for leaf in conditions if list(map(frame.name_of, leaf.fields)) == [name]],
        )
        reading = source.reading()
        found.append(reading._replace(ramps=()) if name in map(frame.name_of, left_out) else reading)
    return found


class _Source:
    """One column of the training table, with the directions along it and the conditions on it."""

    def __init__(
        self, frame: Frame, name: Field, directions: list[tuple[Rule, Direction]], conditions: list[Condition]
    ) -> None:
        self._frame, self._name, self._directions, self._conditions = frame, name, directions, conditions
        self._domain, self._markers = frame.domain(name), frame.door.otherwise.markers
        self._type = Column(frame.cells(name), Use(typed=True, markers=self._markers)).type
        if self._type.listed or self._type.kind == "opaque":
            raise DataError(f"The column {name!r} holds lists or objects. Drop it, or make columns of its values.")

    def reading(self) -> Reading:
        """Read it as numbers where that is possible, unless its type or a direction lists categories."""
        order, own, numbers = self._order(), self._type, None
        listed = order or (self._domain.declared and not self._directions)
        if not (listed or own.kind == "category" or (own.text and own.kind == "flag")):
            with suppress(RuleError):  # codes, of which the first looked like a number
                numbers = as_number_cells(self._frame, self._name, self._markers)
        if numbers is not None:
            return self._of_numbers(numbers)
        if self._directions and not order:
            raise RuleError(
                f"Rule {self._directions[0][0].name!r} sweeps {self._name!r}, which holds neither numbers nor dates. "
                f"For categories, give their order, as in 'increases with {self._name}: low, mid, high'."
            )
        return self._of_categories(order)

    def _order(self) -> Sequence[object]:
        domain, directions = self._domain, [direction for _, direction in self._directions]
        if any(direction.over is None for direction in directions):
            if domain.ordered:
                return domain.declared
            if self._type.text and self._type.kind == "flag":
                return list(domain.cells_for(("no", "yes")))
        if not directions or not all(direction.categories for direction in directions):
            return ()
        order = domain.cells_for(max((direction.categories for direction in directions), key=len)).tolist()
        if not set(order) & set(domain.values):
            raise RuleError(
                f"Rule {self._directions[0][0].name!r} orders {order}, and {self._name!r} holds none of them. "
                f"Use its own values, such as {domain.values[:5]}."
            )
        return list(order)

    def _of_categories(self, order: Sequence[object]) -> Reading:
        values, codes = self._domain.column.categories
        counts = np.bincount(codes, minlength=len(values))
        commonest = [values[n] for n in np.argsort(-counts, kind="stable")[:_MOST_CATEGORIES] if counts[n] > 1]
        named = [value for leaf in self._conditions if isinstance(leaf, OneOf) for value in leaf.values]
        named = ["no", "yes"] if named and self._type.kind == "flag" else named  # and not all their spellings
        by_key: dict[str, Category] = {}
        for value in map(plain, [*order, *commonest, *self._domain.cells_for(tuple(named[:_MOST_CATEGORIES]))]):
            if value is not None:
                builtin = value if type(value) in (str, int, float, bool) else str(value)
                by_key.setdefault(self._domain.column.use.key(str(value)), builtin)
        categories = tuple(by_key.values())
        cells = as_code_cells(self._frame, self._name, categories)
        ramps = _levelled([Ramp(place - 1, place, 0, len(order) - 1) for place in range(1, len(order))], cells)
        ramps += [Ramp(place - 1, place, place, place) for place in range(len(order), len(categories))]
        return Reading(self._name, "category", categories, len(order), (0, len(order) - 1), self._fitted(ramps, cells))

    def _of_numbers(self, cells: Floats) -> Reading:
        known = cells[np.isfinite(cells)]
        kind = self._type.kind if self._type.kind in ("time", "duration") else "number"
        if not len(known):
            return Reading(self._name, kind)
        knots = np.unique(known)
        span = float(knots[0]), float(knots[-1])
        knots = knots if len(knots) <= _RAMPS + 1 else np.quantile(known, np.linspace(0, 1, _RAMPS + 1))
        ranges = [end for _, direction in self._directions if not direction.categories for end in direction.over or ()]
        edges = self._edges(span[1] - span[0], 1.0 if kind == "number" else SECOND)
        points = np.unique([*knots, *edges, *np.clip(ranges, *span)]).tolist()
        ramps = self._fitted(_levelled(list(map(Ramp, points, points[1:])), cells), cells)
        if len(knots) > 2:  # it makes a straight line cheap, which many short ramps would have to agree on
            ramps += self._fitted([Ramp(*span, scale=_STRAIGHT * (span[1] - span[0]) / known.std())], cells, gap=False)
        return Reading(self._name, kind, span=span, ramps=ramps)

    def _edges(self, width: float, unit: float) -> list[float]:
        """Return both sides of each threshold in the trained rules. It may lie outside the data."""
        regions = [leaf.region(self._frame) for leaf in self._conditions if isinstance(leaf, Between)]
        named = [number for leaf in self._conditions if isinstance(leaf, OneOf) for number in leaf.numbers]
        step, found = self._domain.step, []
        beside = step / unit or _EDGE_WIDTH * (width or 1.0)
        for region in [*regions, *(Region(self._name, number, number) for number in named)][:_MOST_EDGES]:
            low, high = (float(end[0]) / unit for end in closed([region], step))
            found += [low - beside, low, high, high + beside]
        return list(filter(math.isfinite, found))

    def _fitted(self, ramps: list[Ramp], cells: Floats, *, gap: bool = True) -> tuple[Ramp, ...]:
        """Centre ramps on the training rows, where a gap counts as the average, and add a mark for gaps."""
        found, gaps = [], np.isnan(cells)
        for ramp in ramps:
            rise = _rises(ramp, cells)
            fill = float(rise.mean()) if ramp.least < ramp.most and len(rise) else 0.0
            centre = (rise.sum() + fill * (len(cells) - len(rise))) / len(cells)
            found.append(Ramp(*map(float, ramp._replace(fill=fill, centre=centre))))
        if gap and (gaps.any() or any(isinstance(leaf, Missing) for leaf in self._conditions)):
            found.append(Ramp(0.0, 0.0, fill=1.0, centre=float(gaps.mean())))
        return tuple(found)


def _rises(ramp: Ramp, cells: Floats) -> Floats:
    """Return how far a ramp has risen in the cells that it reads."""
    inside = cells[(ramp.least <= cells) & (cells <= ramp.most)]
    return np.asarray((inside.clip(ramp.low, ramp.high) - ramp.low) / (ramp.high - ramp.low))


def _levelled(ramps: list[Ramp], cells: Floats) -> list[Ramp]:
    """Scale a column's ramps, so that the penalty is not far harder on columns with few values, nor on rare values."""
    variances = np.array([rise.var() if len(rise := _rises(ramp, cells)) else 0.0 for ramp in ramps])
    scales = np.sqrt(0.4 / (variances.sum() + 0.2) / (variances + 0.02))
    return [ramp._replace(scale=scale) for ramp, scale in zip(ramps, scales, strict=True)]
