import pickle
import re
from collections import namedtuple
from datetime import date, datetime
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_dfdl import DFDLError, Guard, Rule, RuleSet
from lightning_dfdl.rules import Always, Between, Compare, Contains, Equals, Missing, OneOf, Prefix, Regex


@pytest.mark.parametrize(
    ("matcher", "yes", "no"),
    [
        (Contains("prize"), ["A PRIZE!", "prize-winning", ["x", "prize"]], ["surprize", "prizes", "", None]),
        (Contains(["free gift", "c++"]), ["Free\n gift", "I use C++."], ["free gifts", "abc++"]),
        (Contains("Straße"), ["STRASSE"], ["strasser"]),
        (Contains("café"), ["cafe\u0301"], ["cafe"]),
        (Contains(["免费", "ฟรี", "コーヒー"]), ["点击领取免费礼品", "ของขวัญฟรีวันนี้", "冷たいコーヒーを"], ["免除费用"]),
        (Contains("iPhone"), ["领取iPhone手机", "\uff49\uff30\uff48\uff4f\uff4e\uff45"], ["领取iPhones手机"]),
        (Contains(["indirim", "s\u0131n\u0131r"]), ["\u0130ndirim var", "INDIRIM", "SINIR"], ["sinir"]),
        (
            Contains("prize\u200b"),
            ["\u2764\ufe0fprize", "1\ufe0f\u20e3prize", "pri\u00adze", "a\u200bprize"],
            ["pri ze"],
        ),
        (Contains(["don't", "won\u2019t"]), ["don\u2019t", "won't"], ["dont", "don t"]),
        (Always(), [None, {}], []),
        (Missing(None), [None, np.nan, pd.NA, pd.NaT, " ", [], torch.tensor(np.nan)], [0, False, "none", [None, 1]]),
        (Compare(0, ">", 1, 20), [(41, 2), ("41", 2), ([1, 41], 2)], [(40, 2), (None, 2), (41, np.nan), (41, "")]),
        (Compare(0, "!=", 1), [("DE", "FR"), (1, 2)], [("DE", "DE"), ("4.0", 4), ("DE", ""), (1, np.nan)]),
        (Compare(0, "<", 1), [("2024-02-09", date(2024, 10, 1))], [(pd.Timestamp("2025"), "2024-10-01"), (pd.NaT, 1)]),
        (Between(65, include_low=False), [65.001, np.float32(65.001)], [65, np.float32(65), torch.tensor(65.0)]),
        (
            Between(date(2024, 1, 1), date(2024, 3, 31)),
            [
                "2024-01-01",
                datetime(2024, 3, 31, 23),
                np.datetime64("2024-02-01", "ns"),
                pd.Timestamp("2024", tz="UTC"),
            ],
            ["2023-12-31 23:59", date(2024, 4, 1), pd.NaT, ""],
        ),
        (Equals("2024-03-31"), [date(2024, 3, 31), pd.Timestamp("2024-03-31"), "2024-03-31 00:00:00"], ["2024-03-30"]),
        (Regex(r"check.*out"), ["check it out"], ["Check it out", float("nan")]),
        (Equals("250.00"), ["250.00", 250, np.float32(250)], ["250", "250.0"]),
        (Equals("003.0"), ["003.0"], ["3.0"]),
        (Equals(0.1), [0.1, torch.tensor(0.1)], [0.11]),
        (Equals("true"), [True, "true", "TRUE"], [False]),
        (OneOf(["NA", 7]), ["NA", "7", 7.0, {"a", "NA"}, " na"], [None, pd.NA, "n/a", []]),
        (Prefix(["250", "E11"]), ["25000", ["4019", "E119"], 25001, "e11"], ["1250", "E1"]),
        (Between(18, 65), [18, 65, "40", torch.tensor(20.0), [1, 30]], [17.9, 66, "", "NA", None]),
        (Between(37.8, 40.3), [torch.tensor(37.8), np.float32(40.3)], [torch.tensor(37.79)]),
        (Between(0, 1, include_high=False), [0], [1]),
        (Contains("a") & ~Contains("b"), ["a c"], ["a b", "c"]),
        (Contains("a") | str.isupper, ["a", "B"], ["b"]),
        (str.isupper & Contains("a"), ["A"], ["a"]),
    ],
)
def test_matchers(matcher, yes, no):
    rules = pickle.loads(pickle.dumps(RuleSet([Rule("r", matcher, "x")], ["x", "y"])))
    for record, expected in [*((record, True) for record in yes), *((record, False) for record in no)]:
        assert matcher(record) is expected, record
        assert rules.match(record) == [expected], record


@pytest.mark.parametrize(
    "record", [{"age": 70}, pd.Series({"age": 70}), SimpleNamespace(age=70), namedtuple("Row", "age")(70)]
)
def test_fields_by_key_and_attribute(record):
    assert Between(low=65, field="age")(record)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: Between(0, 1, "agee")({"age": 1}), "Did you mean 'age'"),
        (lambda: Between(0, 1)("ten"), "Expected a number"),
        (lambda: Between(2, 1), "lower bound first"),
        (lambda: Between(date(2024, 1, 1))("01/02/2024"), "year first"),
        (lambda: Between(date(2024, 1, 1), 5), "Expected a date"),
        (lambda: Compare("a", "=>", "b"), "no comparison"),
        (lambda: Compare("a", ">", 0.5), "use Between"),
        (lambda: Compare(0, ">", 1)(("a", "b")), "Expected a number"),
        (lambda: Contains([]), "empty"),
        (lambda: Contains([" "]), "not blank"),
        (lambda: Contains("a")({"text": "a"}), "several fields"),
        (lambda: Prefix("250")(250.1), "Read codes as text"),
        (lambda: Regex("("), "not valid"),
        (lambda: Regex("((a{999}){999}){999}"), "smaller repeat counts"),
        (lambda: Contains("a") and Contains("b"), "Combine matchers with &"),
    ],
)
def test_mistakes(use, message):
    with pytest.raises(DFDLError, match=message):
        use()


def test_a_regex_that_backtracks_without_end_names_its_rule():
    with pytest.raises(DFDLError, match=r"rule 'slow'.*took over 1 s"):
        RuleSet([Rule("slow", Regex("^(a|aa)+$"), "x")], ["x", "y"]).match("a" * 80 + "!")


words = st.text("abAB", min_size=1, max_size=2)
named = words.map(str.lower)  # rules that named both "a" and "A" would read their column in another way together
texts = st.text("abAB -.", max_size=8)
leaves = st.one_of(
    st.builds(kind, st.lists(value, min_size=1, max_size=2), st.sampled_from(["text", "codes"]))
    for kind, value in ((Contains, texts.filter(str.strip)), (OneOf, named), (Prefix, named))
)
matchers = st.recursive(
    leaves,
    lambda m: st.builds(lambda a, b: a & b, m, m) | st.builds(lambda a, b: a | b, m, m) | m.map(lambda a: ~a),
    max_leaves=3,
)


@given(st.lists(matchers, min_size=1, max_size=6), st.lists(st.tuples(texts, st.lists(words)), min_size=5, max_size=5))
def test_the_index_finds_what_trying_every_rule_finds(whens, records):
    rules = RuleSet([Rule(str(n), when, "x") for n, when in enumerate(whens)], ["x", "y"])
    for text, codes in records:
        record = {"text": text, "codes": codes}
        assert rules.match(record) == [when(record) for when in whens]


@given(words, texts)
def test_contains_agrees_with_word_boundaries(word, text):
    assert Contains(word)(text) == bool(re.search(rf"\b{word}\b", text, re.IGNORECASE))


@pytest.mark.parametrize(("value", "cells"), [("yes", "YN"), (False, "n"), ("Y", ["yes", "no"]), ("N", ["False"])])
def test_a_flag_in_another_spelling_is_not_quietly_missed(value, cells):
    rules = RuleSet([Rule("smokes", Equals(value, "smoker"), "b", level="must")], ["a", "b"])
    with pytest.raises(DFDLError, match="column's own values"):
        Guard(rules).apply([[2.0, 0.0]] * len(cells), {"smoker": list(cells)})
    assert OneOf(["yes", "Y"], "smoker")({"smoker": "Y"})
    assert not Equals("NO", "wind")({"wind": "S"})
