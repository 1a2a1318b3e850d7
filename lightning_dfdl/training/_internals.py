"""Every use of a private part of Lightning or torch. ``tests/training/test_internals.py`` fails when one moves."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

# One fixed key: register_forward_hook takes a new one each time, and torch.compile would recompile for each.
_HOOK_KEY = -0xDFD1
_ABSENT = object()


@contextmanager
def _stored(table: dict[Any, Any], key: Any, value: Any) -> Iterator[None]:
    before = table.get(key, _ABSENT)
    table[key] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            table.pop(key, None)
        else:
            table[key] = before


def patched(owner: object, name: str, value: Any) -> AbstractContextManager[None]:
    """Shadow an attribute on one instance for the length of a block."""
    return _stored(vars(owner), name, value)


@contextmanager
def hooked(modules: Iterable[nn.Module], hook: Callable[..., None]) -> Iterator[None]:
    """Run a forward hook, after the user's own, for the length of a block. Blocks may nest."""
    tables = [module._forward_hooks for module in modules]
    added = [table for table in tables if _HOOK_KEY not in table]
    for table in added:
        table[_HOOK_KEY] = hook
    try:
        yield
    finally:
        for table in added:
            del table[_HOOK_KEY]


def own_buffers(module: nn.Module) -> Any:
    """Return the table that holds a module's own buffers."""
    return module._buffers


def is_compiled(module: nn.Module) -> bool:
    """Return whether hooks on this module run inside compiled code."""
    return getattr(module, "_compiler_ctx", None) is not None or module._compiled_call_impl is not None


def has_compiled_parts(module: nn.Module) -> bool:
    """Return whether torch.compile has touched the module or any submodule."""
    return any(is_compiled(part) or hasattr(part, "_orig_mod") for part in module.modules())


def uncompiled(module: nn.Module) -> AbstractContextManager[Any]:
    """Run compiled parts of a module eagerly, for the one step that has hooks on every submodule."""
    return torch.compiler.set_stance("force_eager") if has_compiled_parts(module) else nullcontext()


@contextmanager
def compiler_heeding_hooks(module: nn.Module) -> Iterator[None]:
    """By default, code that was compiled without hooks goes on running without them once some are added."""
    if has_compiled_parts(module) and torch._dynamo.config.skip_nnmodule_hook_guards:
        torch.compiler.reset()
        with torch._dynamo.config.patch(skip_nnmodule_hook_guards=False):
            yield
    else:
        yield


def _graph(loss: Tensor) -> set[Any]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(parent for parent, _ in node.next_functions)
    return seen


def uses_reentrant_checkpointing(loss: Tensor) -> bool:
    """Return whether the graph behind a loss holds ``checkpoint(..., use_reentrant=True)``."""
    return any(node.name() == "CheckpointFunctionBackward" for node in _graph(loss))


def trained_by(loss: Tensor) -> set[Tensor]:
    """Return the parameters that a loss gives gradients to."""
    return {node.variable for node in _graph(loss) if hasattr(node, "variable")}


def upcoming_epoch(trainer: Any) -> int:
    """Return the epoch that an iterator made now will serve. On resuming, Lightning makes it before it moves on."""
    loop = trainer.fit_loop
    epochs = loop.epoch_progress.current
    saved_at_its_end = loop.restarting and loop.epoch_loop.batch_progress.is_last_batch
    return int(epochs.processed + (saved_at_its_end and epochs.ready > epochs.processed))


def opens_accumulation(trainer: Any) -> bool:
    """Return whether Lightning zeroes the gradients in this step."""
    return bool(trainer.fit_loop.epoch_loop.batch_idx % trainer.accumulate_grad_batches == 0)


def is_logged_step(trainer: Any) -> bool:
    """Return whether anything would keep a value logged now: the logger, or the end of an epoch."""
    return bool(trainer._logger_connector.should_update_logs or trainer.is_last_batch)


def automatic_loop(trainer: Any) -> Any:
    """Return the object whose ``run`` result goes to ``on_train_batch_end``."""
    return trainer.fit_loop.epoch_loop.automatic_optimization


def steppers(trainer: Any) -> list[Any]:
    """Return all that a manual step can call ``step`` on."""
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    return [*trainer.optimizers, *trainer.strategy._lightning_optimizers, *schedulers]


def transfer(module: Any, batch: Any, dataloader_idx: int) -> Any:
    """Take a batch through the user's three batch-transfer hooks, as Lightning's loops do."""
    batch = module._on_before_batch_transfer(batch, dataloader_idx=dataloader_idx)
    return module.trainer.strategy.batch_to_device(batch, dataloader_idx=dataloader_idx)


def combined_parts(loader: Any) -> tuple[Any, Callable[[Any], Any]] | None:
    """Return a CombinedLoader's loaders and a way to combine others alike, or ``None`` for anything else."""
    if not hasattr(loader, "iterables"):
        return None
    return loader.iterables, lambda iterables: type(loader)(iterables, loader._mode)
