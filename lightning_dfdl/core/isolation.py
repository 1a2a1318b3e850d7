"""Running the user's code one more time without a trace: random streams, buffers, attributes, logs and metrics."""

import copy
import random
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_dfdl.core.hooks import own_buffers


def ignore(*args: Any, **kwargs: Any) -> None:
    """Stand in for a method that must have no effect."""


def _no_score(*args: Any, **kwargs: Any) -> Tensor:
    return torch.zeros(())


@contextmanager
def own_randomness(device: torch.device | None = None) -> Iterator[None]:
    """Put the global random states of Python, NumPy, torch and the device back after the block."""
    backend: Any = torch.get_device_module(device) if device is not None and device.type != "cpu" else None
    python, numpy, cpu = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    on_device = backend.get_rng_state(device) if backend else None
    try:
        yield
    finally:
        random.setstate(python)
        # NumPy reads the 624 words one by one, which is far quicker from a list.
        state: Any = numpy
        if "key" in state["state"]:
            state["state"]["key"] = state["state"]["key"].tolist()
        np.random.set_state(state)
        torch.set_rng_state(cpu)
        if backend:
            backend.set_rng_state(on_device, device)


class SpareBuffers:
    """Clones that stand in for a model's buffers. Copying values back instead would break the backward pass."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._spares = [
            (table, name, buffer.clone())
            for table in map(own_buffers, modules)
            for name, buffer in table.items()
            if buffer is not None
        ]
        self._originals: list[tuple[Any, str, Tensor]] = []

    def put_in(self) -> None:
        """Swap the clones in."""
        if not self._originals:
            self._originals = [(table, name, table[name]) for table, name, _ in self._spares]
            for table, name, spare in self._spares:
                table[name] = spare

    def take_out(self) -> None:
        """Give the model its own buffers back."""
        for table, name, original in self._originals:
            table[name] = original
        self._originals = []

    def __bool__(self) -> bool:
        return bool(self._spares)


_CONTAINERS = (list, dict, set, deque, defaultdict, Counter)
_TORCHS_OWN = frozenset(vars(nn.Module()))


def use_spare_containers(module: nn.Module) -> None:
    """Inside ``isolated``, before a step is replayed to its end: let it append its results to copies."""
    for name, value in vars(module).items():
        if type(value) in _CONTAINERS and name not in _TORCHS_OWN:
            vars(module)[name] = spare = copy.copy(value)
            if isinstance(spare, dict):
                for key in [key for key, member in spare.items() if type(member) in _CONTAINERS]:
                    spare[key] = copy.copy(spare[key])


@contextmanager
def isolated(modules: list[nn.Module], device: torch.device | None) -> Iterator[SpareBuffers]:
    """Undo what the block does to a model's attributes and buffers, and mute its logs and metrics.

    ``modules`` lists all its modules, and itself first.
    """
    attributes = [(vars(part), vars(part).copy()) for part in modules]
    buffers = SpareBuffers(modules)
    try:
        buffers.put_in()
        vars(modules[0]).update(log=ignore, log_dict=ignore, print=ignore)
        for part in modules:
            if Metric in type(part).__mro__:  # isinstance is slow for abstract classes
                vars(part).update(update=ignore, forward=_no_score)
        with own_randomness(device):
            yield buffers
    finally:
        buffers.take_out()
        for current, saved in attributes:
            current.update(saved)
            if len(current) != len(saved):
                for name in current.keys() - saved.keys():
                    del current[name]
