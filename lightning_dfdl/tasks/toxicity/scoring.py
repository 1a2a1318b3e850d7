"""What the rule gains, and its price."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torchmetrics.functional.classification import binary_auroc

from lightning_dfdl.tasks.toxicity.comments import LABELS, Comment
from lightning_dfdl.tasks.toxicity.insertion import Insertion
from lightning_dfdl.tasks.variants import Batch, Learner, joined
from lightning_dfdl.training import RuleAdherence

MOST_EDITED = 1000
CONFIDENT = 0.1  # a comment is harmless with confidence when no label is this likely


def auc(logits: Tensor, labels: Tensor) -> float:
    """Return the area under the ROC curve, or NaN unless both classes occur."""
    return float(binary_auroc(logits.double().sigmoid(), labels.long())) if 0 < labels.sum() < len(labels) else np.nan


def _areas(logits: Tensor, labels: Tensor) -> dict[str, float]:
    areas = {label: auc(logits[:, place], labels[:, place]) for place, label in enumerate(LABELS)}
    known = [area for area in areas.values() if not np.isnan(area)]
    return {"AUC": float(np.mean(known)) if known else np.nan, **areas}


def validation_score(logits: Tensor, batches: list[Batch]) -> float:
    """Return the mean AUC over the labels."""
    return _areas(logits, joined(batches, "labels"))["AUC"]


def harmless(model: Learner, texts: Sequence[str]) -> set[str]:
    """Return the comments that a model takes for harmless with confidence."""
    sure = (model.outputs(texts).sigmoid() < CONFIDENT).all(dim=1)
    return {text for text, is_sure in zip(texts, sure.tolist(), strict=True) if is_sure}


def _flagged(logits: Tensor) -> float:
    return float((logits[:, 0] > 0).float().mean())


class Exam:
    """Held-out comments, and those without any label or listed word again, with each kind of word inserted.

    A comment is flagged when its probability of ``toxic`` passes one half.
    """

    def __init__(
        self,
        comments: Sequence[Comment],
        is_listed: Callable[[str], bool],
        insertions: Mapping[str, Insertion],
        probes: Mapping[str, Sequence[str]],
    ) -> None:
        self._texts, self._labels = [text for text, _ in comments], torch.tensor([labels for _, labels in comments])
        self._clean, rng = self._labels.sum(dim=1) == 0, np.random.default_rng(0)
        self._chosen = [row for row, text in enumerate(self._texts) if self._clean[row] and not is_listed(text)]
        del self._chosen[MOST_EDITED:]
        self._edited = {
            name: [str(put(self._texts[row], rng)) for row in self._chosen] for name, put in insertions.items()
        }
        self._probes = probes

    def __call__(self, model: Learner) -> dict[str, float]:
        logits, rules = model.outputs(self._texts), model.problem.rules
        matches = torch.tensor([rules.match(text) for text in self._texts])
        figures = _areas(logits, self._labels) | {"adherence": float(RuleAdherence(rules)(logits, matches))}
        figures["flagged: clean"] = _flagged(logits[self._clean])
        figures["flagged: clean, under no rule"] = _flagged(logits[self._clean & ~matches.any(dim=1)])
        figures["flagged: clean, if guarded"] = _flagged(logits.masked_fill(matches.any(1, True), 1)[self._clean])
        for name, texts in self._edited.items():
            edited = model.outputs(texts) if texts else logits[:0]
            is_edited = torch.arange(2 * len(texts)) < len(texts)
            figures[f"flagged: {name}"] = _flagged(edited)
            figures[f"AUC: {name}"] = auc(torch.cat([edited, logits[self._chosen]])[:, 0], is_edited)
        return figures | {f"flagged: {name}": _flagged(model.outputs(texts)) for name, texts in self._probes.items()}
