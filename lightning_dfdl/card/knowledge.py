"""Knowledge predictors: networks that learn a class-attribute table from examples that are labelled by class."""

import copy
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from lightning_dfdl.card.pipeline import logits_in
from lightning_dfdl.card.trainable import Combiner
from lightning_dfdl.errors import DataError, SetupError


def with_new_last_layer(main: nn.Module, classes: int, outputs: int) -> nn.Module:
    """Return a trainable copy of a classifier, whose last linear layer is new and has ``outputs`` outputs."""
    holder = nn.Sequential(copy.deepcopy(main))
    fitting = [
        (path, layer)
        for path, layer in holder.named_modules()
        if isinstance(layer, nn.Linear) and layer.out_features == classes
    ]
    if not fitting:
        raise SetupError(
            f"The main predictor has no linear layer with {classes} outputs to replace. "
            "Pass network=, a function from a number of outputs to a new network."
        )
    path, last = fitting[-1]
    holder.set_submodule(path, nn.Linear(last.in_features, outputs).to(last.weight))
    return holder[0].requires_grad_(True)


class AttributeLearner(Combiner):
    """Learns from batches ``(x, class)``. Unknown values cost nothing, and an attribute's 1s weigh as its 0s do."""

    truth: Tensor
    importance: Tensor

    def __init__(self, network: nn.Module, values: Tensor, lr: float) -> None:
        super().__init__(lr)
        self.networks = nn.ModuleList([network.train()])  # as a direct child, a LightningModule would get our Trainer
        shares = [(values == value) / (values == value).float().mean(dim=0) for value in (0, 1)]
        self.register_buffer("truth", values.nan_to_num(0.0))
        self.register_buffer("importance", (shares[0] + shares[1]) / 2)

    def forward(self, x: Tensor) -> Tensor:
        logits = logits_in(self.networks[0](x))
        return logits[:, None] if logits.ndim == 1 else logits

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        logits, classes = self(batch[0]), batch[1]
        if logits.shape[1:] != self.truth.shape[1:]:
            raise SetupError(
                f"The knowledge network returns shape {tuple(logits.shape)} for {self.truth.shape[1]} attributes. "
                "Pass network=, a function from a number of outputs to a network with that many logits."
            )
        check_classes(classes, len(self.truth))
        loss = F.binary_cross_entropy_with_logits(logits, self.truth[classes.long()], self.importance[classes.long()])
        self.log("train_loss", loss, prog_bar=True)
        return loss


def check_classes(labels: Any, classes: int) -> None:
    """Refuse labels that are not row numbers of the table. Indexing would take -1 for the last row."""
    whole = isinstance(labels, Tensor) and labels.ndim == 1 and not labels.is_floating_point()
    if not whole or bool(((labels < 0) | (labels >= classes)).any()):
        raise DataError(f"Each label must be a row number of the table: an integer from 0 to {classes - 1}.")
