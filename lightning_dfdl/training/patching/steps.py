"""What the training step and the measuring ones share: the counterfactuals of the current batch, and the wrapping."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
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
from lightning_dfdl.training.patching.shadows import shadowed

Step = Callable[..., Any]


@dataclass(frozen=True)
class Access:
    """The callback's arguments that say how to run the model."""

    forward: Callable[[Any, Any], Any] | None
    call: int | None
    backward: int | None
    fused: bool

    @property
    def replays(self) -> bool:
        """Whether counterfactuals go through the user's own step."""
        return self.forward is None


class WrappedStep(ABC):
    """Stands between the strategy and one of the module's steps, for one call at a time.

    The added work so runs inside DDP's forward and autocast. Between steps the module is the user's own, and can be
    pickled or copied. None of this hangs on callback hooks, since the Tuner swaps callbacks out.
    """

    name: str

    def __init__(self, trainer: Any, module: Any, outbox: Outbox, access: Access) -> None:
        self.trainer, self.module, self._outbox, self.access = trainer, module, outbox, access
        self._convert = trainer.precision_plugin.convert_input
        self.claimed: Prepared | None = None
        self.prepared: Prepared | None = None  # the same on the device. LBFGS runs one batch several times
        self._loader_number = 0
        self._has_transfer_hooks = any(
            own_hook(owner, name) for owner in (module, trainer.datamodule) for name in TRANSFER_HOOKS
        )

    def install(self, stack: ExitStack) -> None:
        """Patch the strategy until the stack closes."""
        strategy = self.trainer.strategy
        call_step = getattr(strategy, self.name)

        started = False

        def strategy_step(*args: Any) -> Any:
            nonlocal started
            if not started:  # only now has configure_model run
                started = True
                stack.enter_context(compiler_heeding_hooks(self.module))
            if not self.begin():
                return call_step(*args)
            assert self.claimed is not None and self.claimed.made is not None
            if self.prepared is None:
                self._loader_number = args[2] if len(args) > 2 else 0
                self.prepared = self.claimed._replace(made=self.claimed.made.map(self.transferred))
            users_step = getattr(self.module, self.name)

            def step(batch: Any, *rest: Any) -> Any:
                with patched(self.module, self.name, users_step):
                    return self.run(lambda given: users_step(given, *rest), batch)

            with patched(self.module, self.name, step):
                return call_step(*args)

        stack.enter_context(shadowed(strategy, self.name, strategy_step))
        stack.callback(self._outbox.close)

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
    def run(self, step: Step, batch: Any) -> Any:
        """Run the user's step, and do the added work."""
