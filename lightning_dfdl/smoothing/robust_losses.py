"""The mathematics of training for certificates. Logits are (copies, batch, classes): noisy copies of one batch."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def smoothed_log_probabilities(logits: Tensor) -> Tensor:
    """Return log F, (batch, classes), where F is the mean of the copies' softmax outputs."""
    return logits.log_softmax(dim=-1).logsumexp(dim=0) - math.log(len(logits))


def consistency_loss(logits: Tensor, weight: float, entropy: float) -> Tensor:
    """Return ``weight * mean KL(F || F_i) + entropy * H(F)`` (Jeong and Shin, 2020), as a mean over the batch.

    >>> round(float(consistency_loss(torch.zeros(2, 1, 2), weight=5, entropy=1)), 3)  # copies that agree on a coin toss
    0.693
    """
    logits = logits.clamp(min=-1e4)  # a masked class has probability 0, and must not make 0 * inf
    log_each, log_mean = logits.log_softmax(dim=-1), smoothed_log_probabilities(logits)
    divergence = (log_mean.exp() * (log_mean - log_each)).sum(dim=-1).mean()
    return weight * divergence - entropy * (log_mean.exp() * log_mean).sum(dim=-1).mean()


def smooth_attack(
    logits_of: Callable[[Tensor], Tensor], noisy: Tensor, labels: Tensor, epsilon: float, steps: int
) -> Tensor:
    """Return the shift of length at most ``epsilon`` a row that most lowers log F of the label (Salman et al., 2019).

    Args:
        logits_of: From inputs (copies, batch, ...) to logits.
        noisy: The inputs' noisy copies, (copies, batch, ...). All copies of a row get the same shift.
        labels: Class indices (batch,), or probabilities (batch, classes).
        epsilon: The largest L2 norm.
        steps: Of projected gradient ascent, each of length ``2 * epsilon / steps``.
    """
    shift = torch.zeros_like(noisy[0], dtype=torch.promote_types(noisy.dtype, torch.float32))
    for _ in range(steps):
        with torch.enable_grad():
            logits = logits_of((noisy + shift.requires_grad_()).to(noisy.dtype)).clamp(min=-1e4)
            loss = F.cross_entropy(smoothed_log_probabilities(logits), labels, reduction="sum")
            gradient = torch.autograd.grad(loss, shift)[0].nan_to_num(0.0, 0.0, 0.0)
        shift = shift.detach() + 2 * epsilon / steps * gradient / _lengths(gradient).clamp(min=1e-20)
        shift = shift * (epsilon / _lengths(shift).clamp(min=epsilon))
    return shift


def _lengths(rows: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(rows.reshape(len(rows), -1), dim=1)
    return lengths.view(-1, *[1] * (rows.ndim - 1))
