"""A training step with the plugin, against a hand-written module with the same loss. Run it on a quiet machine.

The hand-written module edits the whole batch with one tensor operation, trains its head with the model's own optimizer,
and logs only its task loss. With BatchNorm it normalises counterfactuals by their own statistics, which is cheaper than
what the plugin does, and wrong. It has the loss of ``balanced=False``. Times are CPU
times, and include loading the batch.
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

from benchmarks.relay import WARM_UP, median_and_interval, step_times
from lightning_dfdl import DomainFaithfulCallback, Rule, RuleAugmentDataModule, RuleSet
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.rules import Equals, SetField
from lightning_dfdl.tasks import recipe

ALPHA, BETA, CLASSES, MARK = 0.2, 0.5, 4, 7
FORMS: dict[str, Any] = {"same loss": {"balanced": False}, "default": {}, "fused": {"fused": True}}


class Plain(L.LightningModule):
    def __init__(self, trunk: nn.Module, width: int, classes: int = CLASSES) -> None:
        super().__init__()
        self.trunk, self.out = copy.deepcopy(trunk), nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.out(self.trunk(x))
        return logits

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-4)


class HandWritten(Plain):
    def __init__(self, trunk: nn.Module, width: int) -> None:
        super().__init__(trunk, width)
        self.head = nn.Linear(width, CLASSES)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        x, y = batch
        made, wanted = x.clone(), torch.ones_like(y)
        made.flatten(1)[:, 0] = MARK
        z, z_made = self.trunk(x), self.trunk(made)
        loss = F.cross_entropy(self.out(z), y)
        self.log("loss", loss)
        rule = F.cross_entropy(self.head(z_made), wanted) + F.cross_entropy(self.out(z_made), wanted)
        return (1 - ALPHA) * loss + ALPHA * (BETA * F.cross_entropy(self.head(z), y) + (1 - BETA) * rule)


def marked(x: Tensor, rng: np.random.Generator) -> Tensor:
    x.view(-1)[0] = MARK
    return x


BUILT_IN = RuleSet([Rule("mark", Equals(MARK, field=0), "1", SetField(0, MARK))], labels=range(CLASSES))
FUNCTIONS = RuleSet([Rule("mark", lambda x: x.view(-1)[0].item() == MARK, "1", marked)], labels=range(CLASSES))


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
    rules: RuleSet


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU())


CASES = {
    "mlp": Case(mlp, 32, lambda n: torch.randn(n, 16), 32, 2000, BUILT_IN),
    "mlp-functions": Case(mlp, 32, lambda n: torch.randn(n, 16), 32, 2000, FUNCTIONS),
    "bert": Case(Bert, 128, lambda n: torch.randint(8, 8000, (n, 64)), 16, 150, BUILT_IN),
    "bert-short": Case(Bert, 128, lambda n: torch.randint(8, 8000, (n, 16)), 4, 300, BUILT_IN),
    "resnet": Case(resnet, 512, lambda n: torch.randn(n, 3, 32, 32), 16, 120, FUNCTIONS),
}


def fit(module: L.LightningModule, data: Any, *callbacks: L.Callback, steps: int = -1) -> None:
    options = recipe.trainer_options("cpu", 1)
    L.Trainer(callbacks=list(callbacks), max_epochs=1, max_steps=steps, enable_progress_bar=False, **options).fit(
        module, data
    )


def main(cases: str = ",".join(CASES)) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    table = []
    for name in cases.split(","):
        case = CASES[name]
        count, trunk = case.batch_size * (case.steps + WARM_UP), case.trunk()
        loader = DataLoader(TensorDataset(case.inputs(count), torch.randint(CLASSES, (count,))), case.batch_size)
        fits = {"by hand": partial(fit, HandWritten(trunk, case.width), loader)}
        for form, options in FORMS.items():
            callback = DomainFaithfulCallback(case.rules, ALPHA, BETA, **options)
            data = RuleAugmentDataModule(loader, case.rules)
            fits[form] = partial(fit, Plain(trunk, case.width), data, callback)
        times = step_times(fits)
        ratios = {form: median_and_interval(times[form] / times["by hand"]) for form in list(fits)[1:]}
        table.append({"model": name, "steps": len(times), "by hand, ms": times["by hand"].median(), **ratios})
    print_table(pd.DataFrame(table), "A step over the hand-written one: median of the pairs (95% interval)")


if __name__ == "__main__":
    recipe.run(main)
