"""Borrowing a user's model: another mode, device or dtype for a while, and everything as it was afterwards."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dfdl.errors import SetupError

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_LIGHTNING_FIELDS = ("_device", "_dtype")  # behind self.device and self.dtype, in both packages

Slot = tuple[Any, str]  # a module's dict of parameters, buffers or attributes, and a key of it


def check_model(model: object) -> None:
    """Refuse anything but a module, since only a module can be put in evaluation mode."""
    if not isinstance(model, nn.Module):
        raise SetupError(f"model must be a torch.nn.Module, got {type(model).__name__}. Wrap it in one.")


def all_modules(model: nn.Module) -> list[nn.Module]:
    """Return the submodules, with those kept in plain lists and dicts, which ``eval()`` would miss."""
    found = dict.fromkeys(model.modules())
    pending = list(found)
    while pending:
        for value in vars(pending.pop()).values():
            items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
            for item in items:
                if isinstance(item, nn.Module) and item not in found:
                    pending.extend(item.modules())
                    found.update(dict.fromkeys(item.modules()))
    return list(found)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Hold every layer in evaluation mode, then give each its own mode back."""
    modes = {module: module.training for module in all_modules(model) if hasattr(module, "training")}  # unless frozen
    if any(isinstance(module, _BATCH_NORMS) and module.running_mean is None for module in modes):
        raise SetupError(
            "A BatchNorm layer has track_running_stats=False, so each prediction depends on the rest of its batch "
            "and no certificate would hold. Track running statistics, or use GroupNorm or LayerNorm."
        )
    try:
        with suppress(NotImplementedError):  # an exported model keeps the mode of its export
            model.eval()
        for module in modes:
            module.training = False  # an overridden train() may have left some on
        yield
    finally:
        with suppress(NotImplementedError):
            model.train(modes.get(model, False))
        for module, mode in modes.items():
            module.training = mode
        torch.clear_autocast_cache()  # an open autocast would go on to train with casts that have no gradient


def is_compiled(model: nn.Module) -> bool:
    """Tell whether ``torch.compile`` wraps some part of a model."""
    return any(hasattr(one, "_orig_mod") or getattr(one, "_compiled_call_impl", None) for one in all_modules(model))


def _tensors(model: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(model.parameters(), model.buffers())


def first_weight(model: nn.Module) -> Tensor | None:
    """Return a tensor that shows the device and the precision in which the model takes inputs."""
    return next((tensor for tensor in _tensors(model) if tensor.is_floating_point()), None)


def device_of(model: nn.Module) -> torch.device | None:
    """Return where the model is, if it has any tensor."""
    tensor = next(_tensors(model), None) if (weight := first_weight(model)) is None else weight
    return None if tensor is None else tensor.device


def tensor_slots(model: nn.Module) -> list[Slot]:
    """Return the place of each parameter and buffer."""
    stores: list[Any] = [store for module in all_modules(model) for store in (module._parameters, module._buffers)]
    return [(store, key) for store in stores for key, tensor in store.items() if tensor is not None]


def replace(slot: Slot, values: Tensor) -> None:
    """Put a new tensor in a slot, as a parameter if it held one."""
    store, key = slot
    old = store[key]
    store[key] = nn.Parameter(values, old.requires_grad) if isinstance(old, nn.Parameter) else values


class Substitutes:
    """Other tensors that stand in the model's slots while :meth:`in_place` is open.

    ``model.to`` changes each parameter itself, which drops DDP's gradient hooks and rounds for good. Here
    ``convert`` gets the model with aliases of its tensors, so the user's own are never touched.
    """

    def __init__(self, model: nn.Module, convert: Callable[[nn.Module], object]) -> None:
        tensors = tensor_slots(model)
        fields = [(vars(module), key) for module in model.modules() for key in _LIGHTNING_FIELDS if key in vars(module)]
        self._slots = [*tensors, *fields]
        self._values = self._held()
        with self.in_place():
            for store, key in tensors:
                replace((store, key), store[key].detach())
            convert(model)
            self._values = self._held()

    def _held(self) -> list[Any]:
        return [store[key] for store, key in self._slots]

    def _put(self, values: list[Any]) -> None:
        for (store, key), value in zip(self._slots, values, strict=True):
            store[key] = value

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Let the model run on the substitutes."""
        own = self._held()
        try:
            self._put(self._values)
            yield
        finally:
            self._put(own)


@contextmanager
def _knowing_their_device(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Make ``self.device`` true. Lightning updates it only through a parent of the same package."""
    modules: list[Any] = [module for module in model.modules() if all(key in vars(module) for key in _LIGHTNING_FIELDS)]
    believed = [module._device for module in modules]
    try:
        for module in modules:
            module._device = device_of(module) or device
        yield
    finally:
        for module, old in zip(modules, believed, strict=True):
            module._device = old


@contextmanager
def placed(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Let the model run on a device. One that is there is left alone, and another runs on a copy of its weights."""
    home = device_of(model)
    if home is None or home == device:
        with _knowing_their_device(model, device):
            yield
        return
    with Substitutes(model, lambda aliased: aliased.to(device)).in_place(), _knowing_their_device(model, device):
        try:
            yield
        finally:
            model.to(home)  # for what a module moves by itself, such as a metric's state
