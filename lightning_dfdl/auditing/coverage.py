"""What rules make of a data set, before any model."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from lightning_dfdl.errors import DataError
from lightning_dfdl.rules.adherence import Tally
from lightning_dfdl.rules.generators import as_rows
from lightning_dfdl.rules.index import RowIndex
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.rules.space import Floats, Ints
from lightning_dfdl.rules.targets import as_predictions, read_targets


def aligned(what: str, values: Any, rows: int) -> Any:
    """Return one value per row, by position."""
    values = as_rows(values)
    if len(values) != rows:
        raise DataError(f"There are {len(values):,} {what} for {rows:,} rows. Give one for each, in the same order.")
    return values


def index_of(
    rules: RuleSet, records: Sequence[Any], numbers: Sequence[int] | None = None, *, precedence: bool = True
) -> RowIndex:
    """Match a list of records. ``numbers`` are their rows in a file, for error messages."""
    if len(records) == 0:
        raise DataError("There are no rows. Give at least one.")
    by_number: Any = records if numbers is None else dict(zip(numbers, records, strict=True))
    return RowIndex(
        rules, by_number.__getitem__, range(len(records)) if numbers is None else numbers, "data", precedence=precedence
    )


def label_counts(rules: RuleSet, tally: Tally, targets: Floats, rows: Ints, numbers: Ints) -> Ints:
    """Judge the labels as a model's predictions are judged. Rows without a label do not count."""
    labels = as_predictions(rules.compiled.space, targets)
    return tally.count(labels, rows[labels.valid[rows]], numbers[labels.valid[rows]])


def coverage(
    rules: RuleSet, records: Any, targets: Any = None, *, row_numbers: Sequence[int] | None = None
) -> pd.DataFrame:
    """Return, per rule, the rows that it matches and three shares of all rows, and its agreement with the labels.

    ``coverage`` is the share that it matches; ``overlaps``, that another rule matches too; ``conflicts``, where no
    prediction could obey both. ``label_agreement`` is the adherence that the labels themselves would score.
    """
    records = as_rows(records)
    index, tally = index_of(rules, records, row_numbers, precedence=False), Tally(rules)
    overlaps, conflicts = np.zeros((2, len(rules)))
    clashes: dict[tuple[int, int], bool] = {}
    for matched, count in Counter(tuple(index.rules_of(row)) for row in range(len(index))).items():
        for first in matched if len(matched) > 1 else ():
            overlaps[first] += count
            for second in (other for other in matched if other != first):
                if (first, second) not in clashes:
                    clashes[first, second] = not rules.compiled.agree([first, second])
                if clashes[first, second]:
                    conflicts[first] += count
                    break
    shares = {"coverage": index.support, "overlaps": overlaps, "conflicts": conflicts}
    frame = pd.DataFrame({"rule": [rule.name for rule in rules], "support": index.support})
    frame = frame.assign(**{name: counts / len(index) for name, counts in shares.items()})
    if targets is not None:
        read = read_targets(rules.compiled.space, aligned("targets", targets, len(index)))
        frame["label_agreement"] = tally.scores(label_counts(rules, tally, read, *index.pairs()))
    return frame
