"""Measuring adherence beside the user's validation step."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_dfdl.rules._counterfactuals import NO_RULE
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.training._isolation import isolated
from lightning_dfdl.training._loaders import Outbox
from lightning_dfdl.training._reader import Access, Reader
from lightning_dfdl.training._samples import shallow
from lightning_dfdl.training._steps import Step, WrappedStep
from lightning_dfdl.training.metrics import RuleAdherence


class _OnLogits(RuleAdherence):
    _logits = True


class ValidationStep(WrappedStep):
    """Counts the model's own predictions on real rows and on their counterfactuals."""

    name = "validation_step"

    def __init__(self, trainer: Any, module: Any, outbox: Outbox, rules: RuleSet, access: Access) -> None:
        super().__init__(trainer, module, outbox)
        self._rules, self._access = rules, access
        self._reader = Reader(module, rules._space, access, training=False, features=False)
        # A trainer of one device may run inside a process group, and must not wait for the others.
        self._real, self._made = (_OnLogits(rules, sync_on_compute=trainer.world_size > 1) for _ in range(2))

    def begin(self) -> bool:
        return self.packed is not None

    def run(self, step: Step, batch: Any) -> Any:
        assert self.packed is not None
        facts, given = self.packed.facts, shallow(batch)
        rows = len(facts.rules)
        if self._access.forward is None:
            with self._reader.listening():
                result = step(batch)
                real = self._reader.of_step(given, rows).scores
        else:
            real = self._run_aside(given, rows, step)
            result = step(batch)
        matches, drawn = np.zeros((2, rows, len(self._rules)), dtype=bool)
        for row in range(facts.real_rows):
            matches[row, facts.matches[row]] = True
            drawn[row, facts.rules[row]] = facts.rules[row] != NO_RULE
        self._real.update(real, torch.from_numpy(matches))
        if drawn.any() or self.trainer.world_size > 1:  # a sharded model runs on all ranks or on none
            self._made.update(self._run_aside(self.packed.counterfactual, rows, step), torch.from_numpy(drawn), real)
        return result

    def _run_aside(self, batch: Any, rows: int, step: Step) -> Tensor:
        with isolated(self.module, self.module.device):
            scores: Tensor = self._reader.of_run(batch, rows, step).scores
        return scores

    def reset(self) -> None:
        """Start an epoch. Counting no rows lets a rank that meets none join the others' sum."""
        nothing = torch.zeros(0, len(self._rules._space.atoms), dtype=torch.bool), torch.zeros(0, len(self._rules))
        for metric in (self._real, self._made):
            metric.to(self.module.device).reset()
            metric.update(*nothing)

    def log(self) -> None:
        """Log the epoch's figures, summed over the ranks."""
        figures = {"dfdl/val_adherence": self._real, "dfdl/val_counterfactual_adherence": self._made}
        for name, metric in figures.items():
            self.module.log(name, metric.compute(), sync_dist=True, add_dataloader_idx=False)
