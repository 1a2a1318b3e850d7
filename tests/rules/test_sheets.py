"""Rule files of format 2."""

import json
import math
from datetime import date
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lightning_dfdl import DFDLError, DFDLWarning, Rule, RuleSet
from lightning_dfdl.rules import (
    Always,
    AnyOf,
    AtLeast,
    AtMost,
    Between,
    Compare,
    Contains,
    Decreasing,
    DrawFrom,
    Equals,
    Implies,
    Increasing,
    InsertWord,
    Missing,
    Never,
    NotTogether,
    OneOf,
    Regex,
    Satisfy,
    SetField,
    SwapWithin,
    Unchanged,
)
from lightning_dfdl.rules.files import read_rules, sentence, write_upgraded
from tests.rules import test_files as format_1
from tests.rules.conditions import conditions, in_python, records
from tests.rules.test_files import SUFFIXES, saved, solid, text, workbook

LABELS = ["approve", "decline"]
SHEET = [
    ["name", "when", "unless", "then", "level", "target", "counterfactual", "source"],
    ["minors", "age < 18", "", "never approve", "must", "", "", "Act 4.1"],
    ["overdraft", "checking = overdrawn and duration >= 36", "guarantor = yes", "decline", "", "", "", ""],
    ["thin cover", "amount > 20 * savings or savings is empty", "", "decline at least 30%", "", "", "", ""],
    ["tenants", "housing not in own, mortgage", "", "decline 70%, approve 30%", "hint", "", "", ""],
    ["long loans", "", "", "decline increases with duration", "", "99%", "", ""],
    ["fairness", "", "", "unchanged within 1%", "must", "", "set sex: F, M", ""],
]
MINOR = Between(high=18.0, field="age", include_high=False)
OVERDRAWN = Equals("overdrawn", "checking") & Between(36.0, field="duration") & ~Equals("yes", "guarantor")
THIN = Compare("amount", ">", "savings", 20) | Missing("savings")
IN_PYTHON = RuleSet(
    [
        Rule("minors", MINOR, Never("approve"), Satisfy(MINOR), level="must"),
        Rule("overdraft", OVERDRAWN, "decline", Satisfy(OVERDRAWN)),
        Rule("thin cover", THIN, AtLeast("decline", 0.3), Satisfy(THIN)),
        Rule("tenants", ~OneOf(["own", "mortgage"], "housing"), {"decline": 0.7, "approve": 0.3}, level="hint"),
        Rule("long loans", Always(), Increasing("decline", "duration"), target=0.99),
        Rule("fairness", Always(), Unchanged(within=0.01), SetField("sex", choices=["F", "M"]), level="must"),
    ],
    LABELS,
)
quick = settings(max_examples=120, suppress_health_check=list(HealthCheck))


def one(labels=LABELS, options=None, **cells):
    cells = {"when": "", "then": "decline", **cells}
    return RuleSet.from_file(saved([list(cells), list(cells.values())]), labels, **options or {})[0]


def problem(*arguments, **cells):
    with pytest.raises(DFDLError) as caught:
        one(*arguments, **cells)
    return str(caught.value)


AS_PEOPLE_SAVE = {
    "clean": lambda: saved(SHEET),
    "semicolons, a title, capitals": lambda: saved(
        [["Lending rules"], [], *([row[0], *(cell.replace(" and ", " AND ") for cell in row[1:])] for row in SHEET)],
        delimiter=";",
    ),
    "workbook": lambda: workbook([[0.99 if cell == "99%" else cell for cell in row] for row in SHEET]),
    "JSON without a version": lambda: text(
        json.dumps([dict(zip(SHEET[0], row, strict=True)) for row in SHEET[1:]]), "rules.json"
    ),
    "YAML": lambda: text(
        """
version: 2
rules:
- {name: minors, when: age<18, then: Never Approve, level: MUST}
- {name: overdraft, when: [checking == 'overdrawn', duration ≥ 36], unless: guarantor = “yes”, then: decline}
- {name: thin cover, when: amount > savings * 20 or savings is empty, then: decline at least 0.3}
- {name: tenants, when: 'housing not in [own, mortgage]', then: {decline: 70 %, approve: 0.3}, level: hint}
- {name: long loans, when: always, then: decline increases with duration, target: 0.99}
- {name: fairness, then: unchanged within 1%, level: must, counterfactual: 'set sex = F; M'}
""",
        "rules.yaml",
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", AS_PEOPLE_SAVE)
def test_a_lenders_sheet_says_what_its_python_says(name):
    rules = RuleSet.from_file(AS_PEOPLE_SAVE[name](), LABELS)
    assert [(r.when, r.then, r.counterfactual) for r in rules] == [
        (r.when, r.then, r.counterfactual) for r in IN_PYTHON
    ]
    assert rules.fingerprint == IN_PYTHON.fingerprint


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_stored_samples_open(suffix):
    stored = Path(__file__).parents[1] / "api" / "stored" / f"rules-2{suffix}"
    assert RuleSet.from_file(stored, LABELS).fingerprint == IN_PYTHON.fingerprint == "7b33333e97f8c75a"


def test_it_is_written_back_as_it_was_typed():
    RuleSet.from_file(saved(SHEET), LABELS).to_file("again.tsv")
    lines = Path("again.tsv").read_text(encoding="utf-8-sig").replace('"', "").splitlines()
    assert [line.split("\t") for line in lines] == SHEET


def test_each_rule_is_read_back_as_a_sentence():
    assert [sentence(rule) for rule in IN_PYTHON] == [
        "If age is under 18, the answer must never be approve.",
        "If checking is overdrawn and duration is at least 36, unless guarantor is yes, the answer should be decline.",
        "If amount is over 20 times savings or savings is empty, the chance of decline should be at least 30%.",
        "As a rule of thumb, if housing is none of own, mortgage, the answers should be shared out as decline 70%, "
        "approve 30%.",
        "On every row, the chance of decline should not fall by more than 1% as duration grows. "
        "Training aims at 99% of the rows.",
        "On every row, the answer must stay the same, to within 1%.",
    ]


@quick
@given(conditions, conditions, st.lists(records, min_size=8, max_size=8), st.sampled_from(SUFFIXES))
def test_a_condition_means_what_python_makes_of_it_and_survives_each_format(when, unless, rows, suffix):
    rules = RuleSet([one(when=when.cell, unless=unless.cell)], LABELS)
    rules.to_file(f"again{suffix}")
    again = RuleSet.from_file(f"again{suffix}", LABELS)
    expected = [[in_python(when, row) and not in_python(unless, row)] for row in rows]
    assert list(map(rules.match, rows)) == list(map(again.match, rows)) == expected
    assert again[0].counterfactual is None or again[0].counterfactual.when == again[0].when


names = solid | st.sampled_from(
    ["it", "in", "never", "3", "1e3", "inf", "within", "2024-03-31", "5%", "it's", "\u2018a\u2019"]
)
fields = st.none() | st.integers(-2, 3) | names
leaves = st.one_of(
    format_1.matchers,
    st.builds(Missing, fields),
    st.builds(OneOf, st.lists(names, min_size=1, max_size=2), fields),
    st.builds(
        Compare, fields, st.sampled_from(["<", ">=", "==", "!="]), st.integers(0, 2) | names, st.sampled_from([1, -0.5])
    ),
    st.builds(
        Between, st.just(date(2024, 1, 1)), st.sampled_from([date(2024, 3, 31), math.inf]), fields, st.booleans()
    ),
    st.just(Always()),
)
whens = st.recursive(
    leaves,
    lambda m: st.builds(lambda a, b: a & b, m, m) | st.builds(lambda a, b: a | b, m, m) | m.map(lambda a: ~a),
    max_leaves=4,
)
generators = (
    format_1.generators | st.builds(InsertWord, format_1.some, fields, within=st.just(3)) | st.just(Satisfy(THIN))
)


@quick
@given(st.lists(names, min_size=3, max_size=3, unique=True), whens, generators, st.data(), st.sampled_from(SUFFIXES))
def test_any_rule_of_built_ins_survives_any_format(labels, when, generator, data, suffix):
    a, b, c = labels
    free = [a, AnyOf(a, b), [Never(b), a], AtLeast(a, 0.999), [AtMost(b, 1 / 3), c], Implies([a, b], c), Unchanged()]
    free += [[a, Implies(a, [b, c]), NotTogether(a, b, c), b], [{a: 0.333, b: 0.333, c: 0.333}, {a: 0.5, b: 0.5}]]
    swept = [Increasing(a, data.draw(st.integers(0, 3) | names)), Decreasing(b, "x", over=(-1, 1e6), within=0)]
    then = data.draw(st.sampled_from(free + (swept if generator is None else [Unchanged(0.025), Decreasing(c)])))
    level = data.draw(st.sampled_from([{"level": "hint"}, {"level": "must"}, {"target": 0.9}]))
    soft = isinstance(then, list) and isinstance(then[0], dict)
    rule = Rule("r", when, then, generator, **({"level": "hint"} if soft else level))
    rules = RuleSet([rule], labels, multilabel=True)
    rules.to_file(f"rules{suffix}")
    again = RuleSet.from_file(f"rules{suffix}", labels, multilabel=True)
    assert (again[0].when, again[0].counterfactual) == (when, generator)
    assert again.fingerprint == rules.fingerprint


@quick
@given(format_1.matchers, format_1.generators, st.sampled_from(SUFFIXES), st.data())
def test_an_upgrade_keeps_the_fingerprint(when, generator, suffix, data):
    then = data.draw(st.sampled_from(["a b", {"a b": 0.333, "or": 0.333, "c": 0.333}, [Never("or"), Unchanged()]]))
    old = RuleSet([Rule("r", when, then, generator)], labels := ["a b", "or", "c"])
    write_upgraded(f"new{suffix}", list(old))
    new = read_rules(f"new{suffix}", labels, {}, multilabel=False)
    assert (new.version, new.problems) == (2, [])
    assert RuleSet(new.rules, labels).fingerprint == old.fingerprint


@pytest.mark.parametrize(
    ("cell", "matcher"),
    [
        ("state in CA, OR, IN", OneOf(["CA", "OR", "IN"], "state")),
        ("stage in 1,2,3", OneOf(["1", "2", "3"], "stage")),
        ("code = 003.0", Equals("003.0", "code")),
        ("rate <= 12,5%", Between(high=0.125, field="rate")),
        ("65 < age", Between(65, field="age", include_low=False)),
        ("0 >= 1.5", Between(1.5, field=0)),
        ("opened > 2024-03-31", Between(date(2024, 4, 1), field="opened")),
        ("opened = 2024-03-31", Between(date(2024, 3, 31), date(2024, 3, 31), "opened")),
        ("text contains don't\uff0c免费", Contains(["don't", "免费"], "text")),
        (r'it matches "say ""\w+"""', Regex(r'say "\w+"')),
        ("2nd_loan <> no", ~Equals("no", "2nd_loan")),
    ],
)
def test_conditions_as_people_type_them(cell, matcher):
    assert one(when=cell).when == matcher


@pytest.mark.parametrize(
    ("cell", "then"),
    [
        ("Vitamin D", "vitamin D"),
        ("never vitamin D", Never("vitamin D")),
        ("kinase implies enzyme", Implies("kinase", "enzyme")),
        ('never kinase with "vitamin D"', NotTogether("kinase", "vitamin D")),
        ("kinase at most 99.9% and never enzyme", [AtMost("kinase", 0.999), Never("enzyme")]),
        ("enzyme decreases with pH from 2 to 7 within 5%", Decreasing("enzyme", "pH", over=(2, 7), within=0.05)),
    ],
)
def test_consequences(cell, then):
    assert one(["kinase", "enzyme", "vitamin D"], {"multilabel": True}, then=cell).then == then


def test_a_regression_needs_no_bins():
    rule = one(["dose"], when="age < 12", then="dose at most 40")
    assert sentence(rule, regression=True) == "If age is under 12, dose should be at most 40."


def test_text_is_the_record_where_that_is_a_text():
    rule = one(when="text contains prize", counterfactual="insert")
    assert rule.when("a prize") and rule.when({"text": "a prize"})
    assert rule.counterfactual("", np.random.default_rng(0)) == "prize"


@pytest.mark.parametrize(
    ("cells", "generator"),
    [
        ({"when": "age < 18"}, Satisfy(MINOR)),
        ({"when": "age < 18", "counterfactual": "Resample"}, None),
        ({"when": "age < 18", "level": "hint"}, None),
        ({"when": "age < 18", "level": "hint", "counterfactual": "satisfy"}, Satisfy(MINOR)),
        ({"when": "age < 18", "then": "decline increases with debt"}, None),
        ({"when": "age < 18", "counterfactual": "set: 17"}, SetField("age", "17")),
        ({"when": "age < 18 and text contains loan"}, None),
        ({"when": "age < 18 and text contains loan", "counterfactual": "insert"}, InsertWord("loan", "text")),
        ({"when": "sex in F, M", "then": "unchanged", "counterfactual": "swap"}, SwapWithin([["F", "M"]], "sex")),
    ],
)
def test_counterfactuals(cells, generator):
    assert one(**cells).counterfactual == generator


@pytest.mark.parametrize(
    ("column", "cell", "word", "message"),
    [
        ("when", "age betwen 1 and 2", "betwen", "Did you mean 'between'?"),
        ("when", "age < 18 adn debt > 0", "adn", "Did you mean 'and'?"),
        ("when", "age < 18years", "18years", "not a number"),
        ("when", "age < 18 years", "years", "count days or weeks"),
        ("when", "stage = 1,2", "1,2", "one number or two"),
        ("then", "not approve", "approve", "write `never`"),
        ("when", "age => 18", "=>", "Did you mean '>='"),
        ("when", "age > 18 and < 65", "<", "Expected"),
        ("when", "home owner = yes", "owner", "double quotes around a name"),
        ("when", "income > 50,000 or a = b", "50,000", "could be 50000 or 50.000"),
        ("when", "income in 1, 50,000", "50,000", "one number or a list"),
        ("when", "opened > 01/02/2024 or a = b", "01/02/2024", "year first"),
        ("when", "savings = empty", "empty", "Write `is empty`"),
        ("when", "age between 65 and 18", "18", "lower bound first"),
        ("when", 'text contains "free gift', '"', "no partner"),
        ("when", 'text matches "("', '"("', "not valid"),
        ("when", "__import__('os').system('x')", "(", "cannot stand here"),
        ("unless", "(a = b", "", "ends too soon"),
        ("then", "never aprove or decline", "aprove", "Did you mean 'approve'?"),
        ("then", "decline increses with age", "increses", "Did you mean 'increases'?"),
        ("then", "decline 70%, approve 20%", "20%", "sum to 0.9"),
        ("then", "approve, decline", "decline", "read in two ways"),
        ("then", "never approve and decline", "decline", "read in several ways"),
        ("then", "approve and decline implies approve", "approve", "read in two ways"),
    ],
)
def test_a_mistake_is_pointed_at(column, cell, word, message):
    _, said, shown, marks = problem(**{column: cell}).split("\n")
    assert f"2 ({column}): " in said and message in said
    assert shown.strip() == cell and shown[marks.index("^") : len(marks)] == word


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"when": "a = b", "then": ""}, "(then): It is empty"),
        ({"then": "decline at least 30"}, "Write 30% as 0.3"),
        ({"then": "approve implies decline"}, "multilabel"),
        ({"then": "unchanged"}, "Say what must not change the answer"),
        ({"then": "decline increases"}, "give a direction its field"),
        ({"then": "decline 70%, approve 30%", "level": "must"}, "(level): No single row"),
        ({"level": "shuold"}, "Did you mean 'should'?"),
        ({"target": "99"}, "Did you mean 99%?"),
        ({"target": "99%", "level": "hint"}, "(target): A hint"),
        ({"when": "a = 1 and b = 1", "counterfactual": "set: 1"}, "Name the one to change"),
        ({"counterfactual": "set age: 17 and sex: F"}, "satisfy: age = 17"),
        ({"unles": "a = b"}, "Did you mean 'unless'?"),
        ({"when": "a = " + "b" * 9997}, "limit of 10,000 characters"),
        ({"when": "(" * 51 + "a = b" + ")" * 51}, "deeper than the limit of 50"),
        ({"when": "not " * 2000 + "a = b"}, "deeper than the limit of 50"),
    ],
)
def test_other_mistakes_and_limits(cells, message):
    assert message in (said := problem(**cells)) and len(said) < 500


@pytest.mark.parametrize("cell", ["not (a=1 or a=2 and " * 50 + "a=3" + ")" * 50, " or ".join(["a=1"] * 1400)])
def test_a_cell_at_the_limits_works(cell):
    rules = RuleSet([one(when=cell)], LABELS)
    assert rules.match({"a": 1}) == [cell[0] == "a"] and len(rules.fingerprint) == 16


def test_two_rows_may_not_share_a_name():
    with pytest.raises(DFDLError, match=r"A3 \(name\): Row 2 has this name too"):
        RuleSet.from_file(text("name,when,then\nr,a = 1,decline\nr,a = 2,decline"), LABELS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("match,value,then,unless\nin,a,decline,b = 1", "'unless' is only a note"),
        ("match,value,then,Only if\nin,a,decline,b = 1", "'Only if' is only a note"),
        ("when,then,probability\na = 1,decline,0.5", "'probability' is kept as a note"),
        ("name,when,then\nr,a = 1,decline\n,,never approve", "it applies to every row"),
    ],
)
def test_what_looks_like_part_of_a_rule_is_questioned(content, message):
    with pytest.warns(DFDLWarning, match=message):
        RuleSet.from_file(text(content), LABELS)


@pytest.mark.parametrize(
    "rule",
    [
        Rule("mine", MINOR & bool, "decline"),
        Rule("mine", MINOR, "decline", DrawFrom([1])),
        Rule("mine", Regex("a" * 11_000), "decline", level="must"),
    ],
)
def test_what_no_sheet_can_hold_is_refused_by_name(rule):
    with pytest.raises(DFDLError, match="Rule 'mine' cannot be written"):
        RuleSet([rule], LABELS).to_file("rules.csv")


PIECES = (
    "a b it 0 1.5 1,000 30% -inf 1e999 2024-03-31 \" ' ( ) , ; : * < >= = != and or not in is empty between to with"
)
PIECES += " contains matches always never approve decline unchanged within at least increases from implies set satisfy"
soup = st.lists(st.sampled_from(PIECES.split()) | st.text(max_size=2), max_size=8).map(" ".join)


@quick
@given(st.fixed_dictionaries({}, optional=dict.fromkeys(["when", "then", "counterfactual"], soup)))
def test_any_cell_gives_a_rule_or_our_error(cells):
    path = text(json.dumps({"version": 2, "rules": [{"then": "decline", **cells}]}), "rules.json")
    try:
        assert sentence(RuleSet.from_file(path, LABELS)[0]).endswith(".")
    except DFDLError as error:
        assert "entry 1" in str(error) or "no rules" in str(error)
