"""``dfdl rules check --data`` says which rules the labels refute."""

from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("level", "outcome"), [("must", "never silence a must"), ("should", "still follows it"), ("hint", "silences it")]
)
def test_a_rule_that_the_labels_contradict_is_named_with_its_evidence(dfdl, level, outcome):
    Path("rules.csv").write_text(f"name,when,then,level\nyoung,age < 30,decline,{level}\nold,age > 60,decline,\n")
    rows = ["20,approve"] * 47 + ["25,decline"] * 3 + ["70,decline"] * 9 + ["75,"]
    Path("data.csv").write_text("\n".join(["age,label", *rows]))
    printed = dfdl("rules", "check", "rules.csv", "--data", "data.csv", "--labels", "approve,decline")
    assert "the labels refute rule 'young': 3 of 50 labels agree" in printed and outcome in printed
    assert (
        f"young {level} 50 3 0.500 " in printed
        and "refuted old should 9 9 0.500 " in printed
        and "supported" in printed
    )
    assert "2 rules, of which the labels refute 1." in printed and "no problems" not in printed
