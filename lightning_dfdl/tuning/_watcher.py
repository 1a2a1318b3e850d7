"""Following one training run: its best validation result, its checkpoint, pruning and divergence."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from lightning_dfdl._namespaces import Callback
from lightning_dfdl.errors import SetupError, suggest
from lightning_dfdl.tuning._choice import Choice
from lightning_dfdl.tuning._ranks import Ranks


class Watcher(Callback):
    """Looks after each validation, or once at the end of a run that has none."""

    def __init__(
        self, choice: Choice, ranks: Ranks, checkpoint: Path, should_prune: Callable[[float, int], bool] | None
    ) -> None:
        self._choice, self._ranks, self._checkpoint, self._should_prune = choice, ranks, checkpoint, should_prune
        self.best: dict[str, float] | None = None
        self.outcome = "complete"
        self._looks = 0

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking and self._choice.monitor in trainer.callback_metrics:
            self._look(trainer, pl_module)
        elif not trainer.sanity_checking and trainer.current_epoch > 0:  # epoch-level training metrics come late
            self._logged(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if not self._looks:
            self._look(trainer, pl_module)

    def _logged(self, trainer: Any) -> dict[str, float]:
        logged = {name: float(value) for name, value in trainer.callback_metrics.items()}
        monitor = self._choice.monitor
        if monitor not in logged:
            near = suggest(monitor, logged)
            raise SetupError(
                f"monitor={monitor!r} is never logged. The run logged: {', '.join(sorted(logged)) or 'nothing'}. "
                f"{near if near.startswith('Did') else 'Name one of these, or log it with self.log.'}"
            )
        return logged

    def _look(self, trainer: Any, module: Any) -> None:
        own = self._logged(trainer)
        # A model full of NaN still has an accuracy.
        finite = all(bool(torch.isfinite(getattr(p, "to_local", p.detach)()).all()) for p in module.parameters())
        finite = trainer.strategy.reduce_boolean_decision(finite, all=True)
        logged = self._ranks.agreed(lambda: own)
        metric, gain, step = logged[self._choice.monitor], self._choice.gain, self._looks
        self._looks += 1
        if not (finite and math.isfinite(metric)):
            self.outcome, trainer.should_stop = "diverged", True
        if self.outcome != "complete":  # min_epochs can keep a run going
            return
        if self.best is None or gain(metric) >= gain(self.best[self._choice.monitor]):
            self.best = logged
            trainer.save_checkpoint(self._checkpoint)
        prune = self._should_prune
        if prune is not None and self._ranks.agreed(lambda: prune(metric, step)):
            self.outcome, trainer.should_stop = "pruned", True
