"""Which of a row's counterfactuals fares worst under a rule.

A *line* is one prediction: a row's, or that for one of its tokens or pixels. Each line has an owner, and nothing here
asks which of the two it is.
"""

from collections.abc import Sequence

import numpy as np

from lightning_dfdl.rules.predictions import Floats, Ints, Predictions
from lightning_dfdl.rules.terms import Term, Trend, margins


def least_of_each(groups: Ints, *keys: Floats) -> Ints:
    """Return, for each group in order, the place of its least key. A later key settles ties.

    >>> least_of_each(np.array([0, 0, 1, 1]), np.array([3.0, 2.0, 1.0, 1.0])).tolist()
    [1, 2]
    """
    order = np.lexsort((*keys[::-1], groups))
    return np.asarray(order[np.diff(groups[order], prepend=-1) != 0])


def worst_tries(margin: Floats, tries: Ints, rows: Ints) -> Ints:
    """Return the lines of each row's worst try: the one in which the fewest lines obey, and then by the least margin.

    Args:
        margin: Each line's.
        tries: The try that owns each line.
        rows: The row that each try was made from.
    """
    present, owners = np.unique(tries, return_inverse=True)
    obeying = np.bincount(owners, margin >= 0) / np.bincount(owners)
    least = np.minimum(margin[least_of_each(owners, margin)], 0)  # of those that obey, the first is as good as any
    return np.flatnonzero(np.isin(owners, least_of_each(rows[present], obeying, least)))


def worst_pairs(terms: Sequence[Term], said: Predictions, sweeps: Ints, segments: Ints) -> tuple[Ints, Ints]:
    """Return the earlier and the later line of the pair that goes furthest the wrong way in each sweep.

    Args:
        terms: The rule's. A fall is greatest from the highest point so far, so only those pairs are compared.
        said: The lines, with each sweep's in the order of its points.
        sweeps: The sweep of each line: its row, or a position of its row.
        segments: Only lines of one segment pair up.
    """
    order = np.lexsort((segments, sweeps))
    starts = (np.diff(sweeps[order], prepend=-1) != 0) | (np.diff(segments[order], prepend=-1) != 0)
    offsets, later, pairs = starts.cumsum() * len(order), np.flatnonzero(~starts), []
    for term in (term for term in terms if isinstance(term, Trend)):
        heights = np.where(said.valid, term.sign * said.mass(term.atoms), np.inf)[order]
        by_height = np.argsort(heights, kind="stable")
        peaks = by_height[np.maximum.accumulate(offsets + np.argsort(by_height)) - offsets]
        pairs.append(order[[peaks[later - 1], later]])
    first, second = np.hstack(pairs)
    worst = least_of_each(sweeps[second], margins(terms, said.take(second), said.take(first)))
    return first[worst], second[worst]


def shares(groups: Ints) -> Floats:
    """Return weights with which the lines of each group add up to 1. A row's positions are not independent evidence."""
    _, owners, counts = np.unique(groups, return_inverse=True, return_counts=True)
    return np.asarray(1 / counts[owners])
