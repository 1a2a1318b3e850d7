"""Consistency and SmoothAdv, as callbacks. The module's own step runs once a batch, on one noisy copy of it."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dfdl._namespaces import MODULES, namespace_of
from lightning_dfdl.errors import SetupError
from lightning_dfdl.smoothing.arguments import as_number, whole_number
from lightning_dfdl.smoothing.augmentation import GaussianNoiseCallback, Selector, pick, with_noise
from lightning_dfdl.smoothing.class_logits import ClassLogits
from lightning_dfdl.smoothing.robust_losses import consistency_loss, smooth_attack

Forward = Callable[[Any, Tensor], Any]
_WARMUP_WITHOUT_AN_END = 1000  # steps
_PASS_FORWARD = "Pass forward=lambda module, x: ..., from a batch's inputs to their logits."


def _not_negative(name: str, value: Any) -> float:
    if not 0 <= as_number(value) < math.inf:
        raise SetupError(f"{name} must be a number of at least 0, got {value!r}.")
    return float(value)


def _classifier_of(module: nn.Module) -> nn.Module:
    """Return the module if it has a ``forward``, and else its only part with weights."""
    if type(module).forward not in [kind.forward for kind in MODULES]:
        return module
    parts = [part for part in module.children() if any(True for _ in part.parameters())]
    if len(parts) != 1:
        raise SetupError(
            f"{type(module).__name__} has no forward, and {len(parts)} parts with weights. {_PASS_FORWARD}"
        )
    return parts[0]


class _OnNoisyCopies(GaussianNoiseCallback):
    """Gaussian noise for the step, and the classifier at hand to run on further copies."""

    def __init__(self, sigma: float, copies: int, warmup: float, forward: Forward | None, **options: Any) -> None:
        super().__init__(sigma, **options)
        if not 0 <= as_number(warmup) <= 1:
            raise SetupError(f"warmup is a share of the run, from 0 to 1. Got {warmup!r}.")
        self.copies, self.warmup, self.forward = copies, float(warmup), forward
        self._warmup_steps, self._checked, self._reader = 0.0, False, ClassLogits()
        self._calls: list[tuple[Tensor, Any]] = []  # the classifier's inputs and outputs within the step
        self._undo: ExitStack | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        kinds = namespace_of(trainer).strategies
        if stage == "fit" and isinstance(trainer.strategy, kinds.FSDPStrategy | kinds.DeepSpeedStrategy):
            raise SetupError(
                f"{type(self).__name__} needs a whole copy of the model on each device. "
                'Use strategy="ddp", or GaussianNoiseCallback.'
            )
        if sum(isinstance(callback, GaussianNoiseCallback) for callback in trainer.callbacks) > 1:
            raise SetupError(f"{type(self).__name__} adds the noise itself. Give the Trainer no other noise callback.")

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        steps = trainer.estimated_stepping_batches
        self._warmup_steps = self.warmup * steps if 0 < steps < math.inf else _WARMUP_WITHOUT_AN_END * (self.warmup > 0)
        self._checked, self._reader = False, ClassLogits()

    def _strength(self, trainer: Any) -> float:
        return float(min(trainer.global_step / self._warmup_steps, 1.0)) if self._warmup_steps else 1.0

    def _noisy_copies(self) -> Tensor:
        """Return (copies, batch, ...): the inputs that the step gets, and the same under other noise."""
        x, clean = self._swapped[0]
        generator = self._generator(clean.device, *self._key, 2)
        return torch.cat([x.data[None], with_noise(clean.expand(self.copies - 1, *clean.shape), self.sigma, generator)])

    def _logits(self, module: Any, copies: Tensor) -> Tensor:
        classifier = _classifier_of(module) if self.forward is None else partial(self.forward, module)
        with module.trainer.precision_plugin.train_step_context():
            try:
                logits: Tensor = self._reader.of(classifier, copies.flatten(0, 1)).unflatten(0, copies.shape[:2])
            except Exception as error:
                if self._checked or isinstance(error, torch.OutOfMemoryError):
                    raise
                raise SetupError(
                    f"The model gives no logits for the batch's inputs alone ({error}). {_PASS_FORWARD}"
                ) from error
        return logits

    def _watch(self, module: Any) -> ExitStack:
        """Record the step's calls of the classifier until the batch ends. Return the stack that closes then."""
        self._undo = ExitStack()
        if self.forward is None and module._compiler_ctx is None:
            classifier = _classifier_of(module)
            if not isinstance(classifier, torch.jit.ScriptModule):
                self._undo.enter_context(classifier.register_forward_hook(self._record, with_kwargs=True))
        return self._undo

    def _record(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if isinstance(x := next(iter((*args, *kwargs.values())), None), Tensor):
            self._calls.append((x if torch.is_grad_enabled() else x.detach(), output))  # only x itself is used again

    def _check_calls(self) -> None:
        """Once a run: if the step rescales the inputs before ``forward``, our copies would be in other units."""
        if self._checked or not self._calls:
            return
        x = self._swapped[0][0]
        if not any(given.shape == x.shape and torch.equal(given, x.to(given)) for given, _ in self._calls):
            raise SetupError(
                "training_step changes the inputs before it calls the model. Move that into forward, where certify "
                f"needs it too. Or: {_PASS_FORWARD}"
            )

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._check_calls()
        self._checked = True
        self.on_exception()

    def on_exception(self, *_: Any, **__: Any) -> None:
        if self._undo is not None:
            self._undo.close()
        self._undo, self._calls = None, []
        self._restore()


class ConsistencyCallback(_OnNoisyCopies):
    """Train any LightningModule under Gaussian noise to give the same answer on each noisy copy (Jeong and Shin, 2020).

    With F_i the softmax on copy i and F their mean, ``weight * mean KL(F || F_i) + entropy * H(F)`` is added to the
    loss that the step returns, or passes to ``manual_backward``. It needs no labels.

    Args:
        sigma: The standard deviation of the noise, in the units of the batch.
        weight: More gives larger radii and a lower accuracy, and too much gives one answer for all inputs.
            Choose it on validation data.
        entropy: The weight of the term that keeps the answers confident.
        copies: Noisy copies of each row. A step costs about that many plain ones.
        warmup: The share of the run over which ``weight`` rises from 0.
        forward: ``(module, inputs) -> logits``. By default the module's ``forward``, or else its only network.
        inputs: The index or key of the inputs in a batch, or a function that returns that tensor of the batch.
        validation: Add noise to validation batches too, the same in every epoch.
        seed: By default torch's own.

    Example:
        >>> import lightning as L
        >>> trainer = L.Trainer(callbacks=[ConsistencyCallback(0.5, weight=5)], logger=False)
    """

    def __init__(
        self,
        sigma: float,
        weight: float = 1.0,
        *,
        entropy: float = 0.5,
        copies: int = 2,
        warmup: float = 0.3,
        forward: Forward | None = None,
        inputs: Selector = 0,
        validation: bool = False,
        seed: int | None = None,
    ) -> None:
        copies = whole_number("copies", copies, least=2)
        super().__init__(sigma, copies, warmup, forward, inputs=inputs, validation=validation, seed=seed)
        self.weight, self.entropy = _not_negative("weight", weight), _not_negative("entropy", entropy)
        self._added = False

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self.on_exception()
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        undo, self._added = self._watch(pl_module), False
        # A callback has no hook that can add to the loss, so one method is wrapped until the batch ends.
        if pl_module.automatic_optimization:
            undo.callback(_wrap(trainer.strategy, "training_step", partial(self._step, pl_module)))
        else:
            undo.callback(_wrap(pl_module, "manual_backward", partial(self._backward, pl_module)))

    def _step(self, module: Any, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = step(*args, **kwargs)
        if isinstance(output, Mapping):
            return {**output, "loss": output["loss"] + self._term(module)}
        return None if output is None else output + self._term(module)

    def _backward(self, module: Any, backward: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        due = self._calls or not self._added  # once for each pass through the classifier
        return backward(loss + self._term(module) if due else loss, *args, **kwargs)

    def _term(self, module: Any) -> Tensor:
        self._check_calls()
        x = self._swapped[0][0]
        own = [output for given, output in self._calls if given is x][-1:]
        further = self._logits(module, self._noisy_copies()[len(own) :])
        logits = torch.cat([*(self._reader.read(output, len(x))[None] for output in own), further])
        self._calls, self._added = [], True
        return consistency_loss(logits, self.weight * self._strength(module.trainer), self.entropy)


class SmoothAdvCallback(_OnNoisyCopies):
    """Train any LightningModule on noisy inputs that were shifted to fool its smoothed self (Salman et al., 2019).

    The attack runs in evaluation mode on ``copies`` noisy copies. The step then gets one of them, with the shift.

    Args:
        sigma: The standard deviation of the noise, in the units of the batch.
        epsilon: The L2 length of the shift. By default ``2 * sigma``. More gives larger radii and a lower accuracy.
        steps: Steps of the attack. A training step costs about ``1 + steps * copies`` plain ones.
        copies: Noisy copies of each row that the attack averages over.
        warmup: The share of the run over which ``epsilon`` rises from 0.
        forward: ``(module, inputs) -> logits``. By default the module's ``forward``, or else its only network.
        inputs: The index or key of the inputs in a batch, or a function that returns that tensor of the batch.
        target: The same for the labels: class indices (batch,), or probabilities (batch, classes).
        validation: Add noise to validation batches too, the same in every epoch.
        seed: By default torch's own.

    Example:
        >>> import lightning as L
        >>> trainer = L.Trainer(callbacks=[SmoothAdvCallback(0.5, epsilon=1.0, steps=10, copies=4)], logger=False)
    """

    def __init__(
        self,
        sigma: float,
        epsilon: float | None = None,
        *,
        steps: int = 1,
        copies: int = 2,
        warmup: float = 0.3,
        forward: Forward | None = None,
        inputs: Selector = 0,
        target: Selector = 1,
        validation: bool = False,
        seed: int | None = None,
    ) -> None:
        copies = whole_number("copies", copies)
        super().__init__(sigma, copies, warmup, forward, inputs=inputs, validation=validation, seed=seed)
        self.epsilon = 2 * self.sigma if epsilon is None else _not_negative("epsilon", epsilon)
        self.steps, self.target = whole_number("steps", steps), target

    def _labels(self, batch: Any, rows: int) -> Tensor:
        labels = pick(batch, "target", self.target)
        if not isinstance(labels, Tensor) or labels.ndim not in (1, 2) or len(labels) != rows:
            raise SetupError(f"target={self.target!r} must pick a tensor with one label for each of {rows} rows.")
        if labels.numel() > rows:
            return labels.float()
        return (labels.round() if labels.is_floating_point() else labels).flatten().long()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self.on_exception()
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        x = self._swapped[0][0]
        labels = self._labels(batch, len(x))
        if epsilon := self.epsilon * self._strength(trainer):
            noisy = self._noisy_copies()
            with ExitStack() as modes:
                for part in pl_module.modules():
                    modes.callback(setattr, part, "training", part.training)
                    part.training = isinstance(part, nn.RNNBase)  # cuDNN has no gradient for these in evaluation mode
                shift = smooth_attack(partial(self._logits, pl_module), noisy, labels, epsilon, self.steps)
            x.data = (x.data + shift).to(x.dtype)
        if not self._checked:
            self._watch(pl_module)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> Callable[[], None]:
    """Send calls of one instance's method to ``wrapper(method, ...)``, and return what undoes that."""
    own, earlier = vars(owner), vars(owner).get(name)
    own[name] = ours = partial(wrapper, getattr(owner, name))

    def undo() -> None:
        if own.get(name) is ours:  # after an error, the rules' callback may have taken both wrappers off already
            del own[name]
            own.update({name: earlier} if earlier else {})

    return undo
