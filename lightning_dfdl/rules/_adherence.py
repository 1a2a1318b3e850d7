"""Counting how often predictions obey each rule. Counts add up over batches and ranks; scores come from the sums."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lightning_dfdl.rules._outputs import Bools, Floats, Ints
from lightning_dfdl.rules.consequences import Distribution, Never, Unchanged
from lightning_dfdl.rules.rule import parts
from lightning_dfdl.rules.ruleset import RuleSet

ROWS, OBEYED, LABELS_ON, OBSERVED = range(4)


class Demands(NamedTuple):
    """One rule's consequences as masks over the atoms."""

    some_of: list[Bools]
    none_of: Bools
    unchanged: bool
    soft: list[tuple[Distribution, Bools]]

    def obeyed_by(self, on: Bools, original: Bools | None = None) -> Bools:
        """Return which predictions meet all of the demands that a single row can meet."""
        obeys = ~(on & self.none_of).any(axis=1)
        for mask in self.some_of:
            obeys &= (on & mask).any(axis=1)
        if self.unchanged and original is not None:
            obeys &= (on == original).all(axis=1)
        return np.asarray(obeys)


def demands_of(rules: RuleSet, number: int) -> Demands:
    """Compile a rule. A soft rule over independent labels asks only that one supported label is on."""
    space = rules._space
    some_of, none_of, soft = [], np.zeros(len(space.atoms), dtype=bool), []
    for part in parts(rules[number]):
        if isinstance(part, Never):
            none_of |= space.atoms_of(part.concepts)
        elif isinstance(part, Distribution) and not space.multilabel:
            soft.append((part, np.stack([space.atoms_of([name]) for name in part.concepts])))
        elif isinstance(part, Distribution):
            some_of.append(space.atoms_of(n for n, p in zip(part.concepts, part.probabilities, strict=True) if p))
        elif not isinstance(part, Unchanged):
            some_of.append(space.atoms_of(part.concepts))
    return Demands(some_of, none_of, Unchanged() in parts(rules[number]), soft)


class Tally:
    """The layout of one flat vector of counts: per rule, its rows, those that obey, labels on, and soft concepts."""

    def __init__(self, rules: RuleSet) -> None:
        self.demands = [demands_of(rules, number) for number in range(len(rules))]
        widths = [OBSERVED + sum(len(masks) for _, masks in demands.soft) for demands in self.demands]
        self.starts = np.cumsum([0, *widths])

    def zeros(self) -> Ints:
        """Return the counts of no data."""
        return np.zeros(self.starts[-1], dtype=np.int64)

    def of_rule(self, counts: Ints, number: int) -> Ints:
        """Return a view of one rule's counts."""
        return counts[self.starts[number] : self.starts[number + 1]]

    def count(self, on: Bools, valid: Bools, rows: Ints, numbers: Ints, original: Bools | None = None) -> Ints:
        """Count prediction ``on[rows[i]]`` against rule ``numbers[i]``.

        ``original`` holds the predictions for the rows that counterfactuals were made from. Without it, a rule that
        is only ``Unchanged`` has no data.
        """
        counts, order = self.zeros(), np.argsort(numbers, kind="stable")
        present, firsts = np.unique(numbers[order], return_index=True)
        for number, chosen in zip(present, np.split(rows[order], firsts[1:]), strict=False):
            demands, predicted = self.demands[number], on[chosen]
            if original is None and not (demands.some_of or demands.soft or demands.none_of.any()):
                continue
            obeys = demands.obeyed_by(predicted, None if original is None else original[chosen])
            obeys &= valid[chosen]  # a NaN output must not pass for obeying a Never
            observed = [_first_hits(predicted, masks) for _, masks in demands.soft]
            self.of_rule(counts, number)[:] = np.hstack([len(chosen), obeys.sum(), predicted.sum(), *observed])
        return counts

    def distributions(self, counts: Ints, number: int) -> Iterator[tuple[Floats, Ints]]:
        """Yield each soft consequence's stated probabilities and observed counts, with a last entry for the rest."""
        own, start = self.of_rule(counts, number), OBSERVED
        for part, masks in self.demands[number].soft:
            observed = own[start : start + len(masks)]
            yield np.append(part.probabilities, 0.0), np.append(observed, own[ROWS] - observed.sum())
            start += len(masks)

    def scores(self, counts: Ints) -> Floats:
        """Return each rule's adherence, or NaN for no data. A list of consequences scores as its weakest."""
        rows = counts[self.starts[:-1] + ROWS]
        scores = np.where(rows > 0, counts[self.starts[:-1] + OBEYED] / np.maximum(rows, 1), np.nan)
        for number in np.flatnonzero(rows):
            for stated, observed in self.distributions(counts, int(number)):
                scores[number] = min(scores[number], np.minimum(stated, observed / rows[number]).sum())  # 1 - TV
        return scores


def _first_hits(predicted: Bools, masks: Bools) -> Ints:
    """Count the rows in each concept. A value in two overlapping bins counts once, for the first."""
    hits = predicted @ masks.T
    return np.bincount(hits.argmax(axis=1)[hits.any(axis=1)], minlength=len(masks))


def overall(scores: Floats) -> float:
    """Return the mean over the rules that have data, or NaN when none has."""
    measured = scores[~np.isnan(scores)]
    return float(measured.mean()) if len(measured) else float("nan")
