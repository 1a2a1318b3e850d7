import copy
import pickle
from datetime import date

import numpy as np
import pandas as pd
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss
from torch.utils.data import DataLoader

from lightning_dfdl import Rule, RuleSet, TableModel, audit
from lightning_dfdl.errors import DataError, DFDLError, SetupError
from lightning_dfdl.rules import Always, Between, Increasing, SetField, Unchanged
from tests.tabular.world import THREE, TWO, VALUE, built, fitted, scrambled, sheet, table

UP = "up;;decline increases with debt"


def true_inputs(rows):
    return np.column_stack([rows["debt"], rows["income"], rows["housing"] == "rent", rows["sex"] == "M"])


@pytest.mark.parametrize("labels", [TWO, THREE, VALUE])
def test_it_learns_nearly_as_well_as_the_true_formula(labels):
    train, test = table(600, 0, labels), table(2000, 1, labels)
    torch.manual_seed(0)
    model = TableModel(sheet(f"up;;{labels[-1]} increases with debt", labels=labels), train, target="y")
    fitted(model, train, epochs=15)
    if labels == VALUE:
        best = LinearRegression().fit(true_inputs(train), train["y"]).predict(true_inputs(test))
        assert np.std(model.predict(test) - test["y"]) < 1.12 * np.std(best - test["y"])
    else:
        best = LogisticRegression(max_iter=1000).fit(true_inputs(train), train["y"]).predict_proba(true_inputs(test))
        ours = model.predict_proba(test)
        assert log_loss(test["y"], ours[:, np.argsort(labels)]) < 1.12 * log_loss(test["y"], best)
        assert (model.predict(test) == np.array(labels)[ours.argmax(axis=1)]).all()


@pytest.mark.parametrize(
    "cells",
    [
        [3.5, None],
        ["north", "south"],
        ["north", None],
        [True, False],
        ["yes", "no"],
        ["250.1", "V58"],
        [date(2020, 1, 1), date(2024, 1, 1)],
        ["2020-01-01", "2020-01-02"],
        pd.to_datetime(["2020-01-01 10:00", "2020-01-01 10:01"], utc=True),
        pd.to_timedelta([1, 30], "D"),
        pd.Categorical([7, 9]),
        [1e-9, 2e-9],
    ],
    ids=str,
)
def test_it_learns_from_each_kind_of_column(cells):
    train = pd.DataFrame({"x": cells, "debt": 1.0, "y": TWO}).iloc[[0, 1] * 20]
    torch.manual_seed(0)
    model = TableModel(sheet(UP), train, target="y")
    fitted(model, train, epochs=8)
    assert model.predict(train[:2]).tolist() == TWO
    assert model.plot_effects(train).axes[0].get_title().startswith("x")


def test_tables_of_any_library_and_files_get_one_answer():
    polars = pytest.importorskip("polars")
    model, rows = scrambled(built(UP, "young;age < 30;decline;must"), 0, 0.1), table(20, 1)
    rows.to_csv("rows.csv", index=False)
    shouted = rows.assign(grade=rows["grade"].str.upper() + " ")[rows.columns[::-1]]
    for other in (
        polars.from_pandas(rows),
        polars.from_pandas(rows).to_arrow(),
        rows.to_dict("records"),
        "rows.csv",
        shouted,
    ):
        assert model.predict_proba(other) == pytest.approx(model.predict_proba(rows))


def test_a_flag_that_a_rule_names_has_two_values():
    rows = table(30).assign(guarantor=["yes", "no"] * 15)
    effects = TableModel(sheet("backed;guarantor = true;approve"), rows, target="y").effects(rows)
    assert sorted(effects.loc[effects["column"] == "guarantor", "value"]) == ["no", "yes"]


def test_markers_of_no_value_are_gaps():
    model = scrambled(TableModel(sheet(UP, missing=[-999, "unknown"]), table(), target="y"), 0, 0.1)
    rows = table(1).iloc[[0] * 4].assign(savings=[None, -999, "unknown", -998])
    risks = model.predict_proba(rows)[:, 1]
    assert risks[0] == pytest.approx(risks[1]) == pytest.approx(risks[2]) != pytest.approx(risks[3])


def test_shoulds_are_trained_with_nothing_to_set_up_even_outside_the_data():
    model, test = built(UP, "infants;age < 10;decline at least 60%", "boats;housing = boat;decline"), table(200, 1)
    trainer = fitted(
        model, table(), model.loader(test, shuffle=False), epochs=30, callbacks=[EarlyStopping("val_loss", patience=30)]
    )
    assert trainer.callback_metrics["dfdl/val_counterfactual_adherence"] > 0.9
    assert (model.predict_proba(test.assign(age=9))[:, 1] >= 0.6).mean() > 0.9
    assert (model.predict(test.assign(housing="boat")) == "decline").mean() > 0.9
    assert model.predict_proba(test)[:, 1].mean() == pytest.approx((test["y"] == "decline").mean(), abs=0.07)
    (tested,) = trainer.test(model, model.loader(test, shuffle=False), verbose=False)
    assert tested["test_loss"] == pytest.approx(log_loss(test["y"], model.predict_proba(test)), abs=1e-4)


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed", "64-true"])
def test_it_trains_in_any_precision_under_the_other_package(precision):
    model, train = built(UP, "hint;debt > 70;decline;hint"), table()
    before = log_loss(train["y"], model.predict_proba(train))
    pytorch_lightning.Trainer(max_epochs=3, barebones=True, precision=precision, accelerator="cpu").fit(
        model, model.loader(train)
    )
    assert log_loss(train["y"], model.predict_proba(train)) < before - 0.05


PYTHON = [
    Rule("up", Always(), Increasing("decline", "debt")),
    Rule("young", Between(high=29, field="age"), "decline", level="must"),
    Rule("fair", Always(), Unchanged(), SetField("guarantor", choices=[False, True]), level="must"),
]


def test_a_checkpoint_needs_neither_the_table_nor_this_package_s_classes():
    rules = RuleSet(PYTHON, TWO)
    model = TableModel(rules, table(), target="y", width=8)
    fitted(model, table(), epochs=1).save_checkpoint("model.ckpt")
    stored = torch.load("model.ckpt", weights_only=True)
    loaded = TableModel.load_from_checkpoint("model.ckpt")
    for other in (loaded, copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))):
        assert (other.predict_proba(table(50, 1)) == model.predict_proba(table(50, 1))).all()
    assert set(audit(loaded, table(50), rules, target="y").verdicts()["verdict"]) == {"guaranteed"}
    with pytest.raises(SetupError, match="other rules"):
        TableModel.load_from_checkpoint("model.ckpt", rules=sheet(UP))
    other = TableModel(rules, table(seed=1), target="y", width=8)
    with pytest.raises(SetupError, match="another table"):
        other.on_load_checkpoint(stored)
    stored["hyper_parameters"]["stored"]["version"] += 1
    torch.save(stored, "model.ckpt")
    with pytest.raises(DataError, match="Upgrade"):
        TableModel.load_from_checkpoint("model.ckpt")


def test_a_regression_with_bins_keeps_its_guarantees_in_a_checkpoint():
    bins, train = {"low": (-np.inf, 48e4), "mid": (48e4, 53e4), "high": (53e4, np.inf)}, table(labels=VALUE)
    rules = sheet("up;;price increases with debt", "young;age < 40;never mid;must", labels=VALUE, concepts=bins)
    fitted(TableModel(rules, train, target="y"), train, epochs=1).save_checkpoint("model.ckpt")
    loaded = TableModel.load_from_checkpoint("model.ckpt")
    prices = loaded.predict(train.assign(age=20))
    assert set(loaded.guaranteed(rules)) == {"up", "young"} and ((prices < 48e4) | (prices >= 53e4)).all()


def test_rules_that_are_code_are_given_again():
    rules = RuleSet([Rule("young", lambda row: row["age"] < 30, "decline", level="must")], TWO)
    fitted(TableModel(rules, table(), target="y"), table(), epochs=1).save_checkpoint("model.ckpt")
    with pytest.raises(SetupError, match="Load it with rules="):
        TableModel.load_from_checkpoint("model.ckpt")
    assert set(TableModel.load_from_checkpoint("model.ckpt", rules=rules).predict(table(9).assign(age=20))) == {
        "decline"
    }


def test_effects_are_means_over_the_rows():
    model, rows = scrambled(built(UP, "fair;;unchanged;must;set sex: F, M"), 0, 0.1), table(30)
    effects = model.effects(rows)
    assert set(effects["column"]) == set(rows) - {"sex", "y"}
    for column, value, label, score in effects.iloc[::9].itertuples(index=False):
        assert label == "decline" and score == pytest.approx(
            model.predict_proba(rows.assign(**{column: value}))[:, 1].mean()
        )
    assert len(model.plot_effects(rows).axes) == 8


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: TableModel(sheet(UP), table()), "target="),
        (lambda: TableModel(sheet(UP), table(), target="why"), "no field 'why'"),
        (lambda: TableModel(sheet(UP, multilabel=True), table(), target="y"), "one label or one value"),
        (lambda: TableModel(sheet(UP), table().assign(tags=[[1, 2]] * 300), target="y"), "'tags' holds lists"),
        (lambda: TableModel(sheet(UP), table()[["debt", "y"]].assign(debt=1), target="y"), "No column but 'y'"),
        (lambda: built("up;;decline increases with dept"), "Did you mean 'debt'"),
        (lambda: built("up;;decline increases with grade"), "give their order"),
        (lambda: built("up;;decline increases with grade: A, B"), "holds none of them"),
        (lambda: built(UP).predict(table().drop(columns="age")), "no field 'age'"),
        (lambda: built(UP).predict(table().assign(age="old")), "cannot read 'age' in row 0"),
        (lambda: built(UP).predict(np.zeros((2, 9))), "named columns"),
        (lambda: built(UP, "thin;savings < 1;decline;must").predict(table()), "'savings', which has no value"),
        (
            lambda: fitted(model := built("old;age > 70;decline"), table(), epochs=0).fit(model, DataLoader([1])),
            "model.loader",
        ),
    ],
)
def test_mistakes_name_their_cause(mistake, words):
    with pytest.raises(DFDLError, match=words):
        mistake()
