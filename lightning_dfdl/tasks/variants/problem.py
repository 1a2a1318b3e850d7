"""What a task must supply for its variants to be trained."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dfdl.rules import RuleSet

Batch = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A multi-label or regression task. Every variant gets the same network, data and number of steps.

    Attributes:
        rules: Each needs a counterfactual generator.
        train: ``(record, target)`` pairs, where a target holds one number per label.
        validation: The same. It alone decides on checkpoints and settings.
        encode: Turns a list of records into a batch. ``labels``, and ``hints`` where a variant has them, are added.
        network: Builds a new network that takes so many hints. It maps a batch to (rows, labels) outputs.
        score: From the outputs for the validation batches, and those batches, to a number. More is better.
        validations: How often to validate. The best of those checkpoints is kept.
        alpha: The guess for DFDL, with ``beta``.
        tolerance: If set, weights are tuned for adherence, and the score may fall this far behind the baseline's.
    """

    rules: RuleSet
    train: Sequence[tuple[Any, Any]]
    validation: Sequence[tuple[Any, Any]]
    encode: Callable[[list[Any]], Mapping[str, Any]]
    network: Callable[[int], nn.Module]
    score: Callable[[Tensor, list[Batch]], float]
    steps: int
    batch_size: int
    lr: float
    validations: int = 1
    alpha: float = 0.2
    beta: float = 0.5
    tolerance: float | None = None

    def schedule(self) -> dict[str, Any]:
        """Return the Trainer's arguments for these steps and validations. A ``StepBar`` shows their progress."""
        every = max(self.steps // self.validations, 1)
        in_steps = {"max_epochs": -1, "check_val_every_n_epoch": None, "val_check_interval": every}
        return {"max_steps": self.steps, "num_sanity_val_steps": 0, "enable_progress_bar": False, **in_steps}


def joined(batches: list[Batch], key: str) -> Tensor:
    """Return one field of all the batches."""
    return torch.cat([batch[key] for batch in batches]).cpu()
