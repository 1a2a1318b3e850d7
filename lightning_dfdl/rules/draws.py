"""Random numbers for each row of a batch, which depend on the row's key alone and not on the rows beside it."""

import threading
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from lightning_dfdl.frames.column import Floats, Ints

_GOLDEN = 0x9E3779B97F4A7C15
_SHIFTS = [np.uint64(bits) for bits in (30, 27, 31, 11)]
_FACTORS = [np.uint64(factor) for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)]
_BLOCK = np.arange(1, 7, dtype=np.uint64)[:, None] * np.uint64(_GOLDEN)  # several numbers cost no more than one


@lru_cache(maxsize=16)
def _seed(*parts: int) -> np.uint64:
    return np.uint64(np.random.SeedSequence(parts).generate_state(1, np.uint64)[0])


class _Jumping(threading.local):
    def __init__(self) -> None:
        self.rng = np.random.Generator(np.random.Philox(0))
        self.state: dict[str, Any] = dict(self.rng.bit_generator.state)
        # NumPy reads these word by word, which is far quicker from lists than from its own arrays.
        self.state["buffer"], self.state["state"]["counter"] = [0] * 4, [0] * 4


_JUMPING = _Jumping()


class Draws:
    """One SplitMix64 stream a row."""

    def __init__(self, keys: NDArray[Any]) -> None:
        self._keys, self._ready = keys.astype(np.uint64, copy=False), list[Floats]()

    @classmethod
    def of_rows(cls, rows: Ints, *seeds: int) -> "Draws":
        """Return the streams of some row numbers."""
        return cls(_mixed(rows.astype(np.uint64) + _seed(*seeds)))

    def fork(self, rows: Ints, branches: Ints) -> "Draws":
        """Return new streams, one for each of some rows and a branch of it. Different branches differ."""
        return Draws(_mixed(self._keys[rows] ^ ((branches.astype(np.uint64) + np.uint64(1)) << np.uint64(40))))

    def take(self, rows: Ints) -> "Draws":
        """Return the streams of some rows, which go on from here."""
        return Draws(self._keys[rows])

    def uniform(self) -> Floats:
        """Return one number in [0, 1) a row."""
        if not self._ready:
            words = self._keys + _BLOCK
            self._keys, self._ready = words[-1], list((_mixed(words) >> _SHIFTS[3]) * 2.0**-53)
        return self._ready.pop()

    def normal(self, count: int) -> Floats:
        """Return (rows, count) standard normal numbers."""
        starts = (self.uniform() * 2**53).astype(np.uint64)[:, None]
        words = _mixed(starts + np.arange(count, dtype=np.uint64) * np.uint64(_GOLDEN))
        return np.asarray(ndtri(np.maximum((words >> _SHIFTS[3]) * 2.0**-53, 2.0**-53)))

    def generator(self, row: int) -> np.random.Generator:
        """Return NumPy's generator for one row. It is one object, moved, which costs far less than a new one."""
        rng, state = _JUMPING.rng, _JUMPING.state
        state["state"]["key"] = int(self._keys[row]), 0
        rng.bit_generator.state = state
        return rng


def _mixed(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    words = (words ^ (words >> _SHIFTS[0])) * _FACTORS[0]
    words = (words ^ (words >> _SHIFTS[1])) * _FACTORS[1]
    return words ^ (words >> _SHIFTS[2])
