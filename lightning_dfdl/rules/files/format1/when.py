"""The ``field``, ``match`` and ``value`` cells, read and written."""

import math
import re
from typing import Any

from lightning_dfdl.errors import RuleError, suggest
from lightning_dfdl.rules.files import words
from lightning_dfdl.rules.files.generators import listed_values
from lightning_dfdl.rules.matchers import Between, Contains, Equals, Matcher, OneOf, Prefix, Regex
from lightning_dfdl.rules.records import Field
from lightning_dfdl.tables.numbers import parse_number, with_point

KINDS = ("contains", "regex", "equals", "prefix", "in", "between")
_RANGE_MARKS = (r"\.{2,}|…", r"\bto\b|\band\b", r"[;\u2013\u2014]", r"(?<=[\d%])\s*-", r",\s")


def parse_field(text: str) -> Field:
    """A whole number is a position in the record, and anything else a name."""
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else words.unquoted(text) or None


def field_text(field: Field) -> str:
    """Return a field as its cell."""
    return "" if field is None else str(field) if isinstance(field, int) else words.quoted(field, r"\A\d+\Z")


def parse_kind(text: str) -> str:
    """Return one of the kinds of match."""
    if text.casefold() not in KINDS:
        raise RuleError(f"{f'{text!r} is no kind of match' if text else 'It is empty'}. {suggest(text, KINDS)}")
    return text.casefold()


def parse_matcher(kind: str, value: str, field: Field, *, decimal_comma: bool) -> Matcher:
    """Return the matcher of a row."""
    if not value.strip():
        raise RuleError("It is empty. Write the words, codes, pattern or range to look for.")
    if kind == "regex":
        return Regex(value, field)
    if kind == "equals":
        return Equals(words.unquoted(with_point(value.strip(), decimal_comma=decimal_comma)), field)
    if kind == "between":
        return parse_range(value.strip(), field, decimal_comma)
    if kind == "prefix" and not decimal_comma:  # 250,401 is two codes here, and never an amount
        return Prefix(words.items(value), field)
    listing: Any = {"contains": Contains, "prefix": Prefix, "in": OneOf}[kind]
    matcher: Matcher = listing(words.values(value, decimal_comma=decimal_comma), field)
    return matcher


def parse_range(text: str, field: Field = None, decimal_comma: bool = False) -> Between:
    """Read a range as people write one: ``18 to 65``, ``>= 65``, ``[0, 0.5)``."""

    def number(part: str, missing: float) -> float:
        return parse_number(part, decimal_comma=decimal_comma) if part.strip() else missing

    if found := re.fullmatch(r"(?:>=|≥)(.+)|(.+)\+", text):
        return Between(number(found[1] or found[2], -math.inf), math.inf, field)
    if found := re.fullmatch(r"(<=|≤|<)(.+)", text):
        return Between(-math.inf, number(found[2], math.inf), field, found[1] != "<")
    if text.startswith(">"):
        return Between(math.nextafter(number(text[1:], -math.inf), math.inf), math.inf, field)
    inner = text[1:-1] if text[0] == "[" and text[-1] in "])" else text
    for mark in _RANGE_MARKS if decimal_comma else (*_RANGE_MARKS, ","):
        ends = re.split(mark, inner, flags=re.IGNORECASE)
        if len(ends) == 2 and any(map(str.strip, ends)):
            if mark == "," and inner == text and words.GROUPED.fullmatch(text):
                raise RuleError(
                    f"{text} could be one number or a range. Write it as {ends[0]} to {ends[1]}, or with <."
                )
            return Between(number(ends[0], -math.inf), number(ends[1], math.inf), field, not text.endswith(")"))
    raise RuleError(f"{text!r} is not a range. Write it as 18 to 65, or >= 65, or < 18.")


def matcher_cells(matcher: Any) -> dict[str, str]:
    """Return the three cells of a matcher."""
    kinds: dict[type, str] = {
        Contains: "contains",
        Regex: "regex",
        Equals: "equals",
        Prefix: "prefix",
        OneOf: "in",
        Between: "between",
    }
    kind = kinds.get(type(matcher))
    if kind is None or getattr(matcher, "dated", False) or parse_field(field_text(matcher.field)) != matcher.field:
        raise RuleError("a row of format 1 holds one plain matcher")
    if kind == "regex":
        value = matcher.pattern
    elif kind == "equals":
        value = words.quoted(matcher.values[0], r"(?!)")
    elif kind == "between":
        low, high = (repr(float(end)).removesuffix(".0") for end in (matcher.low, matcher.high))
        value = f"{low} to {high}" if matcher.include_high else f"[{low}, {high})"
    else:
        value = words.joined(listed_values(matcher))
    return {"field": field_text(matcher.field), "match": kind, "value": value}
