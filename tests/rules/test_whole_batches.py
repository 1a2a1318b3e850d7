"""The whole-batch form of a matcher or generator means what its form for one record means."""

import math
import operator
from dataclasses import dataclass
from datetime import date

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_dfdl.rules import Always, Between, Compare, Contains, Missing, OneOf, Perturb, Prefix, Regex, SetField
from lightning_dfdl.rules.columns import Columns, Draws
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
    found = matcher.of_batch(Columns(TABLE))
    assert found.dtype == bool
    assert found.tolist() == [matcher(record) for record in RECORDS]
    assert matcher.of_batch(Columns({field: TABLE[field] for field in fields_of(matcher) or TABLE})) is not None


def test_the_columns_of_an_array_go_by_position():
    table = np.array([[1, 37.8], [2, 37.7], [3, np.nan]], np.float32)
    assert (Between(37.8, field=1) | Missing(-1)).of_batch(Columns(table)).tolist() == [True, False, True]


def test_dates_in_a_column():
    days = Columns({"on": np.array(["2024-03-31T23:00", "2024-04-01", "NaT"], "datetime64[ns]")})
    assert Between(high=date(2024, 3, 31), field="on").of_batch(days).tolist() == [True, False, False]


@pytest.mark.parametrize(
    "matcher", [Between(0, 1, "text"), Between(0, 1, "absent"), Always() & bool, ~(Always() | bool), Missing(None)]
)
def test_what_cannot_be_done_as_a_whole_is_left_to_the_records(matcher):
    assert matcher.of_batch(Columns(TABLE)) is None


class Replay:
    """Gives one record the numbers that its row of a batch draws."""

    def __init__(self, row):
        self.draws = Draws.of_rows([row], 7)

    def random(self):
        return self.draws.uniform()[0]

    def normal(self, mean, scale, shape):
        return mean + scale * self.draws.normal()[0]


@pytest.mark.parametrize("field", TABLE)
@pytest.mark.parametrize("choices", [[1], ["1"], [0, 1], ["0", "1"], [0, 1, 2, 0.5], ["true", "false"], [math.nan, 1]])
def test_set_field_sets_what_it_sets_in_a_record(field, choices):
    generator = SetField(field, choices=choices)
    new = generator.of_batch(Columns(TABLE), Draws.of_rows(range(12), 7))[field]
    for row, record in enumerate(RECORDS):
        np.testing.assert_equal(new[row], generator(record, Replay(row))[field])


@pytest.mark.parametrize("field", ["float32", "float64", "int64", "uint8"])
def test_perturb_adds_what_it_adds_to_a_record(field):
    new = Perturb(3, field).of_batch(Columns(TABLE), Draws.of_rows(range(12), 7))[field]
    assert new.dtype == TABLE[field].dtype
    np.testing.assert_array_equal(
        new, [Perturb(3, field)(record, Replay(n))[field] for n, record in enumerate(RECORDS)]
    )


def test_noise_on_whole_rows_is_independent_and_has_its_scale():
    columns = Columns(np.zeros((4000, 3), np.float32))
    columns.put(np.arange(4000), Perturb(0.5).of_batch(columns, Draws.of_rows(range(4000), 7)))
    np.testing.assert_allclose(np.cov(columns.table.T), 0.25 * np.eye(3), atol=0.02)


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

    assert Outside(0, 1, "int64").of_batch(Columns(TABLE)) is None
    assert Nudge(1, "int64").of_batch(Columns(TABLE), Draws.of_rows(range(12), 7)) is None
    assert [fields_of(piece) for piece in (Outside(), Nudge(1), Adult())] == [None, None, ("int64",)]
    assert Adult().of_batch(Columns(TABLE)).sum() == 6
