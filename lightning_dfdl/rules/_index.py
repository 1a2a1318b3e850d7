"""Which rules each row of a data set matches, found once and kept in flat arrays."""

from array import array
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np

from lightning_dfdl.rules._outputs import Ints
from lightning_dfdl.rules.ruleset import RuleSet


class RowIndex:
    """A sparse rows-by-rules table. Flat arrays, unlike lists, are not copied page by page into forked workers."""

    def __init__(self, rules: RuleSet, read: Callable[[int], Any], rows: Iterable[int], split: str) -> None:
        starts, numbers = array("q", [0]), array("i")
        matches = rules._lookup.matches
        for row in rows:
            numbers.extend(matches(read(row), f"{split} row {row}"))
            starts.append(len(numbers))
        self._starts, self._numbers = starts, numbers
        self.support: Ints = np.bincount(np.asarray(numbers), minlength=len(rules))

    def __len__(self) -> int:
        return len(self._starts) - 1

    def rules_of(self, row: int) -> list[int]:
        """Return the rules that a row matches."""
        return self._numbers[self._starts[row] : self._starts[row + 1]].tolist()

    def pairs(self) -> tuple[Ints, Ints]:
        """Return the row and the rule of every match."""
        return np.repeat(np.arange(len(self)), np.diff(self._starts)), np.asarray(self._numbers, dtype=np.int64)

    @cached_property
    def rows_by_rule(self) -> list[Ints]:
        """The rows that each rule matches."""
        rows, numbers = self.pairs()
        return np.split(rows[np.argsort(numbers, kind="stable")], np.cumsum(self.support)[:-1])
