"""Training one trial, once for each seed."""

import copy
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from lightning_dfdl.training import DomainFaithfulCallback, RuleAugmentDataModule
from lightning_dfdl.tuning._book import Order
from lightning_dfdl.tuning._choice import BASELINE, Choice
from lightning_dfdl.tuning._loggers import own_runs
from lightning_dfdl.tuning._ranks import Ranks
from lightning_dfdl.tuning._watcher import Watcher
from lightning_dfdl.tuning.result import checkpoint_of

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
class Trials:
    """All that stays the same from trial to trial."""

    make_model: Callable[..., Any]
    data: RuleAugmentDataModule
    make_callback: Callable[[float, float], DomainFaithfulCallback]
    trainer_kwargs: Mapping[str, Any]
    choice: Choice
    objective: Callable[[dict[str, float]], float] | None
    seeds: Sequence[int]
    ranks: Ranks

    def run(self, order: Order, should_prune: Callable[[float, int], bool]) -> tuple[str, dict[str, Any]]:
        """Return how the trial ended, and what the study should keep of it. Its first run decides on pruning."""
        runs = []
        for run, seed in enumerate(self.seeds):
            watcher = Watcher(self.choice, self.ranks, checkpoint_of(order.folder, run), None if run else should_prune)
            self._fit(order, seed, watcher)
            if watcher.outcome != "complete" or watcher.best is None:
                return watcher.outcome, {}
            runs.append(watcher.best)
        means = {name: float(np.mean([run.get(name, math.nan) for run in runs])) for name in runs[0]}
        figures = {
            "metric": means[self.choice.monitor],
            "adherence": _known(means.get("dfdl/val_adherence")),
            "counterfactual_adherence": _known(means.get("dfdl/val_counterfactual_adherence")),
        }
        notes: dict[str, Any] = {"figures": figures, "metric_by_seed": [run[self.choice.monitor] for run in runs]}
        if self.objective is not None:
            try:
                figures["objective"] = float(self.objective(dict(means)))
            except KeyError as error:
                raise SetupError(
                    f"The objective reads {error}, which was not logged for the same weights as the monitor. "
                    f"Log the two together, or choose from: {', '.join(sorted(means))}."
                ) from error
            notes["logged"] = {name: _known(value) for name, value in means.items()}
        return "complete", notes | ({"label_agreement": self._label_agreement()} if order.role == BASELINE else {})

    def _fit(self, order: Order, seed: int, watcher: Watcher) -> None:
        augmenter = self.data._dfdl
        with _seeded(seed), patched(augmenter, "mix", augmenter.mix if order.alpha else 0.0):
            model = self.make_model(**order.params)
            if not isinstance(model, MODULES):
                raise SetupError(f"make_model returned a {type(model).__name__}. Return a new LightningModule.")
            if model._trainer is not None:
                raise SetupError("make_model returned a module that was trained before. Build a new one in each call.")
            callback = self.make_callback(order.alpha, order.beta)
            name = f"trial-{order.number}-seed-{seed}-{order.folder.parent.name[:6]}"
            with own_runs(self.trainer_kwargs.get("logger", False), name) as logger:
                trainer = new_trainer(namespace_of(model), {**self.trainer_kwargs, "logger": logger}, callback)
                trainer.callbacks.append(watcher)  # given earlier, it would count as the user's checkpointing
                values = {"trial": order.number, "seed": seed, "alpha": order.alpha, "beta": order.beta, **order.params}
                for one in trainer.loggers:
                    one.log_hyperparams({f"search/{key}": value for key, value in values.items()})
                trainer.fit(model, datamodule=self.data)

    def _label_agreement(self) -> dict[str, float]:
        source = self.data._dfdl.sources.get("val")
        if source is None or source.index is None:
            return {}
        rules, (rows, numbers) = source.rules, source.index.pairs()
        matched, places = np.unique(rows, return_inverse=True)
        with own_randomness():
            targets = source.read_targets([source.samples.target(source.dataset[int(row)]) for row in matched])
        tally = Tally(rules)
        scores = tally.scores(label_counts(rules, tally, targets, places, numbers))
        return {
            rules[int(n)].name: float(scores[n]) for n in np.argsort(scores, kind="stable") if not np.isnan(scores[n])
        }


def _known(value: float | None) -> float | None:
    """JSON, in which Optuna stores notes, has no NaN."""
    return None if value is None or math.isnan(value) else value
