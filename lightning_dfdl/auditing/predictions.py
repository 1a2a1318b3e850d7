"""Auditing predictions that were made elsewhere, with no model at hand."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lightning_dfdl.auditing.bounds import check_confidence
from lightning_dfdl.auditing.coverage import aligned, index_of
from lightning_dfdl.auditing.evidence import Evidence, rows_at_once
from lightning_dfdl.auditing.result import Audit
from lightning_dfdl.errors import DataError
from lightning_dfdl.rules.generators import as_rows
from lightning_dfdl.rules.positions import as_array, check_whole_rows
from lightning_dfdl.rules.predictions import Predictions, shows_logits
from lightning_dfdl.rules.records import plain
from lightning_dfdl.rules.ruleset import RuleSet, check_rules
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.rules.targets import as_predictions, by_name, read_targets


def of_labels(labels: Sequence[Any], space: OutputSpace) -> Predictions:
    """Read predictions that are given as targets are. Only a regression's have scores."""
    read = read_targets(space, by_name(space, labels))
    if read.ndim == 1:
        return as_predictions(space, read)
    found = space.predictions(read, logits=False)
    return found if space.regression else space.decisions(found.on, found.valid)


def _numbers(values: Any) -> Any:
    """Return predictions as a (rows, width) array with NaN for a missing one, or ``None`` if they hold names."""
    if not isinstance(values, np.ndarray) or values.dtype == object:
        rows = [plain(value) for value in values]
        try:
            missing = np.full(np.shape(next((row for row in rows if row is not None), 0)), np.nan)
            values = np.array([missing if row is None else row for row in rows])
        except ValueError:
            return None
    return values.reshape(len(values), -1) if values.dtype.kind in "biuf" else None


def _reader(predictions: Any, parts: list[slice], space: OutputSpace) -> Callable[[slice], Predictions]:
    """Tell from all rows whether they are labels, probabilities or logits, and return a reader of some."""
    values: Any = None if space.regression else _numbers(predictions)
    if values is None or values.dtype.kind != "f" or not space.fits(values.shape[1]):
        return lambda part: of_labels(predictions[part], space)
    fractions = outside = False
    for part in parts:
        finite = values[part][np.isfinite(values[part])]
        fractions |= bool((finite % 1).any())
        outside |= shows_logits(finite)
    by_argmax = space.single and values.shape[1] > 1
    if not (fractions or by_argmax):  # whole numbers are labels
        return lambda part: of_labels(predictions[part], space)
    if outside and not space.declared and not (by_argmax and space.threshold == 0.5):
        raise DataError("The predictions leave [0, 1]. Give probabilities, or pass outputs='logits' to RuleSet.")
    logits = outside and space.outputs == "logits"
    return lambda part: space.predictions(values[part].astype(np.float64), logits=logits)


def audit_predictions(
    predictions: Any,
    records: Any,
    rules: RuleSet,
    *,
    targets: Any = None,
    groups: Any = None,
    confidence: float = 0.95,
    examples: int = 0,
    guard: bool = False,
    row_numbers: Sequence[int] | None = None,
) -> Audit:
    """Measure adherence on real rows from a list of predictions. Counterfactuals need a model, so they have no data.

    Args:
        predictions: For each record, a label's name or index, a list of names, one probability per label, the second
            of two labels' probability, or in regression a number. A missing one counts as breaking its rules.
        records: What the rules read: a list, a DataFrame or a Hugging Face data set.
        rules: The rules.
        targets: The true labels, in any of the same forms.
        groups: Each record's subgroup.
        confidence: The level of each rule's two-sided bounds.
        examples: How many of the raw rows that break it most to keep for each rule.
        guard: As for ``audit``.
        row_numbers: The records' rows in their file, for error messages.

    >>> from lightning_dfdl.rules import Contains, Rule
    >>> rules = RuleSet([Rule("prize", Contains("prize"), "spam")], labels=["ham", "spam"])
    >>> audit_predictions([0.9, 0.2, 0.1], ["a prize", "prize day", "hello"], rules).adherence
    0.5
    """
    check_rules(rules)
    check_whole_rows(rules, "audit_predictions", "Use audit(model, loader, rules).")
    check_confidence(confidence)
    records, space = as_rows(records), rules.compiled.space
    index = index_of(rules, records, row_numbers)
    count, step = len(index), rows_at_once(space)
    predictions, targets, groups = (
        None if values is None else _sliceable(aligned(what, values, count))
        for what, values in (("predictions", predictions), ("targets", targets), ("groups", groups))
    )
    parts = [slice(start, start + step) for start in range(0, count, step)]
    evidence, read = Evidence(rules, count, examples, guard), _reader(predictions, parts, space)
    for part in parts:
        rows = list(range(count)[part])
        evidence.add_real(
            rows,
            [index.rules_of(row) for row in rows],
            read(part),
            read_targets(space, [None] * len(rows) if targets is None else by_name(space, targets[part])),
            None if groups is None else groups[part],
            [records[row] for row in rows] if evidence.reads_records else [],
        )
    return evidence.audit(confidence, index.overruled)


def _sliceable(values: Any) -> Any:
    if hasattr(values, "detach"):
        return as_array(values)
    return values if isinstance(values, np.ndarray) else list(values)
