"""What a search found."""

import html
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import optuna
import pandas as pd
from optuna.trial import FrozenTrial

from lightning_dfdl._files import StrPath, check_version
from lightning_dfdl.errors import DataError
from lightning_dfdl.reporting.terminal import cell
from lightning_dfdl.training import DomainFaithfulCallback
from lightning_dfdl.tuning.aim import Aim, adherence_of, baseline_of, dropped_in, finished, points_short
from lightning_dfdl.tuning.storage import as_storage
from lightning_dfdl.tuning.study import KEY, VERSION

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_NAMED = 5


@dataclass(frozen=True)
class Trial:
    """One finished trial, at its best validation result. Figures are means over the seeds, and NaN for no data.

    Attributes:
        number: Its place in the study.
        alpha: The weight of the rules.
        beta: The concept term's share of it.
        params: The user's own parameters.
        metric: The monitored value.
        adherence: On real validation rows.
        counterfactual_adherence: On their counterfactuals.
        checkpoint: The weights of the first seed.
        dropped: The rules that it was trained without.
        target_shortfall: The adherence that the rules lack to their targets, added up. It is 0 when all are met.
    """

    number: int
    alpha: float
    beta: float
    params: dict[str, Any]
    metric: float
    adherence: float
    counterfactual_adherence: float
    checkpoint: Path
    dropped: tuple[str, ...] = ()
    target_shortfall: float = 0.0

    @classmethod
    def _of(cls, trial: FrozenTrial, folder: Path) -> "Trial":
        params, figures = dict(trial.params), trial.user_attrs["figures"]
        alpha, beta = params.pop("alpha"), params.pop("beta")
        shown = {name: math.nan if value is None else value for name, value in figures.items() if name != "objective"}
        checkpoint = checkpoint_of(folder / f"trial-{trial.number}", 0)
        return cls(trial.number, alpha, beta, params, checkpoint=checkpoint, dropped=dropped_in(trial), **shown)


def checkpoint_of(trial_folder: Path, run: int) -> Path:
    """Return where a trial keeps the best checkpoint of one of its runs."""
    return trial_folder / f"best-{run}.ckpt"


@dataclass(frozen=True, eq=False, repr=False)
class SearchResult:
    """The winner beside the baseline.

    Attributes:
        winner: The chosen trial. It has ``alpha == 0`` when the rules did not help.
        baseline: The first trial, without rules, or ``None`` if it diverged.
        study: The Optuna study. Ranks other than 0 hold a copy in memory.
        label_agreement: Per rule that has data, the adherence that the validation labels would score, lowest first.
    """

    winner: Trial
    baseline: Trial | None
    study: optuna.Study
    label_agreement: dict[str, float]
    _make_callback: Callable[[float, float, Iterable[str]], DomainFaithfulCallback] = field(kw_only=True)

    @property
    def alpha(self) -> float:
        """The winner's alpha."""
        return self.winner.alpha

    @property
    def beta(self) -> float:
        """The winner's beta."""
        return self.winner.beta

    @property
    def params(self) -> dict[str, Any]:
        """The winner's values of the user's own parameters."""
        return dict(self.winner.params)

    @property
    def checkpoint(self) -> Path:
        """The winner's checkpoint, which loads into the plain module."""
        return self.winner.checkpoint

    @property
    def dropped(self) -> dict[str, str]:
        """The rules that the winner was trained without, each with what the validation labels say of it."""
        baseline = baseline_of(self.study.get_trials(deepcopy=False))
        return {name: baseline.user_attrs["refuted"][name] for name in self.winner.dropped if baseline}

    @property
    def helped(self) -> bool:
        """Whether a trial with rules beat those without."""
        return self.alpha > 0

    @property
    def callback(self) -> DomainFaithfulCallback:
        """A new callback with the winner's settings."""
        return self._make_callback(self.alpha, self.beta, self.winner.dropped)

    def to_frame(self) -> pd.DataFrame:
        """Return one row per trial. Its ``adherence`` is the mean of that on real rows and on counterfactuals."""
        return _frame(self.study)

    def plot(self, path: StrPath | None = None) -> "Figure":
        """Draw each trial's metric against its adherence, and save that if a path is given."""
        from lightning_dfdl.reporting import plots

        figure = plots.trade_off(self.to_frame())
        if path is not None:
            plots.save(figure, path)
        return figure

    def _figures(self) -> dict[str, dict[str, Any]]:
        monitor, found = self.study.user_attrs[KEY]["monitor"], {}
        for name, trial in (("winner", self.winner), ("baseline", self.baseline)):
            if trial is not None:
                found[name] = {"alpha": trial.alpha, "beta": trial.beta, **trial.params, monitor: trial.metric}
                found[name] |= {"adherence": trial.adherence, "on counterfactuals": trial.counterfactual_adherence}
                if self.winner.target_shortfall or (self.baseline and self.baseline.target_shortfall):
                    found[name]["short of targets by"] = trial.target_shortfall
        return found

    def __repr__(self) -> str:
        lines = [
            f"{name}: " + ", ".join(f"{key} {cell(value, 'no data')}" for key, value in shown.items())
            for name, shown in self._figures().items()
        ]
        return "\n".join([*lines, *self._remarks()])

    def _repr_html_(self) -> str:
        figures, trials = pd.DataFrame.from_dict(self._figures(), orient="index"), self.to_frame()
        remarks = "".join(f"<p>{html.escape(remark)}</p>" for remark in self._remarks())
        every = f"<summary>All {len(trials):,} trials</summary>{trials.map(cell).to_html(index=False)}"
        return f"{figures.map(cell, missing='no data').to_html()}{remarks}<details>{every}</details>"

    def _remarks(self) -> list[str]:
        remarks = [] if self.helped else [self._verdict()]
        if self.dropped:
            listed = ", ".join(f"{name!r} ({reason})" for name, reason in self.dropped.items())
            remarks.append(
                f"The winner was trained without the rules that the validation labels refute: {listed}. "
                "Its alpha and beta hold only without them, so train with the result's `callback`. To keep a rule "
                "whatever the labels say, give it level='must' or a target, or pass drop_rules=False."
            )
        if points_short(self.winner.target_shortfall):
            remarks.append(
                f"The winner misses the rules' targets by {self.winner.target_shortfall:.1%} in all, and no trial "
                "that could be chosen met them. Train longer, or pass callback_kwargs={'hardest': 8}."
            )
        return remarks

    def _verdict(self) -> str:
        worst = [(name, share) for name, share in self.label_agreement.items() if share < 1][:_MOST_NAMED]
        verdict = "The rules did not help: no trial with them beat training without, so alpha is 0."
        if not worst:
            return f"{verdict} The validation labels contradict none of them."
        listed = ", ".join(f"{name!r} ({share:.0%} agreement)" for name, share in worst)
        return f"{verdict} The validation labels contradict most: {listed}."


def _state(trial: FrozenTrial) -> str:
    return next((name for name in ("diverged", "interrupted") if trial.user_attrs.get(name)), trial.state.name.lower())


def _frame(study: optuna.Study) -> pd.DataFrame:
    stored, trials = study.user_attrs[KEY], study.get_trials(deepcopy=False)
    aim = Aim(stored["monitor"], stored["mode"], stored["goal"], stored["tolerance"])
    winner = aim.winner(trials).number if finished(trials) else None
    frame = pd.DataFrame(
        {
            "trial": trial.number,
            "role": trial.user_attrs.get("role", ""),
            "state": _state(trial),
            "alpha": math.nan,
            "beta": math.nan,
            **trial.params,
            "metric": trial.user_attrs.get("figures", {}).get("metric", math.nan),
            "adherence": adherence_of(trial.user_attrs.get("figures", {})),
            "winner": trial.number == winner,
        }
        for trial in trials
    )
    if any(map(dropped_in, trials)):
        frame["dropped rules"] = [len(dropped_in(trial)) for trial in trials]
    shortfalls = [trial.user_attrs.get("figures", {}).get("target_shortfall") for trial in trials]
    if any(shortfall is not None for shortfall in shortfalls):
        frame["target shortfall"] = np.array(shortfalls, dtype=float)
    return frame


def read_trials(path: StrPath, study_name: str | None = None) -> pd.DataFrame:
    """Return ``SearchResult.to_frame()`` of a stored search.

    Args:
        path: The SQLite file that was the search's ``storage``.
        study_name: May be left out if the file holds one study.

    >>> read_trials("study.db").query("winner")  # doctest: +SKIP
    """
    if not Path(path).is_file():
        raise DataError(f"There is no file {path}. Name the storage of a search.")
    try:
        study = optuna.load_study(study_name=study_name, storage=as_storage(Path(path)))
        version, _ = study.user_attrs[KEY]["version"], study.trials[0]
    except Exception as error:  # SQLAlchemy, Alembic and Optuna each have their own
        raise DataError(f"{path} does not hold exactly one search with trials. Name the storage of one.") from error
    check_version(version, VERSION, str(path))
    return _frame(study)
