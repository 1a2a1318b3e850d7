"""Waiting for the other ranks without a collective, which would time out while one of them is still at work."""

import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

HEARTBEAT_SECONDS = 5.0
SILENCE_SECONDS = 1800.0  # a rank whose heartbeat stops for this long has died


class WaitingRoom:
    """A barrier with no time limit, kept in the key-value store through which the ranks met.

    Every rank of the default process group enters it as a context manager. Inside, each calls :meth:`wait` equally
    often, and a collective that follows a wait finds all ranks ready.

    Attributes:
        store: This room's own corner of the store.
    """

    def __init__(self) -> None:
        self.size, self.rank = dist.get_world_size(), dist.get_rank()
        name = [uuid.uuid4().hex]
        dist.broadcast_object_list(name)
        shared = dist.distributed_c10d._get_default_store()  # torch has no public name for it
        self.store: Any = dist.PrefixStore(f"dfdl/{name[0]}", shared)  # type: ignore[attr-defined]
        self._waits, self._left = 0, threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> "WaitingRoom":
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._left.set()
        self._heart.join()

    def _beat(self) -> None:
        with suppress(RuntimeError):  # the store is gone, which the main thread will report
            while not self._left.wait(HEARTBEAT_SECONDS):
                self.store.add(f"alive/{self.rank}", 1)

    def wait(self, meanwhile: Callable[[], object] = lambda: None) -> None:
        """Return once every rank has called this, and call ``meanwhile`` until then."""
        self._waits += 1
        key, pause = f"arrived/{self._waits}", 0.001
        self.store.add(key, 1)
        beats, listened = self._beats(), time.monotonic()
        while self.store.add(key, 0) < self.size:
            meanwhile()
            time.sleep(pause := min(1.5 * pause, 0.2))
            if time.monotonic() - listened > SILENCE_SECONDS:
                before, beats, listened = beats, self._beats(), time.monotonic()
                if dead := [rank for rank in range(self.size) if beats[rank] == before[rank]]:
                    raise RuntimeError(f"Rank {dead[0]} has stopped. See its log, and run again to resume.")

    def _beats(self) -> list[int]:
        return [self.store.add(f"alive/{rank}", 0) for rank in range(self.size)]
