"""Many records at once, for the whole-batch forms of matchers and generators.

A matcher may offer ``of_batch(columns)``, which returns one truth value a row. A generator may offer
``of_batch(columns, draws)``, which returns the new values of each field that it edits. Either returns ``None`` for
columns that it cannot treat as a whole, and is then called on each record.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

Column = NDArray[Any]
_GOLDEN = 0x9E3779B97F4A7C15
_SHIFTS = [np.uint64(bits) for bits in (30, 27, 31, 11)]
_FACTORS = [np.uint64(factor) for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)]


class Columns:
    """Records as a (rows, fields) array, or as a mapping from each field to its values."""

    def __init__(self, table: Column | Mapping[Any, Column]) -> None:
        self.table = table

    def __len__(self) -> int:
        return len(self.table) if isinstance(self.table, np.ndarray) else len(next(iter(self.table.values())))

    def column(self, field: Any) -> Column | None:
        """Return a field's value in each row, as numbers, truth values or objects, or ``None`` if there is none."""
        if not isinstance(self.table, np.ndarray):
            return self.table.get(field)
        width = self.table.shape[1]
        return self.table[:, field] if type(field) is int and -width <= field < width else None

    def take(self, rows: Any) -> "Columns":
        """Return a copy of some rows, given by their numbers."""
        if isinstance(self.table, np.ndarray):
            return Columns(self.table[rows])
        return Columns({field: values[rows] for field, values in self.table.items()})

    def put(self, rows: Any, changes: Mapping[Any, Column]) -> None:
        """Write new values into some rows. An array keeps its type, and a table's column widens to hold them."""
        for field, values in changes.items():
            if isinstance(self.table, np.ndarray):
                self.table[rows, field] = values
                continue
            table: Any = self.table
            old = table[field]
            if old.dtype != values.dtype and old.dtype.kind != "f":
                table[field] = old.astype(np.result_type(old, values) if values.dtype.kind in "biuf" else object)
            elif values.dtype.kind not in "biuf":
                table[field] = old.astype(object)
            table[field][rows] = values

    def record(self, row: int) -> Any:
        """Return one row as a record."""
        if isinstance(self.table, np.ndarray):
            return self.table[row]
        return {field: values[row] for field, values in self.table.items()}


class Draws:
    """Random numbers for each row of a batch, which depend on the row's key alone and not on the rows beside it.

    Each row is one SplitMix64 stream.
    """

    def __init__(self, keys: NDArray[np.uint64], drawn: int = 0) -> None:
        self._keys, self._drawn = keys, drawn

    @classmethod
    def of_rows(cls, rows: Any, seed: int) -> "Draws":
        """Return the streams of some row numbers, under a well-mixed seed of 64 bits."""
        return cls(np.asarray(rows).astype(np.uint64) + np.uint64(seed))

    def take(self, rows: Any, branch: int = 0) -> "Draws":
        """Return the streams of some rows. Different branches draw different numbers."""
        return Draws(self._keys[rows], self._drawn + (branch << 16))

    def uniform(self) -> NDArray[np.float64]:
        """Return one number in [0, 1) a row."""
        self._drawn += 1
        return np.asarray(
            (_mixed(_mixed(self._keys) + np.uint64(self._drawn * _GOLDEN % 2**64)) >> _SHIFTS[3]) * 2.0**-53
        )

    def normal(self) -> NDArray[np.float64]:
        """Return one standard normal number a row."""
        return np.asarray(ndtri(np.maximum(self.uniform(), 2.0**-53)))


def _mixed(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    words = (words ^ (words >> _SHIFTS[0])) * _FACTORS[0]
    words = (words ^ (words >> _SHIFTS[1])) * _FACTORS[1]
    return words ^ (words >> _SHIFTS[2])
