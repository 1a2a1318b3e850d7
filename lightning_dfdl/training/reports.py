"""What the callback tells the user: logged figures, hyperparameters, and which targets were met."""

import math
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lightning_dfdl.core.loss import RuleLoss
from lightning_dfdl.core.weights import MOST
from lightning_dfdl.drawing.probing import named
from lightning_dfdl.errors import DFDLWarning, log
from lightning_dfdl.rules.adherence import overall
from lightning_dfdl.rules.predictions import Floats, Ints
from lightning_dfdl.rules.ruleset import RuleSet

MOST_RULES_LOGGED = 50
_MOST_MISSES_SHOWN = 10


def by_rule(key: str, figures: Mapping[str, float]) -> dict[str, float]:
    """Return each rule's figure under a key of its own or, for many rules, their least, median and greatest."""
    known = {name: value for name, value in figures.items() if not np.isnan(value)}
    if not known:
        return {}
    if len(figures) <= MOST_RULES_LOGGED:
        plain = [_loggable(name) for name in figures]  # "age > 65" and "age < 65" are told apart by their places
        keys = {
            name: own if plain.count(own) == 1 else f"{own}-{place}"
            for place, (name, own) in enumerate(zip(figures, plain, strict=True), 1)
        }
        return {f"{key}/{keys[name]}": value for name, value in known.items()}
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


class Validated(NamedTuple):
    """The last validation: each rule's adherence, the lower of real rows and counterfactuals, and its rows."""

    adherence: Floats
    rows: Ints


def report_targets(loss: RuleLoss, validated: Validated | None) -> None:
    """Say which rules reached their target, in the last validation or else on recent training counterfactuals.

    A validation with too few rows to show a miss, such as 50 for 99%, does not suffice alone.
    """
    adapting = loss.adapting
    (weights, trained), targets, names = adapting.figures(), adapting.targets, np.array(adapting.names, dtype=object)
    held_out, rows = validated or (np.full(len(names), np.nan), np.zeros(len(names), dtype=np.int64))
    enough = ~np.isnan(held_out) & (rows * np.maximum(1 - targets, 1e-3) > 1 - 1e-9)
    met = adapting.adapts & ~(held_out < targets) & (enough | (trained >= targets))
    if (met & enough).any():
        log.info("The target was reached in the last validation by %s.", named(list(names[met & enough])))
    if (met & ~enough).any():
        log.info(
            "The target was reached on recent training rows by %s. Too few validation rows were measured to confirm "
            "that, so audit the model on held-out rows.",
            named(list(names[met & ~enough])),
        )
    missed, lines = np.flatnonzero(adapting.adapts & ~met), []
    for n in missed[:_MOST_MISSES_SHOWN]:
        found = [f"{_share(held_out[n])} of {rows[n]:,} validation rows"] if rows[n] and held_out[n] >= 0 else []
        found += [f"{_share(trained[n])} in training"] if trained[n] >= 0 else []
        figures = f"{' and '.join(found) or 'no data'}, for a target of {100 * targets[n]:.6g}%"
        lines.append(f"{names[n]!r}: {figures}. {_advice(trained[n], targets[n], weights[n])}")
    if lines:
        lines += [f"And {len(missed) - len(lines):,} more."] if len(missed) > len(lines) else []
        lines += ["Only a Guard makes a must certain."] * any(loss.rules[n].level == "must" for n in missed.tolist())
        warnings.warn("\n".join(["Some rules did not reach their target.", *lines]), DFDLWarning, stacklevel=1)


def _share(value: float) -> str:
    """Round down, so that a miss never reads as its target."""
    return f"{math.floor(value * 1000 + 1e-9) / 10:g}%"


def _advice(trained: float, target: float, weight: float) -> str:
    if np.isnan(trained):
        return "It was never trained. Check its `when` and its generator, and that no higher level overrules it."
    if trained >= target:
        return "It holds on the rows trained on, so try hardest=8, more rows, or a generator that varies them more."
    if weight >= 0.99 * MOST:
        return "Its weight is at the limit. Check that the model sees the field, and that no rule or label opposes it."
    return "Its weight was still adapting, so train longer, or with a higher learning rate."
