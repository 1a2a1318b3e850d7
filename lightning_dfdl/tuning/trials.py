"""Training one trial, once for each seed."""

import copy
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.fabric import seed_everything

from lightning_dfdl._launching import cluster_trainer
from lightning_dfdl._namespaces import MODULES, namespace_of
from lightning_dfdl.auditing.coverage import label_counts
from lightning_dfdl.core.hooks import patched
from lightning_dfdl.core.isolation import own_randomness
from lightning_dfdl.errors import SetupError
from lightning_dfdl.rules.adherence import Tally
from lightning_dfdl.rules.hints import looked_up_in, weigh
from lightning_dfdl.training import DomainFaithfulCallback, RuleAugmentDataModule
from lightning_dfdl.training.datamodule import Augmenter
from lightning_dfdl.tuning.aim import BASELINE, SHORTFALL, Aim
from lightning_dfdl.tuning.following import RunFollower
from lightning_dfdl.tuning.loggers import own_runs
from lightning_dfdl.tuning.ranks import RankGroup
from lightning_dfdl.tuning.result import checkpoint_of
from lightning_dfdl.tuning.study import TrialPlan

_SEED_VARIABLES = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed everything for one run, and leave the caller's streams as they were."""
    before = {name: os.environ.get(name) for name in _SEED_VARIABLES}
    # Seeding reaches every device of the machine's accelerator, whichever the trial uses.
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    kind = "cuda" if accelerator is None else accelerator.type
    devices = range(0 if accelerator is None else torch.get_device_module(kind).device_count())
    try:
        with own_randomness(), torch.random.fork_rng(devices, device_type=kind):
            seed_everything(seed, workers=before["PL_SEED_WORKERS"] == "1", verbose=False)
            yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


def new_trainer(namespace: Any, options: Mapping[str, Any], *ours: Any) -> Any:
    """Return a Trainer with fresh copies of all that keeps state. It writes nothing that the user did not ask for."""
    fresh = copy.deepcopy({name: options[name] for name in ("callbacks", "strategy", "plugins") if options.get(name)})
    theirs = fresh.pop("callbacks", [])
    theirs = list(theirs) if isinstance(theirs, Sequence) else [theirs]
    if any(isinstance(callback, DomainFaithfulCallback) for callback in theirs):
        raise SetupError("search adds its own DomainFaithfulCallback. Pass its arguments as callback_kwargs instead.")
    quiet = {
        "logger": False,
        "enable_model_summary": False,
        "enable_checkpointing": any(isinstance(callback, namespace.callbacks.Checkpoint) for callback in theirs),
        "enable_progress_bar": any(isinstance(callback, namespace.callbacks.ProgressBar) for callback in theirs),
    }
    return cluster_trainer(namespace, **{**quiet, **options, **fresh, "callbacks": [*theirs, *ours]})


@dataclass
class TrialRunner:
    """All that stays the same from trial to trial."""

    make_model: Callable[..., Any]
    data: RuleAugmentDataModule
    augmenter: Augmenter
    make_callback: Callable[[float, float, Iterable[str]], DomainFaithfulCallback]
    trainer_kwargs: Mapping[str, Any]
    aim: Aim
    objective: Callable[[dict[str, float]], float] | None
    seeds: Sequence[int]
    ranks: RankGroup

    def run(self, plan: TrialPlan, should_prune: Callable[[float, int], bool]) -> tuple[str, dict[str, Any]]:
        """Return how the trial ended, and what the study should keep of it. Its first run decides on pruning."""
        runs = []
        for run, seed in enumerate(self.seeds):
            path, prune = checkpoint_of(plan.folder, run), None if run else should_prune
            follower = RunFollower(self.aim, self.ranks, path, prune, has_rules=plan.alpha > 0)
            self._fit(plan, seed, follower)
            if follower.outcome != "complete" or follower.best is None:
                return follower.outcome, {}
            runs.append(follower.best)
        means = {name: float(np.mean([run.get(name, math.nan) for run in runs])) for name in runs[0]}
        figures = {
            "metric": means[self.aim.monitor],
            "adherence": _known(means.get("dfdl/val_adherence")),
            "counterfactual_adherence": _known(means.get("dfdl/val_counterfactual_adherence")),
        }
        if SHORTFALL in means:
            figures["target_shortfall"] = _known(means[SHORTFALL])
        notes: dict[str, Any] = {"figures": figures, "metric_by_seed": [run[self.aim.monitor] for run in runs]}
        if self.objective is not None:
            try:
                figures["objective"] = float(self.objective(dict(means)))
            except KeyError as error:
                raise SetupError(
                    f"The objective reads {error}, which was not logged for the same weights as the monitor. "
                    f"Log the two together, or choose from: {', '.join(sorted(means))}."
                ) from error
            notes["logged"] = {name: _known(value) for name, value in means.items()}
        return "complete", notes | (self._against_labels() if plan.role == BASELINE else {})

    def _fit(self, plan: TrialPlan, seed: int, follower: RunFollower) -> None:
        with _seeded(seed), patched(self.augmenter, "mix", self.augmenter.mix if plan.alpha else 0.0):
            model = self.make_model(**plan.params)
            if not isinstance(model, MODULES):
                raise SetupError(f"make_model returned a {type(model).__name__}. Return a new LightningModule.")
            if model._trainer is not None:
                raise SetupError("make_model returned a module that was trained before. Build a new one in each call.")
            callback = self.make_callback(plan.alpha, plan.beta, plan.dropped)
            name = f"trial-{plan.number}-seed-{seed}-{plan.folder.parent.name[:6]}"
            with own_runs(self.trainer_kwargs.get("logger", False), name) as logger:
                trainer = new_trainer(namespace_of(model), {**self.trainer_kwargs, "logger": logger}, callback)
                trainer.callbacks.append(follower)  # given earlier, it would count as the user's checkpointing
                values = {"trial": plan.number, "seed": seed, "alpha": plan.alpha, "beta": plan.beta, **plan.params}
                for one in trainer.loggers:
                    one.log_hyperparams({f"search/{key}": value for key, value in values.items()})
                trainer.fit(model, datamodule=self.data)

    def _against_labels(self) -> dict[str, Any]:
        """Return each rule's agreement with the validation labels, and the evidence on those that may be dropped."""
        source = self.augmenter.sources.get("val")
        if source is None or source.index is None:
            return {"label_agreement": {}}
        rules, (rows, numbers) = source.rules, source.index.pairs()
        (targets, places), tally = source.labels_for(rows, numbers), Tally(rules)
        scores = tally.scores(label_counts(rules, tally, targets, places, numbers))
        order = [int(n) for n in np.argsort(scores, kind="stable") if not np.isnan(scores[n])]
        weighing = weigh(rules, looked_up_in(targets), places, numbers)
        refuted = {rules[n].name: weighing.reason(n) for n in weighing.refuted if rules[n].target is None}
        return {
            "label_agreement": {rules[n].name: float(scores[n]) for n in order},
            "refuted": refuted if len(refuted) < len(rules) else {},  # dropping all of them is the baseline
        }


def _known(value: float | None) -> float | None:
    """JSON, in which Optuna stores notes, has no NaN."""
    return None if value is None or math.isnan(value) else value
