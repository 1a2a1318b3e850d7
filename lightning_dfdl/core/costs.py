"""The mathematics of the rule loss: what each kind of output makes of a set of labels, as functions on tensors.

Each function takes (terms, width) logits, or a regression's values, and returns one number a term.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_dfdl.core.containers import to_device
from lightning_dfdl.rules.terms import SLACK

_FAR = 1e30  # a model may mask an output with -inf, and zero times that is NaN


class Literals(NamedTuple):
    """Sets of labels or bins, padded to one length.

    Attributes:
        atoms: (terms, length) their members. Padding repeats the first.
        signs: (terms, length) 1 for a member that should be on, -1 for one that should be off, and 0 for padding.
    """

    atoms: Tensor
    signs: Tensor

    def allowed(self, width: int) -> Tensor:
        """Return (terms, width) masks for outputs of which only one is on: the members, or with -1 all others."""
        members = torch.zeros(len(self.atoms), width, dtype=torch.bool, device=self.atoms.device)
        return members.scatter_(1, self.atoms, True) ^ (self.signs[:, :1] < 0)


def _log_sum(values: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, values, -torch.inf).logsumexp(dim=1)


def _largest(values: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, values, -_FAR).max(dim=1).values  # amax has a far slower gradient


class OneLabel:
    """A softmax over two or more logits. With two, the second label is on above ``threshold``."""

    def __init__(self, threshold: float = 0.5) -> None:
        self._cut = math.log(threshold / (1 - threshold))

    def prepared(self, logits: Tensor) -> Tensor:
        """Return log-probabilities, which the other methods take. One logit stands for the second of two labels."""
        return (F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits).log_softmax(dim=1)

    def likelihood(self, log_p: Tensor, sets: Literals) -> Tensor:
        """Return -log P(S), where P(S) is the summed probability of the allowed labels.

        >>> OneLabel().likelihood(torch.full((1, 4), 0.25).log(), Literals(torch.tensor([[0, 1]]), torch.ones(1, 2)))
        tensor([0.6931])
        """
        return -_log_sum(log_p.clamp(min=-_FAR), sets.allowed(log_p.shape[1]))

    def _cut_off(self, log_p: Tensor) -> Tensor:
        return torch.stack([log_p[:, 0], log_p[:, 1] - self._cut], dim=1) if self._cut else log_p

    def margin(self, log_p: Tensor, sets: Literals) -> Tensor:
        """Return how far the best allowed logit leads the best other one. A row obeys where that is positive."""
        allowed, shifted = sets.allowed(log_p.shape[1]), self._cut_off(log_p).clamp(min=-_FAR)
        return _largest(shifted, allowed) - _largest(shifted, ~allowed)

    def score(self, log_p: Tensor, sets: Literals) -> Tensor:
        """Return the log-odds of P(S)."""
        inside, log_p = sets.allowed(log_p.shape[1]), log_p.clamp(min=-1e4)
        return torch.where(inside, log_p, -1e4).logsumexp(dim=1) - torch.where(inside, -1e4, log_p).logsumexp(dim=1)

    def natural(self, scores: Tensor) -> Tensor:
        """Return a ``score`` in the units in which rules state it."""
        return scores.sigmoid()

    def apart(self, after: Tensor, before: Tensor, free: Tensor) -> Tensor:
        """Return the largest move of the log-odds between any two labels, beyond what is ``free``."""
        moves = after.clamp(min=-1e4) - before.clamp(min=-1e4)
        return (moves.amax(dim=1) - moves.amin(dim=1) - free).relu()

    def shift(self, after: Tensor, before: Tensor) -> Tensor:
        """Return the largest move of a probability."""
        return (after.exp() - before.exp()).abs().amax(dim=1)

    def differs(self, after: Tensor, before: Tensor) -> Tensor:
        """Return where the decisions differ."""
        return self._cut_off(after).argmax(dim=1) != self._cut_off(before).argmax(dim=1)

    def against(self, log_p: Tensor, targets: Tensor, known: Tensor) -> Tensor:
        """Return the cross-entropy against rows of weights."""
        return -(known * targets * log_p.clamp(min=-_FAR)).sum(dim=1)


class SeveralLabels:
    """A sigmoid on each logit. A set holds when any of its members is as its sign says.

    The methods on sets take only the members' own logits, (terms, length), so that their cost does not grow with the
    number of labels.
    """

    def __init__(self, threshold: float = 0.5) -> None:
        self._cut = math.log(threshold / (1 - threshold))

    def prepared(self, logits: Tensor) -> Tensor:
        """Return the logits, with masked ones finite."""
        return logits.clamp(min=-1e4)

    def _log_none_and_any(self, logits: Tensor, sets: Literals) -> tuple[Tensor, Tensor]:
        signed, members = logits * sets.signs, sets.signs != 0
        none = (members * F.softplus(signed)).sum(dim=1)
        # Where every p is tiny the product rounds to 1, and the sum of the p is the same quantity.
        exact = torch.log(-torch.expm1(-none.clamp(min=1e-12)))
        return -none, torch.where(none > 1e-12, exact, _log_sum(signed, members))

    def likelihood(self, logits: Tensor, sets: Literals) -> Tensor:
        """Return -log(1 - prod(1 - p)), where p is each member's probability of being as its sign says."""
        return -self._log_none_and_any(logits, sets)[1]

    def margin(self, logits: Tensor, sets: Literals) -> Tensor:
        """Return how far the best member is on the right side of the threshold."""
        return _largest((logits - self._cut) * sets.signs, sets.signs != 0)

    def score(self, logits: Tensor, sets: Literals) -> Tensor:
        """Return the log-odds that some member is on."""
        none, some = self._log_none_and_any(logits, sets)
        return some - none

    def natural(self, scores: Tensor) -> Tensor:
        """Return a ``score`` in the units in which rules state it."""
        return scores.sigmoid()

    def apart(self, after: Tensor, before: Tensor, free: Tensor) -> Tensor:
        """Return the summed moves of the logits, each beyond what is ``free``."""
        return ((after - before).abs() - free[:, None]).relu().sum(dim=1)

    def shift(self, after: Tensor, before: Tensor) -> Tensor:
        """Return the largest move of a probability."""
        return (after.sigmoid() - before.sigmoid()).abs().amax(dim=1)

    def differs(self, after: Tensor, before: Tensor) -> Tensor:
        """Return where any decision differs."""
        return ((after > self._cut) != (before > self._cut)).any(dim=1)

    def against(self, logits: Tensor, targets: Tensor, known: Tensor) -> Tensor:
        """Return the summed binary cross-entropies against the labels that are known."""
        return (known * F.binary_cross_entropy_with_logits(logits, targets, reduction="none")).sum(dim=1)


class Value:
    """A regression's values, and its (bins, 2) half-open bins."""

    def __init__(self, edges: Tensor) -> None:
        self._edges = edges

    def prepared(self, values: Tensor) -> Tensor:
        """Return the values."""
        return values

    def _edges_beside(self, values: Tensor) -> Tensor:
        return to_device(self._edges, values.device, values.dtype).clamp(-_FAR, _FAR)

    def _depth(self, values: Tensor) -> Tensor:
        """Return (terms, bins) distances to the nearer edge: positive inside a bin, and negative outside."""
        edges = self._edges_beside(values)
        return torch.minimum(values - edges[:, 0], edges[:, 1] - values)

    def likelihood(self, values: Tensor, sets: Literals) -> Tensor:
        """Return the distance to the nearest allowed bin."""
        return (-_largest(self._depth(values), sets.allowed(len(self._edges)))).relu()

    def margin(self, values: Tensor, sets: Literals) -> Tensor:
        """Return the distance to where the set ends: positive if the value obeys. Bins that touch count as one.

        A forbidden value is led out by an edge that has another bin behind it, if there is one.
        """
        edges, obeys = self._edges_beside(values), self.holds(values, sets)
        low, high, points = edges[:, :1], edges[:, 1:], edges.flatten()
        below, above = (low < points) & (points <= high), (low <= points) & (points < high)
        members = Literals(sets.atoms, sets.signs.abs()).allowed(len(edges)).to(values.dtype)
        ends = (members @ below.to(values.dtype) > 0) != (members @ above.to(values.dtype) > 0)
        shared = ends & below.any(dim=0) & above.any(dim=0)
        ends = torch.where((shared.any(dim=1) & ~obeys & (sets.signs[:, 0] < 0))[:, None], shared, ends)
        distances = -_largest(-torch.where(values >= points, values - points, points - values), ends)
        return torch.where(obeys, distances, -distances)

    def holds(self, values: Tensor, sets: Literals) -> Tensor:
        """Return where a value lies in one of the bins or, with -1, in none. A bin holds its lower edge."""
        inside = self._inside(values).gather(1, sets.atoms).any(dim=1)
        return (inside == (sets.signs[:, 0] > 0)) & values[:, 0].isfinite()

    def _inside(self, values: Tensor) -> Tensor:
        edges = self._edges_beside(values)
        return (edges[:, 0] <= values) & (values < edges[:, 1])

    def score(self, values: Tensor, sets: Literals) -> Tensor:
        """Return the value of each set's output."""
        return values.gather(1, sets.atoms[:, :1])[:, 0]

    def natural(self, scores: Tensor) -> Tensor:
        """Return a ``score`` in the units in which rules state it."""
        return scores

    def apart(self, after: Tensor, before: Tensor, free: Tensor) -> Tensor:
        """Return the move beyond what is ``free``."""
        return (self.shift(after, before) - free).relu()

    def shift(self, after: Tensor, before: Tensor) -> Tensor:
        """Return the largest move."""
        return (after - before).abs().amax(dim=1)

    def differs(self, after: Tensor, before: Tensor) -> Tensor:
        """Return where the values lie in different bins, or differ and lie in none."""
        inside = self._inside(after)
        apart = ~inside.any(dim=1) & (self.shift(after, before) > SLACK * before[:, 0].abs())
        return (inside != self._inside(before)).any(dim=1) | apart

    def against(self, values: Tensor, targets: Tensor, known: Tensor) -> Tensor:
        """Return the squared error against the values that are known."""
        return (known * (values - targets).square()).sum(dim=1)
