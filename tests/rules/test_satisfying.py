"""The counterfactual that a sheet's rule gets when it names none."""

import math
from datetime import date

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, given, settings

from lightning_dfdl.frames import frame_of
from lightning_dfdl.rules.draws import Draws
from tests.rules.conditions import combined, in_python, on_fields, records
from tests.rules.test_sheets import one


def made(cell, record, times=600):
    generator, rng = one(when=cell).counterfactual, np.random.default_rng(0)
    return [generator(record, rng) for _ in range(times)]


@settings(max_examples=200, suppress_health_check=list(HealthCheck))
@given(combined(on_fields), records)
def test_what_it_makes_satisfies_the_condition(condition, record):
    before = repr(record)
    for new in made(condition.cell, record, 3):
        assert not in_python(condition, record) if new is None else in_python(condition, new)
    assert repr(record) == before


def test_a_row_that_cannot_meet_one_branch_takes_another():
    assert all(new["b"] > new["a"] for new in made("b > a or b > -2 and b < a", {"a": -3, "b": -2}, 20))


@pytest.mark.parametrize(
    ("cell", "old", "new"),
    [
        ("x < 18", 40, set(range(18))),
        ("x < 18", 40.0, set(map(float, range(18)))),
        ("x < 18", "40", set(map(str, range(18)))),
        ("x < 18", np.float32(40), set(np.arange(18, dtype=np.float32))),
        ("x < 18", math.nan, set(map(float, range(18)))),
        ("x >= 3", 6, set(range(3, 13))),
        ("x > 1 and x <= 4 and x is not empty", 9, {2, 3, 4}),
        ("not x between 5 and 5", 5, set(range(19)) - {5}),
        ("x in F, M", "F", {"M"}),
        ("x = 1 or x = 2 or x = 3", 0.0, {1.0, 2.0, 3.0}),
        ("x != Yes", "Yes", {"No"}),
        ("x != true", True, {False}),
        ("x not in own, mortgage", "own", {"other"}),
        ("x is empty", "own", {None}),
        ("x = 250", ("401",), {("401", "250")}),
        ("x = 2024-03-31", "2020-01-01", {"2024-03-31"}),
        ("x = 2024-03-31", date(2020, 1, 1), {date(2024, 3, 31)}),
        ("x = 2024-03-31", pd.Timestamp("2020"), {pd.Timestamp("2024-03-31")}),
    ],
)
def test_every_outcome_in_the_fields_own_type(cell, old, new):
    assert {repr(record["x"]) for record in made(cell, {"x": old})} == set(map(repr, new))


def test_only_the_fields_that_fail_change():
    found = pd.DataFrame(made("amount > 20 * savings and age >= 30", {"amount": 5.5, "savings": 10, "age": 47}))
    assert (found.amount > 200).all() and found.amount.nunique() > 200
    assert set(found.savings) == {10} and set(found.age) == {47}


@pytest.mark.parametrize(
    ("cell", "record"),
    [
        ("x < 1 and x > 2", {"x": 0}),
        ("x > y", {"x": 1, "y": None}),
        ("0 is empty", np.array([3])),
    ],
)
def test_it_declines_what_cannot_be_made(cell, record):
    assert made(cell, record, 5) == [None] * 5


def test_rows_of_a_tensor():
    found = torch.stack(made("1 between 0.25 and 0.5", torch.tensor([7.0, 0.9])))
    assert (found[:, 0] == 7).all() and found[:, 1].min() == 0.25 and found[:, 1].max() == 0.5


def drawn(cell, table):
    frame = frame_of(table)
    edited, kept = one(when=cell).counterfactual.editor(frame, frame.domain)(
        frame, Draws.of_rows(np.arange(len(frame)), 7)
    )
    assert kept.all()
    return edited.native()


def test_an_open_range_is_tried_at_its_edge_across_the_data_and_well_past_it():
    amounts = drawn("amount > 10000", pd.DataFrame({"amount": np.arange(100, 30_100, 10)}))["amount"]
    assert amounts.dtype == np.int64 and amounts.min() == 10_001 and amounts.max() > 80_000
    shares = [(amounts == 10_001).mean(), amounts.between(10_002, 30_090).mean(), (amounts > 30_090).mean()]
    assert shares == pytest.approx([1 / 3] * 3, abs=0.03)


def test_each_branch_is_drawn_as_often_and_in_the_datas_own_spelling():
    table = pd.DataFrame({"age": np.arange(20, 920), "housing": ["Own", "Own", "Mortgage"] * 299 + ["Rent"] * 3})
    found = drawn("age < 18 or housing not in own, mortgage", table)
    assert set(found["housing"]) == {"Own", "Mortgage", "Rent"}
    assert [(found["age"] < 18).mean(), (found["housing"] == "Rent").mean()] == pytest.approx([0.5, 0.5], abs=0.05)
