"""A training step's cost and certification's speed on one accelerator. ``make gpu-check`` runs this.

The data is generated and the networks start from random weights, so nothing is downloaded. Each part runs for a fixed
number of steps or copies, and the figures go to ``--out``.
"""

import json
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import lightning as L
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dfdl import DomainFaithfulCallback, Rule, RuleAugmentDataModule, RuleSet, certify, cluster_trainer
from lightning_dfdl._files import write_text
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.rules import Between, SetField
from lightning_dfdl.tasks import recipe

CLASSES, BATCH, WARM_UP, SIGMA, MARK = 10, 128, 3, 0.5, 7.0
RULES = RuleSet([Rule("mark", Between(low=MARK, field=0), "1", SetField(0, MARK))], labels=range(CLASSES))


def conv_net() -> nn.Module:
    """Return eight convolutions with BatchNorm, for 32 x 32 colour images."""
    layers: list[nn.Module] = [nn.Unflatten(1, (3, 32, 32))]
    for before, after in pairwise([3, 64, 64, 128, 128, 256, 256, 512, 512]):
        stride = 2 if after == 2 * before else 1
        layers += [nn.Conv2d(before, after, 3, stride, padding=1), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, CLASSES))


# Each takes flat rows of this many numbers.
NETWORKS: dict[str, tuple[int, Callable[[], nn.Module]]] = {
    "MLP": (784, lambda: nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, CLASSES))),
    "ConvNet": (3 * 32 * 32, conv_net),
}


def now(device: torch.device) -> float:
    """Return the time once the device has done all its work."""
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


class Learner(L.LightningModule):
    """With ``by_hand``, its own step adds the rule's loss on the model's outputs."""

    def __init__(self, network: nn.Module, by_hand: bool) -> None:
        super().__init__()
        self.network, self.by_hand, self.began, self.seconds = network, by_hand, 0.0, 0.0

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        x, y = batch
        loss = F.cross_entropy(self.network(x), y)
        if not self.by_hand:
            return loss
        marked = x.clone()
        marked[:, 0] = MARK
        return 0.8 * loss + 0.2 * F.cross_entropy(self.network(marked), torch.ones_like(y))

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if batch_idx == WARM_UP:
            self.began = now(self.device)

    def on_train_epoch_end(self) -> None:
        self.seconds = now(self.device) - self.began

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-4)


def step_ms(name: str, way: str, steps: int, options: dict[str, Any]) -> float:
    """Return the milliseconds of one step, loading included."""
    (width, build), rows = NETWORKS[name], BATCH * (steps + WARM_UP)
    data: Any = DataLoader(TensorDataset(torch.randn(rows, width), torch.randint(CLASSES, (rows,))), BATCH)
    learner, callbacks = Learner(build(), by_hand=way == "by hand"), []
    if way == "plugin":
        data, callbacks = RuleAugmentDataModule(data, RULES), [DomainFaithfulCallback(RULES, 0.2)]
    cluster_trainer(max_epochs=1, callbacks=callbacks, enable_progress_bar=False, **options).fit(learner, data)
    return learner.seconds / steps * 1000


@torch.no_grad()
def plain_loop(network: nn.Module, examples: list[tuple[Tensor, int]], n: int) -> None:
    """Count votes as the method's first implementation does: batches of 1,000, each read on the host."""
    for x, _ in examples:
        for size in (100, *(min(1000, n - start) for start in range(0, n, 1000))):
            network(x + SIGMA * torch.randn(size, len(x), device=x.device)).argmax(dim=1).cpu().bincount()


def copies_a_second(name: str, way: str, n: int, device: torch.device, examples: int = 4) -> float:
    """Return the rate of a whole certification, its checks and trials included."""
    width, build = NETWORKS[name]
    network, data = build().to(device).eval(), [(x, 0) for x in torch.rand(examples, width, device=device)]
    plain_loop(network, data[:1], 1)
    began = now(device)
    if way == "certify":
        certify(network, data, SIGMA, n, progress=False)
    else:
        plain_loop(network, data, n)
    return examples * n / (now(device) - began)


def main(
    accelerator: recipe.Accelerator = "gpu",
    networks: str = ",".join(NETWORKS),
    repeats: int = 3,
    quick: recipe.Quick = False,
    out: Path = Path("runs/gpu-check/figures.json"),
) -> None:
    """Time each way in turns, and give the median and the range."""
    options = recipe.trainer_options(accelerator, 1)
    device = cluster_trainer(**options).strategy.root_device
    steps, n = (2, 200) if quick else (100, 100_000)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    rows: list[dict[str, Any]] = []
    for name in recipe.choose("--networks", networks, NETWORKS):
        parts: list[tuple[str, tuple[str, ...], Callable[[str], float]]] = [
            ("ms a step", ("no rules", "by hand", "plugin"), partial(step_ms, name, steps=steps, options=options)),
            ("copies a second", ("plain loop", "certify"), partial(copies_a_second, name, n=n, device=device)),
        ]
        for unit, ways, measure in parts:
            turns = [[measure(way) for way in ways] for _ in range(repeats)]
            for way, values in zip(ways, zip(*turns, strict=True), strict=True):
                figures = {"median": median(values), "least": min(values), "most": max(values)}
                rows.append({"network": name, "way": way, "unit": unit, **figures})
            write_text(out, json.dumps({"device": hardware, "torch": torch.__version__, "results": rows}, indent=2))
    print_table(pd.DataFrame(rows), f"On {hardware}; written to {out}")


if __name__ == "__main__":
    recipe.run(main)
