"""What the commands make of a table's cells: values that equal a rule's, junk, and columns of probabilities."""

from pathlib import Path

import pandas as pd
import pytest

from lightning_dfdl import DFDLError, errors
from lightning_dfdl.cli.workspace import Columns, Sheet, open_workspace
from lightning_dfdl.predicting.names import columns_of_labels
from tests.rules.test_files import saved, text


def matching(rule, cells, beside=()):
    rows = [["field", "match", "value", "then"], ["x", *rule, "a"], *(["x", *other, "a"] for other in beside)]
    data = saved([["x", "id"], *([cell, "1"] for cell in cells)], "data.csv")
    rules, table = open_workspace(Sheet(Path(saved(rows)), "a,b", None), Path(data), Columns())
    matches = rules.compiled.conditions.matches(table.frame, str)[:, 0]
    return [cell for cell, matched in zip(cells, matches, strict=True) if matched]


@pytest.mark.parametrize("beside", [[], [["between", "> 0"]], [["in", "007"]]])
@pytest.mark.parametrize(
    ("value", "equal", "others"),
    [
        ("4", ["4", "4.0", "4.00", "+4"], ["40", "4.1", "", "NA"]),
        ("4.0", ["4", "4.0"], ["5"]),
        ("4", ["4", "4.0"], ["004", "4.00"]),
        ("9.50", ["9.5"], ["9"]),
        ("250.00", ["250.00"], ["250.0", "250"]),
        ("003.0", ["003.0"], ["3", "3.0"]),
        ("12345678901234567890", ["12345678901234567890"], ["12345678901234567891"]),
    ],
)
def test_which_numbers_are_equal_whichever_other_rules_there_are(value, equal, others, beside):
    assert matching(["equals", value], equal + others, beside) == equal


@pytest.mark.parametrize(
    ("value", "equal", "others"),
    [
        ("true", ["true", "TRUE", "True", "1"], ["FALSE", "0", ""]),
        ("4", ["4", "4.0"], ["unknown"]),
        ("250.1", ["250.1"], ["250.10", "V45"]),
        ("2024-03-31", ["2024-03-31", "31.03.2024", "2024-03-31 00:00:00"], ["30.03.2024", "unknown"]),
    ],
)
def test_which_other_cells_are_equal(value, equal, others):
    assert matching(["equals", value], equal + others) == equal


@pytest.mark.parametrize("labels", [[], ["--labels", "aspirin,none"]])
@pytest.mark.parametrize("junk", ["NaN", "nan", "None", "inf", "#N/A", "<NA>", "null"])
def test_junk_obeys_nothing(dfdl, junk, labels):
    text("field,match,value,then\nage,between,< 18,never aspirin")
    table = text(f"age,prediction\n70,aspirin\n5,none\n5,{junk}\n5,{junk}\n5,{junk}", "data.csv")
    printed = dfdl("audit", "rules.csv", "--data", table, *labels)
    assert "3 rows, such as row 4, have no prediction" in printed and "adherence: 0.250" in printed


@pytest.mark.parametrize("junk", ["tensor(1)", "TimeoutError: 30 s", "[0.2 0.8]", "['aspirin' 'iron']"])
def test_a_printed_object_never_becomes_a_label(dfdl, junk):
    text("field,match,value,then\nage,between,< 18,never aspirin")
    assert "B2 (prediction)" in dfdl(
        "audit", "rules.csv", "--data", text(f"age,prediction\n5,{junk}", "d.csv"), status=2
    )


@pytest.mark.parametrize("name", ["data.csv", "data.parquet"])
def test_lists_as_pandas_saves_them(dfdl, name):
    text("field,match,value,then\nage,between,< 18,never aspirin")
    frame = pd.DataFrame({"age": 5, "prediction": [["aspirin", "iron"], ["iron"], [], ["aspirin"]]})
    frame.to_csv("data.csv")
    frame.to_parquet("data.parquet")
    assert "adherence: 0.500" in dfdl("audit", "rules.csv", "--data", name, "--multilabel")


@pytest.mark.parametrize(
    ("columns", "order"),
    [
        (["p_spam", "p_not_spam"], [1, 0]),
        (["P(Not Spam)", "P(Spam)"], [0, 1]),
        (["spamScore", "chance of not spam"], [1, 0]),
        (["class2", "class1"], [1, 0]),
    ],
)
def test_columns_are_tied_to_labels(columns, order):
    assert columns_of_labels(columns, ["not spam", "spam"]) == order


@pytest.mark.parametrize(
    "columns", [["p_a", "q_a", "p_c"], ["x", "p_a", "y"], ["x", "y", "z"], ["p_a", "p_b", "not_c"], ["a", "a", "b"]]
)
def test_columns_that_cannot_be_tied_are_refused(columns):
    with pytest.raises(DFDLError, match="column"):
        columns_of_labels(columns, ["a", "b", "c"])


@pytest.mark.parametrize("labels", [[], ["--labels", "ham,spam"]])
def test_swapped_columns_do_not_pass(dfdl, labels):
    text("match,value,then\ncontains,prize,spam")
    columns = ["--data", text("text,p_spam,p_ham\nprize,0.1,0.9", "d.csv"), "--prediction", "p_spam"]
    assert "adherence: 0.000" in dfdl("audit", "rules.csv", *columns, "--prediction", "p_ham", *labels)


def test_wrong_labels_cost_few_searches(dfdl, monkeypatch):
    searched = []
    monkeypatch.setattr(errors, "suggest", lambda name, known: searched.append(name) or "Did you mean it?")
    text("match,value,then\ncontains,x,a")
    table = text("text,prediction\n" + "".join(f"x,wrong {n // 3}\n" for n in range(600)), "data.csv")
    assert "600 problems" in dfdl("audit", "rules.csv", "--data", table, "--labels", "a,b", status=2)
    assert len(searched) == 50


def test_an_encoding_leaves_the_unicode_file_alone(dfdl):
    text("match,value,then\ncontains,приз,spam")
    table = saved([["text"], ["приз"]], "data.csv", "cp1251")
    assert "--encoding" in dfdl("rules", "check", "rules.csv", "--data", table, status=2)
    assert " 1 1.000 " in dfdl("rules", "check", "rules.csv", "--data", table, "--encoding", "cp1251")


def test_one_column_of_probabilities_measures_a_floor(dfdl):
    text("when,then\nage < 18,spam at least 30%")
    table = text("age,prediction\n5,0.35\n5,0.25\n5,1\n5,NaN", "data.csv")
    assert "adherence: 0.500" in dfdl("audit", "rules.csv", "--data", table, "--labels", "ham,spam")
