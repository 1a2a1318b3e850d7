"""Counting how often a batch's outputs obey each rule. A row counts once, by the share of its positions that obey."""

import numpy as np

from lightning_dfdl.core.batch import RuleBatch
from lightning_dfdl.core.flat import flattened, on_real_rows
from lightning_dfdl.core.hardest import pairing
from lightning_dfdl.core.labels import matched_rows
from lightning_dfdl.measuring import shares, worst_pairs
from lightning_dfdl.rules.adherence import Tally
from lightning_dfdl.rules.predictions import Bools, Floats, Predictions
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.rules.targets import dense


def counts_of(tally: Tally, made: RuleBatch, after: Predictions, before: Predictions | None = None) -> Floats:
    """Return the counts of a batch's entries."""
    flat = flattened(made)
    rows, rules = flat.made.rows, flat.made.rules
    weights = shares(flat.owners[rows] * len(tally.terms) + rules)
    earlier = None if before is None else before.take(flat.before)
    after = after.take(flat.after)._replace(cells={name: own[:, 0] for name, own in flat.made.cells.items()})
    return np.asarray(tally.count(after, rows, rules, earlier, weights))


def counts_of_tries(
    tally: Tally, made: RuleBatch, tries: list[Predictions], real: Predictions, sweeps: Bools, kept: Bools
) -> Floats:
    """Count the ``kept`` entries on their first try or, for a sweep, on the worst pair of each position."""
    assert made.stretches is not None
    sweeping, stretches, everywhere = sweeps[made.rules], made.stretches, np.ones(made.size, dtype=np.int64)

    def on_try(attempt: int, entries: Bools) -> RuleBatch:
        return pairing(made, everywhere * len(tries), everywhere * attempt, kept & entries)

    counts, points = counts_of(tally, on_try(0, ~sweeping), tries[0], real), []
    if not (kept & sweeping).any():
        return counts
    for attempt, said in enumerate(tries):
        flat = flattened(on_try(attempt, sweeping & (stretches[made.rows, attempt] >= 0)))
        owners, places, lines = (values[flat.made.rows] for values in (flat.owners, flat.places, flat.after))
        points.append((flat.made.rules, owners, places, stretches[owners, attempt], *said.take(lines)[:3]))
    rules, owners, places, segments, on, scores, valid = map(np.concatenate, zip(*points, strict=True))
    for rule in np.unique(rules).tolist():
        own = rules == rule
        said = Predictions(on[own], scores[own], valid[own], real.kind)
        first, second = worst_pairs(tally.terms[rule], said, (places * made.size + owners)[own], segments[own])
        entries = np.arange(len(second)), np.full(len(second), rule)
        counts += tally.count(said.take(second), *entries, said.take(first), shares(owners[own][second]))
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
