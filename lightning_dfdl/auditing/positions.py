"""Auditing a model with one answer a token, time step or pixel.

The positions of one row are not independent. So a row counts once, by the share of its covered positions that obey,
and the bounds are those for so many rows.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from lightning_dfdl.auditing.calling import Caller
from lightning_dfdl.auditing.evidence import Evidence
from lightning_dfdl.auditing.examples import severity
from lightning_dfdl.auditing.hunting import Hunt, Tries, batches
from lightning_dfdl.auditing.task import TaskFigures
from lightning_dfdl.core.containers import shallow
from lightning_dfdl.data.marking import Marked, Marker
from lightning_dfdl.data.records import checksum
from lightning_dfdl.data.sources import Source
from lightning_dfdl.rules.adherence import measurable
from lightning_dfdl.rules.predictions import Bools, Ints, Predictions
from lightning_dfdl.rules.records import plain
from lightning_dfdl.rules.targets import as_predictions

_RUNS_SHOWN = 12


def marked_positions(broken: Bools, covered: int) -> str:
    """Name the positions that break a rule: runs of tokens, or the box around some pixels, all counted from 0.

    >>> marked_positions(np.array([0, 1, 1, 0, 1], dtype=bool), covered=4)
    '3 of 4: 1-2, 4'
    """
    places = np.nonzero(broken)
    if broken.ndim == 1:
        runs = np.split(places[0], np.flatnonzero(np.diff(places[0]) > 1) + 1)
        named = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs]
        words = ", ".join(named[:_RUNS_SHOWN]) + ", ..." * (len(runs) > _RUNS_SHOWN)
    else:
        words = f"within [{', '.join(f'{axis.min()}:{axis.max() + 1}' for axis in places)}]"
    return f"{len(places[0]):,} of {covered:,}: {words}"


class PositionEvidence(Evidence):
    """Evidence whose counts are fractions of rows."""

    count_type = np.float64

    def _count(self, number: int, after: Predictions, before: Predictions | None = None) -> Any:
        size = len(after.on)
        return self._tally.count(after, np.arange(size), np.full(size, number), before, np.full(size, 1 / size))

    def add_row(self, row: int, record: Any, marked: Marked, said: Predictions, group: Any, rows: int) -> None:
        """Count one of so many real rows, given the predictions for all its positions."""
        marks, space = marked.marks, self._space
        if not self._rows:
            self._task = TaskFigures(space, rows * marks.live.size)
        self._rows, self._scored, labels = self._rows + 1, self._scored and said.scored, None
        if group is not None:
            self._group_of[row] = group
        if marks.target is not None:
            targets = marks.target.reshape(marks.live.size, *marks.target.shape[marks.live.ndim :])
            self._task.add(said.take(marks.live.ravel()), targets[marks.live.ravel()])
            labels = as_predictions(space, targets)
        for number, mask in marks.masks.items():
            if not len(places := np.flatnonzero(mask)):
                continue
            own = said.take(places)
            shares = sparse.csr_array((np.ones(1), ([number], [0])), (len(self._rules), 1)) @ own.on.mean(0)[None]
            for counts, _ in self._by_group([row]):
                counts.real += self._count(number, own)
                counts.labels += 0 if labels is None else self._count(number, labels.take(places))
                counts.support[number] += 1
                counts.predicted += sparse.csr_array(shares)
            self._keep(number, row, mask, own, None, (record, None))

    def add_try(self, number: int, row: int, found: "Judged", seen: defaultdict[Any, set[int]]) -> None:
        """Count a row's worst counterfactual. ``seen`` holds the checksums of the rule's earlier ones."""
        self._scored &= found.after.scored
        for counts, _ in self._by_group([row]):
            counts.made += self._count(number, found.after, found.before)
            counts.distinct[number] += not found.keys <= seen[counts]
            seen[counts] |= found.keys
        self._keep(number, row, found.mask, found.after, found.before, found.records)

    def _keep(
        self, number: int, row: int, mask: Bools, after: Predictions, before: Predictions | None, records: Any
    ) -> None:
        terms = measurable(self._tally.terms[number], scored=after.scored, paired=before is not None)
        if not (self.worst.count and terms):
            return
        found, broken = severity(self._space, terms, after, before), np.zeros_like(mask)
        broken[mask] = found > -np.inf
        if broken.any():
            worst = [int(found.argmax())]
            sides = after.take(worst), None if before is None else before.take(worst)
            words = {"positions": marked_positions(broken, len(found))}
            self.worst.add(number, terms, [row], *sides, lambda _: records, words)


class Judged(NamedTuple):
    """A counterfactual's predictions at the positions that a rule covers, beside those that they are compared with."""

    mask: Bools
    after: Predictions
    before: Predictions
    records: tuple[Any, Any]
    keys: set[int]


class PositionRun:
    """Predicts every position of some samples, in batches as the user's loader would build them."""

    def __init__(self, source: Source, collate: Callable[[list[Any]], Any], size: int, caller: Caller) -> None:
        self._source, self._collate, self._size, self._caller = source, collate, size, caller
        self.marker = Marker(source.rules, source.samples)

    def marked(self, samples: dict[int, Any]) -> list[Marked]:
        """Mark real rows, given by their numbers."""
        matched = [self._source.matches(row, self._source.record(row, sample)) for row, sample in samples.items()]
        return self.marker.of_rows(list(samples.values()), matched, [f"audited row {row}" for row in samples])

    def predict(self, rows: Sequence[Marked]) -> Iterator[Predictions]:
        """Yield each sample's predictions, one for each of its positions."""
        for some in batches(rows, self._size):
            batch = self._collate([shallow(row.sample) for row in some])
            layout = self.marker.layout(batch, some)
            said = self._caller(batch, layout.shape)
            yield from (said.take(layout.placed(n, np.arange(row.marks.live.size))) for n, row in enumerate(some))

    def on_real_rows(self, evidence: PositionEvidence, listed: Iterable[dict[int, Any]], group_of: Any) -> Bools:
        """Count batches of real rows, and return which rows the data set has."""
        present = np.zeros(len(self._source.dataset), dtype=bool)
        for samples in listed:
            marked = self.marked(samples)
            for (row, sample), own, said in zip(samples.items(), marked, self.predict(marked), strict=True):
                record = self._source.record(row, sample)
                group = group_of and str(plain(group_of(row, record)))
                evidence.add_row(row, record, own, said, group, len(present))
                present[row] = True
        return present


class PositionHunt(Hunt):
    """A row's worst try is the one in which the fewest positions obey. In a sweep, each position has its worst pair."""

    def __init__(
        self, source: Source, run: PositionRun, size: int, evidence: PositionEvidence, hardest: int, seed: int
    ) -> None:
        super().__init__(source, run.predict, size, evidence, hardest, seed)
        self._run, self._shares = run, evidence

    def _marked(self, number: int, tries: Tries) -> tuple[Tries, Marked, list[Marked]]:
        marker, (row,) = self._run.marker, self._run.marked({tries.row: tries.sample})
        samples, found = self._source.with_counterfactuals([tries.sample] * len(tries.made), tries.made), []
        for sample, made in zip(samples, tries.made, strict=True):
            matched = self._maker.standing(made.record, f"the counterfactual of {row.place}")
            found.append(
                marker.of_counterfactual(row, marker.with_target(row, sample, made, number), made, number, matched)
            )
        return tries, row, found

    def _measure(self, number: int, rows: list[int], lost: list[str]) -> None:
        marked = (self._marked(number, tries) for row in rows if (tries := self._tries(number, row)).made)
        usable = (own for own in marked if any(made.marks.of_rule(number).any() for made in own[2]))
        paired = self._compiled.paired[number]
        seen: defaultdict[Any, set[int]] = defaultdict(set)
        for group in batches(usable, self._size // (self._hardest + len(self._grids.get(number, ())))):
            said = self._run.predict([own for _, row, made in group for own in ([row] * paired + made)])
            for tries, _, made in group:
                original, own = next(said) if paired else None, [next(said) for _ in made]
                judge = self._of_sweep if number in self._grids else self._of_tries
                if found := judge(number, tries, made, own, original):
                    self._shares.add_try(number, tries.row, found, seen)
        if rows and not seen and not self._evidence.overruled[number]:
            lost.append(self._source.rules[number].name)

    def _severity(self, number: int, after: Predictions, before: Predictions) -> Any:
        terms = measurable(self._compiled.terms[number], scored=after.scored, paired=True)
        return severity(self._compiled.space, terms, after, before)

    def _of_tries(
        self, number: int, tries: Tries, made: list[Marked], said: list[Predictions], original: Any
    ) -> Judged:
        start = 0 if original is None else checksum(tries.record)
        keys, options = {checksum(new.record, start) for new in tries.made}, []
        for new, marked, own in zip(tries.made, made, said, strict=True):
            if len(places := np.flatnonzero(marked.marks.of_rule(number))):
                came_from, after = marked.marks.came_from, own.take(places)
                before = (
                    after
                    if original is None
                    else original.take(places if came_from is None else came_from.ravel()[places])
                )
                options.append(Judged(marked.marks.masks[number], after, before, (tries.record, new.record), keys))
        return max(options, key=lambda one: np.mean(self._severity(number, one.after, one.before) > -np.inf))

    def _of_sweep(
        self, number: int, tries: Tries, made: list[Marked], said: list[Predictions], _: Any
    ) -> Judged | None:
        size = len(said[0].on)
        worst, pairs = np.full(size, np.nan), np.zeros((2, size), dtype=np.int64)
        for first, second in combinations(range(len(made)), 2):
            if tries.stretches[first] == tries.stretches[second]:
                found = self._severity(number, said[second], said[first])
                worse = made[first].marks.of_rule(number) & made[second].marks.of_rule(number) & ~(found <= worst)
                worst[worse], pairs[:, worse] = found[worse], [[first], [second]]
        if not len(places := np.flatnonzero(covered := ~np.isnan(worst))):
            return None
        before, after = (_from_each(said, side[places], places) for side in pairs)
        first_record, second_record = (tries.made[point].record for point in pairs[:, places[worst[places].argmax()]])
        keys = {checksum(tries.made[0].record)}
        return Judged(covered.reshape(made[0].marks.live.shape), after, before, (first_record, second_record), keys)


def _from_each(said: Sequence[Predictions], points: Ints, places: Ints) -> Predictions:
    on, scores, valid = (np.stack([own[field] for own in said])[points, places] for field in range(3))
    return Predictions(on, scores, valid, said[0].kind)
