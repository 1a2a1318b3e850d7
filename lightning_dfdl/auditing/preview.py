"""A few counterfactuals of each rule, for a person to look at."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_dfdl.drawing.choosing import Chooser, Pool
from lightning_dfdl.drawing.index import RowIndex
from lightning_dfdl.drawing.maker import Maker, Request, Tries
from lightning_dfdl.frames import Frame
from lightning_dfdl.rules.binding import named_rows
from lightning_dfdl.rules.draws import Draws
from lightning_dfdl.rules.predictions import Ints
from lightning_dfdl.rules.ruleset import RuleSet

_TRIES_PER_EXAMPLE = 20


class Sampler:
    """Makes counterfactuals of a table's rows as training does, but keeps those on which a higher level stands."""

    def __init__(self, rules: RuleSet, frame: Frame, row_numbers: Sequence[int], seed: int) -> None:
        self.frame, self._numbers, self._seed = frame, np.asarray(row_numbers), seed
        self._index = RowIndex.of_frame(rules, frame, row_numbers)
        self.maker = Maker(Chooser(rules, [Pool(self._index, lambda row: (frame.record(row),))], measuring=True))

    def _rows(self, rule_index: int) -> Ints:
        chooser = self.maker.chooser
        rows = self._index.rows_by_rule[rule_index] if chooser.needs_match[rule_index] else np.arange(len(self.frame))
        return rows if chooser.possible[rule_index] else rows[:0]

    def made(self, rule_index: int, count: int) -> tuple[Frame, Tries]:
        """Return up to ``count`` rows, and a rule's counterfactuals of them."""
        rows, rng = self._rows(rule_index), np.random.default_rng([self._seed, rule_index])
        rows = rng.choice(rows, min(len(rows), count), replace=False)
        frame, draws = self.frame.take(rows), Draws.of_rows(rows, self._seed, rule_index)
        request = Request(frame, np.full(len(rows), rule_index), draws, named_rows("data", self._numbers[rows]))
        return frame, self.maker.make(request, precedence=False)

    def pairs(self, rule_index: int, count: int) -> list[tuple[Any, Any]]:
        """Return up to ``count`` (original, counterfactual) pairs of a rule. A direction gives its sweep's two ends."""
        frame, tries = self.made(rule_index, count * _TRIES_PER_EXAMPLE)
        each = {row: np.flatnonzero(tries.rows == row) for row in np.unique(tries.rows)[:count].tolist()}
        sweeps = self.maker.sweeping[rule_index]
        return [
            (tries.frame.record(own[0]) if sweeps else frame.record(row), tries.frame.record(own[-1]))
            for row, own in each.items()
        ]

    def why_none(self, rule_index: int) -> str:
        """Return why a rule has no counterfactuals."""
        if len(self._rows(rule_index)):
            return "each was declined, changed nothing, or no longer matched the rule"
        return "no row matches the rule"
