"""The four predicates, each as the intervals of y that it allows at an x."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Predicate = Callable[[Floats], Floats]  # from (rows,) x to (rows, intervals, 2) ends, which are NaN where there is none

# The paper leaves k open. With these, the predicate has solutions inside [-0.1, 0.1] x [-0.1, 0.1].
K, THRESHOLD = 6.0, 0.5


def _intervals(centres: Floats, half_width: Any) -> Floats:
    ends = np.stack([np.maximum(centres - half_width, -1), np.minimum(centres + half_width, 1)], axis=-1)
    return np.where(ends[..., :1] <= ends[..., 1:], ends, np.nan)


def _waves(x: Floats) -> Floats:
    sine = np.sin(K * x)[:, None]
    half_width = np.where(np.abs(sine) >= THRESHOLD, np.arccos(THRESHOLD / np.abs(sine).clip(THRESHOLD)) / K, np.nan)
    return _intervals((2 * np.arange(-2, 2) + (sine < 0)) * np.pi / K, half_width)


PREDICATES: dict[str, Predicate] = {
    "equal": lambda x: _intervals(x[:, None], 0.0),  # x = y
    "cone": lambda x: _intervals(np.zeros((len(x), 1)), np.abs(x)[:, None]),  # |x| >= |y|
    "cross": lambda x: _intervals(np.stack([x, -x], axis=1), 0.0),  # x^2 = y^2
    "waves": _waves,  # sin(kx) cos(ky) >= threshold
}


def distance(allowed: Floats, y: Floats) -> Floats:
    """Return how far each y is from the nearest of its row's intervals, or infinity where it has none."""
    gaps = np.maximum(allowed[..., 0] - y[:, None], y[:, None] - allowed[..., 1]).clip(0)
    return np.asarray(np.where(np.isnan(allowed[..., 0]), np.inf, gaps).min(axis=1))


def solvable(predicate: Predicate, x: Floats) -> Floats:
    """Return the x at which some y is allowed."""
    return x[~np.isnan(predicate(x)[..., 0]).all(axis=1)]


def labelled_points(predicate: Predicate, count: int, limit: float, rng: np.random.Generator) -> Floats:
    """Return (count, 2) solutions with both coordinates within the limit. y is uniform in one of x's intervals."""
    found = np.empty((0, 2))
    while len(found) < count:
        x = rng.uniform(-limit, limit, 20 * count)
        allowed = predicate(x)
        low, high = allowed[np.arange(len(x)), rng.integers(allowed.shape[1], size=len(x))].T
        y = low + (high - low) * rng.random(len(x))
        found = np.vstack([found, np.stack([x, y], axis=1)[np.abs(y) <= limit]])
    return found[:count]
