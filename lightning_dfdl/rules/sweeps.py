"""The values over which a direction rule moves its field."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from lightning_dfdl.errors import RuleError
from lightning_dfdl.rules.predictions import Floats
from lightning_dfdl.rules.records import items, read_field
from lightning_dfdl.rules.rule import Rule, failure, swept
from lightning_dfdl.rules.values import MISSING_NUMBERS

_LEVELS = np.linspace(0, 1, 65)


def numbers_in(rule: Rule, record: Any, where: object) -> list[float]:
    """Return the values that a record holds in the field that a rule sweeps."""
    direction = swept(rule)
    assert direction is not None
    try:
        found = items(read_field(record, direction.field))
        given = (item for item in found if not (isinstance(item, str) and item.strip().casefold() in MISSING_NUMBERS))
        return list(map(float, given))
    except (RuleError, TypeError, ValueError) as error:
        cause = (
            error if isinstance(error, RuleError) else RuleError(f"{direction.field!r} has to hold numbers: {error}.")
        )
        raise failure(rule, "direction", where, cause) from error


class Sweep:
    """A field's range, and where in it the data lies. A field of whole numbers is swept in whole numbers."""

    def __init__(self, rule: Rule, seen: Iterable[float] | Floats) -> None:
        direction, values = swept(rule), np.fromiter(seen, dtype=np.float64)
        assert direction is not None
        values = values[np.isfinite(values)]
        if direction.over is None and (not len(values) or values.min() == values.max()):
            raise RuleError(
                f"Rule {rule.name!r} sweeps {direction.field!r}, and the data shows no range for it. "
                "Give one with over=(low, high)."
            )
        self.field = direction.field
        self.low, self.high = direction.over or (float(values.min()), float(values.max()))
        ends = np.array([self.low, self.high])
        self.whole = len(values) > 0 and not (np.append(values, ends) % 1).any()
        self._quantiles = np.quantile(np.append(values[(self.low < values) & (values < self.high)], ends), _LEVELS)

    def _at(self, shares: Floats, by_data: Any) -> Floats:
        even = self.low + shares * (self.high - self.low)
        values = np.where(by_data, np.interp(shares, _LEVELS, self._quantiles), even)
        return np.asarray(np.rint(values) if self.whole else values)

    def grid(self, points: int) -> Floats:
        """Return sorted values to measure on: ``points`` evenly spaced ones, and up to half as many among the data.

        A skewed field, such as an income, has nearly all its rows between the first two even points.
        """
        even, dense = np.linspace(0, 1, max(points, 2)), np.linspace(0, 1, points // 2 + 2)
        return np.unique(np.append(self._at(even, False), self._at(dense, True)))

    def drawn(self, points: int, shift: Floats, coin: Floats) -> Floats:
        """Return (rows, points) sorted values to train on, from two uniform numbers a row.

        They hold both ends. The others spread evenly over the range in half the rows, and over the data in the rest.
        """
        shares = (np.arange(-1, points - 1) + shift[:, None]) / max(points - 2, 1)
        shares[:, 0], shares[:, -1] = 0.0, 1.0
        return self._at(shares, coin[:, None] < 0.5)
