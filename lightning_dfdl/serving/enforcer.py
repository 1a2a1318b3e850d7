"""The guard's core: from flat (rows, width) scores and a rows-by-musts table of matches to scores that obey."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from lightning_dfdl.frames import Field
from lightning_dfdl.rules.predictions import PROBABILITY_RANGE, Bools, Floats, Ints
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.rules.terms import Term
from lightning_dfdl.serving.arrays import NUMPY, Array, Form, Ops, rounded

FINE, JUNK, CONFLICT, TIMED_OUT = range(4)
_ROWS, _SCORES = 2048, 2**17  # the most that are repaired at once, so that they stay in the processor's cache


class Enforced(NamedTuple):
    """Scores (rows, width) in double precision, which rows were changed, and each row's failure or ``FINE``."""

    scores: Floats
    changed: Bools
    failures: Ints


class Enforcer(ABC):
    """Checks and repairs one kind of task. Methods that take ``ops`` branch on no value, so they can be exported.

    Args:
        space: The rules' output space.
        terms: Each must's terms, without those that compare two inputs.
        always: Which musts match every row.

    Attributes:
        owners: The must behind each column of ``broken``.
        searched: The musts that ``nearest`` may leave to ``search``, which no graph can hold.
    """

    owners: Ints
    searched: list[int]

    def __init__(self, space: OutputSpace, terms: Sequence[Sequence[Term]], always: Sequence[bool]) -> None:
        self.space, self.terms, self.always = space, terms, np.array(always, dtype=bool)

    def valid(self, ops: Ops, scores: Array, form: Form) -> Array:
        """Return which rows are no junk, as ``OutputSpace.predictions`` has it."""
        if not form.logits:
            low, high = map(ops.constant, PROBABILITY_RANGE)
            return ((scores >= low) & (scores <= high)).all(axis=1)
        return (scores < np.inf).all(axis=1) & (scores > -np.inf).any(axis=1)

    def demands(self, ops: Ops, matches: Array, cells: Mapping[Field, Array]) -> Array:
        """Return what the other methods take as ``matches``, given the numbers in the columns that bounds read."""
        return matches

    @abstractmethod
    def decisions(self, ops: Ops, scores: Array, form: Form) -> Array:
        """Return each row's label, its (rows, labels) truth values, or its value."""

    @abstractmethod
    def broken(self, ops: Ops, scores: Array, matches: Array, form: Form) -> Array:
        """Return a (rows, checks) table of what each row breaks."""

    @abstractmethod
    def nearest(self, ops: Ops, scores: Array, matches: Array, form: Form) -> Array:
        """Return the nearest scores that obey, where a closed form finds them. The caller checks the result."""

    def search(self, scores: Floats, matches: Bools, form: Form, deadline: float) -> Iterator[Floats]:
        """Yield answers for one row that ``nearest`` could not mend, the best first."""
        return iter(())

    def blamed(self, ops: Ops, before: Array, after: Array, matches: Array, form: Form) -> Array:
        """Return a table like ``broken`` of what made each row change as it did."""
        return self.broken(ops, before, matches, form)

    def enforce(
        self, scores: Floats, matches: Bools, skipped: Bools, form: Form, time_limit: float, stop: bool
    ) -> Enforced:
        """Mend the rows that break a must, but for the ``skipped``. With ``stop``, the first failure ends the work."""
        failures, changed = np.zeros(len(scores), dtype=np.int64), np.zeros(len(scores), dtype=bool)
        result, conflicts, timed_out = scores.copy(), set[bytes](), False
        chunk = min(_ROWS, _SCORES // scores.shape[1] + 1)
        with np.errstate(all="ignore"):
            valid = self.valid(NUMPY, scores, form)
            failures[~valid & ~skipped] = JUNK
            valid &= ~skipped
            for start in range(0, 0 if stop and failures.any() else len(scores), chunk):
                part = slice(start, start + chunk)
                breaks = self.broken(NUMPY, scores[part], matches[part], form).any(axis=1)
                rows = start + np.flatnonzero(breaks & valid[part])
                if not len(rows):
                    continue
                mended = self.nearest(NUMPY, np.asfortranarray(scores[rows]), matches[rows], form)
                result[rows] = mended = rounded(mended, form.dtype)
                changed[rows] = True
                for row in rows[~self._obeys(mended, matches[rows], form)]:
                    if (pattern := matches[row].tobytes()) in conflicts or timed_out:
                        failures[row] = CONFLICT if pattern in conflicts else TIMED_OUT
                        continue
                    failures[row] = self._search_row(scores[row], matches[row], form, time_limit, out=result[row])
                    timed_out = failures[row] == TIMED_OUT
                    if failures[row] == CONFLICT:
                        conflicts.add(pattern)
                    if failures[row] and stop:
                        return Enforced(result, changed, failures)
        return Enforced(result, changed & (failures == FINE), failures)

    def _obeys(self, scores: Floats, matches: Bools, form: Form) -> Bools:
        return np.asarray(self.valid(NUMPY, scores, form) & ~self.broken(NUMPY, scores, matches, form).any(axis=1))

    def _search_row(self, scores: Floats, matches: Bools, form: Form, time_limit: float, out: Floats) -> int:
        try:
            for answer in self.search(scores, matches, form, time.monotonic() + time_limit):
                out[:] = rounded(answer, form.dtype)
                if self._obeys(out[None], matches[None], form)[0]:
                    return FINE
        except TimeoutError:
            return TIMED_OUT
        return CONFLICT


def minimise(costs: Floats, constraints: list[Any], bounds: Any, deadline: float, whole: Any = 0) -> Floats | None:
    """Return the proven optimum of a linear programme, or ``None`` if it has no solution."""
    options = {"time_limit": max(deadline - time.monotonic(), 1e-6), "mip_rel_gap": 0.0}
    result = optimize.milp(costs, constraints=constraints, bounds=bounds, integrality=whole, options=options)
    if result.status == 1:
        raise TimeoutError
    return np.asarray(result.x) if result.success else None
