"""Any model on a table with text, gaps and dates: the same answers from Python, the command line and ONNX Runtime."""

import json
import pickle
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from xgboost import XGBClassifier

import lightning_dfdl
from lightning_dfdl import DFDLError, Guard, RuleSet, audit
from lightning_dfdl.auditing import Audit
from lightning_dfdl.serving.exporting import models

LABELS = ["approve", "decline"]
SHEET = """name,when,then,level,counterfactual
minors,age < 21,never approve,must,
tenants,housing is empty or (housing = rent and amount / age > 150),decline at least 60%,must,
late,paid is not empty and paid > due + 10 days,never approve,must,
fair,,unchanged within 1%,must,"set sex: F, M"
larger,,decline increases with amount,,
"""
MUSTS = ["minors", "tenants", "late", "fair"]


def loans(rows=600, seed=0):
    rng = np.random.default_rng(seed)
    due = pd.Timestamp("2024-02-10") + pd.to_timedelta(rng.integers(0, 30, rows), unit="D")
    table = pd.DataFrame(
        {
            "age": rng.integers(18, 70, rows),
            "amount": rng.integers(10, 1000, rows) * 10.0,
            "monthly savings": np.where(rng.random(rows) < 0.1, np.nan, rng.random(rows) * 500),
            "housing": rng.choice(["Own", "Rent", "Free", None], rows, p=[0.5, 0.35, 0.1, 0.05]),
            "sex": rng.choice(["F", "M"], rows),
            "due": due.strftime("%Y-%m-%d"),
            "paid": (due + pd.to_timedelta(rng.integers(-400, 300, rows), unit="h")).where(rng.random(rows) > 0.1),
        }
    ).replace({None: np.nan})
    risk = table["amount"] / 4000 - table["age"] / 30 + (table["sex"] == "M")
    return table, (rng.random(rows) < 1 / (1 + np.exp(-risk))).astype(int)


def encoder():
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    words = OneHotEncoder(handle_unknown="ignore")
    return make_column_transformer((numbers, ["age", "amount", "monthly savings"]), (words, ["housing", "sex"]))


@cache
def fitted(kind):
    table, declined = loans()
    if kind == "network":
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(9, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2)), encoder().fit(table)
    last = {
        "Pipeline": LogisticRegression(),
        "XGBoost": XGBClassifier(n_estimators=20, max_depth=3, n_jobs=1),
        "LightGBM": LGBMClassifier(n_estimators=20, n_jobs=1, verbose=-1),
    }[kind]
    target = np.array(LABELS)[declined] if kind == "Pipeline" else declined
    return make_pipeline(encoder(), last).fit(table, target), None


def by_hand(kind, table):
    """The chance of decline, averaged over the sexes, and where each must applies."""
    model, transformer = fitted(kind)
    if transformer is None:
        risk = np.mean([model.predict_proba(table.assign(sex=sex))[:, 1] for sex in "FM"], axis=0)
    else:
        each = [model(torch.tensor(transformer.transform(table.assign(sex=sex))).float()) for sex in "FM"]
        risk = (sum(each) / 2).softmax(dim=1)[:, 1].detach().numpy()
    housing = table["housing"].str.strip().str.lower()
    tenants = housing.isna() | ((housing == "rent") & (table["amount"] > 150 * table["age"]))
    late = (table["paid"].dt.normalize() - pd.to_datetime(table["due"])).dt.days > 10
    return risk, np.column_stack([table["age"] < 21, tenants, late])


def answers(path, table):
    session = onnxruntime.InferenceSession(path)
    texts = {"paid": table["paid"].astype(str)} if "paid" in table else {}
    return session.run(None, {own.name: table.assign(**texts)[own.name].to_numpy() for own in session.get_inputs()})


@pytest.fixture
def rules():
    Path("rules.csv").write_text(SHEET)
    return RuleSet.from_file("rules.csv", LABELS)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("kind", ["network", "Pipeline", "XGBoost", "LightGBM"])
def test_python_the_command_line_and_onnx_agree(kind, rules, dfdl):
    (model, transformer), (table, declined) = fitted(kind), loans(300, seed=1)
    served = Guard(rules).wrap(model, scaler=transformer)
    served.to_onnx("lender.onnx", loans()[0])
    check_what_the_file_says(rules)
    table.loc[:20, "housing"] = " RENT"
    risk, applies = by_hand(kind, table)
    expected = (risk > 0.5) | applies.any(axis=1)
    assert 0 < expected.mean() < 1 and (applies & (risk < 0.5)[:, None]).any(axis=0).all()

    decided, (_, predictions, reasons) = served.decide(table), answers("lender.onnx", table)
    assert decided.predictions.tolist() == predictions.tolist() == expected.tolist()
    assert reasons.shape == (300, 4) and (reasons[:, :3] == decided.changed_by[:, :3]).all()
    assert (reasons[:, :3] == applies & (risk[:, None] < [0.5, 0.6, 0.5])).all()
    assert answers("lender.onnx", table[:1])[1].tolist() == expected[:1].tolist()

    labelled = table.assign(default=declined)
    labelled.to_csv("data.csv", index=False)
    in_python = audit(served, labelled, rules, target="default")
    assert in_python.verdicts()["verdict"].tolist()[:4] == ["guaranteed"] * 4
    words = "audit", "rules.csv", "--data", "data.csv", "--labels", "approve,decline", "--label", "default"
    dfdl(*words, "--model", "lender.onnx", "--save", "file.json")
    Path("served.pickle").write_bytes(pickle.dumps(served))
    Path(f"{kind}.py").write_text("import pickle\ndef make(): return pickle.load(open('served.pickle', 'rb'))")
    dfdl(*words, "--model", f"{kind}.py:make", "--save", "factory.json")
    for result in map(Audit.read, ("file.json", "factory.json")):
        assert result.verdicts()["verdict"].tolist() == in_python.verdicts()["verdict"].tolist()
        assert result.metrics["accuracy"] == (expected == declined).mean()

    table.assign(p_decline=risk).to_parquet("scored.parquet")
    words = "guard", "rules.csv", "--data", "scored.parquet", "--labels", "approve,decline", "--leave-out", "fair"
    dfdl(*words, "--prediction", "p_decline", "--out", "out.parquet")
    assert (pd.read_parquet("out.parquet")["decision"] == "decline").tolist() == expected.tolist()


def check_what_the_file_says(rules):
    session, content = onnxruntime.InferenceSession("lender.onnx"), Path("lender.onnx").read_bytes()
    metadata = session.get_modelmeta().custom_metadata_map
    assert (json.loads(metadata["labels"]), json.loads(metadata["musts"])) == (LABELS, MUSTS)
    assert metadata["rules_digest"] == rules.fingerprint
    assert {own.name: own.shape for own in session.get_inputs()} == {name: ["rows"] for name in loans()[0]}
    assert [own.name for own in session.get_outputs()] == ["scores", "predictions", "reasons"]
    assert b".py" not in content and str(Path(lightning_dfdl.__file__).parent).encode() not in content
    for column, junk in (("due", "10/02/2024"), ("amount", np.nan)):
        with pytest.raises(Exception, match="idx=1 "):
            answers("lender.onnx", loans(5)[0].assign(**{column: junk}))


@pytest.mark.parametrize(
    "convert", [pl.from_pandas, pa.Table.from_pandas, lambda table: table.to_csv("t.csv") or "t.csv"]
)
def test_any_table_gets_the_same_audit(convert, rules):
    table = loans()[0].dropna(subset="housing").reset_index(drop=True).assign(default=0)
    expected, found = (audit(fitted("Pipeline")[0], own, rules, target="default") for own in (table, convert(table)))
    assert found.table["adherence"].tolist()[:3] == pytest.approx(expected.table["adherence"].tolist()[:3], nan_ok=True)
    assert found.verdicts()["verdict"].tolist() == expected.verdicts()["verdict"].tolist()
    assert found.metrics == expected.metrics


def test_classes_are_matched_to_the_labels_by_name():
    Path("rules.csv").write_text("when,then,level\nage < 21,never approve,must\n")
    rules, (table, declined) = RuleSet.from_file("rules.csv", LABELS[::-1]), loans()
    served = Guard(rules).wrap(model := fitted("Pipeline")[0])
    expected = np.where(table["age"] < 21, "decline", model.predict(table))
    assert served.predict(table).tolist() == expected.tolist() and served.classes_.tolist() == LABELS
    assert (served.predict_proba(table) == model.predict_proba(table))[table["age"] >= 21].all()
    served.to_onnx("lender.onnx", table)
    assert np.array(LABELS[::-1])[answers("lender.onnx", table)[1]].tolist() == expected.tolist()
    assert cross_val_score(served, table, np.array(LABELS)[declined], cv=2, scoring="roc_auc").min() > 0.6


def test_a_regression_with_codes_and_two_columns_of_text():
    rng = np.random.default_rng(0)
    columns = {"code": ["E09", "E11.9", "I10"], "home": ["DE", "FR"], "ward": ["DE", "FR"], "drug": ["B01AA", "N02"]}
    table = pd.DataFrame({name: rng.choice(own, 200) for name, own in columns.items()} | {"kg": rng.random(200) * 99})
    steps = make_column_transformer(("passthrough", ["kg"]))
    model = make_pipeline(steps, RandomForestRegressor(3, max_depth=3, random_state=0)).fit(table, table["kg"])
    sheet = "code in E10-E14,dose at most 40", "home != ward,dose at most 60", "drug starts with b01,dose at least 9"
    Path("rules.csv").write_text("when,then,level\n" + "".join(f"{row},must\n" for row in sheet))
    rules = RuleSet.from_file("rules.csv", ["dose"], regression=True)
    Guard(rules, precision="float32", on_failure="abstain").wrap(model).to_onnx("dose.onnx", table)
    table = table.replace("B01AA", "b01zz")
    most = np.select([table["code"] == "E11.9", table["home"] != table["ward"]], [40, 60], np.inf)
    expected = model.predict(table).clip(np.where(table["drug"] == "b01zz", 9, 0), most)
    np.testing.assert_allclose(answers("dose.onnx", table)[1], expected, rtol=1e-5)
    assert np.isnan(answers("dose.onnx", table.assign(code="E12"))[1]).all()  # it knows only the table's codes


def test_a_file_that_would_differ_or_lack_a_must_is_not_written(rules, monkeypatch):
    table, declined = loans()
    steps = make_column_transformer((FunctionTransformer(np.log), ["amount"]))
    with pytest.raises(DFDLError, match="cannot convert"):
        Guard(rules).wrap(make_pipeline(steps, LogisticRegression()).fit(table, declined)).to_onnx("x.onnx", table)
    Path("words.csv").write_text("name,when,then,level\nwords,housing contains rent,never approve,must\n")
    with pytest.raises(DFDLError, match="'words' cannot be exported"):
        Guard(RuleSet.from_file("words.csv", LABELS)).wrap(fitted("Pipeline")[0]).to_onnx("x.onnx", table)
    Path("rules.csv").write_text("when,then,level\nage < 21,never approve,must\n")
    rules = RuleSet.from_file("rules.csv", LABELS)
    monkeypatch.setattr(models, "by_classes", lambda values, classes, space: values[::-1].copy())
    with pytest.raises(DFDLError, match="otherwise than Python"):
        Guard(rules).wrap(fitted("Pipeline")[0]).to_onnx("x.onnx", table)
    assert not Path("x.onnx").exists()


def test_the_file_reads_the_days_of_the_calendar_and_no_others():
    Path("rules.csv").write_text("when,then,level\ndue > 2024-02-29,never approve,must\n")
    model = make_pipeline(make_column_transformer(("passthrough", ["age"])), LogisticRegression())
    table = loans()[0][["age", "due"]]
    served = Guard(RuleSet.from_file("rules.csv", LABELS), on_failure="abstain").wrap(model.fit(table, [0, 0, 1] * 200))
    served.to_onnx("lender.onnx", table)
    years, months, days = (1900, 2000, 2023, 2024, 2100), range(14), (0, 1, 28, 29, 30, 31, 32)
    texts = pd.Series([f"{year}-{month:02}-{day:02}" for year in years for month in months for day in days])
    dates = pd.to_datetime(texts, format="%Y-%m-%d", errors="coerce")
    found = answers("lender.onnx", pd.DataFrame({"age": 30, "due": texts}))[1]
    assert found.tolist() == np.where(dates.isna(), -1, dates > "2024-02-29").tolist()
