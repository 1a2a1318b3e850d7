"""Noisy copies of one example. Copy i depends on (seed, example, phase, i) alone, never on batches or ranks."""

from collections.abc import Iterator
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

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


class NoisyCopies:
    """The streams of ``x + sigma * N(0, I)`` for one example."""

    def __init__(self, x: Tensor, sigma: float, seed: int | None, example: int) -> None:
        # Half precision has too few values to be Gaussian. Rounding the sum afterwards is harmless: it is then
        # the first step of the base classifier.
        self.x = x.to(torch.promote_types(x.dtype, torch.float32))
        self.sigma = sigma
        self._generator = torch.Generator(x.device)
        self._offset, self._high = map(int, np.random.SeedSequence(seed, spawn_key=(example,)).generate_state(2))

    def block_seed(self, phase: Phase, block: int) -> int:
        """Return a 64-bit seed whose low half, all that torch's CPU generator keeps, is unique within the example."""
        return self._high << 32 | _scramble((self._offset + block * len(Phase) + phase) & _WORD)

    def batches(self, phase: Phase, start: int, stop: int, batch_size: int) -> Iterator[Tensor]:
        """Yield copies ``start`` to ``stop`` of a phase, at most ``batch_size`` at a time."""
        step = max(batch_size // BLOCK, 1) * BLOCK
        for first in range(start - start % BLOCK, stop, step):
            blocks = self.x.new_empty((-(-min(step, stop - first) // BLOCK), BLOCK, *self.x.shape))
            for number, block in enumerate(blocks.unbind(), first // BLOCK):
                self._generator.manual_seed(self.block_seed(phase, number))
                block.normal_(0.0, self.sigma, generator=self._generator).add_(self.x)
            yield from blocks.flatten(0, 1)[max(start - first, 0) : stop - first].split(batch_size)
