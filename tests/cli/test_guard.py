"""dfdl guard."""

from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from lightning_dfdl import DFDLError, RuleAugmentDataModule, RuleSet

RULES = """name,when,then,level,source
minors,age < 18,never approve,must,Act 4.1
tenants,housing != own,never approve,must,
caution,age > 60,decline,,
"""
SCORES = "age,housing,p_review,p_approve,p_decline\n16,own,0.3,0.6,0.1\n70,own,0.3,0.6,0.1\n"
COLUMNS = [word for name in ("review", "approve", "decline") for word in ("--prediction", f"p_{name}")]


@pytest.fixture
def guarded(dfdl):
    def call(data, *more, rules=RULES, out="out.csv", status=0):
        Path("rules.csv").write_text(rules)
        Path("data.csv").write_text(data)
        printed = dfdl("guard", "rules.csv", "--data", "data.csv", "--out", out, *more, status=status)
        assert Path(out).exists() == (status == 0)
        return printed if status or out != "out.csv" else pd.read_csv(out, keep_default_na=False)

    return call


def test_it_adds_the_decision_and_the_reason(guarded):
    table = guarded(SCORES, *COLUMNS)
    assert table["decision"].tolist() == ["review", "approve"]
    assert table["reason"].tolist() == ["minors (Act 4.1)", ""]
    assert table["guarded review"].tolist() == pytest.approx([0.75, 0.3])
    assert table["still breaks"].tolist() == ["", "caution"]


@pytest.mark.parametrize("cells", [",own", "NA,own", "40, ", "40,unknown", "-999,own"])
def test_a_missing_value_names_the_row_of_the_file(guarded, cells):
    data = f"{SCORES}{cells},0.1,0.8,0.1\n"
    more = *COLUMNS, "--missing", "unknown", "--missing", "-999"
    assert "row 4: The must" in guarded(data, *more, status=2)
    assert guarded(data, *more, "--abstain")["decision"].tolist() == ["review", "approve", ""]


def test_labels_alone_are_changed_only_where_one_answer_is_left(guarded):
    data = "age,housing,prediction\n16,own,approve\n40,own,approve\n"
    assert "does not say which" in guarded(data, "--labels", "approve,review,decline", status=2)
    floor = f"{RULES}floor,,decline at least 30%,must,\n"
    assert "'floor' bounds a probability" in guarded(data, "--labels", "approve,decline", rules=floor, status=2)
    assert guarded(data, "--labels", "approve,decline")["decision"].tolist() == ["decline", "approve"]


def test_one_probability_one_value_and_lists_of_labels(guarded):
    rules = "name,when,then,level\nfloor,,decline at least 30%,must\n"
    table = guarded("prediction\n0.1\n0.7\n", "--labels", "approve,decline", rules=rules)
    assert table["guarded decline"].tolist() == pytest.approx([0.3, 0.7])
    rules = "name,when,then,level\ncap,age < 12,dose at most 12345,must\n"
    assert guarded("age,prediction\n5,20000\n30,20000\n", rules=rules)["decision"].tolist() == [12345, 20000]
    rules = "name,when,then,level\nup,,kinase implies enzyme,must\n"
    assert guarded("id,prediction\n1,kinase\n2,\n", rules=rules)["decision"].tolist() == ["enzyme, kinase", ""]


def test_a_reason_that_looks_like_a_formula_stays_text(guarded):
    rules = RULES.replace("minors", "=1+1")
    assert guarded(SCORES, *COLUMNS, rules=rules)["reason"][0] == "'=1+1 (Act 4.1)"
    guarded(SCORES, *COLUMNS, rules=rules, out="out.xlsx")
    cell = openpyxl.load_workbook("out.xlsx").active["G2"]
    assert (cell.value, cell.data_type) == ("=1+1 (Act 4.1)", "s")


def test_a_point_that_may_group_digits_is_refused_and_a_decimal_comma_is_kept(guarded):
    rules, more = "when,then,level\namount > 1000,never approve,must\n", ("--labels", "approve,decline")
    more += ("--prediction", "p_decline")
    assert "could be 1200 or 1.200" in guarded("amount;p_decline\n1.200;0,1\n900;0,1\n", *more, rules=rules, status=2)
    guarded("amount;p_decline;id\n1.200;0.25;1.001\n0.900;0.25;1.002\n", *more, rules=rules)
    assert pd.read_csv("out.csv", sep=";")["guarded decline"].tolist() == [0.25, 0.25]
    guarded("amount;p_decline\n1200;0,25\n900;0,25\n", *more, rules=rules)
    assert pd.read_csv("out.csv", sep=";", decimal=",")["guarded decline"].tolist() == [1, 0.25]


def test_nor_is_such_a_column_learned_from(dfdl):
    Path("rules.csv").write_text("when,then,level\nage < 18,never approve,must\n")
    Path("data.csv").write_text("age;amount;label\n" + "30;1.200;approve\n40;900;decline\n" * 20)
    assert "could be 1200" in dfdl(
        "fit", "rules.csv", "--data", "data.csv", "--target", "label", "--out", "o", "--no-onnx", status=2
    )
    with pytest.raises(DFDLError, match="could be 1200"):
        RuleAugmentDataModule.from_table(
            "data.csv", RuleSet.from_file("rules.csv", ["approve", "decline"]), target="label"
        )
