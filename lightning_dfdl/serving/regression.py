"""Enforcing bins, floors and ceilings on a number. The nearest allowed value is at an edge, so every edge is tried."""

from collections.abc import Sequence

import numpy as np

from lightning_dfdl.rules.predictions import Floats
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.rules.terms import SLACK, Forbidden, Range, Term, Wanted
from lightning_dfdl.serving.arrays import NUMPY, ROUNDING, Array, Form, Ops, rounded
from lightning_dfdl.serving.enforcer import Enforcer

_SMALLEST = 2.0**-24  # the least positive float16


class Regression(Enforcer):
    """Moves a value to the nearest that its musts allow."""

    def __init__(self, space: OutputSpace, terms: Sequence[Sequence[Term]], always: Sequence[bool]) -> None:
        super().__init__(space, terms, always)
        owned = [(must, term) for must, own in enumerate(terms) for term in own]
        bins = [(must, term) for must, term in owned if isinstance(term, Wanted | Forbidden)]
        ranges = [(must, term) for must, term in owned if isinstance(term, Range)]
        self.owners, self.searched = np.array([must for must, _ in [*bins, *ranges]], dtype=np.int64), []
        self._members = np.zeros((len(space.atoms), len(bins)))
        for column, (_, term) in enumerate(bins):
            self._members[term.atoms, column] = 1
        self._wanted = np.array([isinstance(term, Wanted) for _, term in bins], dtype=bool)
        self._ranges = np.array([(term.low, term.high) for _, term in ranges]).reshape(-1, 2)
        self._tables: dict[Form, tuple[Floats, Floats, Floats]] = {}

    def decisions(self, ops: Ops, scores: Array, form: Form) -> Array:
        return scores[:, 0]

    def _breaks(self, ops: Ops, values: Array, slack: float = SLACK) -> Array:
        found = []
        if len(self._wanted):
            low, high = map(ops.constant, self.space.edges.T)
            hits = ops.floats((low <= values) & (values < high)) @ ops.constant(self._members)
            found.append((hits > 0) ^ ops.constant(self._wanted))
        if len(self._ranges):
            (low, high), room = map(ops.constant, self._ranges.T), ops.constant(slack) * abs(values)
            found.append((values < low - room) | (values > high + room))
        return ops.xp.concatenate(found, axis=1) if found else values[:, :0] > 0

    def broken(self, ops: Ops, scores: Array, matches: Array, form: Form) -> Array:
        return self._breaks(ops, scores) & ops.take(matches, self.owners)

    def _candidates(self, form: Form) -> tuple[Floats, Floats, Floats]:
        """Return values at the edges, the checks that each breaks, and those that it breaks once it is rounded."""
        if form not in self._tables:
            edges = np.concatenate([self.space.edges.ravel(), self._ranges.ravel(), [0.0]])
            edges = edges[np.isfinite(edges)]
            around = [edges, _around(edges, form.dtype), _around(edges, form.precision)]
            values = np.unique(rounded(np.concatenate(around), form.dtype))
            values = values[np.isfinite(values)][:, None]
            coarse = rounded(values, form.precision)
            coarse = np.where(np.isfinite(coarse), coarse, values)  # no margin helps a value that overflows
            exact = self._breaks(NUMPY, values)
            fragile = self._breaks(NUMPY, values, 0.0) | self._breaks(NUMPY, coarse)
            self._tables[form] = values[:, 0], exact.T.astype(float), fragile.T.astype(float)
        return self._tables[form]

    def nearest(self, ops: Ops, scores: Array, matches: Array, form: Form) -> Array:
        xp, live = ops.xp, ops.floats(ops.take(matches, self.owners))
        values, exact, fragile = map(ops.constant, self._candidates(form))
        allowed = live @ exact == 0
        # The nearest on each side comes first, since a far score would drown the differences between neighbours.
        above = xp.amin(xp.where(allowed & (values >= scores), values, np.inf), axis=1, keepdims=True)
        below = xp.amax(xp.where(allowed & (values <= scores), values, -np.inf), axis=1, keepdims=True)
        best = xp.where(scores - below <= above - scores, below, above)
        distance = xp.where(live @ fragile == 0, abs(values - best), np.inf)
        near = xp.amin(distance, axis=1, keepdims=True) <= 4 * form.rounding * abs(best) + 2 * _SMALLEST
        return xp.where(near, values[distance.argmin(axis=1)][:, None], best)


def _around(edges: Floats, dtype: str) -> Floats:
    """Return the number nearest to each edge that a format holds, and its two neighbours there."""
    held = rounded(edges, dtype)
    held = held[np.isfinite(held)]
    step = np.maximum(1.01 * ROUNDING[dtype] * np.abs(held), _SMALLEST if dtype == "float16" else 2.0**-126)
    return rounded(np.concatenate([held - step, held, held + step]), dtype)
