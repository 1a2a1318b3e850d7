"""Certified adherence: the radius within which the smoothed model's prediction stays inside what a rule allows."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import special
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import Dataset

from lightning_dfdl._namespaces import Container
from lightning_dfdl.core.isolation import own_randomness
from lightning_dfdl.core.outputs import OutputReader
from lightning_dfdl.core.pooling import Pooling
from lightning_dfdl.data.samples import SampleFormat, Selector
from lightning_dfdl.data.sources import Source
from lightning_dfdl.drawing.probing import named
from lightning_dfdl.errors import SetupError
from lightning_dfdl.rules.positions import check_whole_rows
from lightning_dfdl.rules.predictions import is_probability
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.rules.terms import Forbidden, Wanted, obeyed
from lightning_dfdl.smoothing import ABSTAIN, Deletion, certify
from lightning_dfdl.smoothing.modules import check_model, device_of, evaluating, first_weight
from lightning_dfdl.smoothing.settings import Noise, checked_noise

_RADII_IN_SIGMAS, _RADII_IN_EDITS = (0, 0.5, 1, 2), (0, 1, 2, 3)
_PROBED_ROWS, _PROBED_SIGMAS = 16, (0.0, 1.0, 1.0, 10.0)


def check_certifiable(rules: RuleSet) -> None:
    """Refuse rules of which one predicted class cannot say whether they hold."""
    check_whole_rows(rules, "a certificate", "Audit this model without sigma.")
    if not rules.compiled.space.single:
        raise SetupError("Certified adherence needs a single-label classifier. Audit this model without sigma.")
    others = {
        rule.name: term
        for rule, terms in zip(rules, rules.compiled.terms, strict=True)
        for term in terms
        if not isinstance(term, Wanted | Forbidden)
    }
    if others:
        kinds = "soft, paired or score" if any(term.on_scores for term in others.values()) else "soft or Unchanged"
        raise SetupError(
            f"Certified adherence covers exact, AnyOf and Never rules, and not the {kinds} {named(list(others))}. "
            "Certify a RuleSet without those."
        )


class _ClassScores(Container):
    """Gives each class a score whose argmax is the prediction that rules judge, at their ``threshold``."""

    def __init__(self, model: nn.Module, reader: OutputReader, pooling: Pooling | None) -> None:
        super().__init__()
        self.model, self._reader, space = model, reader, reader.space
        self.cut = space.threshold if reader.probabilities else float(special.logit(space.threshold))
        self._pooled = "" if pooling is None else f", pooling={getattr(pooling, '__qualname__', pooling)}"

    def extra_repr(self) -> str:
        return f"cut={self.cut}{self._pooled}"

    def forward(self, x: Any) -> Tensor:
        reader, space = self._reader, self._reader.space
        values = reader.shaped(self.model(x), len(x))
        if reader.probabilities:
            junk = ~is_probability(values)
        else:
            junk = values.isinf() if values.shape[1] == 1 else values.isposinf()
        values = values.masked_fill(junk.any(dim=1, keepdim=True), torch.nan)
        if values.shape[1] == 2 and space.threshold != 0.5:
            values = values[:, 1:] if reader.probabilities else values[:, 1:] - values[:, :1]
        return F.pad(values, (1, 0), value=self.cut) if values.shape[1] == 1 else values


class _Covered(Dataset[Any]):
    """The rows that some rule matches. Their labels play no part."""

    def __init__(self, source: Source, rows: Any) -> None:
        self._dataset, self._samples, self._rows = source.dataset, source.samples, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, place: int) -> tuple[Any, int]:
        return self._samples.inputs(self._dataset[int(self._rows[place])]), 0


def _probe(model: nn.Module, x: Any, noise: Noise, generator: torch.Generator) -> Any:
    """Return a small batch of one row, clean and noisy, as the model takes it."""
    if isinstance(noise, Deletion):
        copies = noise.copies(x, seed=0, example=0)
        whole, noisy = copies.strangers(1), copies.sample(len(_PROBED_SIGMAS) - 1)
        batch = [*whole, *noisy]
        return torch.stack(batch).to(device_of(model) or x.device) if isinstance(x, Tensor) else batch
    drawn = [noise.sigma * scale * torch.randn(x.shape, generator=generator) for scale in _PROBED_SIGMAS]
    return (x.cpu() + torch.stack(drawn)).to(x if (weight := first_weight(model)) is None else weight)


def _settled_reader(
    model: nn.Module, rows: _Covered, rules: RuleSet, pooling: Pooling | None, noise: Noise
) -> OutputReader:
    """Find out from some rows, clean and noisy, whether the outputs are logits or probabilities, or refuse."""
    reader, generator = OutputReader(rules.compiled.space, pooling, measuring=True), torch.Generator().manual_seed(0)
    with own_randomness(), evaluating(model), torch.no_grad():
        for place in range(0, len(rows), -(-len(rows) // _PROBED_ROWS)):
            batch = _probe(model, noise.checked(rows[place][0], "A row's input"), noise, generator)
            reader.call(partial(model, batch), len(batch))
    if doubt := reader.doubt(()):
        raise SetupError(f"Nothing is certified. {doubt}")
    return reader


def certify_adherence(
    model: nn.Module,
    dataset: Any,
    rules: RuleSet,
    *,
    sigma: float | None = None,
    noise: Deletion | None = None,
    inputs: Selector | None = None,
    target: Selector | None = None,
    records: Any = None,
    pooling: Pooling | None = None,
    **certify_kwargs: Any,
) -> pd.DataFrame:
    """Return ``idx, rule, predict, obeys, radius`` for each row and each rule that it matches.

    The radius is ``certify``'s own where the certified class obeys the rule, and NaN where it does not or where
    ``certify`` abstains. Counting the noisy predictions that fall anywhere in the allowed set would give larger radii,
    but would not bound the smoothed prediction: a forbidden class can still beat each allowed one.

    A rule is matched on the row as it is, and a data set that transforms at random is read once and held in memory.
    Each row's radius is wrong with probability at most ``failure_prob``.

    Args:
        model: From a batch of inputs to (rows, labels) logits or probabilities, or one column for two labels.
        dataset: Samples by index. Their labels play no part.
        rules: Exact, ``AnyOf`` and ``Never`` rules of a single-label task.
        sigma: The standard deviation of Gaussian noise, in the units of the inputs.
        noise: A ``Deletion``, in place of ``sigma``, for text and codes. The radius then counts edits.
        inputs: As for ``audit``.
        target: As for ``audit``.
        records: As for ``audit``.
        pooling: As for ``audit``.
        certify_kwargs: Further arguments of ``certify``, such as ``n``.

    >>> from lightning_dfdl.rules import Between, Rule
    >>> rules = RuleSet([Rule("high", Between(low=1, field=1), "b")], labels=["a", "b"])
    >>> rows = [(torch.tensor([0.0, 3.0]), 1), (torch.tensor([5.0, 2.0]), 0)]
    >>> certify_adherence(nn.Identity(), rows, rules, sigma=0.5, n=500, progress=False).obeys.tolist()
    [True, False]
    """
    check_model(model)
    check_certifiable(rules)
    checked = checked_noise(sigma, noise)
    if certify_kwargs.get("radii") is not None:
        raise SetupError("radii= skips rows by their label, and adherence does not go by labels. Leave it out.")
    samples = SampleFormat(inputs, target, None, needs_target=False)
    source = Source(rules, dataset, "certified", samples, records)
    if source.index is None:
        raise SetupError("Certifying needs a map-style data set. Read the stream into a list first.")
    if records is None and source.transforms_at_random():  # what is certified has to be what was matched
        with own_randomness():
            source = Source(rules, [dataset[row] for row in range(len(dataset))], "certified", samples)
    assert source.index is not None
    rows, numbers = source.index.pairs()
    if records is not None:  # a record matches even where the data set has None for its sample
        present = np.isin(rows, [row for row in np.unique(rows).tolist() if dataset[row] is not None])
        rows, numbers = rows[present], numbers[present]
    covered, places = np.unique(rows, return_inverse=True)
    predict, radius = np.zeros(0, dtype=np.int64), np.zeros(0)
    if len(covered):
        data = _Covered(source, covered)
        reader = _settled_reader(model, data, rules, pooling, checked)
        certificates: Any = certify(_ClassScores(model, reader, pooling), data, sigma, noise=noise, **certify_kwargs)
        found = certificates.to_frame().sort_values("idx")
        predict, radius = found["predict"].to_numpy()[places], found["radius"].to_numpy()[places]
    classes = np.eye(len(rules.compiled.space.atoms), dtype=bool)
    allowed = np.stack([obeyed(terms, rules.compiled.space.decisions(classes)) for terms in rules.compiled.terms])
    obeys = (predict != ABSTAIN) & allowed[numbers, predict]
    names = [rules[number].name for number in numbers]
    return pd.DataFrame(
        {"idx": rows, "rule": names, "predict": predict, "obeys": obeys, "radius": np.where(obeys, radius, np.nan)}
    )


def summarize_adherence(
    rows: pd.DataFrame, rules: RuleSet, sigma: float | None, noise: Deletion | None = None
) -> pd.DataFrame:
    """Return, per rule, the share of its rows that is certified to obey at several radii."""
    radii = {name: found["radius"] for name, found in rows.groupby("rule")}
    checked = checked_noise(sigma, noise)
    if isinstance(checked, Deletion):
        level, shown = {"deletion": checked.p}, {f"edits = {edits}": float(edits) for edits in _RADII_IN_EDITS}
    else:
        level = {"sigma": checked.sigma}
        shown = {f"r = {share * checked.sigma:g}": share * checked.sigma for share in _RADII_IN_SIGMAS}
    return pd.DataFrame(
        {
            "rule": rule.name,
            **level,
            "rows": len(own := radii.get(rule.name, pd.Series(dtype=float))),
            **{column: (own >= radius).mean() for column, radius in shown.items()},
        }
        for rule in rules
    )
