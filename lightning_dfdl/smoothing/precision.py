"""The arithmetic in which a model runs. A model in another precision is another classifier."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Any

import torch
from torch import nn

from lightning_dfdl.errors import SetupError, suggest
from lightning_dfdl.smoothing.modules import first_weight

_DTYPES = {"64": torch.float64, "32": torch.float32, "16": torch.float16, "bf16": torch.bfloat16}
NAMES = (*(f"{bits}-true" for bits in _DTYPES), "16-mixed", "bf16-mixed")

_last_certified: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Precision:
    """How to convert the weights, and the context of a forward pass. By default, both stay as they are.

    Attributes:
        name: Lightning's name for what was asked. :func:`in_effect` tells what came of it.
    """

    name: str = "32-true"
    convert: Callable[[nn.Module], object] | None = None
    context: Callable[[], AbstractContextManager[Any]] = nullcontext

    @classmethod
    def of_trainer(cls, plugin: Any) -> "Precision":
        """Follow a Trainer's precision plugin."""
        name = str(plugin.precision)
        converts = name not in ("32-true", "16-mixed", "bf16-mixed")
        return cls(name, plugin.convert_module if converts else None, plugin.predict_step_context)

    @classmethod
    def named(cls, name: str, model: nn.Module, device: torch.device) -> "Precision":
        """Run in exactly this precision, whatever autocast is open."""
        (bits, kind), weight = checked_name(name).split("-"), first_weight(model)
        if kind == "mixed":
            return cls(name, None, partial(torch.autocast, device.type, _DTYPES[bits]))
        convert = None if weight is None or weight.dtype == _DTYPES[bits] else methodcaller("to", _DTYPES[bits])
        return cls(name, convert, cls.own(device).context)

    @classmethod
    def own(cls, device: torch.device) -> "Precision":
        """Run in the precision of the model's own weights."""
        return cls(context=partial(torch.autocast, device.type, enabled=False)) if _autocasts(device) else cls()


def checked_name(name: Any) -> str:
    """Check the name of a precision."""
    if name not in NAMES:
        raise SetupError(f"precision cannot be {name!r}. {suggest(name, NAMES)}")
    return str(name)


def _autocasts(device: torch.device) -> bool:
    return bool(torch.amp.autocast_mode.is_autocast_available(device.type)) and torch.is_autocast_enabled(device.type)


def in_effect(model: nn.Module, device: torch.device) -> str:
    """Name the precision of a forward pass that is made now, from the weights and any open autocast."""
    weight = first_weight(model)
    dtype = torch.float32 if weight is None else weight.dtype
    mixed = _autocasts(device) and dtype != torch.float64  # autocast leaves float64 alone
    dtype = torch.get_autocast_dtype(device.type) if mixed else dtype
    bits = next((bits for bits, known in _DTYPES.items() if known == dtype), str(dtype).removeprefix("torch."))
    return f"{bits}-mixed" if mixed and bits != "32" else f"{bits}-true"


def is_coarse(name: str) -> bool:
    """Tell whether a precision has fewer than 32 bits."""
    return name not in ("32-true", "64-true")


def remember(model: nn.Module, name: str) -> None:
    """Note the precision in which a model was certified, for as long as it lives."""
    with suppress(TypeError):  # a module that is not hashable
        _last_certified[model] = name


def last_certified(model: nn.Module) -> str | None:
    """Return what :func:`remember` noted."""
    return _last_certified.get(model)
