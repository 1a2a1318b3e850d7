"""The numbers that define a certification, checked when made."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from lightning_dfdl.errors import SetupError
from lightning_dfdl.smoothing import statistics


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


@dataclass(frozen=True)
class Settings:
    """The arguments of ``certify`` that decide its rows."""

    sigma: float
    n: int = 100_000
    n0: int = 100
    failure_prob: float = 0.001
    radii: tuple[float, ...] | None = None
    seed: int = 0

    @classmethod
    def checked(cls, sigma: Any, n: Any, n0: Any, failure_prob: Any, radii: Any, seed: Any) -> "Settings":
        """Make settings from a user's arguments."""
        settings = cls(
            checked_sigma(sigma),
            whole_number("n", n),
            whole_number("n0", n0),
            checked_failure_prob(failure_prob),
            None if radii is None else _checked_radii(radii),
            whole_number("seed", seed, least=0),
        )
        settings._check_reach()
        return settings

    def to_header(self) -> dict[str, str]:
        """Return the settings as a certificate file spells them."""
        radii = "none" if self.radii is None else "/".join(map(repr, self.radii))
        return {**{key: repr(value) for key, value in vars(self).items()}, "radii": radii}

    @classmethod
    def from_header(cls, header: Mapping[str, str]) -> "Settings":
        """Undo :meth:`to_header`."""
        radii = None if header["radii"] == "none" else tuple(map(float, header["radii"].split("/")))
        n, n0, seed = (int(header[key]) for key in ("n", "n0", "seed"))
        return cls(float(header["sigma"]), n, n0, float(header["failure_prob"]), radii, seed)

    def _check_reach(self) -> None:
        target = max(self.radii or [0.0])
        largest = statistics.largest_radius(self.n, self.failure_prob, self.sigma, early=self.radii is not None)
        if statistics.reaches(largest, target):
            return
        needed = statistics.samples_needed(target, self.failure_prob, self.sigma)
        remedy = "No feasible n would do." if math.isinf(needed) else f"It needs n={needed} or more."
        reach = f"no radius above {largest:.4g}" if largest > 0 else "nothing"
        raise SetupError(
            f"The radius {target:g} is out of reach: n={self.n} certifies {reach} at sigma={self.sigma:g} and "
            f"failure_prob={self.failure_prob:g}. {remedy}"
            + (" Or drop that radius, or use a model trained for a larger sigma." if target else "")
        )


def _checked_radii(radii: Any) -> tuple[float, ...]:
    single = not isinstance(radii, Iterable) or getattr(radii, "ndim", 1) == 0
    values = [as_number(value) for value in ([radii] if single else radii)]
    if not values or not all(0 <= value < math.inf for value in values):
        raise SetupError(f"radii must hold one or more numbers of at least 0, got {radii!r}. Or leave it out.")
    return tuple(sorted(set(values)))


def parse_radii(text: str) -> list[float] | None:
    """Read a command line's ``0,0.5,1``. No text means no early stopping."""
    try:
        return [float(part) for part in text.replace(",", " ").split()] or None
    except ValueError:
        raise SetupError(f"--radii takes numbers with commas between, such as 0,0.5,1. Got {text!r}.") from None
