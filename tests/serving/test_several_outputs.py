"""Regressions with several outputs, and bounds over outputs and columns."""

import pickle
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from scipy import optimize
from sklearn.isotonic import isotonic_regression
from sklearn.linear_model import LinearRegression

from lightning_dfdl import DFDLError, Guard, Rule, RuleSet, audit
from lightning_dfdl.auditing import audit_predictions, coverage
from lightning_dfdl.rules import Always, AtLeast, AtMost, Between, Increasing

LABELS = ["a", "b", "dose"]
SHEET = """name,when,then,level
order,,a at most b,must
budget,,a + b at most total - 1,must
children,age < 12,dose at most 0.1 * weight,must
given,,dose at least 0,must
"""


def read(text=SHEET, labels=LABELS):
    Path("rules.csv").write_text(text)
    return RuleSet.from_file("rules.csv", labels, regression=True)


def patients(rows=300):
    rng = np.random.default_rng(0)
    columns = {"age": rng.integers(1, 30, rows), "weight": rng.uniform(5, 80, rows), "total": rng.uniform(0, 9, rows)}
    return pd.DataFrame(columns), rng.normal(2, 3, (rows, 3))


def breaches(table, values):
    a, b, dose = np.asarray(values, dtype=float).T
    child = table["age"].to_numpy() < 12
    return np.column_stack([a > b, a + b > table["total"] - 1, child & (dose > table["weight"] / 10), dose < 0])


def test_a_sheet_says_what_python_says_and_is_written_back():
    rules = read()
    stated = [AtMost("a", "b"), AtMost(["a", "b"], ["total", -1]), AtMost("dose", {"weight": 0.1}), AtLeast("dose", 0)]
    assert [rule.then for rule in rules] == stated
    assert read("when,then\n,Dose at most weight / 10\n")[0].then == stated[2]
    for name in ("again.csv", "again.yaml"):
        rules.to_file(name)
        assert RuleSet.from_file(name, LABELS, regression=True).fingerprint == rules.fingerprint
    assert pickle.loads(pickle.dumps(rules)).fingerprint == rules.fingerprint


@pytest.mark.parametrize(
    ("then", "words"),
    [
        ("a at most b * total", "only by a number"),
        ("weight at most total", "bounds no output"),
        ("dse at most 4", "Did you mean 'dose'"),
        ("a at most b / 0", "divides by zero"),
    ],
)
def test_a_bound_without_a_meaning_is_refused(then, words):
    with pytest.raises(DFDLError, match=words):
        read(f"when,then\n,{then}\n")


def test_a_classifier_has_no_sums_and_a_misspelt_output_is_no_column():
    with pytest.raises(DFDLError, match="regression=True"):
        RuleSet([Rule("r", Always(), AtMost("a", "b"))], ["a", "b"])
    with pytest.raises(DFDLError, match="hihg"):
        Guard(read("when,then,level\n,a at most hihg,must\n")).apply(np.ones((1, 3)), pd.DataFrame({"age": [3]}))


def test_the_guard_gives_the_nearest_allowed_point():
    table, values = patients(60)
    decided = Guard(read(), precision="float32").apply(values, table)
    assert not breaches(table, decided.scores).any()
    assert (decided.changed == breaches(table, values).any(axis=1)).all()
    assert (decided.scores[~decided.changed] == values[~decided.changed]).all()
    for row, start, found, reasons in zip(table.itertuples(), values, decided.scores, decided.reasons, strict=True):
        most = row.weight / 10 if row.age < 12 else np.inf
        bounds = optimize.LinearConstraint(
            [[1, -1, 0], [1, 1, 0], [0, 0, 1]], [-np.inf, -np.inf, 0], [0, row.total - 1, most]
        )
        best = optimize.minimize(
            lambda y, start=start: np.square(y - start).sum(), start, constraints=bounds, tol=1e-12
        )
        assert found == pytest.approx(best.x, abs=1e-4)
        assert ("given" in reasons) == (start[2] < 0) and ("children" in reasons) == (start[2] > most)


@pytest.mark.parametrize("count", [5, 19])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_quantiles_never_cross_and_are_the_isotonic_fit(count, dtype):
    names = [f"q{n}" for n in range(count)]
    rules = [Rule(low, Always(), AtMost(low, high), level="must") for low, high in pairwise(names)]
    values = (np.random.default_rng(0).normal(100, 1, (50, count)) + np.arange(count) / 2).astype(dtype)
    scores = Guard(RuleSet(rules, names, regression=True)).apply(values).scores
    assert (np.diff(scores) >= 0).all()
    expected = [isotonic_regression(row) for row in values.astype(float)]
    assert scores == pytest.approx(np.array(expected), rel=max(float(np.finfo(dtype).eps), 1e-9))


def test_a_changed_row_still_obeys_in_half_precision_and_an_equation_holds():
    table, values = patients()
    decided = Guard(read()).apply(values, table)
    assert not breaches(table, decided.scores.astype(np.float16))[decided.changed_by[:, :4]].any()
    exact = read("when,then,level\n,a + b at most total and a + b at least total,must\n")
    assert Guard(exact).apply(values, table).scores[:, :2].sum(axis=1) == pytest.approx(table["total"], abs=1e-6)


def test_a_row_without_the_column_or_without_room_has_no_answer():
    table = pd.DataFrame({"age": [5, 5, 5], "weight": [20, None, -10], "total": 9})
    decided = Guard(read(), on_failure="abstain").apply(np.array([[1.0, 2, 3]] * 3), table)
    assert decided.abstained.tolist() == [False, True, True]
    assert "'weight', which has no value" in decided.explain(1) and "'children'" in decided.explain(2)
    with pytest.raises(DFDLError, match="No prediction can obey the musts 'x' and 'y'"):
        audit_predictions(
            [[1, 2, 3]], [{}], read("name,when,then,level\nx,,a + 1 at most b,must\ny,,b at most a,must\n")
        )


def test_the_audit_counts_what_breaks_each_bound():
    (table, values), rules = patients(), read()
    table.loc[:20, "weight"] = np.nan
    speaks = np.ones((len(table), 4), dtype=bool)
    speaks[:, 2] = (table["age"] < 12) & table["weight"].notna()
    expected = 1 - breaches(table, values).sum(axis=0) / speaks.sum(axis=0)
    result = audit_predictions(values, table, rules, targets=values + 2, examples=1)
    assert result.to_frame()["adherence"].tolist() == pytest.approx(expected)
    assert result.metrics == {"RMSE": pytest.approx(2)}
    assert coverage(rules, table, values)["label_agreement"].tolist() == pytest.approx(expected)


def test_counterfactuals_meet_their_own_bound_and_a_direction_reads_its_own_output():
    table, _ = patients()
    rules = RuleSet(
        [read()[2], Rule("up", Always(), Increasing("b", "age")), Rule("no", Always(), Increasing("a", "age"))],
        LABELS,
        regression=True,
    )

    def model(rows, share):
        return np.column_stack([-rows["age"], rows["age"], share * rows["weight"]])

    assert list(audit(lambda rows: model(rows, 0.1), table, rules).to_frame()["counterfactual_adherence"]) == [1, 1, 0]
    assert audit(lambda rows: model(rows, 0.11), table, rules).to_frame()["counterfactual_adherence"][0] == 0


def test_a_should_that_reads_a_column_is_reported():
    should = Rule("light", Between(high=11, field="age"), AtMost("dose", {"weight": 0.1}))
    table, values = patients()
    decided = Guard(RuleSet([read()[0], should], LABELS, regression=True)).apply(values, table)
    assert [bool(names) for names in decided.broken] == breaches(table, values)[:, 2].tolist()


def test_an_estimator_exports_with_its_bounds():
    (table, values), rules = patients(), read()
    named = pd.DataFrame(values, columns=LABELS)
    served = Guard(rules).wrap(
        model := LinearRegression().fit(table, values + table[["total"]].to_numpy() * [1, 0, -1])
    )
    assert breaches(table, model.predict(table)).any() and not breaches(table, served.predict(table)).any()
    assert set(audit(served, table.join(named), rules, target=LABELS).verdicts()["verdict"]) == {"guaranteed"}
    served.to_onnx("doses.onnx", table)
    scores = onnxruntime.InferenceSession("doses.onnx").run(None, {name: table[name].to_numpy() for name in table})[0]
    assert not breaches(table, scores).any() and scores == pytest.approx(served.predict(table), abs=1e-4)


def test_a_module_exports_with_its_bounds():
    table, _ = patients()
    torch.manual_seed(0)
    served, inputs = Guard(read()).wrap(torch.nn.Linear(3, 3), list(table)), torch.tensor(table.to_numpy()).float()
    exported = torch.export.export(served, (inputs,), strict=True).module()
    assert not breaches(table, exported(inputs).detach()).any()
    torch.testing.assert_close(exported(inputs), served(inputs))


def test_the_command_line_guards_columns_by_name(dfdl):
    (table, values), _ = patients(), read()
    table.join(pd.DataFrame(values, columns=LABELS)).to_csv("scored.csv", index=False)
    shared = (
        "rules.csv --data scored.csv --regression --labels a,b,dose --prediction dose --prediction a --prediction b"
    )
    dfdl("guard", *shared.split(), "--out", "out.csv")
    assert not breaches(table, pd.read_csv("out.csv")[[f"guarded {name}" for name in LABELS]]).any()
    assert "budget" in dfdl("audit", *shared.split(), "--min-adherence", "0.9", status=1)
    assert "a + b must be at most total - 1" in dfdl("rules", "check", *shared.split()[:6])
