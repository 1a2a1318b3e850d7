"""``dfdl rules`` on sheets of format 2, and the loans example from its sheet to its report."""

from pathlib import Path

import openpyxl
import pytest

from lightning_dfdl import RuleSet
from lightning_dfdl.auditing import Audit
from tests.rules.test_files import EXPECTED, LABELS, ROWS, saved, text

LOANS = Path(__file__).parents[2] / "examples" / "loans"
ADULTS = "age,income,sex,label\n" + "40,900,F,approve\n" + "50,100,M,decline\n" * 3


def check(dfdl, rules, *more, data=ADULTS, status=0):
    table = ["--data", text(data, "data.csv")] if data else []
    return dfdl("rules", "check", text(rules), *table, "--labels", "approve,decline", *more, status=status)


@pytest.fixture
def checked(dfdl):
    return lambda *arguments, **options: check(dfdl, *arguments, **options)


MEETING = "name,when,then,level\nminors,age < 18,never approve,{}\nrich,income > 500,approve,{}"


@pytest.mark.parametrize(
    "rules",
    [
        MEETING.format("", ""),
        "name,field,match,value,then,counterfactual\n"
        "minors,age,between,< 18,never approve,set: 17\nrich,income,between,> 500,approve,",
    ],
)
def test_rules_that_conflict_only_on_counterfactuals(checked, rules):
    printed = checked(rules)
    assert "'minors' and 'rich' disagree on 25% of the counterfactuals of 'minors' (1 of 4). Neither wins" in printed
    assert "of the rows" not in printed and "no problems." not in printed


def test_what_levels_make_of_a_conflict(checked):
    assert "There 'minors' wins, as a must" in checked(MEETING.format("must", ""))
    assert "musts 'minors' and 'rich'" in checked(MEETING.format("must", "must"), status=2)
    assert "disagree on 20% of the rows (1)" in checked(MEETING.format("", "hint"), data=ADULTS + "9,900,F,approve")
    assert "Conflict" not in checked("when,unless,then\nage < 18,,never approve\nincome > 500,age < 18,approve")


def test_a_fairness_rule_against_a_rule_that_reads_its_field(checked):
    rules = 'name,when,then,counterfactual\nfair,,unchanged,"set sex: F, M"\nf,sex = F,approve,\nm,sex = M,decline,'
    assert "'fair' and 'f' disagree on 100%" in checked(rules)


def test_conflicts_without_data(checked):
    assert "disagree on a row that meets both, such as one with age = 1" in checked(MEETING.format("", ""), data=None)
    assert "no problems." in checked("when,then\nage < 18,decline\nage >= 18,approve", data=None)
    assert "Is an `and` meant as `or`?" in checked("when,then\nage < 18 and age > 65,decline", data=None)
    assert "No answer can meet all" in checked("when,then\nage < 18,decline and approve", data=None, status=2)


def test_a_search_that_is_cut_short_says_so(checked):
    rules = "when,then\n" + "".join(f"text contains w{n},{('approve', 'decline')[n % 2]}\n" for n in range(100))
    assert "stopped after 2,000 pairs" in checked(rules, data=None)


def test_the_nearest_column_and_value_are_suggested(checked):
    printed = checked("when,then\nage < 18 or incme > 5,decline", status=2)
    assert "A2 (when): The data has no column 'incme'. Did you mean 'income'? age < 18 or incme > 5 ^^^^^" in printed
    assert "names 'ff', which column 'sex' never holds. Did you mean 'F'?" in checked("when,then\nsex = ff,decline")


@pytest.mark.parametrize(
    ("when", "cells", "support"),
    [
        ("x >= 2024-02-01", ["31/01/2024", "01/02/2024", "13/02/2024 10:30", ""], 2),
        ("x = 2024-02-01", ["2024-02-01 10:30", "2024-02-01", "2024-02-02"], 2),
        ("x is empty", ["", "NA", "NULL", "0", "1"], 3),
        ("x is empty and not x > 5", ["", "NA", "NULL", "0", "1"], 3),
        ("x is empty", ["", "none", "own"], 1),
        ("x > y", ["9", "10", "11.5", ""], 1),
        ("x != 4", ["4", "4.0", "5"], 1),
    ],
)
def test_conditions_on_a_tables_cells(checked, when, cells, support):
    data = "x,y\n" + "".join(f"{cell},10\n" for cell in cells)
    assert f" r {support} {support / len(cells):.3f} " in checked(f"name,when,then\nr,{when},decline", data=data)


def test_text_names_the_input_column(dfdl):
    text("name,when,then,counterfactual\nr,text contains prize,spam,insert")
    printed = dfdl("rules", "preview", "rules.csv", "--data", text("message,id\nhi,1", "d.csv"), "--input", "message")
    assert "r hi hi prize spam" in printed or "r hi prize hi spam" in printed


def test_a_regression_is_recognised(dfdl):
    text("when,then\nage < 12,dose at most 40")
    assert "dose should be at most 40." in dfdl("rules", "check", "rules.csv")
    text("when,then\nage < 12,dose at most 0.5")
    assert "dose should be at most 0.5." in dfdl("rules", "check", "rules.csv", "--labels", "dose", "--regression")


def test_the_starter_has_drop_down_lists(dfdl):
    dfdl("rules", "init", "--labels", "approve,decline")
    book = openpyxl.load_workbook("rules.xlsx")
    menus = {
        book["rules"].cell(1, menu.sqref.ranges.pop().min_col).value: [
            cell.value for cell in book["lists"][menu.formula1.removeprefix("lists!").replace("$", "")][0]
        ]
        for menu in book["rules"].data_validations.dataValidation
    }
    assert menus["level"] == ["must", "should", "hint"] and "never approve" in menus["then"]
    assert "Warning" not in dfdl("rules", "check", "rules.xlsx", "--labels", "approve,decline")


def test_every_example_in_the_starters_help_is_valid():
    from lightning_dfdl.cli.starter import HELP

    labels = ["approve", "decline", "review", "kinase", "enzyme", "warfarin", "aspirin"]
    for column, example, _ in HELP[1:]:
        example = "yes" if column == "enabled" else example
        paired = (column == "then" and example.startswith("unchanged")) or example.endswith("increases")
        cells = {"when": "text contains a", "then": "decline", "counterfactual": "insert" * paired, column: example}
        space = (
            {"labels": ["dose"], "regression": True} if "dose at" in example else {"labels": labels, "multilabel": True}
        )
        assert len(RuleSet.from_file(saved([list(cells), list(cells.values())]), **space)) == 1


def test_upgrade(dfdl):
    before = Path(saved([[*ROWS[0][:-1], "Unless"], *ROWS[1:]])).read_bytes()
    assert "now under 'note on Unless'" in dfdl("rules", "upgrade", "rules.csv")
    rules = RuleSet.from_file("rules-2.csv", LABELS)
    assert (rules.fingerprint, rules[0].notes) == (EXPECTED.fingerprint, {"note on Unless": "ward 3"})
    assert '"icd = 250.00","","metformin 80%, insulin 20%"' in Path("rules-2.csv").read_text(encoding="utf-8")
    assert Path("rules.csv").read_bytes() == before
    assert "exists already" in dfdl("rules", "upgrade", "rules.csv", status=2)
    assert "format 2 already" in dfdl("rules", "upgrade", "rules-2.csv", status=2)


def test_the_loans_sheet_from_check_to_report(dfdl):
    sheet, rows = str(LOANS / "rules.csv"), ["--data", str(LOANS / "test.csv"), "--labels", "approve,decline"]
    assert "minors: If age is under 18, the answer must never be approve." in dfdl("rules", "check", sheet, *rows)
    shown = dfdl("rules", "preview", sheet, *rows)
    assert "long loans duration: 6 duration: 60 decline increases" in shown and "fairness sex: M sex: F" in shown
    text(
        "from examples.loans.model import trained\nplain, ruled = lambda: trained(0, 2), lambda: trained(0.2)",
        "short.py",
    )
    dfdl("audit", sheet, *rows, "--model", "short:plain", "--save", "before.json")
    dfdl("audit", sheet, *rows, "--model", "short:ruled", "--save", "after.json")
    before, after = (
        Audit.read(name).table.set_index("rule").counterfactual_adherence for name in ("before.json", "after.json")
    )
    musts = ["minors", "fairness"]
    assert before[musts].max() < 0.7 < after[musts].min()
    dfdl("report", "after.json", "--before", "before.json")
    assert "long loans" in Path("report.html").read_text(encoding="utf-8")


def test_musts_that_conflict_on_real_rows_are_counted_before_the_error(checked):
    printed = checked(MEETING.format("must", "must"), data=ADULTS + "9,900,F,approve", status=2)
    assert "disagree on 20% of the rows (1). Such a row stops training" in printed
