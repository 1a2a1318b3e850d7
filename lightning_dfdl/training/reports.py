"""What the callback tells the user: logged figures, hyperparameters, and the table that ends a run."""

import math
import warnings
from collections.abc import Container, Mapping
from typing import NamedTuple

import numpy as np

from lightning_dfdl.core.loss import RuleLoss
from lightning_dfdl.core.weights import MOST
from lightning_dfdl.errors import DFDLWarning, log
from lightning_dfdl.reporting.terminal import printable
from lightning_dfdl.rules.adherence import overall
from lightning_dfdl.rules.predictions import Floats, Ints
from lightning_dfdl.rules.rule import Rule
from lightning_dfdl.rules.ruleset import RuleSet

MOST_RULES_LOGGED = 50
_MOST_MISSES_SHOWN, _MOST_RULES_SHOWN = 10, 20


class Validated(NamedTuple):
    """What the last validation measured.

    Attributes:
        adherence: Each rule's, the lower of real rows and counterfactuals. NaN means no data.
        rows: On how many rows each was measured.
        others: (3, labels) over the rows that no rule matches: their count, summed scores and summed labels.
    """

    adherence: Floats
    rows: Ints
    others: Floats = np.zeros((3, 1))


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


def adherence_figures(key: str, rules: RuleSet, real: Floats, made: Floats) -> dict[str, float]:
    """Return what is logged after a validation or a test."""
    figures = {}
    for name, scores in {f"{key}_adherence": real, f"{key}_counterfactual_adherence": made}.items():
        figures[name] = overall(scores)
        figures |= by_rule(name, dict(zip((rule.name for rule in rules), scores.tolist(), strict=True)))
    if any(rule.target is not None for rule in rules):
        behind = np.array([rule.target or 0.0 for rule in rules]) - np.fmin(real, made)
        figures[f"{key}_target_shortfall"] = float(np.fmax(behind, 0).sum())
    return figures


def hyperparameters(key: str, loss: RuleLoss) -> dict[str, float | str]:
    """Return what is logged beside the module's own."""
    alpha = getattr(loss.alpha, "__name__", "schedule") if callable(loss.alpha) else loss.alpha
    return {f"{key}/alpha": alpha, f"{key}/beta": loss.beta, f"{key}/rules_hash": loss.rules.fingerprint}


class Outcome(NamedTuple):
    """How one rule fared: its adherence at the start and the end of training, and in the last validation."""

    rule: Rule
    first: float
    trained: float
    held_out: float
    rows: int

    @property
    def confirmed(self) -> bool:
        """Whether the validation had enough rows to show a miss, which 50 rows cannot for 99%."""
        return self.held_out >= 0 and self.rows * max(1 - (self.rule.target or 0), 1e-3) > 1 - 1e-9

    @property
    def missed(self) -> bool:
        """Whether it has a target, and was not seen to reach it."""
        target = self.rule.target
        return target is not None and (self.held_out < target or not (self.confirmed or self.trained >= target))

    @property
    def concern(self) -> str:
        """What the user should know, if anything."""
        if self.missed:
            return "rests on the guard" if self.rule.level == "must" else "missed its target"
        latest = self.held_out if math.isnan(self.trained) else self.trained
        idle = self.rule.level == "should" and self.rule.target is None and latest < np.fmin(self.first + 0.1, 0.5)
        return "learned nothing" if idle else ""

    def cells(self) -> list[str]:
        """Return its line of the table."""
        reached = "reached its target" + " in training: audit it on held-out rows" * (not self.confirmed)
        held_out = f"{_share(self.held_out)} of {self.rows:,} rows" if self.held_out >= 0 else "-"
        verdict = self.concern or reached * (self.rule.target is not None)
        return [printable(self.rule.name), self.rule.level, _share(self.trained), held_out, verdict]


def report(loss: RuleLoss, validated: Validated | None, without: Container[str] = ()) -> None:
    """Log each rule's adherence and the calibration of other rows, and warn of the targets that were missed."""
    (weights, trained), (first, recent) = loss.adapting.figures(), loss.progress.adherence()
    held_out, rows = validated[:2] if validated else (first * np.nan, [0] * len(first))
    figures = zip(loss.rules, first, np.where(loss.adapting.adapts, trained, recent), held_out, rows, strict=True)
    outcomes = [Outcome(*own) for own in figures]
    shown = sorted((own for own in outcomes if own.rule.name not in without), key=lambda own: not own.concern)
    table = [["Rule", "Level", "In training", "In validation", ""], *(own.cells() for own in shown[:_MOST_RULES_SHOWN])]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    if hidden := shown[_MOST_RULES_SHOWN:]:
        lines.append(f"And {len(hidden):,} more, of which {sum(bool(own.concern) for own in hidden):,} fall short.")
    log.info("\n".join(["Adherence at the end of training:", *lines, *_calibration(loss.rules, validated)]))

    if missed := [_miss(*own) for own in zip(outcomes, weights, loss.gave_way(), strict=True) if own[0].missed]:
        lines = ["Some rules did not reach their target.", *missed[:_MOST_MISSES_SHOWN]]
        lines += [f"And {len(missed) - _MOST_MISSES_SHOWN:,} more."] * (len(missed) > _MOST_MISSES_SHOWN)
        lines += ["Only a Guard makes a must certain."] * any(o.missed and o.rule.level == "must" for o in outcomes)
        warnings.warn("\n".join(lines), DFDLWarning, stacklevel=1)


def _calibration(rules: RuleSet, validated: Validated | None) -> list[str]:
    """Of many labels, that with the widest gap is shown."""
    if validated is None or not validated.others[0].any():
        return []
    counts, space = validated.others[0], rules.compiled.space
    scores, rates = validated.others[1:] / np.maximum(counts, 1)
    label = len(counts) - 1 if space.binary else int(np.abs(scores - rates).argmax())
    name = (space.labels if space.regression else space.atoms)[label]
    return [
        f"On {counts[label]:,.0f} validation labels that no rule speaks of, {name!r} has a mean score of "
        f"{scores[label]:.3g}, and the labels a {'mean' if space.regression else 'rate'} of {rates[label]:.3g}."
    ]


def _share(value: float) -> str:
    """Round down, so that a miss never reads as its target."""
    return "-" if math.isnan(value) else f"{math.floor(value * 1000 + 1e-9) / 10:g}%"


def _miss(outcome: Outcome, weight: float, gave_way: bool) -> str:
    rule, _, trained, held_out, rows = outcome
    found = [f"{_share(held_out)} of {rows:,} validation rows"] if rows and held_out >= 0 else []
    found += [f"{_share(trained)} in training"] if trained >= 0 else []
    target = rule.target or 0.0
    if np.isnan(trained):
        advice = "It was never trained. Check its `when` and its generator, and that no higher level overrules it."
    elif trained >= target:
        advice = "It holds on the rows trained on, so try hardest=8, more rows, or a generator that varies them more."
    elif gave_way:
        advice = "It gave way to the task. Train longer or a larger model, or raise alpha and let other rows pay."
    elif weight >= 0.99 * MOST:
        advice = (
            "Its weight is at the limit. Check that the model sees the field, and that no rule or label opposes it."
        )
    else:
        advice = "Its weight was still adapting, so train longer, or with a higher learning rate."
    return f"{rule.name!r}: {' and '.join(found) or 'no data'}, for a target of {100 * target:.6g}%. {advice}"
