"""From predictions on real rows and on counterfactuals to the tables of an audit. It keeps only counts."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from lightning_dfdl.auditing.bounds import interval
from lightning_dfdl.auditing.coverage import label_counts
from lightning_dfdl.auditing.examples import WorstCases
from lightning_dfdl.auditing.guarding import GuardEffect
from lightning_dfdl.auditing.result import Audit
from lightning_dfdl.auditing.task import TaskFigures
from lightning_dfdl.errors import SetupError
from lightning_dfdl.rules.adherence import LABELS_ON, ROWS, Tally, measurable
from lightning_dfdl.rules.consequences import describe_all
from lightning_dfdl.rules.predictions import Ints, Predictions
from lightning_dfdl.rules.records import plain
from lightning_dfdl.rules.rule import parts
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.rules.targets import Targets
from lightning_dfdl.rules.terms import Term


def rows_at_once(space: OutputSpace) -> int:
    """Return how many rows to count together: enough to be quick, and few enough for a few megabytes of scores."""
    return min(max(2**19 // len(space.labels), 1), 1024)


class WorstTries(NamedTuple):
    """For some rows, the counterfactual that fares worst under one rule.

    Attributes:
        rows: The rows that they were made from.
        after: The predictions for them.
        before: Those for the inputs that they are compared with, where the rule or the examples need them.
        records: For each, the record that it is compared with, and its own.
        keys: For each row, a checksum of each of its tries.
    """

    rows: list[int]
    after: Predictions
    before: Predictions | None
    records: list[tuple[Any, Any]]
    keys: list[set[int]]


class _Counts:
    """The counts of one group of rows, or of all."""

    def __init__(self, tally: Tally, atoms: int, kind: Any) -> None:
        self.real, self.made, self.labels = np.stack([tally.zeros()] * 3).astype(kind)
        self.support, self.distinct, self.dropped = np.zeros((3, len(tally.terms)), dtype=np.int64)
        self.predicted = sparse.csr_array((len(tally.terms), atoms))


class Evidence:
    """All that an audit has seen.

    Attributes:
        stands_in: The rules that only resample. Drawing their real rows again would be no new evidence.
        overruled: For each rule, the rows on whose counterfactuals a higher level stood against it.
    """

    count_type: Any = np.int64

    def __init__(self, rules: RuleSet, rows: int, examples: int, guard: bool) -> None:
        self._rules, self._space, self._tally = rules, rules.compiled.space, Tally(rules)
        self._groups: defaultdict[str | None, _Counts] = defaultdict(
            lambda: _Counts(self._tally, len(self._space.atoms), self.count_type)
        )
        self._group_of: dict[int, str] = {}
        self._rows, self._scored = 0, True
        self._task, self.worst = TaskFigures(self._space, rows), WorstCases(rules, examples)
        if not isinstance(guard, bool):
            raise SetupError(f"guard is {guard!r}. Pass guard=True, which makes one from these rules.")
        self._guard = GuardEffect(rules, rows) if guard else None
        self.stands_in: set[int] = set()
        self.overruled = np.zeros(len(rules), dtype=np.int64)

    @property
    def reads_records(self) -> bool:
        """Whether ``add_real`` needs the records: for the guard, or for the examples."""
        return self._guard is not None or self.worst.count > 0

    def _by_group(self, rows: Sequence[int]) -> Iterator[tuple[_Counts, Ints]]:
        """Yield the counts of all rows and of each group among these, with the places of its rows."""
        yield self._groups[None], np.arange(len(rows))
        if self._group_of:
            names = np.array([self._group_of[row] for row in rows], dtype=object)
            yield from ((self._groups[name], np.flatnonzero(names == name)) for name in set(names))

    def add_real(
        self,
        rows: list[int],
        matched: list[list[int]],
        said: Predictions,
        targets: Targets,
        groups: Any,
        records: list[Any],
    ) -> None:
        """Count real rows, given the rules that stand on each, and each one's group if there are groups.

        ``records`` are those that were predicted, since a random transform gives others at each reading.
        """
        self._rows += len(rows)
        self._scored &= said.scored
        self._task.add(said, targets)
        if self._guard:
            self._guard.add(said, targets, records)
        if groups is not None:
            self._group_of.update(zip(rows, (str(plain(group)) for group in groups), strict=True))
        places = np.repeat(np.arange(len(rows)), list(map(len, matched)))
        numbers, on = np.fromiter(chain.from_iterable(matched), np.int64), sparse.csr_array(said.on)
        for counts, members in self._by_group(rows):
            own = np.isin(places, members)
            pairs = places[own], numbers[own]
            counts.real += self._tally.count(said, *pairs)
            counts.labels += label_counts(self._rules, self._tally, targets, *pairs)
            counts.support += np.bincount(pairs[1], minlength=len(self._rules))
            counts.predicted += sparse.csr_array((np.ones(own.sum()), pairs), (len(rows), len(self._rules))).T @ on
        for number in np.unique(numbers).tolist() if self.worst.count else ():
            if terms := measurable(self._tally.terms[number], scored=said.scored, paired=False):
                self._keep_rows(number, terms, places[numbers == number], rows, said, records)

    def _keep_rows(
        self, number: int, terms: tuple[Term, ...], own: Ints, rows: list[int], said: Predictions, records: list[Any]
    ) -> None:
        self.worst.add(number, terms, np.array(rows)[own], said.take(own), None, lambda n: (records[own[n]], None))

    def add_counterfactuals(self, number: int, found: Iterable[WorstTries]) -> None:
        """Count all of one rule's counterfactuals. A row is distinct if one of its tries was not seen before."""
        seen: defaultdict[_Counts, set[int]] = defaultdict(set)
        for rows, after, before, records, keys in found:
            scored = after.scored and (before is None or before.scored)
            self._scored &= scored
            if not (terms := measurable(self._tally.terms[number], scored=scored, paired=True)):
                continue
            for counts, places in self._by_group(rows):
                counts.made += self._tally.count(after, places, np.full(len(places), number), before)
                for place in places:
                    counts.distinct[number] += not keys[place] <= seen[counts]
                    seen[counts] |= keys[place]
            if self.worst.count:
                self.worst.add(number, terms, rows, after, before, records.__getitem__)

    def drop(self, number: int, row: int) -> None:
        """Count a row of which a rule made no counterfactual."""
        for counts, _ in self._by_group([row]):
            counts.dropped[number] += 1

    def audit(
        self, confidence: float, overruled: Ints, doubt: Callable[[tuple[Term, ...]], str | None] = lambda terms: None
    ) -> Audit:
        """Return the result, given on how many real rows each rule yields, and any doubt of the outputs' kind."""
        table = self._table(self._groups[None], confidence)
        table["overruled"], table["counterfactual_overruled"] = overruled, self.overruled
        table["unmeasured"] = [
            doubt(terms) or self._unmeasured(terms, made)
            for terms, made in zip(self._tally.terms, table["counterfactuals"], strict=True)
        ]
        if self._guard:
            if unknown := doubt(tuple(chain.from_iterable(self._tally.terms))):
                raise SetupError(f"The guard's effect cannot be measured. {unknown}")
            table["guard_changed"] = self._guard.by_rule()
        groups = {name: self._table(self._groups[name], confidence) for name in sorted(set(self._group_of.values()))}
        score_metrics, calibration = ({}, None) if doubt(()) else self._task.of_scores()
        return Audit(
            table=table,
            by_group=pd.concat(groups, names=["group"]).reset_index(0).reset_index(drop=True) if groups else None,
            examples=self.worst.frame() if self.worst.count else None,
            certified=None,
            metrics=self._task.metric(),
            rows=self._rows,
            confidence=confidence,
            rules_hash=self._rules.fingerprint,
            score_metrics=score_metrics,
            calibration=calibration,
            guarded=self._guard.figures() if self._guard else {},
        )

    def _unmeasured(self, terms: tuple[Term, ...], counterfactuals: int) -> str:
        if not self._scored and any(term.on_scores for term in terms):
            return "it reads probabilities, and the predictions are only labels"
        if not counterfactuals and any(term.paired for term in terms):
            return "it compares a row with its counterfactual, and none was predicted"
        return ""

    def _table(self, counts: _Counts, confidence: float) -> pd.DataFrame:
        rules, tally, each = self._rules, self._tally, range(len(self._rules))
        real, made, distinct = counts.real, counts.made.copy(), counts.distinct.copy()
        for number in self.stands_in:
            tally.of_rule(made, number)[:] = tally.of_rule(real, number)
            distinct[number] = tally.of_rule(real, number)[ROWS]

        def measures(prefix: str, own: Ints, sizes: Ints) -> dict[str, Any]:
            lower, upper = zip(*(interval(tally, own, n, confidence, int(sizes[n])) for n in each), strict=True)
            return {f"{prefix}adherence": tally.scores(own), f"{prefix}lower": lower, f"{prefix}upper": upper}

        table = {
            "rule": [rule.name for rule in rules],
            "then": [describe_all(parts(rule), self._space.regression) for rule in rules],
            "support": counts.support,
            "label_agreement": tally.scores(counts.labels),
            **measures("", real, real[tally.starts[:-1] + ROWS]),
            "counterfactuals": made[tally.starts[:-1] + ROWS].astype(np.int64),
            **measures("counterfactual_", made, distinct),
            "dropped": counts.dropped,
            "observed": [self._observed(counts, number) for number in each],
        }
        if rules.multilabel:  # switching every label on would score 100%
            rows, on = ((real + made)[tally.starts[:-1] + place] for place in (ROWS, LABELS_ON))
            table["labels_per_row"] = on / np.where(rows, rows, math.nan)
        return pd.DataFrame(table).assign(
            source=[rule.source for rule in rules],
            level=[rule.level for rule in rules],
            target=[float(rule.target or math.nan) for rule in rules],
            distinct=distinct,
        )

    def _observed(self, counts: _Counts, number: int) -> str:
        """Return the frequencies of the predictions on a rule's rows: of its own concepts, or of the commonest."""
        if not counts.support[number] or not self._space.atoms:
            return ""
        if soft := self._tally.soft[number]:
            names, hits = [*soft[0].names, "other"], next(self._tally.distributions(counts.real, number))[1]
            shown = [
                (name, count)
                for place, (name, count) in enumerate(zip(names, hits, strict=True), 1)
                if count or place < len(names)
            ]
        else:
            own = slice(*counts.predicted.indptr[number : number + 2])
            commonest = sorted(zip(-counts.predicted.data[own], counts.predicted.indices[own], strict=True))[:4]
            shown = [(self._space.atoms[atom], -count) for count, atom in commonest]
        return ", ".join(f"{name} {100 * count / counts.support[number]:.3g}%" for name, count in shown) or "none"
