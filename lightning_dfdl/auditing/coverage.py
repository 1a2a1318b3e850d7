"""What rules make of a data set, before any model."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from lightning_dfdl.errors import DataError
from lightning_dfdl.rules._adherence import Demands, Tally
from lightning_dfdl.rules._index import RowIndex
from lightning_dfdl.rules._outputs import Bools, Floats, Ints
from lightning_dfdl.rules.generators import as_rows
from lightning_dfdl.rules.ruleset import RuleSet


def aligned(what: str, values: Any, rows: int) -> Any:
    """Return one value per row, by position."""
    values = as_rows(values)
    if len(values) != rows:
        raise DataError(f"There are {len(values):,} {what} for {rows:,} rows. Give one for each, in the same order.")
    return values


def index_of(rules: RuleSet, records: Sequence[Any], numbers: Sequence[int] | None = None) -> RowIndex:
    """Match a list of records. ``numbers`` are their rows in a file, for error messages."""
    if len(records) == 0:
        raise DataError("There are no rows. Give at least one.")
    by_number: Any = records if numbers is None else dict(zip(numbers, records, strict=True))
    return RowIndex(rules, by_number.__getitem__, range(len(records)) if numbers is None else numbers, "data")


def label_counts(rules: RuleSet, tally: Tally, targets: Floats, rows: Ints, numbers: Ints) -> Ints:
    """Judge the labels as a model's predictions are judged. Rows without a label do not count."""
    known = np.asarray(~np.isnan(targets).all(axis=1))
    return tally.count(rules._space.labelled_as(targets), known, rows[known[rows]], numbers[known[rows]])


def _conflict(first: Demands, second: Demands, multilabel: bool) -> bool:
    if multilabel:
        pairs = ((first, second), (second, first))
        return any(not (mask & ~other.none_of).any() for one, other in pairs for mask in one.some_of)
    return not (_allowed(first) & _allowed(second)).any()


def _allowed(demands: Demands) -> Bools:
    supports = [masks[np.array(part.probabilities) > 0].any(axis=0) for part, masks in demands.soft]
    return np.asarray(np.logical_and.reduce([~demands.none_of, *demands.some_of, *supports]))


def coverage(
    rules: RuleSet, records: Any, targets: Any = None, *, row_numbers: Sequence[int] | None = None
) -> pd.DataFrame:
    """Return, per rule, the rows that it matches and three shares of all rows, and its agreement with the labels.

    ``coverage`` is the share that it matches; ``overlaps``, that another rule matches too; ``conflicts``, where no
    prediction could obey both. ``label_agreement`` is the adherence that the labels themselves would score.
    """
    records = as_rows(records)
    index, tally = index_of(rules, records, row_numbers), Tally(rules)
    overlaps, conflicts = np.zeros((2, len(rules)))
    clashes: dict[tuple[int, int], bool] = {}
    for matched, count in Counter(tuple(index.rules_of(row)) for row in range(len(index))).items():
        for first in matched if len(matched) > 1 else ():
            overlaps[first] += count
            for second in (other for other in matched if other != first):
                if (first, second) not in clashes:
                    clashes[first, second] = _conflict(tally.demands[first], tally.demands[second], rules.multilabel)
                if clashes[first, second]:
                    conflicts[first] += count
                    break
    shares = {"coverage": index.support, "overlaps": overlaps, "conflicts": conflicts}
    frame = pd.DataFrame({"rule": [rule.name for rule in rules], "support": index.support})
    frame = frame.assign(**{name: counts / len(index) for name, counts in shares.items()})
    if targets is not None:
        read = rules._space.read_targets(aligned("targets", targets, len(index)))
        frame["label_agreement"] = tally.scores(label_counts(rules, tally, read, *index.pairs()))
    return frame
