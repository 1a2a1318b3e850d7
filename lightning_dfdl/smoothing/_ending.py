"""Telling what a model's outputs are."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SQUASHING = ("sigmoid", "sigmoid_", "special_expit", "softmax", "special_softmax")
_REMEMBERED = 4


def scores_in(returned: Any) -> Any:
    """Return the ``logits`` of a Hugging Face output or a dict, and anything else as it is."""
    if isinstance(returned, Tensor):
        return returned
    if isinstance(returned, Mapping) and "logits" in returned:
        return returned["logits"]
    return getattr(returned, "logits", returned)


def squashes(outputs: Tensor, logits: Tensor) -> bool:
    """Return whether some outputs are the softmax or the sigmoid of these logits, or one column of it."""
    if not logits.is_floating_point() or not logits.ndim:
        return False
    own = logits.detach().float()
    return any(_among(outputs, squashed, 1e-2) for squashed in (own.softmax(dim=-1), own.sigmoid()))


def _among(outputs: Tensor, result: Tensor, tolerance: float = 0.0) -> bool:
    found, result = outputs.detach().float().flatten(), result.detach().float().to(outputs.device)
    options = [result, *(result.unbind(-1) if result.ndim > 1 and result.shape[-1] == 2 else ())]
    return any(
        option.numel() == len(found)
        and torch.allclose(found, option.flatten(), rtol=tolerance, atol=tolerance / 1000, equal_nan=True)
        for option in options
    )


class EndingWatch(TorchFunctionMode):
    """Remembers the last linear maps, sigmoids and softmaxes of a block. Range alone cannot tell what outputs are."""

    def __init__(self) -> None:
        super().__init__()
        self._squashed: list[Tensor] = []
        self._linear: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if name in _SQUASHING:
            self._squashed = [*self._squashed[1 - _REMEMBERED :], result]
        elif name == "linear":
            self._linear = [*self._linear[1 - _REMEMBERED :], result]
        return result

    def gave_probabilities(self, outputs: Tensor) -> bool | None:
        """Return whether the outputs are probabilities, or ``None`` if the block does not show it."""
        if any(_among(outputs, result) for result in self._squashed):
            return True
        if any(_among(outputs, result) for result in self._linear):
            return False
        return True if any(squashes(outputs, result) for result in self._linear) else None
