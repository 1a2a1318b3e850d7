"""Which rule each row of a training batch gets a counterfactual for."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_dfdl.drawing.index import RowIndex
from lightning_dfdl.rules.draws import Draws
from lightning_dfdl.rules.matchers import Always
from lightning_dfdl.rules.predictions import Bools, Floats, Ints
from lightning_dfdl.rules.rule import Rule, only_paired, swept
from lightning_dfdl.rules.ruleset import NOWHERE, RuleSet
from lightning_dfdl.rules.terms import Term, Wanted

NO_RULE = -1
UNEDITED_SHARE = 0.5  # of the training rows, where rules ride along. Otherwise those might never see a real row


class Pool(NamedTuple):
    """Records that can be resampled.

    Attributes:
        index: Their matches.
        read: Returns a row's record, its model inputs if it has them ready, and a target of one label a position.
        fixed: Whether a row reads the same each time, and so still matches what it did.
    """

    index: RowIndex  # type: ignore[assignment]
    read: Callable[[int], tuple[Any, ...]]
    fixed: bool = True


def _rides(rule: Rule, terms: Sequence[Term]) -> bool:
    relates = all(isinstance(term, Wanted) and term.given for term in terms)
    return relates and rule.counterfactual is None and type(rule.when) is Always


def picked(matches: Bools | None, needs_match: Bools, weights: Floats, shares: Floats) -> Ints:
    """Return a rule for each row, in proportion to ``weights``, or ``NO_RULE``. ``shares`` are uniform numbers."""
    anywhere = np.flatnonzero(~needs_match & (weights > 0))
    local = np.flatnonzero(needs_match & (weights > 0))
    edges = weights[anywhere].cumsum()
    if matches is None or not len(local):
        return (
            anywhere[edges.searchsorted(shares * edges[-1], side="right")]
            if len(edges)
            else np.full(len(shares), NO_RULE)
        )
    local = local[matches[:, local].any(axis=0)]
    own_edges = np.cumsum(matches[:, local] * weights[local], axis=1)
    own_total = own_edges[:, -1] if len(local) else 0.0
    at = shares * (own_total + edges[-1:].sum())
    own = np.append(local, NO_RULE)[(own_edges <= at[:, None]).sum(axis=1)]
    other = np.append(anywhere, NO_RULE)[edges.searchsorted(at - own_total, side="right")]
    return np.asarray(np.where(own != NO_RULE, own, other))


class Chooser:
    """Steps 2 and 3 of the paper's Algorithm 1: which rules can use a row, and drawing one of them.

    Attributes:
        resamples: Whether each rule takes other rows as its counterfactuals.
        possible: Whether each can make a counterfactual at all.
        needs_match: Whether each reaches only the rows that match it.
        riders: The rules that relate labels on every row. They are never drawn, since every row serves them all.
        drawable: Whether each rule can be drawn.
        draws_hints: Whether hints are drawn beside those, in a way of their own.
    """

    draws_hints = False

    def __init__(self, rules: RuleSet, pools: Sequence[Pool] = (), *, measuring: bool = False) -> None:
        self.rules, self.pools, self.measuring = rules, pools, measuring
        self.tests_original = np.array([only_paired(rule) for rule in rules])
        self.resamples = np.array([rule.counterfactual is None and not swept(rule) for rule in rules])
        self._pool_sizes = sum((pool.index.support for pool in pools), np.zeros(len(rules), np.int64))
        self.possible = ~self.resamples | (self._pool_sizes > 0)
        self.needs_match = self.tests_original | [rule.applies_to == "matching" for rule in rules]
        self.riders = [n for n, rule in enumerate(rules) if _rides(rule, rules.compiled.terms[n])]
        self.drawable: Bools = self.possible & ~np.isin(np.arange(len(rules)), self.riders)

    def reach(self, index: RowIndex) -> float:
        """Return the share of rows for which some rule can be drawn."""
        drawn = self._ever_drawn()
        if (drawn & ~self.needs_match).any():
            return 1.0
        rows, matched = index.pairs()
        return len(np.unique(rows[drawn[matched]])) / max(len(index), 1)

    def _ever_drawn(self) -> Bools:
        return self.drawable

    def draw(self, matches: Bools | None, draws: Draws, odds: Floats | None) -> tuple[Ints, Floats | None]:
        """Return a rule for each row, drawn in proportion to ``odds``, and how much each counts if not 1."""
        drawn = picked(
            matches, self.needs_match, np.where(self.drawable, 1.0 if odds is None else odds, 0.0), draws.uniform()
        )
        if self.riders and not self.measuring:
            drawn[draws.uniform() < UNEDITED_SHARE] = NO_RULE
        return drawn, None

    def excused(self, rule_index: int) -> bool:
        """Return whether a rule is left out of training on purpose."""
        return self.rules[rule_index].when is NOWHERE

    def resampled(self, rule_index: int, share: float) -> tuple[Any, ...]:
        """Return what ``Pool.read`` does for one of the rows that a rule matches."""
        place = int(share * self._pool_sizes[rule_index])
        for pool in self.pools:
            if place < len(rows := pool.index.rows_by_rule[rule_index]):
                return pool.read(int(rows[place]))
            place -= len(rows)
        return None, None

    def outvoted(self, rule_index: int, standing: Bools) -> Bools:
        """Return the rows of a rule's counterfactuals on which it loses a vote, given the rules that stand there."""
        return np.zeros(len(standing), dtype=bool)

    def standing_at(self, matched: Sequence[int], where: str) -> list[int]:
        """Return those of the rules that cover one position which stand there."""
        return self.rules.compiled.standing_at(matched, where)
