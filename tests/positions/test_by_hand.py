"""Training on positions gives the weights of a loop written by hand."""

from functools import partial

import pytest
from torch.utils.data import DistributedSampler

from lightning_dfdl import RuleLoader, RuleLoss
from lightning_dfdl.core import flat
from tests.positions import world as w
from tests.training.world import ALPHA, BETA, assert_same, by_hand, fit, plain_loop, weights

TASKS = {
    "tagger": (w.Tagging, w.tagged, w.PLACES, w.tagger_by_hand),
    "U-Net": (w.Segmenting, w.images, w.HORIZON, w.unet_by_hand),
}


def expected(task, data=None, **terms):
    module, loader, _, loss = TASKS[task]
    return by_hand(module().net, data or loader(), loss=loss, **terms)


@pytest.mark.parametrize(
    "callback", [{}, {"forward": lambda module, batch: module(batch[0])}], ids=["replay", "forward"]
)
@pytest.mark.parametrize("task", TASKS)
def test_weights_equal_a_hand_written_loop(task, callback):
    module, loader, rules, _ = TASKS[task]
    module, (net, head) = module(), expected(task)
    trained = fit(module, loader(), rules=rules, callback=callback)
    assert_same(module.net, net)
    assert_same(trained.head, head)


@pytest.mark.parametrize("task", TASKS)
def test_working_piece_by_piece_changes_nothing(task, monkeypatch):
    monkeypatch.setattr(flat, "VALUES_AT_ONCE", 1)
    module, loader, rules, _ = TASKS[task]
    fit(module := module(), loader(), rules=rules)
    assert_same(module.net, expected(task)[0])


def test_padding_may_come_first():
    data = w.tagged(collate_fn=partial(w.padded, side="left"))
    fit(module := w.Tagging(), data, rules=w.PLACES)
    assert_same(module.net, expected("tagger", data, side="left")[0])


@pytest.mark.parametrize(("task", "ready"), [("tagger", False), ("U-Net", False), ("U-Net", True)])
def test_a_plain_loop_equals_it_too(task, ready):
    module, loader, rules, _ = TASKS[task]
    module, rule_loss = module(), RuleLoss(rules, ALPHA, BETA, balanced=False)
    plain_loop(module, RuleLoader(list(loader()) if ready else loader(), rule_loss), rule_loss, task=module.loss)
    assert_same(module.net, expected(task)[0])


def on_this_rank(task):
    module, loader, rules, _ = TASKS[task]
    data = loader(batch_size=2, sampler=DistributedSampler(loader().dataset, shuffle=False))
    fit(module := module(), data, rules=rules, devices=2, strategy="ddp")
    return weights(module.net)


@pytest.mark.parametrize("task", TASKS)
def test_two_ranks_equal_it(task, two_ranks):
    for found in two_ranks(on_this_rank, task):
        assert_same(found, expected(task)[0])
