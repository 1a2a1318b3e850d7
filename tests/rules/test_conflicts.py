"""Whether terms can hold together, against a search over a grid of outputs."""

import itertools
import math
import random

import numpy as np
import pytest

from lightning_dfdl import DFDLError, Rule, RuleSet
from lightning_dfdl.rules import (
    Always,
    AnyOf,
    AtLeast,
    AtMost,
    Implies,
    Increasing,
    Never,
    NotTogether,
    SetField,
    Unchanged,
)
from lightning_dfdl.rules.conflicts import bounds_on, satisfiable
from lightning_dfdl.rules.terms import obeyed

BINS = {"low": (-math.inf, 1.0), "middle": (1.0, 3.0), "wide": (2.0, 5.0), "high": (6.0, math.inf)}


def simplex(labels, steps):
    cuts = np.array(list(itertools.combinations(range(steps + labels - 1), labels - 1)))
    return (np.diff(cuts, prepend=-1, append=steps + labels - 1) - 1) / steps


def on_probabilities(names, choose):
    """Floors and ceilings are never equal, nor add up to 1, so that whatever is possible has room on the grid."""
    return [
        AnyOf(choose.sample(names, choose.randint(1, 2))),
        Never(choose.choice(names)),
        AtLeast(choose.choice(names), choose.choice([0.1, 0.42, 0.75])),
        AtMost(choose.choice(names), choose.choice([0.15, 0.45, 0.8])),
    ]


def single(choose):
    return choose.choice(on_probabilities(["a", "b", "c", "ab"], choose))


def binary(choose):
    return choose.choice(on_probabilities(["a", "b"], choose))


def several(choose):
    first, second, third = choose.sample(["a", "b", "c", "ab"], 3)
    relations = [Implies(first, second), Implies([first, third], second), NotTogether(first, second)]
    return choose.choice(on_probabilities(["a", "b", "c", "ab"], choose) + relations)


def value(choose):
    bins, bound = choose.sample(list(BINS), choose.randint(1, 2)), choose.randrange(16) / 2
    return choose.choice([AnyOf(bins), Never(bins), AtLeast("y", bound), AtMost("y", bound)])


GROUP = {"labels": ["a", "b", "c"], "concepts": {"ab": ["a", "b"]}}
CUBE = np.array(list(itertools.product(np.linspace(0, 1, 42), repeat=3)))
WORLDS = {
    "three labels": (single, GROUP, simplex(3, 199)),
    "two labels": (binary, {"labels": ["a", "b"]}, simplex(2, 199)),
    "a threshold": (binary, {"labels": ["a", "b"], "threshold": 0.3}, simplex(2, 199)),
    "multi-label": (several, {**GROUP, "multilabel": True}, CUBE),
    "multi-label with a threshold": (several, {**GROUP, "multilabel": True, "threshold": 0.3}, CUBE),
    "regression": (value, {"labels": ["y"], "concepts": BINS}, np.arange(-2, 10, 0.25)[:, None]),
}


def cases(world, count):
    """Yield a space, some terms, and the outputs of the grid that obey them all."""
    draw, options, grid = WORLDS[world]
    choose = random.Random(0)
    compiled = RuleSet([Rule(str(n), Always(), draw(choose)) for n in range(60)], **options).compiled
    predictions = compiled.space.predictions(grid, logits=False)
    decided = (np.diff(np.sort(grid)[:, -2:]) > 1e-9).all(axis=1) | (not compiled.space.single)
    obeys = [obeyed(terms, predictions) & decided for terms in compiled.terms]
    for _ in range(count):
        numbers = choose.sample(range(60), choose.randint(1, 5))
        terms = [term for number in numbers for term in compiled.terms[number]]
        yield compiled.space, terms, predictions, np.all([obeys[number] for number in numbers], axis=0)


@pytest.mark.parametrize("world", WORLDS)
def test_satisfiable_agrees_with_brute_force(world):
    answers = []
    for space, terms, _, obeys in cases(world, 200):
        answers.append(satisfiable(space, terms))
        assert answers[-1] == obeys.any(), terms
    assert 20 < sum(answers) < 180


@pytest.mark.parametrize("world", ["two labels", "a threshold", "regression"])
def test_no_obedient_output_lies_outside_the_bounds(world):
    for space, terms, predictions, obeys in cases(world, 100):
        for atoms in [()] if space.regression else [(0,), (1,)]:
            low, high = bounds_on(space, atoms, terms)
            masses = predictions.mass(atoms)[obeys]
            assert ((low - 1e-6 <= masses) & (masses <= high + 1e-6)).all(), terms


def test_a_group_cannot_be_likelier_than_its_labels_allow():
    def agree(floor):
        then = [AtLeast("ab", floor), AtMost("a", 0.6), AtMost("b", 0.6)]
        return RuleSet([Rule("all", Always(), then)], **GROUP, multilabel=True).compiled.agree([0])

    assert agree(0.83) and not agree(0.85)  # 1 - 0.4 * 0.4


def test_many_labels_that_no_rule_names_share_what_is_left():
    def agree(labels):  # "0" can win with 5% only if the others divide the rest into smaller parts
        return RuleSet([Rule("all", Always(), ["0", AtMost("0", 0.05)])], range(labels)).compiled.agree([0])

    assert agree(21) and agree(5000) and not agree(20)


def ranked(*rules, labels=("a", "b", "c")):
    pairs = ((then, level, SetField(0, 1) if getattr(then, "paired", False) else None) for then, level in rules)
    made = [Rule(f"r{n}", Always(), then, generator, level=level) for n, (then, level, generator) in enumerate(pairs)]
    return RuleSet(made, labels).compiled


@pytest.mark.parametrize(
    ("rules", "standing"),
    [
        ([("a", "should"), (Never("a"), "must")], [1]),
        ([("a", "should"), (Never("b"), "must")], [0, 1]),
        ([("a", "hint"), ("b", "should"), ("b", "hint")], [1, 2]),
        ([("a", "should"), ("b", "should"), (Never("c"), "must")], [0, 1, 2]),
        ([("a", "should"), (AtLeast("b", 0.6), "must")], [1]),
        ([("a", "should"), (AtLeast("b", 0.4), "must")], [0, 1]),
        ([(Never("a"), "must"), (Never("b"), "must"), (Never("c"), "should")], [0, 1]),
        ([(Never("a"), "must"), ("a", "should"), ("b", "hint")], [0, 2]),
        ([(Never("a"), "must"), ({"a": 0.1, "b": 0.9}, "should"), ({"b": 0.5, "c": 0.5}, "should")], [0, 2]),
    ],
)
def test_a_rule_yields_only_to_what_stands_above_it(rules, standing):
    assert ranked(*rules).standing(range(len(rules)), "row 0") == standing


def test_musts_that_conflict_are_named_without_the_bystanders():
    compiled = ranked((Never("c"), "must"), ("a", "must"), (AtMost("c", 0.2), "must"), (Never("a"), "must"))
    with pytest.raises(DFDLError, match="the musts 'r1' and 'r3' on row 7"):
        compiled.standing(range(4), "row 7")


@pytest.mark.parametrize(
    ("pair", "first", "second", "possible"),
    [
        (Unchanged(), "a", "b", False),
        (Unchanged(), Never("c"), Never("b"), True),
        (Unchanged(within=0.1), AtMost("a", 0.2), AtLeast("a", 0.4), False),
        (Unchanged(within=0.1), AtLeast("a", 0.4), AtMost("a", 0.2), False),
        (Unchanged(within=0.3), AtMost("a", 0.2), AtLeast("a", 0.4), True),
        (Increasing("a"), AtLeast("a", 0.4), AtMost("a", 0.2), False),
        (Increasing("a"), AtMost("a", 0.2), AtLeast("a", 0.4), True),
        (Increasing("a"), "a", AtMost("a", 0.4), True),  # among three labels, 40% can win
    ],
)
def test_a_must_on_a_pair_against_the_musts_on_its_two_rows(pair, first, second, possible):
    compiled = ranked((pair, "must"), (first, "must"), (second, "must"))
    if possible:
        assert compiled.pair_stands_at(0, [0, 1], [0, 2], "row 3")
    else:
        with pytest.raises(DFDLError, match="'r0', 'r1' and 'r2' on row 3"):
            compiled.pair_stands_at(0, [0, 1], [0, 2], "row 3")


@pytest.mark.parametrize("seed", range(6))
def test_rows_settled_together_get_what_each_would_alone(seed):
    rng, labels = np.random.default_rng(seed), ["a", "b", "c", "d"][: 3 + seed % 2]
    thens = [
        own for label in labels for own in (Never(label), AtLeast(label, 0.3), AtMost(label, 0.4), AnyOf(label, "a"))
    ]
    levels = ["must"] * 2 + ["should"] * 6 + ["hint"] * 4
    rules = [Rule(f"r{n}", Always(), thens[rng.integers(len(thens))], level=level) for n, level in enumerate(levels)]
    compiled = RuleSet([*rules, Rule("soft", Always(), {"a": 0.5, "b": 0.5})], labels).compiled
    matches = rng.random((200, 13)) < 0.3
    matches[:, 1] &= compiled.agree([0, 1])
    expected = [compiled.standing(np.flatnonzero(row).tolist(), "a row") for row in matches]
    assert [np.flatnonzero(row).tolist() for row in compiled.standing_in_rows(matches, str)] == expected
