"""The size of a regression's numbers, so that its rules train alike in dollars and in millions."""

from typing import Any

import torch
from torch import Tensor

STRENGTH = 4.0  # a hinge then pulls about as hard beside the task as it does in a classifier
_STEPS_REMEMBERED, _FIRST_STEPS = 50, 10
_LEAST_MISS = 0.25  # of the spread, for a model that was fitted before


class Scale:
    """How much a regression's values vary, and how hard its loss pulls on them.

    The spread is the recent mean distance of the targets from their mean, or that of the outputs if it is larger: the
    outputs have none at first, and the targets may be standardised where the outputs that rules read are not.

    A squared error pulls in proportion to its root. The factor depends on the user's units, and is read from the first
    steps, in which a new model misses the targets by about the spread and the distance between their means. One that
    is already fitted misses them by far less, which ``note_real`` shows. Its rules pull however well it fits.
    """

    def __init__(self) -> None:
        self._steps, self._state = 0, torch.zeros(3, 2, dtype=torch.float32)
        self._real_miss: Tensor | None = None

    @property
    def starting(self) -> bool:
        """Whether the factor is still being read."""
        return self._steps < _FIRST_STEPS

    @torch.no_grad()
    def note_real(self, outputs: Tensor, targets: Tensor) -> None:
        """While ``starting``, take in the real batch's (rows, 1) outputs and targets."""
        self._real_miss = (outputs.float() - targets).abs().nanmean()

    @torch.no_grad()
    def measure(self, task: Tensor, targets: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Count one batch. Return the spread, and the gain that turns a distance into the task's units."""
        self._steps += 1
        old, root = self._state.to(outputs.device), task.float().abs().sqrt().reshape(())
        share, early = 1 / min(self._steps, _STEPS_REMEMBERED), (self._steps <= _FIRST_STEPS) / self._steps
        sides = targets, outputs.float()
        means = old[0].lerp(torch.stack([values.nanmean() for values in sides]), share)
        distances = torch.stack([(values - mean).abs().nanmean() for values, mean in zip(sides, means, strict=True)])
        miss = distances.nan_to_num().amax() + (means[0] - means[1]).abs().nan_to_num()
        if self._real_miss is not None:
            miss, self._real_miss = torch.where(self._real_miss < miss / 2, self._real_miss, miss), None
        new = torch.stack([means, old[1].lerp(distances, share), old[2].lerp(torch.stack([root, miss]), early)])
        self._state = torch.where(new.isfinite(), new, old)
        spread, (first_root, first_miss) = self._state[1].amax(), self._state[2]
        factor = torch.where(first_miss > 0, first_root / first_miss, 1.0)
        least = (first_miss < spread / 2) * _LEAST_MISS * spread * factor
        return spread, STRENGTH * factor * torch.maximum(root, least)

    def units(self) -> tuple[Tensor, Tensor]:
        """Return the spread, and the size of the task's loss over that of a mean squared error, as last measured."""
        spread, (first_root, first_miss) = self._state[1].amax(), self._state[2]
        return spread, torch.where(first_miss > 0, first_root / first_miss, 1.0).square()

    def state_dict(self) -> dict[str, Any]:
        """Return the state, in built-in types."""
        return {"steps": self._steps, "state": self._state.tolist()}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Restore the state, or start anew."""
        state = state or Scale().state_dict()
        self._steps, self._state = state["steps"], torch.tensor(state["state"], dtype=torch.float32)
