"""What the reasoner and SWEEN share: fitting a few weights by cross-entropy, in a Trainer of either package."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_dfdl._namespaces import EitherModule
from lightning_dfdl.errors import SetupError
from lightning_dfdl.smoothing.arguments import as_number


class Combiner(EitherModule):
    """Learns from batches ``(inputs, class)`` with Adam, whose rate falls along a cosine where the run has an end."""

    def __init__(self, lr: float) -> None:
        super().__init__()
        if not as_number(lr) > 0:
            raise SetupError(f"lr must be above 0, got {lr!r}.")
        self.lr = float(lr)

    def _loss(self, batch: Any, stage: str) -> Tensor:
        inputs, labels = batch
        logits = self(inputs)
        loss = F.cross_entropy(logits, labels)
        if stage == "train":
            self.log("train_loss", loss, prog_bar=True)
        else:
            accuracy = (logits.argmax(dim=1) == labels).float().mean()
            self.log_dict({f"{stage}_loss": loss, f"{stage}_acc": accuracy}, sync_dist=True, batch_size=len(labels))
        return loss

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self._loss(batch, "train")

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._loss(batch, "val")

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._loss(batch, "test")

    def predict_step(self, batch: Any, batch_idx: int) -> Any:
        return self(batch if isinstance(batch, Tensor) else batch[0])

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return what Adam trains."""
        return [{"params": [parameter for parameter in self.parameters() if parameter.requires_grad]}]

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameter_groups(), lr=self.lr)
        steps = self.trainer.estimated_stepping_batches
        if not 0 < steps < math.inf:
            return optimizer
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: (1 + math.cos(math.pi * min(step / steps, 1))) / 2
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
