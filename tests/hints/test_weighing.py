"""The verdicts, against integration, Bayes' rule by enumeration, and counts made by hand."""

from itertools import product

import numpy as np
import pytest
from scipy import integrate, stats

from lightning_dfdl import DFDLError, Never, Rule, RuleSet
from lightning_dfdl.rules import Always, AtLeast, AtMost, Equals, Implies, Increasing, NotTogether
from lightning_dfdl.rules.hints import evidence, soundness_of_set, verdicts, weigh_records

BINARY = ["ham", "spam"]


def told(then, targets, labels=BINARY, level="hint", **space):
    rules = RuleSet([Rule("r", Always(), then, level=level)], labels, **space)
    (row,) = verdicts(rules, [{"x": 0}] * len(targets), targets).itertuples()
    return row.agreeing, row.labelled, row.verdict


@pytest.mark.parametrize(("agreeing", "labelled", "chance"), [(0, 0, 0.5), (3, 4, 0.5), (2, 20, 0.2), (30, 33, 0.7)])
def test_the_evidence_is_the_log_ratio_of_two_integrals(agreeing, labelled, chance):
    def likelihood(mean):
        prior = stats.beta(5 * mean, 5 * (1 - mean))
        return integrate.quad(lambda u: stats.binom.pmf(agreeing, labelled, prior.ppf(u)), 0, 1)[0]

    wanted = np.log(likelihood(chance + 0.6 * (1 - chance)) / likelihood(0.4 * chance))
    assert evidence(np.array(agreeing), np.array(labelled), np.array(chance)) == pytest.approx(wanted, abs=1e-4)


def test_the_soundness_of_a_set_is_bayes_rule_over_every_assignment():
    ratios = np.array([4.0, 0.1, 0.5])
    sound = sum(np.prod(np.where(which, 0.75 * ratios, 0.25)) for which in product([0, 1], repeat=3))
    assert soundness_of_set(np.log(ratios)) == pytest.approx(0.9 * sound / (0.9 * sound + 0.1))


@pytest.mark.parametrize("level", ["must", "should", "hint"])
def test_every_level_gets_a_verdict(level):
    assert told("spam", [1] * 3 + [0] * 47 + [-1] * 9, level=level) == (3, 50, "refuted")
    assert told("ham", [1] * 3 + [0] * 47, level=level) == (47, 50, "supported")
    assert told("spam", [0, 0], level=level) == (0, 2, "refuted" if level == "hint" else "too few labels")


def test_chance_depends_on_how_much_a_rule_allows():
    labels, targets = list("abcdefghij"), [0] * 8 + [1] * 6 + [2] * 6
    assert told("a", targets, labels) == (8, 20, "supported")
    assert told(Never("b"), targets, labels) == (14, 20, "refuted")


def test_floors_ceilings_and_shares_are_held_to_what_they_promise():
    a_third, hardly_any = [1] * 20 + [0] * 40, [1] + [0] * 59
    assert told(AtLeast("spam", 0.3), a_third)[2] == "supported"
    assert told(AtLeast("spam", 0.3), hardly_any)[2] == "refuted"
    assert told(AtMost("ham", 0.1), hardly_any)[2] == "refuted"
    assert told({"ham": 0.6, "spam": 0.4}, a_third)[2] == "supported"
    assert told({"ham": 0.1, "spam": 0.9}, a_third)[2] == "refuted"
    assert told(Increasing("spam", "x"), a_third) == (0, 0, "labels cannot judge it")


def test_in_multilabel_data_open_and_vacuous_labels_do_not_count():
    targets = np.array([[0, 0]] * 50 + [[1, 0]] * 6 + [[1, -1]] * 9 + [[1, 1]])
    space = {"labels": ["a", "b"], "multilabel": True}
    assert told(Implies("a", "b"), targets, **space) == (1, 7, "refuted")
    assert told(NotTogether("a", "b"), targets, **space) == (6, 7, "supported")
    assert told("b", targets, **space) == (1, 57, "refuted")


def test_a_regression_is_judged_by_its_bins_and_bounds():
    targets, bins = [1.0] * 9 + [7.0, float("nan")], {"low": (0, 5), "high": (5, 10)}
    assert told("low", targets, ["dose"], concepts=bins) == (9, 10, "supported")
    assert told(AtLeast("dose", 6), targets, ["dose"]) == (1, 10, "refuted")


def test_a_hint_without_labels_falls_with_its_set_and_is_not_blamed_where_it_yields():
    hints = [Rule(f"r{n}", Equals(n, "x"), "spam", level="hint") for n in range(5)]
    records = [{"x": n} for n in range(4) for _ in range(3)]
    assert verdicts(RuleSet(hints, BINARY), records, ["spam"] * 12).verdict.iloc[-1] == "too few labels"
    found = weigh_records(RuleSet(hints, BINARY), records, ["ham"] * 12)
    assert found.refuted == [0, 1, 2, 3, 4]
    assert "'r4': no label meets it, and the labels refute the hints as a set" in list(found.objections())[-1]
    above = RuleSet([hints[0], Rule("law", Always(), "ham", level="must")], BINARY)
    assert verdicts(above, records, ["ham"] * 12).labelled.tolist() == [0, 12]


def test_many_rows_are_counted_as_a_loop_counts_them():
    rng = np.random.default_rng(0)
    x, y = rng.integers(3, size=(5000, 2)), rng.integers(-1, 2, size=5000)
    found = weigh_records(RuleSet([Rule(str(n), Equals(1, n), BINARY[n]) for n in range(2)], BINARY), x, y)
    assert found.labelled.tolist() == [((x[:, n] == 1) & (y >= 0)).sum() for n in range(2)]
    assert found.agreeing.tolist() == [((x[:, n] == 1) & (y == n)).sum() for n in range(2)]


def test_targets_must_fit_the_records():
    with pytest.raises(DFDLError, match="2 targets for 1 rows"):
        verdicts(RuleSet([Rule("r", Always(), "spam")], BINARY), ["text"], [0, 1])
