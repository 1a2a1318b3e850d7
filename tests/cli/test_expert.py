"""``dfdl rules``, ``dfdl audit`` and ``dfdl report``."""

import csv
import datetime
from pathlib import Path

import openpyxl
import pytest

from lightning_dfdl.auditing import Audit
from tests.rules.test_files import saved, text

RULES = """name,field,match,value,then,counterfactual,source
salmonella,code,equals,003.0,treat,set,guide
country,country,equals,NA,wait,,
high dose,dose,between,1.5 to 9,never treat,,
urgent,,contains,urgent,treat,insert,
"""
DATA = [
    ["code", "country", "dose", "text", "label", "prediction"],
    ["003.0", "NA", "0.5", "café, urgent", "treat", "treat"],
    ["003.0", "DE", "1.5", "later", "treat", "wait"],
    ["3", "NA", "", "urgent", "wait", "wait"],
    ["250.00", "", "2", "", "wait", "wait"],
]


@pytest.fixture(autouse=True)
def rule_file(scratch_folder):
    text(RULES)


def data_workbook(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save("data.xlsx")
    return "data.xlsx"


def with_cells(changes):
    return [[changes.get(cell, cell) for cell in row] for row in DATA]


@pytest.mark.parametrize("name", ["rules.xlsx", "start.csv", "start.yaml"])
def test_the_starter_passes_its_own_check_and_is_never_overwritten(dfdl, name):
    dfdl("rules", "init", name)
    assert "8 rules, no problems." in dfdl("rules", "check", name, "--labels", "ham,spam")
    assert "exists already" in dfdl("rules", "init", name, status=2)


TABLES = {
    "clean": lambda: saved(DATA, "data.csv"),
    "UTF-16": lambda: saved(DATA, "data.csv", "utf-16", delimiter="\t"),
    "semicolons": lambda: saved(with_cells({"0.5": "0,5", "1.5": "1,5"}), "data.csv", delimiter=";"),
    "title, case, empty rows": lambda: saved(
        [["Visits, 2026"], [], [f"{n.title()} " for n in DATA[0]], [], *DATA[1:]], "data.csv"
    ),
    "workbook": lambda: data_workbook(with_cells({"0.5": 0.5, "1.5": 1.5, "2": 2})),
    "numbered labels": lambda: saved(with_cells({"wait": "0", "treat": "1.0"}), "data.csv"),
}


@pytest.mark.parametrize("name", TABLES)
def test_check_and_audit_read_tables_as_people_save_them(dfdl, name):
    arguments = ["rules.csv", "--data", TABLES[name](), "--labels", "wait,treat"]
    printed = dfdl("rules", "check", *arguments)
    assert "salmonella 2 0.500 0.500 0.500 1.000" in printed
    assert "country 2 0.500 0.500 0.500 0.500 high dose 2 0.500 0.250 0.250 0.500 urgent 2" in printed
    dfdl("audit", *arguments, "--save", "audit.json")
    assert Audit.read("audit.json").table.adherence.tolist() == [0.5, 0.5, 1, 0.5]


def test_bad_cells_of_a_table_are_listed(dfdl):
    path = data_workbook(with_cells({"250.00": 250, "3": datetime.date(2026, 3, 1), "2": "two"}))
    printed = dfdl("rules", "check", "rules.csv", "--data", path, status=2)
    assert all(
        part in printed for part in ("A4 (code)", "date", "A5 (code)", "number 250", "C5 (dose): 'two' is not a number")
    )
    assert "Did you mean 'dosee'" in dfdl(
        "rules", "check", "rules.csv", "--data", saved(with_cells({"dose": "dosee"}), "d.csv"), status=2
    )


def test_a_column_of_lists(dfdl):
    text("field,match,value,then\nicd,prefix,250,treat")
    assert " 1 0.500 " in dfdl(
        "rules", "check", "rules.csv", "--data", text("icd\n4019 25000\n1250", "d.csv"), "--list", "icd"
    )


def test_preview_shows_what_changes(dfdl):
    printed = dfdl("rules", "preview", "rules.csv", "--data", saved(DATA, "data.csv"), "--count", "4")
    assert "salmonella code: 250.00 code: 003.0 treat" in printed
    assert "text: later" in printed and ("urgent later" in printed or "later urgent" in printed)


def test_the_gate(dfdl):
    text("name,match,value,then\nr,contains,a,x")
    table = text("text,prediction\n" + "a,x\n" * 40 + "b,y", "data.csv")  # 40 of 40 has a lower bound of 0.912
    dfdl("audit", "rules.csv", "--data", table, "--min-adherence", "0.91")
    assert "FAIL r: lower bound 0.912" in dfdl(
        "audit", "rules.csv", "--data", table, "--min-adherence", "0.92", status=1
    )
    text("name,match,value,then\nr,contains,zzz,x")
    assert "FAIL r: no data" in dfdl("audit", "rules.csv", "--data", table, "--min-adherence", "0", status=1)


def test_columns_of_probabilities_go_by_name(dfdl):
    text("name,match,value,then\nr,contains,a,x")
    table = text("text,y,x\na,0.1,0.9\na,30%,70%", "data.csv")
    assert "adherence: 1.000" in dfdl(
        "audit", "rules.csv", "--data", table, "--labels", "x,y", "--prediction", "y", "--prediction", "x"
    )


def test_regression_bins(dfdl):
    text("name,match,value,then\nr,contains,a,low")
    table = text("text,prediction,label\na,1,1\na,5,2", "data.csv")
    assert "RMSE: 2.121; adherence: 0.500" in dfdl(
        "audit", "rules.csv", "--data", table, "--labels", "y", "--concept", "low=0 to 5"
    )


def test_models_by_factory_and_the_report(dfdl):
    text(
        "def make():\n    return lambda rows: ['treat' if row['code'] == '003.0' else 'wait' for row in rows]",
        "by_code.py",
    )
    dfdl(
        "audit",
        "rules.csv",
        "--data",
        saved(DATA, "data.csv"),
        "--model",
        "by_code:make",
        "--labels",
        "wait,treat",
        "--by",
        "country",
        "--save",
        "after.json",
    )
    after = Audit.read("after.json")
    assert (after.table.counterfactuals[0], after.table.counterfactual_adherence[0], after.metrics["accuracy"]) == (
        4,
        1,
        1,
    )
    assert set(after.by_group.group) == {"NA", "DE", "(empty)"}
    dfdl("audit", "rules.csv", "--data", "data.csv", "--labels", "wait,treat", "--save", "before.json")
    dfdl("report", "after.json", "--before", "before.json")
    after.to_html("direct.html", before=Audit.read("before.json"))
    assert Path("report.html").read_text() == Path("direct.html").read_text()
    assert "would replace it" in dfdl("report", "after.json", "--out", "after.json", status=2)


def test_a_torch_model_with_a_loader_and_certified_adherence(dfdl):
    text("field,match,value,then\n0,between,>= 0,b")
    text("from tests.auditing.test_audit import *\ndef rows(): return DataLoader(TensorDataset(X, Y), 4)", "signs.py")
    printed = dfdl(
        "audit",
        "rules.csv",
        "--model",
        "signs:Sign",
        "--loader",
        "signs:rows",
        "--labels",
        "a,b",
        "--sigma",
        "1",
        "--n",
        "500",
    )
    assert "1.000 4 0.750 0.750" in printed


def test_users_text_cannot_steer_the_terminal(dfdl):
    text("name,match,value,then\n[bold]x[/red]\x1b[2J,contains,a,x")
    printed = dfdl("rules", "check", "rules.csv")
    assert r"[bold]x[/red]\x1b[2J" in printed and "\x1b" not in printed


@pytest.mark.realdata
def test_the_youtube_rules_cover_what_their_source_says(dfdl, real_data):
    from benchmarks.youtube import comments, write_rule_file

    write_rule_file(real_data, Path("youtube.csv"))
    with Path("train.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *comments(real_data, "train")])
    printed = dfdl("rules", "check", "youtube.csv", "--data", "train.csv", "--labels", "ham,spam")
    matching = [label for comment, label in comments(real_data, "train") if "subscribe" in comment.lower()]
    assert f"subscribe {len(matching)} " in printed and f"{sum(matching) / len(matching):.3f}" in printed


def test_probabilities_are_not_taken_for_label_names(dfdl):
    text("match,value,then\ncontains,a,never spam")
    table = text("text,label,prediction\na,ham,0.97\nb,spam,0.2", "data.csv")
    assert "--labels" in dfdl("audit", "rules.csv", "--data", table, status=2)
    assert "adherence: 0.000" in dfdl("audit", "rules.csv", "--data", table, "--labels", "ham,spam")
