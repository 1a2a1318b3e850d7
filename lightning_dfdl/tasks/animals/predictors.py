"""Torchvision networks as main and knowledge predictors, trained under noise."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_dfdl.card import BalancedSampler, Predictor
from lightning_dfdl.card.knowledge import with_new_last_layer
from lightning_dfdl.errors import DataError, SetupError, require, suggest
from lightning_dfdl.smoothing import GaussianNoiseCallback
from lightning_dfdl.tasks.animals.images import AnimalImages
from lightning_dfdl.tasks.certified_runs import fit

_IMAGENET_CLASSES = 1000


def torchvision_network(name: str, outputs: int, *, pretrained: bool) -> nn.Module:
    """Return a classification network with a new last layer, and ImageNet's normalisation inside."""
    models, transforms = require("torchvision.models", "vision"), require("torchvision.transforms.v2", "vision")
    # The three families left out have auxiliary heads, or end in a convolution.
    known = [one for one in models.list_models(models) if not one.startswith(("googlenet", "inception", "squeezenet"))]
    if name not in known:
        raise SetupError(f"--backbone has no choice {name!r}. {suggest(name, known)}")
    try:
        network = models.get_model(name, weights="DEFAULT" if pretrained else None)
    except OSError as error:
        raise DataError(f"Cannot download the weights of {name} ({error}). Pass --no-pretrained.") from error
    network = with_new_last_layer(network, _IMAGENET_CLASSES, outputs)
    return nn.Sequential(transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), network)


class _Learner(L.LightningModule):
    """Cross-entropy on class indices. On 0/1 targets, positive and negative rows weigh half each."""

    def __init__(self, network: nn.Module, positive_rate: Tensor | None) -> None:
        super().__init__()
        self.network, self.positive_rate = network, positive_rate

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        logits, targets = self.network(batch[0]), batch[1]
        if self.positive_rate is None:
            return F.cross_entropy(logits, targets)
        rate = self.positive_rate.to(logits.device)
        return F.binary_cross_entropy_with_logits(logits, targets.float(), 0.5 / torch.where(targets, rate, 1 - rate))

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), lr=3e-4)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, int(self.trainer.estimated_stepping_batches))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


@dataclass(frozen=True)
class Zoo:
    """Trains predictors, and keeps each in ``folder``, so that a run which was stopped goes on from the next."""

    images: AnimalImages
    sigma: float
    backbone: str
    pretrained: bool
    epochs: int
    batch_size: int
    workers: int
    folder: Path
    seed: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)

    def main(self, predicates: Sequence[str], parents: Tensor) -> Predictor:
        """Train the main predictor."""
        return Predictor(self._trained("main", len(predicates), parents), predicates, "softmax")

    def shared(self, predicates: Sequence[str], truth: Tensor) -> list[Predictor]:
        """Train one backbone with an output for each predicate."""
        rate = truth[list(self.images.animals)].float().mean(dim=0)
        return [Predictor(self._trained("knowledge", len(predicates), truth, rate), predicates, "sigmoid")]

    def separate(self, predicates: Sequence[str], truth: Tensor) -> list[Predictor]:
        """Train a network for each predicate, on half positive and half negative images, as the paper does."""
        predictors = []
        for index, name in enumerate(predicates):
            sampler = BalancedSampler(truth[list(self.images.animals), index], seed=self.seed)
            network = self._trained(f"predicate-{index}", 1, truth[:, [index]], torch.tensor([0.5]), sampler)
            predictors.append(Predictor(network, [name], "sigmoid"))
        return predictors

    def _trained(
        self, name: str, outputs: int, targets: Tensor, rate: Tensor | None = None, sampler: Any = None
    ) -> nn.Module:
        path = self.folder / f"{name}.pt"
        L.seed_everything(self.seed, verbose=False)
        network = torchvision_network(self.backbone, outputs, pretrained=self.pretrained and not path.exists())
        rows = len(sampler or self.images) // self.options.get("devices", 1)
        loader = DataLoader(
            self.images.labelled(targets),
            max(min(self.batch_size, rows), 1),
            shuffle=sampler is None,
            sampler=sampler,
            num_workers=self.workers,
            drop_last=True,  # BatchNorm cannot train on a last batch of one
        )
        callbacks = [GaussianNoiseCallback(self.sigma)]
        fit(_Learner(network, rate), loader, path, network, max_epochs=self.epochs, callbacks=callbacks, **self.options)
        return network
