"""Noticing that rules which are drawn only for matching training rows leave most of a pool unused."""

import numpy as np

from lightning_dfdl.drawing.choosing import Chooser
from lightning_dfdl.drawing.index import RowIndex
from lightning_dfdl.rules.predictions import Bools
from lightning_dfdl.rules.rule import only_paired
from lightning_dfdl.rules.ruleset import RuleSet


def unused_pool(rules: RuleSet, chooser: Chooser, training: RowIndex, pool: RowIndex) -> str | None:
    """Return a warning if drawing those rules for every row would at least double the use of the pool."""
    limited = np.array([rule.level != "hint" and not only_paired(rule) for rule in rules])
    limited &= chooser.resamples & chooser.needs_match & chooser.drawable

    def rows_of(index: RowIndex, which: Bools) -> int:
        rows, numbers = index.pairs()
        return len(np.unique(rows[which[numbers]]))

    matching, drawing = rows_of(pool, limited), rows_of(training, limited)
    reachable = rows_of(pool, limited & (training.support > 0))
    if 2 * reachable >= matching and 2 * drawing >= min(matching, len(training)):
        return None
    return (
        f"Most of the unlabelled pool goes unused. A rule is drawn only for the training rows that match it, "
        f"{drawing:,} of {len(training):,} here, so an epoch uses at most {min(drawing, reachable):,} of the "
        f"{matching:,} unlabelled rows that rules match. Give the rules applies_to='all', or level='hint'."
    )
