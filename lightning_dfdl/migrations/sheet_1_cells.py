"""The cells of a rule file of format 1, which has one plain matcher a row, under ``field``, ``match`` and ``value``."""

import re
from itertools import pairwise
from typing import Any

from lightning_dfdl.errors import RuleError, suggest
from lightning_dfdl.frames import Field
from lightning_dfdl.rules.consequences import AnyOf, Never, Unchanged
from lightning_dfdl.rules.files import words
from lightning_dfdl.rules.files.generators import VERBS, listed_values, make_generator
from lightning_dfdl.rules.files.labels import Labels
from lightning_dfdl.rules.matchers import Contains, Equals, Matcher, OneOf, Prefix, Regex
from lightning_dfdl.tables.numbers import with_point

KINDS = ("contains", "regex", "equals", "prefix", "in", "between")
Hard = AnyOf | Never | Unchanged


def parse_field(text: str) -> Field:
    """A whole number is a position in the record, and anything else a name."""
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else words.unquoted(text) or None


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
        return words.parse_range(value.strip(), field, decimal_comma)
    if kind == "prefix" and not decimal_comma:  # 250,401 is two codes here, and never an amount
        return Prefix(words.items(value), field)
    listing: Any = {"contains": Contains, "prefix": Prefix, "in": OneOf}[kind]
    matcher: Matcher = listing(words.values(value, decimal_comma=decimal_comma), field)
    return matcher


class ThenReader:
    """Reads consequences over known names."""

    def __init__(self, labels: Labels) -> None:
        self._labels, self._lookup = labels, labels.find

    def _names(self, text: str) -> list[str]:
        pieces = [text] if self._lookup(text) else words.split(text, r"\sor\s")
        return [self._labels.name(words.unquoted(piece)) for piece in pieces]

    def _part(self, text: str) -> Hard:
        if text.casefold() == "unchanged":
            if self._lookup(text):
                raise RuleError('"unchanged" is also a label here. Put double quotes around it to mean the label.')
            return Unchanged()
        if not self._lookup(text) and (found := re.fullmatch(r"never\s+(.*)", text, re.IGNORECASE | re.DOTALL)):
            return Never(self._names(found[1]))
        return AnyOf(self._names(text))

    def parts(self, text: str) -> list[Hard]:
        """Return the consequences that a cell joins with ``and``. A label's own words are never keywords."""
        whole = self._lookup(re.sub(r"(?i)\Anever\s+", "", text)) or self._lookup(text)
        parts = [self._part(piece) for piece in ([text] if whole else words.split(text, r"\sand\s"))]
        if any(isinstance(first, Never) and isinstance(second, AnyOf) for first, second in pairwise(parts)):
            raise RuleError("'never A and B' can be read in two ways. Write 'never A or B', or 'B and never A'.")
        return parts


def parse_generator(text: str, matcher: Any, *, decimal_comma: bool) -> Any:
    """Return a generator. The field and the values default to those of the rule's matcher."""
    found = re.fullmatch(r"([^\s:=]*)\s*(.*)", text, re.DOTALL)
    assert found is not None
    verb, rest = found[1].casefold(), found[2]
    if not text or (verb == "resample" and not rest):
        return None
    if verb not in VERBS[1:]:
        raise RuleError(f"{text!r} is no way to make a counterfactual. {suggest(verb, VERBS)}")
    named, *pieces = words.split(rest, "[:=]")
    if named and not pieces:
        raise RuleError(f"Put a colon before the values, as in '{verb}: {named}', or '{verb} FIELD: VALUES'.")
    given = rest[len(named) :].strip()[1:].strip()
    if matcher is None:  # the row has that problem already, and the rest cannot be judged without it
        return None
    field = parse_field(named) if named else matcher.field
    own = listed_values(matcher) if field == matcher.field else ()
    return make_generator(verb, field, given, own, decimal_comma=decimal_comma)
