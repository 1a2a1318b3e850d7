"""Following one training run: its best result, the weights that scored it, pruning and divergence."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from lightning_dfdl._namespaces import Checkpoint
from lightning_dfdl.errors import SetupError, suggest
from lightning_dfdl.tuning.aim import SHORTFALL, Aim, points_short
from lightning_dfdl.tuning.ranks import RankGroup


class _Logged:
    """The Trainer's metrics, each with the step at which it was logged. Lightning shows old values beside new ones."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[Any, int]] = {}  # holding a tensor keeps its address from being used again

    def update(self, trainer: Any) -> set[str]:
        """Return the names that were logged since the last call."""
        metrics = trainer.callback_metrics
        fresh = {
            name
            for name, value in metrics.items()
            if name not in self._seen or _address(value) != _address(self._seen[name][0])
        }
        self._seen |= {name: (metrics[name], trainer.global_step) for name in fresh}
        return fresh

    def at(self, step: int) -> dict[str, float]:
        """Return the values that belong to the weights of a step."""
        return {name: float(value) for name, (value, logged) in self._seen.items() if logged == step}


def _address(value: Any) -> int:
    return value.data_ptr() if isinstance(value, torch.Tensor) else id(value)


class RunFollower(Checkpoint):
    """Looks whenever the monitor has a new value, before the weights move on.

    As a ``Checkpoint`` it runs after the module's own ``on_train_epoch_end``.
    """

    def __init__(
        self,
        aim: Aim,
        ranks: RankGroup,
        checkpoint: Path,
        should_prune: Callable[[float, int], bool] | None,
        *,
        has_rules: bool,
    ) -> None:
        self._has_rules = has_rules
        self._aim, self._ranks, self._checkpoint, self._should_prune = aim, ranks, checkpoint, should_prune
        self.best: dict[str, float] | None = None
        self.outcome = "complete"
        self._logged, self._looks = _Logged(), 0
        self._best_step = self._validated_step = -1
        self._best_rank = (False, -math.inf, -math.inf)
        self._logged_in_last_batch = False

    def __getstate__(self) -> dict[str, Any]:
        return {}  # a pickled trainer, as a spawned worker may get, has no use for the search

    def on_sanity_check_end(self, trainer: Any, pl_module: Any) -> None:
        self._logged.update(trainer)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        # A monitor that is logged now and then counts at once. One that every step logs counts at the epoch's end.
        fresh = self._aim.monitor in self._logged.update(trainer)
        if fresh and not self._logged_in_last_batch and batch_idx != 1:
            self._look(trainer, pl_module)
        self._logged_in_last_batch = fresh

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._validated_step = trainer.global_step
            if trainer.current_epoch > 0:  # what an epoch's end logs comes after its validation
                self._check_logged(trainer)
            self.on_train_epoch_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._aim.monitor in self._logged.update(trainer):
            self._look(trainer, pl_module)
        elif self.best is not None and self._best_step == trainer.global_step:
            own = self._logged.at(trainer.global_step)  # an objective may read what was logged after the monitor
            self.best = self._ranks.agreed(lambda: own)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._check_logged(trainer)
        self.on_train_epoch_end(trainer, pl_module)
        if not self._looks:
            raise SetupError(
                f"monitor={self._aim.monitor!r} was logged only for weights that are gone. "
                "Log it in validation, or at the end of an epoch."
            )

    def _check_logged(self, trainer: Any) -> None:
        monitor, logged = self._aim.monitor, trainer.callback_metrics
        if monitor not in logged:
            near = suggest(monitor, logged)
            raise SetupError(
                f"monitor={monitor!r} is never logged. The run logged: {', '.join(sorted(logged)) or 'nothing'}. "
                f"{near if near.startswith('Did') else 'Name one of these, or log it with self.log.'}"
            )

    def _look(self, trainer: Any, module: Any) -> None:
        own = self._logged.at(trainer.global_step)
        # A model full of NaN still has an accuracy.
        finite = all(bool(torch.isfinite(getattr(p, "to_local", p.detach)()).all()) for p in module.parameters())
        finite = trainer.strategy.reduce_boolean_decision(finite, all=True)
        logged = self._ranks.agreed(lambda: own)
        metric, step = logged[self._aim.monitor], self._looks
        self._looks += 1
        if not (finite and math.isfinite(metric)):
            self.outcome, trainer.should_stop = "diverged", True
        if self.outcome != "complete":  # min_epochs can keep a run going
            return
        # Weights that were validated come first, since only they have an adherence.
        short = points_short(logged.get(SHORTFALL)) if self._has_rules else 0
        rank = (self._validated_step == trainer.global_step, -short, self._aim.gain(metric))
        if rank >= self._best_rank:
            self.best, self._best_rank, self._best_step = logged, rank, trainer.global_step
            trainer.save_checkpoint(self._checkpoint)
        prune = self._should_prune
        if prune is not None and self._ranks.agreed(lambda: prune(metric, step)):
            self.outcome, trainer.should_stop = "pruned", True
