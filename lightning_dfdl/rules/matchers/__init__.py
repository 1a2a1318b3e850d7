"""Declarative input concepts. Each is a callable on a record, and they combine with ``&``, ``|`` and ``~``.

``field`` names a key, index or attribute of the record; ``None`` means the record itself. A field that holds a list
matches when any item does, and a missing value (``None`` or NaN) matches nothing but ``Missing``.
"""

from lightning_dfdl.rules.declarative import fields_of, listed
from lightning_dfdl.rules.matchers.base import (
    Always,
    And,
    Matcher,
    Not,
    Or,
    _And,
    _Not,
    _Or,
    anchors_of,
    leaves,
    with_leaves,
)
from lightning_dfdl.rules.matchers.text import Contains, Prefix, Regex
from lightning_dfdl.rules.matchers.values import Between, Compare, Equals, Missing, OneOf
from lightning_dfdl.rules.values import MISSING_NUMBERS

__all__ = [
    "MISSING_NUMBERS",
    "Always",
    "And",
    "Between",
    "Compare",
    "Contains",
    "Equals",
    "Matcher",
    "Missing",
    "Not",
    "OneOf",
    "Or",
    "Prefix",
    "Regex",
    "_And",  # pickles of released rules look for these three here
    "_Not",
    "_Or",
    "anchors_of",
    "fields_of",
    "leaves",
    "listed",
    "with_leaves",
]
