"""From a rule to its rows."""

from collections.abc import Mapping, Sequence

from lightning_dfdl.errors import RuleError
from lightning_dfdl.rules.consequences import AnyOf, Distribution, Never, Unchanged
from lightning_dfdl.rules.files.format1.counterfactual import generator_text
from lightning_dfdl.rules.files.format1.then import label_text, then_text
from lightning_dfdl.rules.files.format1.when import matcher_cells
from lightning_dfdl.rules.rule import Rule, default_reach, parts


def _outcomes(rule: Rule) -> dict[str, str]:
    """Return the ``then`` and ``probability`` of each of a rule's rows."""
    soft = [part for part in parts(rule) if isinstance(part, Distribution)]
    hard = [part for part in parts(rule) if not isinstance(part, Distribution)]
    if any(type(part) not in (AnyOf, Never) and part != Unchanged() for part in hard):
        raise RuleError("format 1 has no words for its `then`")
    if len(soft) > 1 or (soft and len(hard) == 1 and isinstance(hard[0], AnyOf) and len(hard[0].concepts) == 1):
        raise RuleError("it shares out a probability twice, and rows of one name do so once")
    rows: dict[str, str] = {}
    for part in soft:
        stated = next(
            then
            for then in (rule.then if isinstance(rule.then, Sequence) else [rule.then])
            if isinstance(then, Mapping)
        )
        rows |= {label_text(name): repr(float(p)) for name, p in zip(part.concepts, stated.values(), strict=True)}
    as_read = [then for then in vars(rule).get("_rows", ()) if then not in rows]
    return rows | dict.fromkeys(as_read or ([then_text(hard)] if hard else []), "")


def rows_of(rule: Rule, remarks: Mapping[str, str]) -> list[dict[str, str]]:
    """Return a rule's rows, or raise ``RuleError`` if format 1 cannot hold it."""
    if rule.level != "should" or rule.target is not None:
        raise RuleError("format 1 has no levels or targets")
    shared = {
        "name": rule.name,
        **matcher_cells(rule.when),
        "counterfactual": generator_text(rule.counterfactual, rule.when),
    }
    if rule.applies_to != default_reach(rule.counterfactual):
        shared["applies_to"] = str(rule.applies_to)
    return [
        {**shared, "then": then, "probability": probability, **vars(rule).get("_rows", {}).get(then, remarks)}
        for then, probability in _outcomes(rule).items()
    ]
