"""A matcher as a ``when`` cell, or in words."""

import math
from datetime import date, datetime
from typing import Any

from lightning_dfdl.errors import RuleError
from lightning_dfdl.rules.files.format2.syntax import number_text
from lightning_dfdl.rules.files.format2.when import FLIPPED, GRAMMAR, NO_VALUE, RECORD
from lightning_dfdl.rules.files.words import in_quotes
from lightning_dfdl.rules.matchers import (
    Always,
    And,
    Between,
    Compare,
    Contains,
    Equals,
    Missing,
    Not,
    OneOf,
    Or,
    Prefix,
    Regex,
)
from lightning_dfdl.rules.records import Field
from lightning_dfdl.rules.values import date_in


def exception_of(when: Any) -> tuple[Any, Any]:
    """Return a condition as its ``when`` and its ``unless``, which is ``None`` unless it ends in ``& ~``."""
    if isinstance(when, And) and len(when.parts) == 2 and isinstance(last := when.parts[1], Not):
        return when.parts[0], last.part
    return when, None


def field_text(field: Field) -> str:
    """Return a field as it stands in a cell."""
    if field is None or isinstance(field, int):
        return RECORD if field is None else str(field)
    if not isinstance(field, str):
        raise RuleError(f"its field {field!r} is neither a name nor a position")
    return f'"{field}"' if field.casefold() == RECORD else GRAMMAR.quoted(field, numeric=False)


def _value_text(value: Any) -> str:
    if not isinstance(value, str | int | float | date) or not str(value).strip():
        raise RuleError(f"a cell has no words for the value {value!r}")
    text = str(value)
    literal = text.casefold() in NO_VALUE or "%" in text or date_in(text)
    return in_quotes(text) if literal else GRAMMAR.quoted(text)


def _bound_text(bound: Any) -> str:
    if isinstance(bound, datetime):
        return bound.isoformat(timespec="microseconds" if bound.microsecond else "seconds")
    return bound.isoformat() if isinstance(bound, date) else number_text(bound)


_IN_WORDS = {
    "=": "is",
    "!=": "is not",
    "<": "is under",
    "<=": "is at most",
    ">": "is over",
    ">=": "is at least",
    "in": "is one of",
    "not in": "is none of",
    "between": "is between",
    "not between": "is not between",
}
_DATES_IN_WORDS = {"<": "is before", "<=": "is on or before", ">": "is after", ">=": "is on or after"}
_DENIALS = {
    "=": "!=",
    "in": "not in",
    "between": "not between",
    "is empty": "is not empty",
    "contains": "does not contain",
    "starts with": "does not start with",
    "matches": "does not match",
}


class WhenWriter:
    """Writes matchers as cells, or ``in_words`` for a person to read."""

    def __init__(self, *, in_words: bool = False) -> None:
        self._in_words = in_words

    def text(self, when: Any) -> str:
        """Return a condition. Brackets keep its parts grouped as they are."""
        if type(when) in (And, Or):
            texts = []
            while type(when.parts[0]) is type(when):  # a long chain nests to the left
                texts += [self._grouped(part) for part in when.parts[:0:-1]]
                when = when.parts[0]
            texts += [self._grouped(part) for part in when.parts[::-1]]
            return f" {'and' if type(when) is And else 'or'} ".join(texts[::-1])
        denied = type(when) is Not
        if type(when) is Always:
            return "always"
        if denied and type(when.part) in (And, Or, Not, Always, Compare):
            return f"not ({self.text(when.part)})"
        leaf = when.part if denied else when
        left, verb, right = self._clause(leaf)
        if denied and verb not in _DENIALS:
            return f"not ({self.text(leaf)})"
        verb = _DENIALS[verb] if denied else verb
        if self._in_words:
            verb = (_DATES_IN_WORDS if getattr(leaf, "dated", False) else {}).get(verb) or _IN_WORDS.get(verb, verb)
        return f"{left} {verb} {right}".strip()

    def _grouped(self, part: Any) -> str:
        return f"({self.text(part)})" if type(part) in (And, Or) else self.text(part)

    def _field(self, field: Field) -> str:
        if self._in_words and not isinstance(field, str):
            return "the input" if field is None else f"column {field}"
        return field_text(field)

    def _clause(self, leaf: Any) -> tuple[str, str, str]:
        kind = type(leaf)
        if kind not in (Between, Compare, Contains, Equals, Missing, OneOf, Prefix, Regex):
            raise RuleError("its `when` holds a function, or a matcher of your own")
        field = self._field(leaf.field)
        if kind is Between:
            return self._range(leaf, field)
        if kind is Compare:
            named = all(isinstance(name, str) and not date_in(name) for name in (leaf.field, leaf.other))
            plain = leaf.factor == 1 and (self._in_words or (named and leaf.op in FLIPPED))
            factor = "" if plain else f"{number_text(leaf.factor)} {'times' if self._in_words else '*'} "
            return field, leaf.op.replace("==", "="), factor + self._field(leaf.other)
        if kind is Missing:
            return field, "is empty", ""
        if kind is Regex:
            return field, "matches", in_quotes(leaf.pattern)
        if kind in (Equals, OneOf):
            return field, "=" if kind is Equals else "in", ", ".join(map(_value_text, leaf.values))
        verb, listed = ("contains", leaf.words) if kind is Contains else ("starts with", leaf.prefixes)
        return field, verb, (" or " if self._in_words else ", ").join(map(GRAMMAR.quoted, listed))

    def _range(self, leaf: Between, field: str) -> tuple[str, str, str]:
        low, high = _bound_text(leaf.low if leaf.above is None else leaf.above), _bound_text(leaf.high)
        lower, upper = ">=" if leaf.above is None else ">", "<=" if leaf.include_high else "<"
        if leaf.low == -math.inf:
            return field, upper, high
        if leaf.high == math.inf and leaf.include_high:
            return field, lower, low
        if leaf.dated and low == high and leaf.include_high:
            return field, "=", low
        if (lower, upper) == (">=", "<="):
            return field, "between", f"{low} and {high}"
        if self._in_words:
            return field, lower, f"{low} and {(_DATES_IN_WORDS if leaf.dated else _IN_WORDS)[upper]} {high}"
        return f"{low} {FLIPPED[lower]} {field}", upper, high
