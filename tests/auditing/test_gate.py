"""The gate passes only what it tried."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_dfdl import DFDLError, Guard, RuleSet, __version__, audit
from lightning_dfdl.auditing import audit_predictions

LABELS = ["approve", "decline"]


def sheet(*rows, labels=LABELS, **space):
    pd.DataFrame(rows, columns=["name", "when", "then", "level", "counterfactual"][: len(rows[0])]).to_csv(
        "rules.csv", index=False
    )
    return RuleSet.from_file("rules.csv", labels, **({"outputs": "logits"} | space))


def loans(rows=1000):
    rng = np.random.default_rng(0)
    columns = {
        "age": rng.integers(18, 70, rows),
        "late": rng.integers(0, 2, rows),
        "amount": rng.uniform(100, 9000, rows).round(),
        "duration": rng.choice([6, 12, 13, 24, 36, 48], rows),
        "housing": rng.choice(["own", "mortgage"], rows),
    }
    return pd.DataFrame(columns)


def declines(where):
    return lambda x: np.where(where(x), 3.0, -3.0)


@pytest.mark.parametrize(
    ("when", "right", "wrong"),
    [
        ("late >= 2", lambda x: x["late"] >= 2, lambda x: x["late"] == 2),
        ("age < 18", lambda x: x["age"] < 18, lambda x: x["age"] < 17),
        ("amount > 10000", lambda x: x["amount"] > 10000, lambda x: x["amount"].between(10000, 15000)),
        (
            "age < 18 or housing not in own, mortgage",
            lambda x: (x["age"] < 18) | ~x["housing"].isin(["own", "mortgage"]),
            lambda x: x["age"] < 18,
        ),
    ],
)
def test_every_part_of_a_condition_is_tried(when, right, wrong):
    rules = sheet(("r", when, "never approve", "must"))
    assert not audit(declines(right), loans(), rules).falling_short(0.95)
    assert "r" in audit(declines(wrong), loans(), rules).falling_short(0.95)


def test_the_worst_branch_is_named():
    rules = sheet(("r", "age < 18 or late >= 2", "never approve", "must"))
    result = audit(declines(lambda x: x["age"] < 18), loans(), rules)
    assert result.branches["counterfactual_adherence"].tolist() == [1, 0] and "late" in result.falling_short(0.9)["r"]


@pytest.mark.parametrize(
    "risk", [lambda x: x["duration"] / 20 - 3 * (x["duration"] == 13), lambda x: -4.6 - x["duration"] / 20]
)
def test_a_sweep_finds_a_dip_at_one_value_and_a_small_risk_that_falls(risk):
    rules = sheet(("r", "", "decline increases with duration", "must"))
    assert audit(risk, loans(), rules).counterfactual_adherence == 0


@pytest.mark.parametrize(("share", "adherence"), [(0.019, 1), (0.021, 0)])
def test_a_percentage_in_a_regression_is_one_of_the_value(share, adherence):
    rules = sheet(("r", "", "unchanged within 2%", "must", "set late: 5"), labels=["price"], regression=True)
    assert (
        audit(lambda x: x["amount"] * (1 + share * (x["late"] == 5)), loans(), rules).counterfactual_adherence
        == adherence
    )


def test_an_edit_that_the_encoder_does_not_read_measures_nothing():
    rules, table = sheet(("r", "age < 18", "never approve", "must")), loans().eval("years = age")
    model = torch.nn.Linear(1, 1)
    model.weight.data.zero_(), model.bias.data.fill_(3)
    result = audit(model, table, rules, encode_batch=lambda rows: rows[["years"]].to_numpy("float32"))
    assert result.verdicts()["verdict"].tolist() == ["not measured"] and "age" in result.falling_short(0.5)["r"]


def test_a_small_table_says_how_many_rows_it_takes_unless_a_guard_stands_behind_it():
    rules, model = sheet(("r", "age < 18", "never approve", "must")), declines(lambda x: x["age"] < 18)
    assert "72 distinct rows" in audit(model, loans(20), rules).falling_short(0.95)["r"]  # 0.025 ** (1 / 72) > 0.95
    assert audit(model, pd.concat([loans(20)] * 50), rules).falling_short(0.95)
    assert audit(Guard(rules).wrap(model), loans(20), rules).verdicts(0.95)["verdict"].tolist() == ["guaranteed"]


def test_a_lone_column_of_scores_speaks_of_the_label_that_it_names():
    rules, table = sheet(("r", "age > 0", "decline", "must"), outputs="probabilities"), loans(4)
    assert audit_predictions(pd.DataFrame({"p_approve": [0.1] * 4}), table, rules).adherence == 1
    with pytest.raises(DFDLError, match="does not say which"):
        audit_predictions(pd.DataFrame({"output": [0.1] * 4}), table, rules)


@pytest.mark.parametrize(
    ("rules", "data", "words"),
    [
        ("when,then,level\nage < 18,never approve,must", "age,prediction\n17,approved\n", "approved"),
        ("when,then,level\nicd = 250,never approve,must", "icd,prediction\n\"['250', '401']\",approve\n", "--list"),
        ("when,then,levle\nage < 18,never approve,must", "age,prediction\n17,approve\n", "level"),
        ("when,then\nage < 18,never approve", "age,prediction\n17,approve\n", "nothing to enforce"),
        ("when,then,level\naeg < 18,never approve,must", "age,prediction\n17,approve\n", "Did you mean 'age'"),
    ],
)
def test_a_guess_that_could_let_a_forbidden_answer_through_is_an_error(rules, data, words, dfdl):
    Path("rules.csv").write_text(rules), Path("data.csv").write_text(data)
    assert words in dfdl("guard", "rules.csv", "--data", "data.csv", "--out", "out.csv", status=2)
    assert not Path("out.csv").exists()


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx", "parquet"])
def test_the_guard_keeps_the_cells_that_no_rule_reads(suffix, dfdl):
    sheet(("r", "age < 18", "never approve", "must"))
    kept = {"phone": "+4915112345678", "version": "1.10", "account": "12345678901234567890", "label": "unknown"}
    pd.DataFrame([{"age": 17, "out": 0.9, **kept}]).to_csv("data.csv", index=False)
    dfdl(
        *f"guard rules.csv --data data.csv --labels approve,decline --prediction approve=out --out out.{suffix}".split()
    )
    text = {"dtype": str, "sep": "\t" if suffix == "tsv" else ","}
    read = {"xlsx": lambda path: pd.read_excel(path, dtype=str), "parquet": pd.read_parquet}.get(
        suffix, lambda path: pd.read_csv(path, **text)
    )
    assert read(f"out.{suffix}").iloc[0][[*kept, "decision"]].tolist() == [*kept.values(), "decline"]


@pytest.mark.parametrize(("when", "found"), [("amount > 500 * duration", True), ("duration > 12", False)])
def test_a_floor_that_undoes_a_direction_is_a_conflict(when, found, dfdl):
    sheet(("floor", when, "decline at least 40%", "must"), ("up", "", "decline increases with duration", ""))
    loans().to_csv("data.csv", index=False)
    for more in ([], ["--data", "data.csv"]):
        assert (
            "works against the direction" in dfdl("rules", "check", "rules.csv", "--labels", "approve,decline", *more)
        ) == found


def test_an_audit_is_a_record():
    rules = sheet(("r", "age < 18", "never approve", "must"))
    loans().to_csv("data.csv", index=False)
    model, other = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    first, second = (
        audit(own, "data.csv", rules, encode_batch=lambda x: x[["age"]].to_numpy("float32"), seed=7)
        for own in (model, other)
    )
    first.save("audit.json"), first.to_html("audit.html")
    record, page = json.loads(Path("audit.json").read_text())["record"], Path("audit.html").read_text()
    assert [record[name] for name in ("model", "data", "sheet", "version", "seed")] == [
        "Linear",
        "data.csv",
        "rules.csv",
        __version__,
        "7",
    ]
    assert {name for name in record if record[name] != second.record[name]} - {"date"} == {"model digest"}
    assert all(value in page for value in record.values()) and "age &lt; 18" in page.replace("is under", "&lt;")


@pytest.mark.parametrize("verb", ["contains", "starts with"])
def test_a_listed_word_or_prefix_that_no_row_has_was_not_tried(verb):
    table, model = loans(), declines(lambda x: x["housing"] != "boat")
    (missed,) = (
        audit(model, table, sheet(("m", f"housing {verb} own, boat", "decline", "must"))).falling_short(0.95).values()
    )
    assert "no data" in missed and "boat" in missed
    assert not audit(model, table, sheet(("m", f"housing {verb} own, mortgage", "decline", "must"))).falling_short(0.95)
