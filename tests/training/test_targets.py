"""Weights that adapt until each rule meets its target, and what training says of that at the end."""

import logging
import math
import shutil
import warnings
from pathlib import Path

import lightning.pytorch as L
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset

from lightning_dfdl import DFDLWarning, Rule, RuleAugmentDataModule, RuleLoader, RuleLoss, RuleSet
from lightning_dfdl.core.weights import AdaptingWeights
from lightning_dfdl.rules import (
    Always,
    AtLeast,
    AtMost,
    Between,
    Decreasing,
    Implies,
    Increasing,
    Never,
    NotTogether,
    SetField,
    Unchanged,
)
from lightning_dfdl.training.reports import Validated as Figures
from lightning_dfdl.training.reports import report
from tests.devices.stand_in import on_stand_in
from tests.training import test_setups as setups
from tests.training.world import (
    Net,
    Plain,
    Validated,
    assert_same,
    by_hand,
    edited,
    fit,
    loader,
    plain_loop,
    plugin,
    shuffled,
    trainer,
    weights,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:Some rules did not reach", "ignore:.*(dirpath has changed|Be aware|exists and is not)"
)

LABELS = ["a", "b", "c"]
TARGETS = RuleSet(
    [
        Rule("high", Between(low=0.5, field=0), "a", SetField(1, 2.0), applies_to="matching", level="must"),
        Rule("low", Between(high=-0.5, field=0), Never("c"), SetField(2, -2.0), applies_to="matching", target=0.6),
    ],
    LABELS,
)
DRAWN = RuleSet(
    [
        Rule("must", Between(low=2, field=1), "a", SetField(1, 2.0), level="must"),
        Rule("up", Always(), Increasing("b", 0), target=0.9),
        Rule("blind", Always(), Unchanged(within=0.01), SetField(3, choices=[-1, 1]), target=0.99),
        Rule("plain", Between(low=0, field=2), Never("c")),
    ],
    LABELS,
)


class Multiplier:
    """One rule's weight, in plain Python."""

    def __init__(self, allowed):
        self.allowed, self.weight, self.pressure, self.seen = allowed, 1.0, 0.0, 0.0

    def update(self, broken, seen):
        if seen:
            fade = math.exp(-seen * min(2 * self.allowed, 1 / 200))
            self.seen = self.seen * fade + seen
            self.pressure = min(self.pressure * fade + broken, 6 * self.allowed * self.seen)
            excess = self.pressure / (self.allowed * self.seen) - 1
            excess *= 0.06 if excess > 0 and self.weight > 3 else 1
            self.weight = min(max(self.weight * math.exp(0.01 * excess), 1e-3), 100)


def hand_trained(data=None, accumulate=1, epochs=2):
    """Return the network and the weights of TARGETS."""
    multipliers, counts = (Multiplier(0.0015), Multiplier(0.38)), []

    def loss(net, head, x, y):
        made, high, low = edited(x)
        z, total = net(made), F.cross_entropy(net(x), y)
        margins = (z[:, 0] - z[:, 1:].amax(dim=1))[high], (z[:, :2].amax(dim=1) - z[:, 2])[low]
        for own, margin in zip(multipliers, margins, strict=True):
            total = total + own.weight * (1 - margin).relu().sum() / len(x)
        counts.append([[int((margin <= 0).sum()), len(margin)] for margin in margins])
        return total

    def update(*_):
        for own, sums in zip(multipliers, np.sum(counts, axis=0), strict=True):
            own.update(*sums)
        counts.clear()

    def optimizers(net):
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.5)
        optimizer.register_step_post_hook(update)
        return optimizer

    net, _ = by_hand(data=data, optimizers=optimizers, loss=loss, accumulate=accumulate, epochs=epochs)
    return net, pytest.approx({"high": multipliers[0].weight, "low": multipliers[1].weight}, rel=1e-5)


@pytest.mark.parametrize(("steps", "accumulate"), [(setups.Steps, 1), (setups.Steps, 2), (setups.Manual, 1)])
def test_it_equals_a_hand_written_loop(steps, accumulate):
    module = type("Users", (steps, L.LightningModule), {})()
    callback = fit(module, rules=TARGETS, accumulate_grad_batches=accumulate)
    net, expected = hand_trained(accumulate=accumulate)
    assert_same(module.net, net)
    assert callback.weights == expected and callback.weights["high"] > 1.1


def test_the_weights_follow_the_formula_over_a_long_run():
    adapting, multipliers = AdaptingWeights(TARGETS), (Multiplier(0.0015), Multiplier(0.38))
    choose, path = np.random.default_rng(0), []
    for share in [1.0] * 1300 + [0.0] * 1400 + [0.002] * 300:
        seen = choose.integers(0, 30, 2)
        broken = choose.binomial(seen, share)
        adapting.observe(torch.tensor(np.stack([broken, seen]), dtype=torch.float32))
        adapting.update(None)
        for own, *counts in zip(multipliers, broken, seen, strict=True):
            own.update(*counts)
        path.append([adapting.figures()[0], [own.weight for own in multipliers]])
    ours, theirs = np.array(path).transpose(1, 0, 2)
    np.testing.assert_allclose(ours, theirs, rtol=0.02)
    assert (ours.min(), ours.max()) == pytest.approx((1e-3, 100))


def on_ranks(rules=TARGETS, batch_size=4, **kwargs):
    module = Plain()
    callback = fit(module, loader(batch_size=batch_size), rules=rules, devices=2, strategy="ddp", **kwargs)
    return weights(module.net), callback.weights


@pytest.mark.parametrize("accumulate", [1, 2])
def test_two_ranks_hold_the_weights_of_one_process(two_ranks, accumulate):
    net, expected = hand_trained(shuffled(), accumulate)
    first, second = two_ranks(on_ranks, accumulate_grad_batches=accumulate)
    assert first[1] == second[1] == expected
    assert_same(first[0], net)


def test_two_ranks_draw_sweeps_and_odds_as_one_process_does(two_ranks):
    module = Plain()
    callback = fit(module, shuffled(), rules=DRAWN, callback={"hardest": 2})
    for net, found in two_ranks(on_ranks, DRAWN, callback={"hardest": 2}):
        assert found == pytest.approx(callback.weights)
        assert_same(net, module.net)


class Regressor(Plain):
    def __init__(self):
        super().__init__(nn.Sequential(Net(), nn.Linear(3, 1)))

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch[0])[:, 0], batch[1].float())


VALUED = RuleSet([Rule("floor", Between(low=2, field=1), AtLeast("y", 2), SetField(1, 2.0))], ["y"])


def saved(epochs, rules, resume=None, kind=Validated, **data):
    module, callback = kind(), plugin(rules)
    saver = L.callbacks.ModelCheckpoint(f"after{epochs}")
    datamodule = RuleAugmentDataModule(loader(**data), rules, val=loader(seed=1) if kind is Validated else None)
    run = trainer(saver, callback, max_epochs=epochs, enable_checkpointing=True)
    run.fit(module, datamodule=datamodule, ckpt_path=resume)
    return module, callback, saver.best_model_path


@pytest.mark.parametrize(
    ("rules", "options"),
    [(DRAWN, {}), (DRAWN, {"num_workers": 1, "persistent_workers": True}), (VALUED, {"kind": Regressor})],
    ids=["drawn", "workers", "regression"],
)
def test_two_and_two_epochs_equal_four(rules, options):
    resumed, whole = saved(4, rules, saved(2, rules, **options)[2], **options), saved(4, rules, **options)
    assert_same(resumed[0], whole[0], 0)
    assert resumed[1].weights == whole[1].weights


def test_a_stored_checkpoint_of_version_2_resumes():
    path = shutil.copy(Path(__file__).parents[1] / "api" / "stored" / "training-2.ckpt", ".")
    assert torch.load(path, weights_only=True)["callbacks"]["DomainFaithfulCallback"]["version"] == 2
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The rules differ")
        module, callback, _ = saved(4, TARGETS, path, Plain)
    net, expected = hand_trained(epochs=4)
    assert_same(module.net, net)
    assert callback.weights == expected


def test_resuming_with_other_rules_keeps_the_weights_of_those_that_stay():
    _, first, path = saved(1, TARGETS)
    with pytest.warns(DFDLWarning, match="The rules differ"):
        _, second, _ = saved(1, RuleSet([DRAWN[1], TARGETS[0]], LABELS), path)
    assert second.weights == {"up": 1.0, "high": first.weights["high"]}


def test_a_search_for_the_learning_rate_leaves_the_weights_as_they_were():
    callback = plugin(TARGETS)
    data = RuleAugmentDataModule(loader(), TARGETS)
    L.tuner.Tuner(trainer(callback)).lr_find(Plain(), datamodule=data, num_training=5, update_attr=False)
    assert callback.weights == {"high": 1.0, "low": 1.0}


def test_alpha_zero_trains_no_must():
    module = Plain()
    assert fit(module, rules=TARGETS, callback={"alpha": 0}).weights == {"high": 1.0, "low": 1.0}
    assert_same(module.net, by_hand(alpha=0)[0])


class Reads(TorchDispatchMode):
    """Counts the operations by which the host waits for a device."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        from_device = any(isinstance(arg, torch.Tensor) and not arg.is_cpu for arg in args)
        on_host = isinstance(result, int | float) or (isinstance(result, torch.Tensor) and result.is_cpu)
        sized_by_values = operation.overloadpacket.__name__ in ("nonzero", "masked_select", "_unique2") or (
            operation is torch.ops.aten.index.Tensor and any(getattr(i, "dtype", 0) == torch.bool for i in args[1])
        )
        self.count += from_device and (on_host or sized_by_values)
        return result


@pytest.mark.parametrize(("kind", "rules"), [(Plain, DRAWN), (Regressor, VALUED)], ids=["labels", "regression"])
@on_stand_in
def test_a_step_never_waits_for_the_device(device, kind, rules):
    reads, counts = Reads(), []

    class Counting(L.Callback):
        def on_train_batch_start(self, *args):
            reads.__enter__().count = 0

        def on_train_batch_end(self, *args):
            reads.__exit__(None, None, None)
            counts.append(reads.count)

    there, here = kind(), kind()
    callback = plugin(rules, hardest=2, balanced=True)
    trainer(callback, Counting(), accelerator="gpu").fit(there, datamodule=RuleAugmentDataModule(loader(), rules))
    assert counts[1:] == [0] * 5 and counts[0] > 0  # the first step checks the model
    assert fit(here, rules=rules, callback={"hardest": 2, "balanced": True}).weights == pytest.approx(callback.weights)
    assert_same(there, here, 1e-5)


def test_the_weights_are_logged_each_epoch():
    logger = L.loggers.CSVLogger(".")
    callback = fit(Plain(), rules=TARGETS, logger=logger)
    logged = pd.read_csv(Path(logger.log_dir, "metrics.csv"))[["dfdl/weight/high", "dfdl/weight/low"]].dropna()
    assert len(logged) == 2 and logged.iloc[-1].tolist() == pytest.approx(list(callback.weights.values()))


def learned(rules, x, y, task, scale=lambda z: z, epochs=20):
    """Return a trained model's function, and the rules' weights."""
    torch.manual_seed(0)
    net, rule_loss = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, len(rules.labels))), RuleLoss(rules)
    data = RuleLoader(DataLoader(TensorDataset(x, y), batch_size=64), rule_loss)
    optimizer = torch.optim.Adam(net.parameters(), lr=0.05, eps=1e-20)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(data))
    for _ in range(epochs):
        for batch, made in data:
            with rule_loss.watch(net, batch) as step:
                loss = task(scale(net(batch[0])), batch[1])
            optimizer.zero_grad()
            step.total(loss, made, lambda batch: scale(net(batch[0]))).backward()
            optimizer.step(), schedule.step(), rule_loss.update()
    return lambda x: scale(net(x)).detach(), rule_loss.weights


def at(x, field, value):
    return x.index_fill(1, torch.tensor(field), value)


TRAIN, TEST = torch.randn(2, 512, 4, generator=torch.Generator().manual_seed(0))


def against_the_labels(label, floor, ceiling, within):
    """The labels fall with field 1 and rise with field 2, and these rules say otherwise."""
    return [
        Rule("floor", Between(low=5, field=3), AtLeast(label, floor), SetField(3, 5.0), target=0.99),
        Rule("ceiling", Between(high=-5, field=3), AtMost(label, ceiling), SetField(3, -5.0), target=0.99),
        Rule("up", Always(), Increasing(label, 1, over=(-2, 2), within=within), target=0.99),
        Rule("blind", Always(), Unchanged(within=within), SetField(2, choices=[-1, 1]), target=0.99),
    ]


def assert_obeys(score, floor, ceiling, within):
    sweep = torch.stack([score(at(TEST, 1, value)) for value in np.linspace(-2, 2, 9)], dim=1)
    obeys = [
        score(at(TEST, 3, 5)) >= floor,
        score(at(TEST, 3, -5)) <= ceiling,
        (sweep.cummax(dim=1).values - sweep).amax(dim=1) <= within,
        (score(at(TEST, 2, 1)) - score(TEST)).abs() <= within,
    ]
    assert min(own.float().mean() for own in obeys) > 0.96, [own.float().mean() for own in obeys]
    assert np.corrcoef(score(TEST), TEST[:, 0])[0, 1] > 0.7  # and it has not given up on the task


SIGNAL = TRAIN @ torch.tensor([1.0, -0.3, 0.3, 0]) + 0.3 * torch.randn(512, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("labels", [["b"], LABELS], ids=["one logit", "classes"])
def test_rules_on_probabilities_are_learned(labels):
    rules = RuleSet(against_the_labels("b", 0.7, 0.2, 0.03), labels, regression=False)
    if len(labels) == 1:
        model, _ = learned(rules, TRAIN, (SIGNAL > 0).float()[:, None], F.binary_cross_entropy_with_logits)
    else:
        model, _ = learned(rules, TRAIN, torch.where(SIGNAL > 0, 1, 2 * (SIGNAL < -1)), F.cross_entropy)
    assert_obeys(lambda x: model(x).sigmoid()[:, 0] if len(labels) == 1 else model(x).softmax(1)[:, 1], 0.7, 0.2, 0.03)


def test_rules_on_several_labels_are_learned():
    relations = [Implies("a", "c"), NotTogether("b", "d"), Decreasing("a", 2)]
    rules = [Rule(str(n), Always(), then, target=0.99) for n, then in enumerate(relations)]
    y = torch.stack([TRAIN[:, 1] > 1, SIGNAL > 0, TRAIN[:, 1] > 1.5, TRAIN[:, 0] < 0.5], dim=1).float()
    rules = RuleSet(rules + against_the_labels("b", 0.7, 0.2, 0.03), [*LABELS, "d"], multilabel=True)
    model, _ = learned(rules, TRAIN, y, F.binary_cross_entropy_with_logits, epochs=30)
    assert_obeys(lambda x: model(x).sigmoid()[:, 1], 0.7, 0.2, 0.03)
    a, b, c, d = (model(TEST) > 0).T
    assert (a & ~c).float().mean() < 0.02 and (b & d).float().mean() < 0.02 and min(a.sum(), d.sum()) > 20


@pytest.mark.parametrize("task", [F.mse_loss, F.l1_loss])
def test_a_regression_learns_its_rules_alike_in_any_unit(task):
    def trained(unit, epochs):
        rules = RuleSet(against_the_labels("y", unit, -unit, 0.1 * unit), ["y"], regression=True)
        model, _ = learned(rules, TRAIN, SIGNAL[:, None] * unit, task, lambda z: z * unit, epochs)
        return lambda x: model(x)[:, 0] / unit

    torch.testing.assert_close(trained(2.0**17, 2)(TEST), trained(1.0, 2)(TEST), rtol=0, atol=1e-3)
    assert_obeys(trained(2.0**17, 20), 1, -1, 0.1)


@pytest.mark.filterwarnings("ignore:Some rules did not reach")
@pytest.mark.parametrize("noise", [0.0, 0.02])
@pytest.mark.parametrize("target", [None, 0.99])
def test_a_regression_that_is_already_fitted_learns_its_rules_too(target, noise):
    """It starts at y = x0 + x1, and x1 is always 0 in the data. The rule says that y does not grow with x1."""
    x, model = at(TRAIN, 1, 0), torch.nn.Linear(TRAIN.shape[1], 1)
    model.weight.data, model.bias.data = (torch.arange(x.shape[1]) < 2).float()[None], torch.zeros(1)
    y = x[:, :1] + noise * torch.randn(len(x), 1, generator=torch.Generator().manual_seed(0))
    rules = RuleSet([Rule("down", Always(), Decreasing("y", 1, over=(0, 1)), target=target)], ["y"])
    rule_loss, optimizer = RuleLoss(rules), torch.optim.SGD(model.parameters(), lr=0.1)
    batches = RuleLoader(DataLoader(TensorDataset(x[:256], y[:256]), 16), rule_loss)
    plain_loop(model, batches, rule_loss, 12, optimizer, task=F.mse_loss)
    assert model.weight[0, 1] < 0.01 and model.weight[0, 0].item() == pytest.approx(1, abs=0.05)


def test_a_rule_is_trained_to_its_target_and_no_further():
    """Half the labels break it, so that each point of adherence costs accuracy."""
    rules = RuleSet([Rule("most", Always(), "b", SetField(3, 0.0), target=0.8)], ["a", "b"])
    model, _ = learned(rules, at(TRAIN, 3, 0), (SIGNAL > 0).long(), F.cross_entropy, epochs=50)
    assert 0.78 < (model(at(TEST, 3, 0)).argmax(dim=1) == 1).float().mean() < 0.9


def closing(caplog, trained, validated=None, weight=1.0):
    """Return the report for the must of TARGETS, given its adherence in training and in validation."""
    loss = RuleLoss(RuleSet([TARGETS[0]], LABELS))
    state = {"weight": weight, "broken": 1000 * (1 - (trained or 0)), "pressure": 0, "seen": 1000 * bool(trained)}
    loss.adapting.load_state_dict({"epoch": 0, "rules": {"high": state | {"odds": 1}}})
    with caplog.at_level(logging.INFO), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        logging.getLogger("lightning.pytorch.dfdl").addHandler(caplog.handler)
        report(loss, validated and Figures(*(np.array([value]) for value in validated)))
        logging.getLogger("lightning.pytorch.dfdl").removeHandler(caplog.handler)
    return "\n".join([*dict.fromkeys(caplog.messages), *(str(warning.message) for warning in caught), ""])


@pytest.mark.parametrize(
    ("figures", "words"),
    [
        ((0.99, (0.996, 500)), "high  must   99%          99.6% of 500 rows  reached its target\n"),
        ((0.999,), "reached its target in training: audit it on held-out rows"),
        ((0.999, (1.0, 20)), "reached its target in training: audit it on held-out rows"),
        ((0.9, (1.0, 20)), "100% of 20 validation rows and 90% in training, for a target of 99.5%. Its weight was"),
        ((0.999, (0.9949, 10_000)), "99.4% of 10,000 validation rows and 99.9% in training"),
        ((0.999, (0.95, 20)), "try hardest=8"),
        ((0.5, None, 100.0), "50% in training, for a target of 99.5%. Its weight is at the limit"),
        ((None,), "no data, for a target of 99.5%. It was never trained"),
    ],
)
def test_the_closing_report(caplog, figures, words):
    said = closing(caplog, *figures)
    assert words in said
    assert ("reached its" in said) != all(
        part in said for part in ("rests on the guard", "did not reach", "Only a Guard")
    )


def test_a_run_that_misses_a_target_ends_with_its_last_validation():
    module = Validated()
    with pytest.warns(DFDLWarning, match="Some rules did not reach their target") as caught:
        fit(module, rules=TARGETS, wrap={"val": loader(seed=1)}, max_epochs=1)
    x = loader(seed=1).dataset.tensors[0]
    made, high, _ = edited(x)
    share = min((module(own[high]).argmax(dim=1) == 0).double().mean() for own in (x, made))
    assert any(
        f"'high': {math.floor(1000 * share) / 10:g}% of {high.sum()} validation" in str(w.message) for w in caught
    )
