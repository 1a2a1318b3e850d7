"""The ``when`` and ``unless`` cells, read into matchers."""

import math
import re
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from lightning_dfdl.errors import DFDLError, RuleError
from lightning_dfdl.rules.files import words
from lightning_dfdl.rules.files.format2.syntax import Grammar, Word, WordError, number, number_text
from lightning_dfdl.rules.matchers import (
    Always,
    And,
    Between,
    Compare,
    Contains,
    Equals,
    Matcher,
    Missing,
    Not,
    OneOf,
    Or,
    Prefix,
    Regex,
)
from lightning_dfdl.rules.records import Field
from lightning_dfdl.rules.values import date_in

RECORD = "it"  # the whole input, where it has no fields
_RULES = """
?start: any
?any: all | all ("or" all)+                         -> any_of
?all: signed | signed ("and" signed)+               -> all_of
?signed: test | "(" any ")" | "not" signed          -> negated
?test: "always"                                     -> always
     | atom "=" atom                                -> equals
     | atom "!=" atom                               -> differs
     | atom order atom                              -> ordered
     | atom order atom order atom                   -> chained
     | atom order atom "*" atom                     -> scaled
     | atom "=" atom "*" atom                       -> scaled_equals
     | atom "!=" atom "*" atom                      -> scaled_differs
     | atom "is" "empty"                            -> empty
     | atom "is" "not" "empty"                      -> filled
     | atom "is"? verb                              -> tested
     | atom ("is" | "does")? "not" verb             -> denied
verb: "in" values                                   -> within
    | ("contains" | "contain") values               -> contains
    | ("starts" | "start") "with" values            -> starts
    | ("matches" | "match") atom                    -> matches
    | "between" atom ("and" | "to") atom            -> between
order: "<" -> under | "<=" -> up_to | ">" -> over | ">=" -> from_
values: atom (("," | ";") atom)* | "(" atom (("," | ";") atom)* ")"
"""
FLIPPED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
NO_VALUE = ("empty", "null", "nan", "missing", "blank")
_NESTED_UP_TO = 200  # words. A longer condition is kept flat, so that no chain of `or` exhausts Python's stack


def _hint(typed: Sequence[str], place: int) -> str:
    before = [word.casefold() for word in typed[max(place - 2, 0) : place]]
    if before[:1] in (["matches"], ["match"]):
        return "Put double quotes around the pattern. "
    if before[-1:] == ["is"] or before == ["is", "not"]:
        return "Compare with a value by = or !=. "
    if place and place < len(typed) and typed[place][0].isalnum() and typed[place - 1][-1].isalpha():
        return "Put double quotes around a name or value that has spaces. "
    return ""


GRAMMAR = Grammar(_RULES, _hint)


def _is_position(word: Word) -> bool:
    return re.fullmatch(r"-?[0-9]{1,9}", word.typed) is not None


class WhenReader:
    """Makes matchers of cells. The grammar calls the methods that its rules name.

    Args:
        decimal_comma: Whether the file's own locale writes 0,8.
        check: Called with each field's name, and raises if the data has no such column.
    """

    def __init__(self, *, decimal_comma: bool, check: Callable[[str], None] | None = None) -> None:
        self._comma, self._check, self.length = decimal_comma, check, 0

    def read(self, text: str) -> Matcher:
        """Return the matcher of a cell."""
        found: Matcher = GRAMMAR.read(text, self)
        return found

    def field(self, word: Word) -> Field:
        """Return the field that a word names."""
        if word.numeric and _is_position(word):
            return int(word.typed)
        if word.typed.casefold() == RECORD:
            return None
        if word.numeric and re.fullmatch(r"[^a-zA-Z_]+", word.typed):
            raise WordError(
                f"A column's name belongs here, not {word.typed}. Quote it if that is its name.", word.place
            )
        try:
            if self._check is not None:
                self._check(word.text)
        except DFDLError as error:
            raise WordError(str(error), word.place) from None
        return word.text

    def _bound(self, word: Word) -> Any:
        if len(word.typed) > 7 and re.match(r"\d+([-/.])\d+\1\d", word.text):
            if (day := date_in(word.text)) is not None:
                return day
            if not re.fullmatch(r"\d{1,3}(\.\d{3})+(,\d+)?", word.text):
                raise WordError(f"{word.text} is no date as 2024-03-31 is. Write the year first.", word.place)
        return number(Word(word.text, word.place) if word.quoted else word, decimal_comma=self._comma)

    def _is_bound(self, word: Word) -> bool:
        return word.numeric or (word.quoted and date_in(word.text) is not None)

    def _value(self, word: Word) -> str:
        """Return a value as text, which keeps a code whole. Only what cannot be a code is read as a number first."""
        if word.numeric and re.fullmatch(r"[+-]?\d+,\d+", word.typed) and not words.GROUPED.fullmatch(word.typed):
            if not self._comma:
                remedy = f"Write {word.typed.replace(',', '.')}, or list several values after `in`."
                raise WordError(f"{word.typed} could be one number or two. {remedy}", word.place)
            return word.typed.replace(",", ".")
        if word.numeric and re.search(r"[,%]" + (r"|\A[1-9]\d{0,2}\.\d{3}\Z" if self._comma else ""), word.typed):
            return number_text(number(word, decimal_comma=self._comma))
        if word.typed.casefold() in NO_VALUE or not word.text.strip():
            raise WordError("Write `is empty` for a cell with no value, or quote the word to mean itself.", word.place)
        return word.text

    def _joined(self, kind: Any, parts: tuple[Matcher, ...]) -> Any:
        return (
            kind(parts) if len(parts) == 2 or self.length > _NESTED_UP_TO else reduce(lambda a, b: kind((a, b)), parts)
        )

    def any_of(self, *parts: Matcher) -> Any:
        return self._joined(Or, parts)

    def all_of(self, *parts: Matcher) -> Any:
        return self._joined(And, parts)

    def negated(self, part: Matcher) -> Matcher:
        return Not(part)

    def always(self) -> Matcher:
        return Always()

    def equals(self, left: Word, right: Word) -> Matcher:
        if right.numeric and (day := date_in(right.typed)) is not None:
            return Between(day, day, self.field(left))
        return Equals(self._value(right), self.field(left))

    def differs(self, left: Word, right: Word) -> Matcher:
        return Not(self.equals(left, right))

    def ordered(self, left: Word, op: str, right: Word) -> Matcher:
        if not self._is_bound(right):
            if not self._is_bound(left):
                return Compare(self.field(left), op, self.field(right))
            left, op, right = right, FLIPPED[op], left
        field, bound = self.field(left), self._bound(right)
        if op[0] == "<":
            return Between(-math.inf, bound, field, op == "<=")
        return Between(bound, math.inf, field, include_low=op == ">=")

    def chained(self, low: Word, first: str, middle: Word, second: str, high: Word) -> Matcher:
        if first[0] != second[0]:
            raise WordError("The two comparisons point different ways. Write it as 18 <= age < 65.", middle.place + 1)
        if first[0] == ">":
            low, first, second, high = high, FLIPPED[second], FLIPPED[first], low
        return Between(
            self._bound(low), self._bound(high), self.field(middle), second == "<=", include_low=first == "<="
        )

    def scaled(self, left: Word, op: str, factor: Word, other: Word) -> Matcher:
        if not factor.numeric:
            factor, other = other, factor
        return Compare(self.field(left), op, self.field(other), number(factor, decimal_comma=self._comma))

    def scaled_equals(self, left: Word, factor: Word, other: Word) -> Matcher:
        return self.scaled(left, "==", factor, other)

    def scaled_differs(self, left: Word, factor: Word, other: Word) -> Matcher:
        return self.scaled(left, "!=", factor, other)

    def empty(self, left: Word) -> Matcher:
        return Missing(self.field(left))

    def filled(self, left: Word) -> Matcher:
        return Not(self.empty(left))

    def tested(self, left: Word, verb: Callable[[Field], Matcher]) -> Matcher:
        return verb(self.field(left))

    def denied(self, left: Word, verb: Callable[[Field], Matcher]) -> Matcher:
        return Not(self.tested(left, verb))

    def values(self, *listed: Word) -> list[Word]:
        """``1,2,3`` arrives as one word, and is a list unless it could be a number."""
        found = []
        for word in listed:
            if word.quoted or "," not in word.typed:
                found.append(word)
                continue
            try:
                found += [Word(piece, word.place) for piece in words.values(word.typed, decimal_comma=self._comma)]
            except RuleError as error:
                raise WordError(str(error), word.place) from None
        return found

    def within(self, listed: list[Word]) -> Callable[[Field], Matcher]:
        if all(word.numeric and date_in(word.typed) for word in listed):
            days = [date_in(word.typed) for word in listed]
            return lambda field: self.any_of(*(Between(day, day, field) for day in days))
        return lambda field: OneOf([self._value(word) for word in listed], field)

    def contains(self, listed: list[Word]) -> Callable[[Field], Matcher]:
        return lambda field: Contains([word.text for word in listed], field)

    def starts(self, listed: list[Word]) -> Callable[[Field], Matcher]:
        return lambda field: Prefix([word.text for word in listed], field)

    def matches(self, pattern: Word) -> Callable[[Field], Matcher]:
        return lambda field: Regex(pattern.text, field)

    def between(self, low: Word, high: Word) -> Callable[[Field], Matcher]:
        return lambda field: Between(self._bound(low), self._bound(high), field)

    def under(self) -> str:
        return "<"

    def up_to(self) -> str:
        return "<="

    def over(self) -> str:
        return ">"

    def from_(self) -> str:
        return ">="
