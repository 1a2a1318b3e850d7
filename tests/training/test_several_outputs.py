"""Training a regression under bounds over its outputs and columns."""

import lightning.pytorch as L
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dfdl import DomainFaithfulCallback, Rule, RuleAugmentDataModule, RuleLoader, RuleLoss, RuleSet, audit
from lightning_dfdl.rules import Always, AtMost, Between, Increasing, Satisfy, SetField
from tests.training import world

LABELS, CHILD = ["dose", "low", "high"], Between(-2, -1.5, "age")
RULES = RuleSet(
    [
        Rule("children", CHILD, AtMost("dose", {"weight": 0.5}), Satisfy(CHILD), level="must"),
        Rule("order", Always(), AtMost("low", "high"), level="must"),
        Rule("older", Always(), Increasing("high", "age"), target=0.99),
    ],
    LABELS,
    regression=True,
)


def patients(seed):
    """The labels break the order where the weight is lowest, and nobody is a child."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"age": rng.uniform(-1, 1, 1000), "weight": rng.uniform(0, 2, 1000)})
    values = np.column_stack([table["weight"] + 0.3, 0.15 + 0 * table["age"], table["weight"] - 0.05 * table["age"]])
    return table.join(pd.DataFrame(values + rng.normal(0, 0.1, values.shape), columns=LABELS))


class Doser(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 3))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self(batch[0])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


@pytest.mark.filterwarnings("ignore::lightning_dfdl.DFDLWarning")
def test_bounds_are_learned_and_validation_agrees_with_the_audit():
    found = []
    for callbacks in ([], [DomainFaithfulCallback(RULES)]):
        torch.manual_seed(0)
        model, data = Doser(), RuleAugmentDataModule.from_table(patients(0), RULES, target=LABELS, val=patients(1))
        trainer = world.trainer(*callbacks, max_epochs=30, check_val_every_n_epoch=30)
        trainer.fit(model, *([data] if callbacks else [data.train_dataloader()]))
        found.append(
            audit(model, patients(1), RULES, target=LABELS, encode_batch=lambda rows: rows.to_numpy("float32"))
        )
    plain, ruled = (own.table["counterfactual_adherence"] for own in found)
    assert (plain < [0.5, 0.95, 0.5]).all() and (ruled > 0.95).all()
    assert found[1].metrics["RMSE"] < 1.3 * found[0].metrics["RMSE"]
    assert trainer.callback_metrics["dfdl/val_adherence"] == pytest.approx(found[1].adherence, abs=0.01)


@pytest.mark.parametrize("hardest", [1, 8])
def test_a_counterfactual_meets_the_bound_of_its_own_cells(hardest):
    """The first output is always 3, so a row costs what that exceeds its edited column by."""
    rule = Rule("r", Always(), AtMost("a", {0: 1}), SetField(0, choices=[1.0, 2.0]))
    rule_loss = RuleLoss(RuleSet([rule], ["a", "b"], regression=True), balanced=False)
    x, model = torch.full((4, 1), 9.0), nn.Linear(1, 2)
    nn.init.zeros_(model.weight), nn.init.constant_(model.bias, 3)
    ((batch, made),) = RuleLoader(DataLoader(TensorDataset(x, torch.full((4, 2), 3.0)), 4), rule_loss, hardest=hardest)
    with rule_loss.watch(model, batch) as step:
        task = nn.functional.mse_loss(model(x), batch[1])
    step.total(task, made, lambda own: model(own[0]))
    least = torch.cat([own[0] for own in (made.batch, *made.more)], dim=1).amin(dim=1)
    assert step.terms["output_loss"].item() == pytest.approx((3 - least).mean().item())
