"""Every use of a private part of torch. ``tests/training/test_internals.py`` fails when one moves."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

BatchNorm = nn.modules.batchnorm._BatchNorm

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
def hooked(modules: Iterable[nn.Module], hook: Callable[..., Any]) -> Iterator[None]:
    """Run a forward hook, after the user's own, for the length of a block. Blocks may nest."""
    key = -id(hook)  # register_forward_hook takes a new one each time, and torch.compile would recompile for each
    added = [table for module in modules if key not in (table := module._forward_hooks)]
    for table in added:
        table[key] = hook
    try:
        yield
    finally:
        for table in added:
            del table[key]


def has_forward_hooks(module: nn.Module) -> bool:
    """Return whether the user has hooks on a module or any submodule."""
    return any(part._forward_hooks or part._forward_pre_hooks for part in module.modules())


def end_workers(loader: Any) -> None:
    """Shut down a DataLoader's persistent workers, if it has any."""
    if hasattr(loader._iterator, "_shutdown_workers"):
        loader._iterator._shutdown_workers()
    loader._iterator = None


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


def leading_to(loss: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    """Return those of some tensors that the loss was computed from."""
    graph = _graph(loss)
    return [tensor for tensor in tensors if tensor.grad_fn is None or tensor.grad_fn in graph]


def uses_reentrant_checkpointing(loss: Tensor) -> bool:
    """Return whether the graph behind a loss holds ``checkpoint(..., use_reentrant=True)``."""
    return any(node.name() == "CheckpointFunctionBackward" for node in _graph(loss))


def trained_by(loss: Tensor) -> set[Tensor]:
    """Return the parameters that a loss gives gradients to."""
    return {node.variable for node in _graph(loss) if hasattr(node, "variable")}
