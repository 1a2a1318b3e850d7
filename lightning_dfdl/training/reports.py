"""What the callback tells the user: logged figures, hyperparameters, and which targets were met."""

import logging
import warnings
from collections.abc import Mapping

import numpy as np

from lightning_dfdl.core.loss import RuleLoss
from lightning_dfdl.core.weights import MOST
from lightning_dfdl.data.sources import named
from lightning_dfdl.errors import DFDLWarning
from lightning_dfdl.rules.adherence import overall
from lightning_dfdl.rules.predictions import Floats
from lightning_dfdl.rules.ruleset import RuleSet

MOST_RULES_LOGGED = 50
_log = logging.getLogger("lightning.pytorch.dfdl")  # under Lightning's, whose handler prints it


def by_rule(key: str, figures: Mapping[str, float]) -> dict[str, float]:
    """Return each rule's figure under a key of its own or, for many rules, their least, median and greatest."""
    known = {name: value for name, value in figures.items() if not np.isnan(value)}
    if len(figures) <= MOST_RULES_LOGGED or not known:
        return {f"{key}/{_loggable(name)}": value for name, value in known.items()}
    summary = np.quantile(list(known.values()), (0, 0.5, 1)).tolist()
    return dict(zip((f"{key}_min", f"{key}_median", f"{key}_max"), summary, strict=True))


def _loggable(name: str) -> str:
    """MLflow refuses other signs, and Lightning a name with ``dataloader_idx_`` after a slash."""
    return "".join(sign if sign.isalnum() or sign in "_- " else "_" for sign in name)


def adherence_figures(split: str, rules: RuleSet, real: Floats, made: Floats) -> dict[str, float]:
    """Return what is logged after a validation or a test."""
    figures = {}
    for key, scores in {f"dfdl/{split}_adherence": real, f"dfdl/{split}_counterfactual_adherence": made}.items():
        figures[key] = overall(scores)
        figures |= by_rule(key, dict(zip((rule.name for rule in rules), scores.tolist(), strict=True)))
    if any(rule.target is not None for rule in rules):
        behind = np.array([rule.target or 0.0 for rule in rules]) - np.fmin(real, made)
        figures[f"dfdl/{split}_target_shortfall"] = float(np.fmax(behind, 0).sum())
    return figures


def hyperparameters(loss: RuleLoss) -> dict[str, float | str]:
    """Return what is logged beside the module's own."""
    alpha = getattr(loss.alpha, "__name__", "schedule") if callable(loss.alpha) else loss.alpha
    return {"dfdl/alpha": alpha, "dfdl/beta": loss.beta, "dfdl/rules_hash": loss.rules.fingerprint}


def report_targets(loss: RuleLoss, validated: Floats | None) -> None:
    """Say which rules reached their target: in the last validation, or else on recent training counterfactuals."""
    adapting = loss.adapting
    weights, trained = adapting.figures()
    held_out = np.zeros(len(weights), dtype=bool) if validated is None else ~np.isnan(validated)
    found = trained if validated is None else np.where(held_out, validated, trained)
    met, missed = adapting.adapts & (found >= adapting.targets), adapting.adapts & ~(found >= adapting.targets)
    if met.any():
        where = "in validation" if held_out[met].all() else "on recent training rows. Audit it on held-out rows"
        _log.info("The target was reached by %s, %s.", named([adapting.names[n] for n in np.flatnonzero(met)]), where)
    lines = []
    for number in np.flatnonzero(missed)[:10]:
        if np.isnan(found[number]):
            advice = "It never had a counterfactual. Check its `when` and its generator."
        elif trained[number] >= adapting.targets[number]:
            advice = "It holds on the training rows, so try hardest=8, more rows, or a generator that varies them more."
        elif weights[number] >= 0.99 * MOST:
            advice = (
                "Its weight is at the limit. Check that the model sees the field, and that labels do not oppose it."
            )
        else:
            advice = "Its weight was still adapting, so train longer."
        where = "validation" if held_out[number] else "training"
        lines.append(
            f"{adapting.names[number]!r}: {found[number]:.1%} in {where}, for {adapting.targets[number]:.1%}. {advice}"
        )
    if lines:
        more = [f"And {missed.sum() - len(lines):,} more."] if missed.sum() > len(lines) else []
        closing = "Only a Guard makes a must certain."
        warnings.warn(
            "\n".join(["Some rules did not reach their target.", *lines, *more, closing]), DFDLWarning, stacklevel=1
        )
