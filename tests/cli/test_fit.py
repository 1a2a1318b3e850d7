from pathlib import Path

import numpy as np
import pytest

from lightning_dfdl import TableModel
from lightning_dfdl.auditing import Audit
from tests.tabular.world import VALUE, sheet, table

FIT = "fit", "rules.tsv", "--data", "data.csv", "--out", "lender", "--epochs", "6"


def test_it_leaves_a_checkpoint_an_onnx_file_and_a_report(dfdl):
    pytest.importorskip("onnxscript")
    sheet("up;;decline increases with debt", "young;age < 20;never approve;must", "old;age > 70;decline at least 10%")
    rows = table(400)[["age", "debt", "income", "housing", "y"]]
    rows = rows.assign(income=["?", *rows["income"][1:]])
    rows.assign(id=(rows["y"] == "decline") * 1000).to_csv("data.csv", index=False)
    printed = dfdl(*FIT, "--target", "Y", "--drop", "id")
    assert "up: guaranteed" in printed and "young: guaranteed" in printed and "old trained" in printed
    assert Audit.read("lender/audit.json").rows == 80 and "guaranteed" in Path("lender/report.html").read_text()
    test = table(500, 1)
    assert (TableModel.load_from_checkpoint("lender/model.ckpt").predict(test) == test["y"]).mean() > 0.7
    words = "--data", "data.csv", "--target", "y", "--labels", "approve,decline"
    assert "up: guaranteed" in dfdl("audit", "rules.tsv", "--model", "lender/model.onnx", *words)


@pytest.mark.parametrize("answers", [(0, 1), ("no", "Yes")])
def test_a_column_headed_by_the_label_says_whether_it_holds(dfdl, answers):
    sheet("up;;decline increases with debt")
    rows = table(200).rename(columns={"y": "decline"})
    cells = np.array(answers, dtype=object)[1 * (rows["decline"] == "decline")]
    rows.assign(decline=[None, *cells[1:]]).to_csv("data.csv", index=False)
    assert "1 rows have no 'decline'" in dfdl(*FIT, "--target", "decline", "--no-onnx")
    predicted = TableModel.load_from_checkpoint("lender/model.ckpt").predict(rows)
    assert ((predicted == "decline") == (rows["decline"] == "decline")).mean() > 0.7


def test_a_column_of_other_numbers_is_a_regression(dfdl):
    sheet("up;;price increases with debt", labels=VALUE)
    (rows := table(200, labels=VALUE).rename(columns={"y": "price"})).to_csv("data.csv", index=False)
    dfdl(*FIT, "--target", "price", "--no-onnx")
    assert np.corrcoef(TableModel.load_from_checkpoint("lender/model.ckpt").predict(rows), rows["price"])[0, 1] > 0.7


@pytest.mark.parametrize(
    ("line", "rows", "more", "words"),
    [
        ("thin;savings < 1;decline;must", 100, (), "data.csv, row "),
        ("low;debt < 1;decline;must", 100, (), "could undo the direction 'up'"),
        ("old;age > 70;decline", 10, (), "Give at least 20"),
        ("old;age > 70;decline", 100, ("--drop", "idd"), "idd"),
    ],
)
def test_mistakes_stop_it_before_training(dfdl, line, rows, more, words):
    sheet("up;;decline increases with debt", line)
    table(rows).to_csv("data.csv", index=False)
    assert words in dfdl(*FIT, "--target", "y", "--no-onnx", *more, status=2)
    assert not Path("lender").exists()
