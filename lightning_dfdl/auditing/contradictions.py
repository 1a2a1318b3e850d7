"""Rules that no prediction can obey together: on real rows, on counterfactuals, and on rows that could yet come."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import combinations, islice, product
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from lightning_dfdl.auditing.coverage import Clashes
from lightning_dfdl.auditing.preview import Sampler
from lightning_dfdl.drawing.index import RowIndex, parts_of
from lightning_dfdl.errors import DFDLWarning, RuleError
from lightning_dfdl.frames import Frame, stacked
from lightning_dfdl.rules import Always, Rule, RuleSet, Satisfy
from lightning_dfdl.rules.binding import named_rows
from lightning_dfdl.rules.compiled import MUST
from lightning_dfdl.rules.matchers import And, fields_of
from lightning_dfdl.rules.predictions import Bools, Ints
from lightning_dfdl.rules.satisfying import can_satisfy
from lightning_dfdl.rules.terms import SameDecision, Steady

COUNTERFACTUALS_PER_RULE = 200
COUNTERFACTUALS_IN_ALL = 50_000
PAIRS_TRIED = 2_000


class Contradiction(NamedTuple):
    """Two rules that cannot both be obeyed on ``met`` of ``total`` inputs.

    Attributes:
        made: Whether the inputs are the first rule's counterfactuals. Otherwise they are the real rows.
    """

    first: Rule
    second: Rule
    met: int
    total: int
    made: bool


class Contradictions:
    """Finds the pairs of a rule set that contradict each other."""

    def __init__(self, rules: RuleSet) -> None:
        self._rules, self._compiled = rules, rules.compiled
        self._clashes = Clashes(rules)
        self._clash = self._clashes.between

    def impossible(self) -> list[Rule]:
        """Return the rules that no prediction obeys, even alone."""
        several = (number for number, terms in enumerate(self._compiled.terms) if len(terms) > 1)
        return [self._rules[number] for number in several if not self._compiled.agree([number])]

    def _pairs(self, numbers: Iterable[int]) -> Iterator[tuple[int, int]]:
        """Yield the pairs among some rules that clash, without trying those that demand the same."""
        groups: dict[int, list[int]] = {}
        for number in numbers:
            groups.setdefault(self._clashes.kinds[number], []).append(number)
        for first, second in at_most(combinations(groups, 2)):
            if self._clash(first, second):
                yield from ((min(pair), max(pair)) for pair in product(groups[first], groups[second]))

    def on_rows(self, frame: Frame, row_numbers: Sequence[int]) -> Iterator[Contradiction]:
        """Yield the pairs that meet on real rows, most often first."""
        clashing = self._clashes.in_rows(RowIndex.of_frame(self._rules, frame, row_numbers, precedence=False))
        met = sparse.triu(clashing.T @ clashing, 1).tocoo()
        for place in np.lexsort((met.col, met.row, -met.data)).tolist():
            if self._clash(first := int(met.row[place]), second := int(met.col[place])):
                yield Contradiction(self._rules[first], self._rules[second], int(met.data[place]), len(frame), False)

    def on_counterfactuals(self, sampler: Sampler) -> tuple[list[Contradiction], Frame]:
        """Return the rules that stand against another's counterfactuals, most often first, and that sample of them.

        Musts that conflict on one are an error, as they would be in training.
        """
        rules, each = self._rules, min(COUNTERFACTUALS_PER_RULE, max(COUNTERFACTUALS_IN_ALL // len(self._rules), 1))
        made = {n: sampler.made(n, each) for n, rule in enumerate(rules) if rule.counterfactual is not None}
        new = stacked([sampler.frame.take(np.arange(0)), *(tries.frame for _, tries in made.values())])
        owners = np.array(list(made), dtype=np.int64).repeat([len(tries.rows) for _, tries in made.values()])
        found, musts = [], np.array(self._compiled.ranks) == MUST
        for rows, part in parts_of(rules, new) if len(new) else ():
            named = partial(self._made_by, owners[rows])
            self._compiled.standing_in_rows(self._compiled.conditions.matches(part, named, musts), named)
        after = RowIndex.of_frame(rules, new, precedence=False) if len(new) else None
        for number, (old, tries) in made.items() if after else ():
            counts = self._against(number, old.take(tries.rows), after.of_rows(np.flatnonzero(owners == number)))  # type: ignore[union-attr]
            found += [
                Contradiction(rules[number], rules[n], count, len(tries.rows), True) for n, count in counts.items()
            ]
        return sorted(found, key=lambda pair: -pair.met / pair.total), new

    def _made_by(self, owners: Ints, row: int) -> str:
        return f"a counterfactual of rule {self._rules[owners[row]].name!r}"

    def _against(self, number: int, old: Frame, after: Bools) -> dict[int, int]:
        """Count, for each other rule, the counterfactuals on which it stands against this one."""
        against = np.zeros_like(after)
        clashing = [other for other in np.flatnonzero(after.any(axis=0)).tolist() if self._clash(number, other)]
        against[:, clashing] = after[:, clashing]
        if any(isinstance(term, SameDecision | Steady) for term in self._compiled.terms[number]):
            before = self._compiled.conditions.matches(old, named_rows("data"))
            left, entered = before & ~after, after & ~before
            for first, second in np.argwhere(left.T @ entered).tolist():
                if self._clash(first, second):
                    against[:, [first, second]] |= (left[:, first] & entered[:, second])[:, None]
        against[:, number] = False
        return {other: int(count) for other, count in enumerate(against.sum(axis=0)) if count}

    def foreseeable(self) -> Iterator[tuple[Rule, Rule, dict[Any, Any] | None]]:
        """Yield pairs that clash, and whose conditions can hold at once, with values that show it if there are any.

        It needs no data.
        """
        for first, second in at_most(self._pairs(range(len(self._rules)))):
            one, other = self._rules[first], self._rules[second]
            whens = tuple(rule.when for rule in (one, other) if type(rule.when) is not Always)
            if whens and can_satisfy(And(whens)):
                if (values := example_of(And(whens))) is not None:
                    yield one, other, values
            elif len(whens) < 2 or whens[0] == whens[1]:
                yield one, other, None


def at_most(pairs: Iterator[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    yield from islice(pairs, PAIRS_TRIED)
    if next(pairs, None) is not None:
        message = f"The search for conflicts stopped after {PAIRS_TRIED:,} pairs of rules, so there may be more."
        warnings.warn(message, DFDLWarning, stacklevel=2)


def example_of(when: Any, fields: Iterable[Any] | None = None) -> dict[Any, Any] | None:
    """Return values that satisfy a condition on fields, or ``None`` if none were found. ``fields`` may list more."""
    satisfy, rng = Satisfy(when), np.random.default_rng(0)
    for start in (None, 1.0, "something else"):
        with suppress(RuleError):  # the start is of another kind than the field
            if (found := satisfy(dict.fromkeys(fields or fields_of(when) or (), start), rng)) is not None:
                return dict(found)
    return None
