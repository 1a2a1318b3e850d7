"""What rules make of a data set, before any model."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from lightning_dfdl.drawing.index import RowIndex
from lightning_dfdl.errors import DataError
from lightning_dfdl.frames import Frame
from lightning_dfdl.frames.frame import as_rows
from lightning_dfdl.rules.adherence import Tally
from lightning_dfdl.rules.positions import check_whole_rows
from lightning_dfdl.rules.predictions import Ints
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.rules.targets import Targets, as_predictions, read_targets


def aligned(what: str, values: Any, rows: int, *, listed: bool = True) -> Any:
    """Return one value per row. They are ``listed`` so that they index by position."""
    values = as_rows(values) if listed else values
    if len(values) != rows:
        raise DataError(f"There are {len(values):,} {what} for {rows:,} rows. Give one for each, in the same order.")
    return values


def label_counts(
    rules: RuleSet, tally: Tally, targets: Targets, rows: Ints, numbers: Ints, frame: Frame | None = None
) -> Ints:
    """Judge the labels as a model's predictions are judged. Rows without a label do not count.

    Without the rows' ``frame``, neither does a rule whose bound reads a column.
    """
    compiled = rules.compiled
    labels = as_predictions(compiled.space, targets)._replace(cells={} if frame is None else compiled.cells(frame))
    known = labels.valid[rows] & (~compiled.reads_cells[numbers] | (frame is not None))
    return np.asarray(tally.count(labels, rows[known], numbers[known]))


class Clashes:
    """Which rules contradict each other. Rules that say the same are one kind, and each two kinds are tried once.

    Attributes:
        kinds: For each rule, the first that says the same.
    """

    def __init__(self, rules: RuleSet) -> None:
        firsts: dict[Any, int] = {}
        self._agree = rules.compiled.agree
        self.kinds = [firsts.setdefault(terms, number) for number, terms in enumerate(rules.compiled.terms)]
        self._agreeing: defaultdict[int, int] = defaultdict(int)  # for each kind, a bit for each other kind
        self._clashing: defaultdict[int, int] = defaultdict(int)

    def between(self, first: int, second: int) -> bool:
        """Return whether no prediction could obey two rules together."""
        one, other = self.kinds[first], self.kinds[second]
        if not (self._agreeing[one] | self._clashing[one]) >> other & 1:
            known = self._agreeing if self._agree([one, other]) else self._clashing
            known[one] |= 1 << other
            known[other] |= 1 << one
        return bool(self._clashing[one] >> other & 1)

    def among(self, matched: Sequence[int]) -> list[int]:
        """Return those of the rules that no prediction could obey together with one of the others."""
        kinds = sorted({self.kinds[number] for number in matched})
        if len(kinds) < 2:
            return []
        present = sum(1 << kind for kind in kinds)
        untried = [kind for kind in kinds if not self._clashing[kind] & present and present & ~self._agreeing[kind]]
        all_agree = bool(untried) and self._agree(kinds)
        for kind in untried:
            self._agreeing[kind] |= present if all_agree else 1 << kind
            while (left := present & ~self._agreeing[kind]) and not self._clashing[kind] & present:
                self.between(kind, left.bit_length() - 1)
        return [number for number in matched if self._clashing[self.kinds[number]] & present]

    def in_rows(self, index: RowIndex) -> Any:
        """Return a sparse (rows, rules) table of ``among`` for each row."""
        among = cache(self.among)
        found = [among(tuple(index.rules_of(row))) for row in range(len(index))]
        rules, starts = np.fromiter(chain.from_iterable(found), np.int64), np.cumsum([0, *map(len, found)])
        return sparse.csr_array((np.ones(len(rules), np.int64), rules, starts), (len(index), len(self.kinds)))


def coverage(
    rules: RuleSet, records: Any, targets: Any = None, *, row_numbers: Sequence[int] | None = None
) -> pd.DataFrame:
    """Return, per rule, the rows that it matches and three shares of all rows, and its agreement with the labels.

    ``coverage`` is the share that it matches; ``overlaps``, that another rule matches too; ``conflicts``, where no
    prediction could obey both. ``label_agreement`` is the adherence that the labels themselves would score.

    Args:
        rules: The rules.
        records: What the rules read: a list, a DataFrame or a Hugging Face data set.
        targets: (rows,) the true labels, if there are any.
        row_numbers: The records' rows in their file, for error messages.

    >>> from lightning_dfdl.rules import Contains, Rule
    >>> rules = RuleSet([Rule("prize", Contains("prize"), "spam")], labels=["ham", "spam"])
    >>> coverage(rules, ["a prize", "hello"], ["spam", "ham"])
        rule  support  coverage  overlaps  conflicts  label_agreement
    0  prize        1       0.5       0.0        0.0              1.0
    """
    check_whole_rows(rules, "coverage", "Use audit(model, loader, rules), whose table has the labels' agreement.")
    index = RowIndex.of_frame(rules, read := rules.compiled.conditions.frame(records), row_numbers, precedence=False)
    tally, (rows, matched) = Tally(rules), index.pairs()
    overlaps = np.bincount(matched[np.bincount(rows)[rows] > 1], minlength=len(rules))
    shares = {"coverage": index.support, "overlaps": overlaps, "conflicts": Clashes(rules).in_rows(index).sum(axis=0)}
    frame = pd.DataFrame({"rule": [rule.name for rule in rules], "support": index.support})
    frame = frame.assign(**{name: counts / len(index) for name, counts in shares.items()})
    if targets is not None:
        labels = read_targets(rules.compiled.space, aligned("targets", targets, len(index)))
        frame["label_agreement"] = tally.scores(label_counts(rules, tally, labels, rows, matched, read))
    return frame
