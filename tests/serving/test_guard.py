"""What the guard says, what it refuses, and how it fails."""

import pickle
import subprocess
import sys
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_dfdl import Guard
from lightning_dfdl.errors import DataError, RuleError, SetupError
from lightning_dfdl.rules import (
    Always,
    AnyOf,
    AtLeast,
    AtMost,
    Between,
    Equals,
    Implies,
    Increasing,
    Missing,
    Never,
    NotTogether,
    Perturb,
    Rule,
    RuleSet,
    SetField,
    Unchanged,
)
from tests.serving.worlds import must

LABELS = ["approve", "review", "decline"]
MINOR = Between(high=18, field="age", include_high=False)
MINORS = must("minors", Never("approve"), MINOR, source="Act 4.1")
EAGER = [[3.0, 1.0, -1.0]] * 2


def guard(*rules, **options):
    return Guard(RuleSet(rules, LABELS), **options)


def multi(*rules, labels="abcd", **options):
    return Guard(RuleSet(rules, list(labels), multilabel=True, outputs="logits"), **options)


@pytest.mark.parametrize(
    "records",
    [
        [{"age": 16}, {"age": 40.5}],
        [{"age": "16"}, {"age": "40"}],
        pd.DataFrame({"age": pd.array([16, 40], dtype="Int64")}, index=[7, 3]),
        {"age": torch.tensor([16, 40])},
        np.array([(16,), (40,)], dtype=[("age", "i4")]),
        list(pd.DataFrame({"age": [16, 40]}).itertuples()),
    ],
)
def test_records_of_any_kind_give_the_same_answer(records):
    decided = guard(MINORS).apply(EAGER, records)
    assert decided.predictions.tolist() == [1, 0]
    assert [decided.explain(0), decided.explain(1)] == ["minors (Act 4.1)", ""]
    assert pickle.loads(pickle.dumps(decided)).reasons == [["minors"], []]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_tensors_come_back_as_they_came(dtype):
    rules = RuleSet([must("floor", AtLeast("yes", 0.3), Between(low=1, field=0))], ["no", "yes"])
    scores = torch.tensor([-4.0, -4.0], dtype=dtype, requires_grad=True)
    decided = Guard(rules).apply(scores, torch.tensor([[1.0], [0.0]]))
    assert (decided.scores.dtype, decided.scores.shape, decided.scores[1]) == (dtype, (2,), -4)
    assert 0.3 <= decided.scores[0].double().sigmoid() < 0.305


def test_a_value_past_the_range_of_float16_lands_on_its_bound():
    rules = RuleSet([must("price", [AtLeast("price", 100_000.5), AtMost("price", 3e6)])], ["price"])
    assert Guard(rules).apply(np.float32([3, 1e30, 2e5])).predictions.tolist() == [100_000.5, 3e6, 2e5]


def test_reasons_name_every_must_that_had_a_part():
    rules = MINORS, must("no review", Never("review")), must("idle", AtLeast("decline", 0.001))
    assert guard(*rules).apply(EAGER, [{"age": 16}, {"age": 40}]).reasons == [["minors", "no review"], []]
    chain = multi(must("ab", Implies("a", "b")), must("bc", Implies("b", "c")), must("dc", Implies("d", "c")))
    decided = chain.apply([[2.0, -1.0, -3.0, -1.0]])
    assert (decided.scores.tolist(), decided.reasons) == ([[2, 2, 2, -1]], [["ab", "bc"]])


def test_broken_shoulds_are_reported_and_left_alone():
    others = [
        Rule("caution", Always(), "decline"),
        Rule("welcome", Always(), "approve"),
        Rule("guess", Always(), "decline", level="hint"),
    ]
    decided = guard(MINORS, *others).apply(EAGER, [{"age": 16}, {"age": 40}])
    assert decided.broken == [["caution"], ["caution"]]
    assert decided.scores[1].tolist() == EAGER[1]
    decided = guard(MINORS, Rule("rich", Between(low=9, field="income"), "approve")).apply(EAGER, {"age": [16, 40]})
    assert decided.predictions.tolist() == [1, 0]
    with pytest.raises(RuleError, match="no field 'income'"):
        decided.broken  # noqa: B018


def test_a_must_that_cannot_be_enforced_is_refused_by_name():
    direction = must("late", Increasing("decline", "months"))
    noise = must("steady", Unchanged(), counterfactual=Perturb(0.1))
    with pytest.raises(RuleError, match=r"(?s)'late'.*'steady'.*leave_out=\['late', 'steady'\]"):
        guard(MINORS, direction, noise)
    assert guard(MINORS, direction, leave_out="late").apply(EAGER, {"age": [16, 40]}).changed.tolist() == [True, False]
    with pytest.raises(RuleError, match="Did you mean 'late'"):
        guard(direction, leave_out=["lat"])
    with pytest.raises(RuleError, match=r"'fair'.*wrap"):
        guard(must("fair", Unchanged(), counterfactual=SetField("sex", choices=[1, 2]))).apply(EAGER)


@pytest.mark.parametrize("when", [MINOR, ~Between(low=18, field="age"), lambda record: float(record["age"]) < 18])
@pytest.mark.parametrize("record", [{"age": None}, {"age": float("nan")}, {"age": ""}, {"age": pd.NA}, {}])
def test_a_missing_value_never_gives_a_quiet_answer(when, record):
    rule, records = must("minors", Never("approve"), when), [{"age": 16, "note": None}, record]
    with pytest.raises(DataError, match=r"row 1\. .*'minors'"):
        guard(rule).apply(EAGER, records)
    decided = guard(rule, on_failure="abstain").apply(EAGER, records)
    assert decided.predictions.tolist() == [1, -1]
    assert np.isnan(decided.scores[1]).all() and list(decided.problems) == [1]


@pytest.mark.parametrize("by_name", [True, False])
def test_a_masked_value_is_missing(by_name):
    ages = np.ma.array([16, 40], mask=[False, True])
    rule = must("minors", Never("approve"), Between(high=17, field="age" if by_name else 0))
    decided = guard(rule, on_failure="abstain").apply(EAGER, {"age": ages} if by_name else ages[:, None])
    assert decided.predictions.tolist() == [1, -1]


def test_a_rule_may_say_what_holds_where_a_value_is_missing():
    decided = guard(must("minors", Never("approve"), MINOR | Missing("age"))).apply(EAGER, [{"age": None}, {"age": 40}])
    assert decided.predictions.tolist() == [1, 0]


@pytest.mark.parametrize("junk", [np.nan, np.inf])
def test_junk_scores_fail_even_where_no_must_matches(junk):
    with pytest.raises(DataError, match=r"row 1\. Its scores hold NaN"):
        guard(MINORS).apply([EAGER[0], [0, junk, 0]], {"age": [40, 40]})


@pytest.mark.parametrize("thens", [("approve", Never("approve")), (AtLeast("review", 0.6), AtLeast("decline", 0.6))])
def test_musts_that_conflict_are_named_with_the_row(thens):
    rules = must("first", thens[0]), must("idle", AtMost("decline", 0.9)), must("second", thens[1], MINOR)
    with pytest.raises(DataError, match=r"row 1\. No prediction obeys the musts 'first', 'second'\."):
        guard(*rules).apply(EAGER, {"age": [40, 16]})


def test_a_must_on_text_refuses_encoded_records():
    with pytest.raises(RuleError, match="holds numbers"):
        guard(must("tenants", "review", Equals("rent", "housing"))).apply(EAGER, {"housing": [0, 1]})


def test_scores_of_an_undeclared_kind_are_not_guessed_where_it_matters():
    rules, records = RuleSet([must("minors", "yes", MINOR)], ["no", "yes"]), {"age": [16, 40]}
    with pytest.raises(SetupError, match="probabilities or logits"):
        Guard(rules).apply([0.2, 0.9], records)
    assert Guard(rules).apply([0.2, 0.9], records, outputs="probabilities").scores.tolist() == [1, 0.9]
    assert Guard(rules).apply([0.7, 0.9], records).predictions.tolist() == [1, 1]
    assert Guard(rules).apply([[0.8, 0.2], [0.8, 0.2]], records).scores.tolist() == [[0, 1], [0.8, 0.2]]


def test_a_hard_set_of_clauses_meets_the_time_limit():
    rng, labels = np.random.default_rng(0), [f"l{n}" for n in range(250)]
    picks = ((rng.choice(labels, 3, replace=False).tolist(), rng.binomial(3, 0.5)) for _ in range(1070))
    thens = [AnyOf(own) if k == 0 else NotTogether(own) if k == 3 else Implies(own[:k], own[k:]) for own, k in picks]
    scores = rng.normal(size=(200, 250))
    with pytest.raises(DataError, match=r"row 0\. .*time limit of 0\.1 s"):
        multi(must("hard", thens), labels=labels, time_limit=0.1).apply(scores)
    assert multi(must("hard", thens), labels=labels, time_limit=0.1, on_failure="abstain").apply(scores).abstained.all()


def test_many_exclusions_keep_the_best_label():
    labels = [f"l{n}" for n in range(30)]
    scores = np.random.default_rng(0).normal(size=(5, 30))
    decided = multi(must("one", [NotTogether(pair) for pair in combinations(labels, 2)]), labels=labels).apply(scores)
    assert (decided.predictions == np.eye(30)[scores.argmax(axis=1)]).all()


def test_an_empty_batch_and_records_of_another_length():
    assert guard(MINORS).apply(np.zeros((0, 3)), []).reasons == []
    with pytest.raises(SetupError, match="1 records for 2 rows"):
        guard(MINORS).apply(EAGER, [{"age": 16}])


@pytest.mark.parametrize("axis", [1, -1])
def test_each_pixel_is_guarded_where_its_rule_says(axis):
    rule = must("horizon", Never("road"), where=lambda image: image[0] > 0)
    images, logits = torch.randn(2, 1, 4, 5), torch.randn(2, 3, 4, 5) + torch.tensor([3.0, 0, 0])[:, None, None]
    own = Guard(RuleSet([rule], ["road", "sky", "tree"], outputs="logits"))
    decided = own.apply(logits.movedim(1, axis), images)
    assert torch.equal(
        decided.predictions, torch.where(images[:, 0] > 0, logits[:, 1:].argmax(1) + 1, logits.argmax(1))
    )
    assert torch.equal(decided.scores.argmax(axis), decided.predictions) and decided.reasons == [["horizon"]] * 2
    assert torch.equal(own.wrap(lambda _: logits.movedim(1, axis))(images), decided.scores)
    with pytest.raises(SetupError, match="picks positions"):
        own.apply(logits[:, :, 0, 0], images)


def test_padding_is_left_alone_and_one_bad_position_fails_its_row():
    scores = np.tile(EAGER[0], (2, 3, 1))
    scores[0, 2] = scores[1, 1] = np.nan
    inputs = {"attention_mask": np.array([[1, 0, 0], [1, 1, 1]])}
    with pytest.raises(SetupError, match="label_axis"):
        guard(must("no", Never("approve"))).apply(scores, inputs)
    decided = guard(must("no", Never("approve")), on_failure="abstain", label_axis=-1).apply(scores, inputs)
    assert decided.predictions[:, :2].tolist() == [[1, 0], [-1, -1]] and "position 1" in decided.explain(1)


def test_it_needs_no_torch():
    program = (
        "import sys; from lightning_dfdl import Guard, Rule, RuleSet;"
        "Guard(RuleSet([Rule('r', bool, 'b', level='must')], ['a', 'b'])).apply([[2, 1.0]], [1]);"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_model_that_scales_in_place_does_not_change_what_its_guard_reads():
    ages = torch.tensor([[16.0], [40.0]])
    rules = RuleSet([must("adults", "no", Between(low=18, field="age"))], ["no", "yes"], outputs="logits")
    decided = Guard(rules).wrap(lambda x: x.div_(100) + 2).decide(ages, records={"age": ages[:, 0]})
    assert decided.predictions.tolist() == [1, 0]
    rules = RuleSet(
        [Rule("adults", Always(), "no", where=lambda x: x > 17, level="must")], ["no", "yes"], outputs="logits"
    )
    decided = Guard(rules).wrap(lambda x: x.div_(100) + 2).decide(torch.tensor([[16.0, 40.0, 3.0]]))
    assert decided.predictions.tolist() == [[1, 0, 1]]


def test_a_model_that_scales_in_place_does_not_hide_a_broken_should():
    adults = Rule("adults", Between(low=18, field=0), "no", level="should")
    rules = RuleSet([adults, Rule("off", Always(), "yes", level="must")], ["no", "yes"], outputs="logits")
    decided = Guard(rules, leave_out="off").wrap(lambda x: x.div_(100) + 2).decide(torch.tensor([[16.0], [40.0]]))
    assert decided.broken == [[], ["adults"]]


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_a_function_on_an_array_fails_on_the_rows_that_hold_a_nan(kind):
    rules = RuleSet([Rule("young", lambda row: row[0] < 18, "no", level="must")], ["yes", "no"], outputs="logits")
    decided = Guard(rules, on_failure="abstain").apply([[1.0, 0.0]] * 3, kind([[16, 1], [np.nan, 1], [40, 1]]))
    assert decided.predictions.tolist() == [1, -1, 0]
