"""The terms of the rule loss, as pure functions on tensors.

With z(x) the input of the model's last layer, h the concept head, and x' a counterfactual:

    L = (1 - alpha) L_task + alpha [beta CE(h(z(x)), c_y) + (1 - beta) (cost(h(z(x'))) + cost(model(x')))]

Each function returns the sum over rows. The caller divides by the batch size and not by the rows that a rule reached,
so that several ranks compute what one process would.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Goal(NamedTuple):
    """What each row's scores should be. A row whose weights are all zero costs nothing.

    Attributes:
        on: (rows, width) weights of single outputs that should be on. In regression, (rows, 1) values to keep.
        off: (rows, width) weights of outputs that should be off. In regression, (rows, 1) weights of ``on``.
        weights: (rows, sets) weights of sets of which some member should be on.
        sets: (rows, sets, width) members of those sets. None is empty.
    """

    on: Tensor | None = None
    off: Tensor | None = None
    weights: Tensor | None = None
    sets: Tensor | None = None


def _log_mass(log_values: Tensor, sets: Tensor) -> Tensor:
    return torch.where(sets, log_values.unsqueeze(1), -torch.inf).logsumexp(dim=2)


def softmax_cost(logits: Tensor, goal: Goal) -> Tensor:
    """Return the weighted sum of -log P(S), where P(S) is the summed softmax probability of a set's members.

    >>> softmax_cost(torch.zeros(1, 4), Goal(weights=torch.ones(1, 1), sets=torch.tensor([[[1, 1, 0, 0]]]).bool()))
    tensor(0.6931)
    """
    # A model may mask an output with -inf, and zero weight times that is NaN.
    log_p = logits.log_softmax(dim=1).clamp(min=-1e30)
    cost = log_p.new_zeros(()) if goal.on is None else -(goal.on * log_p).sum()
    if goal.weights is not None and goal.sets is not None:
        cost = cost - (goal.weights * _log_mass(log_p, goal.sets)).sum()
    return cost


def sigmoid_cost(logits: Tensor, goal: Goal) -> Tensor:
    """Return binary cross-entropies, plus -log(1 - prod(1 - p)) over each set."""
    off_cost = F.softplus(logits)
    cost = logits.new_zeros(())
    if goal.on is not None:
        cost = cost + (goal.on * F.softplus(-logits)).sum()
    if goal.off is not None:
        cost = cost + (goal.off * off_cost).sum()
    if goal.weights is not None and goal.sets is not None:
        all_off = (goal.sets * off_cost.unsqueeze(1)).sum(dim=2)
        # Where every p is tiny the product rounds to 1, and the sum of the p is the same quantity.
        exact = torch.log(-torch.expm1(-all_off.clamp(min=1e-12)))
        cost = cost - (goal.weights * torch.where(all_off > 1e-12, exact, _log_mass(logits, goal.sets))).sum()
    return cost


def bin_cost(values: Tensor, goal: Goal, edges: Tensor) -> Tensor:
    """Return the distance to the nearest bin of each set, plus the squared error of values that should be kept."""
    cost = values.new_zeros(())
    if goal.on is not None and goal.off is not None:
        cost = cost + (goal.off * (values - goal.on).square()).sum()
    if goal.weights is not None and goal.sets is not None:
        distance = (edges[:, 0] - values).relu() + (values - edges[:, 1]).relu()
        nearest = torch.where(goal.sets, distance.unsqueeze(1), torch.inf).amin(dim=2)
        cost = cost + (goal.weights * nearest).sum()
    return cost
