"""``CARDReasoner``."""

from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from lightning_dfdl.card.clause_set import ClauseSet
from lightning_dfdl.card.confidences import check_confidences
from lightning_dfdl.card.explanation import Explanation
from lightning_dfdl.card.folded import FoldedScore, RelaxedScore
from lightning_dfdl.card.statement import Direction
from lightning_dfdl.card.trainable import Combiner
from lightning_dfdl.errors import ClauseError, SetupError, suggest

_RELAXATIONS = ("logic", "random")
_RELAXED_LR_SHARE = 0.02  # A and B move truths in [0, 1] directly; the weights move on a log scale


class CARDReasoner(Combiner):
    """From predictors' confidences to the class that breaks the clauses least.

    ``trainer.fit`` learns the weights, which stay positive, from batches ``(confidences, class)``: those of a
    ``PseudoDataModule``, or real noisy outputs. ``load_from_checkpoint`` needs no arguments.

    >>> clauses = ClauseSet.parse("cat => furry", classes=["cat", "whale"], predicates=["furry"])
    >>> CARDReasoner(clauses).penalties(torch.tensor([[0.25]])).tolist()
    [[0.75, 0.0]]

    Args:
        clauses: A ``ClauseSet``, or its ``to_text()``. Weights start as it gives them, by default at 1.
        relax: Also train each clause's body, starting from the ``"logic"`` or from ``"random"`` values.
        lr: Adam's learning rate on the logarithms of the weights.
    """

    start: Tensor

    def __init__(self, clauses: ClauseSet | str, *, relax: str | None = None, lr: float = 0.05) -> None:
        super().__init__(lr)
        self.clauses = ClauseSet.parse(clauses) if isinstance(clauses, str) else clauses
        if not isinstance(self.clauses, ClauseSet):
            raise SetupError(f"clauses must be a ClauseSet, got a {type(clauses).__name__}. Use ClauseSet.parse.")
        if relax is not None and relax not in _RELAXATIONS:
            raise SetupError(f"relax cannot be {relax!r}. {suggest(relax, _RELAXATIONS)}")
        if relax is not None and self.clauses.cost != "linear":
            raise SetupError('relax needs linear costs. Pass clauses.replace(cost="linear").')
        self.relax = relax
        self.save_hyperparameters({"clauses": self.clauses.to_text(), "relax": relax, "lr": self.lr}, logger=False)
        self.score = FoldedScore(self.clauses) if relax is None else RelaxedScore(self.clauses, relax)
        self.register_buffer("start", torch.tensor(self.clauses.weights))
        self.log_gain = nn.Parameter(torch.zeros_like(self.start))

    @property
    def weights(self) -> Tensor:
        """The current weights, in the order of ``clauses.weights``."""
        return self.start * self.log_gain.exp()

    def fitted_clauses(self) -> ClauseSet:
        """Return the clauses with the current weights, to read, save or export."""
        if self.relax is not None:
            raise ClauseError("A relaxed reasoner's bodies are no longer logic. Save its checkpoint instead.")
        return self.clauses.replace(weights=self.weights.tolist())

    def _prepare(self, s: Any, *, check: bool) -> tuple[Tensor, Tensor]:
        """Return the confidences, and a weight for each clause."""
        s = torch.as_tensor(s, dtype=self.start.dtype, device=self.start.device) if not torch.is_tensor(s) else s
        check_confidences(s, self.clauses.predicates, values=check)
        dtype = self.start.dtype if self.relax else torch.promote_types(s.dtype, self.start.dtype)
        return s.to(dtype), self.weights.to(dtype)[self.score.slot]

    def forward(self, s: Tensor, *, check: bool = True) -> Tensor:
        """Return logits (batch, classes) for confidences (batch, predicates): ``-penalties``, up to a constant a row.

        ``check=False`` skips the test that confidences lie in [0, 1], which on a GPU waits for the device.
        ``torch.export`` leaves it out too.
        """
        s, w = self._prepare(s, check=check)
        # Half precision cannot tell apart sums of thousands of terms.
        with torch.autocast(s.device.type, enabled=False):
            logits: Tensor = self.score(s, w)
        return logits

    def penalties(self, s: Tensor) -> Tensor:
        """Return each class's weighted clause score, (batch, classes). The prediction is its argmin."""
        s, w = self._prepare(s, check=True)
        with torch.autocast(s.device.type, enabled=False):
            # A class pays for its own `class => body`, and for every other class's `body => class`.
            own, sufficient = self.score(s, w * self.score.necessary), self.score(s, w * ~self.score.necessary)
        penalties: Tensor = sufficient.sum(dim=1, keepdim=True) - sufficient - own
        return penalties

    @torch.no_grad()
    def explain(self, s: Tensor) -> Any:
        """Name the clauses that decided a prediction, or overturned the main predictor.

        Returns an ``Explanation`` for one row of confidences, and a list of them for a batch.
        """
        s = torch.as_tensor(s, dtype=None if torch.is_tensor(s) else self.start.dtype, device=self.start.device)
        if s.ndim == 1:
            return self.explain(s[None])[0]
        rows, w = self._prepare(s, check=True)
        return [self._explain(row, logits, w) for row, logits in zip(rows, self(rows), strict=True)]

    def _explain(self, s: Tensor, logits: Tensor, w: Tensor) -> Explanation:
        classes, label = self.clauses.classes, self.score.label
        chosen, runner_up = logits.argsort(descending=True, stable=True)[:2].tolist()
        main = self._main_prediction(s)
        rival = runner_up if main is None or main == chosen else main
        side = (label == chosen).int() - (label == rival).int()
        contributions = side * w * self.score.terms(s[None])[0]
        frame = pd.DataFrame({"clause": self.score.texts, "weight": w.tolist(), "contribution": contributions.tolist()})
        frame = frame[side.bool().tolist()].sort_values("contribution", ascending=False, kind="stable")
        main_name = None if main is None else classes[main]
        return Explanation(classes[chosen], main_name, classes[rival], frame.reset_index(drop=True))

    def _main_prediction(self, s: Tensor) -> int | None:
        confidence = dict(zip(self.clauses.predicates, s.tolist(), strict=True))
        main = [one for one in self.clauses.statements if one.direction is Direction.BOTH and len(one.body) == 1]
        logits = dict.fromkeys(self.clauses.classes, 0.0)
        for one in main:
            name, negated = one.body[0]
            logits[one.label] += (2 * confidence[name] - 1) * (-1 if negated else 1)
        return list(logits.values()).index(max(logits.values())) if main else None

    def parameter_groups(self) -> list[dict[str, Any]]:
        bodies = [{"params": list(self.score.parameters()), "lr": self.lr * _RELAXED_LR_SHARE}] if self.relax else []
        return [{"params": [self.log_gain]}, *bodies]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        text = checkpoint.get("hyper_parameters", {}).get("clauses")
        if text is not None and _logic(ClauseSet.parse(text)) != _logic(self.clauses):
            raise ClauseError("The checkpoint's weights belong to other clauses. Load it without passing clauses.")


def _logic(clauses: ClauseSet) -> ClauseSet:
    return clauses.replace(weights=[1.0] * len(clauses.weights))
