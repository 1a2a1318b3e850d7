"""SWEEN, the ensemble baseline."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from lightning_dfdl.card.pipeline import logits_in
from lightning_dfdl.card.trainable import Combiner
from lightning_dfdl.errors import SetupError
from lightning_dfdl.smoothing.modules import evaluating


class SWEEN(Combiner):
    """A learned weighted average of several trained classifiers' softmax outputs.

    Fit it on held-out batches ``(x, y)`` with a ``GaussianNoiseCallback``. Only the weights are trained: the members
    are frozen, and run in evaluation mode.

    Args:
        members: Each from a batch to logits (batch, classes).
        lr: Adam's learning rate.

    Example:
        >>> SWEEN([nn.Linear(8, 3), nn.Linear(8, 3)]).weights.tolist()
        [0.5, 0.5]
    """

    def __init__(self, members: Iterable[nn.Module], *, lr: float = 0.05) -> None:
        super().__init__(lr)
        self.members = nn.ModuleList(members)
        if not self.members:
            raise SetupError("SWEEN has no members. Pass at least one trained classifier.")
        self.members.requires_grad_(False)
        self.weight_logits = nn.Parameter(torch.zeros(len(self.members)))

    @property
    def weights(self) -> Tensor:
        """The members' shares, which sum to 1."""
        return self.weight_logits.softmax(dim=0)

    def combine(self, probabilities: Sequence[Tensor]) -> Tensor:
        """Return logits from the members' softmax outputs, where those are at hand already."""
        average = (torch.stack(list(probabilities)) * self.weights[:, None, None]).sum(dim=0)
        return average.clamp(min=torch.finfo(average.dtype).tiny).log()

    def forward(self, x: Tensor) -> Tensor:
        """Return the logarithm of the weighted average."""
        with evaluating(self.members) if self.training else nullcontext():
            return self.combine([logits_in(member(x)).softmax(dim=1) for member in self.members])
