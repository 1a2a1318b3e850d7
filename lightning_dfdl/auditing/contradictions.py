"""Rules that no prediction can obey together: on real rows, on counterfactuals, and on rows that could yet come."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import combinations, islice, product
from typing import Any, NamedTuple

import numpy as np

from lightning_dfdl.auditing.coverage import Clashes
from lightning_dfdl.auditing.preview import Sampler
from lightning_dfdl.errors import DFDLWarning, RuleError
from lightning_dfdl.rules import Always, Rule, RuleSet, Satisfy
from lightning_dfdl.rules.matchers import And, fields_of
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
        for first, second in _at_most(combinations(groups, 2)):
            if self._clash(first, second):
                yield from ((min(pair), max(pair)) for pair in product(groups[first], groups[second]))

    def on_rows(self, records: Sequence[Any], row_numbers: Sequence[int]) -> list[Contradiction]:
        """Return the pairs that meet on real rows, most often first."""
        matched = zip(records, row_numbers, strict=True)
        counts: Counter[tuple[int, int]] = Counter()
        for numbers, rows in Counter(tuple(self._compiled.matches(row, f"data row {n}")) for row, n in matched).items():
            counts.update(dict.fromkeys(_at_most(self._pairs(self._clashes.among(numbers))), rows))
        rules = self._rules
        return [Contradiction(rules[a], rules[b], count, len(records), False) for (a, b), count in counts.most_common()]

    def on_counterfactuals(self, sampler: Sampler) -> list[Contradiction]:
        """Return the rules that stand against another's counterfactuals, in a sample of them, most often first."""
        found, each = [], min(COUNTERFACTUALS_PER_RULE, max(COUNTERFACTUALS_IN_ALL // len(self._rules), 1))
        for number, rule in enumerate(self._rules):
            pairs = [] if rule.counterfactual is None else sampler.pairs(number, each, tries=each)
            counts = Counter(other for old, new in pairs for other in self._against(number, old, new))
            found += [
                Contradiction(rule, self._rules[other], count, len(pairs), True) for other, count in counts.items()
            ]
        return sorted(found, key=lambda pair: -pair.met / pair.total)

    def _against(self, number: int, old: Any, new: Any) -> set[int]:
        after = self._compiled.matches(new, f"a counterfactual of rule {self._rules[number].name!r}")
        found = {other for other in after if self._clash(number, other)}
        if any(isinstance(term, SameDecision | Steady) for term in self._compiled.terms[number]):
            before = self._compiled.matches(old)
            for first, second in product(set(before) - set(after), set(after) - set(before)):
                found |= {first, second} if self._clash(first, second) else set()
        return found - {number}

    def foreseeable(self) -> Iterator[tuple[Rule, Rule, dict[Any, Any] | None]]:
        """Yield pairs that clash, and whose conditions can hold at once, with values that show it if there are any.

        It needs no data.
        """
        for first, second in _at_most(self._pairs(range(len(self._rules)))):
            one, other = self._rules[first], self._rules[second]
            whens = tuple(rule.when for rule in (one, other) if type(rule.when) is not Always)
            if whens and can_satisfy(And(whens)):
                if (values := example_of(And(whens))) is not None:
                    yield one, other, values
            elif len(whens) < 2 or whens[0] == whens[1]:
                yield one, other, None


def _at_most(pairs: Iterator[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    yield from islice(pairs, PAIRS_TRIED)
    if next(pairs, None) is not None:
        message = f"The search for conflicts stopped after {PAIRS_TRIED:,} pairs of rules, so there may be more."
        warnings.warn(message, DFDLWarning, stacklevel=2)


def example_of(when: Any) -> dict[Any, Any] | None:
    """Return values that satisfy a condition on fields, or ``None`` if none were found."""
    satisfy, rng = Satisfy(when), np.random.default_rng(0)
    for start in (None, 1.0, "something else"):
        with suppress(RuleError):  # the start is of another kind than the field
            if (found := satisfy(dict.fromkeys(fields_of(when) or (), start), rng)) is not None:
                return dict(found)
    return None
