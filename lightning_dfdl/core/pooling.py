"""Reducing per-token or per-pixel values to one vector per row."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_dfdl.errors import SetupError, suggest

Pooling = str | Callable[..., Tensor]
_NAMES = ("mean", "max", "first", "cls", "last")


def _attention_mask(batch: Any, values: Tensor) -> Tensor | None:
    members: Any = batch if isinstance(batch, list | tuple) else [batch]
    for member in members:
        mask = member.get("attention_mask") if hasattr(member, "keys") else None
        if isinstance(mask, Tensor) and mask.shape == values.shape[:2]:
            return mask.bool()
    return None


def _by_name(name: str, values: Tensor, batch: Any) -> Tensor:
    if values.ndim > 3:  # a convolution's (rows, channels, height, width)
        values = values.flatten(2).transpose(1, 2)
    mask = _attention_mask(batch, values)
    if mask is None:
        mask = values.new_ones(values.shape[:2], dtype=torch.bool)
    if name == "mean":
        return (values * mask.unsqueeze(2)).sum(dim=1) / mask.sum(dim=1, keepdim=True).clamp(min=1)
    if name == "max":
        return values.masked_fill(~mask.unsqueeze(2), torch.finfo(values.dtype).min).amax(dim=1)
    place = mask.cumsum(dim=1).argmax(dim=1) if name == "last" else mask.int().argmax(dim=1)
    return values[torch.arange(len(values), device=values.device), place]


class Pooler:
    """The ``pooling`` argument: a name, ``fn(values)`` or ``fn(values, batch)``."""

    def __init__(self, pooling: Pooling | None) -> None:
        if not (pooling is None or callable(pooling) or pooling in _NAMES):
            raise SetupError(f"pooling={pooling!r} is neither a function nor a known name. {suggest(pooling, _NAMES)}")
        self._pooling = pooling
        self._takes_batch = False
        if callable(pooling):
            arguments = inspect.signature(getattr(pooling, "forward", pooling)).parameters.values()
            self._takes_batch = sum(argument.default is argument.empty for argument in arguments) > 1

    def __call__(self, values: Tensor, batch: Any, what: str) -> Tensor:
        if values.ndim <= 2:
            return values if values.ndim == 2 else values.reshape(-1, 1)
        if values.shape[1:].numel() in (values.shape[1], values.shape[-1]) and self._pooling is None:
            return values.flatten(1)
        if self._pooling is None:
            raise SetupError(
                f"The {what} have shape {tuple(values.shape)}, one vector per token or pixel, and rules need one per "
                "row. Pass pooling='mean', 'max', 'first' or 'last', or a function."
            )
        if isinstance(self._pooling, str):
            return _by_name(self._pooling, values, batch)
        return self._pooling(values, batch) if self._takes_batch else self._pooling(values)
