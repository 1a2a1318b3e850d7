"""Whether each rule holds, from its row of an audit's table."""

import math
from collections.abc import Mapping
from typing import Any

DEFAULT_BAR = 0.9
FAILS, UNMEASURED, UNPROVEN, HOLDS, HINT = "fails", "not measured", "too few rows", "holds", "only a hint"
_SIDES = {"": "real rows", "counterfactual_": "counterfactuals"}


def _under(rule: Mapping[str, Any], measure: str, bar: float) -> str:
    found = {where: rule[prefix + measure] for prefix, where in _SIDES.items()}
    return " and ".join(f"{_down(value, bar)} on {where}" for where, value in found.items() if value < bar)


def _down(value: float, bar: float) -> str:
    return f"{value:.3f}" if round(value, 3) < bar else f"{math.floor(value * 10_000) / 10_000:.4f}"


def _not_measured(rule: Mapping[str, Any]) -> str:
    nothing_made = math.isnan(rule["counterfactual_adherence"])
    if nothing_made and math.isnan(rule["adherence"]):
        if rule["overruled"] or rule["counterfactual_overruled"]:
            return "no data: a higher level overrules it"
        return f"no data: {rule['unmeasured']}" if rule["unmeasured"] and rule["support"] else "no data"
    if nothing_made and rule["dropped"] and not rule["counterfactual_overruled"]:
        return "every counterfactual was dropped"
    return str(rule["unmeasured"])


def verdict_of(rule: Mapping[str, Any], minimum: float | None) -> tuple[str, str]:
    """Return one rule's verdict and its reason. See ``Audit.verdicts``."""
    unmeasured, target = _not_measured(rule), rule["target"]
    if minimum is None and rule["level"] == "hint":
        return HINT, ""
    if minimum is not None and not rule["unmeasured"] and (low := _under(rule, "lower", minimum)):
        return FAILS, f"lower bound {low}"
    bar = target if not math.isnan(target) else DEFAULT_BAR if minimum is None else minimum
    asked = f"{bar:g}" if math.isnan(target) else f"its target of {bar:g}"
    if _under(rule, "upper" if math.isnan(target) else "adherence", bar):
        return FAILS, f"adherence {_under(rule, 'adherence', bar)}, under {asked}" + (unmeasured and f"; {unmeasured}")
    if unmeasured:
        return UNMEASURED, unmeasured
    if low := _under(rule, "lower", bar):
        return UNPROVEN, f"lower bound {low}, under {asked}"
    return HOLDS, ""
