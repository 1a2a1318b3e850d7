"""A matcher as a ``when`` cell, or in words."""

import re
from collections.abc import Iterable
from datetime import date, datetime, timedelta
from typing import Any

from lightning_dfdl.errors import RuleError
from lightning_dfdl.frames import Field
from lightning_dfdl.frames.cells import date_in
from lightning_dfdl.rules.files.syntax import number_text
from lightning_dfdl.rules.files.when import GRAMMAR, NO_VALUE, RECORD, UNITS
from lightning_dfdl.rules.files.words import in_quotes
from lightning_dfdl.rules.matchers import Always, And, Function, Not, Or, as_condition
from lightning_dfdl.rules.matchers.comparisons import Relation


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
        self.in_words = in_words

    def text(self, when: Any) -> str:
        """Return a condition. Brackets keep its parts grouped as they are."""
        if type(when) in (And, Or) and len(when.parts) < 2:
            return self.text(when.parts[0] if when.parts else Always())
        if type(when) in (And, Or):
            texts = []
            while type(when.parts[0]) is type(when):  # a long chain nests to the left
                texts += [self._grouped(part) for part in when.parts[:0:-1]]
                when = when.parts[0]
            texts += [self._grouped(part) for part in when.parts[::-1]]
            return f" {'and' if type(when) is And else 'or'} ".join(texts[::-1])
        denied = type(when) is Not
        if denied and isinstance(when.part, And | Or | Not | Relation):
            return f"not ({self.text(when.part)})"
        leaf = as_condition(when.part if denied else when)
        if isinstance(leaf, Function) and self.in_words:
            return "not " * denied + f"{getattr(leaf.function, '__name__', type(leaf.function).__name__)}(row)"
        left, verb, right = leaf.clause(self)
        if denied and verb not in _DENIALS:
            return f"not ({self.text(leaf)})"
        verb = _DENIALS[verb] if denied else verb
        if self.in_words:
            verbs = _IN_WORDS | (_DATES_IN_WORDS if getattr(leaf, "dated", False) else {})
            verb, right = verbs.get(verb, verb), re.sub(r"(?<= and )<=?(?= [-\d])", lambda sign: verbs[sign[0]], right)
        return f"{left} {verb} {right}".strip()

    def _grouped(self, part: Any) -> str:
        return f"({self.text(part)})" if type(part) in (And, Or) else self.text(part)

    def field(self, field: Field) -> str:
        """Return a column's name."""
        if self.in_words and not isinstance(field, str):
            return "the input" if field is None else f"column {field}"
        return field_text(field)

    def value(self, value: object, *, bare: bool = False, literal: bool = False) -> str:
        """Return a value: ``bare`` as it was typed, or in quotes where it has to stay ``literal``."""
        if not (self.in_words or (isinstance(value, str | int | float | date) and str(value).strip())):
            raise RuleError(f"a cell has no words for the value {value!r}")
        text = str(value)
        quotes = (literal and not self.in_words) or text.casefold() in NO_VALUE or "%" in text or date_in(text)
        return text if bare else in_quotes(text) if quotes else GRAMMAR.quoted(text)

    def words(self, words: Iterable[str]) -> str:
        """Return a list of words or prefixes."""
        return (" or " if self.in_words else ", ").join(map(GRAMMAR.quoted, words))

    def quoted(self, text: str) -> str:
        """Return a text in quotes."""
        return in_quotes(text)

    def bound(self, bound: Any) -> str:
        """Return a number, a date or a duration."""
        if isinstance(bound, timedelta):
            unit = next((unit for unit in UNITS if not bound % timedelta(**{f"{unit}s": 1})), UNITS[-1])
            count = bound / timedelta(**{f"{unit}s": 1})
            return f"{number_text(count)} {unit}{'s' * (count != 1)}"
        if isinstance(bound, datetime):
            return bound.isoformat(timespec="microseconds" if bound.microsecond else "seconds")
        return bound.isoformat() if isinstance(bound, date) else number_text(bound)
