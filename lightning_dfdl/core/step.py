"""One training step with rules: watching the real batch, running the model on counterfactuals, adding the terms."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lightning_dfdl.core.batch import RuleBatch
from lightning_dfdl.core.containers import shallow, to_device
from lightning_dfdl.core.fusing import arguments_of, fused
from lightning_dfdl.core.hardest import assembled, choose
from lightning_dfdl.core.hooks import uses_reentrant_checkpointing
from lightning_dfdl.core.isolation import SpareBuffers, isolated
from lightning_dfdl.core.layers import Call
from lightning_dfdl.core.normalisation import RealStatistics
from lightning_dfdl.core.outputs import OutputReader
from lightning_dfdl.core.position_tries import with_tries, worst_pairs
from lightning_dfdl.core.positions import Shape, flattened, on_real_rows
from lightning_dfdl.core.scale import Scale
from lightning_dfdl.core.tracing import Reading, Tracer
from lightning_dfdl.errors import DFDLWarning, SetupError

if TYPE_CHECKING:
    from lightning_dfdl.core.loss import RuleLoss

Run = Callable[[Any], Any]


class Watcher:
    """What lasts from step to step for one model.

    With ``replays``, the function that runs the model is the user's whole step, which is left once the model returns.
    Otherwise it returns the model's outputs.
    """

    def __init__(self, loss: "RuleLoss", model: nn.Module, *, replays: bool, call: int | None = None) -> None:
        self.loss, self.model = loss, model
        reader = OutputReader(loss.rules.compiled.space, loss.pooling)
        self.tracer = Tracer(model, reader, loss.layer, call, replays=replays, training=True, features=loss.has_head)
        self.statistics = RealStatistics()
        self.alone = not torch.distributed.is_initialized()
        self.wrapper: nn.Module = model
        self.checked = False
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
        shape: And the rows, or the (rows, *positions), of ``made.batch``.
        probe: If set, ``total`` calls it before it runs the counterfactuals, so that three graphs are never held.
    """

    def __init__(self, watcher: Watcher, batch: Any, calls: list[Call], modules: list[nn.Module]) -> None:
        self._watcher, self._batch, self.calls, self._modules = watcher, batch, calls, modules
        self._buffers: SpareBuffers | None = None
        self.terms: dict[str, Tensor] = {}
        self.real: Reading | None = None
        self.shape: Shape = 0
        self.probe: Callable[[], None] | None = None
        self._fused: list[Call] = []

    @contextmanager
    def taking_along(self, made: RuleBatch, replay: Run, device: torch.device) -> Iterator[None]:
        """Let the network's run on the real batch, in this block, take the counterfactuals along."""
        network, plain = self._watcher.tracer.holder, made.before is None and not made.more and made.positions is None
        plain, arguments = plain and not self._watcher.statistics, None  # BatchNorm may be unfrozen at any step
        if network is not None and plain and len(made.rules) and self._watcher.loss.trains_on_counterfactuals:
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
            made: The batch's counterfactuals. They are moved to the loss's device.
            predict: From a batch like the real one to the model's (rows, labels) outputs.
            alpha: The weight of the rules in this step, instead of the ``RuleLoss``'s own.
        """
        watcher, rule_loss = self._watcher, self._watcher.loss
        alpha = rule_loss.alpha_at(rule_loss.updates) if alpha is None else alpha
        if alpha == 0:
            return loss
        self._device = loss.device
        made = made if watcher.tracer.replays or loss.device.type == "cpu" else made.to(loss.device)
        made = rule_loss.as_read(made)
        self.shape = made.shape()
        watcher.statistics.settle(loss)
        if watcher.tracer.replays:
            self.real = watcher.tracer.of_step(self.calls, self._batch, made.real_shape, predict)
        if rule_loss.scale is not None and rule_loss.scale.starting:
            self._show_real(rule_loss.scale, made, predict)
        if self.probe is not None:
            self.probe()
        after = before = None
        # Ranks must run the same layers, so only a lone process may skip a batch that no rule reaches.
        if rule_loss.trains_on_counterfactuals and (len(made.rules) or not watcher.alone):
            made = self._hardest(made, predict) if made.more else made
            # Both start from one random state, so the two inputs of a pair get the same dropout mask.
            before = None if made.before is None else self.aside(made.before, made.shape_before, predict)
            if self._fused:
                after = watcher.tracer.of_step(self._fused, made.batch, made.shape(), predict)
            else:
                after = self.aside(made.batch, made.shape(), predict)
        features = None
        if rule_loss.has_head and (rule_loss.beta > 0 or (not watcher.checked and rule_loss.on == "head")):
            features = self._real_features(made, predict)
        if not watcher.checked:
            self._check(loss, features)
        with torch.autocast(loss.device.type, enabled=False):
            total, self.terms = rule_loss.combined(loss, alpha, made, features, after, before)
        if self._buffers is not None:
            watcher.cover_backward(total, loss, self._buffers)
        return total

    def aside(self, batch: Any, rows: Shape, predict: Run) -> Reading:
        """Run the model on another batch, without a trace."""
        watcher = self._watcher
        with isolated(self._modules, self._device) as self._buffers, watcher.statistics.reusing():
            return watcher.tracer.of_run(batch, rows, predict)

    def _show_real(self, scale: Scale, made: RuleBatch, predict: Run) -> None:
        outputs = (self.real or self.aside(self._batch, made.real_shape, predict)).scores.values.detach().reshape(-1, 1)
        targets = made.real_labels
        if made.positions is not None:
            flat = flattened(on_real_rows(made))
            outputs, targets = outputs[to_device(flat.after, outputs.device)], flat.made.targets
        if targets is not None:
            scale.note_real(outputs, targets)

    def _hardest(self, made: RuleBatch, predict: Run) -> RuleBatch:
        """The tries run with gradients on, as a step may tell its own runs apart by that. Their graphs are dropped."""
        rule_loss = self._watcher.loss

        def logits(batch: Any, shape: Shape) -> Tensor:
            return self.aside(batch, shape, predict).scores.logits().detach()

        tries = [logits(batch, made.shape(n)) for n, batch in enumerate((made.batch, *made.more))]
        earlier = (
            logits(made.before, made.shape_before) if rule_loss.compares_rows and made.before is not None else None
        )
        with torch.autocast(self._device.type, enabled=False):
            if made.positions is not None:
                return with_tries(made, *worst_pairs(rule_loss.output_costs, made, tries, earlier, rule_loss.sweeps))
            chosen, first = choose(rule_loss.output_costs, made, tries, earlier, rule_loss.sweeps)
        before = None if made.before is None else assembled(made, first)
        return replace(made, batch=assembled(made, chosen), before=before, more=[])

    def _real_features(self, made: RuleBatch, predict: Run) -> Tensor:
        tracer, features = self._watcher.tracer, None
        if made.real is None and self.real is not None:
            features = self.real.features
        elif made.real is None:
            if tracer.layer is None:
                self.aside(self._batch, made.real_shape, predict)  # shows which layer is meant
            features = tracer.features_of_step(self.calls, self._batch, made.real_shape)
        if features is None:
            features = self.aside(self._batch if made.real is None else made.real, made.real_shape, predict).features
        assert features is not None
        return features

    def _check(self, loss: Tensor, features: Tensor | None) -> None:
        watcher = self._watcher
        watcher.checked = True
        if any(part.training and "BatchNorm" in getattr(part, "original_name", "") for part in self._modules):
            warnings.warn(
                "A BatchNorm layer runs under TorchScript, where it normalises counterfactuals by their own "
                "statistics, so a rule that edits every row alike is not learned. Script the module after training.",
                DFDLWarning,
                stacklevel=2,
            )
        if watcher.loss.on == "head" and features is not None and not features.requires_grad:
            raise SetupError(
                "The trunk is frozen, or the model is a single layer, so the concept head cannot teach it anything. "
                "Use on='both' or on='output', which also train the last layer."
            )
        under_ddp = (
            isinstance(watcher.wrapper, nn.parallel.DistributedDataParallel) and not watcher.wrapper.static_graph
        )
        if under_ddp and uses_reentrant_checkpointing(loss):
            raise SetupError(
                "Reentrant activation checkpointing cannot run a layer twice under DDP, and counterfactuals need that. "
                "Checkpoint with use_reentrant=False, or use DDPStrategy(static_graph=True)."
            )
