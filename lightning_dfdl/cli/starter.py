"""What ``dfdl rules init`` writes."""

from lightning_dfdl.rules import (
    Always,
    AtLeast,
    AtMost,
    Between,
    Compare,
    Contains,
    Decreasing,
    Equals,
    Increasing,
    InsertWord,
    Missing,
    Never,
    Regex,
    Rule,
    Satisfy,
    SetField,
    Unchanged,
)

HELP = [
    ["column", "example", "meaning"],
    ["name", "minors", "Any name. It appears in logs and reports."],
    ["when", "", "Empty: the rule applies to every row."],
    ["when", "age < 18", "Also <=, >, >=, = and !=. Write dates year first: opened > 2024-03-31."],
    ["when", "age between 18 and 65", "Both ends count. For other ends write 18 <= age < 65."],
    ["when", "amount > 20 * savings", "Compares two columns."],
    ["when", "housing in own, mortgage", "One of these values. Also: not in."],
    ["when", "savings is empty", "The cell has no value. Also: is not empty."],
    ["when", 'text contains prize, "free gift"', "One of these words, whole and in any letter case."],
    ["when", "code starts with 250, E11", "The code has one of these prefixes."],
    ["when", 'text matches "https?://"', "A regular expression."],
    ["when", '(age < 25 or student = yes) and not "home owner" = yes', "Quote a name or value that has spaces."],
    ["unless", "guarantor = yes", "An exception, written as a condition is."],
    ["then", "decline", "The answer is this label. The only column that needs a value."],
    ["then", "review or decline", "It is one of these."],
    ["then", "never approve", "It is not this one."],
    ["then", "decline 70%, approve 30%", "The answers are shared out like this."],
    ["then", "decline at least 30%", "A floor on its chance, or on a predicted number. Also: at most."],
    ["then", "decline increases with duration", "Its chance never falls as that column grows. Also: decreases."],
    ["then", "decline increases with duration from 6 to 72 within 2%", "Over that range, and with that tolerance."],
    ["then", "decline increases", "Its chance never falls from a row to its counterfactual."],
    ["then", "unchanged", "The counterfactual gets the same answer as its row."],
    ["then", "unchanged within 1%", "No chance moves by more than that."],
    ["then", "kinase implies enzyme", "For a model that gives several labels: the first brings the second."],
    ["then", "never warfarin with aspirin", "For a model that gives several labels: not all of these at once."],
    ["level", "must", "Law, safety or physics. It wins over other rules."],
    ["level", "should", "What you know. Empty means this."],
    ["level", "hint", "A rule of thumb, which may be wrong."],
    ["target", "99%", "Train until the rule holds on this share of the rows."],
    ["counterfactual", "", "Empty: the columns in `when` are set so that it applies, or else rows are resampled."],
    ["counterfactual", "resample", "Use other rows that match the rule."],
    ["counterfactual", "set sex: F, M", "Set a column to one of these values."],
    ["counterfactual", "insert", "Insert one of the rule's words. Also: insert text: a, b."],
    ["counterfactual", "swap text: he, she / his, her", "Swap a word or code for another of its group."],
    ["counterfactual", "perturb dose: 0.5", "Add noise of that size."],
    ["source", "Act 4.1", "Where the rule comes from. Every report shows it."],
    ["any other", "", "Kept as a note."],
]


def starter_rules(usual: str, flagged: str) -> list[Rule]:
    """Return an example of each kind of rule for a filter of messages with these two labels."""
    prizes, official = ["prize", "free gift"], Equals("bank", "sender")
    burst = (Compare("sent_today", ">", "daily_average", 20) | Missing("daily_average")) & ~official
    old = Between(365.0, field="account_days") & Equals("0", "reports") & ~official
    return [
        Rule("our own", official, Never(flagged), Satisfy(official), level="must", source="example: a forbidden label"),
        Rule(
            "prize",
            Contains(prizes, "text") & ~official,
            flagged,
            InsertWord(prizes, "text"),
            source="example: words, with an exception",
        ),
        Rule("link", Regex("https?://", "text"), {flagged: 0.9, usual: 0.1}, level="hint", source="example: shares"),
        Rule("burst", burst, AtLeast(flagged, 0.3), Satisfy(burst), source="example: a floor"),
        Rule("regulars", old, AtMost(flagged, 0.8), Satisfy(old), source="example: a ceiling"),
        Rule("reports", Always(), Increasing(flagged, "reports"), target=0.99, source="example: a direction"),
        Rule("seniority", Always(), Decreasing(flagged, "account_days"), source="example: the other direction"),
        Rule(
            "sex",
            Always(),
            Unchanged(0.01),
            SetField("sex", choices=["F", "M"]),
            level="must",
            source="example: fairness",
        ),
    ]
