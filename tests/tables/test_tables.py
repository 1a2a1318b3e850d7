"""The table reader: encodings, headers, workbooks, Parquet, and writing a table back."""

import datetime
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lightning_dfdl import DFDLError, DFDLWarning
from lightning_dfdl._files import read_text
from lightning_dfdl.tables import Table, read_frame
from lightning_dfdl.tables.cells import printed_list, read_dates

pytestmark = pytest.mark.filterwarnings("error::lightning_dfdl.DFDLWarning")


def file(content, name="table.csv", encoding="utf-8"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return name


@settings(max_examples=300, suppress_health_check=list(HealthCheck))
@given(
    st.text(st.sampled_from("a9 ,\n%€é§免❤\x1b") | st.characters(codec="utf-8", exclude_characters="\0\ufeff")),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_unicode_is_never_taken_for_anything_else(text, encoding):
    assert read_text(file("a,b\n" + text, encoding=encoding)) == "a,b\n" + text


@pytest.mark.parametrize(
    ("encoding", "word"), [("cp1252", "café"), ("cp1251", "приз"), ("gbk", "奖品"), ("shift_jis", "無料")]
)
def test_another_code_page_is_refused_until_it_is_named(encoding, word):
    path = file(f"text\n{word}\n", encoding=encoding)
    with pytest.raises(DFDLError, match="--encoding"):
        Table(path)
    assert Table(path, encoding=encoding).texts(0) == [word]


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        ("text\ncafé\n".encode() + b"it\x92s", None, "cannot be read as Unicode"),
        (b"text\na" + bytes(range(128)), None, "not a text file"),
        (b"text\n\xff", "utf-8", "cannot be read as utf-8"),
        (b"text\na", "klingon", "unknown encoding"),
    ],
)
def test_text_that_cannot_be_decoded(content, encoding, message):
    with pytest.raises(DFDLError, match=message):
        Table(file(content), encoding=encoding)


def test_a_value_that_spells_a_column_is_not_the_header():
    assert len(Table(file("message,kind\n" + "a,b\n" * 9 + "Text,b\na,b"), expected=["text"]).numbers) == 11


@pytest.mark.parametrize("top", ["", "Loans, 2026\n\n", "Loans;;\n;;\n"])
def test_a_frame_has_each_columns_own_type(top):
    frame = read_frame(file(top + "rate;code;late;n\n1,5;007;TRUE;1\nNA;250;false;2\n2;1;true;3"), ["Code"])
    expected = {"rate": [1.5, np.nan, 2], "Code": ["007", "250", "1"], "late": [True, False, True], "n": [1, 2, 3]}
    pd.testing.assert_frame_equal(frame, pd.DataFrame(expected))


def test_a_word_among_numbers_is_named_by_cell():
    with pytest.raises(DFDLError, match=r"B3 \(age\): 'old' is not a number"):
        read_frame(file("id,age\n1,20\n2,old"), numbers=["age"])


def test_stray_quotation_marks_swallow_no_rows():
    lines = ["label,text", 'a,"Hello', "a,prize", "a,prize", 'a,it is 15"']
    assert Table(file("\n".join(lines).replace(",", "\t"), "t.tsv")).texts(1) == [
        '"Hello',
        "prize",
        "prize",
        'it is 15"',
    ]
    with pytest.warns(DFDLWarning, match="enclose 4 lines that look like rows"):
        Table(file("\n".join(lines)))
    assert Table(file('label\ttext\na\t"two\nlines"', "t.tsv")).texts(1) == ["two\nlines"]


def book(*more, title="more", state="visible"):
    made = openpyxl.Workbook()
    for row in (["age", "label"], [20, "a"], [30, "b"]):
        made.active.append(row)
    other = made.create_sheet(title)
    other.sheet_state = state
    for row in more:
        other.append(row)
    return made


def read(made):
    made.save("table.xlsx")
    table = Table("table.xlsx", ["age", "label"])
    table.check()
    return table.texts(0)


def test_nothing_in_a_workbook_vanishes_in_silence():
    with pytest.raises(DFDLError, match="same columns on the sheets"):
        read(book(["ages", "label"], [40, "a"]))
    with pytest.warns(DFDLWarning, match="sheet 'more': It was not read"):
        read(book(["Alter", "Klasse"], [40, "a"]))
    with pytest.warns(DFDLWarning, match="sheet 'more': It was not read"):
        read(book(["age", "label"], [40, "a"], state="hidden"))
    made = book(["notes"], state="hidden")
    made.active.row_dimensions[3].hidden = True
    with pytest.warns(DFDLWarning, match="row 3: Hidden"):
        assert read(made) == ["20", "30"]
    made = book()
    made.active.append(["=A2", "=B2"])
    with pytest.raises(DFDLError, match="row 4: It holds formulas with no results"):
        read(made)


FRAME = pd.DataFrame({"heat": [37.8, -1.5], "code": ["003.0", "250"], "late": [True, False], "text": ["a, b", "c"]})


def test_parquet_reads_as_csv_does():
    FRAME.astype({"heat": "float32"}).assign(icd=[["250", "a b"], []], on=pd.Timestamp("2024-03-31")).set_index(
        pd.Index([7, 3])
    ).to_parquet("t.parquet")
    frame = read_frame("t.parquet")
    pd.testing.assert_frame_equal(frame, FRAME.assign(icd=[["250", "a b"], []], on="2024-03-31"))
    with pytest.raises(DFDLError, match="not a readable Parquet file"):
        read_frame(file("a,b", "t.parquet"))


@pytest.mark.parametrize("source", ["t.csv", "t.parquet"])
@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".parquet"])
def test_a_table_is_written_back_with_more_columns(source, suffix):
    FRAME.to_csv("t.csv", index=False)
    FRAME.to_parquet("t.parquet")
    Table(source).write(f"out{suffix}", {"decision": ["yes", "no"], "risk": [0.25, -2.0]})
    pd.testing.assert_frame_equal(read_frame(f"out{suffix}"), FRAME.assign(decision=["yes", "no"], risk=[0.25, -2.0]))
    with pytest.raises(DFDLError, match="has a column 'Late' already"):
        Table(source).write(f"out{suffix}", {"Late": [1, 2]})


def test_a_written_cell_is_no_formula():
    table = Table(file("text\n=1+1"))
    table.write("out.csv", {})
    table.write("out.xlsx", {})
    assert "'=1+1" in read_text("out.csv")
    assert openpyxl.load_workbook("out.xlsx").active["A2"].data_type == "s"


@pytest.mark.parametrize("printed", [str, lambda items: str(np.array(items)), lambda items: str(tuple(items))])
@pytest.mark.parametrize("items", [[], ["aspirin"], ["vitamin D", "it's", "a, b"]])
def test_lists_as_programs_print_them(printed, items):
    assert printed_list(printed(items)) == items


def test_the_column_shows_whether_the_day_comes_first():
    february = datetime.datetime(2024, 2, 1)
    assert read_dates(["01/02/2024", "31/03/2024"])["01/02/2024"] == february
    assert read_dates(["02/01/2024 00:00", "03/31/2024"])["02/01/2024 00:00"] == february
    assert set(read_dates(["1.2.2024", "2024-02-01", "soon"]).values()) == {february}
    with pytest.raises(DFDLError, match="could be 2024-02-01 or 2024-01-02"):
        read_dates(["01/02/2024", "03/03/2024"])
