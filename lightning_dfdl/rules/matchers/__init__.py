"""Conditions on records. Each is a callable, and they combine with ``&``, ``|`` and ``~``.

``field`` names a key, index or attribute of the record; ``None`` means the record itself. A field that holds a list
matches when any item does, and a cell without a value matches nothing but ``Missing``.
"""

from lightning_dfdl.rules.matchers.base import (
    Always,
    And,
    Condition,
    Function,
    Matcher,
    Not,
    Or,
    Region,
    as_condition,
    fields_of,
    leaves,
    uses_of,
)
from lightning_dfdl.rules.matchers.comparisons import Compare, Formula
from lightning_dfdl.rules.matchers.ranges import Between, CodeRange
from lightning_dfdl.rules.matchers.text import Contains, Prefix, Regex
from lightning_dfdl.rules.matchers.values import Equals, Missing, OneOf

__all__ = [
    "Always",
    "And",
    "Between",
    "CodeRange",
    "Compare",
    "Condition",
    "Contains",
    "Equals",
    "Formula",
    "Function",
    "Matcher",
    "Missing",
    "Not",
    "OneOf",
    "Or",
    "Prefix",
    "Regex",
    "Region",
    "as_condition",
    "fields_of",
    "leaves",
    "uses_of",
]
