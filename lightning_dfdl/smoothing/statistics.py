"""The statistics of randomized smoothing (Cohen, Rosenfeld and Kolter, 2019), on plain numbers."""

import math
from collections.abc import Sequence
from decimal import ROUND_FLOOR, Context

from scipy import special

ABSTAIN = -1
FIRST_LOOK = 100

# Few enough digits for a spreadsheet to keep, so that no later step rounds a radius up.
_ROUND_DOWN = Context(prec=12, rounding=ROUND_FLOOR)


def lower_bound(hits: int, n: int, failure_prob: float) -> float:
    """Return the one-sided Clopper-Pearson bound, which exceeds the true rate with at most ``failure_prob``."""
    return float(special.betaincinv(hits, n - hits + 1, failure_prob)) if hits else 0.0


def upper_bound(hits: int, n: int, failure_prob: float) -> float:
    """Return the mirror image of :func:`lower_bound`."""
    return 1.0 - lower_bound(n - hits, n, failure_prob)


def radius(p: float, sigma: float) -> float:
    """Return ``sigma * Phi^-1(p)``, rounded down. It certifies something only where it is positive.

    >>> radius(0.975, 1.0)
    1.95996398454
    """
    return float(_ROUND_DOWN.create_decimal_from_float(sigma * float(special.ndtri(p))))


def looks(n: int, failure_prob: float, *, early: bool) -> list[tuple[int, float]]:
    """Return the sample sizes at which the count is read, each with its share of ``failure_prob``.

    The shares sum to ``failure_prob``, so by the union bound the bounds of all looks hold together.

    >>> looks(300, 0.01, early=True)
    [(100, 0.0025), (200, 0.0025), (300, 0.005)]
    """
    sizes = [FIRST_LOOK << doublings for doublings in range(n.bit_length()) if early and FIRST_LOOK << doublings < n]
    if not sizes:
        return [(n, failure_prob)]
    return [*((size, failure_prob / 2 / len(sizes)) for size in sizes), (n, failure_prob / 2)]


def largest_radius(n: int, failure_prob: float, sigma: float, *, early: bool) -> float:
    """Return the radius of an example whose ``n`` copies all agree."""
    return radius(lower_bound(n, *looks(n, failure_prob, early=early)[-1]), sigma)


def samples_needed(target: float, failure_prob: float, sigma: float) -> float:
    """Return the smallest n at which a run that stops early can certify ``target``; infinity past any budget."""
    log_p = float(special.log_ndtr(target / sigma))
    if log_p > -1e-14:
        return math.inf
    n = math.floor(math.log(failure_prob) / log_p) + 1
    return n if n <= FIRST_LOOK else math.floor(math.log(failure_prob / 2) / log_p) + 1


def reaches(certified: float, target: float) -> bool:
    """Tell whether a bound on the radius certifies ``target``. A bound of exactly 0 certifies nothing."""
    return certified > 0 and certified >= target


def decided(radii: Sequence[float], low: float, high: float) -> bool:
    """Tell whether each radius is either certified by the bound ``low`` or out of reach of ``high``."""
    return all(reaches(low, target) or not reaches(high, target) for target in radii)


def winner(counts: Sequence[int], failure_prob: float) -> int:
    """Return the top class if a two-sided binomial test separates it from the runner-up, and ``ABSTAIN`` if not."""
    first, second = sorted(range(len(counts)), key=lambda index: -counts[index])[:2]
    p_value = 2 * float(special.bdtr(counts[second], counts[first] + counts[second], 0.5))
    return first if p_value <= failure_prob else ABSTAIN
