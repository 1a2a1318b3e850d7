"""What the data module draws."""

from collections import Counter
from itertools import count

import lightning.pytorch as L
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_dfdl import AnyOf, Rule, RuleAugmentDataModule, RuleSet, Unchanged
from lightning_dfdl.rules import Between, Perturb
from tests.training.world import Validated, fit, loader, plugin, trainer


def numbered(numbers, label=0, **kwargs):
    return DataLoader([(torch.full((4,), float(n)), label) for n in numbers], **{"batch_size": 10, **kwargs})


def counterfactuals(data, rules, epochs=2, **wrap):
    """Return the first input of every training counterfactual, by epoch."""
    seen, runs = [[] for _ in range(epochs)], count()

    def forward(module, batch):
        if module.training and next(runs):  # the first is on a real batch, and finds the last layer
            seen[module.current_epoch] += batch[0][:, 0].tolist()
        return module(batch[0])

    fit(
        Validated(),
        data,
        rules=rules,
        wrap=wrap,
        callback={"forward": forward, "beta": 0, "on": "output"},
        max_epochs=epochs,
    )
    return seen


def rule_set(*rules, **kwargs):
    return RuleSet(rules, labels=["a", "b", "c"], **kwargs)


pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`")


def test_resampling_draws_from_training_and_unlabelled_rows_of_the_concept_and_never_from_validation():
    rules = rule_set(Rule("positive", Between(low=1, field=0), "a"))
    pool = [torch.full((4,), float(n)) for n in (-50, 50, 51)]
    seen = counterfactuals(numbered([-1, -2, 1, 2, 3] * 2), rules, epochs=8, val=numbered([70, 71]), unlabelled=pool)
    assert seen[0][:2] == [-1, -2], "rows that no rule reaches stand as they are"
    assert set().union(*seen) == {-1, -2, 1, 2, 3, 50, 51}


def test_one_rule_is_drawn_per_row_uniformly_and_only_its_generator_runs():
    calls = Counter()

    def to(value):
        return lambda x, rng: calls.update([value]) or x * 0 + value

    rules = rule_set(
        Rule("everywhere", lambda x: True, "a", to(10)),
        Rule("same concept", lambda x: True, "b", to(20), applies_to="matching"),
        Rule("positive", lambda x: x[0] > 0, "c", to(30), applies_to="matching"),
    )
    (seen,) = counterfactuals(numbered([1, -1] * 600), rules, epochs=1)
    assert calls.total() == 1200
    assert Counter(seen[::2]) == pytest.approx({10: 200, 20: 200, 30: 200}, abs=40)
    assert Counter(seen[1::2]) == pytest.approx({10: 300, 20: 300}, abs=40)


@pytest.mark.parametrize("workers", [{"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_draws_depend_on_seed_epoch_and_row_alone(workers):
    rules = rule_set(Rule("noise", lambda x: True, "a", Perturb(1.0)))
    alone = counterfactuals(numbered([0] * 30), rules)
    assert len({*alone[0], *alone[1]}) == 60
    assert counterfactuals(numbered([0] * 30, **workers), rules) == alone
    assert counterfactuals(numbered([0] * 30), rules, seed=1) != alone


class Zeros(IterableDataset):
    rows = 0

    def __iter__(self):
        return iter([(torch.zeros(4), 0)] * self.rows)


def give_rows(worker):
    get_worker_info().dataset.rows = 20


def test_a_streams_workers_draw_apart_and_still_configure_their_data_set():
    rules = rule_set(Rule("noise", lambda x: True, "a", Perturb(1.0)))
    seen = counterfactuals(DataLoader(Zeros(), 10, num_workers=2, worker_init_fn=give_rows), rules)
    assert len({*seen[0], *seen[1]}) == 80


def test_a_generator_that_edits_in_place_cannot_reach_the_data():
    def careless(x, rng):
        x[0] = 9
        return x

    data = numbered([1] * 10)
    counterfactuals(data, rule_set(Rule("nine", lambda x: x[0] == 9, "a", careless)))
    assert all(x[0] == 1 for x, _ in data.dataset)


def test_an_unchanged_rule_tests_the_original():
    rules = rule_set(Rule("flip", lambda x: x[0] > 0, Unchanged(), lambda x, rng: -x))
    assert counterfactuals(numbered([1, -2] * 5), rules, epochs=1) == [[-1, -2] * 5]


def test_rows_are_matched_once():
    calls = []
    rules = rule_set(Rule("counted", lambda x: calls.append(1), "a", lambda x, rng: None))
    data = RuleAugmentDataModule(loader(), rules, mix=0.5)
    trainer(max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(Validated(), datamodule=data)
    assert len(calls) == 24


def mixed(rules, labels, numbers=(1,) * 2000, mix=0.25):
    batches = list(RuleAugmentDataModule(numbered(numbers, labels), rules, mix=mix).train_dataloader())
    return torch.cat([x[:, 0] for x, _ in batches]), torch.cat([y for _, y in batches])


def negate(x, rng):
    return -x


def test_mix_replaces_that_share_and_draws_labels_from_the_rule():
    rules = rule_set(Rule("soft", lambda x: x[0] != 0, {"b": 0.8, "c": 0.2}, negate, applies_to="matching"))
    x, y = mixed(rules, 0, numbers=[1, 0] * 1000)
    assert (x < 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert (y[x >= 0] == 0).all()
    assert (y[x < 0].bincount() / (x < 0).sum()).tolist() == pytest.approx([0, 0.8, 0.2], abs=0.05)


def test_mix_writes_labels_in_the_samples_own_form():
    def labels(old, then="b", **space):
        x, y = mixed(
            RuleSet([Rule("r", lambda x: True, then, negate)], **{"labels": list("abc"), **space}), old, (1,) * 20, 1
        )
        assert (x == -1).all()
        return y

    assert labels(torch.tensor([1.0, 0, 0])).tolist() == [[0, 1, 0]] * 20
    assert labels(torch.tensor([1.0, 0, 0]), multilabel=True).tolist() == [[1, 1, 0]] * 20
    assert labels(torch.tensor([0.0]), labels=["a", "b"]).tolist() == [[1]] * 20
    assert labels(2, Unchanged()).tolist() == [2] * 20
    assert set(labels(0, AnyOf("b", "c")).tolist()) == {1, 2}
    values = labels(0.0, labels=["y"], concepts={"b": (2, 3)})
    assert ((values >= 2) & (values < 3)).all() and values.std() > 0.1


def test_the_wrapper_forwards_hooks_and_attributes():
    class Data(L.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.calls, self.seed, self.name = [], "the user's", "mine"

        def prepare_data(self):
            self.calls.append("prepare_data")

        def setup(self, stage):
            self.calls.append(f"setup {stage.value} {self.trainer.max_epochs}")

        def train_dataloader(self):
            return loader()

        def teardown(self, stage):
            self.calls.append("teardown")

    inner = Data()
    wrapper = RuleAugmentDataModule(inner, plugin().rules)
    trainer(plugin()).fit(Validated(), datamodule=wrapper)
    assert inner.calls == ["prepare_data", "setup fit 2", "teardown"]
    assert (wrapper.seed, wrapper.name) == ("the user's", "mine")
