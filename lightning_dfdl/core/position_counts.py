"""Counting, position by position, how often outputs obey each rule."""

import numpy as np
import pandas as pd

from lightning_dfdl.core.batch import RuleBatch
from lightning_dfdl.core.outputs import Scores
from lightning_dfdl.core.position_tries import candidates, pairing
from lightning_dfdl.core.positions import Flat, at, flattened
from lightning_dfdl.rules.adherence import OBEYED, ROWS, Tally
from lightning_dfdl.rules.predictions import Bools, Floats, Ints, Predictions
from lightning_dfdl.rules.terms import obeyed


def _predictions(scores: Scores, places: Ints) -> Predictions:
    return scores._replace(values=at(scores.values, places, tuple(scores.values.shape[1:-1]))).predictions()


def _counted(tally: Tally, flat: Flat, after: Predictions, before: Predictions | None) -> Floats:
    rows, rules = flat.made.rows, flat.made.rules
    _, entries, sizes = np.unique(flat.owners[rows] * len(tally.terms) + rules, return_inverse=True, return_counts=True)
    return np.asarray(tally.count(after, rows, rules, before, 1 / sizes[entries]))


def counted_by_position(tally: Tally, made: RuleBatch, after: Scores, before: Scores | None = None) -> Floats:
    """Return the counts of a batch's entries. A row counts once, by the share of its covered positions that obey."""
    flat = flattened(made)
    earlier = None if before is None else _predictions(before, flat.before)
    return _counted(tally, flat, _predictions(after, flat.after), earlier)


def counted_on_tries(
    tally: Tally, made: RuleBatch, tries: list[Scores], real: Scores, sweeps: Bools, kept: Bools
) -> Floats:
    """Count the ``kept`` entries on their first try. A position of a sweep obeys if it does so in every pair."""
    sweeping, each = sweeps[made.rules], np.ones(made.size, dtype=np.int64)
    counts = counted_by_position(tally, pairing(made, each * len(tries), each * 0, kept & ~sweeping), tries[0], real)
    seen: dict[int, list[tuple[Ints, Ints, Bools]]] = {}
    for first, second, rows in candidates(made, sweeps):
        if first < len(tries):
            flat = flattened(pairing(made, each * first, each * second, kept & sweeping & rows[made.rows]))
            after, before = _predictions(tries[second], flat.after), _predictions(tries[first], flat.before)
            for number in np.unique(flat.made.rules).tolist():
                own = flat.made.rows[flat.made.rules == number]
                obeys = obeyed(tally.terms[number], after.take(own), before.take(own))
                seen.setdefault(number, []).append((flat.owners[own], flat.places[own], obeys))
    for number, found in seen.items():
        owners, places, obeys = map(np.concatenate, zip(*found, strict=True))
        shares = pd.Series(obeys).groupby([owners, places]).all().groupby(level=0).mean()
        tally.of_rule(counts, number)[[ROWS, OBEYED]] += len(shares), shares.sum()
    return counts
