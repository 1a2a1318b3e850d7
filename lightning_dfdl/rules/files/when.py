"""The ``when`` and ``unless`` cells, read into conditions."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial, reduce
from typing import Any, NamedTuple

from lightning_dfdl.errors import DFDLError, RuleError
from lightning_dfdl.frames import Field
from lightning_dfdl.frames.cells import date_in
from lightning_dfdl.rules.files import words
from lightning_dfdl.rules.files.syntax import INTERVAL, Grammar, Word, WordError, number, number_text
from lightning_dfdl.rules.matchers import (
    Always,
    And,
    Between,
    CodeRange,
    Compare,
    Contains,
    Equals,
    Formula,
    Matcher,
    Missing,
    Not,
    OneOf,
    Or,
    Prefix,
    Regex,
)
from lightning_dfdl.rules.matchers.arithmetic import Cell, Constant, Expression, Operation
from lightning_dfdl.rules.matchers.ranges import FLIPPED, range_spelt

RECORD = "it"  # the whole input, where it has no fields
# An operator is one line here: its words, and the class that gets what follows them and then the column.
OPERATORS: dict[str, Callable[..., Matcher]] = {
    '("contains" | "contain") texts': Contains,
    '("starts" | "start") "with" texts': Prefix,
    '("matches" | "match") text': Regex,
}
UNITS = ("week", "day", "hour", "minute", "second")
_RULES = """
?start: any
?any: all | all ("or" all)+                         -> any_of
?all: signed | signed ("and" signed)+               -> all_of
?signed: test | "(" any ")" | "not" signed          -> negated
?test: "always"                                     -> always
     | sum "=" (sum | INTERVAL)                     -> equals
     | sum "!=" (sum | INTERVAL)                    -> differs
     | sum order sum                                -> ordered
     | sum order sum order sum                      -> chained
     | sum "is" "empty"                             -> empty
     | sum "is" "not" "empty"                       -> filled
     | sum "is"? verb                               -> tested
     | sum ("is" | "does")? "not" verb              -> denied
?sum: product | sum "+" product -> plus | sum "-" product -> minus
?product: factor | product "*" factor -> times | product "/" factor -> divided
?factor: atom | "(" sum ")" {units}
verb: "in" values                                   -> within
    | "in" INTERVAL                                 -> interval
    | "between" sum ("and" | "to") sum              -> between
    {operators}
order: "<" -> under | "<=" -> up_to | ">" -> over | ">=" -> from_
values: item (("," | ";") item)* | "(" item (("," | ";") item)* ")"
?item: atom | atom ("-" | "to") atom                -> dashed
texts: values
text: atom
""".format(
    units="".join(f' | NUMBER ("{unit}" | "{unit}s") -> {unit}' for unit in UNITS),
    operators="".join(f" | {form} -> operator_{place}" for place, form in enumerate(OPERATORS)),
)
NO_VALUE = ("empty", "null", "nan", "missing", "blank")
_NESTED_UP_TO = 200  # words. A longer condition is kept flat, so that no chain of `or` exhausts Python's stack


class _Sum(NamedTuple):
    left: "Side"
    op: str
    right: "Side"


Side = Word | _Sum | timedelta
Verb = Callable[[Side], Matcher]


def _hint(typed: Sequence[str], place: int) -> str:
    before = [word.casefold() for word in typed[max(place - 2, 0) : place]]
    if before[:1] in (["matches"], ["match"]):
        return "Put double quotes around the pattern. "
    if place < len(typed) and typed[place].casefold().rstrip("s") in ("month", "year"):
        return "Months and years differ in length, so count days or weeks. "
    if before[-1:] == ["is"] or before == ["is", "not"]:
        return "Compare with a value by = or !=. "
    if place and place < len(typed) and typed[place][0].isalnum() and typed[place - 1][-1].isalpha():
        return "Put double quotes around a name or value that has spaces. "
    return ""


GRAMMAR = Grammar(_RULES, _hint)


def _is_position(word: Word) -> bool:
    return re.fullmatch(r"-?[0-9]{1,9}", word.typed) is not None


def _is_code(word: Word) -> bool:
    """Without quotes, digits alone are a number."""
    return re.fullmatch(r"[A-Za-z]{0,3}\d+(?:\.\d+)?", word.text) is not None and not word.numeric


class WhenReader:
    """Makes matchers of cells. The grammar calls the methods that its rules name.

    Args:
        decimal_comma: Whether the file's own locale writes 0,8.
        check: Called with each field's name, and raises if the data has no such column.
    """

    def __init__(self, *, decimal_comma: bool, check: Callable[[str], None] | None = None) -> None:
        self._comma, self._check, self.length = decimal_comma, check, 0
        vars(self).update({unit: partial(self._duration, unit) for unit in UNITS})
        vars(self).update({f"operator_{n}": partial(self._operator, kind) for n, kind in enumerate(OPERATORS.values())})

    def read(self, text: str) -> Matcher:
        """Return the matcher of a cell."""
        found: Matcher = GRAMMAR.read(text, self)
        return found

    def field(self, word: Side) -> Field:
        """Return the field that a word names."""
        if not isinstance(word, Word):
            raise RuleError("One column's name belongs on the left here. Compare a sum with <, >, = or between.")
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
        return number(Word(word.text.replace("\u221e", "inf"), word.place), decimal_comma=self._comma)

    def _is_bound(self, word: Word) -> bool:
        return word.numeric or "\u221e" in word.typed or (word.quoted and date_in(word.text) is not None)

    def _value(self, word: Word) -> str:
        """Return a value as text, which keeps a code whole. Only what cannot be a code is read as a number first."""
        if re.search(r"\d{301}", word.text):
            raise WordError("It has more than the limit of 300 digits. Shorten it.", word.place)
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

    def _duration(self, unit: str, amount: Word) -> timedelta:
        count = number(amount, decimal_comma=self._comma)
        if not abs(count) < 1e6:
            raise WordError(f"{amount.typed} {unit}s is over the limit of a million. Use a larger unit.", amount.place)
        return timedelta(**{f"{unit}s": count})

    def plus(self, left: Side, right: Side) -> Side:
        return _Sum(left, "+", right)

    def minus(self, left: Side, right: Side) -> Side:
        if isinstance(left, Word) and isinstance(right, Word) and left.numeric and right.numeric:
            raise RuleError(f"It could be a range or a difference. For a range, write in {left.typed}-{right.typed}.")
        return _Sum(left, "-", right)

    def times(self, left: Side, right: Side) -> Side:
        return _Sum(left, "*", right)

    def divided(self, left: Side, right: Side) -> Side:
        return _Sum(left, "/", right)

    def _expression(self, side: Side) -> Expression:
        if isinstance(side, _Sum):
            return Operation(self._expression(side.left), side.op, self._expression(side.right))
        if isinstance(side, timedelta):
            return Constant(side)
        if not self._is_bound(side):
            return Cell(self.field(side))
        if isinstance(value := self._bound(side), datetime) or value in (math.inf, -math.inf):
            raise WordError(
                "A sum takes numbers, durations and whole dates. Compare a column with this alone.", side.place
            )
        return Constant(value)

    def _formula(self, left: Side, op: str, right: Side) -> Matcher:
        """One column against a multiple of another is a ``Compare``, in which a whole number may be a position."""
        if isinstance(left, Word) and isinstance(right, _Sum) and right.op == "*":
            factor, other = (right.left, right.right)
            if isinstance(factor, Word) and isinstance(other, Word) and (factor.numeric or other.numeric):
                factor, other = (factor, other) if factor.numeric else (other, factor)
                if not left.numeric or _is_position(other):
                    return Compare(self.field(left), op, self.field(other), number(factor, decimal_comma=self._comma))
        return Formula(self._expression(left), op, self._expression(right))

    def equals(self, left: Side, right: Side) -> Matcher:
        if isinstance(right, Word) and INTERVAL.fullmatch(right.typed):
            return self.interval(right)(left)
        if not (isinstance(left, Word) and isinstance(right, Word)):
            return self._formula(left, "==", right)
        if right.numeric and (day := date_in(right.typed)) is not None:
            return Between(day, day, self.field(left))
        return Equals(self._value(right), self.field(left)).with_bare([right.typed] * (not right.quoted))

    def differs(self, left: Side, right: Side) -> Matcher:
        found = self.equals(left, right)
        return replace(found, op="!=") if isinstance(found, Compare | Formula) else Not(found)

    def ordered(self, left: Side, op: str, right: Side) -> Matcher:
        if not (isinstance(left, Word) and isinstance(right, Word)):
            return self._formula(left, op, right)
        if not self._is_bound(right):
            if not self._is_bound(left):
                return Compare(self.field(left), op, self.field(right))
            left, op, right = right, FLIPPED[op], left
        field, bound = self.field(left), self._bound(right)
        if op[0] == "<":
            return Between(-math.inf, bound, field, op == "<=")
        return Between(bound, math.inf, field, include_low=op == ">=")

    def chained(self, low: Side, first: str, middle: Side, second: str, high: Side) -> Matcher:
        if first[0] != second[0]:
            raise RuleError("The two comparisons point different ways. Write it as 18 <= age < 65.")
        if first[0] == ">":
            low, first, second, high = high, FLIPPED[second], FLIPPED[first], low
        if (
            isinstance(low, Word)
            and isinstance(middle, Word)
            and isinstance(high, Word)
            and self._are_bounds(low, high)
        ):
            return Between(
                self._bound(low), self._bound(high), self.field(middle), second == "<=", include_low=first == "<="
            )
        return And((self.ordered(middle, FLIPPED[first], low), self.ordered(middle, second, high)))

    def _are_bounds(self, *ends: Word) -> bool:
        return all(self._is_bound(end) or (end.quoted and Word(end.text, 0).numeric) for end in ends)

    def empty(self, left: Side) -> Matcher:
        return Missing(self.field(left))

    def filled(self, left: Side) -> Matcher:
        return Not(self.empty(left))

    def tested(self, left: Side, verb: Verb) -> Matcher:
        return verb(left)

    def denied(self, left: Side, verb: Verb) -> Matcher:
        return Not(verb(left))

    def dashed(self, low: Word, high: Word) -> Word:
        if range_spelt(text := f"{low.text}-{high.text}", None) is None:
            raise RuleError(
                "It is no range such as 18-25 or E10-E14. Put double quotes around a value that has spaces."
            )
        return Word(text, low.place)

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

    def texts(self, listed: list[Word]) -> list[str]:
        return [word.text for word in listed]

    def text(self, word: Word) -> str:
        return word.text

    def _operator(self, kind: Callable[..., Matcher], *arguments: object) -> Verb:
        return lambda left: kind(*arguments, self.field(left))

    def within(self, listed: list[Word]) -> Verb:
        if all(word.numeric and date_in(word.typed) for word in listed):
            days = [date_in(word.typed) for word in listed]
            return lambda left: self.any_of(*(Between(day, day, self.field(left)) for day in days))
        bare = [word.typed for word in listed if not word.quoted]
        return lambda left: OneOf([self._value(word) for word in listed], self.field(left)).with_bare(bare)

    def interval(self, word: Word) -> Verb:
        found = INTERVAL.fullmatch(word.typed)
        opening, low, high, closing = found.groups()
        if (opening, closing) == ("[", "]") and ".." not in word.typed:
            raise WordError(
                f"It could be a range or a list. Write [{low}..{high}] for the range, or {low}, {high} for the list.",
                word.place,
            )
        first, second = "<=" if opening == "[" else "<", "<=" if closing == "]" else "<"
        return lambda left: self.chained(Word(low, word.place), first, left, second, Word(high, word.place))

    def between(self, low: Side, high: Side) -> Verb:
        if isinstance(low, Word) and isinstance(high, Word) and all(map(_is_code, (low, high))):
            return lambda left: CodeRange(low.text, high.text, self.field(left))
        return lambda left: self.chained(low, "<=", left, "<=", high)

    def under(self) -> str:
        return "<"

    def up_to(self) -> str:
        return "<="

    def over(self) -> str:
        return ">"

    def from_(self) -> str:
        return ">="
