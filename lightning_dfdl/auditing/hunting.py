"""Looking for the counterfactual of each row, or the pair of points in its sweep, that breaks a rule most."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_dfdl.auditing.evidence import Evidence, WorstTries
from lightning_dfdl.auditing.examples import score_name, severity
from lightning_dfdl.auditing.preview import SWEEP_POINTS
from lightning_dfdl.data.drawing import without_lone_points
from lightning_dfdl.data.records import checksum
from lightning_dfdl.data.sources import Source, all_dropped
from lightning_dfdl.errors import DFDLWarning
from lightning_dfdl.reporting.terminal import progress_bar
from lightning_dfdl.rules.adherence import measurable
from lightning_dfdl.rules.counterfactuals import Counterfactual, RowRandom
from lightning_dfdl.rules.predictions import Bools, Floats, Ints, Predictions
from lightning_dfdl.rules.terms import Trend

ROWS_WORTH_A_BAR = 2_000


def batches(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    """Yield lists of up to ``size`` items."""
    items = iter(items)
    while batch := list(islice(items, max(size, 1))):
        yield batch


def worst_pair(rising: Floats, stretches: Ints) -> tuple[int, int]:
    """Return the earlier and the later point of one stretch between which a score falls most. Junk falls furthest."""
    with np.errstate(invalid="ignore"):
        falls = np.nan_to_num(rising[:, None] - rising, nan=np.inf, posinf=np.inf)
    falls[~np.triu(stretches[:, None] == stretches, 1)] = -np.inf
    return divmod(int(falls.argmax()), len(rising))


class Tries(NamedTuple):
    """One row's counterfactuals under one rule. Those of a sweep have their field's values, and their stretches."""

    row: int
    sample: Any
    record: Any
    made: list[Counterfactual]
    values: Any = None
    stretches: Any = None


class Hunt:
    """Makes each rule's counterfactuals, has them predicted, and hands each row's worst to the evidence.

    Args:
        source: The data.
        predict: From any number of samples to their predictions.
        size: About how many samples to hold at once.
        evidence: Where the findings go.
        hardest: The tries of each row.
        seed: Fixes the rows and their tries.
    """

    def __init__(
        self,
        source: Source,
        predict: Callable[[list[Any]], Any],
        size: int,
        evidence: Evidence,
        hardest: int,
        seed: int,
    ) -> None:
        self._source, self._maker, self._compiled = source, source.counterfactuals, source.rules.compiled
        self._predict, self._size, self._evidence, self._hardest, self._seed = predict, size, evidence, hardest, seed
        self._random = RowRandom(seed)
        self._grids = {number: sweep.grid(SWEEP_POINTS) for number, sweep in self._maker.sweeps.items()}
        self._curves: list[pd.DataFrame] = []

    def run(self, present: Bools, limit: int) -> pd.DataFrame | None:
        """Try up to ``limit`` of the rows that are present under each rule. Return the curves of the sweeps."""
        source, maker, chosen, lost = self._source, self._maker, {}, list[str]()
        assert source.index is not None
        for number, paired in enumerate(self._compiled.paired if limit else ()):
            if maker.resamples[number] and not paired:
                self._evidence.stands_in.add(number)
            elif maker.possible[number]:
                rows = source.index.rows_by_rule[number] if maker.needs_match[number] else np.arange(len(present))
                rows, rng = rows[present[rows]], np.random.default_rng([self._seed, number])
                chosen[number] = np.sort(rng.choice(rows, min(limit, len(rows)), replace=False)).tolist()
        total = sum(map(len, chosen.values()))
        with progress_bar(enabled=total >= ROWS_WORTH_A_BAR) as bar:
            task = bar.add_task("Predicting counterfactuals", total=total)
            for number, own in chosen.items():
                self._measure(number, own, lost)
                bar.advance(task, len(own))
        if lost:
            warnings.warn(all_dropped(lost, "it is not measured"), DFDLWarning, stacklevel=3)
        return pd.concat(self._curves, ignore_index=True) if self._curves else None

    def _measure(self, number: int, rows: list[int], lost: list[str]) -> None:
        self._evidence.add_counterfactuals(number, self._worst(number, rows, lost))

    def _tries(self, number: int, row: int) -> Tries:
        sample, rng, where = self._source.dataset[row], self._random.at(0, row, number), f"audited row {row}"
        record, values, stretches = self._source.record(row, sample), None, None
        if self._maker.needs_match[number] and number not in self._source.matches(row, record):
            return Tries(row, sample, record, [])  # a random transform has taken this reading out of the rule's rows
        if number in self._grids:
            values = self._grids[number]
            if self._hardest > 1:  # evenly spaced, and shifted anew for each row, so that no dip can hide from all
                more = self._maker.sweeps[number].drawn(self._hardest + 2, rng.random(1), np.ones(1))
                values = np.union1d(values, more)
            points, found = self._maker.sweep(number, record, values.tolist(), where)
            stretches, overruled = without_lone_points(np.array([found]))[0], max(found) > 0
            made = [Counterfactual(point) for point, stretch in zip(points, stretches, strict=True) if stretch >= 0]
            values, stretches = values[stretches >= 0], stretches[stretches >= 0]
        else:
            target = self._source.samples.target(sample) if self._maker.reads_target[number] else None
            tries = [new for _ in range(self._hardest) if (new := self._maker.make(number, record, rng, where, target))]
            made, overruled = [new for new in tries if not new.overruled], any(new.overruled for new in tries)
        self._evidence.overruled[number] += overruled
        if not (made or overruled):
            self._evidence.drop(number, row)
        return Tries(row, sample, record, made, values, stretches)

    def _worst(self, number: int, rows: list[int], lost: list[str]) -> Iterator[WorstTries]:
        usable = (tries for row in rows if (tries := self._tries(number, row)).made)
        swept: list[tuple[float, Floats, Floats]] = []
        empty = bool(rows)
        for group in batches(usable, self._size // (self._hardest + len(self._grids.get(number, ())))):
            made = [new for tries in group for new in tries.made]
            samples = [tries.sample for tries in group for _ in tries.made]
            said, empty = self._predict(self._source.with_counterfactuals(samples, made)), False
            places = np.split(np.arange(len(made)), np.cumsum([len(tries.made) for tries in group])[:-1])
            records = [new.record for new in made]
            if number in self._grids:
                yield self._of_sweeps(number, group, said, places, records, swept)
            else:
                yield self._of_edits(number, group, said, places, records)
        if empty and not self._evidence.overruled[number]:
            lost.append(self._source.rules[number].name)
        if swept:
            self._curves.append(self._curve(number, swept))

    def _of_edits(
        self, number: int, group: list[Tries], said: Predictions, places: list[Ints], records: list[Any]
    ) -> WorstTries:
        terms = measurable(self._compiled.terms[number], scored=said.scored, paired=True)
        paired = any(term.paired for term in terms)
        before = self._predict([tries.sample for tries in group]) if paired or self._evidence.worst.count else None
        owners = np.repeat(np.arange(len(group)), list(map(len, places)))
        found = severity(self._compiled.space, terms, said, None if before is None else before.take(owners))
        worst = [own[found[own].argmax()] for own in places]
        starts = [checksum(tries.record) if paired else 0 for tries in group]
        return WorstTries(
            [tries.row for tries in group],
            said.take(worst),
            before,
            [(tries.record, records[place]) for tries, place in zip(group, worst, strict=True)],
            [{checksum(records[place], start) for place in own} for own, start in zip(places, starts, strict=True)],
        )

    def _of_sweeps(
        self,
        number: int,
        group: list[Tries],
        said: Predictions,
        places: list[Ints],
        records: list[Any],
        swept: list[tuple[float, Floats, Floats]],
    ) -> WorstTries:
        terms = [term for term in self._compiled.terms[number] if isinstance(term, Trend)]
        scores, pairs = [np.where(said.valid, said.mass(term.atoms), np.nan) for term in terms], []
        for tries, own in zip(group, places, strict=True):
            options = []
            for term, score in zip(terms, scores, strict=True):
                first, second = own[list(worst_pair(term.sign * score[own], tries.stretches))]
                fall = term.sign * (score[first] - score[second]) - term.within
                options.append((np.nan_to_num(fall, nan=np.inf), first, second))
            pairs.append(max(options)[1:])
            if said.scored:
                swept.append((options[0][0], tries.values, scores[0][own]))
        firsts, seconds = map(list, zip(*pairs, strict=True))
        return WorstTries(
            [tries.row for tries in group],
            said.take(seconds),
            said.take(firsts),
            [(records[first], records[second]) for first, second in pairs],
            [{checksum(records[own[0]])} for own in places],
        )

    def _curve(self, number: int, swept: list[tuple[float, Floats, Floats]]) -> pd.DataFrame:
        """Return the mean score at each point that all sweeps share, and the sweep of the row that falls most."""
        _, values, scores = zip(*swept, strict=True)
        every = pd.Series(np.concatenate(scores), np.concatenate(values))
        _, *worst = max(swept, key=lambda sweep: sweep[0])
        lines = {
            "mean": every[every.index.isin(self._grids[number])].groupby(level=0).mean(),
            "worst row": pd.Series(worst[1], worst[0]),
        }
        term: Any = self._compiled.terms[number][0]
        return (
            pd.concat(lines, names=["line", "value"])
            .reset_index(name="score")
            .assign(
                rule=self._source.rules[number].name,
                field=str(self._maker.sweeps[number].field),
                score_of=score_name(self._compiled.space, term.atoms),
            )[["rule", "field", "score_of", "line", "value", "score"]]
        )
