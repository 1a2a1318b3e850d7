"""What each kind of rule costs, against closed forms, and which rows the loss counts as broken."""

import math

import numpy as np
import pytest
import torch

from lightning_dfdl import DFDLError, Rule, RuleBatch, RuleLoss, RuleSet
from lightning_dfdl.rules import (
    Always,
    AnyOf,
    AtLeast,
    AtMost,
    Decreasing,
    Implies,
    Increasing,
    Never,
    NotTogether,
    SetField,
    Unchanged,
)
from lightning_dfdl.rules.terms import obeyed

GROUP = {"labels": ["a", "b", "c"], "concepts": {"ab": ["a", "b"]}}
BINS = {"low": (-2.0, 0.0), "middle": (0.0, 1.0), "high": (1.0, math.inf), "odd": (0.5, 1.5)}
SPACES = {
    "one logit": (1, {"labels": ["b", "a"]}),
    "threshold": (2, {"labels": ["b", "a"], "threshold": 0.2}),
    "classes": (3, GROUP),
    "labels": (3, {**GROUP, "multilabel": True, "threshold": 0.4}),
    "value": (1, {"labels": ["a"], "concepts": BINS}),
}


def logit(p):
    return torch.as_tensor(p, dtype=torch.float64).logit()


def score(space, z, concept="a"):
    """The log-odds of a concept, or the value."""
    if space == "labels":
        return logit(1 - (1 - z[:, : len(concept)].sigmoid()).prod(dim=1))
    if space == "classes":
        return logit(z.softmax(dim=1)[:, : len(concept)].sum(dim=1))
    return z[:, 1] - z[:, 0] if space == "threshold" else z[:, 0]


def setting(space, then, target=None):
    width, options = SPACES[space]
    rules = RuleSet([Rule("rule", Always(), then, SetField(0, 1), target=target)], **options)
    generator = torch.Generator().manual_seed(0)
    after = 2 * torch.randn(300, width, generator=generator, dtype=torch.float64)
    before = after + torch.randn(300, width, generator=generator) * torch.rand(300, 1, generator=generator) ** 2
    return RuleLoss(rules), after, before, RuleBatch(None, 300, np.arange(300), np.zeros(300, int), np.ones(300))


def assert_costs(space, then, formula, target=None):
    """The cost and its gradient are the formula's mean, which a multi-label task also takes over its labels."""
    loss, after, before, made = setting(space, then, target)
    sides = after.requires_grad_(), before.requires_grad_()
    ours, theirs = loss(after, made, before)[0], formula(*sides).mean() / (3 if space == "labels" else 1)
    assert theirs > 0
    found, expected = ((cost, torch.autograd.grad(cost, sides, materialize_grads=True)) for cost in (ours, theirs))
    torch.testing.assert_close(found, expected)


SCORED = [(space, "a") for space in SPACES] + [("classes", "ab"), ("labels", "ab")]


@pytest.mark.parametrize(("space", "concept"), SCORED)
@pytest.mark.parametrize(("bound", "sign"), [(AtLeast, 1), (AtMost, -1)])
def test_floors_and_ceilings(space, concept, bound, sign):
    edge, margin = (0.3, 0) if space == "value" else (logit(0.3), 0.2)
    assert_costs(space, bound(concept, 0.3), lambda z, _: (margin - sign * (score(space, z, concept) - edge)).relu())


@pytest.mark.parametrize(("space", "concept"), SCORED)
@pytest.mark.parametrize(("direction", "sign"), [(Increasing, 1), (Decreasing, -1)])
def test_directions(space, concept, direction, sign):
    def formula(after, before):
        fall = sign * (score(space, before, concept) - score(space, after, concept))
        return (fall - (0.025 if space == "value" else 0.07)).relu()

    assert_costs(space, direction(concept, within=0.05), formula)


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("within", [0.01, 0.1])
def test_invariances(space, within):
    def formula(after, before):
        moves = after - before
        if space in ("classes", "threshold"):
            moves = (moves[:, :, None] - moves[:, None, :]).flatten(1).amax(dim=1, keepdim=True)
        return (moves.abs() - (within / 2 if space == "value" else {0.01: 0, 0.1: 0.17}[within])).relu().sum(dim=1)

    assert_costs(space, Unchanged(within=within), formula)


CUT = logit(0.4)


@pytest.mark.parametrize(
    ("then", "broken", "margins"),
    [
        (Implies("a", "b"), lambda a, b, c: [a * (1 - b)], lambda a, b, c: [(-a, b)]),
        (Implies(["a", "b"], "c"), lambda a, b, c: [a * b * (1 - c)], lambda a, b, c: [(-a, -b, c)]),
        (Implies("c", "ab"), lambda a, b, c: [c * (1 - a) * (1 - b)], lambda a, b, c: [(-c, a, b)]),
        (NotTogether("a", "b", "c"), lambda a, b, c: [a * b * c], lambda a, b, c: [(-a, -b, -c)]),
        (NotTogether("ab", "c"), lambda a, b, c: [a * c, b * c], lambda a, b, c: [(-a, -c), (-b, -c)]),
    ],
)
def test_relations_of_labels(then, broken, margins):
    def hinges(z, _):
        return sum((1 - torch.stack(clause).amax(dim=0)).relu() for clause in margins(*(z - CUT).T))

    assert_costs("labels", then, lambda z, _: sum(-(1 - p).log() for p in broken(*z.sigmoid().T)))
    assert_costs("labels", then, hinges, target=0.99)


@pytest.mark.parametrize(
    ("space", "then", "formula"),
    [
        ("one logit", "a", lambda z, _: (1 - z).relu()),
        ("threshold", Never("a"), lambda z, _: (1 + z[:, 1] - z[:, 0] - logit(0.2)).relu()),
        ("classes", "ab", lambda z, _: (1 + z[:, 2] - z[:, :2].amax(dim=1)).relu()),
        ("labels", Never("ab"), lambda z, _: (1 + z[:, :2] - CUT).relu().sum(dim=1)),
        ("value", AnyOf("low", "middle"), lambda y, _: (-2 - y).relu() + (y - 1).relu()),
        ("value", Never("low", "middle"), lambda y, _: (1 - y) * (y >= -2) * (y < 1)),
        ("value", Never("odd"), lambda y, _: torch.minimum(y - 0.5, 1.5 - y).relu()),
    ],
)
def test_a_decision_with_a_target_stops_pulling_once_it_holds(space, then, formula):
    assert_costs(space, then, formula, target=0.99)


EVERYWHERE = [
    AtLeast("a", 0.3),
    AtMost("a", 0.6),
    Increasing("a", within=0.01),
    Decreasing("a", within=0.05),
    Unchanged(within=0.02),
]
OWN = {
    "one logit": ["a", Never("a"), [AtLeast("a", 0.2), AtMost("a", 0.7)]],
    "threshold": ["a", Never("a")],
    "classes": ["ab", Never("b"), Increasing("ab", within=0.01), [Never("a"), Unchanged(within=0.05)]],
    "labels": ["ab", Never("ab"), AtLeast("ab", 0.7), Implies("ab", "c"), NotTogether("a", "b")],
    "value": ["low", Never("odd"), AnyOf("low", "odd"), Never("middle", "high")],
}


@pytest.mark.parametrize("space", SPACES)
def test_the_loss_counts_as_broken_the_rows_that_adherence_does(space):
    for then in [*EVERYWHERE, Unchanged(), *OWN[space]]:
        loss, after, before, made = setting(space, then, target=0.99)
        after[:20] = after[:20].round() if space == "value" else after[:20]  # on the edges of bins
        compiled, broken, cost = loss.rules.compiled, np.zeros(300, dtype=bool), np.zeros(300)
        for part in loss.output_costs(after, made, before):
            np.logical_or.at(broken, part.entries, part.broken.numpy())
            np.add.at(cost, part.entries, part.costs.numpy())
        predictions = (compiled.space.predictions(side.numpy(), logits=True) for side in (after, before))
        assert (broken == ~obeyed(compiled.terms[0], *predictions)).all(), then
        assert broken.any() and not broken.all() and (cost[20:][broken[20:]] > 0).all(), then
        loss(after, made, before)
        loss.update()
        assert loss.adapting.figures()[1][0] == pytest.approx(1 - broken.mean())


@pytest.mark.parametrize("space", ["classes", "labels"])
def test_masked_and_extreme_logits_give_finite_gradients(space):
    for then in [*EVERYWHERE, *OWN[space]]:
        loss, after, before, made = setting(space, then, target=0.99)
        after[:100, 0], after[100:200] = -math.inf, after[100:200] * 500
        cost = loss(after.requires_grad_(), made, before).sum()
        assert cost.isfinite() and torch.autograd.grad(cost, after)[0].isfinite().all(), then


def test_a_bound_that_every_probability_meets_costs_nothing():
    loss, after, _, made = setting("one logit", [AtLeast("a", 0), AtMost("a", 1)])
    assert loss(after * 100, made) == 0


@pytest.mark.parametrize("space", ["one logit", "classes", "value"])
@pytest.mark.parametrize("then", [Implies, NotTogether])
def test_relations_of_labels_are_refused_by_name_elsewhere(space, then):
    with pytest.raises(DFDLError, match=f"Rule 'rule': {then.__name__} relates several labels"):
        setting(space, then(*(("low", "high") if space == "value" else ("a", "b"))))


def test_a_bin_has_no_probability_to_bound():
    with pytest.raises(DFDLError, match="Rule 'rule': A bin has no probability"):
        setting("value", AtLeast("low", 0.5))


@pytest.mark.parametrize(
    ("then", "before", "after", "broken"),
    [
        (Increasing("a"), [0.01, 0.01, 0.5], [0.001, 0.009, 0.495], [True, False, False]),
        (Increasing("a", within="2%"), [1000, 1000, -1], [985, 975, -1.5], [False, True, True]),
        (Unchanged(within="2%"), [1000, 1000, 0.1], [1015, 975, 0.11], [False, True, True]),
    ],
    ids=["small risk", "direction", "invariance"],
)
def test_training_has_the_audits_tolerances(then, before, after, broken):
    values = before[0] > 1
    rule = Rule("rule", Always(), then, SetField(0, 1), target=0.99)
    loss = RuleLoss(RuleSet([rule], ["a"], regression=True) if values else RuleSet([rule], ["b", "a"]))
    before, after = (
        torch.tensor(side)[:, None].double() if values else logit(side)[:, None] for side in (before, after)
    )
    (found,) = loss.output_costs(after, RuleBatch(None, 3, np.arange(3), np.zeros(3, int), np.ones(3)), before)
    assert found.broken.tolist() == broken and (found.costs[found.broken] > 0).all()
