"""Catching, by how it behaves, a step that cannot be replayed on counterfactuals."""

import inspect
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dfdl.core.containers import has_rows, zipped
from lightning_dfdl.core.hooks import has_compiled_parts, patched, uncompiled
from lightning_dfdl.core.isolation import own_randomness
from lightning_dfdl.errors import SetupError

_FORWARD = "Pass forward=lambda module, batch: ..., which runs just the model, to DomainFaithfulCallback."
_MOST_MEMBERS = 100
_TRIALS = 5  # each from another random state, since a step may blend only some of its batches


def _by_row(batch: Any, rows: int) -> Iterator[Tensor]:
    """Yield the tensors that hold an entry a row. Beside a ragged one, that length may be chance, or mean offsets."""
    members = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else [batch]
    tensors = [member for member in members if isinstance(member, Tensor) and member.ndim]
    if all(has_rows(tensor, rows) and tensor.layout == torch.strided for tensor in tensors):
        yield from tensors
    for member in members:
        if isinstance(member, Mapping | list | tuple):
            yield from _by_row(member, rows)


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Switch dropout off for a block. One row's length would otherwise shift the masks of all the others."""
    with uncompiled(model), ExitStack() as stack:
        for part in list(model.modules())[1:]:
            if any("drop" in name.lower() for name in (type(part).__name__, *vars(part))):
                stack.enter_context(patched(part, "training", False))
        yield


@contextmanager
def first_layers_input(model: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list that gets the first tensor which a layer with parameters reads in the block."""
    seen: list[Tensor] = []

    def note(module: nn.Module, args: tuple[Any, ...]) -> None:
        if not seen and args and isinstance(args[0], Tensor):
            seen.append(args[0].detach())

    with ExitStack() as hooks:
        for part in () if has_compiled_parts(model) else model.modules():
            if not isinstance(part, torch.jit.ScriptModule) and any(True for _ in part.parameters(recurse=False)):
                hooks.enter_context(part.register_forward_pre_hook(note))
        yield seen


def check_rows_stay(scores_of: Callable[[Any], Tensor], batch: Any, rows: int, model: Any, *, replays: bool) -> bool:
    """Replace a batch's first row by its last, and return whether that row's outputs change, and no others.

    A model may attend across rows. But rows that are blended before its first layer, or at random, are refused.
    All ranks run the model equally often.
    """
    device = model.device
    by_row = set(map(id, _by_row(batch, rows)))

    def with_first(row: int) -> list[Tensor]:
        def edited(found: list[Any]) -> Any:
            leaf = found[0]
            if isinstance(leaf, Tensor):
                return torch.cat([leaf[row : row + 1], leaf[1:]]) if id(leaf) in by_row else leaf.clone()
            if not has_rows(leaf, rows):
                return leaf
            return leaf[[row, *range(1, rows)]] if isinstance(leaf, np.ndarray) else leaf[row : row + 1] + leaf[1:]

        with first_layers_input(model) as seen:
            scores = scores_of(zipped(edited, [batch]))
        dense = [own.float() for own in seen if has_rows(own, rows) and own.layout == torch.strided]
        return [scores, *(dense or [scores.new_zeros(rows)])]

    def differing(first: list[Tensor], second: list[Tensor]) -> Tensor:
        """Return (2, rows): where the outputs differ, and where the first layer's inputs do."""
        found = torch.zeros(2, rows, dtype=torch.bool)
        for own, one, other in zip(found, first, second, strict=True):
            if one.shape == other.shape:
                tolerance = 1e-3 * one.nan_to_num(neginf=0).abs().mean() + 1e-6
                own |= ((one - other).abs().reshape(rows, -1) > tolerance).any(dim=1).cpu()
        return found

    changed, noisy, plains = torch.zeros(2, rows, dtype=torch.bool), False, []
    with own_randomness(device):
        for trial in range(_TRIALS):
            plains.append(plain := with_first(0))
            with suppress(Exception):  # the model may refuse such a batch, as one whose lengths are not sorted
                changed |= differing(plain, with_first(rows - 1))
            noisy = noisy or (trial == 0 and bool(differing(plain, with_first(0)).any()))  # a generator of its own
            random.getrandbits(4096), np.random.random(97), torch.rand(97), torch.rand(97, device=device)
    outputs, inputs = changed
    if noisy or not outputs[1:].any():
        return not noisy and bool(outputs[0])
    remedy = _FORWARD if replays else "Make forward= and the batch-transfer hooks keep each row in its place."
    if not outputs[0]:
        raise SetupError(f"The step moves the rows of a batch, so rules would be applied to the wrong ones. {remedy}")
    at_random = any(
        outputs_differ.any() and not inputs_differ.any()
        for outputs_differ, inputs_differ in (differing(plains[0], other) for other in plains[1:])
    )
    if inputs[1:].any() or (at_random and replays):
        raise SetupError(
            "One row of a batch changes the outputs for others, so the step blends or sorts rows, as Mixup does, and "
            f"rules would be applied to the wrong inputs. {remedy} Mixup in the collate function needs no change."
        )
    return False


def _is_machinery(value: Any) -> bool:
    """Code, the trainer and our wrapped steps, which a module may lead to, are not the step's state."""
    ours = type(value).__module__.startswith(f"{__package__}.")
    return ours or callable(value) or inspect.ismodule(value) or "fit_loop" in getattr(value, "__dict__", ())


def _state(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield what shows that a value was changed in place."""
    if isinstance(value, int | float | str | bool):
        yield name, repr(value)
    elif isinstance(value, Tensor):
        yield name, (id(value), repr(value.detach().sum().item()) if value.numel() < 1000 and not value.is_meta else 0)
    elif isinstance(value, list | dict | set | deque):
        yield name, len(value)
        members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        if depth and len(value) <= _MOST_MEMBERS:
            yield from (pair for key, member in members for pair in _state(f"{name}[{key!r}]", member, depth - 1))
    elif depth and not _is_machinery(value):
        for key, member in list(getattr(value, "__dict__", {}).items())[:_MOST_MEMBERS]:
            yield from _state(f"{name}.{key}", member, depth - 1)


def _world(module: nn.Module, step: Callable[..., Any]) -> dict[str, Any]:
    own = vars(nn.Module())
    roots = {f"self.{name}": value for name, value in vars(module).items() if name not in own}
    with suppress(TypeError, ValueError):
        used = inspect.getclosurevars(inspect.unwrap(step))
        roots |= {**used.globals, **used.nonlocals}
    with torch.no_grad():
        return dict(pair for name, value in roots.items() for pair in _state(name, value, 2))


@contextmanager
def refusing_side_effects(module: nn.Module, step: Callable[..., Any]) -> Iterator[None]:
    """Refuse a step if its replays in a block change what the module holds, or a variable that its step names."""
    before = _world(module, step)
    yield
    if changed := [name for name, value in _world(module, step).items() if before.get(name) != value]:
        raise SetupError(
            f"training_step changes {changed[0]} before the model returns, and rules replay the step on "
            f"counterfactuals, so that would happen more than once a batch. {_FORWARD}"
        )
