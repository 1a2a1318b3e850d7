"""Behind the audit and the guard, an estimator gets the inputs that it would get from its owner."""

import lightgbm
import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from lightning_dfdl import DFDLError, Guard, Never, Rule, RuleSet, audit
from lightning_dfdl.rules import Between, Contains, Equals, InsertWord, Satisfy

RULES = RuleSet([Rule("young", Between(high=24, field="age"), Never("approve"), level="must")], ["approve", "decline"])
rng = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {"age": rng.integers(18, 80, 800), "loan amount": rng.random(800), "housing": rng.choice(["own", "rent"], 800)}
)
DECLINED = ((TABLE["age"] < 25) | (rng.random(800) < 0.1 + 0.6 * (TABLE["housing"] == "rent"))).astype(int)
NUMBERS, OLDER = TABLE[["age", "loan amount"]], (TABLE["age"] > 24).to_numpy()


def risks(model, table, **options):
    return Guard(RULES).wrap(model, **options).predict_proba(table)[OLDER, 1]


def test_xgboost_gets_a_sparse_matrix_as_it_is():
    steps = ("passthrough", ["age"]), (OneHotEncoder(), ["housing"])
    encoder = make_column_transformer(*steps, sparse_threshold=1).fit(TABLE)
    model = xgboost.XGBClassifier(n_estimators=10, n_jobs=1).fit(encoder.transform(TABLE), DECLINED)
    expected = model.predict_proba(encoder.transform(TABLE))[OLDER, 1]
    assert not np.allclose(expected, model.predict_proba(encoder.transform(TABLE).toarray())[OLDER, 1])
    np.testing.assert_allclose(risks(model, TABLE, scaler=encoder), expected)


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
@pytest.mark.parametrize("booster", [False, True])
def test_boosted_trees_get_their_columns_in_order_and_text_as_categories(library, booster):
    if library == "xgboost" and not hasattr(xgboost.Booster, "get_categories"):
        pytest.skip("it reads categories by their codes")
    fitted_on = TABLE.astype({"housing": pd.CategoricalDtype(["rent", "own"])})
    if library == "xgboost":
        model = xgboost.XGBClassifier(n_estimators=30, n_jobs=1, enable_categorical=True).fit(fitted_on, DECLINED)
    else:
        model = lightgbm.LGBMClassifier(n_estimators=30, n_jobs=1, verbose=-1).fit(fitted_on, DECLINED)
    expected = model.predict_proba(fitted_on)[OLDER, 1]
    own = model if not booster else model.get_booster() if library == "xgboost" else model.booster_
    table = TABLE[TABLE.columns[::-1]].assign(unused=1)
    for given in (table, pl.from_pandas(table)):
        np.testing.assert_allclose(risks(own, given), expected, rtol=1e-6)
    table.to_csv("table.csv", index=False)
    assert audit(own, "table.csv", RULES).table["counterfactual_adherence"][0] == 1
    with pytest.raises(DFDLError, match="which the table lacks"):
        risks(own, table.drop(columns="loan amount"))


@pytest.mark.parametrize("scaled", [False, True])
def test_fields_name_the_columns_of_a_model_that_was_fitted_on_an_array(scaled):
    array = NUMBERS.to_numpy()
    scaler = StandardScaler().fit(array) if scaled else None
    inputs = scaler.transform(array) if scaled else array
    model = LogisticRegression(class_weight={0: 2, 1: 1}).fit(inputs, DECLINED)
    served = Guard(RULES).wrap(model, list(NUMBERS), scaler=scaler)
    expected = np.where(OLDER, model.predict(inputs), 1)
    assert (expected != model.predict(inputs)).any()
    for given in (array, TABLE[TABLE.columns[::-1]]):
        assert served.predict(given).tolist() == expected.tolist()
    assert cross_val_score(served, array, DECLINED, cv=2).min() > 0.5
    if scaled:
        served.to_onnx("served.onnx", array)
        feed = {name: NUMBERS[name].to_numpy(float) for name in NUMBERS}
        assert onnxruntime.InferenceSession("served.onnx").run(None, feed)[1].tolist() == expected.tolist()


def test_an_array_has_the_columns_that_the_model_was_fitted_on():
    model = LogisticRegression().fit(NUMBERS, rng.random(800) < 0.1)
    assert Guard(RULES).wrap(model).predict(np.array([[24, 0.5], [25, 0.5]])).tolist() == [True, False]
    with pytest.raises(DFDLError, match="fields= differs"):
        Guard(RULES).wrap(model, ["loan amount", "age"])
    with pytest.raises(DFDLError, match="categories="):
        Guard(RULES).wrap(model, categories={"housing": ["own", "rent"]})


def test_a_text_pipeline_gets_the_texts_and_not_their_columns_name():
    texts, labels = ["win a prize now", "hello friend", "see you soon", "cheap pills"], ["spam", "ham", "ham", "spam"]
    model = make_pipeline(TfidfVectorizer(), LogisticRegression(C=100)).fit(texts, labels)
    rules = RuleSet(
        [Rule("now", Contains("now", field="text"), "spam", InsertWord("now", field="text"), level="must")],
        ["ham", "spam"],
    )
    obeying = np.mean(model.predict([f"{text} now" for text in texts]) == "spam")
    table = pd.DataFrame({"user": "someone", "text": texts})
    for given in (table, pl.from_pandas(table), table["text"], texts):
        found = audit(model, given, rules, target=pd.Series(labels, index=[3, 2, 1, 0]))
        assert (found.metrics["accuracy"], found.counterfactual_adherence) == (1, obeying)
        assert Guard(rules).wrap(model).predict(given[3:]).tolist() == ["spam"]
    with pytest.raises(DFDLError, match="one text a row"):
        audit(
            model,
            table.rename(columns={"text": "body"}),
            RuleSet([Rule("any", Contains("a", field="body"), "ham")], ["ham", "spam"]),
        )


def test_an_estimator_is_audited_on_arrays():
    rules, array = RuleSet([Rule("young", Between(high=24, field=0), "1")], ["0", "1"]), NUMBERS.to_numpy()
    model = LogisticRegression().fit(array, DECLINED)
    found = audit(model, array, rules, target=DECLINED.to_numpy())
    assert found.metrics["accuracy"] == pytest.approx(model.score(array, DECLINED))
    assert found.adherence == pytest.approx(model.predict(array[~OLDER]).mean())
    with pytest.raises(DFDLError, match="799 labels for 800 rows"):
        audit(model, array, rules, target=DECLINED[1:])


def test_columns_of_true_labels_are_matched_by_name():
    truth = pd.DataFrame({"is young": ~OLDER, "is renting": TABLE["housing"] == "rent"}).astype(int)
    rules = RuleSet([Rule("young", Between(high=24, field="age"), "young")], ["young", "renting"], multilabel=True)
    table, turned = pd.concat([TABLE, truth], axis=1), truth[truth.columns[::-1]]

    def perfect(rows):
        return np.column_stack([rows["age"] <= 24, rows["housing"] == "rent"]) * 6.0 - 3

    for rows, target in ((table, list(turned)), (TABLE, turned), (TABLE, pl.from_pandas(turned))):
        assert list(audit(perfect, rows, rules, target=target).metrics.values()) == [1]


def test_an_edited_arrow_column_keeps_its_type():
    table, seen = pa.Table.from_pandas(TABLE.astype({"housing": "category"})), set()
    rent = Equals("rent", "housing")
    rules = RuleSet([Rule("rent", rent, "decline", Satisfy(rent))], ["approve", "decline"])
    audit(lambda rows: seen.add(rows["housing"].type) or np.full(len(rows), 3.0), table, rules)
    assert seen == {table["housing"].type}
