"""The forms that an audit's data takes, the task's own figures, and what the guard does to them."""

import itertools
import math
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics
from sklearn.calibration import calibration_curve
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch.utils.data import DataLoader, TensorDataset

from lightning_dfdl import AnyOf, DFDLError, Never, Rule, RuleSet, Unchanged, audit
from lightning_dfdl.auditing import Audit, audit_predictions, coverage, task
from lightning_dfdl.rules import Always, AtLeast, Between, Increasing, SetField
from tests.auditing.test_audit import RULES, Sign, X, Y, sign_audit

STORED = Path(__file__).parents[1] / "api" / "stored"
PEOPLE = pd.DataFrame({"age": [15, 30, 45, 60] * 10, "sex": ["F", "M"] * 20, "number": range(40)})
CREDIT = RuleSet(
    [
        Rule("older", Always(), Increasing("yes", "age")),
        Rule("fair", Always(), Unchanged(within=0.01), SetField("sex", choices=["F", "M"])),
        Rule("minors", Between(high=17, field="age"), "no", SetField("age", 16)),
    ],
    ["no", "yes"],
    outputs="logits",
)


@pytest.mark.parametrize("kind", ["a DataFrame", "Hugging Face"])
def test_a_fitted_transformer_gives_what_encoding_row_by_row_does(kind):
    fitted = make_column_transformer((StandardScaler(), ["age"]), (OneHotEncoder(), ["sex"])).fit(PEOPLE)
    loader, calls = DataLoader(torch.tensor(fitted.transform(PEOPLE)).float(), 8), []
    records = PEOPLE if kind == "a DataFrame" else pytest.importorskip("datasets").Dataset.from_pandas(PEOPLE)

    def table(**options):
        return audit(lambda x: x[:, 0] + x[:, 1], loader, CREDIT, hardest=2, by="sex", **options).table

    def by_hand(row):
        return [(row["age"] - 37.5) / PEOPLE.age.std(ddof=0), row["sex"] == "F", row["sex"] == "M"]

    together = table(records=records, encode_batch=lambda frame: calls.append(1) or fitted.transform(frame))
    pd.testing.assert_frame_equal(together, table(records=PEOPLE, encode=by_hand))
    assert together.counterfactual_adherence.tolist() == [1, 0, 1] and len(calls) <= 12


@pytest.mark.parametrize("with_records", [False, True])
def test_none_samples_are_no_rows(with_records):
    samples = [None, None, *zip(X, Y, strict=True), None]
    options = {"records": [X[0], X[0], *X, X[0]], "encode": lambda x: x} if with_records else {}
    result = audit(Sign(), DataLoader(samples, 2), RULES, by=0, **options)
    pd.testing.assert_frame_equal(result.table, sign_audit().table)
    assert result.rows == 6


def test_memory_does_not_grow_with_rows_times_labels(monkeypatch):
    monkeypatch.setattr(task, "MOST_SCORES", 20_000)
    rules = RuleSet([Rule("r", Between(low=0, field=0), Never("l0"))], [f"l{n}" for n in range(4000)])
    model, peaks = torch.nn.Linear(1, 4000), []
    for rows in (200, 200, 2000):  # the first run loads scikit-learn
        loader = DataLoader(TensorDataset(torch.ones(rows, 1), torch.arange(rows) % 2), 64)
        tracemalloc.start()
        result = audit(model, loader, rules)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 2000 * 4000 * 8 / 4
    assert all("(of " in name for name in result.score_metrics)


def test_auc_and_calibration_are_scikit_learns():
    rng, rule = np.random.default_rng(0), Rule("r", Always(), "a")
    p = rng.dirichlet(np.ones(3), 3000)
    y = (rng.random((3000, 1)) > (p**2 / (p**2).sum(axis=1, keepdims=True)).cumsum(axis=1)).sum(axis=1)
    hot = np.eye(3)[y]

    def figures(scores, targets, labels, **space):
        return audit_predictions(scores, range(len(scores)), RuleSet(rule, labels, **space), targets=targets)

    binary = figures(np.append(p[:, 0], 0.9), [*(y == 0).astype(int), -1], ["b", "a"])
    observed, predicted = calibration_curve(y == 0, p[:, 0], n_bins=10)
    error = np.average(abs(observed - predicted), weights=np.histogram(p[:, 0], 10, (0, 1))[0])
    assert binary.score_metrics == pytest.approx(
        {"AUC": metrics.roc_auc_score(y == 0, p[:, 0]), "calibration error": error}
    )
    assert binary.calibration.observed.to_numpy() == pytest.approx(observed)
    several = figures(p, y, list("abc")).figures
    assert several["AUC"] == pytest.approx(metrics.roc_auc_score(y, p, multi_class="ovr"))
    assert several["accuracy"] == pytest.approx(metrics.accuracy_score(y, p.argmax(axis=1)))
    multi = figures(p, hot, list("abc"), multilabel=True).figures
    assert multi["AUC"] == pytest.approx(metrics.roc_auc_score(hot, p, average="micro"))
    assert multi["micro F1"] == pytest.approx(metrics.f1_score(hot, p > 0.5, average="micro"))
    assert figures(p.argmax(axis=1), y, list("abc")).score_metrics == {}


def test_conflicts_against_trying_every_pair():
    rng, labels = np.random.default_rng(0), list("abcd")
    allowed = [set(rng.choice(labels, rng.integers(1, 4), replace=False).tolist()) for _ in range(14)]
    matches = rng.random((300, 14)) < 0.25
    rules = RuleSet([Rule(str(n), Between(low=1, field=n), AnyOf(sorted(a))) for n, a in enumerate(allowed)], labels)
    clash = np.array([not a & b for a, b in itertools.product(allowed, allowed)]).reshape(14, 14)
    expected = (matches & (matches @ clash)).mean(axis=0)
    assert expected.any() and coverage(rules, matches.astype(float)).conflicts.to_numpy() == pytest.approx(expected)


GUARDED = RuleSet(
    [
        Rule("minors", Between(high=17, field="age"), Never("yes"), level="must"),
        Rule("floor", Between(low=60, field="age"), AtLeast("yes", 0.3), level="must"),
        Rule("older", Always(), Increasing("yes", "age"), level="must"),
        Rule("custom", Always(), "no"),
    ],
    ["no", "yes"],
)


def test_the_guards_effect_by_hand():
    people = [{"age": age} for age in (15, 16, 30, 40, 50, 60, 70, None)]
    scores, labels = [0.9, 0.2, 0.9, 0.1, 0.1, 0.1, 0.4, 0.1], [1, 0, 1, 0, 1, 0, 0, 0]
    result = audit_predictions(scores, people, GUARDED, targets=labels, guard=True)
    result.save("audit.json")
    for found in (result, Audit.read("audit.json")):
        shares = {"scores changed": 2 / 8, "decisions changed": 1 / 8, "abstained": 1 / 8}
        assert found.guarded == {**shares, "accuracy": 5 / 8}
        assert found.guard_cost().iloc[0].tolist() == ["accuracy", 7 / 8, 5 / 8, -2 / 8]
        assert found.table.guard_changed.tolist() == pytest.approx([1, 1, math.nan, math.nan], nan_ok=True)
        assert found.table.adherence[0] == 0.5, "adherence stays the model's own"
        assert "left out: older" in found._repr_html_()
    with pytest.raises(DFDLError, match="only labels"):
        audit_predictions(labels, people, GUARDED, guard=True)
    with pytest.raises(DFDLError, match="nothing to enforce"):
        sign_audit(guard=True)


def test_the_guard_in_a_regression():
    x = torch.linspace(-1, 1, 50)[:, None]
    rules = RuleSet([Rule("positive", Always(), AtLeast("y", 0), level="must")], ["y"], regression=True)
    result = audit(lambda x: x, DataLoader(TensorDataset(x, x.relu()), 16), rules, guard=True)
    assert result.metrics["RMSE"] == pytest.approx(float(x.clamp(max=0).square().mean().sqrt()))
    assert (result.guarded["scores changed"], result.guarded["RMSE"]) == pytest.approx((0.5, 0), abs=1e-4)


def test_a_notebook_shows_users_text_as_text():
    rules = RuleSet([Rule("<script>x</script>", Always(), "<b>", source="<img src=x>")], ["a", "<b>"])
    page = audit_predictions([1], [0], rules)._repr_html_()
    assert "<table" in page and "&lt;script&gt;" in page and not any(tag in page for tag in ("<script", "<b>", "<img"))


def test_both_stored_formats_open_whole():
    first, second = (Audit.read(STORED / f"audit-{version}.json") for version in (1, 2))
    assert "level" not in first.table and first.falling_short(0.1) == {"idle": "no data"}
    assert "<table" in first._repr_html_()
    assert second.verdicts().verdict.tolist() == ["fails", "too few rows", "fails", "too few rows"]
    assert second.hardest == 2 and second.guarded["abstained"] == 0 and second.figures["AUC"] == 1
    assert all(len(frame) for frame in (second.curves, second.calibration, second.examples, second.by_group))
    second.to_html("report.html", before=first)
    first.to_html("report.html", before=second)


@pytest.mark.parametrize("empty", ["", " ", " NA"])
def test_a_direction_takes_padded_text_for_no_value(empty):
    rules = RuleSet([Rule("older", Always(), Increasing("b", "age"))], ["a", "b"], outputs="logits")
    result = audit(lambda table: np.zeros(len(table)), pd.DataFrame({"age": [empty, " 7", "9"]}), rules)
    assert (result.curves["value"].min(), result.curves["value"].max()) == (7, 9)
