"""Drawing a rule for a row, and making that rule's counterfactual."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_dfdl.rules._index import RowIndex
from lightning_dfdl.rules._records import copied, same
from lightning_dfdl.rules.generators import is_built_in
from lightning_dfdl.rules.rule import failure, holds, only_unchanged
from lightning_dfdl.rules.ruleset import RuleSet

NO_RULE = -1


class RowRandom:
    """One generator that jumps to the stream of any (epoch, row), at a fraction of the cost of making a new one."""

    def __init__(self, *seeds: int) -> None:
        self._rng = np.random.Generator(np.random.Philox(np.random.SeedSequence(seeds)))
        self._state: dict[str, Any] = dict(self._rng.bit_generator.state)
        # NumPy reads these word by word, which is far quicker from lists than from its own arrays.
        self._state["buffer"], self._state["state"]["key"] = [0] * 4, self._state["state"]["key"].tolist()

    def at(self, epoch: int, row: int, source: int = 0) -> np.random.Generator:
        """Return the generator, set to the start of that stream. Philox counts in the first word alone."""
        self._state["state"]["counter"] = (0, row, epoch, source)
        self._rng.bit_generator.state = self._state
        return self._rng


class Pool(NamedTuple):
    """Records that can be resampled. ``read`` returns a row's record, and its model inputs if it has them ready."""

    index: RowIndex  # type: ignore[assignment]
    read: Callable[[int], tuple[Any, Any]]


class Counterfactual(NamedTuple):
    """A new record, and its model inputs when it was resampled from a data set."""

    record: Any
    inputs: Any = None


class Counterfactuals:
    """Steps 2 to 5 of the paper's Algorithm 1, with generators beside resampling."""

    def __init__(self, rules: RuleSet, pools: Sequence[Pool] = (), *, measuring: bool = False) -> None:
        self._measuring = measuring
        self._rules = tuple(rules)
        self._built_in = [is_built_in(rule.counterfactual) for rule in rules]
        self._tests_original = [only_unchanged(rule) for rule in rules]
        resampled = any(rule.counterfactual is None for rule in rules)
        self._pools = [(pool.index.rows_by_rule, pool.read) for pool in pools if resampled]
        self._pool_sizes = sum((pool.index.support for pool in pools), np.zeros(len(rules), np.int64)).tolist()
        self.possible = [
            rule.counterfactual is not None or size > 0 for rule, size in zip(rules, self._pool_sizes, strict=True)
        ]
        self.needs_match = [
            rule.applies_to == "matching" or original
            for rule, original in zip(rules, self._tests_original, strict=True)
        ]
        self._everywhere = [n for n in range(len(rules)) if self.possible[n] and not self.needs_match[n]]

    def _local(self, matched: Sequence[int]) -> list[int]:
        return [number for number in matched if self.needs_match[number] and self.possible[number]]

    def reach(self, index: RowIndex) -> float:
        """Return the share of rows for which some rule can be drawn."""
        if self._everywhere:
            return 1.0
        rows, numbers = index.pairs()
        return len(np.unique(rows[np.asarray(self.possible)[numbers]])) / max(len(index), 1)

    def draw(self, matched: Sequence[int], rng: np.random.Generator) -> int:
        """Draw one applicable rule uniformly, in a time that does not grow with the number of rules."""
        local = self._local(matched) if matched else []
        total = len(local) + len(self._everywhere)
        if total == 0:
            return NO_RULE
        place = int(rng.random() * total) if total > 1 else 0
        return local[place] if place < len(local) else self._everywhere[place - len(local)]

    def make(self, number: int, record: Any, rng: np.random.Generator, where: str) -> Counterfactual | None:
        """Return the rule's counterfactual, or ``None`` if the generator declines or leaves the concept."""
        rule = self._rules[number]
        if rule.counterfactual is None:
            made = self._resample(number, rng)
        else:
            try:
                given = record if self._built_in[number] else copied(record)
                made = Counterfactual(rule.counterfactual(given, rng))
            except Exception as error:
                raise failure(rule, "counterfactual generator", where, error) from error
        if made.record is None:
            return None
        if self._tests_original[number]:  # any model predicts a row as it predicts that very row
            return None if self._measuring and same(made.record, record) else made
        valid = holds(rule, made.record, f"a counterfactual of {where}")
        return made if valid else None

    def _resample(self, number: int, rng: np.random.Generator) -> Counterfactual:
        place = int(rng.random() * self._pool_sizes[number])
        for rows_by_rule, read in self._pools:
            if place < len(rows_by_rule[number]):
                return Counterfactual(*read(int(rows_by_rule[number][place])))
            place -= len(rows_by_rule[number])
        return Counterfactual(None)
