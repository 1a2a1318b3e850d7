"""Exact confidence bounds on adherence."""

import math

import numpy as np
from scipy import special

from lightning_dfdl.rules.adherence import OBEYED, ROWS, Counts, Tally


def _clopper_pearson(hits: float, rows: int, miss: float) -> tuple[float, float]:
    low = special.betaincinv(hits, rows - hits + 1, miss / 2) if hits else 0.0
    high = special.betaincinv(hits + 1, rows - hits, 1 - miss / 2) if hits < rows else 1.0
    return float(low), float(high)


def rows_needed(bar: float, confidence: float) -> int | None:
    """Return how many independent rows without a breach bring the lower bound to ``bar``. None can bring it to 1.

    >>> rows_needed(0.995, 0.95)
    736
    """
    return math.ceil(math.log((1 - confidence) / 2) / math.log(bar)) if 0 < bar < 1 else None


def interval(tally: Tally, counts: Counts, number: int, confidence: float, distinct: int) -> tuple[float, float]:
    """Return a two-sided interval that holds a rule's true adherence with at least this confidence.

    A soft rule's adherence, 1 - TV, is the sum over its concepts of min(stated, frequency). That rises with each
    frequency, so Clopper-Pearson bounds on them, with Bonferroni's correction, bound it.

    A repeated input is no new evidence, so the observed shares count as seen on only ``distinct`` rows.
    """
    own = tally.of_rule(counts, number)
    rows = round(own[ROWS])
    if rows == 0:
        return math.nan, math.nan
    soft = [(stated[stated > 0], seen[stated > 0]) for stated, seen in tally.distributions(counts, number)]
    hard = len(tally.terms[number]) > len(tally.soft[number])
    miss = (1 - confidence) / (hard + sum(len(stated) for stated, _ in soft))
    pieces = [_clopper_pearson(min(own[OBEYED], rows) * distinct / rows, distinct, miss)] if hard else []
    for stated, seen in soft:
        frequencies = np.array([_clopper_pearson(hits * distinct / rows, distinct, miss) for hits in seen])
        pieces.append(np.minimum(stated[:, None], frequencies).sum(axis=0))
    low, high = np.min(pieces, axis=0)
    return float(low), float(high)
