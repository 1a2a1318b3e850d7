"""Bad input and unsupported set-ups fail before the first optimizer step, with the way out."""

import lightning.pytorch as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_dfdl import DFDLError, DFDLWarning, DomainFaithfulCallback, Rule, RuleAugmentDataModule, RuleSet
from lightning_dfdl.rules import Between
from tests.training import test_setups as setups
from tests.training.test_models import Gan
from tests.training.test_two_ranks import RANDOM
from tests.training.world import RULES, Net, Plain, assert_same, fit, loader, plugin, rows, trainer, weights


def module_of(steps, *args):
    return type("Users", (steps, L.LightningModule), {})(*args)


def one_rule(when=Between(low=0, field=0), counterfactual=None, labels="abc"):  # noqa: B008
    return RuleSet([Rule("mine", when, "a", counterfactual)], labels=list(labels))


class Fetches(Plain):
    def training_step(self, dataloader_iter):
        return super().training_step(next(dataloader_iter)[0], 0)


class RawBackward(setups.Manual, L.LightningModule):
    def training_step(self, batch, batch_idx):
        setups.Steps.training_step(self, batch, batch_idx).backward()
        self.optimizers().step()


class TwoHeads(Plain):
    def __init__(self):
        super().__init__()
        self.aux = nn.Linear(8, 3)

    def forward(self, x):
        z = self.net.trunk(x)
        return self.net.out(z) + self.aux(z)


class PerToken(Plain):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net.out(self.net.trunk(batch[0][:, None].expand(-1, 5, -1))).mean(1), batch[1])


class OwnLoader(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def sorting_collate(samples):
    return torch.utils.data.default_collate(sorted(samples, key=lambda sample: sample[0][3]))


def breaks_on_row_5(x):
    return 1 / (0 if torch.equal(x, rows()[0][5]) else 1)


REFUSED = {
    "labels that do not fit": (
        Plain,
        {"rules": one_rule(labels="abcd")},
        "'net.out', has 3 outputs, but `labels` names 4",
    ),
    "labels that do not fit forward=": (
        Plain,
        {"rules": one_rule(labels="abcd"), "callback": {"forward": setups.first_output}},
        "has 3 outputs, but `labels` names 4",
    ),
    "a target beyond the labels": (Plain, {"rules": one_rule(labels="ab")}, "target is 2.*2 `labels`"),
    "a matcher that raises": (
        Plain,
        {"rules": one_rule(breaks_on_row_5)},
        "rule 'mine' failed on training row 5.*ZeroDivision",
    ),
    "a generator that raises": (
        Plain,
        {"rules": one_rule(counterfactual=lambda x, rng: x[9])},
        "generator of rule 'mine'.*row 0",
    ),
    "a counterfactual of another shape": (Plain, {"rules": one_rule(counterfactual=lambda x, rng: x[:2])}, "same form"),
    "an unknown layer": (Plain, {"callback": {"layer": "net.ot"}}, "Did you mean 'net.out'"),
    "two heads alike": (TwoHeads, {}, r"Any of \['net.out', 'aux'\].*layer="),
    "a layer run twice": (lambda: module_of(setups.RunsTwice), {}, "ran 2 times.*forward=.*call=0"),
    "per-token features": (PerToken, {}, "pooling="),
    "a frozen trunk under Eq. 1": (
        lambda: Plain(setups.frozen_trunk()),
        {"callback": {"on": "head"}},
        "frozen.*on='both'",
    ),
    "dataloader_iter": (Fetches, {}, r"Write it as training_step\(batch, batch_idx\)"),
    "batch_size=None": (Plain, {"data": DataLoader(list(loader()), batch_size=None)}, "batch_size=None"),
    "a loader with its own iteration": (Plain, {"data": OwnLoader(TensorDataset(*rows()))}, "OwnLoader.*collate_fn"),
    "a collate that sorts": (Plain, {"data": loader(collate_fn=sorting_collate)}, "reorders the rows"),
    "a raw backward": (RawBackward, {}, "manual_backward"),
    "a GAN, critic first": (lambda: Gan(critic_first=True), {}, "backward=0"),
    "a GAN, generator first": (lambda: Gan(critic_first=False), {}, "backward=0"),
    "resampling a stream": (Plain, {"rules": RANDOM, "data": DataLoader(setups.Stream(), batch_size=8)}, "unlabelled="),
    "dict samples without keys": (Plain, {"data": setups.dicts()(L)}, r"keys \['x', 'y'\].*inputs= and target="),
    "a key that is not there": (
        Plain,
        {"data": setups.dicts()(L), "wrap": {"inputs": "xx", "target": "y"}},
        "Did you mean 'x'",
    ),
    "too few records": (Plain, {"rules": one_rule(), "wrap": {"records": {"train": [1]}}}, "1 training records for 24"),
    "records without encode": (Plain, {"wrap": {"records": {"train": [1] * 24}}}, "encode="),
    "mix with Never": (Plain, {"wrap": {"mix": 0.1}}, "Never of rule 'low'"),
    "a schedule out of range": (Plain, {"callback": {"alpha": lambda step: 2}}, "alpha at step 0 is 2"),
}


@pytest.mark.filterwarnings("ignore:.*dataloader_iter")
@pytest.mark.parametrize("name", REFUSED)
def test_refused_before_any_weight_changes(name):
    make, arguments, message = REFUSED[name]
    module = make()
    before = weights(module)
    with pytest.raises(DFDLError, match=message):
        fit(module, **arguments)
    assert_same(module, before, 0)


@pytest.mark.parametrize(
    "arguments", [{"alpha": -0.1}, {"alpha": 1.1}, {"alpha": float("nan")}, {"beta": 2}, {"beta": "0.5"}]
)
def test_weights_outside_the_unit_interval(arguments):
    with pytest.raises(DFDLError, match=f"{next(iter(arguments))} is .* from 0 to 1"):
        DomainFaithfulCallback(RULES, **arguments)


def test_a_callback_without_the_data_module():
    with pytest.raises(DFDLError, match=r"datamodule=RuleAugmentDataModule\(data, rules\)"):
        trainer(plugin()).fit(Plain(), loader())


def test_other_rules_in_the_data_module():
    with pytest.raises(DFDLError, match="different rules"):
        trainer(plugin()).fit(Plain(), datamodule=RuleAugmentDataModule(loader(), RANDOM))


def test_a_backward_that_never_comes():
    with pytest.raises(DFDLError, match="backward=1, but no step made more than 1"):
        fit(module_of(setups.Manual), callback={"backward": 1})


def test_a_rule_that_reaches_no_row_warns():
    with pytest.warns(DFDLWarning, match="No training row reaches rule 'mine'"):
        fit(Plain(), rules=one_rule(Between(low=99, field=0)))


def test_counterfactuals_that_fail_their_own_matcher_are_counted_and_teach_nothing():
    rules = one_rule(counterfactual=lambda x, rng: -x.abs() - 1)
    module, untaught, data = Plain(), Plain(), RuleAugmentDataModule(loader(), rules)
    with pytest.warns(DFDLWarning, match="Every counterfactual of rule 'mine'"):
        trainer(plugin(rules, alpha=0.5, beta=0)).fit(module, datamodule=data)
    assert data.dropped_counterfactuals == {"mine": 48}
    untaught.make_optimizers = lambda net: torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.5)
    trainer().fit(untaught, loader())
    assert_same(module, untaught)


def test_a_data_module_with_neither_mix_nor_a_callback_warns():
    with pytest.warns(DFDLWarning, match="neither mix nor a callback"):
        trainer().fit(Plain(Net()), datamodule=RuleAugmentDataModule(loader(), RULES))


def test_records_in_another_order_than_the_samples_are_questioned(recwarn):
    x = rows()[0]
    fit(Plain(), wrap={"records": {"train": x.tolist()}, "encode": torch.tensor})
    assert not [warning for warning in recwarn if warning.category is DFDLWarning]
    with pytest.warns(DFDLWarning, match="wrong rows"):
        fit(Plain(), wrap={"records": {"train": x.flip(0).tolist()}, "encode": torch.tensor})
