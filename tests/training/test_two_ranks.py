"""Two gloo ranks with batches of 4 must equal one process with batches of 8."""

import os
import subprocess
import sys
from pathlib import Path

import lightning.pytorch as L
import pytest
import pytorch_lightning as PL
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from lightning_dfdl import DFDLError, Rule, RuleAugmentDataModule, RuleSet
from lightning_dfdl.rules import Between, Perturb
from tests.training import test_setups as setups
from tests.training.world import (
    RULES,
    Plain,
    Validated,
    assert_same,
    by_hand,
    fit,
    plugin,
    rows,
    shuffled,
    trainer,
    weights,
)


def data(batch_size, one_sided=False):
    """Lightning replaces the sampler of the default loader with one that shuffles. ``shuffled`` is its twin."""
    x, y = rows()
    sampler = None
    if one_sided:
        x[1::2, 0] = 0.0  # no rule reaches rank 1's rows
        sampler = DistributedSampler(x, shuffle=False) if torch.distributed.is_initialized() else None
    return DataLoader(TensorDataset(x, y), batch_size=batch_size, sampler=sampler)


def train(steps=setups.Steps, namespace="lightning", strategy=None, one_sided=False, **kwargs):
    namespace = L if namespace == "lightning" else PL
    module = type("Users", (steps, namespace.LightningModule), {})()
    ddp = namespace.strategies.DDPStrategy(**strategy or {})
    callback = fit(module, data(4, one_sided), devices=2, strategy=ddp, **kwargs)
    return weights(module.net), weights(callback.head)


CASES = {
    "ddp": ({}, {}),
    "pytorch_lightning": ({"namespace": "standalone"}, {}),
    "static_graph": ({"strategy": {"static_graph": True}}, {}),
    "find_unused_parameters": ({"strategy": {"find_unused_parameters": True}}, {}),
    "one rank with no matching row": ({"one_sided": True}, {"data": data(8, one_sided=True)}),
    "accumulation with clipping": (
        {"accumulate_grad_batches": 2, "gradient_clip_val": 0.05},
        {"accumulate": 2, "clip": 0.05},
    ),
    "manual": ({"steps": setups.Manual}, {}),
    "checkpointing": ({"steps": setups.Checkpointed}, {}),
    "reentrant checkpointing with static_graph": ({"steps": setups.Reentrant, "strategy": {"static_graph": True}}, {}),
}


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_equal_one_process(two_ranks, name):
    arguments, hand = CASES[name]
    net, head = by_hand(**{"data": shuffled(), **hand})
    for ours, our_head in two_ranks(train, **arguments):
        assert_same(ours, net)
        assert_same(our_head, head)


RANDOM = RuleSet(
    [Rule("resampled", Between(low=0, field=0), "a"), Rule("perturbed", Between(low=0, field=1), "b", Perturb(0.3))],
    labels=["a", "b", "c"],
)


def train_on_random_draws(data, **kwargs):
    module = Plain()
    fit(module, data, rules=RANDOM, wrap={"mix": 0.25}, **kwargs)
    return weights(module)


def test_draws_do_not_depend_on_the_number_of_ranks(two_ranks):
    assert_same(
        two_ranks(train_on_random_draws, data(4), devices=2, strategy="ddp")[1], train_on_random_draws(shuffled())
    )


class Sharded(Plain):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        for part in (self.net.trunk, self.net):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


def train_sharded(one_sided=False, **callback):
    module = Sharded()
    strategy = L.strategies.ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    fit(module, data(4, one_sided), devices=2, strategy=strategy, callback=callback)
    return {name: value.full_tensor() for name, value in module.net.state_dict().items()}


@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="this torch cannot shard on CPUs")
def test_fsdp2(two_ranks):
    assert_same(two_ranks(train_sharded)[0], by_hand(data=shuffled())[0])


@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="this torch cannot shard on CPUs")
def test_fused_runs_a_sharded_model_equally_often_on_each_rank(two_ranks):
    assert_same(two_ranks(train_sharded, one_sided=True, fused=True)[0], by_hand(data=data(8, one_sided=True))[0])


def refusal(**kwargs):
    with pytest.raises(DFDLError) as caught:
        train(**kwargs)
    return str(caught.value)


def test_reentrant_checkpointing_is_refused_without_static_graph(two_ranks):
    assert all("use_reentrant=False" in message for message in two_ranks(refusal, steps=setups.Reentrant))


def validate(x, **kwargs):
    module = Validated()
    with torch.no_grad():  # predicts "a" where the last input is positive, and "c" elsewhere
        for layer in (module.net.trunk[0], module.net.out):
            layer.weight.zero_(), layer.bias.zero_()
        module.net.trunk[0].weight[0, 3], module.net.out.weight[0, 0], module.net.out.weight[2, 0] = 1, 1, -1
    val = DataLoader(TensorDataset(x, torch.zeros(len(x), dtype=torch.long)), batch_size=3)
    (logged,) = trainer(plugin(), **kwargs).validate(
        module, datamodule=RuleAugmentDataModule(val, RULES, val=val), verbose=False
    )
    return logged["dfdl/val_adherence"], logged["dfdl/val_counterfactual_adherence"]


def test_seven_rows_on_two_ranks_count_as_seven(two_ranks):
    x = torch.tensor([[-1.0, 0, 0, 1]] + [[-1.0, 0, 0, -1]] * 6)  # only row 0, which the sampler repeats, obeys
    assert two_ranks(validate, x, devices=2, strategy="ddp") == [pytest.approx((1 / 7, 1 / 7))] * 2


def test_a_rule_that_only_one_rank_meets(two_ranks):
    x = torch.tensor([[1.0, 0, 0, 1], [0.0, 0, 0, 1]] * 2)  # all "a", against a stated 80%
    assert two_ranks(validate, x, devices=2, strategy="ddp") == [pytest.approx((0.8, 0.8))] * 2


def test_ddp_spawn():
    script = (
        "import torch; from tests.training.world import *\n"
        "module = Plain(); fit(module, loader(batch_size=4), devices=2, strategy='ddp_spawn')\n"
        "assert_same(module.net, by_hand(data=shuffled())[0])"
    )
    subprocess.run(
        [sys.executable, "-c", script], env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}, check=True
    )
