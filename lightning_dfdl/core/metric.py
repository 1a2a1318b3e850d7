"""Rule adherence as a torchmetrics Metric."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_dfdl.core.outputs import OutputReader, scores_in
from lightning_dfdl.core.pooling import Pooling
from lightning_dfdl.core.positions import Shape
from lightning_dfdl.errors import DFDLWarning, SetupError
from lightning_dfdl.migrations.pickles import counted_by, settings_of
from lightning_dfdl.rules.adherence import PARTS, Tally, overall
from lightning_dfdl.rules.positions import check_whole_rows
from lightning_dfdl.rules.predictions import Bools, Floats, Predictions
from lightning_dfdl.rules.ruleset import RuleSet


class RuleAdherence(Metric):
    """The mean, over the rules that have data, of how well predictions follow each. NaN when none has data.

    An exact, ``AnyOf`` or ``Never`` rule scores the share of its rows that obey. A soft rule scores 1 minus the total
    variation between its distribution and the frequencies of the predicted concepts. The state has the same shape on
    every rank, whichever rules that rank meets.

    Args:
        rules: The rules.
        pooling: For per-token outputs, as in ``DomainFaithfulCallback``.
        kwargs: Arguments of ``torchmetrics.Metric``.

    >>> from lightning_dfdl import Rule, RuleSet
    >>> rules = RuleSet([Rule("link", when=lambda x: "http" in x, then="spam")], labels=["ham", "spam"])
    >>> matches = torch.tensor([rules.match(text) for text in ["http://a", "http://b", "hello"]])
    >>> RuleAdherence(rules)(torch.tensor([[0.0, 1.0], [1.0, 0.0], [1.0, 0.0]]), matches)
    tensor(0.5000)
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    counts: Tensor

    def __init__(self, rules: RuleSet, *, pooling: Pooling | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._follow(rules, pooling)
        self.add_state("counts", torch.from_numpy(self._tally.zeros()), dist_reduce_fx="sum")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_rules" not in state:  # as release 0.1.0 pickled it
            self._follow(RuleSet(*counted_by(state), **settings_of(state["_space"])), None)
            self.counts = self.counts * PARTS

    def _follow(self, rules: RuleSet, pooling: Pooling | None) -> None:
        self._space, self._names, self._tally = rules.compiled.space, [rule.name for rule in rules], Tally(rules)
        self._rules, self._compiled = rules, rules.compiled
        self._reader = OutputReader(self._space, pooling, measuring=True)

    def _predictions(self, outputs: Any, rows: Shape) -> Predictions:
        if (
            isinstance(outputs, Tensor)
            and outputs.dtype == torch.bool
            and outputs.shape[1:] == (len(self._space.atoms),)
        ):
            return self._space.decisions(outputs.cpu().numpy())
        return self._reader.read(outputs, rows).predictions()

    def update(self, outputs: Any, matches: Tensor, original: Any = None) -> None:
        """Count a batch.

        Args:
            outputs: (rows, labels) outputs of the model, or booleans that say which labels or bins it predicts.
            matches: (rows, rules) booleans, as ``RuleSet.match`` gives them for each record. For outputs per
                token or pixel, (rows, *positions, rules), as ``matches_by_position`` gives them. A row then counts
                once, by the share of its covered positions that obey.
            original: For counterfactuals, the outputs for the rows that they were made from. ``Unchanged`` needs them.
        """
        count = len(scores_in(outputs))
        if matches.ndim > 2 and matches.shape[-1] == len(self._names):
            self._update_by_position(outputs, matches.cpu().numpy() != 0, original)
            return
        check_whole_rows(self._rules, "a `matches` of (rows, rules)", "Build it with matches_by_position.")
        if matches.shape != (count, len(self._names)):
            raise SetupError(
                f"`matches` has shape {tuple(matches.shape)}, and {count} rows under {len(self._names)} rules "
                f"need {(count, len(self._names))}. Build it from rules.match(record)."
            )
        rows, numbers = np.nonzero(
            self._compiled.standing_in_rows(matches.cpu().numpy() != 0, "row {} of the batch".format)
        )
        before = None if original is None else self._predictions(original, count)
        counts = self._tally.count(self._predictions(outputs, count), rows, numbers, before)
        self._add(counts)

    def _update_by_position(self, outputs: Any, matches: Bools, original: Any) -> None:
        shape, table = matches.shape[:-1], matches.reshape(len(matches), -1, matches.shape[-1])
        rows, places, numbers = np.nonzero(table)
        before = None if original is None else self._predictions(original, shape)
        shares = 1 / table.sum(axis=1)[rows, numbers]
        self._add(
            self._tally.count(
                self._predictions(outputs, shape), rows * table.shape[1] + places, numbers, before, shares
            )
        )

    def _add(self, counts: Any) -> None:
        self.counts = self.counts + torch.from_numpy(np.rint(counts * PARTS).astype(np.int64)).to(self.counts.device)

    def compute(self) -> Tensor:
        """Return the overall adherence."""
        return torch.tensor(overall(self._scores()), device=self.counts.device)

    def _scores(self) -> Floats:
        if doubt := self._reader.doubt(term for terms in self._tally.terms for term in terms):
            warnings.warn(doubt, DFDLWarning, stacklevel=3)
        return self._tally.scores(self.counts.cpu().numpy() / PARTS)

    def per_rule(self) -> dict[str, float]:
        """Return each rule's adherence, NaN for no data. Under DDP every rank must call it."""
        with self.sync_context():
            return dict(zip(self._names, self._scores().tolist(), strict=True))
