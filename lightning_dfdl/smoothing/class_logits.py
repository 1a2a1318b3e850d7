"""A classifier's output as logits with a gradient, whether it returns logits, probabilities or one binary score."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_dfdl.core.outputs import EndingWatch, scores_in
from lightning_dfdl.errors import SetupError


class ClassLogits:
    """Reads one classifier. Its first call shows whether it ends in a softmax or a sigmoid."""

    def __init__(self) -> None:
        self._probabilities: bool | None = None

    def of(self, classifier: Callable[[Tensor], Any], x: Tensor) -> Tensor:
        """Run the classifier, and return (batch, classes) in at least float32."""
        if self._probabilities is not None:
            return self.read(classifier(x), len(x))
        with EndingWatch() as ending:
            returned = classifier(x)
        scores = _table(returned, len(x)).detach()
        seen = ending.gave_probabilities(scores) if bool(((scores >= 0) & (scores <= 1)).all()) else False
        if seen is None:  # TorchScript and compiled code show nothing
            seen = scores.shape[1] == 1 or bool(((scores.sum(dim=1) - 1).abs() < 1e-2).all())
        self._probabilities = seen
        return self.read(returned, len(x))

    def read(self, returned: Any, rows: int) -> Tensor:
        """Do the same for what the classifier returned in another call, after a first :meth:`of`."""
        scores = _table(returned, rows)
        if scores.shape[1] > 1:
            return scores.clamp(min=1e-30).log() if self._probabilities else scores
        return torch.nn.functional.pad(scores.logit(eps=1e-7) if self._probabilities else scores, (1, 0))


def _table(returned: Any, rows: int) -> Tensor:
    scores = scores_in(returned)
    if not isinstance(scores, Tensor) or scores.ndim > 2 or (rows > 1 and scores.shape[:1] != (rows,)):
        found = f"shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
        raise SetupError(f"For {rows} inputs the model returns {found}. Return a row of class scores for each.")
    return scores.reshape(rows, -1).to(torch.promote_types(scores.dtype, torch.float32))
