"""A data set that transforms at random gives other inputs at each reading. All that is said of a row is of one."""

import resource
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_dfdl import Rule, RuleSet, Unchanged, audit
from lightning_dfdl.auditing import certify_adherence
from lightning_dfdl.rules import Always, Between, SetField

POSITIVE = Between(low=0, field=0)


class Drawn(Dataset):
    def __init__(self, draw, label=0, count=64):
        self.draw, self.label, self.count = draw, label, count

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return self.draw(), torch.tensor(self.label)


def either_sign():
    return torch.tensor([torch.randn(()).sign() * 3, 0])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_guard_judges_the_record_that_was_predicted():
    rules = RuleSet([Rule("sign", POSITIVE, "b", level="must")], ["a", "b"])
    result = audit(lambda x: 100 * x[:, 0], DataLoader(Drawn(lambda: torch.randn(1)), 16), rules, guard=True)
    assert result.guarded["decisions changed"] == 0


@pytest.mark.parametrize("label", [0, [0] * 3], ids=["one a row", "one a position"])
def test_the_worst_examples_show_the_record_that_was_scored(label):
    data = Drawn(lambda: torch.rand(()).expand(torch.tensor(label).shape or 1) + 0.1, label)
    rules = RuleSet([Rule("r", Always(), "a")], ["a", "b"], outputs="logits")
    examples = audit(lambda x: x, DataLoader(data, 16), rules, examples=5).examples
    shown = examples.record.str.extract(r"([\d.]+)")[0].astype(float)
    assert examples.score.tolist() == pytest.approx(torch.tensor(-shown).sigmoid().tolist(), abs=1e-4)
    assert len(examples) == 5


def test_a_pair_is_judged_only_where_the_reading_in_hand_matches():
    rules = RuleSet([Rule("fair", POSITIVE, Unchanged(), SetField(1, 9.0))], ["a", "b"], outputs="logits")
    result = audit(lambda x: x[:, 0] + x[:, 1], DataLoader(Drawn(either_sign), 16), rules)
    assert (result.counterfactual_adherence, result.table.dropped[0]) == (1, 0)


def test_the_input_that_is_certified_is_the_one_that_was_matched():
    rules, options = RuleSet([Rule("sign", POSITIVE, "a")], ["a", "b"]), {"n": 100, "progress": False}
    found = certify_adherence(nn.Identity(), Drawn(either_sign, count=24), rules, sigma=0.25, **options)
    assert len(found) > 5 and found.obeys.all()


def test_few_large_records_are_held_for_the_examples():
    alive, counts = weakref.WeakSet(), []

    def image():
        alive.add(drawn := torch.ones(1).expand(2**21))
        return drawn

    def model(x):
        counts.append(len(alive))
        return x[:, 0]

    rules = RuleSet([Rule("r", Always(), "a")], ["a", "b"], outputs="logits")
    audit(model, DataLoader(Drawn(image, count=48), 2), rules, examples=1)
    assert max(counts) < 24


def test_samples_from_workers_hold_no_files_open():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    loader = DataLoader(Drawn(either_sign, count=600), 16, num_workers=1, multiprocessing_context="fork")
    rules = RuleSet([Rule("sign", POSITIVE, "b")], ["a", "b"], outputs="logits")
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))  # as on macOS
    try:
        result = audit(lambda x: x[:, 0], loader, rules, examples=1)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert (result.rows, result.adherence) == (600, 1)
