import copy
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_dfdl import Rule
from lightning_dfdl.rules import Between, DrawFrom, InsertWord, Perturb, SetField, SwapWithin
from lightning_dfdl.rules.generators import as_rows


@dataclass(frozen=True)
class Visit:
    sex: str


@pytest.mark.parametrize(
    ("generator", "record", "expected"),
    [
        (InsertWord("x"), "a  b", ["x a  b", "a x  b", "a  b x"]),
        (InsertWord("x", within=1), "a b c", ["x a b c", "a x b c"]),
        (InsertWord(["x", "y"], "t"), {"t": ""}, [{"t": "x"}, {"t": "y"}]),
        (InsertWord("x"), ("a",), [("x", "a"), ("a", "x")]),
        (SetField("sex", choices=["F", "M"]), Visit("?"), [Visit("F"), Visit("M")]),
        (SetField("age", "70"), {"age": 3}, [{"age": 70}]),
        (SetField("map", "50"), {"map": [80.0, 70.0]}, [{"map": [50.0, 50.0]}]),
        (SetField("map", 50), {"map": torch.ones(2, 2)}, [{"map": torch.full((2, 2), 50.0)}]),
        (SetField("map", "50"), {"map": np.array([80, 70])}, [{"map": np.array([50, 50])}]),
        (SetField("age", "70"), {"age": float("nan")}, [{"age": 70.0}]),
        (SetField("age", "70.0"), {"age": 3}, [{"age": 70}]),
        (SetField("code", choices=["070", "V45"]), {"code": None}, [{"code": "070"}, {"code": "V45"}]),
        (SetField("on", "2024-03-31"), {"on": pd.Timestamp("2020")}, [{"on": pd.Timestamp("2024-03-31")}]),
        (SwapWithin([["0", "1"]], "sex"), {"sex": 0}, [{"sex": 1}]),
        (SwapWithin([["先生", "女士"]]), "王先生来了", ["王女士来了"]),
        (SetField(1, 5), (0, 0), [(0, 5)]),
        (DrawFrom(pd.DataFrame({"n": [1, 2]})), None, [{"n": 1}, {"n": 2}]),
        (SwapWithin([["he", "she"]]), "He ran the show", ["She ran the show"]),
        (SwapWithin([["new york", "rome"]]), "in new york now", ["in rome now"]),
        (
            SwapWithin({"250": ["2500", "2501", "2502"]}, "icd"),
            {"icd": ["401", "2500"]},
            [{"icd": ["401", c]} for c in ("2501", "2502")],
        ),
        (SwapWithin({"250.0": "250", "250.1": "250"}), "250.0", ["250.1"]),
        (SwapWithin([["a", "b"]]), "c", [None]),
    ],
)
def test_every_outcome_and_no_other(generator, record, expected):
    rng, before = np.random.default_rng(0), copy.deepcopy(record)
    assert {repr(generator(record, rng)) for _ in range(60)} == set(map(repr, expected))
    assert repr(record) == repr(before)


@pytest.mark.parametrize("zeros", [torch.zeros(4000), np.zeros(4000, np.float32)])
def test_perturb_keeps_the_type_and_has_its_scale(zeros):
    made = Perturb(0.5)(zeros, np.random.default_rng(0))
    assert (type(made), made.dtype) == (type(zeros), zeros.dtype)
    assert float(made.std()) == pytest.approx(0.5, rel=0.05)
    assert not zeros.any()


def test_perturb_keeps_whole_numbers_whole():
    assert type(Perturb(3, "age")({"age": 40}, np.random.default_rng(0))["age"]) is int


def test_the_rows_of_a_frame_keep_single_precision():
    frame = pd.DataFrame({"heat": np.float32([37.8, 37.7]), "n": [1, 2]})
    assert [Between(37.8, field="heat")(row) for row in as_rows(frame)] == [True, False]
    assert [Between(37.8)(value) for value in as_rows(frame.heat)] == [True, False]


def test_which_rows_a_rule_reaches_by_default():
    generators = [
        None,
        SwapWithin([[1, 2]]),
        Perturb(1),
        InsertWord("x"),
        SetField(0, 1),
        DrawFrom([1]),
        lambda x, rng: x,
    ]
    assert [Rule("r", bool, "a", g).applies_to for g in generators] == ["matching"] * 3 + ["all"] * 4
