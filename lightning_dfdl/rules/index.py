"""Which rules each row of a data set matches, found once and kept in flat arrays."""

from array import array
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np

from lightning_dfdl.rules.predictions import Ints
from lightning_dfdl.rules.rule import swept
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.rules.sweeps import numbers_in


class RowIndex:
    """A sparse rows-by-rules table. Flat arrays, unlike lists, are not copied page by page into forked workers.

    With ``precedence``, a rule that yields to a higher level on a row does not match it, and musts that conflict are
    an error.

    Attributes:
        support: How many rows each rule matches.
        overruled: On how many more it yields.
        swept_values: For each field that a direction sweeps, its values in the data.
    """

    ABSENT = object()  # what `read` returns for a row that the data set does not have

    def __init__(
        self, rules: RuleSet, read: Callable[[int], Any], rows: Iterable[int], split: str, *, precedence: bool = True
    ) -> None:
        starts, numbers, yielding, compiled = array("q", [0]), array("i"), array("i"), rules.compiled
        sweeping = {direction.field: rule for rule in rules if (direction := swept(rule))}
        self.swept_values = {field: array("d") for field in sweeping}
        for row in rows:
            record, where = read(row), f"{split} row {row}"
            matched = [] if record is self.ABSENT else compiled.matches(record, where)
            standing = compiled.standing(matched, where) if precedence else matched
            numbers.extend(standing)
            if len(standing) < len(matched):
                yielding.extend(set(matched).difference(standing))
            starts.append(len(numbers))
            for field, rule in () if record is self.ABSENT else sweeping.items():
                self.swept_values[field].extend(numbers_in(rule, record, where))
        self._starts, self._numbers = starts, numbers
        self.support: Ints = np.bincount(np.asarray(numbers), minlength=len(rules))
        self.overruled: Ints = np.bincount(np.asarray(yielding), minlength=len(rules))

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
