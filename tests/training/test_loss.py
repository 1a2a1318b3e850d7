"""Each kind of consequence on each kind of output, against its closed form."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from lightning_dfdl import AnyOf, Never, Rule, RuleSet, Unchanged
from lightning_dfdl.training._goals import RuleCosts

P = torch.tensor([[0.1, 0.2, 0.3, 0.4]], dtype=torch.float64)
BINS = {"labels": ["y"], "concepts": {"low": (0, 1), "mid": (1, 2), "high": (5, math.inf)}}
log = math.log


def cost(where, then, scores, target=0, **space):
    """Return the cost of one row, from a batch of two in which no rule reaches the second."""
    rules = RuleSet([Rule("r", bool, then)], **{"labels": list("abcd"), **space})
    scores = scores.repeat(2, 1).requires_grad_()
    value = getattr(RuleCosts(rules), where)(scores, np.array([0, -1]), rules._space.read_targets([target] * 2))
    value.backward()
    assert scores.grad.isfinite().all() and not scores.grad[1].any()
    return 2 * value.item()


@pytest.mark.parametrize("where", ["head", "output"])
@pytest.mark.parametrize(
    ("then", "expected"),
    [
        ("b", -log(0.2)),
        ({"a": 0.25, "d": 0.75}, -0.25 * log(0.1) - 0.75 * log(0.4)),
        (AnyOf("a", "c"), -log(0.4)),
        (Never("a", "b"), -log(0.7)),
        (Unchanged(), -log(0.1)),
        (["b", Never("d"), Unchanged()], -log(0.2) - log(0.6) - log(0.1)),
    ],
)
def test_single_label(where, then, expected):
    assert cost(where, then, P.log()) == pytest.approx(expected)


def test_a_concepts_probability_is_the_sum_of_its_labels():
    grouped = {"concepts": {"early": ["a", "b"]}}
    assert cost("output", {"early": 0.5, "d": 0.5}, P.log(), **grouped) == pytest.approx(-(log(0.3) + log(0.4)) / 2)
    assert cost("head", Unchanged(), P[:, 1:].log(), target=1, **grouped) == pytest.approx(-log(0.2 / 0.9))


@pytest.mark.parametrize(
    ("then", "expected"),
    [
        ("b", -log(0.2)),
        ({"a": 0.25, "d": 0.75}, -log(1 - 0.9 * 0.6)),
        (Never("a", "b"), -log(0.9) - log(0.8)),
        (Unchanged(), 4 * F.binary_cross_entropy(P, torch.tensor([[1.0, 0, 1, 0]]).double()).item()),
    ],
)
def test_multi_label_terms_are_divided_by_the_labels(then, expected):
    assert cost("output", then, P.logit(), [1, 0, 1, 0], multilabel=True) == pytest.approx(expected / 4)


def test_the_multi_label_head_is_a_softmax_against_the_normalised_label_set():
    rules = RuleSet([Rule("r", bool, "a")], list("abcd"), multilabel=True)
    value = RuleCosts(rules).concept(P.log(), rules._space.read_targets([[1, 0, 1, 0]]))
    assert value.item() == pytest.approx(-(log(0.1) + log(0.3)) / 2 / 4)


@pytest.mark.parametrize(
    ("then", "value", "expected"),
    [
        ("low", 0.5, 0),
        ("low", 3, 2),
        ("high", 3, 2),
        (AnyOf("low", "high"), 4, 1),
        (Never("low"), 0.25, 0.75),
        (Unchanged(), 3, 9),
    ],
)
def test_regression(then, value, expected):
    assert cost("output", then, torch.tensor([[float(value)]]), **BINS) == pytest.approx(expected)


def test_one_logit():
    assert cost("output", "spam", P[:, 1:2].logit(), labels=["ham", "spam"]) == pytest.approx(-log(0.2))


def test_extreme_logits_keep_their_gradient():
    assert cost("output", AnyOf("a", "b"), torch.full((1, 4), -200.0), multilabel=True) == pytest.approx(
        (200 - log(2)) / 4
    )
    assert cost("output", Never("a"), torch.tensor([[200.0, 0, 0, -math.inf]])) == pytest.approx(200 - log(2))


@pytest.mark.parametrize("target", [-100, -1, None, float("nan")])
def test_an_unlabelled_row_has_no_label_to_keep(target):
    assert cost("output", Unchanged(), P.log(), target) == 0
