"""A model's scores are read as the model itself decides by them, or it is refused."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import skl2onnx
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lightning_dfdl import DFDLError, Guard, Never, Rule, RuleSet, audit
from lightning_dfdl.rules import Between

LABELS = ["approve", "decline"]
YOUNG = Rule("young", Between(high=30, field="age"), Never("approve"), level="must")
TABLE = pd.DataFrame({"age": np.tile(np.arange(18.0, 78.0), 10)})
DECLINED = np.where(np.arange(600) // 60 < (85 - TABLE["age"]) / 9, "decline", "approve")  # 0.63 to 0.8 if young


class Cautious:
    def __init__(self, model):
        self.predict_proba = model.predict_proba

    def predict(self, table):
        return self.predict_proba(table)[:, 1] > 0.75


def at_three_quarters(kind):
    plain = LogisticRegression()
    fixed = FixedThresholdClassifier(plain, threshold=0.75, pos_label="decline")
    if kind == "own class":
        return Cautious(plain.fit(TABLE, DECLINED))
    nested = GridSearchCV(make_pipeline(StandardScaler(), fixed), {}, cv=2)
    return (fixed if kind == "alone" else nested).fit(TABLE, DECLINED)


@pytest.mark.parametrize("kind", ["alone", "nested", "own class"])
def test_a_threshold_of_the_models_own_must_be_the_rules(kind):
    model, rules = at_three_quarters(kind), RuleSet([YOUNG], LABELS)
    approved = np.isin(model.predict(TABLE).astype(str), ["approve", "False"])
    young = (TABLE["age"] <= 30).to_numpy()
    assert approved[young].any() and (model.predict_proba(TABLE)[young, 1] > 0.5).all()
    with pytest.raises(DFDLError, match="threshold="):
        audit(model, TABLE, rules)
    with pytest.raises(DFDLError, match="threshold="):
        Guard(rules).wrap(model).predict(TABLE)

    rules = RuleSet([YOUNG], LABELS, threshold=0.75)
    assert audit(model, TABLE, rules).table["adherence"][0] == pytest.approx(1 - approved[young].mean())
    assert ((Guard(rules).wrap(model).predict(TABLE) == "approve") == (approved & ~young)).all()


def test_the_rules_may_set_a_threshold_for_a_model_that_has_none():
    model = FixedThresholdClassifier(LogisticRegression(), threshold=0.5).fit(TABLE, DECLINED)
    declines = model.predict_proba(TABLE[TABLE["age"] <= 30])[:, 1] > 0.75
    found = audit(model, TABLE, RuleSet([YOUNG], LABELS, threshold=0.75))
    assert 0 < found.table["adherence"][0] == pytest.approx(declines.mean())


def test_an_onnx_file_whose_scores_are_in_another_order_is_refused():
    model = LogisticRegression().fit(TABLE.to_numpy(), DECLINED)
    graph = skl2onnx.to_onnx(model, TABLE.to_numpy(np.float32), options={"zipmap": False})
    Path("model.onnx").write_bytes(graph.SerializeToString())
    assert audit("model.onnx", TABLE, RuleSet([YOUNG], LABELS)).table["adherence"][0] == 1
    with pytest.raises(DFDLError, match="order"):
        audit("model.onnx", TABLE, RuleSet([YOUNG], LABELS[::-1]))


def test_a_label_that_training_never_showed_is_off():
    targets = np.column_stack([TABLE["age"] > 40, np.zeros(600), np.ones(600)]).astype(int)
    model = RandomForestClassifier(2, random_state=0).fit(TABLE, targets)
    rules = [Rule(label, Between(high=30, field="age"), label) for label in ("never seen", "always seen")]
    found = audit(model, TABLE, RuleSet(rules, ["old", "never seen", "always seen"], multilabel=True))
    assert found.table["adherence"].tolist() == [0, 1]


def test_true_is_not_taken_for_no():
    rule, young = Rule("young", Between(high=30, field="age"), "yes", level="must"), TABLE["age"] <= 30
    model = RandomForestClassifier(2, bootstrap=False, random_state=0).fit(TABLE, young)
    assert audit(model, TABLE, RuleSet([rule], ["no", "yes"])).table["adherence"][0] == 1
    with pytest.raises(DFDLError, match="classes"):
        audit(model, TABLE, RuleSet([rule], ["yes", "no"]))
