"""The values over which a direction rule moves its field."""

from collections.abc import Sequence

import numpy as np

from lightning_dfdl.errors import RuleError
from lightning_dfdl.frames import Domain, Frame
from lightning_dfdl.frames.cells import DAY
from lightning_dfdl.frames.column import Cells
from lightning_dfdl.rules.matchers import Between, Condition, OneOf, Region
from lightning_dfdl.rules.matchers.comparisons import Relation
from lightning_dfdl.rules.predictions import Floats, Ints
from lightning_dfdl.rules.regions import closed
from lightning_dfdl.rules.rule import Rule, swept

FEW = 64  # values, all of which an audit visits
_EVEN, _QUANTILES, _COMMON, _COMMON_SHARE = 17, 17, 16, 0.01
_LEVELS = np.linspace(0, 1, 65)


class Sweep:
    """A field's range, and where in it the data lies. Ordered categories stand at 0, 1, 2 and so on.

    Args:
        rule: The direction.
        domain: The field's values in the data.
        conditions: Every plain condition of the sheet. An audit visits both sides of those that read the field.
    """

    def __init__(self, rule: Rule, domain: Domain, conditions: Sequence[Condition]) -> None:
        direction = swept(rule)
        assert direction is not None
        self.field, self._domain = direction.field, domain
        self._conditions = [leaf for leaf in conditions if self.field in leaf.fields]
        declared = tuple(domain.declared) if domain.ordered and not direction.over else ()
        order: tuple[object, ...] = direction.categories or declared
        self.categories = domain.cells_for(order) if order else None
        try:
            points = domain.points if self.categories is None else self._places(self.categories)
        except RuleError as error:
            raise RuleError(
                f"Rule {rule.name!r} sweeps {self.field!r}, which has to hold numbers or dates. {error} For "
                f"categories, "
                f"give their order, as in 'increases with {self.field}: low, mid, high'."
            ) from None
        if (order or direction.over is None) and (not len(points) or points[0] == points[-1]):
            raise RuleError(
                f"Rule {rule.name!r} sweeps {self.field!r}, and the data shows no range for it. Give one with "
                f"over=(low, high)."
            )
        self.low, self.high = (points[0], points[-1]) if order or direction.over is None else direction.over
        self.step = 1.0 if order else domain.step * (not domain.step or self.low % 1 == self.high % 1 == 0)
        self._points = points[(self.low <= points) & (points <= self.high)]
        inner = self._points[(self.low < self._points) & (self._points < self.high)]
        self._quantiles = np.quantile(np.append(inner, [self.low, self.high]), _LEVELS)

    def _places(self, categories: Cells) -> Floats:
        if self._domain.values and not set(categories.tolist()) & set(self._domain.values):
            raise RuleError(f"It holds none of {categories.tolist()}.")
        return np.arange(len(categories), dtype=np.float64)

    def cells_at(self, points: Floats) -> Cells:
        """Return the field's cells at some points."""
        return self._domain.cells_at(points) if self.categories is None else self.categories[points.astype(np.intp)]

    def axis(self, points: Floats) -> tuple[str, Floats]:
        """Return the name of a plot's axis, and where some points lie on it."""
        kind = self._domain.column.type.kind
        if self.categories is not None:
            return (
                f"{self.field} ({', '.join(f'{place} = {name}' for place, name in enumerate(self.categories))})",
                points,
            )
        if kind == "time":
            return f"{self.field} (year)", 1970 + points / DAY / 365.2425
        return (f"{self.field} (days)", points / DAY) if kind == "duration" else (str(self.field), points)

    def _at(self, shares: Floats, by_data: object) -> Floats:
        even = self.low + shares * (self.high - self.low)
        points = np.where(by_data, np.interp(shares, _LEVELS, self._quantiles), even)  # type: ignore[call-overload]
        return np.asarray(np.rint(points / self.step) * self.step if self.step else points)

    def _either_side(self, region: Region) -> list[Floats]:
        """Return the last point before each end of a region, and the first one after it."""
        inside = closed([region], self.step)
        below = closed(
            [Region(self.field, high=region.low, open_ends=(False, np.logical_not(region.open_ends[0])))], self.step
        )
        above = closed(
            [Region(self.field, low=region.high, open_ends=(np.logical_not(region.open_ends[1]), False))], self.step
        )
        return [*inside, below[1], above[0]]

    def grid(self, frame: Frame) -> Floats:
        """Return the sorted points that an audit visits in every row.

        They are all the data's values where it has few, and otherwise its common ones and its quantiles. To those come
        evenly spaced points, and both sides of each threshold in the sheet.
        """
        values, counts = np.unique(self._points, return_counts=True)
        found = [self._at(np.linspace(0, 1, _EVEN), False)]
        if len(values) > FEW:
            commonest = np.argsort(-counts, kind="stable")[:_COMMON]
            values = values[commonest[counts[commonest] >= _COMMON_SHARE * len(self._points)]]
            found.append(self._at(np.linspace(0, 1, _QUANTILES), True))
        for leaf in self._conditions if self.categories is None else ():
            regions = [leaf.region(frame)] if isinstance(leaf, Between) else []
            regions += [Region(self.field, at, at) for at in (leaf.numbers[:FEW] if isinstance(leaf, OneOf) else ())]
            found += [points for region in regions for points in self._either_side(region)]
        points = np.unique(np.concatenate([values, *found]))
        return np.asarray(points[(self.low <= points) & (points <= self.high)])

    def crossings(self, frame: Frame) -> Floats:
        """Return (rows, points) on both sides of each row's own thresholds, as in ``amount > 500 * duration``."""
        found = [np.zeros((len(frame), 0))]
        for leaf in self._conditions if self.categories is None else ():
            if isinstance(leaf, Relation) and (region := leaf.solved(frame, self.field)) is not None:
                low, high, below, above = (np.broadcast_to(own, len(frame)) for own in self._either_side(region))
                found.append(np.where(np.isfinite(low), [low, below], [high, above]).T)
        return np.nan_to_num(np.hstack(found), nan=self.low).clip(self.low, self.high)

    def drawn(self, points: int, shift: Floats, coin: Floats) -> Floats:
        """Return (rows, points) sorted points to train on, from two uniform numbers a row.

        They hold both ends. The others spread evenly over the range in half the rows, and over the data in the rest.
        """
        shares = (np.arange(-1, points - 1) + shift[:, None]) / max(points - 2, 1)
        shares[:, 0], shares[:, -1] = 0.0, 1.0
        return self._at(shares, coin[:, None] < 0.5)


def without_lone_points(segments: Ints) -> Ints:
    """Return the (rows, points) segments of sweeps with -1 for each point that has no other to be compared with."""
    keys = segments + 1 + np.arange(len(segments))[:, None] * (segments.shape[1] + 1)
    return np.where(np.bincount(keys.ravel())[keys] > 1, segments, -1)
