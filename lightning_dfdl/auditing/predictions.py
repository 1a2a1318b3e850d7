"""Auditing predictions that were made elsewhere, with no model at hand."""

from collections.abc import Sequence
from typing import Any

from lightning_dfdl.auditing.coverage import aligned
from lightning_dfdl.auditing.result import Audit
from lightning_dfdl.auditing.running import Options, grouping, run
from lightning_dfdl.auditing.subjects import TableSubject
from lightning_dfdl.predicting.given import Given
from lightning_dfdl.rules.positions import check_whole_rows
from lightning_dfdl.rules.ruleset import RuleSet, check_rules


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
            of two labels' probability, or in regression a number. A table's columns are matched to the labels by
            name. A missing one counts as breaking its rules.
        records: What the rules read: a list, a table or a Hugging Face data set.
        rules: The rules.
        targets: The true labels, in any of the same forms.
        groups: Each record's subgroup, or the fields that hold it.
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
    options, frame = Options(confidence, examples, guard), rules.compiled.conditions.frame(records)
    given = aligned("predictions", Given(predictions, rules.compiled.space), len(frame), listed=False)
    labels = None if targets is None else aligned("targets", targets, len(frame))
    subject = TableSubject(rules, frame, given, labels, row_numbers)
    return run(subject, options, grouping(groups, len(frame), frame.names, "groups"))
