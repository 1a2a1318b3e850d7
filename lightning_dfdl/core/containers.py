"""Batches as users' collate functions build them: tensors and lists, nested in dicts, lists and tuples."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

_IN_NUMPY = {None: None, torch.float32: np.float32}


def shallow(container: Any) -> Any:
    """Copy a sample or a batch just enough that popping its keys does not reach the original."""
    if type(container) is Tensor:
        return container
    if type(container) is dict:
        return {key: value if type(value) is list else shallow(value) for key, value in container.items()}
    if type(container) in (list, tuple):
        return type(container)([value if type(value) is list else shallow(value) for value in container])
    return copy.copy(container) if hasattr(container, "keys") else container


def zipped(function: Callable[[list[Any]], Any], batches: Sequence[Any]) -> Any:
    """Return one batch of the same structure, from a function of the batches' corresponding leaves.

    A list of plain values, such as texts, is one leaf, and so is a packed sequence.
    """
    first = batches[0]
    if isinstance(first, PackedSequence):
        return function(list(batches))
    if isinstance(first, Mapping):
        members = {key: zipped(function, [batch[key] for batch in batches]) for key in first}
        if type(first) is dict:
            return members
        rebuilt: Any = copy.copy(first)
        rebuilt.update(members)
        return rebuilt
    if isinstance(first, list | tuple) and not all(isinstance(item, str | int | float) for item in first):
        items = [zipped(function, parts) for parts in zip(*batches, strict=True)]
        return first._make(items) if hasattr(first, "_make") else type(first)(items)
    return function(list(batches))


def leaves(batch: Any) -> list[Any]:
    """Return a batch's leaves, in order."""
    found: list[Any] = []
    zipped(found.extend, [batch])
    return found


def on_tensors(function: Callable[[Tensor], Tensor], batch: Any) -> Any:
    """Return a batch with a function applied to its tensors. A packed sequence's sizes have to stay on the CPU."""

    def leaf(found: list[Any]) -> Any:
        if isinstance(packed := found[0], PackedSequence):
            data, *indices = on_tensors(function, [packed.data, packed.sorted_indices, packed.unsorted_indices])
            return PackedSequence(data, packed.batch_sizes, *indices)
        return function(found[0]) if isinstance(found[0], Tensor) else found[0]

    return zipped(leaf, [batch])


def tensors_in(batch: Any) -> list[Tensor]:
    """Return the tensors that ``on_tensors`` meets, in order."""
    found: list[Tensor] = []
    on_tensors(lambda tensor: found.append(tensor) or tensor, batch)  # type: ignore[func-returns-value]
    return found


def cloned(batch: Any, but: Tensor | None = None) -> Any:
    """Return a batch with copies of its tensors, all ``but`` one."""
    return on_tensors(lambda tensor: tensor if tensor is but else tensor.clone(), batch)


def has_rows(leaf: Any, rows: int) -> bool:
    """Return whether a leaf holds one entry for each of so many rows."""
    if isinstance(leaf, Tensor | np.ndarray):
        return bool(leaf.shape[:1] == (rows,))
    return isinstance(leaf, list | tuple) and len(leaf) == rows


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy an array or a tensor to a device. Only CUDA keeps such a copy in order without waiting for it."""
    if type(values) is np.ndarray and dtype in _IN_NUMPY and values.flags.writeable:  # several times quicker
        tensor = torch.from_numpy(values if dtype is None else values.astype(_IN_NUMPY[dtype]))
    else:
        tensor = torch.as_tensor(values, dtype=dtype)
    return tensor if tensor.device == device else tensor.to(device, non_blocking=device.type == "cuda")
