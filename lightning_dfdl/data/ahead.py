"""Making many batches' counterfactuals in one call, since a transformer takes about as long for 30 rows as for 3,000.

A row's counterfactuals depend only on the seed, the epoch and the row, so they are the same either way.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain, islice
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import BatchSampler

from lightning_dfdl.data.drawing import Drawn
from lightning_dfdl.rules.predictions import Ints

_BATCHES_AHEAD, _VALUES_AHEAD = 64, 2**21


class Edits(NamedTuple):
    """What was drawn for some rows, with their (rows, ...) inputs and the (tries, rows, ...) edited ones."""

    drawn: Drawn
    inputs: Tensor
    tries: Tensor


class Ahead:
    """The edits of the batches that a sampler has announced."""

    def __init__(self) -> None:
        self._values_a_row = _VALUES_AHEAD  # until a first batch shows it
        self.expect([])

    def __reduce__(self) -> tuple[Any, ...]:
        return Ahead, ()

    def expect(self, batches: Sequence[Sequence[int]]) -> None:
        """Note the rows of the next batches."""
        self._upcoming, self._ready = list(map(tuple, batches)), dict[tuple[int, ...], Edits]()

    def take(self, rows: tuple[int, ...], edit: Callable[[Ints], Edits], rules: int) -> Edits | None:
        """Return the edits of a batch that was announced, and make those of the next ones with them."""
        if rows not in self._ready and rows in self._upcoming:
            count = max(_VALUES_AHEAD // (self._values_a_row * len(rows)), 1)
            batches = self._upcoming[self._upcoming.index(rows) :][:count]
            drawn, inputs, tries = edit(np.array(list(chain.from_iterable(batches))))
            self._values_a_row = (tries.numel() + rules * drawn.stretches.size) // len(inputs)
            for own, stop in zip(batches, accumulate(map(len, batches)), strict=True):
                span = slice(stop - len(own), stop)
                self._ready[own] = Edits(drawn.part(span), inputs[span], tries[:, span])
        return self._ready.pop(rows, None)


def can_be_read_ahead(batch_sampler: Any) -> bool:
    """A sampler of the user's may follow the training, or draw from the same random stream."""
    return type(batch_sampler) is BatchSampler and type(batch_sampler.sampler).__module__.startswith("torch.")


class Announcing:
    """A batch sampler that tells its listeners which rows come next."""

    def __init__(self, batch_sampler: BatchSampler, listeners: Sequence[Ahead]) -> None:
        self._batch_sampler, self._listeners = batch_sampler, listeners

    def __len__(self) -> int:
        return len(self._batch_sampler)

    def __iter__(self) -> Iterator[list[int]]:
        batches = iter(self._batch_sampler)
        while block := list(islice(batches, _BATCHES_AHEAD)):
            for listener in self._listeners:
                listener.expect(block)
            yield from block
