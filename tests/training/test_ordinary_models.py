"""Models and steps as people write them either get the right loss, or are caught with the way out."""

import warnings
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_dfdl import DFDLError, DFDLWarning, Rule, RuleAugmentDataModule, RuleSet, audit
from lightning_dfdl.rules import Between, SetField
from tests.training.world import (
    FORWARD,
    RULES,
    Net,
    Plain,
    Validated,
    assert_same,
    by_hand,
    fit,
    loader,
    new_head,
    plugin,
    rows,
    trainer,
)

pytestmark = pytest.mark.filterwarnings("error::lightning_dfdl.DFDLWarning")


def test_a_frozen_last_layer():
    nets = Net(), Net()
    for net in nets:
        net.out.requires_grad_(False)
    fit(Plain(nets[0]))
    assert_same(nets[0], by_hand(nets[1])[0])


def test_a_frozen_teacher_beside_the_model_is_not_read():
    class Distils(Validated):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) + 0 * self.teacher(batch[0]).sum()

        validation_step = training_step

    module = Distils()
    module.teacher = Net().requires_grad_(False)
    fit(module, wrap={"val": loader()})
    assert_same(module.net, by_hand()[0])


class LowRank(nn.Module):
    def __init__(self, base, kind):
        super().__init__()
        self.base, self.down = base.requires_grad_(False), nn.Linear(base.in_features, 2, bias=False)
        self.up = nn.Linear(2, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)
        self.kind = kind

    def forward(self, x):
        return self.base(x) + (self.up(self.down(x)) if self.kind == "layers" else self.down(x) @ self.up.weight.T)


class InParts(Plain):
    """Calls its trunk and its last layer one after the other, so that no one module returns the logits."""

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net.out(self.net.trunk(batch[0])), batch[1])


TWO = RuleSet([Rule("high", Between(low=2, field=1), "a", SetField(1, 3.0))], ["a", "b"])


def adapted(place, kind):
    net = Net()
    net.out = nn.Linear(8, 2)
    net.requires_grad_(False)
    if kind == "peft":
        import peft

        peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=[place]), net)
    else:
        net.set_submodule(place, LowRank(net.get_submodule(place), kind))
    return net


def loss_on_two_labels(net, head, x, y):
    made = x.clone()
    made[:, 1] = 3.0
    z, z_made, a = net.trunk(x), net.trunk(made), torch.zeros_like(y)
    rule = F.cross_entropy(head(z_made), a) + F.cross_entropy(net.out(z_made), a)
    return 0.7 * F.cross_entropy(net.out(z), y) + 0.3 * (0.4 * F.cross_entropy(head(z), y) + 0.6 * rule)


@pytest.mark.parametrize("module", [Plain, InParts])
@pytest.mark.parametrize("kind", ["layers", "matrix", "peft"])
@pytest.mark.parametrize("place", ["trunk.0", "out"])
def test_an_adapter_of_rank_two_on_two_labels(place, kind, module):
    data, net = DataLoader(TensorDataset(rows()[0], rows()[1] % 2), 8), adapted(place, kind)
    fit(module(net), data, rules=TWO)
    assert_same(net, by_hand(adapted(place, kind), data, loss=loss_on_two_labels, head=new_head(concepts=2))[0])


def test_probabilities_that_are_not_the_layers_own_softmax():
    class Tempered(Plain):
        def forward(self, x):
            return self.net(x).mul(3).softmax(dim=1) if self.squashes else self.net(x).mul(3)

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch[0]).log() if self.squashes else self(batch[0]), batch[1])

    modules = Tempered(), Tempered()
    for module, squashes in zip(modules, (True, False), strict=True):
        module.squashes = squashes
        fit(module)
    assert_same(*modules, 1e-5)


class Forecaster(Plain):
    def __init__(self, extra):
        torch.manual_seed(0)
        super().__init__(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)))
        self.extra = extra

    def forward(self, x):
        raw = self.net(x)
        extras = {"none": {}, "mask": {"mask": x[:, :1].abs()}, "raw": {"raw": raw}}
        return {**extras[self.extra], "value": 125 + 15 * raw}

    def training_step(self, batch, batch_idx):
        return 0.01 * F.l1_loss(self(batch[0])["value"][:, 0], batch[1])

    validation_step = training_step


PRICES = DataLoader(TensorDataset(rows(48)[0], 125 + 10 * rows(48)[0][:, 0]), 24)


def price_rules(low, high):
    return RuleSet([Rule("r", Between(low=2, field=1), "low", SetField(1, 3.0))], ["y"], {"low": (low, high)})


def test_a_rescaled_output_beside_another_of_its_shape():
    modules, rules = [Forecaster(extra) for extra in ("none", "mask", "raw")], price_rules(80, 110)
    fit(modules[0], PRICES, rules=rules, callback={"forward": lambda module, batch: module(batch[0])["value"]})
    fit(modules[1], PRICES, rules=rules, wrap={"val": PRICES})
    assert_same(*modules[:2])
    with pytest.raises(DFDLError, match=r"2 different tensors.*forward="):
        fit(modules[2], PRICES, rules=rules)


def test_bins_in_other_units_than_the_targets():
    with pytest.warns(DFDLWarning, match="from -1 to 1, so they may be in other units"):
        fit(Forecaster("none"), PRICES, rules=price_rules(-1, 1), max_steps=1)


def test_a_step_that_rescales_the_output_itself():
    class Rescales(Forecaster):
        def training_step(self, batch, batch_idx):
            return F.l1_loss(125 + 15 * self.net(batch[0])[:, 0], batch[1])

    with pytest.warns(DFDLWarning, match=r"wrong units.*forward="):
        fit(Rescales("none"), PRICES, rules=price_rules(80, 110), max_steps=2)


class Mixes(Plain):
    def training_step(self, batch, batch_idx):
        (x, y), order = batch, torch.randperm(8)
        share = 0.7 if torch.rand(()) < 0.5 else 1.0
        logits = self(share * x + (1 - share) * x[order])
        return share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y[order])


class Reverses(Plain):
    def training_step(self, batch, batch_idx):
        return super().training_step([part.flip(0) for part in batch], batch_idx)


class ReversesOnTheDevice(Plain):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [part.flip(0) for part in batch]


def test_a_step_that_blends_rows():
    with pytest.raises(DFDLError, match=r"blends.*forward="):
        fit(Mixes())
    fit(Mixes(), callback=FORWARD)


@pytest.mark.parametrize(("module", "callback"), [(Reverses, {}), (ReversesOnTheDevice, FORWARD)])
def test_a_step_that_moves_rows(module, callback):
    with pytest.raises(DFDLError, match="moves the rows"):
        fit(module(), callback=callback)


class World:
    def __init__(self):
        self.moves, self.seen = 0, []


SEEN = []


@pytest.mark.parametrize(
    ("act", "name"),
    [
        (lambda self: setattr(self.world, "moves", self.world.moves + 1), "self.world.moves"),
        (lambda self: self.world.seen.append(1), "self.world.seen"),
        (lambda self: self.history.append(1), "self.history"),
        (None, "SEEN"),
    ],
)
def test_a_step_whose_side_effects_would_run_twice(act, name):
    class Acts(Plain):
        def training_step(self, batch, batch_idx):
            act(self) if act else SEEN.append(1)
            return super().training_step(batch, batch_idx)

    module = Acts()
    module.world, module.history = World(), []
    with pytest.raises(DFDLError, match=rf"changes {name} .*forward="):
        fit(module)
    fit(module, callback=FORWARD)


class PredictsTwice(Plain):
    def validation_step(self, batch, batch_idx):
        self(batch[0]), self(batch[0] * self.second)


def test_a_validation_step_that_predicts_the_batch_twice():
    module, run = PredictsTwice(), trainer(plugin())
    module.second = 1
    run.fit(module, datamodule=RuleAugmentDataModule(loader(), RULES, val=loader()))
    assert run.callback_metrics["dfdl/val_adherence"] == pytest.approx(audit(module, loader(), RULES).adherence)


def failing(row, rng):
    raise KeyError("the user's own")


@pytest.mark.parametrize(
    ("rules", "val", "second"),
    [
        (RULES, loader, 2),
        (RULES, lambda: DataLoader(list(loader()), batch_size=None), 1),
        (RuleSet([Rule("r", lambda row: row["age"], "a")], list("abc")), loader, 1),
        (RuleSet([Rule("r", Between(low=0, field=0), "a", failing)], list("abc")), loader, 1),
        (RuleSet([Rule("r", Between(low=0, field=0), "a")], list("abcd")), loader, 1),
    ],
    ids=["two runs", "ready batches", "a matcher fails", "a generator fails", "wrong labels"],
)
def test_alpha_zero_never_stops_a_run(rules, val, second):
    ours, plain = PredictsTwice(), PredictsTwice()
    ours.second = plain.second = second
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        fit(ours, rules=rules, callback={"alpha": 0}, wrap={"val": val()})
    trainer().fit(plain, loader(), val())
    assert_same(ours, plain, 0)
    assert any("Adherence is not measured" in str(warning.message) for warning in told)


def test_a_module_that_holds_its_own_callback_has_no_side_effect():
    module = Plain()
    module.callback = plugin()
    trainer(module.callback).fit(module, RuleAugmentDataModule(loader(), RULES))
    assert_same(module.net, by_hand()[0])


@pytest.mark.parametrize("measured", [0, 1])
def test_a_validation_step_may_skip_the_model(measured):
    class Skips(Plain):
        def validation_step(self, batch, batch_idx):
            if batch_idx < measured:
                self(batch[0])

    module, run = Skips(), trainer(plugin())
    with nullcontext() if measured else pytest.warns(DFDLWarning, match="does not seem to run the model"):
        run.fit(module, RuleAugmentDataModule(loader(), RULES, val=loader()))
    assert_same(module.net, by_hand()[0])
    assert run.callback_metrics["dfdl/val_adherence"].isnan() != measured


def test_a_model_may_attend_across_rows_but_not_blend_them_at_random():
    class Attends(Plain):
        def forward(self, x):
            features = self.net.trunk(x)
            return self.net.out(features + self.share() * features.flip(0))

    module = Attends()
    module.share = lambda: 0.5
    fit(module)
    module.share = lambda: torch.rand(())
    with pytest.raises(DFDLError, match="blends"):
        fit(module)
