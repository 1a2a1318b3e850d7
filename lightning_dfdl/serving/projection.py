"""Enforcing linear bounds on a regression's outputs, by the nearest point that obeys them all.

That point lies where some of the bounds meet. Outputs that no bound ties together are mended apart, and within such a
group every meeting is tried, for all rows at once.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import optimize
from scipy.sparse.csgraph import connected_components

from lightning_dfdl.errors import RuleError
from lightning_dfdl.frames import Field
from lightning_dfdl.rules.predictions import Floats, Ints
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.rules.terms import Forbidden, Term, Wanted, factors_of, linear
from lightning_dfdl.serving.arrays import NUMPY, Array, Form, Ops
from lightning_dfdl.serving.enforcer import Enforcer

MOST_MEETINGS = 512  # enough for ten quantiles in a chain
_EXACT = 2.0**-40  # the relative error of the arithmetic


class _Group(NamedTuple):
    """Some sides that share outputs. ``moves`` is (sides, meetings x outputs): from shortfalls to each meeting."""

    sides: Ints
    moves: Floats


class Projection(Enforcer):
    """Moves a row's values to the nearest that its musts allow. Parallel bounds share one *side*."""

    def __init__(self, space: OutputSpace, terms: Sequence[Sequence[Term]], always: Sequence[bool]) -> None:
        super().__init__(space, terms, always)
        if any(isinstance(term, Wanted | Forbidden) for own in terms for term in own):
            raise RuleError("The guard cannot enforce bins beside a bound on a sum. Write the bins as bounds too.")
        self._bounds = [term for own in terms for term in linear(own)]
        self.owners = np.repeat(np.arange(len(terms)), [len(linear(own)) for own in terms]).astype(np.int64)
        self._factors = factors_of(self._bounds, space.width)
        self._slack = np.array([term.slack for term in self._bounds])
        self._sizes = np.abs(self._factors).max(axis=1)
        self._sides, self._side_of = np.unique(self._factors / self._sizes[:, None], axis=0, return_inverse=True)
        self._side_of, touched = self._side_of.ravel(), self._sides != 0
        self._rounds = np.bincount(self._side_of, self._slack) > 0
        self._groups, self.searched = list[_Group](), []
        count, groups = connected_components(touched @ touched.T) if len(touched) else (0, np.arange(0))
        for sides in (np.flatnonzero(groups == group) for group in range(count)):
            if (moves := _moves(self._sides[sides])) is not None:
                self._groups.append(_Group(sides, moves))
            else:
                self.searched += np.unique(self.owners[np.isin(self._side_of, sides)]).tolist()

    def demands(self, ops: Ops, matches: Array, cells: Mapping[Field, Array]) -> Array:
        """Return (rows, bounds): the least that each sum may be, or minus infinity where its must does not apply."""
        applies = ops.take(matches, self.owners)
        each = [
            ops.xp.where(applies[:, place], term.least(cells, ops.constant), -np.inf)
            for place, term in enumerate(self._bounds)
        ]
        return ops.xp.stack(each, axis=1) if each else ops.floats(applies)

    def decisions(self, ops: Ops, scores: Array, form: Form) -> Array:
        return scores[:, 0] if self.space.width == 1 else scores

    def valid(self, ops: Ops, scores: Array, form: Form) -> Array:
        return (abs(scores) < np.inf).all(axis=1)

    def _room(self, ops: Ops, scores: Array, least: Array, slack: Floats) -> Array:
        factors = self._factors.T
        return scores @ ops.constant(factors) + abs(scores) @ ops.constant(np.abs(factors) * slack) - least

    def broken(self, ops: Ops, scores: Array, matches: Array, form: Form) -> Array:
        return self._room(ops, scores, matches, self._slack) < 0

    def blamed(self, ops: Ops, before: Array, after: Array, matches: Array, form: Form) -> Array:
        """Those that hold the answer where it is: it rests on them, and their outputs moved."""
        moved = ops.floats(before != after) @ ops.constant(np.abs(self._factors.T)) > 0
        sizes = (abs(before) + abs(after)) @ ops.constant(np.abs(self._factors.T) * (4 * form.rounding))
        return moved & (self._room(ops, after, matches, 0 * self._slack) <= sizes)

    def _tightest(self, ops: Ops, least: Array) -> Array:
        none = ops.xp.full_like(ops.take(least, np.zeros(len(self._sides), dtype=np.int64)), -np.inf)
        return ops.lift(none, self._side_of, least / ops.constant(self._sizes))

    def _margin(self, ops: Ops, scores: Array, form: Form) -> Array:
        """Return how far rounding could move each side's sum."""
        shares = np.where(self._rounds, 1.1 * form.rounding, 8 * _EXACT)
        return abs(scores) @ ops.constant(np.abs(self._sides.T) * shares)

    def nearest(self, ops: Ops, scores: Array, matches: Array, form: Form) -> Array:
        least, breaks = self._tightest(ops, matches), ops.floats(self.broken(ops, scores, matches, form))
        for group in self._groups:
            exact, _ = self._meeting(ops, group, scores, least)
            inside, found = self._meeting(ops, group, scores, least + self._margin(ops, exact, form))
            broken = breaks @ ops.constant(np.isin(self._side_of, group.sides)[:, None] * 1.0) > 0
            scores = ops.xp.where(broken, ops.xp.where(found, inside, exact), scores)
        return scores

    def _meeting(self, ops: Ops, group: _Group, scores: Array, least: Array) -> tuple[Array, Array]:
        """Return the nearest point that obeys a group's sides, and (rows, 1) whether there is one."""
        xp, sides, least = ops.xp, self._sides[group.sides].T, ops.take(least, group.sides)
        short = least - scores @ ops.constant(sides)
        moves = xp.where(least > -np.inf, short, 0.0) @ ops.constant(group.moves)
        moves = moves.reshape(-1, group.moves.shape[1] // len(sides), len(sides))
        error = (abs(scores)[:, None] + abs(moves)) @ ops.constant(np.abs(sides) * _EXACT)
        obeys = (moves @ ops.constant(sides) + error >= short[:, None]).all(axis=2)
        best = xp.where(obeys, (moves * moves).sum(axis=2), np.inf).argmin(axis=1)
        chosen = best[:, None] == ops.constant(np.arange(group.moves.shape[1] // len(sides)))
        return scores + xp.where(chosen[:, :, None], moves, 0.0).sum(axis=1), obeys.any(axis=1)[:, None]

    def search(self, scores: Floats, matches: Array, form: Form, deadline: float) -> Iterator[Floats]:
        least = self._tightest(NUMPY, matches[None])[0]
        if (exact := self._solved(scores, least)) is not None:
            inside = self._solved(scores, least + self._margin(NUMPY, exact, form))
            yield from (exact,) if inside is None else (inside, exact)

    def _solved(self, scores: Floats, least: Floats) -> Floats | None:
        """The least distance under inequalities is a non-negative least squares (Lawson and Hanson, chapter 23)."""
        sides = self._sides[least > -np.inf]
        short = least[least > -np.inf] - sides @ scores
        matrix = np.vstack([sides.T, short / (size := np.abs(short).max())])
        aim = np.append(np.zeros(len(scores)), 1.0)
        left = matrix @ optimize.nnls(matrix, aim)[0] - aim
        return scores - size * left[:-1] / left[-1] if left[-1] < -_EXACT else None


def _moves(sides: Floats) -> Floats | None:
    """Return each meeting's pseudo-inverse, side by side, or ``None`` if there are too many."""
    sizes = range(np.linalg.matrix_rank(sides) + 1)
    if sum(math.comb(len(sides), size) for size in sizes) > MOST_MEETINGS:
        return None
    moves = []
    for meeting in (list(own) for size in sizes for own in combinations(range(len(sides)), size)):
        if not meeting or np.linalg.matrix_rank(sides[meeting]) == len(meeting):
            moves.append(np.zeros(sides.shape))
            moves[-1][meeting] = np.linalg.pinv(sides[meeting]).T * (sides[meeting] != 0).any(axis=0)
    return np.hstack(moves)
