"""The whole-batch form of a matcher or generator means what its form for one record means."""

import math
import operator
from dataclasses import dataclass
from datetime import date

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_dfdl import DFDLError, Rule, RuleSet
from lightning_dfdl.frames import frame_of
from lightning_dfdl.rules import (
    Always,
    Between,
    Compare,
    Contains,
    Matcher,
    Missing,
    OneOf,
    Perturb,
    Prefix,
    Regex,
    SetField,
)
from lightning_dfdl.rules.columns import Columns
from lightning_dfdl.rules.draws import Draws
from lightning_dfdl.rules.generators import is_built_in
from lightning_dfdl.rules.matchers import fields_of

NUMBERS = [0, 1, -1, 0.1, 0.5, 2, 37.8, 300, 2**24 + 1, 1e39, math.inf, math.nan]
with np.errstate(over="ignore"):
    TABLE = {
        **{kind: np.array(NUMBERS, kind) for kind in ("float16", "float32", "float64")},
        "int64": np.array([0, 1, -1, 2, 37, 38, 300, 2**24, 2**24 + 1, 2**53 + 1, -300, 5]),
        "uint8": np.array([0, 1, 2, 37, 38, 44, 255, 0, 1, 2, 3, 4], np.uint8),
        "bool": np.arange(12) % 3 == 0,
        "mixed": np.fromiter([0, "1", None, 0.1, "", "NA", [1, 300], [], True, 37.8, math.nan, "2.0"], object),
    }
TABLE["text"] = np.array(["a b", "b", "", None, "ab", "B a", "0", "a", " ", "c", "a", "b"], object)
RECORDS = [{field: column[row] for field, column in TABLE.items()} for row in range(12)]

fields = st.sampled_from([field for field in TABLE if field != "text"])
numbers = st.sampled_from(NUMBERS[:-1])
leaves = st.one_of(
    st.just(Always()),
    st.builds(Missing, st.sampled_from(list(TABLE))),
    st.builds(OneOf, st.lists(numbers | st.sampled_from(["0.1", "true", "a", 2**53]), min_size=1), fields),
    st.builds(lambda a, b, f, top: Between(min(a, b), max(a, b), f, top), numbers, numbers, fields, st.booleans()),
    st.builds(lambda a, f: Between(a, field=f, include_low=False), numbers, fields),
    st.builds(lambda a, f, top: Between(high=a, field=f, include_high=top), numbers, fields, st.booleans()),
    st.builds(Compare, fields, st.sampled_from(["<", "<=", ">", ">=", "==", "!="]), fields, st.sampled_from([1, 0.1])),
    st.sampled_from([Contains("a", "text"), Prefix("a", "text"), Regex("b$", "text")]),
)
matchers = st.recursive(
    leaves,
    lambda m: st.builds(operator.and_, m, m) | st.builds(operator.or_, m, m) | m.map(operator.invert),
    max_leaves=3,
)


@settings(max_examples=300)
@given(matchers)
def test_a_matcher_gives_each_row_its_own_answer(matcher):
    try:
        found, singly = matcher.of_batch(Columns(TABLE)), [matcher(record) for record in RECORDS]
    except DFDLError as error:
        assert "It looks for" in str(error)  # a word among numbers, or 2 among flags
    else:
        assert found.dtype == bool and found.tolist() == singly


def test_the_columns_of_an_array_go_by_position():
    table = np.array([[1, 37.8], [2, 37.7], [3, np.nan]], np.float32)
    assert (Between(37.8, field=1) | Missing(-1)).of_batch(Columns(table)).tolist() == [True, False, True]


def test_dates_in_a_column():
    days = Columns({"on": np.array(["2024-03-31T23:00", "2024-04-01", "NaT"], "datetime64[ns]")})
    assert Between(high=date(2024, 3, 31), field="on").of_batch(days).tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("matcher", "message"), [(Between(0, 1, "text"), "a number"), (Between(0, 1, "absent"), "no field")]
)
def test_what_cannot_be_read_is_refused(matcher, message):
    with pytest.raises(DFDLError, match=message):
        matcher.of_batch(Columns(TABLE))


def test_a_matcher_of_your_own_may_take_the_whole_batch():
    class Odd(Matcher):
        def __call__(self, record):
            raise AssertionError

        def of_batch(self, columns):
            return columns.column("n") % 2 == 1

    conditions = RuleSet([Rule("r", Odd() & Between(2, field="n"), "a")], ["a", "b"]).compiled.conditions
    assert conditions.matches(conditions.frame({"n": np.arange(4)}), str)[:, 0].tolist() == [False, False, False, True]


def edited(generator, table):
    frame = frame_of(table)
    return generator.editor(frame, frame.domain)(frame, Draws.of_rows(np.arange(len(frame)), 7)).frame


@pytest.mark.parametrize("field", [field for field in TABLE if field != "mixed"])
@pytest.mark.parametrize("choices", [[1], ["1"], [0, 1], ["0", "1"], ["true", "false"]])
def test_set_field_sets_one_of_its_values_in_the_columns_type(field, choices):
    new = edited(SetField(field, choices=choices), TABLE)
    assert new.cells(field).dtype == TABLE[field].dtype and OneOf(choices, field).truth(new).all()


@pytest.mark.parametrize("field", ["float32", "float64", "int64"])
def test_perturb_keeps_a_columns_type_and_has_its_scale(field):
    new = edited(Perturb(30, "x"), {"x": np.zeros(4000, field)}).cells("x")
    assert new.dtype == field and new.std() == pytest.approx(30, rel=0.05)


def test_noise_on_whole_rows_is_independent_and_has_its_scale():
    rows = edited(Perturb(0.5), np.zeros((4000, 3), np.float32)).native()
    np.testing.assert_allclose(np.cov(rows.T), 0.25 * np.eye(3), atol=0.02)


def test_a_subclass_with_its_own_call_inherits_no_other_form():
    class Negated:
        def __call__(self, record):
            return not super().__call__(record)

    class Outside(Negated, Between):
        pass

    @dataclass(frozen=True)
    class Nudge(Perturb):
        def __call__(self, record, rng):
            return record

    class Adult(Between):
        def __init__(self):
            super().__init__(18, field="int64")

    conditions = RuleSet([Rule("r", Outside(0, 1, "int64"), "a")], ["a", "b"]).compiled.conditions
    assert conditions.matches(conditions.frame(TABLE), str).sum() == 10
    assert is_built_in(Perturb(1)) and not is_built_in(Nudge(1))
    assert [fields_of(piece) for piece in (Outside(), Adult())] == [None, ("int64",)]
    assert Adult().of_batch(Columns(TABLE)).sum() == 6
