"""A few counterfactuals of each rule, for a person to look at."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_dfdl.auditing.coverage import index_of
from lightning_dfdl.rules.counterfactuals import Counterfactuals, Pool
from lightning_dfdl.rules.ruleset import RuleSet

_TRIES_PER_EXAMPLE = 20
SWEEP_POINTS = 17


class Sampler:
    """Makes counterfactuals of a table's rows, as training does."""

    def __init__(self, rules: RuleSet, records: Sequence[Any], row_numbers: Sequence[int], seed: int) -> None:
        self._records, self._row_numbers, self._seed = records, row_numbers, seed
        self._index = index_of(rules, records, row_numbers)
        self._drawing = Counterfactuals(rules, [Pool(self._index, lambda row: (records[row], None))], measuring=True)

    def _rows(self, number: int) -> Any:
        if not self._drawing.possible[number]:
            return []
        return self._index.rows_by_rule[number] if self._drawing.needs_match[number] else range(len(self._records))

    def pairs(self, number: int, count: int, tries: int | None = None) -> list[tuple[Any, Any]]:
        """Return up to ``count`` (original, counterfactual) pairs of a rule. A direction gives its sweep's two ends."""
        rng, rows, pairs = np.random.default_rng([self._seed, number]), self._rows(number), list[tuple[Any, Any]]()
        for place in rng.choice(len(rows), min(len(rows), tries or count * _TRIES_PER_EXAMPLE), replace=False):
            record, where = self._records[rows[place]], f"data row {self._row_numbers[rows[place]]}"
            if number in self._drawing.sweeps:
                values = self._drawing.sweeps[number].grid(SWEEP_POINTS).tolist()
                points, stretches = self._drawing.sweep(number, record, values, where)
                inside = [point for point, stretch in zip(points, stretches, strict=True) if stretch >= 0]
                pairs += [(inside[0], inside[-1])] if len(inside) > 1 else []
            elif (made := self._drawing.make(number, record, rng, where)) is not None:
                pairs.append((record, made.record))
            if len(pairs) == count:
                break
        return pairs

    def why_none(self, number: int) -> str:
        """Return why a rule has no counterfactuals."""
        if len(self._rows(number)):
            return "each was declined, changed nothing, or no longer matched the rule"
        return "no row matches the rule"
