"""Reducing per-token or per-pixel values to one vector per row."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_dfdl.errors import DFDLWarning, SetupError, suggest
from lightning_dfdl.rules.positions import check_whole_rows
from lightning_dfdl.rules.ruleset import RuleSet

Pooling = str | Callable[..., Tensor]
_NAMES = ("mean", "max", "first", "last")
_TARGETS = ("labels", "label", "target", "targets", "tags", "ner_tags", "y")


def _attention_mask(batch: Any, values: Tensor) -> Tensor | None:
    members: Any = batch if isinstance(batch, list | tuple) else [batch]
    for member in members:
        mask = member.get("attention_mask") if hasattr(member, "keys") else None
        if isinstance(mask, Tensor) and mask.shape == values.shape[:2]:
            return mask.bool()
    return None


def _targets_in(batch: Any) -> list[Any]:
    if hasattr(batch, "keys"):
        return [batch[key] for key in _TARGETS if key in batch]
    return list(batch[1:]) if isinstance(batch, list | tuple) and len(batch) == 2 else []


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


def check_pooling(rules: RuleSet, pooling: Pooling | None) -> None:
    """Refuse pooling beside a rule that picks positions."""
    if pooling is not None:
        check_whole_rows(rules, "pooling=", "Leave one of them out.")


class Pooler:
    """The ``pooling`` argument: a name, ``fn(values)`` or ``fn(values, batch)``."""

    def __init__(self, pooling: Pooling | None) -> None:
        if not (pooling is None or callable(pooling) or pooling in _NAMES):
            raise SetupError(f"pooling={pooling!r} is neither a function nor a known name. {suggest(pooling, _NAMES)}")
        self._pooling, self.pools, self._questioned = pooling, pooling is not None, False
        self._warned = False
        self._takes_batch = False
        if callable(pooling):
            arguments = inspect.signature(getattr(pooling, "forward", pooling)).parameters.values()
            self._takes_batch = sum(argument.default is argument.empty for argument in arguments) > 1

    def question(self, outputs: Tensor, batch: Any) -> None:
        """Warn, once, if a batch holds a label for each of the positions that are about to be pooled."""
        if self._questioned:
            return
        self._questioned, shapes = True, (outputs.shape[:-1], (len(outputs), *outputs.shape[2:]))
        if any(isinstance(t, Tensor) and t.shape in shapes and t[0].numel() > 1 for t in _targets_in(batch)):
            self.warn()

    def warn(self) -> None:
        """Say that the targets have one label a position, once."""
        if self._warned:
            return
        self._questioned = self._warned = True
        warnings.warn(
            "pooling= reads one answer a row, and the targets have one a token or pixel, so rules would push all the "
            "positions of a row to the same label. Leave pooling= out, and pick positions with Rule(..., where=). "
            "See docs/positions.md.",
            DFDLWarning,
            stacklevel=2,
        )

    def __call__(self, values: Tensor, batch: Any, what: str) -> Tensor:
        if values.ndim <= 2:
            return values if values.ndim == 2 else values.reshape(-1, 1)
        if values.shape[1:].numel() in (values.shape[1], values.shape[-1]) and self._pooling is None:
            return values.flatten(1)
        if self._pooling is None:
            raise SetupError(
                f"The {what} have shape {tuple(values.shape)}, one vector per token or pixel, and the targets one "
                "label a row. Pass pooling='mean', 'max', 'first' or 'last', or a function. For a tagger or a "
                "segmenter, give each sample a target per position, or a rule a where=."
            )
        if isinstance(self._pooling, str):
            return _by_name(self._pooling, values, batch)
        return self._pooling(values, batch) if self._takes_batch else self._pooling(values)
