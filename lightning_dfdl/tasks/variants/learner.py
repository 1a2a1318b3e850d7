"""An ordinary LightningModule around a task's network. It knows nothing of rules."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import lightning as L
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning_dfdl.tasks.variants.problem import Batch, Problem

Hints = Callable[[Sequence[Any]], Tensor]
SCORE = "val_score"
_WARM_UP = 0.1


class Learner(L.LightningModule):
    """Trains with AdamW, whose rate warms up and then falls linearly, and ends on its best validated weights."""

    def __init__(self, problem: Problem, hints: Hints | None = None) -> None:
        super().__init__()
        self.problem, self._hints = problem, hints
        self.network = problem.network(0 if hints is None else hints([problem.train[0][0]]).shape[1]).train()
        self.loss = F.binary_cross_entropy_with_logits if problem.rules.multilabel else F.mse_loss
        self.best_score = -math.inf
        self._best_weights: dict[str, Tensor] | None = None
        self._validated: list[tuple[Tensor, Batch]] = []

    def encode(self, records: Sequence[Any]) -> Batch:
        """Return the network's inputs."""
        batch = dict(self.problem.encode(list(records)))
        return batch if self._hints is None else batch | {"hints": self._hints(records)}

    def collate(self, samples: Sequence[tuple[Any, Any]]) -> Batch:
        """Return inputs and labels."""
        return self.encode([record for record, _ in samples]) | {"labels": labels_of(samples)}

    def train_dataloader(self) -> DataLoader[Any]:
        return loader(self.problem.train, self.problem.batch_size, self.collate, shuffle=True)

    def val_dataloader(self) -> DataLoader[Any]:
        return loader(self.problem.validation, 2 * self.problem.batch_size, self.collate)

    def forward(self, batch: Batch) -> Any:
        return self.network(batch)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return self.loss(self(batch), batch["labels"])

    def validation_step(self, batch: Batch, batch_idx: int) -> Any:
        return self(batch)

    def on_validation_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._validated.append((outputs.float().cpu(), batch))

    def on_validation_epoch_end(self) -> None:
        (outputs, batches), self._validated = zip(*self._validated, strict=True), []
        own = torch.tensor(self.problem.score(torch.cat(outputs), list(batches)), device=self.device)
        score = float(self.trainer.strategy.reduce(own))  # the mean of the ranks' shares, so that they keep one model
        self.log(SCORE, score, prog_bar=True, sync_dist=True)
        if score > self.best_score:
            self.best_score, self._best_weights = score, copy.deepcopy(self.state_dict())

    def on_train_end(self) -> None:
        if self._best_weights is not None:
            self.load_state_dict(self._best_weights)
        self._best_weights = None

    def configure_optimizers(self) -> Any:
        steps = self.problem.steps
        optimizer = torch.optim.AdamW(self.parameters(), self.problem.lr, fused=self.device.type in ("cpu", "cuda"))
        rate = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / (_WARM_UP * steps), 1, (steps - step) / ((1 - _WARM_UP) * steps))
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": rate, "interval": "step"}}

    @torch.no_grad()
    def outputs(self, records: Sequence[Any]) -> Tensor:
        """Return the outputs for any number of records. Texts are batched by length, which saves padding."""
        self.eval()
        order = np.argsort([len(record) if isinstance(record, str) else 0 for record in records], kind="stable")
        parts = np.array_split(order, math.ceil(len(records) / (4 * self.problem.batch_size)))
        batches = (self.encode([records[row] for row in part]) for part in parts)
        found = torch.cat([self(self.transfer_batch_to_device(batch, self.device, 0)).cpu() for batch in batches])
        return found[np.argsort(order)].float()


def labels_of(samples: Sequence[tuple[Any, Any]]) -> Tensor:
    """Return the targets of some ``(record, target)`` pairs."""
    return torch.from_numpy(np.array([target for _, target in samples], dtype=np.float32))


def loader(samples: Any, batch_size: int, collate: Callable[[Any], Any], *, shuffle: bool = False) -> DataLoader[Any]:
    """Return a loader over a list."""
    return DataLoader(samples, batch_size, shuffle=shuffle, collate_fn=collate)
