"""What the training and the validation step share: the counterfactuals of the current batch, and the wrapping."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

from lightning_dfdl.training._batches import Packed
from lightning_dfdl.training._forwarding import TRANSFER_HOOKS, own_hook
from lightning_dfdl.training._internals import compiler_heeding_hooks, patched, transfer
from lightning_dfdl.training._isolation import isolated
from lightning_dfdl.training._loaders import Outbox

Step = Callable[..., Any]


class WrappedStep(ABC):
    """Stands between the strategy and one of the module's steps, for one call at a time.

    The added work so runs inside DDP's forward and autocast. Between steps the module is the user's own, and can be
    pickled or copied. None of this hangs on callback hooks, since the Tuner swaps callbacks out.
    """

    name: str

    def __init__(self, trainer: Any, module: Any, outbox: Outbox) -> None:
        self.trainer, self.module, self._outbox = trainer, module, outbox
        self._convert = trainer.precision_plugin.convert_input
        self.packed: Packed | None = None
        self._transferred = False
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
            self._transfer(args[2] if len(args) > 2 else 0)
            users_step = getattr(self.module, self.name)

            def step(batch: Any, *rest: Any) -> Any:
                with patched(self.module, self.name, users_step):
                    return self.run(lambda given: users_step(given, *rest), batch)

            with patched(self.module, self.name, step):
                return call_step(*args)

        stack.enter_context(patched(strategy, self.name, strategy_step))
        stack.callback(self._outbox.close)

    def claim(self, batch: Any) -> None:
        """Take the counterfactuals of a batch that has just left the loader."""
        self.packed, self._transferred = self._outbox.claim(batch), False

    def _transfer(self, dataloader_idx: int) -> None:
        if self.packed is not None and not self._transferred:  # LBFGS runs one batch several times
            with isolated(self.module, self.module.device) if self._has_transfer_hooks else nullcontext():
                batch = transfer(self.module, self._convert(self.packed.counterfactual), dataloader_idx)
            for callback in self.trainer.callbacks:
                if hook := getattr(callback, "_on_counterfactual_batch", None):  # GaussianNoiseCallback has one
                    hook(batch)
            self.packed, self._transferred = self.packed._replace(counterfactual=batch), True

    @abstractmethod
    def begin(self) -> bool:
        """Return whether there is anything to add to this step."""

    @abstractmethod
    def run(self, step: Step, batch: Any) -> Any:
        """Run the user's step, and do the added work."""
