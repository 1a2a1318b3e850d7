"""Balanced epochs for a knowledge predictor."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Sampler

from lightning_dfdl.errors import DataError
from lightning_dfdl.smoothing.arguments import whole_number


class BalancedSampler(Sampler[int]):
    """Each epoch, every row of the rarer kind and as many fresh rows of the other, shuffled.

    Under DDP, Lightning splits the epoch between the ranks.

    Args:
        positive: For each row of the data set, whether it has the predicate.
        seed: Decides the draws.

    Example:
        >>> len(BalancedSampler([1, 0, 0, 0, 0]))
        2
    """

    def __init__(self, positive: Any, *, seed: int = 0) -> None:
        flags = torch.as_tensor(positive).cpu().numpy()
        if flags.ndim != 1 or not np.isin(flags, (0, 1)).all():
            raise DataError(f"positive must hold one 0 or 1 for each row, and has shape {flags.shape}.")
        self.kinds = np.flatnonzero(flags), np.flatnonzero(flags == 0)
        self.seed, self.epoch = whole_number("seed", seed, least=0), 0
        if len(self) == 0:
            raise DataError("Rows with and without the predicate are needed to balance them. Drop that predicate.")

    def set_epoch(self, epoch: int) -> None:
        """Choose the next epoch's draw. Lightning calls this; without it, each pass draws anew."""
        self.epoch = epoch

    def __len__(self) -> int:
        return 2 * min(map(len, self.kinds))

    def __iter__(self) -> Iterator[int]:
        rng = np.random.default_rng([self.seed, self.epoch])
        self.epoch += 1
        halves = [rng.choice(rows, len(self) // 2, replace=False) for rows in self.kinds]
        yield from rng.permutation(np.concatenate(halves)).tolist()
