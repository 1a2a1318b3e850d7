import math

import pytest
import torch

from lightning_dfdl import AnyOf, Never, Rule, RuleAdherence, RuleSet, Unchanged


def adherence(then, scores, original=None, **space):
    metric = RuleAdherence(RuleSet([Rule("r", bool, then)], **{"labels": list("abc"), **space}))
    scores = torch.as_tensor(scores, dtype=torch.float32)
    metric.update(scores, torch.ones(len(scores), 1, dtype=torch.bool), original)
    return metric.compute().item()


PREDICTED = torch.eye(3)[[0] * 6 + [1] * 3 + [2]]


@pytest.mark.parametrize(
    ("then", "expected"),
    [
        ("a", 0.6),
        (AnyOf("b", "c"), 0.4),
        (Never("c"), 0.9),
        ({"a": 0.6, "b": 0.3, "c": 0.1}, 1.0),
        ({"a": 0.8, "b": 0.2}, 1 - (0.2 + 0.1 + 0.1) / 2),
        ([AnyOf("a", "b"), Never("b")], 0.6),
    ],
)
def test_single_label(then, expected):
    assert adherence(then, PREDICTED) == pytest.approx(expected)


def test_unchanged_needs_the_original():
    assert adherence(Unchanged(), PREDICTED, PREDICTED.roll(1, 0)) == pytest.approx(0.7)
    assert math.isnan(adherence(Unchanged(), PREDICTED))


def test_multi_label_asks_for_one_supported_label_over_the_threshold():
    p, space = torch.tensor([[0.4, 0.1, 0.9], [0.1, 0.2, 0.9]]), {"multilabel": True, "threshold": 0.3}
    assert adherence({"a": 0.5, "b": 0.5}, p, outputs="probabilities", **space) == 0.5
    assert adherence({"a": 0.5, "b": 0.5}, p.logit(), **space) == 0.5


def test_bins_are_half_open():
    assert adherence("low", [0.0, 0.5, 1.0, -0.1], labels=["y"], concepts={"low": (0, 1)}) == 0.5


@pytest.mark.parametrize(
    ("width", "space"),
    [(3, {}), (3, {"multilabel": True}), (1, {"labels": ["y"], "concepts": {"c": (0, 1), "d": (1, 2)}})],
)
def test_nan_obeys_nothing(width, space):
    assert adherence(Never("c"), [[math.nan] * width], **space) == 0


def test_the_overall_figure_is_the_mean_over_rules_with_data():
    metric = RuleAdherence(RuleSet([Rule(name, bool, "a") for name in ("many", "one", "none")], list("abc")))
    matches = torch.zeros(10, 3, dtype=torch.bool)
    matches[:, 0], matches[9, 1] = True, True
    metric.update(PREDICTED[:4], matches[:4])
    metric.update(PREDICTED[4:], matches[4:])
    assert metric.compute().item() == pytest.approx(0.3)
    assert metric.per_rule() == pytest.approx({"many": 0.6, "one": 0, "none": math.nan}, nan_ok=True)
