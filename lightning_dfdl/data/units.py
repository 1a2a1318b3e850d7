"""Signs that a regression's rules, targets and outputs are not in the same units."""

import warnings

import numpy as np

from lightning_dfdl.errors import DFDLWarning
from lightning_dfdl.rules.predictions import Floats
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.rules.terms import Range

_LEAST_ROWS = 16
_REMEDY = "State the rules in the targets' units, or pass a forward= that returns the rules' units."


def check_units(rules: RuleSet, targets: Floats) -> None:
    """Warn if no bin edge or bound is anywhere near the (rows, 1) targets, or if those are a classifier's."""
    space, values = rules.compiled.space, targets[np.isfinite(targets)]
    if len(values) < _LEAST_ROWS or values.min() == values.max():
        return
    bounds = [end for terms in rules.compiled.terms for t in terms if isinstance(t, Range) for end in (t.low, t.high)]
    edges = np.append(space.edges, bounds)
    edges, low, high = edges[np.isfinite(edges)], values.min(), values.max()
    if not space.atoms and np.isin(values, (0, 1)).all():
        message = (
            f"The rules read {space.labels[0]!r} as a regression's value, and its targets are all 0 or 1. "
            "For a classifier with one logit, name both labels, the negative first."
        )
    elif edges.any() and _apart(edges, values):
        message = (
            f"The targets lie from {low:.4g} to {high:.4g}, and the rules' bins and bounds from {edges.min():.4g} to "
            f"{edges.max():.4g}, so they may be in other units. {_REMEDY}"
        )
    else:
        return
    warnings.warn(message, DFDLWarning, stacklevel=2)


def _apart(edges: Floats, values: Floats) -> bool:
    """A rule may well speak of values that the data never shows, so being outside their range is not enough."""
    sizes, largest, span = np.abs(edges[edges != 0]), np.abs(values).max(), np.ptp(values)
    outside = not ((edges >= values.min() - span) & (edges <= values.max() + span)).any()
    other_size = sizes.min() > 3 * largest or sizes.max() < largest / 3
    return bool((outside and other_size) or sizes.max() < 0.02 * np.abs(values).min())


def check_outputs(outputs: Floats, targets: Floats) -> None:
    """After training: warn if the values that rules read are far from the targets, as when the step rescales them."""
    known = np.isfinite(targets)
    outputs, targets = outputs[known], targets[known]
    if len(targets) >= _LEAST_ROWS and abs(outputs.mean() - targets.mean()) > 2 * targets.std() > 0:
        warnings.warn(
            f"The outputs that rules read average {outputs.mean():.4g}, and the targets {targets.mean():.4g}. Either "
            "the model has not learned yet, or the step rescales one of them and the rules were applied in the wrong "
            "units. Then pass a forward= that returns the targets' units.",
            DFDLWarning,
            stacklevel=2,
        )
