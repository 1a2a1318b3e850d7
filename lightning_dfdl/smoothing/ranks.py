"""How ranks share examples: each takes the next free one from a counter, so none waits for another.

Examples differ a thousandfold in cost once they stop early, which rules out fixed shares and steps in unison.
"""

import itertools
import pickle
import uuid
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist

from lightning_dfdl.errors import DFDLError

T = TypeVar("T")


def _shared_store(prefix: str) -> Any:
    """Return a corner of the key-value store through which the ranks met. Torch has no public name for that store."""
    return dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())  # type: ignore[attr-defined]


class Ranks:
    """One run's processes, or the single process that stands in for them."""

    def __init__(self, world_size: int) -> None:
        self.size, self.rank = world_size, dist.get_rank() if world_size > 1 else 0
        run = self.gather(uuid.uuid4().hex)[0]
        self._store = _shared_store(f"dfdl/{run}") if world_size > 1 else None
        self._counter, self._received = itertools.count(), 0
        self._own: list[Any] = []

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def together(self, work: Callable[[], T]) -> list[T]:
        """Run ``work`` on each rank and gather the results. If it fails on one rank, it raises on all."""
        if self.size == 1:
            return [work()]
        try:
            result = work()
        except Exception as error:
            self._add("next", 2**40)  # the others find no more examples
            foreign = RuntimeError(f"Rank {self.rank} failed with {type(error).__name__}: {error}")
            self.gather((None, error if isinstance(error, DFDLError) else foreign))
            raise
        outcomes: list[tuple[T, Exception | None]] = self.gather((result, None))
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [value for value, _ in outcomes]

    def _add(self, key: str, amount: int) -> int:
        assert self._store is not None
        return int(self._store.add(key, amount))

    def claim(self, pending: list[int]) -> Iterator[int]:
        """Yield items of a list that all ranks hold, each item to exactly one rank."""
        while (position := next(self._counter) if self._store is None else self._add("next", 1) - 1) < len(pending):
            yield pending[position]

    def send(self, value: object) -> None:
        """Leave a value for rank 0, without waiting for it."""
        if self._store is None or self.rank == 0:
            self._own.append(value)
        else:
            key = f"row/{self._add('sent', 1)}"
            self._store.set(key, pickle.dumps(value))
            self._store.check([key])  # set() does not wait for the server, and this does

    def receive(self) -> Iterator[Any]:
        """On rank 0, yield the values that have arrived."""
        while self._own:
            yield self._own.pop(0)
        while self._store is not None and self.rank == 0 and self._store.check([key := f"row/{self._received + 1}"]):
            self._received += 1
            yield pickle.loads(self._store.get(key))
            self._store.delete_key(key)
