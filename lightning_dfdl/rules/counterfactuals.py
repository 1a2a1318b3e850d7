"""Drawing a rule for a row, and making that rule's counterfactual."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from lightning_dfdl.rules.generators import SetField, is_built_in
from lightning_dfdl.rules.index import RowIndex
from lightning_dfdl.rules.matchers import Always
from lightning_dfdl.rules.positions import Edited
from lightning_dfdl.rules.predictions import Floats
from lightning_dfdl.rules.records import copied, same
from lightning_dfdl.rules.rule import Rule, failure, holds, only_paired, reads_target, swept
from lightning_dfdl.rules.ruleset import NOWHERE, RuleSet
from lightning_dfdl.rules.sweeps import Sweep
from lightning_dfdl.rules.terms import Term, Wanted

NO_RULE = -1
UNEDITED_SHARE = 0.5  # of the training rows, where rules ride along. Otherwise those might never see a real row
_NO_CHOICE = np.random.default_rng(0)  # SetField asks for one, and has a single value to choose from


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
    """Records that can be resampled. ``read`` returns a row's record, and its model inputs if it has them ready.

    A target that has one label a position comes third.
    """

    index: RowIndex  # type: ignore[assignment]
    read: Callable[[int], tuple[Any, ...]]


class Counterfactual(NamedTuple):
    """A new record.

    Attributes:
        record: The record.
        inputs: Its model inputs, when it was resampled from a data set.
        overruled: Whether a higher level stands against its rule here, so that it is neither trained nor counted.
        target: Its own target, if its generator or its data set gave one.
        positions: As in ``Edited``.
        resampled: Whether it is another row, and no edit of this one.
    """

    record: Any
    inputs: Any = None
    overruled: bool = False
    target: Any = None
    positions: Any = None
    resampled: bool = False


def resampled(record: Any, inputs: Any, target: Any = None) -> Counterfactual:
    """Return a pool's row as a counterfactual."""
    return Counterfactual(record, inputs, target=target, resampled=True)


def _rides(rule: Rule, terms: Sequence[Term]) -> bool:
    relates = all(isinstance(term, Wanted) and term.given for term in terms)
    return relates and rule.counterfactual is None and type(rule.when) is Always


class Counterfactuals:
    """Steps 2 to 5 of the paper's Algorithm 1, with generators and sweeps beside resampling.

    Attributes:
        sweeps: The sweep of each direction rule that has a field, by the rule's number.
        possible: Whether each rule can make a counterfactual at all.
        needs_match: Whether each rule reaches only the rows that match it.
        riders: The rules that relate labels on every row. They are never drawn, since every row serves them all.
        drawable: Whether each rule can be drawn.
        draws_hints: Whether hints are drawn beside those, in a way of their own.
        reads_target: Whether each rule's generator takes the row's target.
    """

    draws_hints = False

    def __init__(self, rules: RuleSet, pools: Sequence[Pool] = (), *, measuring: bool = False) -> None:
        self._measuring = measuring
        self._rules, self._compiled = tuple(rules), rules.compiled
        self._built_in = [is_built_in(rule.counterfactual) for rule in rules]
        self.reads_target = [reads_target(rule.counterfactual) for rule in rules]
        self._tests_original = [only_paired(rule) for rule in rules]
        self.sweeps = {
            number: Sweep(rule, chain.from_iterable(pool.index.swept_values[direction.field] for pool in pools))
            for number, rule in enumerate(rules)
            if (direction := swept(rule))
        }
        self.resamples = [rule.counterfactual is None and n not in self.sweeps for n, rule in enumerate(rules)]
        self._pools = [(pool.index.rows_by_rule, pool.read) for pool in pools if any(self.resamples)]
        self._pool_sizes = sum((pool.index.support for pool in pools), np.zeros(len(rules), np.int64)).tolist()
        self.possible = [size > 0 or not again for again, size in zip(self.resamples, self._pool_sizes, strict=True)]
        self.needs_match = [
            rule.applies_to == "matching" or original
            for rule, original in zip(rules, self._tests_original, strict=True)
        ]
        self.riders = [n for n, rule in enumerate(rules) if _rides(rule, rules.compiled.terms[n])]
        self.riders_may_yield = rules.compiled.ranked and any(
            min(rules.compiled.ranks) < rules.compiled.ranks[n] for n in self.riders
        )
        self.drawable = list(self.possible)
        for number in self.riders:
            self.drawable[number] = False
        self._everywhere = [n for n in range(len(rules)) if self.drawable[n] and not self.needs_match[n]]

    def _local(self, matched: Sequence[int]) -> list[int]:
        return [number for number in matched if self.needs_match[number] and self.drawable[number]]

    def reach(self, index: RowIndex) -> float:
        """Return the share of rows for which some rule can be drawn."""
        if self._everywhere:
            return 1.0
        rows, numbers = index.pairs()
        return len(np.unique(rows[np.asarray(self.possible)[numbers]])) / max(len(index), 1)

    def draw(self, matched: Sequence[int], rng: np.random.Generator, odds: Floats | None = None) -> int:
        """Draw one applicable rule: in proportion to ``odds``, or uniformly and in a time that no rule adds to."""
        local = self._local(matched) if matched else []
        total = len(local) + len(self._everywhere)
        if total == 0 or (self.riders and not self._measuring and rng.random() < UNEDITED_SHARE):
            return NO_RULE
        if total > 1 and odds is not None:
            edges = odds[local + self._everywhere].cumsum()
            place = int(edges.searchsorted(rng.random() * edges[-1], side="right"))
        else:
            place = int(rng.random() * total) if total > 1 else 0
        return local[place] if place < len(local) else self._everywhere[place - len(local)]

    def excused(self, number: int) -> bool:
        """Return whether a rule is left out of training on purpose."""
        return self._rules[number].when is NOWHERE

    def weight(self, matched: Sequence[int]) -> float:
        """Return how much the counterfactual of a row that matches these rules counts."""
        return 1.0

    def make(
        self, number: int, record: Any, rng: np.random.Generator, where: str, target: Any = None
    ) -> Counterfactual | None:
        """Return the rule's counterfactual, or ``None`` if the generator declines or leaves the concept."""
        rule = self._rules[number]
        if rule.counterfactual is None:
            made = self._resample(number, rng)
        else:
            try:
                given = record if self._built_in[number] else copied(record)
                new = rule.counterfactual(given, rng, *([copied(target)] if self.reads_target[number] else ()))
            except Exception as error:
                raise failure(rule, "counterfactual generator", where, error) from error
            made = Counterfactual(new)
            if type(new) is Edited:
                made = Counterfactual(new.record, target=new.target, positions=new.positions)
        if made.record is None:
            return None
        if self._measuring and self._compiled.paired[number] and same(made.record, record):
            return None  # any model predicts a row as it predicts that very row
        made_from = f"the counterfactual that rule {rule.name!r} made of {where}"
        if not (self._tests_original[number] or holds(rule, made.record, made_from)):
            others = self._compiled.companions.get(number, ())
            return made if any(holds(self._rules[other], made.record, made_from) for other in others) else None
        if not self._compiled.ranked:
            return made
        after = self.standing(made.record, made_from)
        stands = self._tests_original[number] or number in after
        if stands and self._compiled.paired[number]:
            stands = self._compiled.pair_stands(number, self.standing(record, where), after, made_from)
        return made._replace(overruled=not stands)

    def sweep(self, number: int, record: Any, values: Sequence[float], where: str) -> tuple[list[Any], list[int]]:
        """Return the record with the rule's field at each of some sorted values, and each one's stretch.

        The direction holds between the points of one stretch. A new one starts where a higher level overrules it. A
        point that leaves the rule's concept is in stretch -1, which counts for nothing.
        """
        rule, sweep, made_from = self._rules[number], self.sweeps[number], f"a sweep of {where}"
        try:
            points = [SetField(sweep.field, int(v) if sweep.whole else float(v))(record, _NO_CHOICE) for v in values]
        except Exception as error:
            raise failure(rule, "direction", where, error) from error
        stretches, stretch, before = [], 0, None
        for point in points:
            inside = holds(rule, point, made_from)
            if inside and self._compiled.ranked:
                after = self.standing(point, made_from)
                stretch += before is not None and not self._compiled.pair_stands(number, before, after, made_from)
                before = after
            stretches.append(stretch if inside else -1)
        return points, stretches

    def standing(self, record: Any, where: str) -> list[int]:
        """Return the rules that a record matches, but for those that yield on it."""
        return self._compiled.standing(self._compiled.matches(record, where), where)

    def standing_at(self, matched: Sequence[int], where: str) -> list[int]:
        """Return those of the rules that cover one position which stand there."""
        return self._compiled.standing_at(matched, where)

    def _resample(self, number: int, rng: np.random.Generator) -> Counterfactual:
        place = int(rng.random() * self._pool_sizes[number])
        for rows_by_rule, read in self._pools:
            if place < len(rows_by_rule[number]):
                return resampled(*read(int(rows_by_rule[number][place])))
            place -= len(rows_by_rule[number])
        return Counterfactual(None)
