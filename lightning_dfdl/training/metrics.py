"""Rule adherence as a torchmetrics Metric."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_dfdl.errors import SetupError
from lightning_dfdl.rules._adherence import Tally, overall
from lightning_dfdl.rules._outputs import Bools
from lightning_dfdl.rules.ruleset import RuleSet


class RuleAdherence(Metric):
    """The mean, over the rules that have data, of how well predictions follow each. NaN when none has data.

    An exact, ``AnyOf`` or ``Never`` rule scores the share of its rows that obey. A soft rule scores 1 minus the total
    variation between its distribution and the frequencies of the predicted concepts. The state has the same shape on
    every rank, whichever rules that rank meets.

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
    _logits = False  # whether the outputs are logits, whatever the rules say that the model returns

    def __init__(self, rules: RuleSet, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._space, self._names, self._tally = rules._space, [rule.name for rule in rules], Tally(rules)
        self.add_state("counts", torch.from_numpy(self._tally.zeros()), dist_reduce_fx="sum")

    def _predictions(self, outputs: Tensor) -> Bools:
        if outputs.dtype == torch.bool and outputs.shape[1:] == (len(self._space.atoms),):
            return outputs.cpu().numpy()
        self._space.check_shape(outputs.shape, len(outputs))
        width = outputs.shape[1] if outputs.ndim == 2 else 1
        return self._space.predict(outputs.detach().cpu().double().reshape(-1, width).numpy(), are_logits=self._logits)

    def update(self, outputs: Tensor, matches: Tensor, original: Tensor | None = None) -> None:
        """Count a batch.

        Args:
            outputs: (rows, labels) outputs of the model, or booleans that say which labels or bins it predicts.
            matches: (rows, rules) booleans, as ``RuleSet.match`` gives them for each record.
            original: For counterfactuals, the outputs for the rows that they were made from. ``Unchanged`` needs them.
        """
        if matches.shape != (len(outputs), len(self._names)):
            raise SetupError(
                f"`matches` has shape {tuple(matches.shape)}, and {len(outputs)} rows under {len(self._names)} rules "
                f"need {(len(outputs), len(self._names))}. Build it from rules.match(record)."
            )
        rows, numbers = np.nonzero(matches.cpu().numpy())
        before = None if original is None else self._predictions(original)
        valid = ~outputs.isnan().unsqueeze(-1).flatten(1).any(dim=1).cpu().numpy()
        counts = self._tally.count(self._predictions(outputs), valid, rows, numbers, before)
        self.counts = self.counts + torch.from_numpy(counts).to(self.counts.device)

    def compute(self) -> Tensor:
        """Return the overall adherence."""
        return torch.tensor(overall(self._tally.scores(self.counts.cpu().numpy())), device=self.counts.device)

    def per_rule(self) -> dict[str, float]:
        """Return each rule's adherence, NaN for no data. Under DDP every rank must call it."""
        with self.sync_context():
            return dict(zip(self._names, self._tally.scores(self.counts.cpu().numpy()).tolist(), strict=True))
