"""Each kind of consequence on each kind of output, against its closed form."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from lightning_dfdl import AnyOf, Never, Rule, RuleBatch, RuleLoss, RuleSet, Unchanged
from lightning_dfdl.core.tracing import Reading
from lightning_dfdl.rules.targets import read_targets

P = torch.tensor([[0.1, 0.2, 0.3, 0.4]], dtype=torch.float64)
BINS = {"labels": ["y"], "concepts": {"low": (0, 1), "mid": (1, 2), "high": (5, math.inf)}}
log = math.log


def on_head(rules, made, logits, term):
    """Return a term of a head that passes its features on as its logits."""
    loss = RuleLoss(rules, on="head")
    loss.concept_head(logits)
    loss.head.weight.data = torch.eye(logits.shape[1], dtype=logits.dtype)
    return loss.formula(torch.zeros(()), 0.5, made, logits, Reading(logits, None), None)[1][term]


def cost(where, then, scores, target=0, **space):
    """Return the cost of one row, from a batch of two in which no rule reaches the second."""
    rules = RuleSet([Rule("r", bool, then)], **{"labels": list("abcd"), **space})
    scores, one = scores.repeat(2, 1).requires_grad_(), np.zeros(1, dtype=int)
    made = RuleBatch(None, 2, one, one, np.ones(1), read_targets(rules.compiled.space, [target] * 2))
    value = RuleLoss(rules)(scores, made).sum() if where == "output" else on_head(rules, made, scores, "head_loss")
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
    made = RuleBatch(None, 1, *np.zeros((3, 0), dtype=int), np.array([[1.0, 0, 1, 0]]))
    value = on_head(rules, made, P.log(), "concept_loss")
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
