"""The cheapest consistent set of labels for one row, as an integer programme."""

from collections.abc import Sequence

import numpy as np
from scipy import optimize, sparse

from lightning_dfdl.rules.predictions import Bools, Floats, Ints
from lightning_dfdl.rules.terms import Range
from lightning_dfdl.serving.clauses import Clause
from lightning_dfdl.serving.enforcer import minimise
from lightning_dfdl.serving.flips import FlipSearch

_SURE = 30.0  # the hazard of a probability of 1


def hazard(probability: Floats | float) -> Floats:
    """Return ``-ln(1 - p)``, which adds up over a group of independent labels."""
    with np.errstate(divide="ignore"):
        return np.asarray(np.minimum(-np.log1p(-np.clip(probability, 0, 1)), _SURE))


class Programme:
    """Clauses over some labels, as linear constraints."""

    def __init__(self, clauses: Sequence[Clause], labels: Ints) -> None:
        self.labels, self._place = labels, {label: n for n, label in enumerate(labels.tolist())}
        self._musts = np.array([clause.must for clause in clauses], dtype=np.int64)
        self._least = np.array([1.0 - len(clause.given) for clause in clauses])
        table = sparse.lil_array((len(clauses), len(labels)))
        for row, clause in enumerate(clauses):
            for label in clause.labels:
                table[row, self._place[label]] = 1 if label in clause.then else -1
        self._table = table.tocsr()
        sides = [([self._place[a] for a in clause.given], [self._place[a] for a in clause.then]) for clause in clauses]
        self._flips = FlipSearch(sides, len(labels))

    def cheapest(self, costs: Floats, matches: Bools, deadline: float) -> Bools | None:
        """Return which labels to have on, given what each costs when it is on. ``None`` if no set obeys."""
        live = matches[self._musts]
        if (quick := self._flips.cheapest(costs, live)) is not None:
            return quick
        clauses = optimize.LinearConstraint(self._table[live], self._least[live], np.inf)
        found = minimise(costs, [clauses], optimize.Bounds(0, 1), deadline, whole=1)
        return None if found is None else found > 0.5

    def cheapest_in_range(
        self,
        costs: Floats,
        matches: Bools,
        deadline: float,
        start: Floats,
        ranges: Sequence[Range],
        cuts: tuple[float, float],
    ) -> tuple[Bools, Floats] | None:
        """Like ``cheapest``, but also return probabilities near ``start`` that keep floors and ceilings on groups.

        ``cuts`` are the greatest probability that is off and the least that is on. The variables are the decisions, and
        how far each hazard rises and falls.
        """
        count, live, first, (off, on) = len(costs), matches[self._musts], hazard(start), hazard(np.array(cuts))
        one, members = sparse.identity(count), sparse.lil_array((len(ranges), count))
        for row, term in enumerate(ranges):
            members[row, [self._place[atom] for atom in term.atoms]] = 1
        low = hazard(np.array([term.low for term in ranges]))
        high = np.array([hazard(term.high) if term.high < 1 else np.inf for term in ranges])
        table = sparse.bmat(
            [
                [self._table[live], None, None],
                [None, members, -members],
                [-on * one, one, -one],
                [-_SURE * one, one, -one],
            ]
        )
        least = np.concatenate([self._least[live], low - members @ first, -first, np.full(count, -np.inf)])
        most = np.concatenate(
            [np.full(live.sum(), np.inf), high - members @ first, np.full(count, np.inf), off - first]
        )
        moving = 1e-4 / np.maximum(start, 1e-2)  # a logit moves by 1 / p for each unit of hazard
        found = minimise(
            np.concatenate([costs, moving, moving]),
            [optimize.LinearConstraint(table, least, most)],
            optimize.Bounds(0, np.concatenate([np.ones(count), _SURE - first, first])),
            deadline,
            whole=np.arange(3 * count) < count,
        )
        if found is None:
            return None
        chosen, rise, fall = found.reshape(3, count)
        return chosen > 0.5, np.where(rise + fall > 0, -np.expm1(-(first + rise - fall)), start)
