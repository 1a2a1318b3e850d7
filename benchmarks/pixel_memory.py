"""The peak memory of training steps with a rule on pixels, beside plain steps: 256 x 256 images with 20 classes.

Run it with MALLOC_MMAP_THRESHOLD_=65536, so that glibc hands freed tensors back and the peak repeats.
"""

import multiprocessing
import resource
import warnings
from typing import Any

import lightning as L
import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dfdl import DomainFaithfulCallback, Never, Rule, RuleAugmentDataModule, RuleSet
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.rules import Always

SIZE, CLASSES, BATCH, STEPS = 256, 20, 4, 2


def block(before: int, after: int) -> nn.Module:
    """Two convolutions, each with batch normalisation."""
    layers = [
        (nn.Conv2d(n, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(inplace=True)) for n in (before, after)
    ]
    return nn.Sequential(*layers[0], *layers[1])


class UNet(L.LightningModule):
    """Two levels. The narrower it is, the more of its memory the logits take."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.down, self.middle, self.up = block(3, width), block(width, 2 * width), block(3 * width, width)
        self.out = nn.Conv2d(width, CLASSES, 1)

    def forward(self, images: Tensor) -> Any:
        skip = self.down(images)
        middle = nn.functional.interpolate(self.middle(nn.functional.max_pool2d(skip, 2)), scale_factor=2)
        return self.out(self.up(torch.cat([skip, middle], dim=1)))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters())


def fit(width: int, level: Any, size: int = SIZE) -> float:
    """Return by how many MiB some steps raise the process's peak. The rule covers every pixel."""
    rows = TensorDataset(torch.rand(BATCH * STEPS, 3, size, size), torch.randint(CLASSES, (BATCH * STEPS, size, size)))
    data: Any = DataLoader(rows, batch_size=BATCH)
    callbacks: list[Any] = []
    if level:
        rules = RuleSet([Rule("never", Always(), Never("1"), lambda x, rng: x / 2, level=level)], range(CLASSES))
        data, callbacks = RuleAugmentDataModule(data, rules), [DomainFaithfulCallback(rules)]
    trainer = L.Trainer(max_epochs=1, accelerator="cpu", barebones=True, callbacks=callbacks)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    trainer.fit(UNet(width), data)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def measured(width: int, level: Any) -> float:
    """Small images first, so that the code that gets loaded does not count."""
    fit(width, level, size=8)
    return fit(width, level)


def main() -> None:
    """Run each setting in a process of its own."""
    warnings.simplefilter("ignore")
    rows = []
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for width in (8, 32):
            plain, should, must = (pool.apply(measured, (width, level)) for level in (None, "should", "must"))
            rows.append({"width": width, "plain MiB": plain, "should": should / plain, "must": must / plain})
    print_table(pd.DataFrame(rows), "Peak memory, in times a plain step's")


if __name__ == "__main__":
    main()
