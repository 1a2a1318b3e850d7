"""Checkpoints and studies store digests of rules, so those of released built-ins may never change."""

import pytest

from lightning_dfdl.rules import (
    AnyOf,
    Between,
    Contains,
    DrawFrom,
    Equals,
    InsertWord,
    Never,
    OneOf,
    Perturb,
    Prefix,
    Regex,
    Rule,
    RuleSet,
    SetField,
    SwapWithin,
    Unchanged,
)

RELEASED = {
    "ed9c674651fad88e": Rule("r", Contains(["prize", "free gift"], "text"), "a", InsertWord("prize", "text", within=3)),
    "1a3fd17f678af9d7": Rule("r", Regex("a+b"), {"a": 0.25, "b": 0.75}, SetField("f", 3)),
    "bd96b2d6d4d8b9b1": Rule("r", Equals(4, "f"), AnyOf("a", "b"), SetField(1, choices=["F", "M"])),
    "e11050ccaa40763d": Rule("r", OneOf(["x", 2.5], 0), Never("c"), DrawFrom([1, 2])),
    "b2b9be6233dd041c": Rule("r", Prefix("250", "code"), Unchanged(), SwapWithin([["he", "she"]], "text")),
    "2cc29abd81b78a0f": Rule("r", Between(1, 2, "f", include_high=False), ["a", Unchanged()], Perturb(0.5, "f")),
    "e4f23942345b3f12": Rule("r", ~Between(low=1) & (Equals("x") | Contains("y")), "b", applies_to="all"),
}


@pytest.mark.parametrize("digest", RELEASED)
def test_a_released_rule_keeps_its_digest(digest):
    assert RuleSet([RELEASED[digest]], list("abc")).fingerprint == digest
