"""Jaccard, F1 and PR-AUC, computed for each visit and then averaged."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_dfdl.rules import RuleSet, SwapWithin
from lightning_dfdl.tasks.medication import codes
from lightning_dfdl.tasks.medication.indications import THRESHOLD, Indications, within_category
from lightning_dfdl.tasks.medication.visits import Record
from lightning_dfdl.tasks.variants import Batch, Learner, joined
from lightning_dfdl.training import RuleAdherence

RARE = 5  # a code is rare when the training visits hold it fewer times than this
_BANDS = {"unseen": (0, 1), "seen 1-4": (1, RARE), "seen 5-19": (RARE, 20), "seen 20+": (20, np.inf)}


def per_visit(logits: Tensor, targets: Tensor) -> pd.DataFrame:
    """Return each visit's three figures. Every visit has a drug."""
    on, truth = logits.sigmoid() > THRESHOLD, targets.bool()
    both = (on & truth).sum(dim=1)
    hits = targets.gather(1, logits.argsort(dim=1, descending=True, stable=True))
    precisions = hits.cumsum(dim=1) / torch.arange(1, hits.shape[1] + 1)
    figures = {
        "Jaccard": both / (on | truth).sum(dim=1),
        "F1": 2 * both / (on.sum(dim=1) + truth.sum(dim=1)),
        "PR-AUC": (precisions * hits).sum(dim=1) / hits.sum(dim=1),
    }
    return pd.DataFrame({name: values.double().numpy() for name, values in figures.items()})


def validation_score(logits: Tensor, batches: list[Batch]) -> float:
    """Return the mean PR-AUC."""
    return float(per_visit(logits, joined(batches, "labels"))["PR-AUC"].mean())


class Exam:
    """Held-out visits, the same visits with one diagnosis swapped, and how rare each one's rule-covered codes are."""

    def __init__(
        self, samples: Sequence[tuple[Record, Any]], trained_on: Iterable[str], indications: Indications, rules: RuleSet
    ) -> None:
        self._records = [record for record, _ in samples]
        self._targets = torch.from_numpy(np.stack([target for _, target in samples]))
        counts, covered = Counter(trained_on), {group.diagnosis for group in indications}
        self._rarest = np.array(
            [
                min((counts[code] for code in record["diagnoses"] if codes.category(code) in covered), default=np.nan)
                for record in self._records
            ]
        )
        # Swaps draw on the held-out codes too, so they are not only the ones that training has practised.
        swap: SwapWithin = within_category(
            [*counts, *(code for record in self._records for code in record["diagnoses"])]
        )
        rng = np.random.default_rng(0)
        self._swapped = [swap(record, rng) or record for record in self._records]
        self._rules, self._matches = rules, torch.from_numpy(np.array([rules.match(row) for row in self._records]))

    def __call__(self, model: Learner) -> dict[str, float]:
        logits = model.outputs(self._records)
        original, swapped = per_visit(logits, self._targets), per_visit(model.outputs(self._swapped), self._targets)
        area, rarest = original["PR-AUC"], self._rarest
        return {
            **original.mean().to_dict(),
            **swapped.mean().add_prefix("swapped ").to_dict(),
            "rare PR-AUC": area[rarest < RARE].mean(),
            **{name: area[(low <= rarest) & (rarest < high)].mean() for name, (low, high) in _BANDS.items()},
            "no rule": area[np.isnan(rarest)].mean(),
            "rare share": float(np.mean(rarest < RARE)),
            "adherence": float(RuleAdherence(self._rules)(logits, self._matches)),
        }
