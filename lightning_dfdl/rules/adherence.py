"""Counting how often predictions obey each rule. Counts add up over batches and ranks; scores come from the sums."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_dfdl.rules.predictions import Bools, Floats, Ints, Predictions
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.rules.terms import Shares, Term, obeyed

Counts = NDArray[Any]  # whole numbers, or fractions where a row's positions share its count
ROWS, OBEYED, LABELS_ON, OBSERVED = range(4)
PARTS = 2**24  # of a row, whose positions share its one count. Not every device has float64, so sums cross in these


def measurable(terms: tuple[Term, ...], *, scored: bool, paired: bool) -> tuple[Term, ...]:
    """Return the terms that can be judged, given whether there are scores, and whether there are pairs."""
    return tuple(term for term in terms if (paired or not term.paired) and (scored or not term.on_scores))


class Tally:
    """The layout of one flat vector of counts: per rule, its rows, those that obey, labels on, and soft concepts.

    ``entries`` lists the rules to count, where some are counted more than once.
    """

    def __init__(self, rules: RuleSet, entries: Sequence[int] | None = None) -> None:
        self.terms = rules.compiled.terms if entries is None else [rules.compiled.terms[n] for n in entries]
        self.soft = [[term for term in terms if isinstance(term, Shares)] for terms in self.terms]
        self.starts = np.cumsum([0, *(OBSERVED + sum(len(term.sets) for term in soft) for soft in self.soft)])

    def zeros(self) -> Ints:
        """Return the counts of no data."""
        return np.zeros(self.starts[-1], dtype=np.int64)

    def of_rule(self, counts: Counts, number: int) -> Counts:
        """Return a view of one rule's counts."""
        return counts[self.starts[number] : self.starts[number + 1]]

    def count(
        self,
        after: Predictions,
        rows: Ints,
        numbers: Ints,
        before: Predictions | None = None,
        weights: Floats | None = None,
    ) -> Any:
        """Count the prediction of row ``rows[i]`` against rule ``numbers[i]``.

        ``before`` holds, row for row, the predictions that paired terms compare with. A rule of which no term can be
        judged, for want of pairs or of scores, has no data. With ``weights``, as when the positions of a row share its
        one count, the counts are fractions.
        """
        counts: Any = self.zeros() if weights is None else self.zeros() * 0.0
        order = np.argsort(numbers, kind="stable")
        present, firsts = np.unique(numbers[order], return_index=True)
        scored = after.scored and (before is None or before.scored)
        for number, entries in zip(present, np.split(order, firsts[1:]), strict=False):
            if terms := measurable(self.terms[number], scored=scored, paired=before is not None):
                predicted, own = after.take(chosen := rows[entries]), None if weights is None else weights[entries]
                obeys = obeyed(terms, predicted, None if before is None else before.take(chosen))
                observed = [_first_hits(predicted.on, term, own) for term in self.soft[number]]
                if own is None:
                    totals = [len(chosen), obeys.sum(), predicted.on.sum()]
                else:
                    totals = [own.sum(), own[obeys].sum(), own @ predicted.on.sum(axis=1)]
                self.of_rule(counts, number)[:] = np.hstack([*totals, *observed])
        return counts if weights is None else counts.round(9)

    def distributions(self, counts: Counts, number: int) -> Iterator[tuple[Floats, Counts]]:
        """Yield each soft consequence's stated probabilities and observed counts, with a last entry for the rest."""
        own, start = self.of_rule(counts, number), OBSERVED
        for term in self.soft[number]:
            observed = own[start : start + len(term.sets)]
            yield np.append(term.probabilities, 0.0), np.append(observed, own[ROWS] - observed.sum())
            start += len(term.sets)

    def scores(self, counts: Counts) -> Floats:
        """Return each rule's adherence, or NaN for no data. A list of consequences scores as its weakest."""
        rows = counts[self.starts[:-1] + ROWS]
        scores = np.where(rows > 0, counts[self.starts[:-1] + OBEYED] / np.maximum(rows, 1), np.nan)
        for number in np.flatnonzero(rows):
            for stated, observed in self.distributions(counts, int(number)):
                scores[number] = min(scores[number], np.minimum(stated, observed / rows[number]).sum())  # 1 - TV
        return scores


def _first_hits(on: Bools, term: Shares, weights: Floats | None) -> Any:
    """Count the rows in each concept. A value in two overlapping bins counts once, for the first."""
    hits = np.stack([on[:, atoms].any(axis=1) for atoms in term.sets], axis=1)
    some = hits.any(axis=1)
    return np.bincount(hits.argmax(axis=1)[some], None if weights is None else weights[some], len(term.sets))


def overall(scores: Floats) -> float:
    """Return the mean over the rules that have data, or NaN when none has."""
    measured = scores[~np.isnan(scores)]
    return float(measured.mean()) if len(measured) else float("nan")
