"""BatchNorm normalises counterfactuals by the real batch's statistics, with their gradient."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from lightning_dfdl import DFDLError, Rule, RuleAugmentDataModule, RuleSet, audit
from lightning_dfdl.rules import Between
from tests.training.world import RULES, Net, Plain, assert_same, by_hand, fit, loader, plain_loop, plugin, trainer


class Activated(nn.BatchNorm1d):
    """Has a forward of its own, as timm's BatchNormAct2d does."""

    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training, eps=self.eps)


class SyncedAndActivated(nn.SyncBatchNorm):
    """As timm's SyncBatchNormAct."""

    def forward(self, x):
        return super().forward(x).tanh()


class Checkpointed(Net):
    def forward(self, x):
        return self.out(checkpoint(self.trunk, x, use_reentrant=False))


def normed(kind=Net, norm=nn.BatchNorm1d):
    net = kind(noisy=True)
    net.trunk[1] = norm(8)
    del net.trunk[2]
    return net


def parameters(net):
    return {name: value.detach() for name, value in net.named_parameters()}


@pytest.mark.parametrize("make", [lambda: normed(Checkpointed), lambda: normed(norm=Activated)], ids=["ckpt", "own"])
def test_weights_equal_the_hand_written_loop(make):
    module = Plain(make())
    fit(module)
    assert_same(parameters(module.net), parameters(by_hand(normed())[0]))


def test_a_sync_batch_norm_keeps_its_own_activation():
    module = Plain(normed(norm=SyncedAndActivated))
    del module.net.trunk[2]
    fit(module)
    assert_same(parameters(module.net), parameters(by_hand(normed())[0]))


def test_checkpointing_feeds_no_counterfactual_to_the_running_statistics():
    ours, plain = (Plain(normed(Checkpointed), lambda net: torch.optim.SGD(net.parameters(), lr=0)) for _ in range(2))
    fit(ours)
    trainer().fit(plain, loader())
    assert_same(ours, plain, 0)


def test_a_compiled_network_is_not_compiled_anew_in_each_step():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    net = normed()
    fit(Plain(torch.compile(net, backend=backend, fullgraph=True)), max_epochs=4)
    assert_same(parameters(net), parameters(by_hand(normed(), epochs=4)[0]))
    assert 0 < len(graphs) <= 4


def test_an_attack_inside_the_step_does_not_count_as_the_real_batch():
    class Attacks(Plain):
        def training_step(self, batch, batch_idx):
            x = batch[0].clone().requires_grad_()
            torch.autograd.grad(self(3 * x).sum(), x)
            return super().training_step(batch, batch_idx)

    module = Attacks(normed())
    fit(module, callback={"forward": lambda module, batch: module(batch[0])})
    assert_same(parameters(module.net), parameters(by_hand(normed())[0]))


@pytest.mark.parametrize("image", [False, True], ids=["table", "image"])
def test_a_rule_that_edits_every_row_alike_is_learned(image):
    torch.manual_seed(0)
    x = torch.rand(256, 2)
    first = [nn.Unflatten(1, (2, 1, 1)), nn.Conv2d(2, 16, 1), nn.BatchNorm2d(16), nn.Flatten()]
    net = nn.Sequential(*first if image else [nn.BatchNorm1d(2), nn.Linear(2, 16)], nn.ReLU(), nn.Linear(16, 2))
    shifted = Rule("risky", Between(low=2, field=1), "wait", lambda row, rng: row + torch.tensor([0, 2.0]))
    rules, data = RuleSet([shifted], ["wait", "treat"]), DataLoader(TensorDataset(x, (x[:, 0] > 0.5).long()), 32)
    module = Plain(net, lambda net: torch.optim.Adam(net.parameters(), lr=0.03))
    trainer(plugin(rules), max_epochs=8).fit(module, datamodule=RuleAugmentDataModule(data, rules))
    result = audit(module, data, rules)
    assert result.counterfactual_adherence > 0.97 and result.metrics["accuracy"] > 0.9


class SyncedOnCPUs(nn.SyncBatchNorm):
    """torch's own needs a GPU."""

    def forward(self, x):
        from torch.distributed.nn.functional import all_gather

        if not self.training:
            return super().forward(x)
        whole = torch.cat(all_gather(x))
        return (x - whole.mean(0)) / (whole.var(0, correction=0) + self.eps).sqrt() * self.weight + self.bias


def train_synced(rank, folder):
    from torch.utils.data import DistributedSampler

    from lightning_dfdl import RuleLoader, RuleLoss

    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    net, rule_loss = normed(norm=SyncedOnCPUs), RuleLoss(RULES, 0.3, 0.4, balanced=False)
    batches = RuleLoader(loader(batch_size=4, sampler=DistributedSampler(range(24), shuffle=False)), rule_loss)

    def averaged(total):
        total.backward()
        for parameter in net.parameters():
            torch.distributed.all_reduce(parameter.grad.div_(2))

    plain_loop(net, batches, rule_loss, backward=averaged)
    torch.save([parameters(net), rule_loss.head.state_dict()], f"{folder}/{rank}.pt")


def test_sync_batch_norm_on_two_ranks_equals_one_process(tmp_path):
    torch.multiprocessing.spawn(train_synced, (tmp_path,), nprocs=2)
    net, head = by_hand(normed())
    for rank in range(2):
        ours, our_head = torch.load(tmp_path / f"{rank}.pt")
        assert_same(ours, parameters(net), 1e-5)
        assert_same(our_head, head, 1e-5)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_batch_norm_is_out_of_reach_and_says_so():
    net = normed()
    net.trunk = torch.jit.script(net.trunk)
    with pytest.raises(DFDLError, match="BatchNorm layer runs under TorchScript"):
        fit(Plain(net), max_steps=1)
