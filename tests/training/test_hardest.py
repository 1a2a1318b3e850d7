"""Training on the worst of several counterfactuals, and of a sweep's pairs, against hand-written loops."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from lightning_dfdl import DFDLError, Rule, RuleLoader, RuleLoss, RuleSet
from lightning_dfdl.rules import Always, Between, Decreasing, Increasing, SetField, Unchanged
from tests.training.world import ALPHA, BETA, Net, Plain, assert_same, by_hand, fit, loader, plugin, rows

LABELS = ["a", "b", "c"]
ON_OUTPUT = {"beta": 0.0, "on": "output"}


class InTurn:
    """A generator that gives its values one after another, so that k tries are the k values."""

    def __init__(self, edit, values):
        self.edit, self.values = edit, itertools.cycle(values)

    def __call__(self, record, rng):
        return self.edit(record, next(self.values))


def with_field(x, value, field=1):
    x = x.clone()
    x[..., field] = value
    return x


VALUES = [-3.0, 0.5, 3.0]


@pytest.mark.parametrize("generator", ["row by row", "whole batch"])
def test_it_trains_on_the_try_that_costs_most(generator):
    def loss(net, head, x, y):
        z, tries = net.trunk(x), torch.stack([net.trunk(with_field(x, value)) for value in VALUES])
        worst = tries[net.out(tries).log_softmax(dim=2)[..., 0].argmin(dim=0), range(len(x))]
        rule = sum(F.cross_entropy(last(worst), 0 * y) for last in (head, net.out))
        return (1 - ALPHA) * F.cross_entropy(net.out(z), y) + ALPHA * (
            BETA * F.cross_entropy(head(z), y) + (1 - BETA) * rule
        )

    # Among 40 random tries, each of the three values turns up for every row.
    made, k = (InTurn(with_field, VALUES), 3) if generator == "row by row" else (SetField(1, choices=VALUES), 40)
    module, rules = Plain(), RuleSet([Rule("all", Always(), "a", made)], LABELS)
    fit(module, rules=rules, callback={"hardest": k})
    assert_same(module.net, by_hand(loss=loss)[0])


def test_a_declined_try_is_never_the_hardest():
    def loss(net, head, x, y):
        return (1 - ALPHA) * F.cross_entropy(net(x), y) + ALPHA * F.cross_entropy(net(with_field(x, 3.0)), 0 * y)

    module = Plain()
    rules = RuleSet([Rule("high", Between(low=1, field=1), "a", InTurn(with_field, VALUES))], LABELS)
    fit(module, rules=rules, callback={"hardest": 3, **ON_OUTPUT})
    assert_same(module.net, by_hand(loss=loss)[0])


def test_an_invariance_trains_on_the_try_that_moves_most():
    def loss(net, head, x, y):
        moves = torch.stack([net(with_field(x, value)) - net(x) for value in VALUES])
        return (1 - ALPHA) * F.cross_entropy(net(x), y) + ALPHA * (moves.amax(2) - moves.amin(2)).amax(0).mean()

    module = Plain()
    rules = RuleSet([Rule("blind", Always(), Unchanged(within=0.01), InTurn(with_field, VALUES))], LABELS)
    fit(module, rules=rules, callback={"hardest": 3, **ON_OUTPUT})
    assert_same(module.net, by_hand(loss=loss)[0])


class Bag(Net):
    """The mean of the tokens' vectors, where 0 is padding."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(10, 4, padding_idx=0)

    def forward(self, tokens):
        return super().forward(self.words(tokens).sum(dim=1) / (tokens > 0).sum(dim=1, keepdim=True))


def padded(samples):
    tokens, labels = zip(*samples, strict=True)
    return pad_sequence([torch.tensor(own) for own in tokens], batch_first=True), torch.tensor(labels)


@pytest.mark.parametrize("then", ["a", Increasing("a", within=0)], ids=["a label", "a pair"])
@pytest.mark.parametrize("workers", [0, 1])
def test_texts_that_are_padded_batch_by_batch(then, workers):
    endings, choose = [[7], [8, 8, 8], [9] * 6], np.random.default_rng(0)
    texts = [(choose.integers(1, 7, choose.integers(2, 9)).tolist(), int(choose.integers(3))) for _ in range(12)]

    def cost(net, text, ending):
        before, after = (net(torch.tensor([own]))[0].softmax(dim=0)[0] for own in (text, text + ending))
        return -after.log() if then == "a" else (before.logit() - after.logit() + 0.03).relu()

    def loss(net, head, batch):
        worst = torch.stack([max(cost(net, text, ending) for ending in endings) for text, _ in batch])
        tokens, labels = padded(batch)
        return (1 - ALPHA) * F.cross_entropy(net(tokens), labels) + ALPHA * worst.mean()

    module = Plain(Bag())
    rules = RuleSet([Rule("ending", Always(), then, InTurn(lambda text, more: text + more, endings))], LABELS)
    data = DataLoader(texts, batch_size=4, collate_fn=padded, num_workers=workers)
    fit(module, data, rules=rules, callback={"hardest": 3, **ON_OUTPUT})
    assert_same(module.net, by_hand(Bag(), DataLoader(texts, batch_size=4, collate_fn=tuple), loss=loss)[0])


def one_step(net, rules, **options):
    """Return a batch's counterfactuals, and the rule term for them."""
    rule_loss = RuleLoss(rules, **ON_OUTPUT)
    ((batch, made),) = RuleLoader(loader(batch_size=24), rule_loss, **options)
    with rule_loss.watch(net, batch) as step:
        loss = F.cross_entropy(net(batch[0]), batch[1])
    step.total(loss, made, lambda batch: net(batch[0]))
    return made, step.terms["output_loss"]


class Wavy(Net):
    def forward(self, x):
        return super().forward((3 * x).sin())


@pytest.mark.parametrize(("direction", "sign"), [(Increasing, 1), (Decreasing, -1)])
@pytest.mark.parametrize(("hardest", "points"), [(1, 9), (12, 12)])
def test_a_direction_trains_on_the_pair_of_its_sweep_that_falls_most(direction, sign, hardest, points):
    net, x = Wavy(), rows()[0]
    made, found = one_step(net, RuleSet([Rule("way", Always(), direction("b", 2))], LABELS), hardest=hardest)
    costs = []
    for row, values in zip(x, torch.stack([batch[0][:, 2] for batch in (made.batch, *made.more)], dim=1), strict=True):
        assert (len(values), values[0], values[-1]) == (points, x[:, 2].min(), x[:, 2].max())
        p = net(with_field(row.repeat(points, 1), values.sort().values, 2)).softmax(dim=1)[:, 1]
        start, end = max(itertools.combinations(p, 2), key=lambda pair: sign * (pair[0] - pair[1]))
        costs.append((sign * (start.logit() - end.logit()) + 0.01).relu())
    torch.testing.assert_close(found, torch.stack(costs).mean())
    assert found > 0.05


@pytest.mark.parametrize(
    ("then", "generator"),
    [(Unchanged(within=0), SetField(3, 5.0)), (Increasing("a", 3, within=0.02), None)],
    ids=["invariance", "sweep"],
)
def test_the_two_inputs_of_a_pair_share_a_dropout_mask(then, generator):
    net, rules = Net(noisy=True), RuleSet([Rule("pair", Always(), then, generator)], LABELS)
    assert one_step(net, rules)[1] > 0.01
    net.trunk[0].weight.data[:, 3] = 0  # now only another mask could move the output
    assert one_step(net, rules)[1] == 0


def test_a_single_try_is_the_default_and_others_are_checked():
    assert one_step(Net(), RuleSet([Rule("all", Always(), "a", SetField(1, 3.0))], LABELS))[0].more == []
    with pytest.raises(DFDLError, match="hardest is 0"):
        plugin(hardest=0)
