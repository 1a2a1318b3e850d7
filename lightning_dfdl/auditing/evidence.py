"""From predictions on real rows and on counterfactuals to the tables of an audit. It keeps only counts."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from lightning_dfdl.auditing.bounds import interval
from lightning_dfdl.auditing.branches import Branches
from lightning_dfdl.auditing.examples import Judged as Judged
from lightning_dfdl.auditing.examples import WorstCases
from lightning_dfdl.auditing.guarding import GuardEffect
from lightning_dfdl.auditing.result import Audit
from lightning_dfdl.auditing.subjects import Answers, Rows
from lightning_dfdl.auditing.task import TaskFigures
from lightning_dfdl.drawing.maker import Tries
from lightning_dfdl.errors import SetupError
from lightning_dfdl.frames import Frame
from lightning_dfdl.measuring import least_of_each, shares
from lightning_dfdl.rules.adherence import LABELS_ON, ROWS, Tally
from lightning_dfdl.rules.consequences import describe_all
from lightning_dfdl.rules.predictions import Floats, Ints
from lightning_dfdl.rules.rule import only_paired, parts, swept
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.rules.targets import Targets, as_predictions
from lightning_dfdl.rules.terms import Term

Doubt = Callable[[tuple[Term, ...]], str | None]  # of whether the outputs are logits or probabilities


def _unedited(frame: Frame, owners: Ints, line: int) -> tuple[Any, None]:
    return frame.record(owners[line]), None


class _Counts:
    """The counts of one group of rows, or of all.

    Attributes:
        sources: For each entry, the checksums of the rows that its counterfactuals were made from.
        results: Those of the counterfactuals themselves.
    """

    def __init__(self, tally: Tally, atoms: int) -> None:
        self.real, self.made, self.labels = np.zeros((3, len(tally.zeros())))
        self.support, self.dropped = np.zeros((2, len(tally.terms)))
        self.sources, self.results = defaultdict[int, list[Ints]](list), defaultdict[int, list[Ints]](list)
        self.predicted = sparse.csr_array((len(tally.terms), atoms))

    def distinct(self, entry: int) -> int:
        """Return how many independent pieces of evidence an entry's counterfactuals are, at most."""
        return min(len(np.unique(np.concatenate(own[entry] or [np.arange(0)]))) for own in (self.sources, self.results))


class Evidence:
    """All that an audit has seen of each rule, and of each branch.

    Args:
        rules: The rules.
        branches: Their entries.
        rows: How many real rows there are.
        examples: How many counterexamples to keep.
        guard: Whether to measure the guard's effect.
        guaranteed: The rules that the model proves, each with the reason.

    Attributes:
        stands_in: The rules that only resample. Drawing their real rows again would be no new evidence.
        not_measured: Why an entry's counterfactuals could show nothing.
        scored: Whether the predictions have scores, and are not only labels.
    """

    def __init__(
        self, rules: RuleSet, branches: Branches, rows: int, examples: int, guard: bool, guaranteed: Mapping[str, str]
    ) -> None:
        if not isinstance(guard, bool):
            raise SetupError(f"guard is {guard!r}. Pass guard=True, which makes one from these rules.")
        self._rules, self._space, self.branches = rules, rules.compiled.space, branches
        self._tally = Tally(rules, branches.rules)
        self._groups = defaultdict[str | None, _Counts](partial(_Counts, self._tally, len(self._space.atoms)))
        self._group_of, self._all_rows, self._rows = np.full(rows, None), rows, 0
        self._task: TaskFigures | None = None
        self._guard = GuardEffect(rules, rows) if guard else None
        self._overruled = np.zeros((2, len(branches.rules)), dtype=np.int64)
        self.guaranteed = {**(self._guard.guaranteed if self._guard else {}), **guaranteed}
        self.worst, self.scored = WorstCases(rules, examples), True
        self.stands_in: set[int] = set()
        self.not_measured: dict[int, str] = {}

    def _by_group(self, rows: Ints) -> Iterator[tuple[_Counts, Any]]:
        """Yield the counts of all rows and of each group, with which of these rows belong there."""
        yield self._groups[None], slice(None)
        names = self._group_of[rows]
        yield from ((self._groups[name], names == name) for name in set(names) - {None})

    def add_real(self, rows: Rows, answers: Answers, targets: Targets, groups: Sequence[str] | None) -> None:
        """Count real rows, given the label of each of their lines and each row's group."""
        said, by_position = answers.said, answers.marks is not None
        self._rows, self.scored = self._rows + len(rows.numbers), self.scored and said.scored
        self._task = self._task or TaskFigures(self._space, self._all_rows * len(said.on) // len(rows.numbers))
        self._task.add(said, targets)
        if self._guard:
            self._guard.add(said, targets, rows.frame)
        self._group_of[rows.numbers] = groups
        lines, entries = self._matches(rows, answers)
        weights = (
            shares(answers.owners[lines] * len(self.branches.rules) + entries) if by_position else np.ones(len(lines))
        )
        labels, on = as_predictions(self._space, targets)._replace(cells=said.cells), sparse.csr_array(said.on)
        for counts, own in self._by_group(rows.numbers[answers.owners[lines]]):
            line, entry, weight = lines[own], entries[own], weights[own]
            known = labels.valid[line]
            counts.real += self._tally.count(said, line, entry, None, weight)
            counts.labels += self._tally.count(labels, line[known], entry[known], None, weight[known])
            counts.support += np.bincount(entry, weight, len(counts.support))
            counts.predicted += sparse.csr_array((weight, (entry, line)), (len(counts.support), len(said.on))) @ on
        for rule_index in np.unique(entries[entries < len(self._rules)]).tolist() if self.worst.count else ():
            own = lines[entries == rule_index]
            owners = answers.owners[own]
            self.worst.add(
                rule_index,
                Judged(rows.numbers[owners], answers, own, None, partial(_unedited, rows.frame, owners)),
            )

    def _matches(self, rows: Rows, answers: Answers) -> tuple[Ints, Ints]:
        """Return each pair of a line and an entry that speaks of it."""
        if answers.marks is None:
            lines, entries = np.nonzero(rows.standing)
        else:
            covered = {n: answers.covered(n) for n in np.flatnonzero(rows.standing.any(axis=0)).tolist()}
            lines = np.concatenate([np.arange(0), *covered.values()])
            entries = np.array(list(covered), dtype=np.int64).repeat(list(map(len, covered.values())))
        found = [(lines, entries)]
        for rule_index in self.branches:
            own = lines[entries == rule_index]
            for entry, meets in self.branches.met(rule_index, rows.frame) if len(own) else ():
                found.append((kept := own[meets[answers.owners[own]]], np.full(len(kept), entry)))
        lines, entries = map(np.concatenate, zip(*found, strict=True))
        return lines, entries

    def add_counterfactuals(self, entry: int, judged: Judged, rows: Rows, tries: Tries) -> None:
        """Count each row's worst. Those of a whole rule also count for the branches that they meet."""
        rule_index, owners = self.branches.rules[entry], judged.answers.owners[judged.lines]
        rule, said = self._rules[rule_index], judged.answers.said.take(judged.lines)
        sources = rows.frame.checksums()[tries.rows]
        results = tries.frame.checksums() + sources * self._rules.compiled.paired[rule_index]
        if swept(rule):  # rows that differ only in the field have the same sweep
            firsts = least_of_each(tries.rows, tries.attempts.astype(np.float64))
            sources = results = (results - sources)[firsts][np.unique(tries.rows, return_inverse=True)[1]]
        tested = rows.frame.take(tries.rows) if only_paired(rule) else tries.frame
        everywhere = np.ones(len(tries.rows), dtype=bool)
        for own_entry, meets in [
            (entry, everywhere),
            *(self.branches.met(rule_index, tested) if entry == rule_index else ()),
        ]:
            lines = np.flatnonzero(meets[owners])
            weights = shares(judged.rows[lines])
            for counts, own in self._by_group(judged.rows[lines]):
                counts.made += self._tally.count(
                    said, lines[own], np.full(len(lines[own]), own_entry), judged.before, weights[own]
                )
                counted = meets & np.isin(rows.numbers[tries.rows], judged.rows[lines[own]])
                counts.sources[own_entry].append(sources[counted])
                counts.results[own_entry].append(results[counted])
        if self.worst.count:
            self.worst.add(rule_index, judged)

    def add_unmade(self, entry: int, dropped: Ints, overruled: int) -> None:
        """Count the rows of which no counterfactual was made, and those on whose tries a higher level stood."""
        self._overruled[1, entry] += overruled
        for counts, own in self._by_group(dropped):
            counts.dropped[entry] += len(dropped[own])

    def dropped_all(self, rule_index: int) -> bool:
        """Return whether a rule's generator made nothing that counts, for no reason that lies elsewhere."""
        counts, entries = self._groups[None], [rule_index, *self.branches.of_rule(rule_index)]
        made = any(counts.sources[entry] for entry in entries) or self._overruled[1, entries].any()
        return bool(counts.dropped[entries].any() and not made)

    def audit(self, confidence: float, overruled: Ints, doubt: Doubt = lambda terms: None) -> Audit:
        """Return the result, given on how many real rows each rule yields."""
        assert self._task is not None
        count, table = len(self._rules), self._table(self._groups[None], confidence)
        self._overruled[0, :count] = overruled
        np.maximum.at(self._overruled[1], self.branches.rules[count:], self._overruled[1, count:])
        table["overruled"], table["counterfactual_overruled"] = self._overruled
        table["unmeasured"] = [
            doubt(terms)
            or self.not_measured.get(entry)
            or self.not_measured.get(rule_index)
            or self._unmeasured(terms, made)
            for entry, (rule_index, terms, made) in enumerate(
                zip(self.branches.rules, self._tally.terms, table["counterfactuals"], strict=True)
            )
        ]
        table["guaranteed"] = [self.guaranteed.get(name, "") for name in table["rule"]]
        table, branches = table[:count].copy(), table[count:].reset_index(drop=True)
        if self._guard:
            if unknown := doubt(tuple(chain.from_iterable(self._tally.terms))):
                raise SetupError(f"The guard's effect cannot be measured. {unknown}")
            table["guard_changed"] = self._guard.by_rule()
        groups = {
            name: self._table(self._groups[name], confidence)[:count] for name in sorted(set(self._group_of) - {None})
        }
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
            branches=branches if len(branches) else None,
        )

    def _unmeasured(self, terms: tuple[Term, ...], counterfactuals: int) -> str:
        if not self.scored and any(term.on_scores for term in terms):
            return "it reads probabilities, and the predictions are only labels"
        if not counterfactuals and any(term.paired for term in terms):
            return "it compares a row with its counterfactual, and none was predicted"
        return ""

    def _made(self, counts: _Counts) -> tuple[Floats, Ints, Floats]:
        """Return the counts on counterfactuals, how many are distinct, and how many were dropped."""
        tally, made, dropped = self._tally, counts.made.copy(), counts.dropped.copy()
        distinct = np.array([counts.distinct(entry) for entry in range(len(tally.terms))])
        for entry, rule_index in enumerate(self.branches.rules):
            if rule_index in self.stands_in:
                tally.of_rule(made, entry)[:] = tally.of_rule(counts.real, entry)
                distinct[entry] = round(tally.of_rule(made, entry)[ROWS])
        scores = np.nan_to_num(tally.scores(made), nan=np.inf)
        for rule_index in self.branches:
            if not tally.of_rule(made, rule_index)[ROWS]:  # each branch was drawn apart, from the same rows
                worst = min(self.branches.of_rule(rule_index), key=scores.__getitem__)
                tally.of_rule(made, rule_index)[:] = tally.of_rule(made, worst)
                distinct[rule_index], dropped[rule_index] = distinct[worst], max(dropped[[rule_index, worst]])
        return made, distinct, dropped

    def _table(self, counts: _Counts, confidence: float) -> pd.DataFrame:
        tally, rules = self._tally, [self._rules[rule_index] for rule_index in self.branches.rules]
        real, (made, distinct, dropped) = counts.real.round(6), self._made(counts)
        made = made.round(6)

        def measures(prefix: str, own: Floats, sizes: Ints) -> dict[str, Any]:
            lower, upper = zip(
                *(interval(tally, own, n, confidence, size) for n, size in enumerate(sizes)), strict=True
            )
            return {f"{prefix}adherence": tally.scores(own), f"{prefix}lower": lower, f"{prefix}upper": upper}

        table = {
            "rule": [rule.name for rule in rules],
            "then": [describe_all(parts(rule), self._space.regression) for rule in rules],
            "support": _whole(counts.support),
            "label_agreement": tally.scores(counts.labels.round(6)),
            **measures("", real, _whole(real[tally.starts[:-1] + ROWS])),
            "counterfactuals": _whole(made[tally.starts[:-1] + ROWS]),
            **measures("counterfactual_", made, distinct),
            "dropped": _whole(dropped),
            "observed": [self._observed(counts, entry) for entry in range(len(rules))],
        }
        if self._rules.multilabel:  # switching every label on would score 100%
            rows, on = ((real + made)[tally.starts[:-1] + place] for place in (ROWS, LABELS_ON))
            table["labels_per_row"] = on / np.where(rows, rows, math.nan)
        return pd.DataFrame(table).assign(
            source=[rule.source for rule in rules],
            level=[rule.level for rule in rules],
            target=[float(rule.target or math.nan) for rule in rules],
            distinct=distinct,
            when=self.branches.words,
        )

    def _observed(self, counts: _Counts, entry: int) -> str:
        """Return the frequencies of the predictions on a rule's rows: of its own concepts, or of the commonest."""
        if not counts.support[entry] or not self._space.atoms:
            return ""
        if soft := self._tally.soft[entry]:
            names, hits = [*soft[0].names, "other"], next(self._tally.distributions(counts.real.round(6), entry))[1]
            shown = [(name, count) for name, count in zip(names, hits, strict=True)][: None if hits[-1] > 1e-4 else -1]
        else:
            own = slice(*counts.predicted.indptr[entry : entry + 2])
            commonest = sorted(zip(-counts.predicted.data[own], counts.predicted.indices[own], strict=True))[:4]
            shown = [(self._space.atoms[atom], -count) for count, atom in commonest]
        return ", ".join(f"{name} {100 * count / counts.support[entry]:.3g}%" for name, count in shown) or "none"


def _whole(counts: Floats) -> Ints:
    return np.rint(counts).astype(np.int64)
