"""Holding a model's own randomness fixed, so that a check can tell it from everything else that varies."""

import random
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_dfdl.smoothing.modules import all_modules


class _Source(NamedTuple):
    state: Callable[[], Any]
    restore: Callable[[Any], object]
    seeded_state: Callable[[int], Any]


def _torch_state(device: torch.device, seed: int) -> Tensor:
    return torch.Generator(device).manual_seed(seed).get_state()


def _source(generator: Any) -> _Source | None:
    if isinstance(generator, torch._C.Generator):
        return _Source(generator.get_state, generator.set_state, partial(_torch_state, generator.device))
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return _Source(lambda: bits.state, partial(setattr, bits, "state"), lambda seed: type(bits)(seed).state)
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return _Source(generator.get_state, generator.set_state, lambda seed: np.random.RandomState(seed).get_state())
    if generator is random or type(generator) is random.Random:
        return _Source(generator.getstate, generator.setstate, lambda seed: random.Random(seed).getstate())
    return None


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor | np.ndarray):
        return bool((first == second).all())
    if isinstance(first, dict):
        return _equal(tuple(first.values()), tuple(second.values()))
    if isinstance(first, tuple) and any(isinstance(part, np.ndarray | dict) for part in first):
        return all(map(_equal, first, second))
    return bool(first == second)


class Randomness:
    """The generators of torch, NumPy and Python, and those that the model's modules hold.

    Attributes:
        used: Whether the model has drawn from one of them in any :meth:`seeded` block.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        held = [value for module in all_modules(model) for value in vars(module).values()]
        self._sources = [one for one in map(_source, [torch.default_generator, np.random, random, *held]) if one]
        if device.type != "cpu":
            backend = torch.get_device_module(device.type)
            restore = partial(backend.set_rng_state, device=device)
            self._sources.append(
                _Source(partial(backend.get_rng_state, device), restore, partial(_torch_state, device))
            )
        self.used = False

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seed every generator for a block, and give each its own state back."""
        own = [source.state() for source in self._sources]
        try:
            for source in self._sources:
                source.restore(source.seeded_state(seed))
            before = [source.state() for source in self._sources]
            yield
            self.used |= not all(_equal(old, one.state()) for old, one in zip(before, self._sources, strict=True))
        finally:
            for source, state in zip(self._sources, own, strict=True):
                source.restore(state)


class Draws(TorchDispatchMode):
    """Notes the size of each of torch's random draws in a block, and makes some of them under a seed of their own."""

    def __init__(self, randomness: Randomness, apart: Container[int] = (), seed: int = 0) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sizes: list[int] = []
        self._randomness, self._apart, self._seed = randomness, apart, seed

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import the compiler, and that takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs or {})
        with self._randomness.seeded(self._seed) if len(self.sizes) in self._apart else nullcontext():
            result = func(*args, **kwargs or {})
        self.sizes.append((result if isinstance(result, Tensor) else result[0]).numel())
        return result
