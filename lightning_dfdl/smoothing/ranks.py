"""How ranks share examples: each takes the next free one from a counter, so none waits for another.

Examples differ a thousandfold in cost once they stop early, which rules out fixed shares and steps in unison.
"""

import itertools
import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, TypeVar

import torch.distributed as dist

from lightning_dfdl._waiting import WaitingRoom
from lightning_dfdl.errors import DFDLError

T = TypeVar("T")


class Ranks(ExitStack):
    """One run's processes, or the single process that stands in for them. Use it as a context manager."""

    def __init__(self, *, several: bool) -> None:
        super().__init__()
        self._room = self.enter_context(WaitingRoom()) if several else None
        self.size, self.rank = (self._room.size, self._room.rank) if self._room else (1, 0)
        self._store = self._room.store if self._room else None
        self._counter, self._received = itertools.count(), 0
        self._own: list[Any] = []

    def gather(self, value: T, meanwhile: Callable[[], object] = lambda: None) -> list[T]:
        """Return every rank's value, on every rank. No collective begins until all ranks are here."""
        if self._room is None:
            return [value]
        self._room.wait(meanwhile)
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def together(self, work: Callable[[], T], meanwhile: Callable[[], object] = lambda: None) -> list[T]:
        """Run ``work`` on each rank and gather the results. If it fails on one rank, it raises on all.

        A rank that waits calls ``meanwhile``, which must not raise.
        """
        if self.size == 1:
            return [work()]
        try:
            result = work()
        except Exception as error:
            self.stop()
            foreign = RuntimeError(f"Rank {self.rank} failed with {type(error).__name__}: {error}")
            self.gather((None, error if isinstance(error, DFDLError) else foreign), meanwhile)
            raise
        outcomes: list[tuple[T, Exception | None]] = self.gather((result, None), meanwhile)
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [value for value, _ in outcomes]

    def stop(self) -> None:
        """Let no rank find another example."""
        self._add("next", 2**40)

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
