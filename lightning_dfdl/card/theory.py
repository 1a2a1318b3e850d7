"""The paper's Theorem 2. Both formulas describe idealised models, and promise nothing of a ``CARDReasoner``."""

import math
from collections.abc import Iterable

from scipy import special

from lightning_dfdl.errors import SetupError


def ensemble_accuracy(p: float, rho: float, weights: Iterable[float]) -> float:
    """Return Phi(Phi^-1(p) / sqrt(rho + (1 - rho) |w|_2^2 / |w|_1^2)).

    That is the accuracy under noise of a weighted ensemble whose members' margins are jointly Gaussian.

    Args:
        p: Each member's accuracy.
        rho: The correlation of each pair's margins.
        weights: One for each member.

    Example:
        >>> round(ensemble_accuracy(0.8, 0.5, [1, 1, 1]), 3)
        0.849
    """
    w = [float(weight) for weight in weights]
    if not (0 <= p <= 1 and 0 <= rho <= 1 and w and min(w) > 0):
        raise SetupError(f"p and rho must lie in [0, 1] and the weights above 0, got {p=}, {rho=} and weights={w}.")
    spread = rho + (1 - rho) * sum(weight**2 for weight in w) / sum(w) ** 2
    return float(special.ndtr(special.ndtri(p) / math.sqrt(spread)))


def ideal_reasoner_bound(p: float, q: float, n: int) -> float:
    """Return 1 - (1 - p) exp(-2 n (q - 1/2)^2).

    That bounds from below the accuracy of an oracle which is right whenever the main predictor is right, or at
    least half of the knowledge predictors are.

    Args:
        p: The main predictor's accuracy.
        q: Each knowledge predictor's.
        n: Their number. They err independently.

    Example:
        >>> round(ideal_reasoner_bound(0.8, 0.7, 20), 3)
        0.96
    """
    if not (0 <= p <= 1 and 0.5 < q <= 1 and n >= 0):
        raise SetupError(f"p must lie in [0, 1], q in (0.5, 1] and n be at least 0, got {p=}, {q=} and {n=}.")
    return 1 - (1 - p) * math.exp(-2 * n * (q - 0.5) ** 2)
