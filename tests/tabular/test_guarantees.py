"""Whatever the weights are, what is called guaranteed holds. Each check is written out here, on plain arrays."""

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_dfdl import Guard, Rule, RuleSet, TableModel, audit
from lightning_dfdl.errors import RuleError
from tests.tabular.world import GRADES, THREE, TWO, VALUE, built, scrambled, sheet, table

SWEEPS = {
    "debt": [-1e30, -5, 0, *np.linspace(1, 200, 40), 59.999, 60, 80, 80.001, 1e9, np.inf],
    "income": [-np.inf, 0, *np.linspace(20, 200, 40), 1e12],
    "savings": [-1e6, *np.linspace(0, 40, 30), 1e6],
    "grade": GRADES,
    "guarantor": [False, True],
    "opened": pd.date_range("1990-01-01", "2060-01-01", periods=200).round("D"),
}
SHARED = [
    "a;;{0} increases with debt",
    "b;;{0} decreases with income;must",
    "c;;{0} decreases with savings",
    "d;;{0} decreases with grade: low, mid, high",
    "e;;{0} decreases with guarantor",
    "f;;{0} increases with opened",
    "g;;unchanged within 0;must;set sex: F, M",
]
SIGNS = {"debt": 1, "income": -1, "savings": -1, "grade": -1, "guarantor": -1, "opened": 1}
MUSTS = {
    "two": ["minors;age < 30;never approve;must", "band;debt between 60 and 80;decline at least 70%;must"],
    "three": ["minors;age < 30;never approve;must", "band;debt between 60 and 80;decline at least 70%;must"],
    "value": ["minors;age < 30;price at least 510000;must", "band;debt between 60 and 80;price at least 530000;must"],
}
MUSTS["two"] += ["cover;debt > 0.6 * income + age;decline;must", "mid;grade = mid;approve at most 60%;must"]
MUSTS["three"] += ["old;age > 60;review or decline;must", "cap;age > 50;review at most 20%;must"]
MUSTS["value"] += ["rich;income > 120 and debt < 20 and age > 40;price at most 480000;must"]
MUSTS["value"] += ["cap;age between 35 and 40 and debt < 50;price at most 450000 + 900 * debt;must"]
LABELS = {"two": TWO, "three": THREE, "value": VALUE}


def full(task):
    return built(*(line.format(LABELS[task][-1]) for line in SHARED), *MUSTS[task], labels=LABELS[task])


def strangers():
    """Rows with categories that training never saw, and gaps where it had none."""
    rows = table(40, seed=1).drop(columns="y")
    rows.loc[::3, "housing"], rows.loc[::7, "opened"] = "boat", pd.NaT
    return rows


def swept(predict, rows, name, values):
    grid = rows.iloc[np.arange(len(rows)).repeat(len(values))].assign(**{name: np.tile(values, len(rows))})
    return predict(grid).reshape(len(rows), len(values))


def last_score(model):
    return lambda rows: model(rows).numpy().reshape(len(rows), -1)[:, -1]


def check_directions(predict, task):
    room = {"two": 1e-12, "three": 2e-6, "value": 1e-6}[task]
    for name, sign in SIGNS.items():
        scores = sign * swept(predict, strangers(), name, np.sort(SWEEPS[name]) if name != "grade" else GRADES)
        assert (np.maximum.accumulate(scores, axis=1) - scores).max() <= room, name
    by_sex = swept(predict, strangers(), "sex", ["F", "M", "X", None])
    assert np.ptp(by_sex, axis=1).max() <= room


@pytest.mark.parametrize("task", LABELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rules_hold_for_random_weights(task, dtype):
    model = full(task).to(dtype)
    for seed, size in enumerate([0.03, 0.1, 0.3, 3.0]):
        check_directions(last_score(scrambled(model, seed, size)), task)
        minors = model.predict(strangers().assign(age=20))
        assert (minors >= 510_000).all() if task == "value" else "approve" not in minors
    assert np.ptp(swept(last_score(scrambled(model, 0, 0.1)), strangers(), "savings", [0, 40]), axis=1).max() > 0.01


@pytest.mark.parametrize("task", LABELS)
def test_the_audit_says_guaranteed_of_all(task):
    model = scrambled(full(task), 0, 0.1)
    result = audit(model, table(60, 1, LABELS[task]), model.rules, target="y", counterfactuals=20)
    assert set(result.verdicts()["verdict"]) == {"guaranteed"}


@pytest.mark.parametrize(("task", "floor", "width"), [("two", 0.7, 3e-5), ("value", 530_000, 8)])
def test_order_is_kept_as_a_score_passes_its_floor(task, floor, width):
    label = LABELS[task][-1]
    model = built(f"up;;{label} increases with debt", f"floor;;{label} at least {floor};must", labels=LABELS[task])
    predict, row, (low, high) = last_score(scrambled(model, 1, 0.2)), table(1), (0.0, 200.0)
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if predict(row.assign(debt=middle))[0] < floor + width else (low, middle)
    scores = swept(predict, row, "debt", np.linspace(low - 0.02, low, 20_000))[0]
    assert scores[0] == pytest.approx(floor, rel=1e-6) and scores[-1] > floor + width / 2
    assert np.diff(scores).min() >= -1e-12 * floor


def test_each_of_several_labels_can_have_its_own_direction():
    lines = ["a;;decline increases with debt", "b;;approve decreases with debt", "c;;review increases with income"]
    model = scrambled(built(*lines, labels=THREE), 0)
    for name, label, sign in (("debt", 2, 1), ("debt", 0, -1), ("income", 1, 1)):
        scores = swept(lambda rows: model.predict_proba(rows)[:, label], strangers(), name, np.linspace(0, 200, 30))  # noqa: B023
        assert (sign * np.diff(scores)).min() >= -1e-12 and np.ptp(scores, axis=1).max() > 0.01


def test_a_range_leaves_the_rest_of_its_column_free():
    model = built("up;;decline increases with age from 30 to 70", "minors;age < 18;decline;must")
    steps = [np.diff(swept(last_score(scrambled(model, n, 0.1)), strangers(), "age", range(18, 80))) for n in range(5)]
    steps = np.concatenate(steps)
    assert steps[:, 12:52].min() >= -1e-12 and steps[:, :12].min() < -1e-4 and steps[:, 52:].min() < -1e-4


def test_a_band_is_extended_along_the_direction():
    model = full("two")
    assert "extends it along debt" in model.plan.set_index("rule").loc["band", "remark"]
    assert model.decide(table(1).assign(debt=81, age=70, income=1000, grade="high")).reasons == [["band"]]
    assert model.decide(table(1).assign(debt=0, age=70, grade="low")).scores[0, 1] >= 0.4


@pytest.mark.parametrize(
    "must",
    [
        "debt < 10;decline at least 30%",
        "debt > 90;approve",
        "debt between -5 and 10;decline",
        "not debt between 20 and 40;decline",
        "debt / income > 0.5;decline",
        "income > 2 * debt;decline",
        "debt = income;decline",
        "debt > 50;decline at least 20% and decline at most 60%",
        "grade = high;decline",
    ],
)
def test_a_must_that_could_undo_a_direction_is_refused_by_name(must):
    with pytest.raises(RuleError, match=r"must 'rival' could undo the direction '(debt|grade)'"):
        built(
            "debt;;decline increases with debt",
            "grade;;decline decreases with grade: low, mid, high",
            f"rival;{must};must",
        )


def test_other_pairs_that_cannot_be_proved_are_refused():
    with pytest.raises(RuleError, match="'middle' could undo the direction 'up'"):
        built("up;;decline increases with debt", "middle;debt > 50;review;must", labels=THREE)
    with pytest.raises(RuleError, match=r"'men' may read 'sex', so the guard could undo 'fair'"):
        built("fair;;unchanged;must;set sex: F, M", "men;sex = M;decline;must")
    with pytest.raises(RuleError, match=r"musts 'floor' and 'ceiling'.*directions \['up'\]"):
        lines = "floor;debt in [20..30];decline at least 60%;must", "ceiling;debt in [50..60];decline at most 40%;must"
        built("up;;decline increases with debt", *lines)
    with pytest.raises(RuleError, match="'cap' could undo the direction 'up': its bound"):
        built("up;;price increases with debt", "cap;;price at most 900000 - 10 * debt;must", labels=VALUE)
    with pytest.raises(RuleError, match="'cap' may read 'age'"):
        built("fair;;unchanged within 1;must;set age: 20, 70", "cap;;price at most 20000 * age;must", labels=VALUE)
    code = Rule("code", lambda row: row["age"] < 18, "decline", level="must")
    with pytest.raises(RuleError, match="'code' could undo the direction 'up': its condition is code"):
        TableModel(RuleSet([*sheet("up;;decline increases with debt"), code], TWO), table(), target="y")


def test_what_is_not_proved_is_not_called_guaranteed():
    model = built(
        "when;age > 40;decline increases with debt;must",
        "hint;;decline decreases with income;hint",
        "should;age < 30;decline",
        "noise;;unchanged within 20%;must;perturb income: 1",
        "overruled;;unchanged;should;set sex: F, M",
        "men;sex = M;decline;must",
        "savings;;decline decreases with savings",
    )
    assert model.plan["how"].tolist() == ["trained"] * 5 + ["guarded", "built in"]
    verdicts = audit(model, table(60), model.rules, target="y", counterfactuals=20).verdicts()
    assert verdicts.loc[verdicts["verdict"] == "guaranteed", "rule"].tolist() == ["men", "savings"]
    assert model.guaranteed(sheet("savings;;decline increases with savings")) == {}


def test_another_guard_around_it_takes_the_guarantee_away():
    model = built(
        "up;;decline increases with debt", "fair;;unchanged;must;set sex: F, M", "young;age < 30;decline;must"
    )
    assert set(Guard(model.rules).wrap(model).guaranteed(model.rules)) == {"up", "fair", "young"}
    other = sheet("up;;decline increases with debt", "low;debt < 10;decline;must")
    assert set(Guard(other).wrap(model).guaranteed(other)) == {"low"}


def test_exported_files_keep_the_rules():
    runtime = pytest.importorskip("onnxruntime")
    model = scrambled(full("two"), 0, 0.1).half()
    model.to_onnx("model.onnx", table(50))
    session = runtime.InferenceSession("model.onnx")
    assert "sex" not in [own.name for own in session.get_inputs()]

    def predict(rows):
        texts = {name: rows[name].astype(str).fillna("").to_numpy(object) for name in ("grade", "housing", "opened")}
        return session.run(
            None, {own.name: texts.get(own.name, rows[own.name].to_numpy()) for own in session.get_inputs()}
        )[0][:, 1]

    check_directions(predict, "two")
    assert predict(strangers()) == pytest.approx(model.predict_proba(strangers())[:, 1], abs=1e-9)
    verdicts = audit("model.onnx", table(60, 1), model.rules, target="y", counterfactuals=20).verdicts()
    assert set(verdicts["verdict"]) == {"guaranteed"}


def test_it_exports_from_inside_another_guard():
    runtime = pytest.importorskip("onnxruntime")
    rows = table(labels=THREE)[["debt", "housing", "y"]]
    model = scrambled(TableModel(sheet("up;;decline increases with debt", labels=THREE), rows, target="y"), 0)
    served = Guard(sheet("cap;debt > 50;approve at most 10%;must", labels=THREE)).wrap(model)
    served.to_onnx("served.onnx", rows)
    inputs = {"debt": rows["debt"].to_numpy(), "housing": rows["housing"].fillna("").to_numpy(object)}
    scores = runtime.InferenceSession("served.onnx").run(None, inputs)[0]
    assert scores == pytest.approx(served.predict_proba(rows), abs=1e-6) and scores[rows["debt"] > 50, 0].max() <= 0.1
