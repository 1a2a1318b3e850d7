import csv
import datetime
import json
import math
import zipfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lightning_dfdl import AnyOf, DFDLError, DFDLWarning, Never, Rule, RuleSet, Unchanged
from lightning_dfdl.rules import (
    Between,
    Contains,
    Equals,
    InsertWord,
    OneOf,
    Perturb,
    Prefix,
    Regex,
    SetField,
    SwapWithin,
)

LABELS = ["none", "insulin", "metformin"]
SUFFIXES = [".csv", ".tsv", ".xlsx", ".yaml", ".json"]
ROWS = [
    ["name", "field", "match", "value", "then", "probability", "counterfactual", "source", "owner"],
    ["diabète", "icd", "equals", "250.00", "metformin", "0.8", "set", "Guide §2", "ward 3"],
    ["diabète", "icd", "equals", "250.00", "insulin", "0.2", "set", "Guide §3", ""],
    ["salmonella", "icd", "in", "003.0, NA", "never insulin", "", "swap", "", ""],
    ["dose", "mg", "between", "0.5 to 2.5", "insulin or metformin", "", "perturb: 0.1", "", ""],
    ["fair", "", "contains", "he, she", "unchanged", "", "swap", "", ""],
]
EXPECTED = RuleSet(
    [
        Rule("diabète", Equals("250.00", "icd"), {"metformin": 0.8, "insulin": 0.2}, SetField("icd", "250.00")),
        Rule("salmonella", OneOf(["003.0", "NA"], "icd"), Never("insulin"), SwapWithin([["003.0", "NA"]], "icd")),
        Rule("dose", Between(0.5, 2.5, "mg"), AnyOf("insulin", "metformin"), Perturb(0.1, "mg")),
        Rule("fair", Contains(["he", "she"]), Unchanged(), SwapWithin([["he", "she"]])),
    ],
    LABELS,
)


def saved(rows=ROWS, name="rules.csv", encoding="utf-8", **dialect):
    with Path(name).open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return name


def workbook(rows=ROWS, merge=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append([None if cell == "" else cell for cell in row])
    for cells in merge:
        book.active.merge_cells(cells)
    book.save("rules.xlsx")
    return "rules.xlsx"


def text(content, name="rules.csv"):
    Path(name).write_text(content, encoding="utf-8")
    return name


def replaced(changes):
    return [[changes.get(cell, cell) for cell in row] for row in ROWS]


COMMAS = {"250.00": "250,00", "0.8": "0,8", "0.2": "0,2", "0.5 to 2.5": "0,5 - 2,5", "perturb: 0.1": "perturb: 0,1"}
AS_PEOPLE_SAVE = {
    "clean": saved,
    "byte-order mark": lambda: saved(encoding="utf-8-sig"),
    "UTF-16": lambda: saved(name="rules.txt", encoding="utf-16", delimiter="\t"),
    "UTF-16 without a mark": lambda: saved(encoding="utf-16-le"),
    "accents saved apart in one row": lambda: saved([*ROWS[:2], ["diabe\u0300te", *ROWS[2][1:]], *ROWS[3:]]),
    "old Mac line ends": lambda: saved(lineterminator="\r"),
    "semicolons and decimal commas": lambda: saved(replaced(COMMAS), delimiter=";"),
    "percentages": lambda: saved(replaced({"0.8": "80%", "0.2": "20 %"})),
    "other letter case": lambda: saved(
        [[f" {name.upper()} " for name in ROWS[0]], *replaced({"equals": "Equals", "insulin": "Insulin"})[1:]]
    ),
    "a title": lambda: saved([["Rules, as agreed; version 2"], [], *ROWS]),
    "empty rows": lambda: saved([ROWS[0], [], ROWS[1], [""] * 9, *ROWS[2:], []]),
    "merged cells, exported": lambda: saved([*ROWS[:2], [""] * 4 + ROWS[2][4:], *ROWS[3:]]),
    "a merged name, exported": lambda: saved([*ROWS[:2], ["", *ROWS[2][1:]], *ROWS[3:]]),
    "workbook": lambda: workbook(replaced({"0.8": 0.8, "0.2": 0.2})),
    "workbook with a title and merged cells": lambda: workbook(
        [["Rules"], [], *ROWS], merge=["A1:I1", "A4:A5", "D4:D5"]
    ),
    "YAML": lambda: text(
        """
- {name: diabète, field: icd, match: equals, value: 250.00, then: {metformin: 80%, insulin: 0.2}, counterfactual: set}
- &swap {name: salmonella, field: icd, match: in, value: [003.0, NA], then: never insulin, counterfactual: swap}
- {name: dose, field: mg, match: between, value: [0.5, 2.5], then: insulin or metformin, counterfactual: 'perturb: 0.1'}
- {<<: *swap, name: fair, field: ~, match: contains, value: 'he, she', then: unchanged}
""",
        "rules.yaml",
    ),
    "JSON": lambda: text(
        json.dumps([dict(zip(ROWS[0], row, strict=True)) for row in ROWS[1:]]).replace('"250.00"', "250.00"),
        "rules.json",
    ),
}


@pytest.mark.parametrize("name", AS_PEOPLE_SAVE)
def test_files_as_people_save_them(name):
    rules = RuleSet.from_file(AS_PEOPLE_SAVE[name](), labels=LABELS)
    assert [(r.name, r.when, r.then, r.counterfactual) for r in rules] == [
        (r.name, r.when, r.then, r.counterfactual) for r in EXPECTED
    ]
    assert rules.fingerprint == EXPECTED.fingerprint


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_written_back_without_loss(suffix):
    RuleSet.from_file(saved(), LABELS).to_file(f"copy{suffix}")
    rules = RuleSet.from_file(f"copy{suffix}", LABELS)
    assert (rules[0].source, rules[0].notes) == ("Guide §2; Guide §3", {"owner": "ward 3"})
    assert rules.fingerprint == EXPECTED.fingerprint


@pytest.mark.parametrize("encoding", ["cp1252", "mac_roman", "gb18030"])
def test_a_code_page_is_refused_until_it_is_named(encoding):
    with pytest.raises(DFDLError, match=r"CSV UTF-8.*encoding= or --encoding"):
        RuleSet.from_file(saved(encoding=encoding), LABELS)
    assert RuleSet.from_file("rules.csv", LABELS, encoding=encoding).fingerprint == EXPECTED.fingerprint


awkward = st.lists(
    st.sampled_from([*"ab1,;|/:=\"'-+@ \n\t\\é#", " or ", " and ", "never ", "_x000D_", "null"]), min_size=1, max_size=4
).map("".join)
solid = awkward.filter(str.strip)
trimmed = solid.map(str.strip)
fields = st.none() | st.integers(0, 3) | solid
some = st.lists(solid, min_size=1, max_size=3, unique=True)
numbers = st.floats(-1e6, 1e6) | st.sampled_from([-math.inf, math.inf])
matchers = st.one_of(
    *(st.builds(kind, some, fields) for kind in (Contains, OneOf, Prefix)),
    st.builds(Equals, solid, fields),
    st.builds(Regex, st.sampled_from([r"^a,b|\"c", r"=\d+", r"\s-"]), fields),
    st.builds(lambda ends, *rest: Between(*sorted(ends), *rest), st.tuples(numbers, numbers), fields, st.booleans()),
)
named_fields = st.integers(0, 3) | solid
generators = st.one_of(
    st.none(),
    st.builds(InsertWord, some, named_fields),
    st.builds(SetField, named_fields, choices=some),
    st.builds(
        SwapWithin, st.lists(st.lists(solid, min_size=2, max_size=3, unique=True), min_size=1, max_size=2), named_fields
    ),
    st.builds(Perturb, st.floats(0.001, 9), named_fields),
)


@settings(max_examples=150, suppress_health_check=list(HealthCheck))
@given(st.lists(solid, min_size=3, max_size=3, unique=True), st.data(), st.sampled_from(SUFFIXES))
def test_any_declarative_rule_survives_any_format(labels, data, suffix):
    a, b, c = labels
    thens = [
        a,
        {a: 0.25, b: 0.75},
        AnyOf(a, b),
        Never(b, c),
        Unchanged(),
        [Never(b), a],
        [{a: 0.5, b: 0.5}, Unchanged()],
    ]
    rule = data.draw(
        st.builds(
            Rule,
            trimmed,
            matchers,
            st.sampled_from(thens),
            generators,
            applies_to=st.sampled_from([None, "all", "matching"]),
            source=trimmed,
        )
    )
    rules = RuleSet([rule], labels)
    rules.to_file(f"rules{suffix}")
    (read,) = again = RuleSet.from_file(f"rules{suffix}", labels)
    assert (read.name, read.when, read.counterfactual, read.source) == (
        rule.name,
        rule.when,
        rule.counterfactual,
        rule.source,
    )
    assert again.fingerprint == rules.fingerprint


@pytest.mark.filterwarnings("ignore::lightning_dfdl.DFDLWarning")
@settings(max_examples=300, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(SUFFIXES), st.data())
def test_a_damaged_file_gives_rules_or_our_error(suffix, data):
    EXPECTED.to_file(path := Path(f"rules{suffix}"))
    content = path.read_bytes()
    start = len(content) * data.draw(st.integers(0, 1000)) // 1000  # a workbook's size varies with its date
    junk = data.draw(
        st.binary(max_size=3)
        | awkward.map(str.encode)
        | st.sampled_from([b"[", b"{", b"*a", b"&a", b"!!x", b"nan", b"1e999"])
    )
    path.write_bytes(content[:start] + junk + content[start + data.draw(st.integers(0, 12)) :])
    try:
        assert len(RuleSet.from_file(path, LABELS)) > 0
    except DFDLError as error:
        assert "rules." in str(error) or "Rule " in str(error)


def problems(path, labels=LABELS):
    with pytest.raises(DFDLError) as caught:
        RuleSet.from_file(path, labels)
    return str(caught.value)


def test_every_problem_is_listed_at_once_by_cell():
    changes = {
        "equals": "equal",
        "never insulin": "never insuline",
        "0.2": "0.1",
        "0.5 to 2.5": "a lot",
        "swap": "swop",
    }
    message = problems(saved([["Title"], *replaced(changes)]))
    for expected in (
        "C3 (match)",
        "Did you mean 'equals'",
        "F4 (probability)",
        "sum to 0.9",
        "E5 (then)",
        "Did you mean 'insulin'",
        "D6 (value)",
        "G7 (counterfactual)",
        "Did you mean 'swap'",
    ):
        assert expected in message


def test_codes_that_a_workbook_changed_are_reported_by_cell():
    message = problems(
        workbook(
            replaced(
                {"250.00": 250, "0.5 to 2.5": datetime.date(2026, 2, 5), "he, she": "=A1", "never insulin": "#NAME?"}
            )
        )
    )
    for expected in (
        "D2 (value): The workbook has turned this into the number 250",
        "D5 (value)",
        "date 2026-02-05",
        "D6 (value): It holds a formula",
        "E4 (then): It holds the error",
    ):
        assert expected in message


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("match,value,then\nin,a,never insulin and metformin", "can be read in two ways"),
        ("match;value;then\nin;0,5;none", "Write 0.5, or 0, 5"),
        ('match,value,then\nin,"1,000, 2,000",none', "1,000 could be one number or a list"),
        ('match,value,then,counterfactual\nin,a,none,"set: 52,500"', "Write 52500, or 52, 500"),
        ('match,value,then\nbetween,"1,500",none', "one number or a range"),
        ("match,value,then\n", "holds no rules"),
        ("match,valeu,then\nin,a,none", "no column 'value'. Did you mean 'valeu'"),
        ("match,value,then,then\nin,a,none,none", "two columns named 'then'"),
        ("match,value,then\nin,a,b,none", "row 2: It has more cells than the header"),
        ('match,value,then\nin,"a,none\nin,b,none', "row 2: a quotation mark is not closed"),
        ("match,value,then,probability\nin,a,none,80", "Did you mean 80%"),
        ('match,value,then\nbetween,"1,000 to 2,000",none', "could be 1000 or 1.000"),
        ("name,match,value,then\nr,in,a,none\nr,in,a,insulin", "sum to 2"),
        ("name,match,value,then\nr,in,a,none\nr,in,b,never insulin", "C3 (value): It differs from row 2"),
    ],
)
def test_mistakes(content, message):
    assert message in problems(text(content))


@pytest.mark.parametrize(
    ("cell", "ends"),
    [
        ("18-65", (18, 65)),
        ("-5 - -1", (-5, -1)),
        ("18..65", (18, 65)),
        ("18 and 65", (18, 65)),
        ("18, 65", (18, 65)),
        (">= 65", (65, math.inf)),
        ("65+", (65, math.inf)),
        ("<=1e-3", (-math.inf, 0.001)),
    ],
)
def test_ranges(cell, ends):
    assert RuleSet.from_file(saved([["match", "value", "then"], ["between", cell, "none"]]), LABELS)[0].when == Between(
        *ends
    )


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("免费\uff0c礼品\u3001奖", ("免费", "礼品", "奖")),
        ("جائزة\u060c هدية", ("جائزة", "هدية")),
        ("\u201cfree, now\u201d, gift", ("free, now", "gift")),
        ('"$1,000", 250,401,V45', ("$1,000", "250", "401", "V45")),
    ],
)
def test_lists_in_any_script(cell, words):
    path = saved([["match", "value", "then"], ["contains", cell, "none"]])
    assert RuleSet.from_file(path, LABELS)[0].when.words == words


def test_a_misspelt_column_is_kept_and_questioned():
    with pytest.warns(DFDLWarning, match="Did you mean 'field'"):
        assert RuleSet.from_file(text("feild,match,value,then\nx,in,a,none"), LABELS)[0].notes == {"feild": "x"}


def test_rules_without_names_stay_apart():
    rules = RuleSet.from_file(text("match,value,then\nin,a,none\nin,a,insulin"), LABELS)
    assert [(rule.name, rule.then) for rule in rules] == [("in a", "none"), ("in a (2)", "insulin")]


def packed():
    with zipfile.ZipFile(workbook(), "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("xl/padding.xml", bytes(201 * 10**6))
    return "rules.xlsx"


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: text("match,value,then\n" + "in,a,none\n" * 100_001), "limit of 100,000 rules"),
        (lambda: text(" " * (50 * 10**6 + 1)), "limit of 50 MB"),
        (packed, "unpacks to over the limit of 200 MB"),
        (lambda: text("[" * 1000, "rules.yaml"), "nests deeper"),
        (lambda: text("[" * 100_000, "rules.json"), "nests too deeply"),
        (lambda: text(LAUGHS, "rules.yaml"), "aliases stand for over the limit"),
        (lambda: text("- !!python/object/apply:open [made, w]", "rules.yaml"), "tag .* is not allowed"),
        (lambda: text('{"version": 3, "rules": []}', "rules.json"), "format version 3.*Upgrade"),
        (lambda: text("not a workbook", "rules.xlsx"), "not a readable workbook"),
        (lambda: "absent.csv", "Check the path"),
    ],
)
def test_limits_and_refusals(make, message):
    with pytest.raises(DFDLError, match=message):
        RuleSet.from_file(make(), LABELS)
    assert not Path("made").exists()


def test_users_text_is_no_formula_in_exported_sheets():
    rules = RuleSet([Rule("=1+1", Equals("-3"), "none", source="@SUM(A1)")], LABELS)
    rules.to_file("rules.xlsx")
    rules.to_file("rules.csv")
    assert {cell.data_type for cell in openpyxl.load_workbook("rules.xlsx").active[2] if cell.value} == {"s"}
    assert not any(
        cell.startswith(tuple("=+-@")) for row in csv.reader(Path("rules.csv").read_text().splitlines()) for cell in row
    )


@pytest.mark.parametrize(
    "rule", [Rule("mine", bool, "none"), Rule("mine", Contains("a"), "none", lambda record, rng: record)]
)
def test_a_rule_that_no_file_can_hold_is_refused_and_the_old_file_stays(rule):
    before = Path(saved()).read_bytes()
    with pytest.raises(DFDLError, match="Rule 'mine' cannot be written"):
        RuleSet([rule], LABELS).to_file("rules.csv")
    assert Path("rules.csv").read_bytes() == before
