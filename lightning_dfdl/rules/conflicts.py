"""Whether any one prediction can obey some terms together, and whether any two can obey a paired term."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from scipy import optimize, sparse

from lightning_dfdl.rules.predictions import Bools, Floats, Ints
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.rules.terms import (
    SLACK,
    Atoms,
    Forbidden,
    Linear,
    Range,
    Shares,
    Steady,
    Term,
    Trend,
    Wanted,
    factors_of,
    linear,
)

_TIE = 1e-5  # a label that only ties with another is not the prediction
_ROUNDING = 1e-9


def satisfiable(space: OutputSpace, terms: Iterable[Term]) -> bool:
    """Return whether some output obeys all the terms that are not paired. A soft rule asks for a label it supports."""
    terms = list(terms)
    if (interval := interval_of(space, terms)) is not None:
        return interval[0] <= interval[1]
    given = list(dict.fromkeys(Wanted(term.support) if isinstance(term, Shares) else term for term in terms))
    wanted = [term for term in given if isinstance(term, Wanted)]
    forbidden = {atom for term in given if isinstance(term, Forbidden) for atom in term.atoms}
    ranges = [term for term in given if isinstance(term, Range)]
    if space.regression:
        return _some_values(space, given) and (not space.atoms or _some_value(space, wanted, forbidden, ranges))
    if space.multilabel:
        return _some_labels(space, wanted, forbidden, ranges)
    allowed = set.intersection(*(set(term.atoms) for term in wanted)) - forbidden if wanted else None
    if not (len(forbidden) < len(space.atoms) if allowed is None else allowed):
        return False
    if all(len(term.atoms) == 1 for term in ranges):
        return not ranges or _some_winner(len(space.atoms), allowed, forbidden, ranges)
    return _some_distribution(space, allowed, forbidden, ranges)


def interval_of(space: OutputSpace, terms: Iterable[Term]) -> tuple[float, float] | None:
    """Where an output is one number, return the interval to which some terms hold it, and otherwise ``None``.

    That number is the second of two labels' probability, or the value of a regression without bins.
    """
    if not (space.binary or (space.regression and not space.atoms and space.width == 1)):
        return None
    low, high = (0.0, 1.0) if space.binary else (-math.inf, math.inf)
    for term in terms:
        if isinstance(term, Range) and len(term.atoms) == 2:
            low = low if term.low <= 1 <= term.high else math.inf
        elif isinstance(term, Range):
            least, most = (
                (1 - term.high - _ROUNDING, 1 - term.low + _ROUNDING) if term.atoms == (0,) else (term.low, term.high)
            )
            low, high = max(low, least), min(high, most)
        elif isinstance(term, Linear):
            edge = math.nan if term.columns else term.low / term.factors[0]
            low, high = (max(low, edge), high) if term.factors[0] > 0 else (low, min(high, edge))
        elif not term.paired:
            named = term.support if isinstance(term, Shares) else getattr(term, "atoms", ())
            first, second = ((atom in named) != isinstance(term, Forbidden) for atom in (0, 1))
            low = low if first else max(low, space.threshold + _TIE / 2)
            high = high if second else min(high, space.threshold - _TIE / 2)
    return low, high


def _some_winner(count: int, allowed: set[int] | None, forbidden: set[int], ranges: list[Range]) -> bool:
    """Each label that has a bound gets a column. The rest share two: those that may win, and those that may not."""
    bounded = list({term.atoms[0] for term in ranges})
    wins = [atom not in forbidden if allowed is None else atom in allowed for atom in bounded]
    others = (count - len(forbidden) if allowed is None else len(allowed)) - sum(wins)
    box = np.array([[0.0] * (len(bounded) + 2), [-1.0] * (len(bounded) + 2), np.logical_not([*wins, others, False])])
    for term in ranges:
        own = box[:2, bounded.index(term.atoms[0])]
        own[:] = np.maximum(own, (term.low, -term.high))
    return bool(have_a_winner(box[None], np.array([1] * len(bounded) + [others, count - len(bounded) - others]))[0])


def box_of(space: OutputSpace, terms: Iterable[Term]) -> Floats | None:
    """Return (3, labels): each label's floor, minus its ceiling, and 1 if it may not win. Several join by ``maximum``.

    Terms that say more than that have no box.
    """
    box = np.array([[0.0], [-1.0], [0.0]]).repeat(len(space.atoms), axis=1)
    for term in (term for term in terms if not term.paired):
        if isinstance(term, Range) and len(term.atoms) == 1:
            box[:2, term.atoms[0]] = np.maximum(box[:2, term.atoms[0]], (term.low, -term.high))
        elif isinstance(term, Wanted | Forbidden):
            box[2, np.isin(np.arange(len(space.atoms)), term.atoms, invert=isinstance(term, Wanted))] = 1
        else:
            return None
    return box


def have_a_winner(boxes: Floats, sizes: Ints | int = 1) -> Bools:
    """Return in which (rows, 3, labels) boxes a label can win, given all the probability that the others can spare.

    A column may stand for several labels without bounds, or for none, as ``sizes`` says.
    """
    low, high, barred = boxes[:, 0], -boxes[:, 1], boxes[:, 2]
    share, others = np.minimum(high, 1 - low.sum(axis=1, keepdims=True) + low), sizes - np.eye(low.shape[1])
    room = (np.minimum(high[:, None], share[:, :, None] - _TIE) * others).sum(axis=2)
    leads = share >= _TIE + (low[:, None] * (others > 0)).max(axis=2)
    wins = leads & (barred == 0) & (share + _ROUNDING >= low) & (share + room + _ROUNDING >= 1)
    return np.asarray(wins.any(axis=1) & (low <= high).all(axis=1))


def bounds_on(space: OutputSpace, atoms: Atoms, terms: Iterable[Term]) -> tuple[float, float]:
    """Return the range to which some terms plainly hold the probability of ``atoms``, or a regression's value.

    Among three labels or more, a decision holds it to no exact range. It then counts as one half, which tells which
    way the term pushes.
    """
    low, high, own = -math.inf, math.inf, set(atoms)
    for term in terms:
        if space.regression and isinstance(term, Wanted):
            low, high = max(low, space.edges[term.atoms, 0].min()), min(high, space.edges[term.atoms, 1].max())
        elif space.regression and isinstance(term, Range) and term.atoms == atoms:
            low, high = max(low, term.low), min(high, term.high)
        elif not space.regression and isinstance(term, Range | Wanted | Forbidden) and not getattr(term, "given", ()):
            least, most = _own_bounds(space, term)
            low = max(low, least) if own.issuperset(term.atoms) else low
            high = min(high, most) if own.issubset(term.atoms) else high
            if space.single and own.isdisjoint(term.atoms):
                high = min(high, 1 - least)
                low = max(low, 1 - most) if len(own) + len(term.atoms) == len(space.atoms) else low
    return low, high


def _own_bounds(space: OutputSpace, term: Range | Wanted | Forbidden) -> tuple[float, float]:
    if isinstance(term, Range):
        return term.low, term.high
    cut = space.threshold if space.multilabel or space.binary else 0.5
    cut = 1 - cut if space.binary and term.atoms == (0,) else cut
    return (cut, math.inf) if isinstance(term, Wanted) else (-math.inf, cut)


def pair_satisfiable(space: OutputSpace, pair: Term, before: Sequence[Term], after: Sequence[Term]) -> bool:
    """Return whether two outputs, each under its own terms, can obey a paired one. False is always proved."""
    if isinstance(pair, Trend):
        return not _must_fall(space, pair.atoms, pair.within, *(before, after)[:: pair.sign])
    if isinstance(pair, Steady):
        named = {atom for term in (*before, *after) for atom in getattr(term, "atoms", ())}
        scores = [()] if space.regression and space.width == 1 else [(atom,) for atom in named]
        orders = (before, after), (after, before)
        return not any(_must_fall(space, atoms, pair.within, *order) for atoms in scores for order in orders)
    return satisfiable(space, [term for term in (*before, *after) if not term.on_scores])


def _must_fall(space: OutputSpace, atoms: Atoms, within: float, start: Sequence[Term], end: Sequence[Term]) -> bool:
    """Return whether a score is sure to be higher, by more than ``within``, under ``start`` than under ``end``."""
    low, high = bounds_on(space, atoms, start)[0], bounds_on(space, atoms, end)[1]
    if not low - high > within:
        return False
    between = (low + high - within) / 2
    return not (
        satisfiable(space, [*start, Range(atoms, -math.inf, between + within)])
        or satisfiable(space, [*end, Range(atoms, between, math.inf)])
    )


def _some_values(space: OutputSpace, terms: Iterable[Term]) -> bool:
    """A linear programme over the outputs. A bound that reads a column may leave room in any row, so it is left out."""
    bounds = [term for term in linear(terms) if not term.columns]
    if len(bounds) < 2:
        return True
    constraint = optimize.LinearConstraint(factors_of(bounds, space.width), [term.low for term in bounds])
    return bool(optimize.milp(np.zeros(space.width), constraints=constraint, bounds=optimize.Bounds()).status != 2)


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
    named = set().union(*sets, forbidden, allowed or ())
    kinds = Counter(
        (atom not in forbidden and (allowed is None or atom in allowed), *(atom in s for s in sets)) for atom in named
    )
    if len(named) < len(space.atoms):
        kinds[(allowed is None, *[False] * len(sets))] += len(space.atoms) - len(named)
    for winner in (kind for kind in kinds if kind[0]):
        members = np.array([kind[1:] for kind in [winner, *kinds]], dtype=float).T
        sizes = np.array([1, *(count - (kind == winner) for kind, count in kinds.items())], dtype=float)
        lead = np.diag(-np.ones(len(sizes)))[1:]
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
    clauses = [(set(term.atoms), set(term.given)) for term in wanted]
    if any(len(term.atoms) > 1 for term in ranges):
        return _solvable([*clauses, *((set(), {atom}) for atom in forbidden)], ranges, space.threshold)
    if any(term.low > other.high and term.atoms == other.atoms for term in ranges for other in ranges):
        return False
    forbidden = forbidden | {term.atoms[0] for term in ranges if term.high <= space.threshold}
    clauses += [(set(term.atoms), set()) for term in ranges if term.low > space.threshold]
    clauses = [(on - forbidden, off) for on, off in clauses if forbidden.isdisjoint(off)]
    if all(on for on, _ in clauses) or all(off for _, off in clauses):  # all other labels on will do, or all off
        return True
    return all(on or off for on, off in clauses) and _solvable(clauses, [], space.threshold)


def _solvable(clauses: Sequence[tuple[set[int], set[int]]], ranges: Sequence[Range], threshold: float) -> bool:
    """An integer programme. Each label has a switch, and -log(1 - p), in which a group's probability is a sum."""
    used = set[int]().union(*(on | off for on, off in clauses), *(term.atoms for term in ranges))
    switch, count = {atom: place for place, atom in enumerate(used)}, len(used)

    def summand(p: float) -> float:
        return -math.log1p(-min(max(p, 0), 1 - SLACK))

    rows: list[tuple[dict[int, float], float, float]] = [
        ({switch[a]: 1 for a in on} | {switch[a]: -1 for a in off}, 1 - len(off), math.inf)
        for on, off in clauses
        if on.isdisjoint(off)
    ]
    for term in ranges:
        high = summand(term.high) if term.high < 1 else math.inf
        rows.append(({count + switch[atom]: 1 for atom in term.atoms}, summand(term.low), high))
    for place in range(count) if ranges else ():
        rows.append(({count + place: 1, place: -summand(threshold) - _TIE}, 0, math.inf))
        rows.append(({count + place: 1, place: -summand(1)}, -math.inf, summand(threshold)))
    matrix = sparse.dok_array((len(rows), 2 * count))
    for row, (factors, _, _) in enumerate(rows):
        matrix[row, list(factors)] = list(factors.values())
    result = optimize.milp(
        np.zeros(2 * count),
        constraints=optimize.LinearConstraint(matrix.tocsr(), [row[1] for row in rows], [row[2] for row in rows]),
        integrality=np.repeat([1, 0], count),
        bounds=optimize.Bounds(0, np.repeat([1, math.inf], count)),
        options={"time_limit": 5.0},
    )
    return bool(result.status != 2)  # a conflict has to be proved
