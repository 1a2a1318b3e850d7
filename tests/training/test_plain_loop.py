"""RuleLoss and RuleLoader give a plain PyTorch or Fabric loop the callback's weights."""

import subprocess
import sys

import pytest
import torch
from lightning.fabric import Fabric
from torch.utils.data import DataLoader

from lightning_dfdl import DFDLError, Never, Rule, RuleLoader, RuleLoss, RuleSet
from lightning_dfdl.rules import Always, Between, Increasing, Perturb, SetField
from tests.training.world import ALPHA, BETA, RULES, Net, Plain, assert_same, by_hand, fit, loader, plain_loop, sgd

LEVELS = RuleSet(
    [
        Rule("must", Between(low=1, field=0), Never("c"), SetField(0, choices=[1.0, 2.0, 3.0]), level="must"),
        Rule("up", Always(), Increasing("a", 1), target=0.99),
        Rule("near", Between(low=0, field=2), "b", Perturb(0.3)),
    ],
    list("abc"),
)


@pytest.mark.parametrize(
    ("rules", "hardest"), [(RULES, 1), (LEVELS, 1), (LEVELS, 3)], ids=["plain", "levels", "hardest"]
)
def test_a_plain_loop_gets_the_callbacks_weights(rules, hardest):
    module, rule_loss = Plain(Net(noisy=True)), RuleLoss(rules, ALPHA, BETA, steps=9)
    callback = fit(module, rules=rules, callback={"hardest": hardest, "balanced": True}, max_epochs=3)
    assert_same(plain_loop(Net(noisy=True), RuleLoader(loader(), rule_loss, hardest=hardest), rule_loss, 3), module.net)
    assert_same(rule_loss.head, callback.head)
    assert rule_loss.weights == pytest.approx(callback.weights)


def test_fabric_with_its_own_loader():
    fabric, net, rule_loss = Fabric(accelerator="cpu"), Net(), RuleLoss(RULES, ALPHA, BETA, layer="out", balanced=False)
    wrapped, optimizer = fabric.setup(net, sgd(net))
    plain_loop(
        wrapped,
        RuleLoader(fabric.setup_dataloaders(loader()), rule_loss),
        rule_loss,
        2,
        optimizer,
        backward=fabric.backward,
    )
    assert_same(net, by_hand()[0])


def test_ready_batches_which_the_callback_refuses_and_points_here():
    ready, rule_loss = DataLoader(list(loader()), batch_size=None), RuleLoss(RULES, ALPHA, BETA, balanced=False)
    with pytest.raises(DFDLError, match="RuleLoader and RuleLoss"):
        fit(Plain(), ready)
    assert_same(plain_loop(Net(), RuleLoader(ready, rule_loss), rule_loss), by_hand()[0])


def test_the_cost_of_each_rule():
    (x, _), made = next(iter(RuleLoader(loader(), RULES)))
    logits = Net()(made.batch[0])
    p, high, low = logits.softmax(dim=1), x[:, 0] >= 0.5, x[:, 0] <= -0.5
    expected = [-(high * (0.8 * p[:, 0].log() + 0.2 * p[:, 1].log())).mean(), -(low * (1 - p[:, 2]).log()).mean()]
    assert high.any() and low.any()
    torch.testing.assert_close(RuleLoss(RULES)(logits, made), torch.stack(expected))


def test_resuming_from_its_state(tmp_path):
    def plain_sgd(net):
        return torch.optim.SGD(net.parameters(), lr=0.1)

    whole, first, second, straight, net = RuleLoss(LEVELS), RuleLoss(LEVELS), RuleLoss(LEVELS), Net(), Net()
    plain_loop(straight, RuleLoader(loader(), whole), whole, 4, plain_sgd(straight))
    plain_loop(net, RuleLoader(loader(), first), first, 2, plain_sgd(net))
    torch.save(first.state_dict(), tmp_path / "loss.pt")
    second.load_state_dict(torch.load(tmp_path / "loss.pt", weights_only=True))
    batches = RuleLoader(loader(), second)
    batches.epoch = 2
    assert_same(plain_loop(net, batches, second, 2, plain_sgd(net)), straight, 0)


def test_it_imports_no_lightning():
    script = "import sys; from lightning_dfdl import RuleLoader, RuleLoss; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "torch" in modules and not {"lightning", "pytorch_lightning"} & set(modules)
