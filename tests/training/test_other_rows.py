"""Rules change the rows that they speak of, whatever the size of the loss, and read no label that it does not."""

import copy
import logging
import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

from lightning_dfdl import (
    DFDLError,
    DomainFaithfulCallback,
    Never,
    Rule,
    RuleAugmentDataModule,
    RuleLoader,
    RuleLoss,
    RuleSet,
)
from lightning_dfdl.rules import Always, AtLeast, AtMost, Between, Edited, SetField
from tests.positions import world as tokens
from tests.training.world import (
    FORWARD,
    RULES,
    Plain,
    Validated,
    assert_same,
    fit,
    loader,
    plain_loop,
    shuffled,
    trainer,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:Some rules did not reach")

BALANCED = {"balanced": True}
X = torch.randn(2512, 4, generator=torch.Generator().manual_seed(0))
RISK = torch.sigmoid(X[:, 0] - 1)
Y = (torch.rand(len(X), generator=torch.Generator().manual_seed(1)) < RISK).long()
FLOORS = RuleSet(
    [Rule(f"floor {n}", Between(low=2.5, field=n), AtLeast("b", 0.7), SetField(n, 2.5), level="must") for n in (1, 2)],
    ["a", "b"],
)


def trained(rules, *, task=F.cross_entropy, y=Y, width=2, epochs=10, **options):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, width))
    rule_loss, data = RuleLoss(rules, steps=16 * epochs, **options), DataLoader(TensorDataset(X[:512], y[:512]), 32)
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    return plain_loop(net, RuleLoader(data, rule_loss), rule_loss, epochs, optimizer, task=task).requires_grad_(False)


def test_floors_leave_the_risk_of_other_rows_as_it_is():
    others = X[512:][(X[512:, 1:3] < 2.5).all(dim=1)]
    plain, ruled, unbalanced = (
        trained(FLOORS, **options)(others).softmax(dim=1)[:, 1].mean()
        for options in ({"alpha": 0}, {}, {"balanced": False})
    )
    assert abs(ruled - plain) < 0.02 < 0.05 < unbalanced - plain


def test_a_ceiling_leaves_the_error_of_other_rows_as_it_is():
    rules = RuleSet([Rule("cap", Between(low=2, field=1), AtMost("y", -2), SetField(1, 2.0), level="must")], ["y"])
    y = X[:, :1] + 0.5 * torch.randn(len(X), 1, generator=torch.Generator().manual_seed(1))
    others = (X[:, 1] < 2) & (torch.arange(len(X)) >= 512)
    plain, ruled, unbalanced = (
        F.mse_loss(trained(rules, task=F.mse_loss, y=y, width=1, **options)(X[others]), y[others])
        for options in ({"alpha": 0}, {}, {"balanced": False})
    )
    assert ruled < 1.2 * plain and unbalanced > 1.5 * plain


@pytest.mark.parametrize("width", [1, 2])
def test_a_rule_that_no_real_row_matches_does_not_pull_on_the_bias(width):
    """Its offset is equal and opposite, so the bias gets the task's gradient alone."""
    rules = RuleSet([Rule("far", Between(low=9, field=1), "b", SetField(1, 9.0), level="must")], ["a", "b"])
    net, rule_loss = nn.Linear(4, width), RuleLoss(rules, 0.05)
    nn.init.zeros_(net.weight), nn.init.zeros_(net.bias)
    batch, made = next(iter(RuleLoader(DataLoader(TensorDataset(X, Y), 64), rule_loss)))
    with rule_loss.watch(net, batch) as step:
        task = F.cross_entropy(F.pad(net(batch[0]), (2 - width, 0)), batch[1])
    step.total(task, made, lambda batch: net(batch[0])).backward()
    assert net.bias.grad[-1].item() == pytest.approx(0.5 - batch[1].float().mean().item(), abs=1e-6)
    assert net.weight.grad[-1, 1] < -1


@pytest.mark.parametrize(
    "rules",
    [FLOORS, RuleSet([Rule("high", Between(low=3, field=3), "b", SetField(3, 3.0))], ["a", "b"])],
    ids=["musts", "should"],
)
def test_a_summed_loss_trains_as_a_mean_does(rules):
    summed = trained(rules, task=lambda z, y: F.cross_entropy(z, y, reduction="sum"), epochs=2)
    assert_same(summed, trained(rules, epochs=2), 2e-3)


def balanced_on_ranks():
    data = loader(batch_size=4, sampler=DistributedSampler(range(24), seed=0))
    fit(module := Plain(), data, callback=BALANCED, devices=2, strategy="ddp")
    return weights(module.net)


def test_two_ranks_balance_as_one_process_does(two_ranks):
    fit(module := Plain(), shuffled(), callback=BALANCED)
    for found in two_ranks(balanced_on_ranks):
        assert_same(found, module.net, 2e-3)


class Masked(Plain):
    """It trains on the first half of each batch, as a graph's step does on its training nodes."""

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0])[:4], batch[1][:4])


@pytest.mark.parametrize("callback", [{}, BALANCED, FORWARD])
def test_labels_that_the_loss_leaves_out_change_nothing(callback):
    x, y = loader().dataset.tensors
    found = []
    for labels in (y, torch.where(torch.arange(24) % 8 < 4, y, (y + 1) % 3), (y + 1) % 3):
        fit(module := Masked(), DataLoader(TensorDataset(x, labels), 8), callback=callback)
        found.append(module.net.trunk[0].weight)
    assert torch.equal(found[0], found[1]) and not torch.equal(found[0], found[2])


def test_a_rule_reaches_a_position_without_a_label():
    rules = RuleSet([Rule("ban", Always(), Never("place"), lambda x, rng: x, where=lambda x: x == 9)], tokens.TAGS)
    rows = [(torch.tensor([1, 9, 2, 3]), torch.tensor([-100, -100, 0, 1]))]
    (_, made), logits = next(iter(RuleLoader(DataLoader(rows), rules))), torch.randn(1, 4, 3)
    torch.testing.assert_close(RuleLoss(rules)(logits, made)[0], -(1 - logits[0, 1].softmax(dim=0)[1]).log())


def test_other_positions_keep_the_labels_that_the_generator_gave():
    def with_the_word(x, rng, y):
        return Edited(torch.cat([x, torch.tensor([9])]), torch.cat([y, torch.tensor([1])]))

    rules = RuleSet([Rule("paris", Always(), "place", with_the_word, where=lambda x: x == 9)], tokens.TAGS)
    net, rule_loss = tokens.Tagger(), RuleLoss(rules, 1e-6, 0.0, on="output")
    (x, y), made = next(iter(RuleLoader(DataLoader([(torch.tensor([1, 2, 3, 4]), torch.tensor([0, 2, 0, 0]))]), rules)))
    with rule_loss.watch(net, (x, y)) as step:
        task = F.cross_entropy(net(x)[0], y[0])
    expected = task + F.cross_entropy(net(made.batch[0])[0, :4], y[0])
    assert step.total(task, made, lambda batch: net(batch[0])).item() == pytest.approx(expected.item(), abs=1e-4)


def test_several_values_are_not_read_as_logits():
    with pytest.raises(DFDLError, match="regression with several outputs"):
        trained(RuleSet(list(FLOORS), ["a", "b"]), task=F.mse_loss, y=X[:, :2], epochs=1)


@pytest.fixture
def said(caplog):
    logger = logging.getLogger("lightning.pytorch.dfdl")
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, logger.name):
        yield lambda: caplog.messages[-1]
    logger.removeHandler(caplog.handler)


def test_the_closing_table_sets_scores_beside_labels_on_other_rows(said):
    module, val = Validated(), loader(64, seed=1)
    fit(module, wrap={"val": val})
    x, y = (part[val.dataset.tensors[0][:, 0].abs() < 0.5] for part in val.dataset.tensors)
    scores, rates = module(x).softmax(dim=1).mean(dim=0).detach(), F.one_hot(y).float().mean(dim=0)
    label = int((scores - rates).abs().argmax())
    assert f"On {len(x)} validation labels that no rule speaks of, {RULES.labels[label]!r}" in said()
    assert f"mean score of {scores[label]:.3g}, and the labels a rate of {rates[label]:.3g}" in said()


def test_the_closing_table_names_a_should_that_learned_nothing(said):
    rules = RuleSet(
        [Rule(then, Between(low=9, field=n), then, SetField(n, 9.0)) for n, then in enumerate("bc")], list("abc")
    )
    module = Plain(nn.Linear(4, 3), lambda net: torch.optim.SGD(net.parameters(), 0.0))
    module.net.weight.data, module.net.bias.data = torch.zeros(3, 4), torch.tensor([0.0, 1, 0])
    trainer(DomainFaithfulCallback(rules, beta=0, on="output")).fit(module, RuleAugmentDataModule(loader(), rules))
    assert [re.split(r"\s\s+", line) for line in said().splitlines()[2:]] == [
        ["c", "should", "0%", "-", "learned nothing"],
        ["b", "should", "100%", "-"],
    ]


def test_a_must_gives_way_to_the_task_and_says_so(said):
    """The model cannot see the edit, so it could obey only by giving every row that label."""
    rules = RuleSet([Rule("blind", Between(low=9, field=3), "b", SetField(3, 9.0), level="must")], ["a", "b"])

    class Blind(Plain):
        def forward(self, x):
            return self.net(x[:, :3])

    torch.manual_seed(0)
    module, y = Blind(nn.Linear(3, 2), lambda net: torch.optim.Adam(net.parameters(), 0.05)), (X[:, 0] > 0).long()
    data = RuleAugmentDataModule(DataLoader(TensorDataset(X[:512], y[:512]), 32), rules)
    with pytest.warns(UserWarning, match="gave way to the task"):
        trainer(DomainFaithfulCallback(rules), max_epochs=12).fit(module, data)
    assert np.mean((module(X).argmax(dim=1) == y).numpy()) > 0.95 and "rests on the guard" in said()


def test_very_many_labels_that_no_rule_names_share_one_concept():
    rules = RuleSet([Rule("r", Between(low=9, field=0), "7", SetField(0, 9.0))], range(1500))
    net, y = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1500)), torch.tensor([7, 3, 1200, 7])
    narrow, whole = RuleLoss(rules), RuleLoss(rules, balanced=False)
    batch, made = next(iter(RuleLoader(DataLoader(TensorDataset(X[:4], y), 4), rules)))
    for rule_loss in (whole, narrow):
        with rule_loss.watch(net, batch) as step:
            task = F.cross_entropy(net(batch[0]), y)
        step.total(task, made, lambda batch: net(batch[0]))
    torch.testing.assert_close(step.terms["concept_loss"], F.cross_entropy(narrow.head(net[0](X[:4])), (y != 7).long()))
    narrow.load_state_dict(whole.state_dict())
    assert_same(narrow.head, whole.head)


def test_a_stream_of_unknown_length_is_no_short_run():
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(X[:64], Y[:64], strict=True)

    module = Plain(nn.Linear(4, 2))
    by_hand, rule_loss = copy.deepcopy(module.net), RuleLoss(FLOORS)
    trainer(DomainFaithfulCallback(FLOORS)).fit(module, RuleAugmentDataModule(DataLoader(Stream(), 16), FLOORS))
    assert_same(module.net, plain_loop(by_hand, RuleLoader(DataLoader(Stream(), 16), rule_loss), rule_loss))
