"""Decision tables, switches, code pages and slips."""

from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from openpyxl.styles import Font

from lightning_dfdl import DFDLError, RuleSet, audit

LABELS = ["approve", "decline"]
HEADER = ["name", "when age", "when housing", "then", "enabled"]
ROWS = [
    ["a", "< 18", "-", "decline", ""],
    ["b", "[18..25]", "rent, other", "decline", "yes"],
    ["c", "-", "own", "approve", "no"],
]
PEOPLE = [(17, "own"), (18, "rent"), (25, "Other"), (26, "rent"), (20, "own")]
EXPECTED = [[True, False], [False, True], [False, True], [False, False], [False, False]]


def matches(path, **options):
    rules = RuleSet.from_file(path, LABELS, **options)
    return [rules.match({"age": age, "housing": housing}) for age, housing in PEOPLE]


def workbook(rows, change=lambda book: None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    change(book)
    book.save("rules.xlsx")
    return "rules.xlsx"


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_decision_table_however_it_is_saved(separator, encoding):
    rows = [["Our rules"], [name.title() for name in HEADER], ROWS[0], [], *ROWS[1:]]
    pd.DataFrame(rows).to_csv("rules.csv", sep=separator, encoding=encoding, header=False, index=False)
    assert matches("rules.csv") == EXPECTED


def test_inputs_under_a_merged_header_and_written_back():
    rows = [["name", "when", None, "then", "enabled"], [None, "age", "housing"], *ROWS]
    assert matches(workbook(rows, lambda book: book.active.merge_cells("B1:C1"))) == EXPECTED
    RuleSet.from_file("rules.xlsx", LABELS).to_file("again.yaml")
    assert matches("again.yaml") == EXPECTED


def test_a_struck_out_rule_is_not_enforced_silently():
    def strike(book):
        for cell in book.active[2]:
            cell.font = Font(strike=True)

    with pytest.raises(DFDLError, match=r"(?s)struck.*enabled"):
        matches(workbook([HEADER, *ROWS], strike))


def test_rules_on_two_sheets_need_a_choice():
    path = workbook([HEADER, *ROWS], lambda book: book.copy_worksheet(book.active))
    with pytest.raises(DFDLError, match="Sheet Copy"):
        matches(path)
    assert matches(path, sheet="Sheet") == EXPECTED


def test_another_code_page_is_named_or_refused():
    Path("rules.csv").write_text("when,then\n住房 = 租房,decline\n", encoding="gb18030")
    with pytest.raises(DFDLError, match=r"CSV UTF-8.*encoding="):
        RuleSet.from_file("rules.csv", LABELS)
    assert RuleSet.from_file("rules.csv", LABELS, encoding="gb18030").match({"住房": "租房"}) == [True]


@pytest.mark.parametrize(
    ("when", "words"), [("age => 18", "Did you mean '>='"), ("age in [18, 25]", r"\[18\.\.25\].*18, 25")]
)
def test_a_slip_gets_its_hint(when, words):
    with pytest.raises(DFDLError, match=words):
        matches(workbook([["when", "then"], [when, "decline"]]))


@pytest.mark.parametrize("order", [": low, mid, high", ""])
def test_a_direction_along_categories_and_groups_by_two_columns(order):
    rules = RuleSet.from_file(
        workbook([["when", "then"], ["", f"decline decreases with savings{order}"]]), LABELS, outputs="logits"
    )
    savings = pd.Categorical(["mid", "low", "high", "low"], ["low", "mid", "high"], ordered=True)
    table = pd.DataFrame({"savings": savings, "sex": list("FFMM")})
    for scores, adherence in (({"low": 2, "mid": 1, "high": -2}, 1), ({"low": 2, "mid": -2, "high": 1}, 0)):
        result = audit(lambda x, own=scores: x["savings"].map(own).astype(float), table, rules, by=["sex", "savings"])
        assert result.counterfactual_adherence == adherence
    assert result.by_group["group"].tolist() == ["F, low", "F, mid", "M, high", "M, low"]


@pytest.mark.parametrize("kind", ["pandas", "Arrow", "polars", "Parquet"])
def test_an_ordered_column_keeps_its_own_order_in_every_library(kind):
    rules = RuleSet.from_file(
        workbook([["when", "then"], ["", "decline increases with grade"]]), LABELS, outputs="logits"
    )
    order = ["low", "mid", "high"]
    table = pd.DataFrame({"grade": pd.Categorical(["mid", "high", "low"], order, ordered=True)})
    table.to_parquet("t.parquet")
    tables = {"pandas": table, "Arrow": pa.Table.from_pandas(table), "Parquet": "t.parquet"}
    table = tables.get(kind, pl.DataFrame({"grade": table["grade"].tolist()}, {"grade": pl.Enum(order)}))
    for sign in (1, -1):
        result = audit(
            lambda x, s=sign: np.array([s * order.index(str(own)) - 0.5 for own in x["grade"]]), table, rules
        )
        assert result.counterfactual_adherence == (sign > 0)


@pytest.mark.parametrize(
    ("when", "words"), [("age / (2 * 0) > 4", "divides by zero"), (f"age = {'9' * 400}", "300 digits")]
)
def test_a_number_that_cannot_be_computed_is_refused(when, words):
    with pytest.raises(DFDLError, match=words):
        matches(workbook([["when", "then"], [when, "decline"]]))


@pytest.mark.parametrize("word", ["Any", "all", "N/A", "otherwise"])
def test_a_word_for_any_value_is_not_taken_for_a_category(word):
    with pytest.raises(DFDLError, match="Write - for any value"):
        matches(workbook([HEADER, ["a", "< 18", word, "decline"]]))
    rules = RuleSet.from_file(workbook([HEADER, ["a", "< 18", f'"{word}"', "decline"]]), LABELS)
    assert [rules.match({"age": 17, "housing": own}) for own in (word, "own")] == [[True], [False]]
