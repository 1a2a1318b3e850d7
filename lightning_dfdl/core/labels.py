"""What training asks of a real batch: which rows rules speak of, and whether its labels mean what the rules assume."""

import math

import numpy as np

from lightning_dfdl.core.batch import RuleBatch
from lightning_dfdl.core.flat import flattened, on_real_rows
from lightning_dfdl.core.outputs import Pull
from lightning_dfdl.errors import SetupError
from lightning_dfdl.rules.predictions import Bools, Floats
from lightning_dfdl.rules.ruleset import RuleSet


def matched_rows(made: RuleBatch, which: Bools) -> Bools:
    """Return, as (rows x positions,), where some of these rules match the real batch."""
    shape = made.real_shape
    matched = np.zeros(shape if isinstance(shape, int) else math.prod(shape), dtype=bool)
    if made.matches is not None:
        rows, rules = (column[which[made.matches[1]]] for column in made.matches)
        flat = flattened(on_real_rows(made, rows, rules))
        matched[flat.after[flat.made.rows]] = True
    return matched


def check_labels(rules: RuleSet, made: RuleBatch, pull: Pull | None) -> bool:
    """Refuse labels that rules would misread, and return whether the user's loss uses all. It waits for the device."""
    space, real = rules.compiled.space, flattened(on_real_rows(made)).made
    if real.targets is None:
        return True
    if real.targets.ndim == 2 and not space.regression and _are_values(real.targets, shares=space.single):
        through_softmax = (
            pull and pull.on_sum is not None and pull.on_sum.abs().sum() < 0.02 * pull.gradient.abs().sum()
        )
        if not through_softmax:
            raise SetupError(
                f"The targets hold {len(space.labels)} values a row, such as {_shown(real.targets)}, so the model is a "
                "regression with several outputs, and rules would read those as logits. Pass regression=True to "
                "RuleSet or, if each value is a label's own probability, multilabel=True."
            )
    labelled = real.targets >= 0 if real.targets.ndim == 1 else ~np.isnan(real.targets).all(axis=1)
    uses_all = real.used is None or bool(real.used.cpu().numpy()[labelled].all())
    if not uses_all and made.positions is not None and rules.compiled.hints.any():
        raise SetupError(
            "The step's loss leaves some labels out, as a train mask or a shift does, and hints are weighed against "
            "all. Set those labels to -100 in the training data, with each label at the position that predicts it."
        )
    return uses_all


def _are_values(targets: Floats, *, shares: bool) -> bool:
    """Weights over labels lie in [0, 1]. With one label a row, they are all 0 or 1, or add up to 1."""
    known = np.nan_to_num(targets)
    fractions = (known % 1 != 0).any(axis=1) & ~np.isnan(targets).any(axis=1)
    unlike_shares = shares and (np.abs(known[fractions].sum(axis=1) - 1) > 0.05).any()
    return bool(unlike_shares or known.min(initial=0) < -1e-3 or known.max(initial=0) > 1 + 1e-3)


def _shown(targets: Floats) -> str:
    return np.array2string(targets[np.nan_to_num(np.abs(targets)).sum(axis=1).argmax()], precision=3, threshold=6)
