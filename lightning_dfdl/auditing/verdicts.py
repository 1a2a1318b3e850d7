"""Whether each rule holds, from its row of an audit's table and from those of its branches."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lightning_dfdl.auditing.bounds import rows_needed

DEFAULT_BAR = 0.9
FAILS, UNMEASURED, UNPROVEN, HOLDS, HINT = "fails", "not measured", "too few rows", "holds", "only a hint"
GUARANTEED = "guaranteed"
_WORST_FIRST = (FAILS, UNMEASURED, UNPROVEN, HOLDS)
_SIDES = {"": "real rows", "counterfactual_": "counterfactuals"}
Entry = Mapping[str, Any]


class Bar(NamedTuple):
    """What the gate asks of each lower bound, if there is a gate, and the level of the bounds."""

    minimum: float | None
    confidence: float


def _under(entry: Entry, measure: str, bar: float) -> str:
    found = {where: entry[prefix + measure] for prefix, where in _SIDES.items()}
    if measure == "lower" and entry["adherence"] == 1 and found["counterfactuals"] >= bar:
        return ""  # a few real rows that all obey take nothing from what the counterfactuals show
    return " and ".join(f"{_down(value, bar)} on {where}" for where, value in found.items() if value < bar)


def _down(value: float, bar: float) -> str:
    return f"{value:.3f}" if round(value, 3) < bar else f"{math.floor(value * 10_000) / 10_000:.4f}"


def _breached(entry: Entry) -> bool:
    return bool(entry["adherence"] < 1 or entry["counterfactual_adherence"] < 1)


def _needed(entry: Entry, bar: float, confidence: float) -> str:
    """Say how many rows it would take, where only their number is wanting."""
    if _breached(entry) or (needed := rows_needed(bar, confidence)) is None:
        return ""
    return (
        f"; that takes {needed:,} distinct rows without a breach, and it has {entry['distinct'] or entry['support']:,}"
    )


def _not_measured(entry: Entry) -> str:
    nothing_made = math.isnan(entry["counterfactual_adherence"])
    if nothing_made and math.isnan(entry["adherence"]):
        if entry["overruled"] or entry["counterfactual_overruled"]:
            return "no data: a higher level overrules it"
        paired = entry["unmeasured"].startswith(("it compares", "it reads")) and not entry["support"]
        return f"no data: {entry['unmeasured']}" if entry["unmeasured"] and not paired else "no data"
    if nothing_made and entry["dropped"] and not entry["counterfactual_overruled"]:
        return "every counterfactual was dropped"
    return str(entry["unmeasured"])


def _verdict(entry: Entry, minimum: float | None, confidence: float) -> tuple[str, str]:
    unmeasured, target = _not_measured(entry), entry["target"]
    if minimum is not None and not entry["unmeasured"] and (low := _under(entry, "lower", minimum)):
        return FAILS, f"lower bound {low}{_needed(entry, minimum, confidence)}"
    bar = target if not math.isnan(target) else DEFAULT_BAR if minimum is None else minimum
    asked = f"{bar:g}" if math.isnan(target) else f"its target of {bar:g}"
    if _under(entry, "upper" if math.isnan(target) else "adherence", bar):
        return FAILS, f"adherence {_under(entry, 'adherence', bar)}, under {asked}" + (unmeasured and f"; {unmeasured}")
    if unmeasured:
        return UNMEASURED, unmeasured
    if low := _under(entry, "lower", bar):
        return UNPROVEN, f"lower bound {low}, under {asked}{_needed(entry, bar, confidence)}"
    return HOLDS, ""


def verdict_of(rule: Entry, branches: Sequence[Entry], bar: Bar) -> tuple[str, str]:
    """Return one rule's verdict and its reason. See ``Audit.verdicts``."""
    if bar.minimum is None and rule["level"] == "hint":
        return HINT, ""
    if rule["guaranteed"] and not any(map(_breached, (rule, *branches))):
        return GUARANTEED, rule["guaranteed"]
    found = []
    for branch in branches:
        untried = math.isnan(branch["adherence"]) and math.isnan(branch["counterfactual_adherence"])
        if not (untried and branch["counterfactual_overruled"]):  # there a higher level speaks in its place
            verdict, reason = _verdict(branch, *bar)
            found.append((verdict, reason and f"{reason} (where {branch['when']})"))
    return min([*found, _verdict(rule, *bar)], key=lambda own: _WORST_FIRST.index(own[0]))
