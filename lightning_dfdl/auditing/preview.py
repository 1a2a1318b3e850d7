"""A few counterfactuals of each rule, for a person to look at."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lightning_dfdl.auditing.coverage import index_of
from lightning_dfdl.rules.counterfactuals import Counterfactuals, Pool
from lightning_dfdl.rules.rule import Rule
from lightning_dfdl.rules.ruleset import RuleSet

_TRIES_PER_EXAMPLE = 20


def sample_counterfactuals(
    rules: RuleSet, records: Sequence[Any], row_numbers: Sequence[int], count: int, seed: int
) -> Iterator[tuple[Rule, list[tuple[Any, Any]], str]]:
    """Yield each rule with up to ``count`` (original, counterfactual) pairs, and the reason if there are none."""
    index = index_of(rules, records, row_numbers)
    drawing = Counterfactuals(rules, [Pool(index, lambda row: (records[row], None))], measuring=True)
    for number, rule in enumerate(rules):
        rng, pairs = np.random.default_rng([seed, number]), []
        rows = index.rows_by_rule[number] if drawing.needs_match[number] else np.arange(len(records))
        tried: Any = (
            rng.choice(rows, min(len(rows), count * _TRIES_PER_EXAMPLE), replace=False)
            if drawing.possible[number]
            else []
        )
        for row in tried:
            made = drawing.make(number, records[row], rng, f"data row {row_numbers[row]}")
            if made is not None:
                pairs.append((records[row], made.record))
            if len(pairs) == count:
                break
        yield (
            rule,
            pairs,
            "each was declined, changed nothing, or no longer matched the rule"
            if len(tried)
            else "no row matches the rule",
        )
