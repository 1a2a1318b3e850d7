"""What an expert writes: matchers, rules and counterfactual generators. Nothing here imports torch or Lightning."""

from lightning_dfdl.rules.consequences import (
    AnyOf,
    AtLeast,
    AtMost,
    Decreasing,
    Implies,
    Increasing,
    Never,
    NotTogether,
    Unchanged,
)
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
from lightning_dfdl.rules.positions import Edited, matches_by_position
from lightning_dfdl.rules.rule import Rule
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.rules.satisfying import Satisfy
from lightning_dfdl.rules.word_lists import word_list_rules

__all__ = [
    "Always",
    "AnyOf",
    "AtLeast",
    "AtMost",
    "Between",
    "Compare",
    "Contains",
    "Decreasing",
    "DrawFrom",
    "Edited",
    "Equals",
    "Implies",
    "Increasing",
    "InsertWord",
    "Matcher",
    "Missing",
    "Never",
    "NotTogether",
    "OneOf",
    "Perturb",
    "Prefix",
    "Regex",
    "Rule",
    "RuleSet",
    "Satisfy",
    "SetField",
    "SwapWithin",
    "Unchanged",
    "matches_by_position",
    "word_list_rules",
]
