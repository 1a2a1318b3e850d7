"""What an expert writes: matchers, rules and counterfactual generators. Nothing here imports torch or Lightning."""

from lightning_dfdl.rules.consequences import AnyOf, Never, Unchanged
from lightning_dfdl.rules.generators import DrawFrom, InsertWord, Perturb, SetField, SwapWithin
from lightning_dfdl.rules.matchers import (
    Always,
    Between,
    Compare,
    Contains,
    Equals,
    Matcher,
    Missing,
    OneOf,
    Prefix,
    Regex,
)
from lightning_dfdl.rules.rule import Rule
from lightning_dfdl.rules.ruleset import RuleSet

__all__ = [
    "Always",
    "AnyOf",
    "Between",
    "Compare",
    "Contains",
    "DrawFrom",
    "Equals",
    "InsertWord",
    "Matcher",
    "Missing",
    "Never",
    "OneOf",
    "Perturb",
    "Prefix",
    "Regex",
    "Rule",
    "RuleSet",
    "SetField",
    "SwapWithin",
    "Unchanged",
]
