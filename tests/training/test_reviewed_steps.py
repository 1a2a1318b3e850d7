"""Ordinary steps that the first step's probes, or the choice of the last layer, could take for something else."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_sequence
from torch.utils.data import DataLoader

from lightning_dfdl import Rule, RuleAugmentDataModule, RuleSet
from lightning_dfdl.errors import DFDLWarning
from tests.training.world import (
    FORWARD,
    RULES,
    Net,
    Plain,
    assert_same,
    by_hand,
    fit,
    hand_loss,
    loader,
    plugin,
    trainer,
)

pytestmark = pytest.mark.filterwarnings("error::lightning_dfdl.DFDLWarning")
NINE = RuleSet([Rule("nine", lambda t: 9 in t, "a", lambda t, _: torch.cat([torch.tensor([9]), t[1:]]))], RULES.labels)


class Reads(nn.Module):
    def __init__(self, read):
        super().__init__()
        torch.manual_seed(1)
        self.words, self.rnn = nn.Embedding(10, 4), nn.GRU(4, 4, num_layers=2, dropout=0.5)
        self.read, self.out = read, nn.Linear(4, 3)

    def forward(self, x):
        return self.out(self.read(self, x))


def bags(texts):
    return torch.cat(texts), torch.tensor([0, *map(len, texts[:-1])]).cumsum(0)


def padded(texts):
    return pad_sequence(texts, batch_first=True), torch.tensor(list(map(len, texts)))


def packing(presorted):
    return lambda net, x: net.rnn(pack_padded_sequence(net.words(x[0]), x[1], True, presorted))[1][-1]


TEXTS = {
    "offsets": (bags, lambda net, x: F.embedding_bag(x[0], net.words.weight, x[1])),
    "list": (list, lambda net, x: torch.stack([net.words(text).mean(dim=0) for text in x])),
    "packed": (
        lambda texts: pack_sequence(texts, enforce_sorted=False),
        lambda net, x: net.rnn(x._replace(data=net.words(x.data)))[1][-1],
    ),
    "presorted": (padded, packing(True)),
    "dropout": (padded, packing(False)),
}


@pytest.mark.parametrize(("join", "read"), TEXTS.values(), ids=TEXTS)
def test_texts_of_unequal_length_train_as_with_forward(join, read):
    generator = torch.Generator().manual_seed(0)
    samples = [(torch.randint(1, 9, (10 - n,), generator=generator), n % 3) for n in range(8)]
    data = DataLoader(samples, 8, collate_fn=lambda s: (join([x for x, _ in s]), torch.tensor([y for _, y in s])))
    modules = []
    for callback in ({}, FORWARD):
        modules.append(Plain(Reads(read)))
        fit(modules[-1], data, rules=NINE, callback=callback)
    assert_same(*modules)


class Settings:
    def __getattr__(self, name):
        raise AttributeError(name) if name.startswith("_") else KeyError(name)


def test_nan_and_settings_that_refuse_unknown_names_are_no_side_effects():
    module = Plain()
    module.best, module.settings = torch.tensor(torch.nan), Settings()
    fit(module)
    assert_same(module.net, by_hand()[0])


@pytest.mark.parametrize("width", [1, 3])
def test_a_frozen_critic_of_the_logits_is_not_the_last_layer(width):
    torch.manual_seed(0)
    critic = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, width)).requires_grad_(False)

    class Fools(Plain):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(logits := self(batch[0]), batch[1]) + self.critic(logits).mean()

    module = Fools()
    module.critic = critic
    fit(module)
    net, _ = by_hand(loss=lambda net, head, x, y: hand_loss(net, head, x, y) + 0.7 * critic(net(x)).mean())
    assert_same(module.net, net)


class Picky(Plain):
    def validation_step(self, batch, batch_idx):
        assert not (batch[0][:, 1] == 2).any(), "out of range"
        self.log("loss", F.cross_entropy(self(batch[0]), batch[1]))

    test_step = validation_step

    def test_dataloader(self):
        return loader(seed=1)


def test_a_step_that_fails_on_counterfactuals_stops_neither_a_test_nor_a_run_with_alpha_0():
    ours, plain = Picky(), Picky()
    run, data = trainer(plugin(alpha=0)), RuleAugmentDataModule(loader(), RULES, val=loader(seed=1))
    with pytest.warns(DFDLWarning, match="not measured in validation_step.*AssertionError: out of range"):
        run.fit(ours, datamodule=data)
    with pytest.warns(DFDLWarning, match="not measured in test_step"):
        (found,) = trainer(plugin()).test(ours, datamodule=data, verbose=False)
    trainer().fit(plain, loader())
    assert_same(ours, plain, 0)
    assert found["loss"] == trainer().test(plain, verbose=False)[0]["loss"]


def test_fused_never_joins_batches_under_batch_norm():
    modules = []
    for fused in (False, True):
        net = Net(noisy=True)
        net.trunk[1], net.trunk[2] = nn.BatchNorm1d(8, track_running_stats=False), nn.Identity()
        modules.append(Plain(net))
        fit(modules[-1], callback={"fused": fused})
    assert_same(*modules)
