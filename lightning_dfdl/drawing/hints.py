"""Drawing hints: those that the training labels do not silence, where they win the vote, from the whole pool."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_dfdl.drawing.choosing import NO_RULE, Chooser, Pool, picked
from lightning_dfdl.rules.compiled import CompiledRules
from lightning_dfdl.rules.draws import Draws
from lightning_dfdl.rules.hints import LabelReader, Weighing, looked_up_in, weigh
from lightning_dfdl.rules.predictions import Bools, Floats, Ints
from lightning_dfdl.rules.ruleset import RuleSet

if TYPE_CHECKING:
    import pandas as pd

Matches = tuple[Ints, Ints]  # rows, and the rule that each one matches
_REMEMBERED = 100_000
_TIE = 1e-9


class Vote:
    """Settles conflicts among hints. One stands unless a hint that it conflicts with has more votes on its side.

    Attributes:
        sides: For each rule, the first rule that demands the same.
    """

    def __init__(self, compiled: CompiledRules, votes: dict[int, float]) -> None:
        firsts: dict[Any, int] = {}
        self.sides = [firsts.setdefault(terms, number) for number, terms in enumerate(compiled.terms)]
        self._compiled, self._votes = compiled, votes
        self._agree: dict[tuple[int, int], bool] = {}
        self._winners: dict[tuple[int, ...], frozenset[int]] = {}

    def _agrees(self, first: int, second: int) -> bool:
        if (first, second) not in self._agree:
            self._agree[first, second] = first == second or self._compiled.agree([first, second])
        return self._agree[first, second]

    def winners(self, matched: Sequence[int]) -> frozenset[int]:
        """Return the hints that win or tie among the rules that one record matches.

        A hint that has a ``where`` meets the others position by position, in ``winners_at``.
        """
        if placed := self._compiled.placed:
            whole = self.winners_at([number for number in matched if number not in placed])
            return whole | {number for number in matched if number in placed and number in self._votes}
        return self.winners_at(matched)

    def winners_at(self, matched: Sequence[int]) -> frozenset[int]:
        """As ``winners``, for the rules that cover one position."""
        voters = tuple(number for number in matched if number in self._votes)
        if voters not in self._winners:
            if len(self._winners) > _REMEMBERED:
                self._winners.clear()
            cast: dict[int, float] = defaultdict(float)
            for number in voters:
                cast[self.sides[number]] += self._votes[number]
            backing = {side: sum(cast[other] for other in cast if self._agrees(side, other)) for side in cast}
            won = {
                side
                for side in cast
                if all(self._agrees(side, other) or backing[other] <= backing[side] + _TIE for other in cast)
            }
            self._winners[voters] = frozenset(number for number in voters if self.sides[number] in won)
        return self._winners[voters]


def _weighed(
    rules: RuleSet, pools: Sequence[Pool], labels_of: LabelReader | None
) -> tuple[Weighing, list[list[Matches]]]:
    """Return the hints' weighing, and each pool's matches: first those without a label, then those that agree."""
    matches, none = [pool.index.pairs() for pool in pools], np.zeros(0, dtype=np.int64)
    if labels_of is None:
        return weigh(rules, looked_up_in(none), none, none), [matches]
    of_hints = rules.compiled.hints[matches[0][1]]
    rows, numbers = (column[of_hints] for column in matches[0])
    weighing = weigh(rules, labels_of, rows, numbers)
    open_rows, agreeing = ((rows[which], numbers[which]) for which in (~weighing.bears, weighing.agrees))
    return weighing, [[open_rows, *matches[1:]], [agreeing, *[(none, none)] * len(matches[1:])]]


class WithHints(Chooser):
    """Draws from a rule set that holds hints, for training.

    All hints together take one turn beside the other rules. A row that both could serve goes to either at even odds
    and counts double, so that hints neither weaken the other rules nor are weakened by them.

    A hint without a generator resamples rows that have no label. Only if it has none does it take labelled rows, and
    then those that agree with it.

    Args:
        rules: The rules.
        pools: As for ``Chooser``.
        labels_of: Returns the labels of some matches in the first pool. ``None`` if no pool has any, as for a stream.

    Attributes:
        weighing: What the training labels say of the hints.
        heard: The hints that are not silenced.
    """

    def __init__(self, rules: RuleSet, pools: Sequence[Pool], labels_of: LabelReader | None) -> None:
        super().__init__(rules, pools)
        weighing, candidates = _weighed(rules, pools, labels_of)
        self.weighing = weighing
        hints, silenced = [n for n, rule in enumerate(rules) if rule.level == "hint"], set(weighing.refuted)
        self.heard = [number for number in hints if number not in silenced]
        self.riders = [n for n in self.riders if n not in silenced or rules[n].level != "hint"]
        votes = weighing.votes
        self._vote = Vote(rules.compiled, {number: float(votes[number]) for number in self.heard})
        pooled = [n for n in self.heard if self.resamples[n] and self.drawable[n] and not self.tests_original[n]]
        self._won: dict[int, Ints] = {}
        shares = weighing.precision - weighing.chance
        for group in candidates:
            for number, (won, matches) in self._winning(pools, group, set(pooled) - self._won.keys()).items():
                self._won[number], shares[number] = won, shares[number] * len(won) / matches
        for number in pooled:
            self.possible[number], self.needs_match[number] = number in self._won, False
        self._outvoted = {n for n in pooled if self._pool_sizes[n] and n not in self._won}
        drawn = [n for n in self.heard if self.drawable[n] and self.possible[n]]
        sides = np.array(self._vote.sides)[drawn]
        shares[drawn] /= np.bincount(sides, shares[drawn])[sides] if drawn else 1.0
        self._shares = np.where(np.isin(np.arange(len(rules)), drawn), shares, 0.0)
        self.draws_hints = bool(drawn)
        self.drawable[hints] = False

    def _winning(self, pools: Sequence[Pool], group: Sequence[Matches], hints: set[int]) -> dict[int, tuple[Ints, int]]:
        """Return for each hint the (pool, row) pairs on which it stands, and the number of its matches."""
        won, matches = defaultdict(list), dict.fromkeys(hints, 0)
        for place, (pool, (rows, numbers)) in enumerate(zip(pools, group, strict=True)):
            wanted = np.isin(numbers, list(hints))
            for row, number in zip(rows[wanted].tolist(), numbers[wanted].tolist(), strict=True):
                matches[number] += 1
                if number in self._vote.winners(pool.index.rules_of(row)):
                    won[number].append((place, row))
        return {number: (np.array(pairs), matches[number]) for number, pairs in won.items()}

    def to_frame(self) -> "pd.DataFrame":
        """Return the hints' verdicts, and whether each is ``silenced``."""
        frame = self.weighing.to_frame()
        frame = frame.assign(silenced=~frame.index.isin(self.heard))
        return frame[frame["level"] == "hint"].drop(columns="level").reset_index(drop=True)

    def silence(self) -> str | None:
        """Return the message that names the silenced hints with their evidence, if there are any."""
        weighing = self.weighing
        silenced = sorted(weighing.refuted, key=lambda number: (weighing.sound[number], number))
        lines = [f"{self.rules[number].name!r}: {weighing.reason(number)}." for number in silenced]
        hints = sum(rule.level == "hint" for rule in self.rules)
        opening = f"The training labels silence {len(lines):,} of {hints:,} hints, which are not trained on."
        closing = "Correct such a hint or, if it is the labels that are wrong, give it level='should'."
        return "\n".join([opening, *lines, closing]) if lines else None

    def excused(self, number: int) -> bool:
        silenced = self.rules[number].level == "hint" and number not in self.heard
        return silenced or number in self._outvoted or super().excused(number)

    def _ever_drawn(self) -> Bools:
        return np.asarray(self.drawable | (self._shares > 0))

    def draw(self, matches: Bools | None, draws: Draws, odds: Floats | None) -> tuple[Ints, Floats | None]:
        other, hint = (
            super().draw(matches, draws, odds)[0],
            picked(matches, self.needs_match, self._shares, draws.uniform()),
        )
        could = picked(matches, self.needs_match, self.drawable.astype(np.float64), np.zeros(len(hint))) != NO_RULE
        keeps = (hint == NO_RULE) | ((other != NO_RULE) & (draws.uniform() < 0.5))
        return np.where(keeps, other, hint), 1.0 + (could & (hint != NO_RULE))

    def outvoted(self, rule_index: int, standing: Bools) -> Bools:
        compiled = self.rules.compiled
        generated = compiled.hints[rule_index] and rule_index not in self._won and not self.tests_original[rule_index]
        if not generated or rule_index in compiled.placed:
            return super().outvoted(rule_index, standing)
        return np.array([rule_index not in self._vote.winners(np.flatnonzero(row).tolist()) for row in standing], bool)

    def standing_at(self, matched: Sequence[int], where: str) -> list[int]:
        standing = super().standing_at(matched, where)
        winners = self._vote.winners_at(standing)
        return [n for n in standing if n in winners or self.rules[n].level != "hint" or self.tests_original[n]]

    def resampled(self, rule_index: int, share: float) -> tuple[Any, ...]:
        if rule_index not in self._won:
            return super().resampled(rule_index, share)
        pool, row = self._won[rule_index][int(share * len(self._won[rule_index]))].tolist()
        return self.pools[int(pool)].read(row)
