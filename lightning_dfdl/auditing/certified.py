"""Certified adherence: the radius within which the smoothed model's prediction stays inside what a rule allows."""

import math
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import Dataset

from lightning_dfdl.core.outputs import OutputReader
from lightning_dfdl.data.samples import SampleFormat, Selector
from lightning_dfdl.data.sources import Source, named
from lightning_dfdl.errors import SetupError
from lightning_dfdl.rules.consequences import AnyOf, Never
from lightning_dfdl.rules.generators import as_rows
from lightning_dfdl.rules.rule import parts
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.rules.terms import obeyed
from lightning_dfdl.smoothing import ABSTAIN, certify

_RADII_IN_SIGMAS = (0, 0.5, 1, 2)


def check_certifiable(rules: RuleSet) -> None:
    """Refuse rules of which one predicted class cannot say whether they hold."""
    if not rules.compiled.space.single:
        raise SetupError("Certified adherence needs a single-label classifier. Audit this model without sigma.")
    others = [rule.name for rule in rules if not all(isinstance(part, AnyOf | Never) for part in parts(rule))]
    if others:
        raise SetupError(
            f"Certified adherence covers exact, AnyOf and Never rules, and not the soft or Unchanged {named(others)}. "
            "Certify a RuleSet without those."
        )


class _ClassScores(nn.Module):
    """Gives a model with one output a score for each of its two classes, so that argmax is its prediction."""

    def __init__(self, model: nn.Module, space: OutputSpace) -> None:
        super().__init__()
        self.model, self._reader = model, OutputReader(space)
        self.cut = (
            space.threshold if space.outputs == "probabilities" else math.log(space.threshold / (1 - space.threshold))
        )

    def extra_repr(self) -> str:
        return f"cut={self.cut}"

    def forward(self, x: Tensor) -> Tensor:
        values, space, probabilities = self._reader.call(lambda: self.model(x), len(x))
        return (
            F.pad(values, (1, 0), value=space.threshold if probabilities else self.cut)
            if values.shape[1] == 1
            else values
        )


class _Covered(Dataset[Any]):
    """The rows that some rule matches. Their labels play no part."""

    def __init__(self, source: Source, rows: Any) -> None:
        self._dataset, self._samples, self._rows = source.dataset, source.samples, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, place: int) -> tuple[Any, int]:
        return self._samples.inputs(self._dataset[int(self._rows[place])]), 0


def certify_adherence(
    model: nn.Module,
    dataset: Any,
    rules: RuleSet,
    *,
    sigma: float,
    inputs: Selector | None = None,
    target: Selector | None = None,
    records: Any = None,
    **certify_kwargs: Any,
) -> pd.DataFrame:
    """Return ``idx, rule, predict, obeys, radius`` for each row and each rule that it matches.

    The radius is ``certify``'s own where the certified class obeys the rule, and NaN where it does not or where
    ``certify`` abstains. Counting the noisy predictions that fall anywhere in the allowed set would give larger radii,
    but would not bound the smoothed prediction: a forbidden class can still beat each allowed one.

    A rule is matched on the row as it is. Each row's radius is wrong with probability at most ``failure_prob``.
    """
    check_certifiable(rules)
    if certify_kwargs.get("radii") is not None:
        raise SetupError("radii= skips rows by their label, and adherence does not go by labels. Leave it out.")
    samples = SampleFormat(inputs, target, None, needs_target=False)
    source = Source(rules, dataset, "certified", samples, None if records is None else as_rows(records))
    if source.index is None:
        raise SetupError("Certifying needs a map-style data set. Read the stream into a list first.")
    rows, numbers = source.index.pairs()
    covered, places = np.unique(rows, return_inverse=True)
    predict, radius = np.zeros(0, dtype=np.int64), np.zeros(0)
    if len(covered):
        certificates: Any = certify(
            _ClassScores(model, rules.compiled.space), _Covered(source, covered), sigma, **certify_kwargs
        )
        found = certificates.to_frame().sort_values("idx")
        predict, radius = found["predict"].to_numpy()[places], found["radius"].to_numpy()[places]
    classes = np.eye(len(rules.compiled.space.atoms), dtype=bool)
    allowed = np.stack([obeyed(terms, rules.compiled.space.decisions(classes)) for terms in rules.compiled.terms])
    obeys = (predict != ABSTAIN) & allowed[numbers, predict]
    names = [rules[number].name for number in numbers]
    return pd.DataFrame(
        {"idx": rows, "rule": names, "predict": predict, "obeys": obeys, "radius": np.where(obeys, radius, np.nan)}
    )


def summarize_adherence(rows: pd.DataFrame, rules: RuleSet, sigma: float) -> pd.DataFrame:
    """Return, per rule, the share of its rows that is certified to obey at several radii."""
    radii = {name: found["radius"] for name, found in rows.groupby("rule")}
    return pd.DataFrame(
        {
            "rule": rule.name,
            "sigma": float(sigma),
            "rows": len(own := radii.get(rule.name, pd.Series(dtype=float))),
            **{f"r = {share * sigma:g}": (own >= share * sigma).mean() for share in _RADII_IN_SIGMAS},
        }
        for rule in rules
    )
