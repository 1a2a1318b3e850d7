"""A training step with the plugin, against a hand-written module with the same loss. Run it on a quiet machine.

The hand-written module trains its head with the model's own optimizer, and logs only its task loss. It comes in two
forms: one runs the rule's own Python functions on each row, as the plugin must, and one edits the whole batch with a
single tensor operation, which only some rules allow. Times include loading the batch.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import lightning as L
import numpy as np
import pandas as pd
import torch
import torchvision
import transformers
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.relay import WARM_UP, quartiles, step_times
from lightning_dfdl import DomainFaithfulCallback, Rule, RuleAugmentDataModule, RuleSet
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.tasks import recipe

ALPHA, BETA, CLASSES, MARK = 0.2, 0.5, 4, 7


class Plain(L.LightningModule):
    def __init__(self, trunk: nn.Module, width: int) -> None:
        super().__init__()
        self.trunk, self.out = copy.deepcopy(trunk), nn.Linear(width, CLASSES)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss = F.cross_entropy(self.out(self.trunk(batch[0])), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-4)


class HandWritten(Plain):
    def __init__(self, trunk: nn.Module, width: int) -> None:
        super().__init__(trunk, width)
        self.head = nn.Linear(width, CLASSES)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        x, y = batch[:2]
        made, wanted = batch[2] if len(batch) > 2 else x.clone(), torch.ones_like(y)
        if len(batch) == 2:
            made.flatten(1)[:, 0] = MARK
        z, z_made = self.trunk(x), self.trunk(made)
        loss = F.cross_entropy(self.out(z), y)
        self.log("loss", loss)
        rule = F.cross_entropy(self.head(z_made), wanted) + F.cross_entropy(self.out(z_made), wanted)
        return (1 - ALPHA) * loss + ALPHA * (BETA * F.cross_entropy(self.head(z), y) + (1 - BETA) * rule)


def marked(x: Tensor, rng: np.random.Generator) -> Tensor:
    x.view(-1)[0] = MARK
    return x


RULES = RuleSet([Rule("mark", lambda x: x.view(-1)[0].item() == MARK, "1", marked)], labels=range(CLASSES))


class RowByRow(TensorDataset):
    rng = np.random.default_rng(0)

    def __getitem__(self, row: int) -> Any:
        x, y = self.tensors[0][row], self.tensors[1][row]
        made = marked(x.clone(), self.rng)
        return x, y, made if RULES[0].when(made) else x


class Bert(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 512}
        self.bert = transformers.BertModel(transformers.BertConfig(vocab_size=8000, **sizes))

    def forward(self, tokens: Tensor) -> Any:
        return self.bert(tokens).pooler_output


def resnet() -> nn.Module:
    network: Any = torchvision.models.resnet18()
    network.fc = nn.Identity()
    return nn.Sequential(network)


@dataclass(frozen=True)
class Case:
    trunk: Callable[[], nn.Module]
    width: int
    inputs: Callable[[int], Tensor]
    batch_size: int
    steps: int


CASES = {
    "tiny MLP": Case(lambda: nn.Sequential(nn.Linear(16, 32), nn.ReLU()), 32, lambda n: torch.randn(n, 16), 32, 500),
    "small BERT": Case(Bert, 128, lambda n: torch.randint(8, 8000, (n, 64)), 16, 40),
    "ResNet-18": Case(resnet, 512, lambda n: torch.randn(n, 3, 32, 32), 16, 20),
}


def fit(module: L.LightningModule, data: Any, *callbacks: L.Callback, steps: int = -1) -> None:
    options = recipe.trainer_options("cpu", 1)
    L.Trainer(callbacks=list(callbacks), max_epochs=1, max_steps=steps, enable_progress_bar=False, **options).fit(
        module, data
    )


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    table = []
    for name, case in CASES.items():
        count, trunk = case.batch_size * (case.steps + WARM_UP), case.trunk()
        tensors = case.inputs(count), torch.randint(CLASSES, (count,))
        loader, by_row = (DataLoader(kind(*tensors), case.batch_size) for kind in (TensorDataset, RowByRow))
        plugin = RuleAugmentDataModule(loader, RULES), DomainFaithfulCallback(RULES, ALPHA, BETA)
        times = step_times(
            {
                "row by row": partial(fit, HandWritten(trunk, case.width), by_row),
                "plugin": partial(fit, Plain(trunk, case.width), *plugin),
                "whole batch": partial(fit, HandWritten(trunk, case.width), loader),
            }
        )
        for form in ("row by row", "whole batch"):
            hand, ours = times[form], times["plugin"]
            figures = {
                "by hand, ms": hand.median(),
                "more, ms": quartiles(ours - hand),
                "ratio": quartiles(ours / hand),
            }
            table.append({"model": name, "steps": len(times), "by hand": form, **figures})
    print_table(pd.DataFrame(table), "The plugin's step against a hand-written one: median (middle half)")


if __name__ == "__main__":
    recipe.run(main)
