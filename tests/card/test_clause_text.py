import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_dfdl.card import ClauseSet
from lightning_dfdl.errors import ClauseError, DataError
from tests.card.strategies import ANY_NAMES, EXAMPLE, clause_sets

NAMES = {"classes": ["cat", "whale"], "predicates": ["furry", "wet", "has fins"]}

FORMAT_1 = """\
format: 1
conjunction: lukasiewicz
cost: log
classes: cat, whale
predicates: furry, wet, "has fins", café

cat <=> furry  [2.5]
cat => not wet and not "has fins"  [water = 0.5]
wet or "has fins" => whale  [water = 0.5]
cat => café
"""


@settings(max_examples=150)
@given(clause_sets(ANY_NAMES, weights=st.floats(1e-300, 1e300)))
def test_text_round_trips(clauses):
    assert ClauseSet.parse(clauses.to_text()) == clauses


PIECES = [
    "cat",
    "whale",
    "furry",
    '"has fins"',
    "and",
    "or",
    "not",
    "=>",
    "<=>",
    "[",
    "]",
    "=",
    "2",
    ":",
    ",",
    "#",
    '"',
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*PIECES, "\n", "(", "cost", "\\"]), max_size=9).map(" ".join) | st.text(max_size=20))
def test_any_text_is_read_or_refused_at_a_place_that_exists(text):
    text = f"cat => furry\n{text}"
    try:
        clauses = ClauseSet.parse(text, **NAMES)
    except ClauseError as error:
        line, column = map(int, re.match(r"line (\d+), column (\d+): ", str(error)).groups())
        assert line >= 2
        assert 1 <= column <= len(re.split(r"\r\n|\r|\n", text)[line - 1]) + 1
    else:
        assert ClauseSet.parse(str(clauses)) == clauses


def test_format_1_stays_readable_and_is_what_is_written():
    clauses = ClauseSet.parse(FORMAT_1)
    assert (len(clauses), clauses.weights, clauses.conjunction, clauses.cost) == (
        5,
        [2.5, 0.5, 1],
        "lukasiewicz",
        "log",
    )
    clauses.to_file("new/clauses.txt")
    assert Path("new/clauses.txt").read_text(encoding="utf-8") == FORMAT_1


def test_a_newer_format_is_refused_by_name_before_its_syntax_is_judged():
    Path("next.txt").write_text("format: 2\ncat xor (furry)\n")
    with pytest.raises(DataError, match=r"next.txt has format version 2.*Upgrade"):
        ClauseSet.from_file("next.txt")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (FORMAT_1.replace("\n", "\r\n"), "utf-8-sig"),
        (FORMAT_1.replace("\n", "\r"), "utf-16"),
        (FORMAT_1.replace("\n", "  # a note\n\n").rstrip(), "cp1252"),
        (FORMAT_1.replace('"has fins"', "“has fins”").replace("  [", "\N{NO-BREAK SPACE}["), "utf-8"),
        (FORMAT_1.replace("not ", "NOT\t").replace(" => ", "=>").replace("cost: log", "Cost : Log"), "utf-8"),
        (FORMAT_1.replace("=> café", "=> cafe\u0301").replace("[water = 0.5]", "[water]", 1), "utf-8"),
        (FORMAT_1.replace("cat <=> furry", "furry <=> cat").replace("wet, ", "wet,\npredicates: "), "utf-8"),
    ],
)
def test_a_file_reads_the_same_however_it_was_typed_or_saved(text, encoding):
    Path("clauses.txt").write_bytes(text.encode(encoding))
    code_page = None if encoding.startswith("utf") else encoding
    assert ClauseSet.from_file("clauses.txt", encoding=code_page) == ClauseSet.parse(FORMAT_1)


@pytest.mark.parametrize(
    ("line", "column", "message"),
    [
        ("cat => fury", 8, "unknown predicate 'fury'. Did you mean 'furry'?"),
        ("cta => furry", 1, "unknown predicate or class 'cta'. Did you mean 'cat'?"),
        ("wet => furry", 1, "names no class"),
        ("cat => whale", 8, "two classes, 'cat' and 'whale'"),
        ("cat or whale => wet", 8, "two classes"),
        ("cat and wet => furry", 1, "must stand alone"),
        ("wet => not cat", 8, "cannot be negated"),
        ("cat => furry and wet or wet", 22, "cannot mix"),
        ("cat => has fins", 12, "double quotes"),
        ("cat => furry and", 17, "found the end of the line"),
        ("cat furry", 5, "=> or <=>"),
        ("cat -> furry", 6, "The arrows are"),
        ("cat => (furry)", 8, "no parentheses"),
        ("cat => furry & wet", 14, "Write 'and'"),
        ('cat => "has fins', 8, "never closed"),
        ("cat => furry [0]", 15, "above 0"),
        ("cat => furry [-1]", 15, "above 0"),
        ("cat => furry [nan]", 15, "above 0"),
        ("cat => furry [1,5]", 16, "decimals take a point"),
        ("cat => wet [w = 3]", 17, "'w' is 2 above"),
        ("cost: lag", 7, "Did you mean 'log'?"),
        ("costs: log", 1, "unknown setting"),
    ],
)
def test_a_mistake_is_named_by_line_and_column(line, column, message):
    with pytest.raises(ClauseError, match=f"^line 2, column {column}: .*{re.escape(message)}"):
        ClauseSet.parse(f"whale => wet [w = 2]\n{line}", **NAMES)


def test_all_mistakes_are_listed_with_the_files_name():
    Path("bad.txt").write_text("cat => fury\ncat => furry\ncat -> wet\n")
    with pytest.raises(ClauseError, match=r"^bad.txt, line 1, .*\nbad.txt, line 3, "):
        ClauseSet.from_file("bad.txt", **NAMES)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"text": "# nothing"}, "no clauses"),
        ({"text": Path("clauses.txt")}, "from_file"),
        ({"text": "classes: whale, cat\ncat => furry"}, "differ from those"),
        ({"classes": None}, "classes are unknown"),
        ({"classes": ["cat"]}, "at least two"),
        ({"classes": {"cat", "whale"}}, "in order"),
        ({"classes": ["cat", 1]}, "name as text"),
        ({"predicates": ["furry", "furry"]}, "2 times"),
        ({"predicates": ["furry", "cat"]}, "both a class and a predicate"),
        ({"conjunction": "min"}, "conjunction cannot be"),
    ],
)
def test_unfit_arguments_are_named(change, message):
    with pytest.raises(ClauseError, match=message):
        ClauseSet.parse(**{"text": "cat => furry", **NAMES, **change})


def test_weights_are_replaced_and_sets_joined():
    clauses = ClauseSet.parse(FORMAT_1).replace(weights=[1, 2, 3], conjunction="mean", cost="linear")
    assert [one.weight for one in clauses.statements] == [1, 2, 2, 3]
    joined = clauses + EXAMPLE
    assert (len(joined), joined.predicates[:5]) == (11, (*clauses.predicates, "looks_like_cat"))
    with pytest.raises(ClauseError, match="3 weights, and you gave 1"):
        clauses.replace(weights=[1])
    with pytest.raises(ClauseError, match="differ in conjunction or cost"):
        _ = EXAMPLE + EXAMPLE.replace(cost="log")
    with pytest.raises(ClauseError, match="class 'dog'"):
        _ = EXAMPLE + ClauseSet.parse("cat => furry", ["cat", "whale", "dog"], ["furry"])
