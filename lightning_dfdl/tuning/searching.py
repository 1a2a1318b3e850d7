"""``search``: the loop over trials."""

import importlib
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal

import optuna
from optuna import distributions

from lightning_dfdl._files import StrPath
from lightning_dfdl._launching import requeuing
from lightning_dfdl.core.loss import check_weight
from lightning_dfdl.drawing.probing import named
from lightning_dfdl.errors import DFDLWarning, SetupError
from lightning_dfdl.migrations.studies import was_balanced
from lightning_dfdl.reporting.terminal import printable
from lightning_dfdl.rules.fingerprint import digest
from lightning_dfdl.rules.ruleset import RuleSet, check_rules, without
from lightning_dfdl.training import DomainFaithfulCallback, RuleAugmentDataModule
from lightning_dfdl.training.datamodule import augmenter_of
from lightning_dfdl.tuning.aim import Aim, baseline_of, finished
from lightning_dfdl.tuning.ranks import RankGroup
from lightning_dfdl.tuning.result import SearchResult, Trial
from lightning_dfdl.tuning.storage import in_memory
from lightning_dfdl.tuning.study import KEY, SharedStudy
from lightning_dfdl.tuning.trials import TrialRunner, new_trainer

_RESERVED = ("alpha", "beta", "trial", "role", "state", "metric", "adherence", "winner")
_HARDWARE = ("accelerator", "strategy", "devices", "num_nodes", "plugins")
_STANDALONE = ("pytorch_lightning", "lightning_fabric")


def search(
    make_model: Callable[..., Any],
    datamodule: Any,
    rules: RuleSet,
    monitor: str,
    mode: Literal["max", "min"] = "max",
    n_trials: int = 20,
    trainer_kwargs: Mapping[str, Any] | None = None,
    callback_kwargs: Mapping[str, Any] | None = None,
    storage: Any = None,
    *,
    params: Mapping[str, Any] | None = None,
    guess: Mapping[str, Any] | None = None,
    max_alpha: float = 0.9,
    schedule: Callable[[int], float] | None = None,
    seeds: Sequence[int] = (0,),
    goal: Literal["metric", "adherence"] = "metric",
    tolerance: float | None = None,
    objective: Callable[[dict[str, float]], float] | None = None,
    sampler: optuna.samplers.BaseSampler | None = None,
    pruner: optuna.pruners.BasePruner | None = None,
    seed: int = 0,
    study_name: str = "dfdl",
    directory: StrPath | None = None,
    drop_rules: bool = True,
) -> SearchResult:
    """Search alpha and beta on validation data. The first trial has no rules, and the second is the guess.

    If the validation labels refute single rules, a third trial repeats the guess without them. Trials that meet every
    rule's target come before the others. When no trial with rules gains, the result has ``alpha == 0``, and a warning
    names the rules that the labels contradict most. Under DDP every rank calls this, and gets the same result.

    Args:
        make_model: Returns a new LightningModule. It is called with the values of ``params``.
        datamodule: A LightningDataModule, or a ``RuleAugmentDataModule`` with these rules.
        rules: The rules.
        monitor: A logged validation metric. A trial counts at its best value, whose checkpoint it keeps.
        mode: Whether more of it is better (``"max"``) or less.
        n_trials: How many trials the study should hold in the end, over all its runs and workers.
        trainer_kwargs: Arguments of each trial's Trainer. Its callbacks are copied for each, and its ``logger``
            gets a run for each. That may also be a function from a run's name to a logger.
        callback_kwargs: Arguments of ``DomainFaithfulCallback``. An alpha or beta among them is the guess.

    Args: What is tried
        params: The user's own parameters. Each is an Optuna distribution, a ``(low, high)`` range or a list of choices.
        guess: The expert's values of ``alpha``, ``beta`` and any of ``params``. The baseline uses the last too.
        max_alpha: The upper end of alpha's range.
        schedule: A function from ``trainer.global_step`` to a factor on the searched alpha.
        drop_rules: Whether trials may leave out rules that the validation labels refute, unless they have a target.
        sampler: Any Optuna sampler. Defaults to ``TPESampler``. One that runs out ends the search.
        seed: Seeds the default sampler.

    Args: Which trial wins
        seeds: Each trial is the mean of one run per seed.
        goal: ``"metric"`` takes the best monitored metric, with adherence breaking ties. ``"adherence"`` takes the
            highest adherence among trials within ``tolerance`` of the baseline's metric.
        tolerance: In the metric's own units.
        objective: Instead of a goal, a function from a trial's logged values to a number to maximise.
        pruner: Any Optuna pruner. By default nothing is pruned, and the baseline and the guess never are.

    Args: What is kept
        storage: An SQLite file, or any Optuna storage. With one, a search resumes, and several workers can share it.
        study_name: The study's name in the storage.
        directory: Where checkpoints go. Defaults to a folder beside the SQLite file, or else to ``dfdl_search``.

    >>> best = search(Model, data, rules, "val_acc", n_trials=12, trainer_kwargs={"max_epochs": 5})  # doctest: +SKIP
    >>> model = Model.load_from_checkpoint(best.checkpoint)  # doctest: +SKIP
    """
    check_rules(rules)
    if objective is not None and goal != "metric":
        raise SetupError("objective= replaces the goal. Pass only one of them.")
    aim = Aim(monitor, mode, goal if objective is None else "objective", tolerance)
    seeds = list(range(seeds)) if isinstance(seeds, int) else [int(value) for value in seeds]
    if n_trials < 1 or not seeds:
        raise SetupError("A search needs at least one trial and one seed. Raise n_trials, or list some seeds.")
    callback_kwargs, trainer_kwargs = dict(callback_kwargs or {}), dict(trainer_kwargs or {})
    first = {name: callback_kwargs.pop(name, default) for name, default in (("alpha", 0.2), ("beta", 0.5))} | dict(
        guess or {}
    )
    space = _space(params or {}, first, max_alpha)
    make_callback = partial(_callback, rules, schedule, callback_kwargs)
    # Made now, so that a mistake in its arguments shows before any training.
    left_out = sorted(make_callback(first["alpha"], first["beta"], ()).without)
    data = datamodule if isinstance(datamodule, RuleAugmentDataModule) else RuleAugmentDataModule(datamodule, rules)
    augmenter = augmenter_of(data)
    assert augmenter is not None
    hardware = _any_trainer(trainer_kwargs)
    ranks = RankGroup(hardware)
    trials = TrialRunner(make_model, data, augmenter, make_callback, trainer_kwargs, aim, objective, seeds, ranks)
    identity: dict[str, Any] = {"rules": rules.fingerprint, "seeds": seeds, "params": sorted(params or {})}
    identity |= {"on": callback_kwargs.get("on", "both"), "mix": float(augmenter.mix), "schedule": digest(schedule)}
    identity |= {name: trainer_kwargs.get(name) for name in ("max_epochs", "max_steps")}
    identity["balanced"] = bool(callback_kwargs.get("balanced", True))
    if left_out:
        identity["rules"] = without(rules, left_out).fingerprint
    studies: list[SharedStudy] = []  # rank 0 alone has one

    def open_shared() -> Path:
        folder = None if directory is None else Path(directory)
        studies.append(
            SharedStudy(
                storage, study_name, folder, aim, identity, space, first, sampler, pruner, seed, drops_rules=drop_rules
            )
        )
        if objective is not None:
            studies[0].check_objective(objective)
        return studies[0].folder

    with _quiet_optuna(), ranks.waiting_freely(), nullcontext() if in_memory(storage) else requeuing(hardware):
        folder = ranks.agreed(open_shared)
        callback_kwargs.setdefault("balanced", ranks.agreed(lambda: was_balanced(studies[0].study.user_attrs[KEY])))
        try:
            while (plan := ranks.agreed(lambda: studies[0].next(n_trials))) is not None:
                outcome, notes = trials.run(plan, lambda metric, step: studies[0].should_prune(metric, step))
                ranks.agreed(lambda: studies[0].record(outcome, notes))  # noqa: B023
                if ranks.first:
                    ending = f"{monitor} {notes['figures']['metric']:.4g}" if notes else outcome
                    values = f"alpha {plan.alpha:.3f}, beta {plan.beta:.3f}"
                    values += f", without {named(list(plan.dropped))}" if plan.dropped else ""
                    print(printable(f"Trial {plan.number} ({plan.role}): {values}; {ending}"), file=sys.stderr)
        finally:
            for shared in studies:
                shared.release()
        past, stored = ranks.agreed(lambda: (studies[0].study.trials, studies[0].study.user_attrs[KEY]))
        study = studies[0].study if studies else optuna.create_study(direction=aim.direction)
        if not studies:
            study.add_trials(past)
            study.set_user_attr(KEY, stored)
    if not finished(past):
        raise SetupError(f"Every trial diverged: {monitor} or the weights were not finite. Lower the learning rate.")
    baseline = baseline_of(past)
    result = SearchResult(
        Trial._of(aim.winner(past), folder),
        None if baseline is None else Trial._of(baseline, folder),
        study,
        {} if baseline is None else baseline.user_attrs["label_agreement"],
        _make_callback=make_callback,
    )
    for remark in result._remarks() if ranks.first and n_trials > 1 else ():
        warnings.warn(remark, DFDLWarning, stacklevel=2)
    return result


def _callback(
    rules: RuleSet,
    schedule: Callable[[int], float] | None,
    options: Mapping[str, Any],
    alpha: float,
    beta: float,
    dropped: Iterable[str],
) -> DomainFaithfulCallback:
    callback = DomainFaithfulCallback(
        rules, partial(_scaled, alpha, schedule) if schedule and alpha else alpha, beta, **options
    )
    callback.without |= frozenset(dropped)
    return callback


def _scaled(alpha: float, schedule: Callable[[int], float], step: int) -> float:
    return alpha * schedule(step)


def _space(
    params: Mapping[str, Any], guess: dict[str, Any], max_alpha: float
) -> dict[str, distributions.BaseDistribution]:
    if callable(guess["alpha"]):
        raise SetupError("search chooses alpha itself. Pass the shape of a schedule as schedule=.")
    guess |= {name: check_weight(name, guess[name]) for name in ("alpha", "beta")}
    space: dict[str, distributions.BaseDistribution] = {
        "alpha": distributions.FloatDistribution(0.0, max(check_weight("max_alpha", max_alpha), guess["alpha"])),
        "beta": distributions.FloatDistribution(0.0, 1.0),
    }
    for name, values in params.items():
        if name in _RESERVED:
            raise SetupError(f"params= cannot hold {name!r}, which the search uses itself. Rename that parameter.")
        if isinstance(values, distributions.BaseDistribution):
            space[name] = values
        elif isinstance(values, list) and values:
            space[name] = distributions.CategoricalDistribution(values)
        elif isinstance(values, tuple) and len(values) == 2 and values[0] <= values[1]:
            whole = all(isinstance(end, int) for end in values)
            space[name] = (distributions.IntDistribution if whole else distributions.FloatDistribution)(*values)
        else:
            raise SetupError(f"params[{name!r}] is {values!r}. Give an Optuna distribution, (low, high), or a list.")
    if unknown := [name for name in guess if name not in space]:
        raise SetupError(f"guess= names {unknown[0]!r}, which is not searched. Choose from: {list(space)}.")
    return space


def _any_trainer(options: Mapping[str, Any]) -> Any:
    """Return a Trainer with the user's devices. No model exists yet to tell its package, so the options must."""
    hardware = {name: options[name] for name in _HARDWARE if name in options}
    objects = [item for value in hardware.values() for item in (value if isinstance(value, list) else [value])]
    standalone = any(base.__module__.startswith(_STANDALONE) for item in objects for base in type(item).__mro__)
    return new_trainer(importlib.import_module("pytorch_lightning" if standalone else "lightning.pytorch"), hardware)


@contextmanager
def _quiet_optuna() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(level, optuna.logging.WARNING))
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)
