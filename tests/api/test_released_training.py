"""A released program trains on the same loss as before. ``stored/weights-1.json`` holds what release 0.1.0 gave."""

import json
import math
from pathlib import Path

import lightning.pytorch as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_dfdl import AnyOf, DomainFaithfulCallback, Never, Rule, RuleAugmentDataModule, RuleSet, Unchanged
from lightning_dfdl.rules import Between, SetField

OTHER_DRAWS = "-torch-2.6" if torch.__version__ < "2.7" else ""  # its dropout and shuffling are not those of the newest
RELEASED = Path(__file__).with_name("stored") / f"weights-1{OTHER_DRAWS}.json"
X = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
Y, GROUPS = X.argsort(dim=1)[:, 0], {"g": ["a", "b"], "h": ["b", "c"]}
TASKS = {
    "one label": (
        ["a", {"g": 0.5, "d": 0.5}, Never("g"), AnyOf("a", "c"), Unchanged(), ["c", Unchanged()], Never("a", "c")],
        {"labels": list("abcd"), "concepts": GROUPS},
        F.cross_entropy,
        Y.masked_fill(torch.arange(40) % 5 == 0, -100),
    ),
    "soft labels": (["a", Unchanged(), Never("b")], {"labels": list("abcd")}, F.cross_entropy, X.softmax(dim=1)),
    "one logit": (
        ["b", Unchanged(), Never("b"), {"a": 0.3, "b": 0.7}],
        {"labels": list("ab")},
        F.binary_cross_entropy_with_logits,
        (Y[:, None] % 2).float(),
    ),
    "multi-label": (
        ["g", {"a": 0.5, "d": 0.5}, Never("g"), AnyOf("a", "c"), Unchanged()],
        {"labels": list("abcd"), "concepts": GROUPS, "multilabel": True},
        F.binary_cross_entropy_with_logits,
        (X > 0.3).float(),
    ),
    "regression": (
        ["low", {"low": 0.5, "high": 0.5}, Never("mid"), AnyOf("low", "high"), Unchanged()],
        {"labels": ["y"], "concepts": {"low": (-math.inf, -0.5), "mid": (-0.5, 0.5), "high": (1, 3)}},
        F.mse_loss,
        X[:, :1],
    ),
}
WAYS = {"both": 0.0, "head": 0.0, "output": 0.3}  # `on`, and `mix`


class Module(L.LightningModule):
    def __init__(self, width, loss):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.loss = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, width)), loss

    def training_step(self, batch, batch_idx):
        return self.loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def jittered(row, rng):
    return row + 0.1 * torch.tensor(rng.normal(size=4)).float()


def trained_biases(task, on):
    thens, space, loss, targets = TASKS[task]
    rules = [
        Rule(f"r{n}", Between(low=0, field=n % 4), then, [None, jittered, SetField(n % 4, choices=[1.0, 2.0])][n % 3])
        for n, then in enumerate(thens)
        if not (WAYS[on] and isinstance(then, Never))
    ]
    rules, module = RuleSet(rules, **space), Module(targets.shape[1] if targets.ndim > 1 else 4, loss)
    callback = DomainFaithfulCallback(rules, 0.4, 0.3, on=on)
    data = RuleAugmentDataModule(DataLoader(TensorDataset(X, targets), 16, shuffle=True), rules, mix=WAYS[on])
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    L.Trainer(accelerator="cpu", max_epochs=2, callbacks=[callback], **quiet).fit(module, datamodule=data)
    return torch.cat([module.net[0].bias, module.net[3].bias, callback.head.bias]).tolist()


@pytest.mark.parametrize("on", WAYS)
@pytest.mark.parametrize("task", TASKS)
def test_the_weights_are_the_releases(task, on):
    assert trained_biases(task, on) == pytest.approx(json.loads(RELEASED.read_text())[f"{task}, {on}"], abs=2e-6)
