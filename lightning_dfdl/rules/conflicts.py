"""Whether any one prediction can obey some terms together. Paired terms speak of two inputs, and play no part."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from scipy import optimize, sparse

from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.rules.terms import Atoms, Forbidden, Range, Shares, Term, Wanted

_TIE = 1e-5  # a label that only ties with another is not the prediction


def satisfiable(space: OutputSpace, terms: Iterable[Term]) -> bool:
    """Return whether some output obeys all the terms. A soft rule asks here for a label that it supports."""
    given = list(dict.fromkeys(Wanted(term.support) if isinstance(term, Shares) else term for term in terms))
    wanted = [term for term in given if isinstance(term, Wanted)]
    forbidden = {atom for term in given if isinstance(term, Forbidden) for atom in term.atoms}
    ranges = [term for term in given if isinstance(term, Range)]
    if space.regression:
        return _some_value(space, wanted, forbidden, ranges)
    if space.multilabel:
        return _some_labels(space, wanted, forbidden, ranges)
    allowed = set.intersection(*(set(term.atoms) for term in wanted)) - forbidden if wanted else None
    if not (len(forbidden) < len(space.atoms) if allowed is None else allowed):
        return False
    return not ranges or _some_distribution(space, allowed, forbidden, ranges)


def bounds_on(space: OutputSpace, atoms: Atoms, terms: Iterable[Term]) -> tuple[float, float]:
    """Return the range to which some terms plainly hold the probability of ``atoms``, or a regression's value."""
    low, high, own = -math.inf, math.inf, set(atoms)
    for term in terms:
        if space.regression and isinstance(term, Wanted):
            low, high = max(low, space.edges[term.atoms, 0].min()), min(high, space.edges[term.atoms, 1].max())
        elif space.regression and isinstance(term, Range):
            low, high = max(low, term.low), min(high, term.high)
        elif not space.regression and isinstance(term, Range | Wanted | Forbidden) and not getattr(term, "given", ()):
            cut = space.threshold if space.multilabel else 0.5
            least, most = (
                (term.low, term.high)
                if isinstance(term, Range)
                else (cut, math.inf)
                if isinstance(term, Wanted)
                else (-math.inf, cut)
            )
            low = max(low, least) if own.issuperset(term.atoms) else low
            high = min(high, most) if own.issubset(term.atoms) else high
            if space.single and own.isdisjoint(term.atoms):
                high = min(high, 1 - least)
                low = max(low, 1 - most) if len(own) + len(term.atoms) == len(space.atoms) else low
    return low, high


def _some_value(space: OutputSpace, wanted: list[Wanted], forbidden: set[int], ranges: list[Range]) -> bool:
    """The allowed values form intervals, so it is enough to try where one can start."""
    low, high = max([-math.inf, *(term.low for term in ranges)]), min([math.inf, *(term.high for term in ranges)])
    starts = np.nan_to_num(np.append(space.edges.ravel(), low))
    on = space.bins_of(starts[:, None])
    obeys = (low <= starts) & (starts <= high) & ~on[:, list(forbidden)].any(axis=1)
    for term in wanted:
        obeys &= on[:, term.atoms].any(axis=1)
    return bool(obeys.any())


def _some_distribution(space: OutputSpace, allowed: set[int] | None, forbidden: set[int], ranges: list[Range]) -> bool:
    """A linear programme for each possible winner. Labels that no term tells apart share one variable."""
    sets = [set(term.atoms) for term in ranges]
    named = set().union(*sets, forbidden, allowed or ()) | ({0, 1} if space.binary else set())
    kinds = Counter(
        (
            atom not in forbidden and (allowed is None or atom in allowed),
            space.binary and atom,
            *(atom in s for s in sets),
        )
        for atom in named
    )
    if len(named) < len(space.atoms):
        kinds[(allowed is None, False, *[False] * len(sets))] += len(space.atoms) - len(named)
    for winner in (kind for kind in kinds if kind[0]):
        members = np.array([kind[2:] for kind in [winner, *kinds]], dtype=float).T
        sizes = np.array([1, *(count - (kind == winner) for kind, count in kinds.items())], dtype=float)
        odds = space.threshold / (1 - space.threshold) if space.binary else 1.0
        lead = np.diag(-np.ones(len(sizes)))[1:] * (odds if winner[1] else 1 / odds)
        lead[:, 0] = 1  # the winner's probability exceeds each other label's
        constraints = [
            optimize.LinearConstraint(members * sizes, [t.low for t in ranges], [t.high for t in ranges]),
            optimize.LinearConstraint(sizes, 1, 1),
            optimize.LinearConstraint(lead, _TIE, np.inf),
        ]
        if optimize.milp(np.zeros(len(sizes)), constraints=constraints, bounds=optimize.Bounds(0, 1)).success:
            return True
    return False


def _some_labels(space: OutputSpace, wanted: list[Wanted], forbidden: set[int], ranges: list[Range]) -> bool:
    for term in ranges:
        if any(term.low > other.high and set(term.atoms) <= set(other.atoms) for other in ranges):
            return False
        if term.high <= space.threshold:
            forbidden = forbidden | set(term.atoms)
        if term.low > 1 - (1 - space.threshold) ** len(term.atoms):
            wanted = [*wanted, Wanted(term.atoms)]
    clauses = [(set(term.atoms) - forbidden, set(term.given)) for term in wanted if forbidden.isdisjoint(term.given)]
    if all(on for on, _ in clauses) or all(off for _, off in clauses):  # all other labels on will do, or all off
        return True
    return all(on or off for on, off in clauses) and _solvable(clauses)


def _solvable(clauses: Sequence[tuple[set[int], set[int]]]) -> bool:
    entries = [
        (sign, row, atom)
        for row, (on, off) in enumerate(clauses)
        for sign, side in ((1, on), (-1, off))
        for atom in side
    ]
    signs, rows, atoms = zip(*entries, strict=True)
    used, columns = np.unique(atoms, return_inverse=True)
    matrix = sparse.csr_array((signs, (rows, columns)), shape=(len(clauses), len(used)))
    constraint = optimize.LinearConstraint(matrix, [1 - len(off) for _, off in clauses], np.inf)
    result = optimize.milp(
        np.zeros(len(used)),
        constraints=constraint,
        integrality=1,
        bounds=optimize.Bounds(0, 1),
        options={"time_limit": 5.0},
    )
    return bool(result.status != 2)  # a conflict has to be proved
