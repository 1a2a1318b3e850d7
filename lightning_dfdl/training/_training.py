"""Putting the composed loss in place of the one that ``training_step`` returns."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from lightning_dfdl.errors import SetupError
from lightning_dfdl.training._internals import automatic_loop, opens_accumulation, patched
from lightning_dfdl.training._loaders import Outbox, members_of
from lightning_dfdl.training._objective import Objective
from lightning_dfdl.training._samples import shallow
from lightning_dfdl.training._steps import Step, WrappedStep


class TrainingStep(WrappedStep):
    """What both kinds of optimization share: alpha for this step, and stepping the head with the user's optimizers."""

    name = "training_step"

    def __init__(self, trainer: Any, module: Any, outbox: Outbox, objective: Objective) -> None:
        super().__init__(trainer, module, outbox)
        self.objective = objective
        self._alpha = 0.0
        self._hooked: set[Any] = set()
        self._hooks = ExitStack()

    def install(self, stack: ExitStack) -> None:
        super().install(stack)
        stack.enter_context(self._hooks)

    def claim(self, batch: Any) -> None:
        super().claim(batch)
        # In its max_size mode, a CombinedLoader gives None for a loader that has run out.
        if self.packed is None and not any(member is None for member in members_of(batch)):
            raise SetupError(
                "This training batch did not come from RuleAugmentDataModule's loader, so it has no counterfactuals. "
                "Wrap the data module last, after anything else that replaces its loader."
            )

    def hook(self, optimizer: Any) -> list[Any]:
        """Register hooks on one of the user's optimizers, and return their handles."""
        return [optimizer.register_step_post_hook(lambda *_: self.objective.head.step(self.trainer, optimizer))]

    def begin(self) -> bool:
        trainer = self.trainer
        for optimizer in trainer.optimizers:  # they exist only now, and the Tuner makes new ones
            if optimizer not in self._hooked:
                self._hooked.add(optimizer)
                for handle in self.hook(optimizer):
                    self._hooks.callback(handle.remove)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        scale = None if scaler is None else scaler.scale(torch.ones((), device=self.module.device))
        self.objective.head.loss_scale = scale
        self._alpha = self.objective.weights.alpha_at(trainer.global_step)
        return self.packed is not None and self._alpha > 0

    def compose(self, loss: Tensor, batch: Any, replay: Step) -> Tensor:
        """Return the whole loss for the current batch."""
        assert self.packed is not None
        return self.objective.compose(loss, self._alpha, batch, self.packed, replay)


class AutomaticStep(TrainingStep):
    """Automatic optimization."""

    _users_loss: Tensor | None = None

    def install(self, stack: ExitStack) -> None:
        super().install(stack)
        loop = automatic_loop(self.trainer)
        optimize = loop.run

        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                outputs = optimize(*args, **kwargs)
                if self._users_loss is not None:  # on_train_batch_end sees the loss that it would have seen
                    outputs["loss"] = self._users_loss / self.trainer.accumulate_grad_batches
                return outputs
            finally:
                self._users_loss = None
                self.objective.finish()

        stack.enter_context(patched(loop, "run", run))

    def begin(self) -> bool:
        if opens_accumulation(self.trainer):
            self.objective.head.zero_grad()
        return super().begin()

    def run(self, step: Step, batch: Any) -> Any:
        given = shallow(batch)
        with self.objective.reader.listening():
            result = step(batch)
            loss = result.get("loss") if isinstance(result, Mapping) else result
            if not isinstance(loss, Tensor):
                return result
            self._users_loss = loss.detach()
            total = self.compose(loss, given, step)
        return {**result, "loss": total} if isinstance(result, Mapping) else total
