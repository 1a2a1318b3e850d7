"""Counting how often a batch's outputs obey each rule. A row counts once, by the share of its positions that obey."""

import numpy as np
import pandas as pd

from lightning_dfdl.core.batch import RuleBatch
from lightning_dfdl.core.flat import flattened, on_real_rows
from lightning_dfdl.core.hardest import candidates, pairing
from lightning_dfdl.core.labels import matched_rows
from lightning_dfdl.rules.adherence import OBEYED, ROWS, Tally
from lightning_dfdl.rules.predictions import Bools, Floats, Ints, Predictions
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.rules.targets import dense
from lightning_dfdl.rules.terms import obeyed


def counts_of(tally: Tally, made: RuleBatch, after: Predictions, before: Predictions | None = None) -> Floats:
    """Return the counts of a batch's entries."""
    flat = flattened(made)
    rows, rules = flat.made.rows, flat.made.rules
    _, entries, sizes = np.unique(flat.owners[rows] * len(tally.terms) + rules, return_inverse=True, return_counts=True)
    earlier = None if before is None else before.take(flat.before)
    return np.asarray(tally.count(after.take(flat.after), rows, rules, earlier, 1 / sizes[entries]))


def counts_of_tries(
    tally: Tally, made: RuleBatch, tries: list[Predictions], real: Predictions, sweeps: Bools, kept: Bools
) -> Floats:
    """Count the ``kept`` entries on their first try. A position of a sweep obeys if it does so in every pair."""
    sweeping, each = sweeps[made.rules], np.ones(made.size, dtype=np.int64)
    counts = counts_of(tally, pairing(made, each * len(tries), each * 0, kept & ~sweeping), tries[0], real)
    pairs: list[tuple[Ints, Ints, Ints, Predictions, Predictions]] = []
    for first, second, rows in candidates(made, sweeps):
        if first < len(tries):
            flat = flattened(pairing(made, each * first, each * second, kept & sweeping & rows[made.rows]))
            covered = flat.made.rows
            sides = tries[second].take(flat.after[covered]), tries[first].take(flat.before[covered])
            pairs.append((flat.made.rules, flat.owners[covered], flat.places[covered], *sides))
    if not pairs:
        return counts
    *entries, afters, befores = zip(*pairs, strict=True)
    (rules, owners, places), after, before = map(np.concatenate, entries), _joined(afters), _joined(befores)
    for rule in np.unique(rules).tolist():
        own = rules == rule
        obeys = pd.Series(obeyed(tally.terms[rule], after.take(own), before.take(own)))
        shares = obeys.groupby([owners[own], places[own]]).all().groupby(level=0).mean()
        tally.of_rule(counts, rule)[[ROWS, OBEYED]] += len(shares), shares.sum()  # type: ignore[arg-type]
    return counts


def other_rows(made: RuleBatch, real: Predictions, space: OutputSpace, speaking: Bools, rows: int) -> Floats:
    """Return (3, labels) sums over the first rows, where none of some rules matches: their count, scores and labels."""
    flat = flattened(on_real_rows(made))
    if flat.made.targets is None:
        return np.zeros((3, 1))
    kept = (flat.owners < rows) & ~matched_rows(made, speaking)[flat.after]
    scores, labels = real.scores[flat.after[kept]], dense(space, flat.made.targets[kept])
    known = np.isfinite(scores + labels)
    return np.asarray(np.stack([known, np.where(known, scores, 0), np.where(known, labels, 0)]).sum(axis=1))


def _joined(parts: tuple[Predictions, ...]) -> Predictions:
    on, scores, valid = (np.concatenate([part[field] for part in parts]) for field in range(3))
    return Predictions(on, scores, valid, parts[0].kind)
