"""What a trial is worth, and which one wins."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from optuna.trial import BaseTrial, FrozenTrial, TrialState

from lightning_dfdl.errors import SetupError

BASELINE, GUESS, TRIMMED, CONTROL, SAMPLED = "baseline", "guess", "trimmed", "control", "sampled"
SHORTFALL = "dfdl/val_target_shortfall"
_DIGITS = 6  # metrics are summed in single precision, and that noise must not decide a tie


def adherence_of(figures: dict[str, Any]) -> float:
    """Return the mean of adherence on real rows and on counterfactuals, over those that have data."""
    known = [figures[name] for name in ("adherence", "counterfactual_adherence") if figures.get(name) is not None]
    return float(sum(known) / len(known)) if known else math.nan


def dropped_in(trial: BaseTrial) -> tuple[str, ...]:
    """Return the names of the rules that a trial left out."""
    return tuple(trial.user_attrs.get("dropped", ()))


def points_short(shortfall: float | None) -> int:
    """Return by how many points of adherence the targets are missed. Closer misses than that are not told apart."""
    return math.ceil(round(100 * (shortfall or 0.0), _DIGITS - 2))


def finished(trials: Sequence[FrozenTrial]) -> list[FrozenTrial]:
    """Return the trials that ran to their end."""
    return [trial for trial in trials if trial.state == TrialState.COMPLETE]


def baseline_of(trials: Sequence[FrozenTrial]) -> FrozenTrial | None:
    """Return the trial without rules that ran first."""
    return next((trial for trial in finished(trials) if trial.user_attrs.get("role") == BASELINE), None)


@dataclass(frozen=True)
class Aim:
    """The aim of a search. A study stores it, and refuses to go on with another."""

    monitor: str
    mode: str
    goal: str
    tolerance: float | None

    def __post_init__(self) -> None:
        if self.mode not in ("max", "min"):
            raise SetupError(f"mode is {self.mode!r}. Give 'max' or 'min'.")
        if self.goal not in ("metric", "adherence", "objective"):
            raise SetupError(f"goal is {self.goal!r}. Give 'metric' or 'adherence', or pass objective=.")
        if (self.goal == "adherence") != (self.tolerance is not None) or not (self.tolerance or 0) >= 0:
            raise SetupError(
                f"goal='adherence' and tolerance go together: tolerance says how much {self.monitor} may fall behind "
                "the baseline's. Pass both, with a tolerance of 0 or more, or neither."
            )

    @property
    def direction(self) -> Literal["minimize", "maximize"]:
        """Optuna's direction."""
        return "minimize" if self.goal == "metric" and self.mode == "min" else "maximize"

    def gain(self, metric: float) -> float:
        """Return the metric with the sign for which more is better."""
        return metric if self.mode == "max" else -metric

    def reported(self, metric: float) -> float:
        """Return the metric as a pruner must see it."""
        return metric if self.goal == "metric" else self.gain(metric)

    def value(self, figures: dict[str, Any], baseline: dict[str, Any]) -> float:
        """Return what the sampler is told. Beyond the tolerance that is minus the excess, which leads it back."""
        if self.goal != "adherence":
            return float(figures["metric" if self.goal == "metric" else "objective"])
        if math.isnan(adherence := adherence_of(figures)):
            raise SetupError("goal='adherence' needs rules that have data in validation, and none has. Check `when`.")
        excess = self.gain(baseline["metric"]) - self.gain(figures["metric"]) - (self.tolerance or 0)
        return adherence if round(excess, _DIGITS) <= 0 else -excess

    def winner(self, trials: Sequence[FrozenTrial]) -> FrozenTrial:
        """Return the best of the finished trials that come closest to the rules' targets, within any tolerance.

        Adherence, or else the metric, breaks ties; then doing without rules does.
        """

        def rank(trial: FrozenTrial) -> tuple[float, ...]:
            figures, value = trial.user_attrs["figures"], trial.values[0]
            second = self.gain(figures["metric"]) if self.goal == "adherence" else adherence_of(figures)
            first = value if self.direction == "maximize" else -value
            return (
                min(_rounded(first), 0) if self.goal == "adherence" else 0,
                -points_short(figures.get("target_shortfall")),
                _rounded(first),
                -1 if math.isnan(second) else _rounded(second),
                trial.params["alpha"] == 0,
                -trial.number,
            )

        return max(finished(trials), key=rank)


def _rounded(value: float) -> float:
    return float(f"{value:.{_DIGITS}g}")
