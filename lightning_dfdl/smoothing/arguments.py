"""Checks on the numbers that users pass."""

import math
from typing import Any

from lightning_dfdl.errors import SetupError


def as_number(value: Any) -> float:
    """Return a Python, NumPy or torch scalar as a float, and anything else as NaN, which fails every range check."""
    try:
        return math.nan if isinstance(value, bool | str) else float(value)
    except (TypeError, ValueError, RuntimeError):
        return math.nan


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """Check a count. ``1e5`` is welcome."""
    number = as_number(value)
    if not (number >= least and number.is_integer()):
        raise SetupError(f"{name} must be a whole number of at least {least}, got {value!r}.")
    return int(value)


def checked_sigma(sigma: Any) -> float:
    """Check a noise level."""
    if not 0 < as_number(sigma) < math.inf:
        raise SetupError(f"sigma must be above 0, got {sigma!r}. Give one number: the standard deviation of the noise.")
    return float(sigma)


def checked_failure_prob(failure_prob: Any) -> float:
    """Check a failure probability."""
    if not 0 < as_number(failure_prob) < 0.5:
        raise SetupError(
            f"failure_prob must lie between 0 and 0.5, got {failure_prob!r}. For 99.9% confidence, give 0.001."
        )
    return float(failure_prob)
