"""Noisy copies of one example. Copy i depends on (seed, example, phase, i) alone, never on batches or ranks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor

from lightning_dfdl.errors import DataError
from lightning_dfdl.smoothing import statistics

Batch = Tensor | list[Any]
BLOCK = 100  # copies per seed; stored with the results, since another value gives other noise
_WORD = 0xFFFFFFFF


class Phase(IntEnum):
    """What copies are drawn for. No two phases share noise."""

    SELECT = 0
    COUNT = 1
    PREDICT = 2
    PROBE = 3


def _scramble(word: int) -> int:
    """Permute the 32-bit numbers: each step, a shift-and-xor or an odd multiple, can be undone."""
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        word = ((word ^ (word >> 16)) * multiplier) & _WORD
    return word ^ (word >> 16)


class Copies(ABC):
    """The streams of noisy copies of one example, in batches as the model takes them."""

    def __init__(self, seed: int | None, example: int) -> None:
        self._offset, self._high = map(int, np.random.SeedSequence(seed, spawn_key=(example,)).generate_state(2))

    def block_seed(self, phase: Phase, block: int) -> int:
        """Return a 64-bit seed whose low half, all that torch's CPU generator keeps, is unique within the example."""
        return self._high << 32 | _scramble((self._offset + block * len(Phase) + phase) & _WORD)

    def batches(self, phase: Phase, start: int, stop: int, batch_size: int) -> Iterator[Batch]:
        """Yield copies ``start`` to ``stop`` of a phase, at most ``batch_size`` at a time."""
        step = max(batch_size // BLOCK, 1) * BLOCK
        for first in range(start - start % BLOCK, stop, step):
            blocks = range(first // BLOCK, -(-min(first + step, stop) // BLOCK))
            drawn = self._draw([self.block_seed(phase, block) for block in blocks])
            drawn = drawn[max(start - first, 0) : stop - first]
            yield from (drawn[place : place + batch_size] for place in range(0, len(drawn), batch_size))

    @abstractmethod
    def _draw(self, seeds: list[int]) -> Batch:
        """Return ``BLOCK`` copies for each seed."""

    @abstractmethod
    def sample(self, size: int) -> Batch:
        """Return a few copies for a check, which are the same on every kind of device."""

    @abstractmethod
    def strangers(self, size: int, distance: float = 1.0) -> Batch:
        """Return inputs that may share a batch with the copies, and are unlike them. At distance 0, the example."""


class NoisyCopies(Copies):
    """The streams of ``x + sigma * N(0, I)`` for one example."""

    def __init__(self, x: Tensor, sigma: float, seed: int | None, example: int) -> None:
        super().__init__(seed, example)
        # Half precision has too few values to be Gaussian. Rounding the sum afterwards is harmless: it is then
        # the first step of the base classifier.
        self.x = x.to(torch.promote_types(x.dtype, torch.float32))
        self.sigma = sigma
        self._generator = torch.Generator(x.device)

    def _draw(self, seeds: list[int]) -> Tensor:
        blocks = self.x.new_empty((len(seeds), BLOCK, *self.x.shape))
        for seed, block in zip(seeds, blocks.unbind(), strict=True):
            self._generator.manual_seed(seed)
            block.normal_(0.0, self.sigma, generator=self._generator).add_(self.x)
        return blocks.flatten(0, 1)

    def _from_host(self, stream: int, size: int) -> Tensor:
        rng = np.random.default_rng(self.block_seed(Phase.PROBE, stream))
        return torch.from_numpy(rng.standard_normal((size, *self.x.shape), dtype=np.float32)).to(self.x.device)

    def sample(self, size: int) -> Tensor:
        return self.x + self.sigma * self._from_host(0, size)

    def strangers(self, size: int, distance: float = 1.0) -> Tensor:
        outward = 1 - 2 * (self.x < 0).to(self.x.dtype)  # so that a batch's mean and maximum move, as its spread does
        return self.x + 2 * distance * self.sigma * (1.5 * outward + self._from_host(1, size))


def as_input(x: Any, what: str) -> Tensor:
    """Check that Gaussian noise can be added to one example."""
    tokens = "For text or codes, pass noise=Deletion(p) instead of sigma."
    try:
        tensor = torch.as_tensor(x).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"{what} is a {type(x).__name__}. Convert it to one floating-point tensor. {tokens}") from error
    if not tensor.is_floating_point():
        raise DataError(
            f"{what} has dtype {tensor.dtype}. Convert it to floating point, in the units of sigma. {tokens}"
        )
    if not tensor.isfinite().all():
        raise DataError(f"{what} holds NaN or infinity. Mend or drop that example.")
    return tensor


@dataclass(frozen=True)
class Gaussian:
    """The noise that ``sigma`` names. ``Deletion`` has the same methods."""

    sigma: float

    def __str__(self) -> str:
        return f"sigma={self.sigma:g}"

    def checked(self, x: Any, what: str) -> Tensor:
        """Return one example as this noise takes it."""
        return as_input(x, what)

    def copies(self, x: Tensor, seed: int | None, example: int) -> NoisyCopies:
        """Return the noisy copies of a checked example, on its device."""
        return NoisyCopies(x, self.sigma, seed, example)

    def radius(self, p: float) -> float:
        """Return the radius that a lower bound on the top class's probability gives."""
        return statistics.radius(p, self.sigma)

    def log_probability(self, radius: float) -> float:
        """Return the logarithm of the probability that a radius needs."""
        return float(special.log_ndtr(radius / self.sigma))

    def stated(self, radius: float) -> float:
        """Return a radius as a row states it."""
        return max(0.0, radius)
