"""Telling the user when a model is not used to the noise, and what to do about it."""

import warnings
from collections.abc import Callable, Mapping

from lightning_dfdl.errors import DFDLWarning
from lightning_dfdl.smoothing.noise import Copies
from lightning_dfdl.smoothing.procedure import ABSTAINED, UNLABELLED, Row
from lightning_dfdl.smoothing.scores import Output
from lightning_dfdl.smoothing.settings import Settings
from lightning_dfdl.smoothing.voting import Voter

_MANY_ROWS = 5
_MANY_SHARE, _MANY_SHARE_EARLY = 0.3, 0.5  # a count that stops early abstains on more
_LOST_SHARE, _MOST_COMPARED = 0.25, 64

Rows = Mapping[Output, Mapping[int, Row]]


def _abstentions(rows: Rows, settings: Settings) -> str | None:
    size = len(next(iter(rows.values())))
    least = min(sum(row.status == ABSTAINED for row in some.values()) for some in rows.values())
    many = max(_MANY_ROWS, size * (_MANY_SHARE_EARLY if settings.radii else _MANY_SHARE))
    return f"{least} of {size} examples abstain" if least >= many else None


def _lost_accuracy(rows: Rows, settings: Settings, voter: Voter, copies: Callable[[int], Copies]) -> str | None:
    """Noise can also drive a model to one wrong class with confidence, which shows only against its clean answers."""
    name, own = max(rows.items(), key=lambda item: sum(row.correct for row in item[1].values()))
    judged = [row for _, row in sorted(own.items()) if row.label != UNLABELLED]
    judged = judged[:: max(-(-len(judged) // _MOST_COMPARED), 1)]
    wrong = [row for row in judged if not row.correct and not (settings.radii and row.status == ABSTAINED)]
    many, size = max(_MANY_ROWS, _LOST_SHARE * len(judged)), min(2, voter.batch_size)
    if len(wrong) < many:
        return None
    clean = (voter.seeded_logits(copies(row.idx).strangers(size, distance=0))[name][0].argmax() for row in wrong)
    lost = sum(int(answer == row.label) for answer, row in zip(clean, wrong, strict=True))
    return (
        f"{lost} of {len(judged)} examples are right without noise, and abstain or go wrong under it"
        if lost >= many
        else None
    )


def symptom(rows: Rows, settings: Settings, voter: Voter, copies: Callable[[int], Copies]) -> str | None:
    """Say what shows that even the best of a model's outputs is not used to the noise, if anything does."""
    return _abstentions(rows, settings) or _lost_accuracy(rows, settings, voter, copies)


def warn(found: str, settings: Settings) -> None:
    """Name the remedies for a symptom."""
    if settings.deletion:
        remedies = "Train it under the same noise with DeletionCallback, or delete less."
    else:
        remedies = (
            "Train it under the same noise, with GaussianNoiseCallback, ConsistencyCallback or SmoothAdvCallback. "
            "If it cannot be retrained, put a denoiser in front of it with DenoisedClassifier. Or lower sigma."
        )
    warnings.warn(
        f"{found}: the model is not used to this noise ({settings.noise}). {remedies}", DFDLWarning, stacklevel=3
    )
