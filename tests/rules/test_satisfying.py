"""The counterfactual that a sheet's rule gets when it names none."""

import math
from datetime import date

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from scipy.stats import ks_2samp

from lightning_dfdl.rules import Satisfy
from lightning_dfdl.rules.columns import Columns, Draws
from tests.rules.conditions import combined, in_python, on_fields, records
from tests.rules.test_sheets import one
from tests.rules.test_whole_batches import Replay


def made(cell, record, times=200):
    generator, rng = one(when=cell).counterfactual, np.random.default_rng(0)
    return [generator(record, rng) for _ in range(times)]


@settings(max_examples=200, suppress_health_check=list(HealthCheck))
@given(combined(on_fields), records)
def test_what_it_makes_satisfies_the_condition(condition, record):
    before = repr(record)
    for new in made(condition.cell, record, 3):
        assert not in_python(condition, record) if new is None else in_python(condition, new)
    assert repr(record) == before


@pytest.mark.parametrize(
    ("cell", "old", "new"),
    [
        ("x < 18", 40, {14, 15, 16, 17}),
        ("x < 18", 40.0, {14.0, 15.0, 16.0, 17.0}),
        ("x < 18", "40", {"14", "15", "16", "17"}),
        ("x < 18", np.float32(40), set(np.arange(14, 18, dtype=np.float32))),
        ("x < 18", math.nan, {14.0, 15.0, 16.0, 17.0}),
        ("x >= 3", 6, {3, 4, 5, 6}),
        ("x > 1 and x <= 4 and x is not empty", 9, {2, 3, 4}),
        ("not x between 5 and 5", 5, {3, 4, 6, 7}),
        ("x in F, M", "F", {"M"}),
        ("x = 1 or x = 2 or x = 3", 0.0, {1.0, 2.0, 3.0}),
        ("x != Yes", "Yes", {"No"}),
        ("x != true", True, {False}),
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
    assert found.amount.between(200, 240, "right").all() and found.amount.nunique() == 200
    assert set(found.savings) == {10} and set(found.age) == {47}


@pytest.mark.parametrize(
    ("cell", "record"),
    [
        ("x not in own, mortgage", {"x": "own"}),
        ("x < 1 and x > 2", {"x": 0}),
        ("x > y", {"x": 1, "y": None}),
        ("0 is empty", np.array([3])),
    ],
)
def test_it_invents_no_value(cell, record):
    assert made(cell, record, 5) == [None] * 5


def test_rows_of_a_tensor():
    found = torch.stack(made("1 between 0.25 and 0.5", torch.tensor([7.0, 0.9])))
    assert (found[:, 0] == 7).all() and 0.25 <= found[:, 1].min() < 0.26 and 0.49 < found[:, 1].max() <= 0.5


def test_a_batch_gets_what_each_record_gets():
    table = {
        "a": np.array([40, 3, 20]),
        "b": np.float32([0.5, 9, np.nan]),
        "kind": np.array(["own", "x", None], object),
    }
    generator = Satisfy(one(when="a < 18 and (b > 2 * a or b is empty) and kind != own or kind = rent").when)
    new = generator.of_batch(Columns(table), Draws.of_rows(range(3), 7))
    for row in range(3):
        record = {"a": int(table["a"][row]), "b": table["b"][row], "kind": table["kind"][row]}
        np.testing.assert_equal({field: new[field][row] for field in new}, generator(record, Replay(row)) or record)


@pytest.mark.parametrize("old", [np.int64(40), np.int64(3), np.float32(40.5), np.float64(-3), np.float32("nan")])
@pytest.mark.parametrize("cell", ["x < 18", "x > 0 and y >= 1", "x between 2 and 7 and y < 1", "x <= -0.5"])
def test_a_batch_of_ranges_draws_as_its_records_do(cell, old):
    generator, table = one(when=cell).counterfactual, {"x": np.full(300, old), "y": np.ones(300)}
    table |= generator.of_batch(Columns(table), Draws.of_rows(range(300), 7))
    singly = np.array([record["x"] for record in made(cell, {"x": old, "y": 1.0}, 300)])
    assert table["x"].dtype == singly.dtype and generator.when.of_batch(Columns(table)).all()
    assert (table["x"] % 1).any() == (singly % 1).any()
    assert ks_2samp(table["x"], singly, method="asymp").statistic < 0.16
