"""With few labels, rules that are drawn only for matching training rows would leave most of a pool unused."""

import numpy as np

from lightning_dfdl.drawing.choosing import Chooser
from lightning_dfdl.drawing.index import RowIndex
from lightning_dfdl.rules.predictions import Bools


def held_back(chooser: Chooser, training: RowIndex, pool: RowIndex) -> Bools:
    """Return the rules to draw for every row: those that resample the pool, if that at least doubles its use."""
    limited = chooser.resamples & chooser.needs_match & chooser.drawable & ~chooser.tests_original & (pool.support > 0)

    def rows_of(index: RowIndex, which: Bools) -> int:
        rows, rules = index.pairs()
        return len(np.unique(rows[which[rules]]))

    matching, drawing = rows_of(pool, limited), rows_of(training, limited)
    reachable = rows_of(pool, limited & (training.support > 0))
    return np.asarray(limited & (2 * reachable < matching or 2 * drawing < min(matching, len(training))))
