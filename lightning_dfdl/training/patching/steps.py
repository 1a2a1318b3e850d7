"""What the training step and the measuring ones share: the counterfactuals of the current batch, and the wrapping."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning.fabric.utilities import move_data_to_device

from lightning_dfdl.core.hooks import compiler_heeding_hooks, patched
from lightning_dfdl.core.isolation import isolated
from lightning_dfdl.data.batches import Prepared
from lightning_dfdl.training.patching.forwarding import TRANSFER_HOOKS, own_hook
from lightning_dfdl.training.patching.internals import transfer
from lightning_dfdl.training.patching.loaders import Outbox
from lightning_dfdl.training.patching.shadows import shadowed, unshadowed

Step = Callable[..., Any]


@dataclass(frozen=True)
class Access:
    """The callback's arguments that say how to run the model."""

    forward: Callable[[Any, Any], Any] | None
    call: int | None
    backward: int | None
    fused: bool
    prefix: str = "dfdl"  # of all that is logged

    @property
    def replays(self) -> bool:
        """Whether counterfactuals go through the user's own step."""
        return self.forward is None


class WrappedStep(ABC):
    """Stands between the strategy and one of the module's steps, for one call at a time.

    The added work so runs inside DDP's forward and autocast. Between steps the module is the user's own, and can be
    pickled or copied. None of this hangs on callback hooks, since the Tuner swaps callbacks out.

    Attributes:
        team: The steps of all callbacks, where each of a model's heads has one. They share one run of the user's step.
    """

    name: str

    def __init__(self, trainer: Any, module: Any, outbox: Outbox, access: Access) -> None:
        self.trainer, self.module, self._outbox, self.access = trainer, module, outbox, access
        self._convert = unshadowed(trainer.precision_plugin.convert_input)
        self.claimed: Prepared | None = None
        self.prepared: Prepared | None = None  # the same on the device. LBFGS runs one batch several times
        self._loader_number, self.team = 0, [self]
        self._has_transfer_hooks = any(
            own_hook(owner, name) for owner in (module, trainer.datamodule) for name in TRANSFER_HOOKS
        )

    def install(self, stack: ExitStack, first: "WrappedStep | None") -> None:
        """Take part until the stack closes. Only the ``first`` of a team patches the trainer."""
        stack.callback(self._outbox.close)
        if first is None:
            self.patch(stack)
        else:
            self.team = first.team
            self.team.append(self)

    def patch(self, stack: ExitStack) -> None:
        """Patch the strategy until the stack closes."""
        strategy, started = self.trainer.strategy, False
        call_step = getattr(strategy, self.name)

        def strategy_step(*args: Any) -> Any:
            nonlocal started
            if not started:  # only now has configure_model run
                started = True
                stack.enter_context(compiler_heeding_hooks(self.module))
            if not (active := [member for member in self.team if member.begin()]):
                return call_step(*args)
            for member in active:
                member._prepare(args[2] if len(args) > 2 else 0)
            users_step = getattr(self.module, self.name)

            def step(batch: Any, *rest: Any) -> Any:
                with patched(self.module, self.name, users_step):
                    return _run(active, lambda given: users_step(given, *rest), batch)

            with patched(self.module, self.name, step):
                return call_step(*args)

        stack.enter_context(shadowed(strategy, self.name, strategy_step))

    def _prepare(self, loader_number: int) -> None:
        assert self.claimed is not None and self.claimed.made is not None
        if self.prepared is None:
            self._loader_number = loader_number
            self.prepared = self.claimed._replace(made=self.claimed.made.map(self.transferred))

    def claim(self, batch: Any) -> None:
        """Take the counterfactuals of a batch that has just left the loader."""
        self.claimed, self.prepared = self._outbox.claim(batch), None

    def predictor(self, step: Step) -> Step:
        """Return what runs the model on a batch: the user's ``forward=``, or their step."""
        return step if self.access.forward is None else partial(self.access.forward, self.module)

    def transferred(self, batch: Any, *, noisy: bool = True) -> Any:
        """Take a batch the way that Lightning took the real one, through the user's hooks and to the device."""
        if self._has_transfer_hooks:
            with isolated(list(self.module.modules()), self.module.device):
                batch = transfer(self.module, self._convert(batch), self._loader_number)
        else:  # Lightning's own hooks only move it, and take long to find that out
            batch = move_data_to_device(self._convert(batch), self.trainer.strategy.root_device)
        for callback in self.trainer.callbacks if noisy else ():
            if hook := getattr(callback, "_on_counterfactual_batch", None):  # the noise callbacks have one
                hook(batch)
        return batch

    @abstractmethod
    def begin(self) -> bool:
        """Return whether there is anything to add to this step."""

    @abstractmethod
    def watching(self, step: Step, batch: Any) -> AbstractContextManager[Step]:
        """Watch the user's step run in a block. Yield what does the added work afterwards, given the step's result."""


def _run(team: list[WrappedStep], step: Step, batch: Any) -> Any:
    with ExitStack() as stack:
        added = [stack.enter_context(member.watching(step, batch)) for member in team]
        result = step(batch)
    for add in added:
        result = add(result)
    return result
