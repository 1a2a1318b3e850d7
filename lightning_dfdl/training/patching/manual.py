"""Adding the rule loss under manual optimization, where the step itself calls backward and steps its optimizers."""

import dis
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from lightning_dfdl.core.containers import shallow
from lightning_dfdl.core.hooks import patched, trained_by
from lightning_dfdl.core.isolation import ignore
from lightning_dfdl.core.loss import RuleLoss
from lightning_dfdl.data.sources import PLAIN_LOOP
from lightning_dfdl.errors import SetupError
from lightning_dfdl.training.patching.automatic import TrainingStep
from lightning_dfdl.training.patching.internals import steppers
from lightning_dfdl.training.patching.loaders import Outbox
from lightning_dfdl.training.patching.steps import Access, Step

_MUTED = ("toggle_optimizer", "untoggle_optimizer", "clip_gradients", "zero_grad")


def _backward_sites(step: Any) -> int:
    """Count the lines of a step that name ``manual_backward``."""
    code = getattr(inspect.unwrap(step), "__code__", None)
    if code is None:
        return 0
    lines = dict(dis.findlinestarts(code))
    found, line = set(), None
    for instruction in dis.get_instructions(code):
        line = lines.get(instruction.offset, line)
        if instruction.argval == "manual_backward":
            found.add(line)
    return len(found)


def _unclear() -> SetupError:
    return SetupError(
        "The step has several manual_backward calls, as a GAN's does, and it is unclear which trains the classifier. "
        "Pass backward=0, or another position, to say which of them gets the rule loss."
    )


def _run_closure(closure: Any = None, *args: Any, **kwargs: Any) -> Any:
    return closure() if callable(closure) else None


class ManualStep(TrainingStep):
    """Adds to the loss of one ``manual_backward``: the chosen one, or each evaluation of an optimizer's closure."""

    def __init__(self, trainer: Any, module: Any, outbox: Outbox, loss: RuleLoss, access: Access) -> None:
        super().__init__(trainer, module, outbox, loss, access)
        self._backward, self._tracer = access.backward, self.watcher.tracer
        self._several_sites = _backward_sites(module.training_step) > 1
        self._most_backwards = 0
        self._in_step = self._in_optimizer = False

    def hook(self, optimizer: Any) -> list[Any]:
        return [
            optimizer.register_step_pre_hook(self._before_optimizer),
            optimizer.register_step_post_hook(self._after_optimizer),
            *super().hook(optimizer),
        ]

    def _before_optimizer(self, optimizer: Any, *_: Any) -> None:
        self._refuse_raw_backward(optimizer)
        self._in_optimizer = True

    def _after_optimizer(self, optimizer: Any, *_: Any) -> None:
        self._in_optimizer = False
        self._refuse_raw_backward(optimizer)

    def _refuse_raw_backward(self, optimizer: Any) -> None:
        grads = (parameter.grad for group in optimizer.param_groups for parameter in group["params"])
        if self._in_step and not self._most_backwards and any(grad is not None for grad in grads):
            raise SetupError(
                "The step calls loss.backward() itself, where the rule loss cannot be added. "
                f"Call self.manual_backward(loss) instead. {PLAIN_LOOP}"
            )

    def _gets_rules(self, loss: Tensor, number: int, closure_again: bool) -> bool:
        if closure_again:
            return True
        if self._backward is not None:
            return number == self._backward
        if number > 0 and self._tracer.layer_calls(self._tracer.calls):
            raise _unclear()
        # The first optimizer is about to step, so this is the last moment at which a refusal costs nothing.
        if not self._most_backwards and self._several_sites and self._crosses_optimizers(loss):
            raise _unclear()
        return number == 0

    def _crosses_optimizers(self, loss: Tensor) -> bool:
        """Return whether a loss runs through the networks of two optimizers, as a generator's does through a critic."""
        used = trained_by(loss)
        for call in self._tracer.calls:
            used.update(call.module.parameters(recurse=False))
        owned = [
            {p for group in optimizer.param_groups for p in group["params"]} for optimizer in self.trainer.optimizers
        ]
        return sum(not used.isdisjoint(parameters) for parameters in owned) > 1

    @contextmanager
    def watching(self, step: Step, batch: Any) -> Iterator[Step]:
        backward = self.module.manual_backward
        count, composed_in_closure, chosen = 0, False, 0

        def manual_backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            nonlocal count, composed_in_closure, chosen
            closure_again = composed_in_closure and self._in_optimizer and self.trainer.global_step == chosen
            if self._gets_rules(loss, count, closure_again):
                if closure_again:
                    self.loss.concept_head.zero_grad()
                composed_in_closure, chosen = self._in_optimizer, self.trainer.global_step
                loss = self.total(watched, loss, self._replay(step))
            count += 1
            self._most_backwards = max(self._most_backwards, count)
            try:
                backward(loss, *args, **kwargs)
            finally:
                self.watcher.finish()
                self._tracer.calls.clear()

        with (
            self.watcher.step(shallow(batch)) as watched,
            patched(self.module, "manual_backward", manual_backward),
            patched(self, "_in_step", True),
        ):
            yield lambda result: result
        if self.trainer.is_last_batch and 0 < self._most_backwards <= (self._backward or 0):
            raise SetupError(
                f"backward={self._backward}, but no step made more than {self._most_backwards} manual_backward "
                "call(s), so the rules were never applied. Count the calls from 0."
            )

    def _replay(self, step: Step) -> Step:
        """Return the step with its optimization muted, and with the calls before the chosen backward forgotten."""
        tracer, number = self._tracer, self._backward or 0

        def replay(batch: Any) -> None:
            may_leave, passed = tracer.may_leave, 0

            def manual_backward(*args: Any, **kwargs: Any) -> None:
                nonlocal passed
                if passed == number:
                    tracer.leave()
                passed += 1
                tracer.calls.clear()
                tracer.may_leave = may_leave and passed == number

            tracer.may_leave = may_leave and number == 0
            with ExitStack() as stack:
                stack.enter_context(patched(self.module, "manual_backward", manual_backward))
                for name in _MUTED:
                    stack.enter_context(patched(self.module, name, ignore))
                for stepper in steppers(self.trainer):
                    stack.enter_context(patched(stepper, "step", _run_closure))
                    stack.enter_context(patched(stepper, "zero_grad", ignore))
                step(batch)

        return replay
