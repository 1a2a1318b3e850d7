"""Auditing predictions that were made elsewhere, with no model at hand."""

from collections.abc import Sequence
from typing import Any

from lightning_dfdl.auditing._bounds import check_confidence
from lightning_dfdl.auditing._evidence import Evidence, of_labels
from lightning_dfdl.auditing.coverage import aligned, index_of
from lightning_dfdl.auditing.result import Audit
from lightning_dfdl.rules.generators import as_rows
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.rules.targets import by_name, dense, read_targets


def audit_predictions(
    predictions: Any,
    records: Any,
    rules: RuleSet,
    *,
    targets: Any = None,
    groups: Any = None,
    confidence: float = 0.95,
    examples: int = 0,
    row_numbers: Sequence[int] | None = None,
) -> Audit:
    """Measure adherence on real rows from a list of predictions. Counterfactuals need a model, so they have no data.

    Args:
        predictions: For each record, a label's name or index, a list of names, one probability per label, or in
            regression a number. A missing one counts as breaking its rules.
        records: What the rules read: a list, or a DataFrame.
        rules: The rules.
        targets: The true labels, in any of the same forms.
        groups: Each record's subgroup.
        confidence: The level of each rule's two-sided bounds.
        examples: How many raw rows that break it to keep for each rule.
        row_numbers: The records' rows in their file, for error messages.
    """
    check_confidence(confidence)
    records, space = as_rows(records), rules.compiled.space
    index = index_of(rules, records, row_numbers)
    evidence = Evidence(rules, of_labels(aligned("predictions", predictions, len(index)), space), *index.pairs())
    evidence.targets = (
        None
        if targets is None
        else dense(space, read_targets(space, by_name(space, aligned("targets", targets, len(index)))))
    )
    evidence.groups = None if groups is None else aligned("groups", groups, len(index))
    return evidence.audit(confidence, examples, records.__getitem__)
