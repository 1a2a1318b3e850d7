"""A model with two heads takes one callback and one wrapper for each."""

import lightning.pytorch as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_dfdl import DFDLError, DomainFaithfulCallback, Rule, RuleAugmentDataModule, RuleSet
from lightning_dfdl.rules import Between, SetField
from tests.training.world import assert_same, rows, sgd, trainer, with_real_statistics

FIRST = RuleSet([Rule("a", Between(low=2, field=2), "yes", SetField(2, 3.0))], ["no", "yes"])
SECOND = RuleSet([Rule("b", Between(low=2, field=3), "mid", SetField(3, 3.0))], ["low", "mid", "high"])
X, Y = rows()


class TwoHeads(L.LightningModule):
    def __init__(self, norm=nn.Identity):
        super().__init__()
        torch.manual_seed(0)
        self.trunk = nn.Sequential(nn.Linear(4, 8), *[norm(8)], nn.Tanh())
        self.one, self.two = nn.Linear(8, 2), nn.Linear(8, 3)

    def forward(self, x):
        features = self.trunk(x)
        return self.one(features), self.two(features)

    def training_step(self, batch, batch_idx=0):
        return sum(map(F.cross_entropy, self(batch[0]), batch[1:]))

    def validation_step(self, batch, batch_idx):
        self(batch[0])

    def configure_optimizers(self):
        return sgd(self)


def batches(**options):
    return DataLoader(TensorDataset(X, Y % 2, Y), 8, **options)


def wrapped(**options):
    inner = RuleAugmentDataModule(batches(**options), FIRST, inputs=0, target=1, val=batches())
    return RuleAugmentDataModule(inner, SECOND, inputs=0, target=2)


def callbacks(beta=0.0, **options):
    return [
        DomainFaithfulCallback(*own, beta, layer=layer, **options)
        for *own, layer in [(FIRST, 0.3, "one"), (SECOND, 0.2, "two")]
    ]


def edited(x, field):
    return x.index_fill(1, torch.tensor(field), 3.0)


@pytest.mark.parametrize(("norm", "workers"), [(nn.Identity, 0), (nn.BatchNorm1d, 1)])
def test_it_equals_a_hand_written_loop(norm, workers):
    module, by_hand, run = TwoHeads(norm), TwoHeads(norm), trainer(*callbacks(on="output", balanced=False))
    run.fit(module, wrapped(num_workers=workers))
    optimizer = sgd(by_hand)
    for batch in [*batches()] * 2:
        x, wanted = batch[0], torch.ones(8).long()
        one, two = (
            F.cross_entropy(head(with_real_statistics(by_hand.trunk, x, edited(x, field))), wanted)
            for head, field in ((by_hand.one, 2), (by_hand.two, 3))
        )
        optimizer.zero_grad()
        (0.8 * (0.7 * by_hand.training_step(batch) + 0.3 * one) + 0.2 * two).backward()
        optimizer.step()
    assert_same(module, by_hand, 1e-5)
    for head, key in enumerate(("dfdl", "dfdl2")):
        obeys = module.eval()(edited(X, 2 + head))[head].argmax(dim=1) == 1
        assert run.callback_metrics[f"{key}/val_counterfactual_adherence"].item() == pytest.approx(obeys.float().mean())
    assert "training_step" not in vars(run.strategy) and "convert_input" not in vars(run.precision_plugin)


def test_each_callback_resumes_with_its_own_state(tmp_path):
    first, second = callbacks(0.5), callbacks(0.5)
    (run := trainer(*first)).fit(TwoHeads(), wrapped())
    run.save_checkpoint(path := tmp_path / "two.ckpt")
    assert list(torch.load(path, weights_only=True)["callbacks"]) == [
        "DomainFaithfulCallback",
        "DomainFaithfulCallback[2]",
    ]
    trainer(*second).fit(TwoHeads(), wrapped(), ckpt_path=path)
    for old, new in zip(first, second, strict=True):
        assert_same(old.head, new.head, 0)


def test_what_cannot_work_is_refused():
    with pytest.raises(DFDLError, match="wrap the data once for each"):
        trainer(*callbacks()).fit(TwoHeads(), RuleAugmentDataModule(batches(), FIRST, inputs=0, target=1))
    with pytest.raises(DFDLError, match="Use mix=0"):
        RuleAugmentDataModule(RuleAugmentDataModule(batches(), FIRST, mix=0.5), SECOND)
