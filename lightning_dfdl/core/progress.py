"""Following how often the counterfactuals of training obey the rules that have no target, for the closing table."""

import numpy as np
import torch
from torch import Tensor

from lightning_dfdl.core.batch import RuleBatch
from lightning_dfdl.core.entry_costs import EntryCosts, by_rules, counted
from lightning_dfdl.core.flat import added_up
from lightning_dfdl.rules.predictions import Floats
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.rules.terms import Shares

_JUDGED_EVERY, _ROWS_REMEMBERED = 16, 100


class Progress:
    """Judges one batch in 16, on the device. A soft rule, and one that trains on its row's label, have no figure."""

    def __init__(self, rules: RuleSet) -> None:
        compiled = rules.compiled
        soft = np.array([any(isinstance(term, Shares) for term in terms) for terms in compiled.terms])
        self._judged = ~soft & (compiled.compares | ~np.array(compiled.paired))
        terms = [own if judged else () for own, judged in zip(compiled.terms, self._judged, strict=True)]
        self._judge = EntryCosts(compiled.space, terms, [True] * len(rules))
        self._batches, self._counts = 0, torch.zeros(2, 2, len(rules), dtype=torch.float32)

    def observe(self, made: RuleBatch, after: Tensor, before: Tensor | None) -> None:
        """Take in the logits of a batch's counterfactuals."""
        self._batches += 1
        if self._batches % _JUDGED_EVERY == 1:
            with torch.no_grad():
                counts = added_up(self._count, made, after, before).float()
            first, recent = self._counts.to(counts.device)
            recent = recent * (-counts[1] / _ROWS_REMEMBERED).exp() + counts
            self._counts = torch.stack([torch.where(first[1] > 0, first, counts), recent])

    def _count(self, flat: RuleBatch, after: Tensor, before: Tensor | None) -> Tensor:
        found = list(self._judge(after, flat, before))
        return counted(by_rules(after, flat, found, len(self._judged)), flat, found)

    def adherence(self) -> Floats:
        """Return (2, rules): each rule's adherence at first and of late, or NaN. This waits for the device."""
        broken, seen = self._counts.cpu().numpy().astype(np.float64).transpose(1, 0, 2)
        return np.where((seen > 0) & self._judged, 1 - broken / np.maximum(seen, 1e-12), np.nan)
