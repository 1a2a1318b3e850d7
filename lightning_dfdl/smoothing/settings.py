"""The numbers that define a certification, checked when made, and the radius that they give a count."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from lightning_dfdl.errors import SetupError, suggest
from lightning_dfdl.smoothing import statistics
from lightning_dfdl.smoothing.arguments import as_number, checked_failure_prob, checked_sigma, whole_number
from lightning_dfdl.smoothing.deletion import Deletion
from lightning_dfdl.smoothing.noise import Gaussian

TOP, RUNNER_UP = BOUNDS = ("top", "runner-up")
Noise = Gaussian | Deletion


def checked_noise(sigma: Any, noise: Any) -> Noise:
    """Return the noise that exactly one of the two arguments names."""
    if noise is None:
        if sigma is None:
            raise SetupError("Name the noise: sigma= for inputs that are numbers, or noise=Deletion(p) for tokens.")
        if isinstance(sigma, Deletion):
            raise SetupError(f"sigma is a number. Pass the deletion by name: noise={sigma!r}.")
        return Gaussian(checked_sigma(sigma))
    if sigma is not None:
        raise SetupError("sigma and noise each name the noise, and a certificate has one. Leave one of them out.")
    if not isinstance(noise, Deletion):
        raise SetupError(f"noise must be a Deletion, got {noise!r}. For Gaussian noise, give sigma instead.")
    return noise


@dataclass(frozen=True)
class Settings:
    """The arguments of ``certify`` that decide its rows. ``sigma`` is None under a ``deletion``."""

    sigma: float | None
    n: int = 100_000
    n0: int = 100
    failure_prob: float = 0.001
    radii: tuple[float, ...] | None = None
    seed: int = 0
    bound: str = TOP
    tolerance: float | None = None
    deletion: Deletion | None = None

    @classmethod
    def checked(
        cls,
        sigma: Any,
        n: Any,
        n0: Any,
        failure_prob: Any,
        radii: Any,
        seed: Any,
        *,
        bound: Any = TOP,
        tolerance: Any = None,
        noise: Any = None,
    ) -> "Settings":
        """Make settings from a user's arguments."""
        noise = checked_noise(sigma, noise)
        if bound not in BOUNDS:
            raise SetupError(f"bound cannot be {bound!r}. {suggest(bound, BOUNDS)}")
        if tolerance is not None and radii is not None:
            raise SetupError("radii decides a few radii, and tolerance the whole curve. Give only one of them.")
        if tolerance is not None and not 0 < as_number(tolerance) < math.inf:
            raise SetupError(f"tolerance must be above 0, got {tolerance!r}. It is a radius, such as 0.03 * sigma.")
        settings = cls(
            noise.sigma if isinstance(noise, Gaussian) else None,
            whole_number("n", n),
            whole_number("n0", n0),
            checked_failure_prob(failure_prob),
            None if radii is None else _checked_radii(radii),
            whole_number("seed", seed, least=0),
            bound,
            None if tolerance is None else float(tolerance),
            noise if isinstance(noise, Deletion) else None,
        )
        if settings.deletion and bound != TOP:
            raise SetupError(f"Deletion has no {bound} bound, which is for Gaussian noise. Leave bound at 'top'.")
        if settings.deletion and not all(radius.is_integer() for radius in settings.radii or ()):
            raise SetupError(f"Under Deletion a radius counts edits. Give radii whole numbers, not {radii!r}.")
        settings._check_reach()
        return settings

    @property
    def noise(self) -> Noise:
        """The noise, of either kind."""
        return self.deletion or Gaussian(checked_sigma(self.sigma))

    def looks(self) -> list[tuple[int, float]]:
        """Return the sizes at which a count is read, each with its share of ``failure_prob``."""
        return statistics.looks(self.n, self.failure_prob, early=self.radii is not None)

    def radius(self, hits: float, rival: float, size: int, failure_prob: float) -> float:
        """Return a lower bound on the true radius, which fails with at most ``failure_prob``. It may be negative.

        Args:
            hits: The votes for the selected class, among ``size`` copies that played no part in selecting it.
            rival: The most votes that any other class has among them.
            size: The number of copies.
            failure_prob: Split evenly between the two counts under the runner-up bound.
        """
        if self.bound == TOP:
            return self.noise.radius(statistics.lower_bound(hits, size, failure_prob))
        p_top = statistics.lower_bound(hits, size, failure_prob / 2)
        p_rival = statistics.upper_bound(rival, size, failure_prob / 2)
        return statistics.runner_up_radius(p_top, p_rival, checked_sigma(self.sigma))

    def to_header(self) -> dict[str, str]:
        """Return the settings as a certificate file spells them."""
        return {
            **(self.deletion.to_header() if self.deletion else {"sigma": repr(self.sigma)}),
            **{key: repr(getattr(self, key)) for key in ("n", "n0", "failure_prob")},
            "radii": "none" if self.radii is None else "/".join(map(repr, self.radii)),
            "seed": repr(self.seed),
            "bound": self.bound,
            "tolerance": "none" if self.tolerance is None else repr(self.tolerance),
        }

    @classmethod
    def from_header(cls, header: Mapping[str, str]) -> "Settings":
        """Undo :meth:`to_header`."""
        radii = None if header["radii"] == "none" else tuple(map(float, header["radii"].split("/")))
        tolerance = None if header["tolerance"] == "none" else float(header["tolerance"])
        n, n0, seed = (int(header[key]) for key in ("n", "n0", "seed"))
        deletion = Deletion.from_header(header) if "deletion" in header else None
        sigma, failure_prob = None if deletion else float(header["sigma"]), float(header["failure_prob"])
        return cls(sigma, n, n0, failure_prob, radii, seed, header["bound"], tolerance, deletion)

    def _check_reach(self) -> None:
        target = max(self.radii or [0.0])
        largest = self.radius(self.n, 0, *self.looks()[-1])
        if statistics.reaches(largest, target):
            return
        share = self.failure_prob / (2 if self.bound == RUNNER_UP else 1)
        needed = statistics.unanimous_votes_needed(self.noise.log_probability(target), share)
        remedy = "No feasible n would do." if math.isinf(needed) else f"It needs n={needed} or more."
        reach = f"no radius above {self.noise.stated(largest):.4g}" if largest > 0 else "nothing"
        raise SetupError(
            f"The radius {target:g} is out of reach: n={self.n} certifies {reach} at {self.noise} and "
            f"failure_prob={self.failure_prob:g}. {remedy}"
            + (" Or drop that radius, or use a model trained for more noise." if target else "")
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
