"""The task's own figures, from predictions that pass by in parts."""

import math

import numpy as np
import pandas as pd

from lightning_dfdl.rules.predictions import Bools, Floats, Predictions
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.rules.targets import Targets, as_predictions

MOST_SCORES = 2_000_000
_BINS = 10


class TaskFigures:
    """Accuracy, micro F1 or RMSE of all labelled rows. AUC and calibration need the scores, and keep ``MOST_SCORES``.

    Junk counts as a wrong label, and leaves the other figures without a value.
    """

    def __init__(self, space: OutputSpace, rows: int) -> None:
        self._space, self._rng = space, np.random.default_rng(0)
        self._columns = slice(1, 2) if space.binary else slice(None)
        self._share = MOST_SCORES / (rows * (1 if space.binary else len(space.labels)))
        self._sum, self._count = 0.0, 0
        self._labelled, self._scored, self._junk = False, not space.regression, False
        self._kept: list[tuple[Floats, Bools, Bools]] = []

    def add(self, predictions: Predictions, targets: Targets) -> None:
        """Count some rows."""
        labels = as_predictions(self._space, targets)
        known = labels.valid
        said, truth = predictions.take(known), labels.on[known]
        stated = ~np.isnan(targets[known]) if self._space.multilabel else np.ones(truth.shape, dtype=bool)
        if self._space.regression:
            self._sum += np.square(said.scores - targets[known]).mean(axis=1).sum()
        else:
            self._sum += (said.on & truth).sum() * (1 + self._space.multilabel)
        self._count += int((said.on & stated).sum() + truth.sum() if self._space.multilabel else known.sum())
        self._scored &= said.scored
        self._junk |= not said.valid.all()
        if self._scored and known.any():
            kept = self._rng.random(len(truth)) < self._share
            self._kept.append(
                (said.scores[kept, self._columns], truth[kept, self._columns], stated[kept, self._columns])
            )
        self._labelled = self._labelled or bool(known.any())

    def metric(self) -> dict[str, float]:
        """Return the task's own metric by its name, where there are labels."""
        mean = float(self._sum / max(self._count, 1))
        if self._space.regression:
            return {"RMSE": math.sqrt(mean)} if self._labelled else {}
        return {"accuracy" if self._space.single else "micro F1": mean} if self._labelled else {}

    def of_scores(self) -> tuple[dict[str, float], pd.DataFrame | None]:
        """Return AUC and the calibration error by name, and the calibration curve."""
        if not self._scored or self._junk or not any(len(scores) for scores, _, _ in self._kept):
            return {}, None
        scores, truth, stated = map(np.concatenate, zip(*self._kept, strict=True))
        sample = f" (of {len(scores):,} rows)" if self._share < 1 else ""
        if self._space.multilabel:
            scores, truth = scores[stated][:, None], truth[stated][:, None]
        curve = _calibration(scores, truth)
        error = np.average((curve["predicted"] - curve["observed"]).abs(), weights=curve["count"])
        return {f"AUC{sample}": _auc(scores, truth), f"calibration error{sample}": float(error)}, curve


def _auc(scores: Floats, truth: Bools) -> float:
    """Return the mean, over the columns that are both true and false somewhere, of each against the rest."""
    from sklearn.metrics import roc_auc_score  # it takes a second to load

    mixed = truth.any(axis=0) & ~truth.all(axis=0)
    each = [roc_auc_score(truth[:, column], scores[:, column]) for column in np.flatnonzero(mixed)]
    return float(np.mean(each)) if each else math.nan


def _calibration(scores: Floats, truth: Bools) -> pd.DataFrame:
    """Return, for each tenth of the top column's probability, its mean and how often that column is true."""
    top = scores.argmax(axis=1)[:, None]
    said, true = (np.take_along_axis(values, top, axis=1)[:, 0] for values in (scores, truth))
    bins = np.searchsorted(np.linspace(0, 1, _BINS + 1)[1:-1], said)
    count = np.bincount(bins)
    predicted, observed = (np.bincount(bins, values)[count > 0] / count[count > 0] for values in (said, true))
    return pd.DataFrame({"predicted": predicted, "observed": observed, "count": count[count > 0]})
