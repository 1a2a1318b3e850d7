"""The word and letter MLPs, and their training under noise."""

from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset


class MLP(L.LightningModule):
    """Two hidden layers. Pixels are normalised inside, after the noise."""

    def __init__(self, images: Tensor, classes: int, width: int, weight_decay: float) -> None:
        super().__init__()
        self.lr, self.weight_decay = 0.01 * min(1, 640 / images[0].numel()), weight_decay  # wider inputs need less
        self.mean, self.std = float(images.mean()), float(images.std())
        self.layers = nn.Sequential(
            nn.Linear(images[0].numel(), width),
            nn.ReLU(inplace=True),
            nn.Linear(width, width),
            nn.ReLU(inplace=True),
            nn.Linear(width, classes),
        )

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.layers((x.flatten(1) - self.mean).mul_(1 / self.std))
        return logits

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.lr, weight_decay=self.weight_decay, fused=True)
        steps = max(int(self.trainer.estimated_stepping_batches), 10)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class AtPosition(nn.Module):
    """A letter network, looking at one position of a word."""

    def __init__(self, network: nn.Module, position: int) -> None:
        super().__init__()
        self.network, self.position = network, position

    def forward(self, x: Tensor) -> Any:
        return self.network(x[:, self.position])


def batches(inputs: Tensor, labels: Tensor, batch_size: int) -> DataLoader[Any]:
    """Return a shuffling loader that indexes whole batches at once."""
    data = TensorDataset(inputs, labels)
    return DataLoader(data, sampler=BatchSampler(RandomSampler(data), batch_size, drop_last=False), batch_size=None)
