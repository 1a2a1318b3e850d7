"""The statistics of randomized smoothing (Cohen, Rosenfeld and Kolter, 2019), on plain numbers."""

import math
from collections.abc import Sequence
from decimal import ROUND_FLOOR, Context

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

ABSTAIN = -1
FIRST_LOOK = 100
GROWTH = 1.25

# Few enough digits for a spreadsheet to keep, so that no later step rounds a radius up.
_ROUND_DOWN = Context(prec=12, rounding=ROUND_FLOOR)


def lower_bound(hits: float, n: int, failure_prob: float) -> float:
    """Return the one-sided Clopper-Pearson bound, which exceeds the true rate with at most ``failure_prob``."""
    return float(special.betaincinv(hits, n - hits + 1, failure_prob)) if hits else 0.0


def upper_bound(hits: float, n: int, failure_prob: float) -> float:
    """Return the mirror image of :func:`lower_bound`."""
    return 1.0 - lower_bound(n - hits, n, failure_prob)


def radius(p: float, sigma: float) -> float:
    """Return ``sigma * Phi^-1(p)``, rounded down. It certifies something only where it is positive.

    >>> radius(0.975, 1.0)
    1.95996398454
    """
    return float(_ROUND_DOWN.create_decimal_from_float(sigma * float(special.ndtri(p))))


def runner_up_radius(p_top: float, p_rival: float, sigma: float) -> float:
    """Return ``sigma / 2 * (Phi^-1(p_top) - Phi^-1(p_rival))``, rounded down: Cohen's Theorem 1.

    >>> runner_up_radius(0.5, 0.025, 1.0)
    0.97998199227
    """
    gap = float(special.ndtri(p_top)) - float(special.ndtri(p_rival))
    return float(_ROUND_DOWN.create_decimal_from_float(sigma / 2 * gap))


def edit_radius(p: float, deleted: float) -> float:
    """Return just under ``ln(1.5 - p) / ln(deleted)``, so that every whole number up to it is certified.

    >>> round(edit_radius(0.9, 0.7), 3)
    1.432
    """
    return math.log(1.5 - p) / math.log(deleted) * (1 - 1e-9)


def looks(n: int, failure_prob: float, *, early: bool) -> list[tuple[int, float]]:
    """Return the sample sizes at which the count is read, each with its share of ``failure_prob``.

    The shares sum to ``failure_prob``, so by the union bound the bounds of all looks hold together.

    >>> looks(150, 0.01, early=True)
    [(100, 0.0025), (125, 0.0025), (150, 0.005)]
    """
    sizes, size = [], FIRST_LOOK
    while early and size < n:
        sizes.append(size)
        size = math.ceil(size * GROWTH)
    if not sizes:
        return [(n, failure_prob)]
    return [*((size, failure_prob / 2 / len(sizes)) for size in sizes), (n, failure_prob / 2)]


def unanimous_votes_needed(log_p: float, failure_prob: float) -> float:
    """Return the smallest n at which a run that stops early can bound a probability above ``exp(log_p)``."""
    if log_p > -1e-14:
        return math.inf
    n = math.floor(math.log(failure_prob) / log_p) + 1
    return n if n <= FIRST_LOOK else math.floor(math.log(failure_prob / 2) / log_p) + 1


def reaches(certified: float, target: float) -> bool:
    """Tell whether a bound on the radius certifies ``target``. A bound of exactly 0 certifies nothing."""
    return certified > 0 and certified >= target


def winner(counts: Sequence[int], failure_prob: float) -> int:
    """Return the top class if a two-sided binomial test separates it from the runner-up, and ``ABSTAIN`` if not."""
    first, second = sorted(range(len(counts)), key=lambda index: -counts[index])[:2]
    p_value = 2 * float(special.bdtr(counts[second], counts[first] + counts[second], 0.5))
    return first if p_value <= failure_prob else ABSTAIN


def votes_to_decide(failure_prob: float) -> int:
    """Return the fewest votes with which :func:`winner` can name a class.

    >>> votes_to_decide(0.001)
    11
    """
    return math.ceil(1 - math.log2(failure_prob))


def uneven(hits: ArrayLike, sizes: ArrayLike, false_alarm: float = 1e-12) -> bool:
    """Tell whether groups of votes differ more than independent votes would, except with ``false_alarm``.

    A group's size times the KL divergence of its rate from the true one has a moment-generating function below an
    exponential variable's (Agrawal, 2020), and the pooled rate only lowers the sum. The limit is the gamma tail bound.

    >>> uneven([52, 47, 49], [100] * 3), uneven([100, 0, 100], [100] * 3)
    (False, True)
    """
    hits, sizes = np.asarray(hits, dtype=np.float64), np.asarray(sizes, dtype=np.float64)
    rate, surprise = hits.sum() / sizes.sum(), -math.log(false_alarm)
    divergence = special.rel_entr(hits, sizes * rate) + special.rel_entr(sizes - hits, sizes * (1 - rate))
    return bool(divergence.sum() > len(sizes) + math.sqrt(2 * len(sizes) * surprise) + surprise)
