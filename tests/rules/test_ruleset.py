import os
import subprocess
import sys

import pytest

from lightning_dfdl import AnyOf, DFDLError, Never, Rule, RuleSet
from lightning_dfdl.rules import Contains, InsertWord, OneOf


def rule_set(then="spam", labels=("ham", "spam"), **kwargs):
    return RuleSet([Rule("r", bool, then)], labels, **kwargs)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rule_set("spma"), "Rule 'r': 'spma' is not a label or concept. Did you mean 'spam'"),
        (lambda: rule_set({"spam": 0.8, "ham": 0.1}), "Rule 'r': The probabilities sum to 0.9"),
        (lambda: rule_set({"spam": 1.5, "ham": -0.5}), "from 0 to 1"),
        (lambda: rule_set({"spam": float("nan")}), "from 0 to 1"),
        (lambda: rule_set(Never("ham", "spam")), "forbids every output"),
        (lambda: rule_set(None), "Give a concept"),
        (lambda: rule_set([]), "Give a concept"),
        (AnyOf, "empty"),
        (lambda: rule_set(labels="spam"), "Give a list"),
        (lambda: rule_set(labels=["spam", "spam"]), "repeats 'spam'"),
        (lambda: rule_set(concepts={"bad": ["spa"]}), "Did you mean 'spam'"),
        (lambda: rule_set({"all": 0.5, "spam": 0.5}, concepts={"all": ["ham", "spam"]}), "share a label"),
        (lambda: rule_set("low", ["y"], concepts={"low": (1, 0)}), "low < high"),
        (lambda: rule_set(threshold=1), "between 0 and 1"),
        (lambda: RuleSet([], ["a"]), "no rules"),
        (lambda: RuleSet([Rule("r", bool, "a")] * 2, ["a", "b"]), "2 rules are named 'r'"),
        (lambda: Rule("r", "http", "a"), "Give a function"),
        (lambda: Rule("r", bool, "a", applies_to="some"), "'matching' or 'all'"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(DFDLError, match=message):
        make()


def test_length_and_iteration():
    rules = [Rule(name, bool, "a") for name in "xy"]
    assert len(RuleSet(rules, ["a", "b"])) == 2
    assert list(RuleSet(iter(rules), ["a", "b"])) == rules


def over(limit):
    return lambda x: x > limit


def test_the_fingerprint_follows_meaning():
    def fingerprint(when, then="a", counterfactual=None, **kwargs):
        return RuleSet([Rule("r", when, then, counterfactual, **kwargs)], ["a", "b"]).fingerprint

    assert fingerprint(over(1)) == fingerprint(over(1), source="a guideline")
    different = [
        fingerprint(over(1)),
        fingerprint(over(2)),
        fingerprint(over({250, 401})),
        fingerprint(over({1, 2})),
        fingerprint(over(1), "b"),
        fingerprint(over(1), Never("a")),
        fingerprint(over(1), counterfactual=InsertWord("x")),
        fingerprint(lambda x: x > 1),
        fingerprint(lambda x: x < 1),
        fingerprint(Contains("x")),
        fingerprint(OneOf("x")),
        fingerprint(~~~~~~~~~Contains("x")),
        fingerprint(~~~~~~~~~Contains("y")),
    ]
    assert len(set(different)) == len(different)


def test_the_fingerprint_is_the_same_in_every_process_and_rules_need_no_torch():
    script = (
        "import sys; from lightning_dfdl.rules import *; W = {'a', 'b', 'c'}\n"
        "print(RuleSet([Rule('r', OneOf(W) & (lambda x: x in W), 'a')], ['a', 'b']).fingerprint)\n"
        "assert 'torch' not in sys.modules"
    )
    runs = {
        subprocess.check_output([sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": s}) for s in "12"
    }
    assert len(runs) == 1
