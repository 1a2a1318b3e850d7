"""The study: what to run next, and what came of it. Only rank 0 has one.

Workers take turns under a file lock, and hold one more for each trial that they run. The system frees the locks of a
killed process, so a running trial whose lock is free was interrupted, and is run again.
"""

import math
import shutil
import time
import uuid
import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optuna
from filelock import FileLock, Timeout
from optuna.trial import FrozenTrial, TrialState

from lightning_dfdl._files import check_version
from lightning_dfdl.errors import DataError, DFDLWarning, SetupError
from lightning_dfdl.migrations.studies import logged_values
from lightning_dfdl.tuning.aim import BASELINE, CONTROL, GUESS, SAMPLED, TRIMMED, Aim, baseline_of, dropped_in, finished
from lightning_dfdl.tuning.storage import open_study, sqlite_path

VERSION = 1
KEY = "lightning_dfdl"
RANDOM_TRIALS = 5  # the baseline and the guess among them
_POLL_SECONDS = 0.5
_REMEDY = "Its trials are not comparable with new ones. Name another storage or study_name."


class TrialPlan(NamedTuple):
    """One trial to run."""

    number: int
    role: str
    alpha: float
    beta: float
    params: dict[str, Any]
    folder: Path
    dropped: tuple[str, ...]


def default_sampler(seed: int) -> optuna.samplers.BaseSampler:
    """Return the sampler that did best in ``benchmarks/youtube_search.py``."""
    return optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS)


def _counts(trial: FrozenTrial) -> bool:
    return trial.state != TrialState.WAITING and not trial.user_attrs.get("interrupted")


class SharedStudy:
    """A study with its folder of checkpoints."""

    def __init__(
        self,
        storage: Any,
        name: str,
        directory: Path | None,
        aim: Aim,
        identity: Mapping[str, Any],
        space: dict[str, optuna.distributions.BaseDistribution],
        guess: dict[str, Any],
        sampler: Any,
        pruner: Any,
        seed: int,
        *,
        drops_rules: bool,
    ) -> None:
        self._aim, self._space, self._guess, self._sampler, self._seed = aim, space, guess, sampler, seed
        self._storage, self._stopped, self._drops_rules = storage, False, drops_rules
        try:
            parent = self._parent_folder(storage, directory)
        except OSError as error:
            raise DataError(f"Cannot make {error.filename}: {error.strerror}. Name another place.") from error
        self._turn = FileLock(parent / "turn.lock")
        with self._turn:
            options = {"direction": aim.direction, "pruner": pruner or optuna.pruners.NopPruner()}
            self.study = open_study(storage, name, sampler=sampler or default_sampler(seed), **options)
            self._check({"version": VERSION, **asdict(aim), **identity}, storage)
            self._check_trials()
        self.folder: Path = parent / self.study.user_attrs[KEY]["id"]  # studies may share the parent
        self.folder.mkdir(exist_ok=True)
        self._trial: optuna.Trial | None = None
        self._running: FileLock | None = None
        self._asked = 0

    @staticmethod
    def _parent_folder(storage: Any, directory: Path | None) -> Path:
        path = sqlite_path(storage)
        if path is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
        folder = directory or (path.with_name(f"{path.name}.trials") if path else Path("dfdl_search"))
        folder.mkdir(parents=True, exist_ok=True)
        return folder.resolve()

    def _check(self, ours: dict[str, Any], storage: Any) -> None:
        theirs = self.study.user_attrs.get(KEY)
        if theirs is None and not self.study.trials:
            self.study.set_user_attr(KEY, ours | {"id": uuid.uuid4().hex[:12]})
            return
        if theirs is None:
            raise DataError(f"The study in {storage} was not made by this search. {_REMEDY}")
        check_version(theirs.get("version"), VERSION, f"The study in {storage}")
        for name in ours:
            if theirs.get(name) != ours[name] and (name != "balanced" or name in theirs):  # see was_balanced
                what = "other rules" if name == "rules" else f"{name}={theirs.get(name)!r}, not {ours[name]!r}"
                raise DataError(f"The study in {storage} was made with {what}. {_REMEDY}")

    def _check_trials(self) -> None:
        for trial in self.study.get_trials(deepcopy=False):
            if dropped_in(trial) and not self._drops_rules:
                raise DataError(f"The study in {self._storage} was made with drop_rules=True. {_REMEDY}")
            for name, theirs in trial.distributions.items():
                if theirs != (ours := self._space[name]):
                    raise DataError(
                        f"The study in {self._storage} was made with {name} in {theirs}, not {ours}. {_REMEDY}"
                    )

    def check_objective(self, objective: Callable[[dict[str, float]], float]) -> None:
        """Refuse an objective that would have given a finished trial another value."""
        made_with = f"The study in {self._storage} was made with another objective"
        for trial in finished(self.study.get_trials(deepcopy=False)):
            figures = trial.user_attrs["figures"]
            logged, whole = logged_values(trial.user_attrs, self._aim.monitor)
            try:
                value = float(objective({name: math.nan if x is None else x for name, x in logged.items()}))
            except KeyError as error:
                if whole:
                    raise DataError(f"{made_with}: its trials did not log {error}. {_REMEDY}") from error
                message = f"The study in {self._storage} is too old to tell whether its objective was this one."
                warnings.warn(f"{message} If it was not, name another storage.", DFDLWarning, stacklevel=2)
                return
            if not math.isclose(value, figures["objective"], rel_tol=1e-9):
                found = f"trial {trial.number} scored {figures['objective']:.6g}, and would now score {value:.6g}"
                raise DataError(f"{made_with}: {found}. {_REMEDY}")

    def _tell(self, trial: optuna.Trial, value: float | None, state: TrialState) -> None:
        # A sampler that has run out calls stop(), which Optuna allows only inside its own loop.
        vars(self.study)["stop"] = partial(setattr, self, "_stopped", True)
        try:
            self.study.tell(trial, value, state)
        finally:
            del vars(self.study)["stop"]

    def _ran_out(self) -> bool:
        if isinstance(self._sampler, optuna.samplers.GridSampler):  # it can also tell for other workers and runs
            return self._sampler.is_exhausted(self.study)
        return self._stopped

    def _lock(self, number: int) -> FileLock:
        return FileLock(self.folder / f"trial-{number}.lock")

    def _fail_the_abandoned(self) -> None:
        for trial in self.study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            try:
                with self._lock(trial.number).acquire(timeout=0):
                    self._interrupt(optuna.Trial(self.study, trial._trial_id))
            except Timeout:
                continue

    def _interrupt(self, trial: optuna.Trial) -> None:
        trial.set_user_attr("interrupted", True)
        self._tell(trial, None, TrialState.FAIL)
        shutil.rmtree(self.folder / f"trial-{trial.number}", ignore_errors=True)

    def _refuted(self, trials: list[FrozenTrial]) -> list[str]:
        baseline = baseline_of(trials)
        return list(baseline.user_attrs.get("refuted", ())) if baseline and self._drops_rules else []

    def _to_drop(self, trials: list[FrozenTrial]) -> list[str]:
        """Sampled trials drop the refuted rules, unless the guess did better with them than without."""
        pair = {t.user_attrs["role"]: t for t in finished(trials) if t.user_attrs.get("role") in (GUESS, TRIMMED)}
        kept = len(pair) == 2 and self._aim.winner(list(pair.values())) is pair[GUESS]
        return [] if kept else self._refuted(trials)

    def _queue(self, trials: list[FrozenTrial], n_trials: int) -> None:
        """Queue what must not be left to the sampler. It follows from the study alone, so a kill loses nothing."""
        roles = [trial.user_attrs.get("role") for trial in trials if _counts(trial)]
        repeated = {trial.user_attrs.get("repeats") for trial in trials}
        lost = [
            t
            for t in trials
            if t.user_attrs.get("interrupted") and t.number not in repeated and t.user_attrs.get("role") == SAMPLED
        ]
        best = self._aim.winner(trials) if finished(trials) else None
        baseline = baseline_of(trials)
        if BASELINE not in roles:
            self.study.enqueue_trial(self._guess | {"alpha": 0.0}, {"role": BASELINE})
        elif GUESS not in roles:
            own = {} if baseline is None else baseline.params
            self.study.enqueue_trial(own | self._guess, {"role": GUESS})
        elif TRIMMED not in roles and baseline and (refuted := self._refuted(trials)):
            self.study.enqueue_trial(baseline.params | self._guess, {"role": TRIMMED, "dropped": refuted})
        elif lost:
            self.study.enqueue_trial(lost[0].params, {"role": SAMPLED, "repeats": lost[0].number})
        elif (len(roles) == n_trials - 1 or self._ran_out()) and best and baseline and best.params["alpha"]:
            # Else the rules would get the credit for a better learning rate.
            without_rules = [_own(trial) for trial in trials if _counts(trial) and trial.params.get("alpha") == 0]
            if _own(best) not in without_rules:
                self.study.enqueue_trial(best.params | {"alpha": 0.0}, {"role": CONTROL})

    def next(self, n_trials: int) -> TrialPlan | None:
        """Start a trial. At the end, wait for other workers' trials, and return ``None``."""
        while True:
            with self._turn:
                self._fail_the_abandoned()
                trials = self.study.get_trials(deepcopy=False)
                running = [trial for trial in trials if trial.state == TrialState.RUNNING]
                self._check_baseline(trials)
                more = sum(map(_counts, trials)) < n_trials
                # The other trials are judged against the baseline, and take the user's parameters from it.
                if more and not any(trial.user_attrs.get("role") == BASELINE for trial in running):
                    if not self._is_queued():
                        self._queue(trials, n_trials)
                    if self._is_queued() or not self._ran_out():
                        return self._start(trials)
                if not running:
                    return None
            time.sleep(_POLL_SECONDS)

    def _check_baseline(self, trials: list[FrozenTrial]) -> None:
        diverged = [t for t in trials if t.user_attrs.get("role") == BASELINE and t.user_attrs.get("diverged")]
        if diverged and (self._aim.goal == "adherence"):
            raise SetupError(
                "The baseline diverged, so there is nothing for the tolerance to go by. Lower its learning rate."
            )

    def _is_queued(self) -> bool:
        return bool(self.study.get_trials(deepcopy=False, states=[TrialState.WAITING]))

    def _start(self, trials: list[FrozenTrial]) -> TrialPlan:
        done, sampler = sum(map(_counts, trials)), self._sampler
        # A grid cannot fill in the parameters that a queued trial leaves open.
        if sampler is None or (isinstance(sampler, optuna.samplers.GridSampler) and self._is_queued()):
            # A seed per trial, or a resumed search would repeat its first draws.
            sampler = default_sampler(int(np.random.SeedSequence([self._seed, done]).generate_state(1)[0]))
        elif done != self._asked:
            sampler.reseed_rng()
        self.study.sampler, self._asked = sampler, done + 1
        try:
            self._trial = trial = self.study.ask(self._space)
        except ValueError as error:
            raise SetupError(f"The sampler must give each of {list(self._space)}. It says: {error}") from error
        self._running = self._lock(trial.number)
        self._running.acquire()
        trial.set_user_attr("role", role := trial.user_attrs.get("role", SAMPLED))
        params, folder = dict(trial.params), self.folder / f"trial-{trial.number}"
        if role == SAMPLED and params["alpha"] and (dropped := self._to_drop(trials)):
            trial.set_user_attr("dropped", dropped)
        return TrialPlan(trial.number, role, params.pop("alpha"), params.pop("beta"), params, folder, dropped_in(trial))

    def should_prune(self, metric: float, step: int) -> bool:
        """Report a validation result. Only trials that the sampler chose are ever pruned."""
        assert self._trial is not None
        self._trial.report(self._aim.reported(metric), step)
        return self._trial.user_attrs["role"] == SAMPLED and self._trial.should_prune()

    def record(self, outcome: str, notes: dict[str, Any]) -> None:
        """End the running trial as ``complete``, ``pruned`` or ``diverged``, and delete the losers' checkpoints."""
        trial = self._trial
        assert trial is not None
        with self._turn:
            baseline = baseline_of(self.study.get_trials(deepcopy=False))
            value = math.nan
            if outcome == "complete":
                value = self._aim.value(
                    notes["figures"], baseline.user_attrs["figures"] if baseline else notes["figures"]
                )
            diverged = outcome != "pruned" and not math.isfinite(value)
            for name, note in ({"diverged": True} if diverged else notes).items():
                trial.set_user_attr(name, note)
            state = TrialState.FAIL if diverged else TrialState.PRUNED if outcome == "pruned" else TrialState.COMPLETE
            self._tell(trial, value if state == TrialState.COMPLETE else None, state)
            self._trial = None
            self.release()
            trials = self.study.get_trials(deepcopy=False)
            kept = {self._aim.winner(trials).number} if finished(trials) else set()
            for other in trials:
                if other.state.is_finished() and other.number not in kept and other.user_attrs.get("role") != BASELINE:
                    shutil.rmtree(self.folder / f"trial-{other.number}", ignore_errors=True)

    def release(self) -> None:
        """Give up the running trial, if there is one. It is run again when the search resumes."""
        with self._turn:
            if self._trial is not None:
                self._interrupt(self._trial)
            if self._running is not None:
                self._running.release()
                Path(self._running.lock_file).unlink(missing_ok=True)
            self._trial = self._running = None


def _own(trial: FrozenTrial) -> dict[str, Any]:
    return {name: value for name, value in trial.params.items() if name not in ("alpha", "beta")}
