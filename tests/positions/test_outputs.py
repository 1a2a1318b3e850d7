"""Outputs and targets in the forms that models and data sets have, and what is refused."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning_dfdl import (
    DFDLError,
    DFDLWarning,
    Never,
    Rule,
    RuleAdherence,
    RuleAugmentDataModule,
    RuleLoader,
    RuleLoss,
    RuleSet,
)
from lightning_dfdl.core.flat import flattened
from lightning_dfdl.rules import Always, AtLeast, Edited, Implies, Increasing, Unchanged, matches_by_position
from tests.devices.stand_in import on_stand_in
from tests.positions import world as w
from tests.training.world import FORWARD, assert_same, fit


class Returning(w.Tagging):
    """A model that does something to its last layer's output, and a step that undoes it."""

    def __init__(self, net, there, back, loss=w.tagging_loss):
        super().__init__(net)
        self.there, self.back, self.own_loss = there, back, loss

    def forward(self, x):
        return self.there(self.net(x))

    def loss(self, outputs, targets):
        return self.own_loss(self.back(outputs), targets)


FORMS = {
    "labels first": (lambda out: out.transpose(1, 2).contiguous(), lambda out: out.transpose(1, 2)),
    "probabilities": (lambda out: out.softmax(dim=2), torch.log),
    "flattened": (lambda out: out.flatten(end_dim=1), lambda out: out.reshape(4, -1, 3)),
}


@pytest.mark.parametrize("callback", [{}, FORWARD], ids=["replay", "forward"])
@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_the_outputs_changes_nothing(form, callback):
    """The first batch's counterfactuals have as many positions as labels."""
    rows = [(x[:2], y[:2]) for x, y in w.sentences(4)] + w.sentences(4)
    data = DataLoader(rows, batch_size=4, collate_fn=w.padded)
    fit(usual := w.Tagging(), data, rules=w.PLACES)
    fit(module := Returning(w.Tagger(), *FORMS[form]), data, rules=w.PLACES, callback=callback)
    assert_same(module.net, usual.net)


@pytest.mark.parametrize("callback", [{}, FORWARD], ids=["replay", "forward"])
def test_logits_that_are_resized_and_squashed_are_read_as_the_model_returns_them(callback):
    def coarse():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(2, 4, 2, stride=2), nn.Tanh(), nn.Conv2d(4, 3, 1))

    def resized(out):
        return F.interpolate(out, scale_factor=2, mode="bilinear")

    loss = w.Segmenting().loss
    usual = Returning(coarse(), resized, lambda out: out, loss)
    module = Returning(coarse(), lambda out: resized(out).softmax(dim=1), torch.log, loss)
    fit(usual, w.images(), rules=w.HORIZON, callback=FORWARD)
    fit(module, w.images(), rules=w.HORIZON, callback=callback)
    assert_same(module.net, usual.net)


def first_batch(rules, rows, **options):
    loader = DataLoader(rows, batch_size=len(rows), collate_fn=options.pop("collate_fn", None))
    return next(iter(RuleLoader(loader, rules, **options)))


def test_padding_is_masked_even_where_its_tag_is_a_label():
    rules = RuleSet([Rule("all", Always(), "place", lambda x, rng: x)], w.TAGS)
    rows = [(torch.tensor([1, 2]), torch.tensor([0, 0])), (torch.tensor([3, 4, 5, 6]), torch.tensor([0, 0, 0, 0]))]
    for side, expected in (("right", [0, 1]), ("left", [2, 3])):
        _, made = first_batch(rules, rows, collate_fn=lambda rows, side=side: w.padded(rows, side, ignored=0))
        assert flattened(made).after.tolist() == [*expected, 4, 5, 6, 7]


def test_an_attention_mask_marks_padding():
    rules = RuleSet([Rule("all", Always(), "place", lambda x, rng: x)], w.TAGS)
    row = {"input_ids": torch.arange(4), "attention_mask": torch.tensor([1, 1, 0, 0]), "labels": torch.zeros(4).long()}
    assert flattened(first_batch(rules, [row], target="labels")[1]).after.tolist() == [0, 1]


def test_a_resampled_row_brings_its_own_target():
    rules = RuleSet([Rule("paris", lambda x: w.PARIS in x, "place", applies_to="all")], w.TAGS)
    rows = [(torch.tensor([1, 2]), torch.tensor([0, 0])), (torch.tensor([9, 4, 5, 6]), torch.tensor([1, -100, 0, 2]))]
    _, made = first_batch(rules, rows, collate_fn=w.padded)
    assert made.batch[1].tolist() == [[1, -100, 0, 2]] * 2
    assert flattened(made).after.tolist() == [0, 2, 3, 4, 6, 7]


def shifted(tokens, rng):
    return Edited(torch.cat([torch.tensor([1]), tokens]), positions=[-1, *range(len(tokens))])


def test_unchanged_compares_each_position_with_the_one_that_it_came_from():
    rules = RuleSet([Rule("greeting", Always(), Unchanged(within=0.0), shifted, where=lambda x: x != 5)], w.TAGS)
    rows = [(torch.tensor([4, 5]), torch.tensor([0, 1])), (torch.tensor([6, 7, 8, 2]), torch.tensor([2, -100, 0, 1]))]
    _, made = first_batch(rules, rows, collate_fn=w.padded)
    after, before = torch.randn(2, 5, 3), torch.randn(2, 4, 3)
    moves = after[:, 1:] - before
    apart = moves.amax(dim=2) - moves.amin(dim=2)
    expected = (apart[0, 0] + apart[1, [0, 2, 3]].mean()) / 2
    torch.testing.assert_close(RuleLoss(rules)(after, made, before), expected[None])


def test_unchanged_without_a_tolerance_trains_on_the_moved_labels():
    rules = RuleSet([Rule("greeting", Always(), Unchanged(), shifted)], w.TAGS)
    _, made = first_batch(rules, [(torch.tensor([6, 7, 8, 2]), tags := torch.tensor([2, -100, 0, 1]))])
    logits = torch.randn(1, 5, 3)
    torch.testing.assert_close(RuleLoss(rules)(logits, made), F.cross_entropy(logits[0, 1:], tags)[None])


@pytest.mark.parametrize("shape", [(2, 4, 5), (4, 5, 2)])
def test_several_labels_a_pixel_with_the_labels_on_either_axis(shape):
    rules = RuleSet([Rule("wheel", Always(), Implies("wheel", "car"))], ["wheel", "car"], multilabel=True)
    target = torch.ones(shape)
    (target[:, 0] if shape[0] == 2 else target[0]).fill_(-100)
    _, made = first_batch(rules, [(torch.zeros(3, 4, 5), target)])
    logits = torch.randn(1, 2, 4, 5)
    wheel, car = logits[0, :, 1:].sigmoid()
    torch.testing.assert_close(RuleLoss(rules)(logits, made), -(1 - wheel * (1 - car)).log().mean()[None] / 2)


def test_one_logit_a_pixel():
    rules = RuleSet([Rule("sky", Always(), Never("road"), w.darker, where=w.upper_half)], ["other", "road"])
    _, made = first_batch(rules, [(torch.zeros(3, 4, 5), torch.ones(1, 4, 5))])
    logits = torch.randn(1, 1, 4, 5)
    for outputs in (logits, logits[:, 0]):
        torch.testing.assert_close(RuleLoss(rules)(outputs, made), F.softplus(logits[..., :2, :]).mean()[None])


def test_a_value_a_time_step():
    rules = RuleSet([Rule("floor", Always(), AtLeast("load", 0), lambda x, rng: x, where=lambda x: x > 0)], ["load"])
    rows = [(torch.tensor([1.0, 1, 1, -1]), torch.tensor([3.0, torch.nan, 2, 1]))]
    cost = RuleLoss(rules)(torch.tensor([[-2.0, -8, 1, -16]]), first_batch(rules, rows)[1])
    assert cost.tolist() == pytest.approx([10 / 3])  # `where` also reaches the step without a target


def test_a_regression_is_sized_by_its_targets_and_not_by_its_padding():
    rules = RuleSet([Rule("floor", Always(), AtLeast("load", 0), lambda x, rng: x, level="must")], ["load"])
    rows = [(torch.ones(2), torch.tensor([10.0, 30])), (torch.ones(4), torch.tensor([10.0, 30, 10, 30]))]
    batch, made = first_batch(rules, rows, collate_fn=lambda rows: w.padded(rows, ignored=0))
    net, rule_loss = nn.Identity(), RuleLoss(rules)
    with rule_loss.watch(net, batch) as step:
        step.total(torch.ones(()), made, lambda batch: 1000 * (1 - batch[0]))
    assert rule_loss.output_costs.spread == 10


def test_a_row_trains_on_its_hardest_try():
    def with_a_word(tokens, rng):
        count = int(rng.integers(1, 4))
        return Edited(torch.cat([tokens, torch.tensor([9] * count)]), positions=[*range(len(tokens)), *[-1] * count])

    rules = RuleSet([Rule("paris", Always(), "place", with_a_word, where=lambda x: x == 9)], w.TAGS)
    net, rule_loss = w.Tagger(), RuleLoss(rules, 1.0, 0.0, on="output", balanced=False)
    rows = [(x.clamp(max=8), y.clamp(min=0)) for x, y in w.sentences(4)]
    batch, made = first_batch(rules, rows, collate_fn=w.padded, hardest=4)
    with rule_loss.watch(net, batch) as step:
        task = net(batch[0]).sum()
    costs = [
        [-logits.log_softmax(dim=1)[x == 9, 1].mean().item() for logits, x in zip(net(tokens), tokens, strict=True)]
        for tokens, _ in (made.batch, *made.more)
    ]
    expected = torch.tensor(costs).amax(dim=0).mean()
    assert expected > torch.tensor(costs).mean() + 1e-3
    torch.testing.assert_close(step.total(task, made, lambda batch: net(batch[0])), expected)


def prices(count=16):
    generator = torch.Generator().manual_seed(0)
    rows = [
        {"price": torch.rand((), generator=generator), "days": torch.randn(5, generator=generator)}
        for _ in range(count)
    ]
    return DataLoader([(row, row["price"] * row["days"]) for row in rows], batch_size=8)


class Demand(w.Tagging):
    def __init__(self):
        super().__init__(nn.Linear(3, 1))
        self.net.bias.data = torch.ones(1)
        self.net.weight.data = torch.tensor([[1.0, 0, 0]])

    def forward(self, x):
        price, days = x["price"][:, None].expand_as(x["days"]), x["days"]
        return self.net(torch.stack([price * days, price, days], dim=2))[..., 0]

    def loss(self, outputs, targets):
        return F.mse_loss(outputs, targets)


RISING = RuleSet([Rule("up", Always(), Increasing("demand", field="price"), target=0.99)], ["demand"])


@pytest.mark.filterwarnings("ignore:Some rules did not reach")
def test_a_direction_is_trained_at_every_time_step():
    days = torch.stack([row["days"] for row, _ in prices().dataset])
    fit(module := Demand(), prices(), rules=RISING, max_epochs=8)
    together, alone, _ = module.net.weight[0]
    assert (together * days + alone > -0.01).float().mean() > 0.8 > (days > -0.01).float().mean() + 0.2


def test_rules_conflict_only_where_both_cover_a_position():
    def rule(then, level, lowest):
        return Rule(then, Always(), then, where=lambda x: x >= lowest if then == "place" else x <= lowest, level=level)

    tokens = np.array([[1, 5, 9]])
    rules = RuleSet(
        [rule("place", "must", 5), rule("person", "should", 5), Rule("O", Always(), "O", level="hint")], w.TAGS
    )
    assert matches_by_position(rules, tokens, tokens, (3,))[0].T.tolist() == [[0, 1, 1], [1, 0, 0], [0, 0, 0]]
    assert (
        matches_by_position(
            RuleSet([rule("place", "must", 6), rule("person", "must", 5)], w.TAGS), tokens, tokens, (3,)
        ).sum()
        == 3
    )
    with pytest.raises(DFDLError, match="'place' and 'person' on position 1 of row 0"):
        matches_by_position(
            RuleSet([rule("place", "must", 5), rule("person", "must", 5)], w.TAGS), tokens, tokens, (3,)
        )


def test_labels_silence_a_wrong_hint_and_not_its_neighbour():
    def hint(token, then):
        return Rule(then, lambda x: token in x, then, lambda x, rng: x, where=lambda x: x == token, level="hint")

    rules = RuleSet([hint(9, "place"), hint(8, "person"), hint(7, "O")], w.TAGS)
    rows = [(torch.tensor([9, 8, 7, 7]), torch.tensor([1, 0, 0, 0]))] * 32
    with pytest.warns(DFDLWarning, match="silence 1 of 3 hints(.|\n)*'person': 0 of 32 labels agree"):
        flat = flattened(first_batch(rules, rows)[1])
    assert set(zip(flat.made.rules, flat.places[flat.made.rows], strict=True)) == {(0, 0), (2, 2), (2, 3)}
    assert set(flat.made.weights) == {1 / 4}  # what one of the row's four labels weighs


def test_mix_trains_on_the_generators_target_or_on_the_rules_label():
    def mixed(rules):
        return next(iter(RuleAugmentDataModule(w.tagged(4), rules, mix=1.0).train_dataloader()))

    edits = [w.with_paris(x, None, y) for x, y in w.sentences(4)]
    torch.testing.assert_close(mixed(w.PLACES), w.padded([(edit.record, edit.target) for edit in edits]))
    rule = Rule("first", Always(), "person", lambda x, rng: x, where=lambda x: torch.arange(len(x)) == 0)
    tags = next(iter(w.tagged(4)))[1]
    tags[:, 0] = 2
    assert torch.equal(mixed(RuleSet([rule], w.TAGS))[1], tags)


def test_a_generator_can_give_a_whole_row_a_new_target():
    rules = RuleSet([Rule("more", Always(), "b", lambda x, rng, y: Edited(x + 1, y + 1))], ["a", "b", "c"])
    assert first_batch(rules, [(torch.zeros(2), 1)])[1].batch[1].tolist() == [2]


def test_the_metric_counts_each_row_once():
    tokens = torch.tensor([[9, 9, 9, 9], [9, 1, 1, 1], [1, 1, 1, 1]])
    logits = F.one_hot(torch.tensor([[1, 0, 0, 0], [1, 0, 0, 0], [0, 0, 0, 0]]), 3) * 2.0
    matches = torch.from_numpy(matches_by_position(w.PLACES, tokens, tokens, (4,)))
    assert RuleAdherence(w.PLACES)(logits, matches) == (1 / 4 + 1) / 2
    with pytest.raises(DFDLError, match="'paris' picks positions"):
        RuleAdherence(w.PLACES)(logits[:, 0], matches[:, 0])


@pytest.mark.parametrize("wrap", [{}, {"target": lambda sample: sample[1][0].clamp(min=0)}], ids=["tags", "first tag"])
def test_pooling_a_tagger_warns(wrap):
    rules = RuleSet([Rule("paris", lambda x: w.PARIS in x, "place")], w.TAGS)
    with pytest.warns(DFDLWarning, match="push all the positions.*docs/positions.md"):
        fit(w.Tagging(), w.tagged(), rules=rules, callback={"pooling": "mean"}, wrap=wrap)


@pytest.mark.parametrize("place", ["on_after_batch_transfer", "training_step"])
def test_a_flip_after_the_loader_is_refused_and_other_colours_are_not(place):
    def augmenting(change):
        class Augmenting(w.Segmenting):
            def on_after_batch_transfer(self, batch, number):
                return change(*batch) if place == "on_after_batch_transfer" else batch

            def training_step(self, batch, number):
                return super().training_step(change(*batch) if place == "training_step" else batch, number)

        return Augmenting()

    with pytest.raises(DFDLError, match="wrong pixels"):
        fit(augmenting(lambda x, y: (x.flip(2), y.flip(1))), w.images(size=(16, 16)), rules=w.HORIZON, max_steps=1)
    with warnings.catch_warnings():
        warnings.simplefilter("error", DFDLWarning)
        fit(augmenting(lambda x, y: (2 * x + torch.randn_like(x), y)), w.images(), rules=w.HORIZON, max_steps=1)


def test_a_model_that_flips_and_flips_back_trains_with_forward():
    class Mirrored(w.Segmenting):
        def forward(self, images):
            return super().forward(images.flip(2)).flip(2)

    data, callback = w.images(size=(16, 16)), {"forward": lambda module, batch: module(batch[0])}
    with pytest.raises(DFDLError, match="forward="):
        fit(Mirrored(), data, rules=w.HORIZON, max_steps=1)
    fit(model := Mirrored(), data, rules=w.HORIZON, max_steps=1, callback=callback)
    assert model.trainer.callback_metrics["dfdl/output_loss"] > 0


def one(then="place", generator=w.with_paris, **options):
    return RuleSet([Rule("mine", Always(), then, generator, **options)], w.TAGS)


def flipping(samples):
    return [part.flip(1) + 1 for part in w.padded(samples, ignored=0)]


REFUSED = {
    "a longer row with the old target": (
        {"rules": one(generator=lambda x, rng: x.repeat(2))},
        r"'mine' moves the positions.*Edited",
    ),
    "Unchanged after a move": ({"rules": one(Unchanged())}, "'mine' compares.*positions="),
    "Unchanged on another row": ({"rules": one(Unchanged(), None)}, "'mine' compares.*positions="),
    "positions past the row": (
        {"rules": one(generator=lambda x, rng: Edited(x, positions=[99] * len(x)))},
        "from -1 to 1",
    ),
    "a mask of another shape": (
        {"rules": one(where=lambda x: [True])},
        r"`where` of rule 'mine' returned shape \(1,\)",
    ),
    "indices for a mask": ({"rules": one(where=lambda x: x)}, "True or False"),
    "a `where` that raises": ({"rules": one(where=lambda x: 1 / 0)}, "`where` of rule 'mine' failed on .*row 0"),
    "pooling beside `where`": ({"rules": w.PLACES, "callback": {"pooling": "mean"}}, "'paris' picks positions"),
    "a collate that moves tokens": ({"rules": w.PLACES, "data": w.tagged(collate_fn=flipping)}, "may pad and stack"),
    "mix without labels for new tokens": ({"rules": one(generator=shifted), "wrap": {"mix": 1.0}}, "mix needs a label"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused_before_any_weight_changes(name):
    arguments, message = REFUSED[name]
    before = copy.deepcopy((module := w.Tagging()).net)
    with pytest.raises(DFDLError, match=message):
        fit(module, **{"data": w.tagged(), **arguments})
    assert_same(module.net, before, 0)


def test_where_counts_in_the_fingerprint_and_cannot_be_written():
    first, second = (one(generator=None, where=where) for where in (lambda x: x > 1, lambda x: x > 2))
    assert len({first.fingerprint, second.fingerprint, one(generator=None).fingerprint}) == 3
    with pytest.raises(DFDLError, match="`where` is code"):
        first.to_file("rules.csv")


@on_stand_in
def test_on_a_device_the_weights_are_the_same(device):
    fit(usual := w.Tagging(), w.tagged(8), rules=w.PLACES, callback={"hardest": 2})
    fit(module := w.Tagging(), w.tagged(8), rules=w.PLACES, callback={"hardest": 2}, accelerator="gpu")
    assert_same(module.net.cpu(), usual.net)
