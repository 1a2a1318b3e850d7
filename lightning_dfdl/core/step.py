"""One training step with rules: watching the real batch, and running the model on counterfactuals without a trace."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dfdl.core.batch import RuleBatch
from lightning_dfdl.core.containers import shallow
from lightning_dfdl.core.fusing import arguments_of, fused
from lightning_dfdl.core.hooks import uses_reentrant_checkpointing
from lightning_dfdl.core.isolation import SpareBuffers, isolated
from lightning_dfdl.core.layers import Call
from lightning_dfdl.core.normalisation import RealStatistics
from lightning_dfdl.core.outputs import Pull, Scores
from lightning_dfdl.core.positions import Shape
from lightning_dfdl.core.tracing import Reading, Tracer
from lightning_dfdl.errors import SetupError

Run = Callable[[Any], Any]
Formula = Callable[["RuleStep", Tensor, RuleBatch, float | None], Tensor]


class Watcher:
    """What lasts from step to step for one model. ``formula`` makes the whole loss of a step."""

    def __init__(self, model: nn.Module, tracer: Tracer, formula: Formula) -> None:
        self.model, self.tracer, self.formula = model, tracer, formula
        self.statistics = RealStatistics()
        self.alone = not torch.distributed.is_initialized()
        self.wrapper: nn.Module = model
        self.checked = False
        self.placed = False  # whether counterfactuals come on their device already
        self._covered = ExitStack()

    @contextmanager
    def step(self, batch: Any) -> Iterator["RuleStep"]:
        """Record what the model does in a block."""
        self.finish()
        modules = list(self.model.modules())
        with self.statistics.recording(modules), self.tracer.listening() as calls:
            yield RuleStep(self, batch, calls, modules)

    def cover_backward(self, total: Tensor, task: Tensor, buffers: SpareBuffers) -> None:
        """Keep the spare buffers and the real statistics in while the added terms are differentiated.

        Activation checkpointing runs layers again in the backward pass. Autograd takes the newest nodes first, so all
        of ours run between these two hooks.
        """

        def enter(_: Tensor) -> None:
            buffers.put_in()
            self._covered.callback(buffers.take_out)
            self._covered.enter_context(self.statistics.reusing())

        if (buffers or self.statistics) and task.grad_fn is not None:
            total.register_hook(enter)
            task.register_hook(lambda _: self._covered.close())

    def finish(self) -> None:
        """Make sure that the model is its own again, also after a backward pass that failed."""
        self._covered.close()
        self.statistics.forget()


class RuleStep:
    """What ``RuleLoss.watch`` yields.

    Attributes:
        terms: After ``total``, the task's loss and each rule term by name.
        real: Then also what was read of the real batch, if anything.
        source: The outputs that the user's loss was computed from, if the step shows them.
        shape: The rows, or the (rows, *positions), of ``made.batch``.
        probe: If set, ``total`` calls it before it runs the counterfactuals, so that three graphs are never held.
    """

    def __init__(self, watcher: Watcher, batch: Any, calls: list[Call], modules: list[nn.Module]) -> None:
        self._watcher, self._batch, self.calls, self._modules = watcher, batch, calls, modules
        self._buffers: SpareBuffers | None = None
        self.terms: dict[str, Tensor] = {}
        self.real: Reading | None = None
        self.source: Scores | None = None
        self.shape: Shape = 0
        self.probe: Callable[[], None] | None = None
        self._fused: list[Call] = []

    @contextmanager
    def taking_along(self, made: RuleBatch, replay: Run, device: torch.device) -> Iterator[None]:
        """Let the network's run on the real batch, in this block, take the counterfactuals along."""
        network, plain = self._watcher.tracer.holder, made.before is None and not made.more and made.positions is None
        plain, arguments = plain and not self._watcher.statistics, None  # BatchNorm may be unfrozen at any step
        if network is not None and plain and len(made.rules):
            with isolated(self._modules, device):
                arguments = arguments_of(network, lambda: replay(shallow(made.batch)))
        if network is None or arguments is None:
            yield
            return
        with fused(network, arguments, made.size, self.calls) as self._fused:
            yield

    def total(self, loss: Tensor, made: RuleBatch, predict: Run, *, alpha: float | None = None) -> Tensor:
        """Return the whole loss. The model's buffers, attributes and random streams are left as they were.

        Args:
            loss: Your own loss on the real batch.
            made: The batch's counterfactuals. Each of their tensors is moved to where the real batch's is.
            predict: From a batch like the real one to the model's (rows, labels) outputs.
            alpha: The weight of the rules in this step, instead of the ``RuleLoss``'s own.
        """
        self._device, self._predict = loss.device, predict
        if loss.device.type != "cpu" and not self._watcher.placed:
            made = made.beside(self._batch, loss.device)
        total = self._watcher.formula(self, loss, made, alpha)
        self._watcher.checked |= bool(self.terms)
        if self._buffers is not None:
            self._watcher.cover_backward(total, loss, self._buffers)
        return total

    @property
    def is_first(self) -> bool:
        """Whether the model has yet to pass the checks of a first step."""
        return not self._watcher.checked

    def read_real(self, loss: Tensor, made: RuleBatch) -> None:
        """Read what the user's step computed."""
        watcher, tracer, self.shape = self._watcher, self._watcher.tracer, made.shape()
        if self.is_first:
            self._check(loss)
        watcher.statistics.settle(loss)
        if tracer.replays:
            self.real = tracer.of_step(self.calls, self._batch, made.real_shape, self._predict)
        elif not tracer.has_run:
            self.aside(self._batch, made.real_shape)
        self.source = self.real.source if self.real else tracer.source_in(self.calls, made.real_shape)
        if self.probe is not None:
            self.probe()

    def pull(self, loss: Tensor, made: RuleBatch) -> Pull | None:
        """Return a loss's pull on the real batch's outputs."""
        return self._watcher.tracer.reader.pull(loss, self.source, made.real_shape, self._batch)

    def source_scores(self, made: RuleBatch) -> Scores:
        """Return ``source`` with a row for each row or position."""
        assert self.source is not None
        reader = self._watcher.tracer.reader
        return self.source._replace(values=reader.like(self.source, self.source.values, made.real_shape, self._batch))

    def real_scores(self, made: RuleBatch) -> Scores:
        """Return the outputs that rules read of the real batch. Unless the step is replayed, that takes another run."""
        return (self.real or self.aside(self._batch, made.real_shape)).scores

    def real_features(self, made: RuleBatch) -> Tensor:
        """Return the last layer's inputs for the real batch, unblended."""
        features = None
        if made.real is None and self.real is not None:
            features = self.real.features
        elif made.real is None:
            features = self._watcher.tracer.features_of_step(self.calls, self._batch, made.real_shape)
        if features is None:
            features = self.aside(self._batch if made.real is None else made.real, made.real_shape).features
        assert features is not None
        return features

    def skips(self, made: RuleBatch) -> bool:
        """Ranks must run the same layers, so only a lone process may skip a batch that no rule reaches."""
        return self._watcher.alone and not len(made.rules)

    def read_counterfactuals(self, made: RuleBatch) -> tuple[Reading, Reading | None]:
        """Run the model on ``made.batch`` and ``made.before``, from one random state and so with one dropout mask."""
        before = None if made.before is None else self.aside(made.before, made.shape_before)
        if not self._fused:
            return self.aside(made.batch, made.shape()), before
        return self._watcher.tracer.of_step(self._fused, made.batch, made.shape(), self._predict), before

    def aside(self, batch: Any, rows: Shape) -> Reading:
        """Run the model on another batch, without a trace."""
        watcher = self._watcher
        with isolated(self._modules, self._device) as self._buffers, watcher.statistics.reusing():
            return watcher.tracer.of_run(batch, rows, self._predict)

    def _check(self, loss: Tensor) -> None:
        """Refuse a model that cannot run twice in a step."""
        wrapper = self._watcher.wrapper
        if any(part.training and "BatchNorm" in getattr(part, "original_name", "") for part in self._modules):
            raise SetupError(
                "A BatchNorm layer runs under TorchScript, where it would normalise counterfactuals by their own "
                "statistics, and so undo any edit that they share. Script the module after training."
            )
        under_ddp = isinstance(wrapper, nn.parallel.DistributedDataParallel) and not wrapper.static_graph
        if under_ddp and uses_reentrant_checkpointing(loss):
            raise SetupError(
                "Reentrant activation checkpointing cannot run a layer twice under DDP, and counterfactuals need that. "
                "Checkpoint with use_reentrant=False, or use DDPStrategy(static_graph=True)."
            )
