"""The ``then`` cell, read and written. Each consequence is one line of ``FORMS``."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from lightning_dfdl.errors import RuleError
from lightning_dfdl.frames.records import Field
from lightning_dfdl.rules.consequences import (
    SUM_TOLERANCE,
    AnyOf,
    AtLeast,
    AtMost,
    Bound,
    Consequence,
    Decreasing,
    Distribution,
    Implies,
    Increasing,
    Never,
    NotTogether,
    Unchanged,
    parts_of,
    sum_text,
)
from lightning_dfdl.rules.files.labels import Labels
from lightning_dfdl.rules.files.syntax import Grammar, Word, WordError, number, number_text
from lightning_dfdl.rules.files.when import RECORD
from lightning_dfdl.rules.files.words import QUOTED

# A consequence's words in a cell, and its sentence. {name} is an argument of its class, and [...] may be left out.
FORMS: dict[type[Consequence], tuple[str, str]] = {
    AnyOf: ("{concepts}", "the answer {must} be {concepts}"),
    Never: ("never {concepts}", "the answer {must} never be {concepts}"),
    Unchanged: ("unchanged[ within {within}]", "the answer {must} stay the same[, to within {within}]"),
    AtLeast: ("{concept:sum} at least {p:sum}", "{score} {must} be at least {p:sum}"),
    AtMost: ("{concept:sum} at most {p:sum}", "{score} {must} be at most {p:sum}"),
    Increasing: (
        "{concept} increases[ with {field}][{over}][ within {within}]",
        "{score} {must} not fall[ by more than {within}][ as {field} grows][{over}]",
    ),
    Decreasing: (
        "{concept} decreases[ with {field}][{over}][ within {within}]",
        "{score} {must} not rise[ by more than {within}][ as {field} grows][{over}]",
    ),
    Implies: ("{labels} implies {then}", "an answer with {labels} {must} also have {then}"),
    NotTogether: ("never {labels:several}", "the answer {must} never have {labels} together"),
}
# What each argument is: one of the grammar's rules below, unless its form names another after a colon.
_KINDS = {
    "concept": "label",
    "concepts": "either",
    "then": "either",
    "labels": "every",
    "within": "tolerance",
    "over": "ends",
}
_Words = list[tuple[Word, float]]  # a sum, as each word with its factor
_SLOT = re.compile(r"\{(\w+)(?::(\w+))?\}")
_BEFORE_AN_ORDER = re.compile(rf"(?i)(creases\s+with\s+(?:{QUOTED}|[^\s:\"]+))\s*:\s*(?=[^;]*,)")
_RULES = """
start: part (link part)*
link: "and" -> also | "," -> comma | ";" -> semicolon
label: atom
either: atom ("or" atom)*
every: atom ("with" atom)*
several: atom ("with" atom)+
amount: NUMBER
sum: product (sign product)*
sign: "+" -> plus | "-" -> minus
product: atom ["*" atom] | atom "/" NUMBER -> quotient
tolerance: NUMBER
ends: "from" NUMBER "to" NUMBER | ":" atom ("," atom)+ -> order
field: atom
part: label amount -> share
"""


def _grammar_lines() -> Iterable[str]:
    for kind, (form, _) in FORMS.items():
        pieces = re.findall(rf"{_SLOT.pattern}|([\[\]])|(\w+)", form)
        rule = " ".join(stated or _KINDS.get(name, name) or sign or f'"{word}"' for name, stated, sign, word in pieces)
        yield f"    | {rule} -> make_{kind.__name__.lower()}"


def _hint(typed: Sequence[str], place: int) -> str:
    if place and typed[place - 1].casefold() in ("not", "no"):
        return "To forbid a label, write `never` before it. "
    if place and typed[place - 1].casefold() == "at":
        return "Name the label before each bound. "
    spaced = 0 < place < len(typed) and typed[place][0].isalnum()
    return "Put double quotes around a name that has spaces. " if spaced else ""


GRAMMAR = Grammar(_RULES + "\n".join(_grammar_lines()), _hint)


class ThenReader:
    """Makes consequences of cells. The grammar calls the methods that its rules name.

    An argument comes with the name of the rule that read it, which tells it from those that were left out.
    """

    def __init__(self, labels: Labels, field: Callable[[Word], Field], *, decimal_comma: bool) -> None:
        self._labels, self._field, self._comma, self.length = labels, field, decimal_comma, 0
        vars(self).update({f"make_{kind.__name__.lower()}": partial(self._make, kind) for kind in FORMS})

    def read(self, text: str) -> Any:
        """Return a rule's ``then``. A cell that is one known label, or never one, needs no quotation marks."""
        if text.casefold() == "unchanged" and self._labels.find(text):
            raise RuleError('"unchanged" is also a label here. Put double quotes around it to mean the label.')
        if label := self._labels.find(text):
            return label
        if text[:6].casefold() == "never " and (label := self._labels.find(text[6:].strip())):
            return Never(label)
        return GRAMMAR.read(_BEFORE_AN_ORDER.sub(r"\1 : ", text), self)

    def _name(self, word: Word) -> str:
        try:
            return self._labels.name(word.text)
        except RuleError as error:
            raise WordError(str(error), word.place) from None

    def _make(self, kind: type[Consequence], *given: tuple[str, Any]) -> Consequence:
        slots = iter(_SLOT.findall(FORMS[kind][0]))
        named = [
            (next(name for name, stated in slots if (stated or _KINDS.get(name, name)) == rule), value)
            for rule, value in given
        ]
        if issubclass(kind, Bound):
            return kind(*self._sides(*(value for _, value in named)))
        return kind(*(value for _, value in named[:1]), **dict(named[1:]))

    def _sides(self, left: _Words, right: _Words) -> list[Any]:
        """Before a lone number stands a label, even one that looks like a number. Any other name may be a column."""
        (first, factor), (other, limit) = left[0], right[0]
        if len(left) == len(right) == 1 and factor == 1 and other.numeric:
            return [self._name(first), limit * self.amount(other)[1]]

        def part(word: Word, factor: float) -> tuple[str | None, float]:
            if word.numeric:
                return None, factor * self.amount(word)[1]
            return self._labels.find(word.text) or word.text, factor

        return [[part(*own) for own in side] for side in (left, right)]

    def sum(self, *pieces: Any) -> tuple[str, _Words]:
        return "sum", [
            (word, sign * factor) for sign, (word, factor) in zip((1, *pieces[1::2]), pieces[::2], strict=True)
        ]

    def plus(self) -> int:
        return 1

    def minus(self) -> int:
        return -1

    def product(self, *words: Word) -> tuple[Word, float]:
        *numbers, last = sorted(words, key=lambda word: word.numeric, reverse=True)
        if not all(word.numeric for word in numbers):
            raise RuleError("A bound may multiply a name only by a number. Make a column of the product.")
        return last, math.prod(self.amount(word)[1] for word in numbers)

    def quotient(self, word: Word, divisor: Word) -> tuple[Word, float]:
        if not (number := self.amount(divisor)[1]):
            raise RuleError("It divides by zero. Correct the number.")
        return word, 1 / number

    def label(self, word: Word) -> tuple[str, Any]:
        return "label", self._name(word)

    def either(self, *words: Word) -> tuple[str, Any]:
        return "either", [self._name(word) for word in words]

    def every(self, *words: Word) -> tuple[str, Any]:
        return "every", self.either(*words)[1]

    def several(self, *words: Word) -> tuple[str, Any]:
        return "several", self.either(*words)[1]

    def amount(self, word: Word) -> tuple[str, Any]:
        return "amount", number(word, decimal_comma=self._comma)

    def tolerance(self, word: Word) -> tuple[str, Any]:
        value = self.amount(word)[1]
        return "tolerance", f"{100 * value:.15g}%" if word.typed.endswith("%") else value

    def order(self, *words: Word) -> tuple[str, Any]:
        return "ends", [word.text for word in words]

    def ends(self, low: Word, high: Word) -> tuple[str, Any]:
        return "ends", (self.amount(low)[1], self.amount(high)[1])

    def field(self, word: Word) -> tuple[str, Any]:
        if (field := self._field(word)) is None:
            raise WordError("A direction needs a column. Name one.", word.place)
        return "field", field

    def share(self, label: tuple[str, Any], amount: tuple[str, Any]) -> dict[str, float]:
        if not 0 <= amount[1] <= 1:
            raise RuleError(f"{amount[1]:g} is not a probability. Write 0 to 1, or 0% to 100%.")
        return {label[1]: amount[1]}

    def also(self) -> str:
        return "and"

    def comma(self) -> str:
        return ","

    def semicolon(self) -> str:
        return ";"

    def start(self, *pieces: Any) -> Any:
        found: list[Any] = []
        for link, part in zip((";", *pieces[1::2]), pieces[::2], strict=True):
            if link != ";":
                _check_link(found[-1], link, part)
            unfinished = [shares for shares in found if isinstance(shares, dict) and not _complete(shares)]
            if isinstance(part, dict) and (unfinished or (link == "," and isinstance(found[-1], dict))):
                shares = unfinished[0] if unfinished else found[-1]
                if shares.keys() & part.keys():
                    raise RuleError(f"{next(iter(part))!r} has two probabilities. Remove one.")
                shares.update(part)
            else:
                found.append(part.concepts[0] if type(part) is AnyOf and len(part.concepts) == 1 else part)
        parts_of(found)  # refuses probabilities that do not sum to 1
        return found[0] if len(found) == 1 else found


def _complete(shares: Mapping[str, float]) -> bool:
    return math.fsum(shares.values()) > 1 - SUM_TOLERANCE


def _check_link(before: Any, link: str, after: Any) -> None:
    """Refuse what two people would read in two ways."""
    if link == "," and not (isinstance(before, dict) and isinstance(after, dict)):
        raise RuleError("A comma can be read in two ways here. Write `or` between labels, and `and` between demands.")
    if isinstance(before, Never | NotTogether) and isinstance(after, AnyOf):
        raise RuleError(
            "'never A and B' can be read in several ways. Write 'never A or B', 'never A with B' or 'B and never A'."
        )
    if (isinstance(before, Implies) and isinstance(after, AnyOf)) or (
        isinstance(before, str | AnyOf) and isinstance(after, Implies)
    ):
        raise RuleError("`and` beside `implies` can be read in two ways. Write 'A with B implies C', or two rules.")


def _name_text(name: Field) -> str:
    return (
        f'"{name}"'
        if str(name).casefold() == RECORD
        else str(name)
        if isinstance(name, int)
        else GRAMMAR.quoted(str(name), numeric=False)
    )


def _filled(form: str, part: Consequence, regression: bool, must: str | None) -> str:
    """Return a form with a consequence's arguments. A cell leaves out those that were not stated."""

    def optional(found: re.Match[str]) -> str:
        name = _SLOT.findall(found[1])[0][0]
        usual = name == "within" and must is None and getattr(part, "fitted", False)
        return "" if getattr(part, name) is None or usual else found[1]

    def argument(found: re.Match[str]) -> str:
        if found[1] == "must":
            return str(must)
        value, kind = getattr(part, "concept" if found[1] == "score" else found[1]), found[2] or _KINDS.get(found[1])
        if isinstance(part, Bound) and not part.plain:
            if must is None and any(isinstance(name, int) for name, _ in value):
                raise RuleError("its bound reads a column by its position")
            return sum_text(value, lambda name: GRAMMAR.quoted(str(name), numeric=False), number_text)
        if found[1] in ("score", "concept"):
            return "the chance of " * (found[1] == "score" and not regression) + GRAMMAR.quoted(value)
        if kind in ("sum", "tolerance"):
            return number_text(value, percent=getattr(part, "percent", False) or (not regression and 0 <= value <= 1))
        if kind == "ends" and isinstance(value[0], str):
            return f": {', '.join(map(GRAMMAR.quoted, value))}"
        if kind == "ends":
            return f" from {' to '.join(map(number_text, value))}"
        if kind in ("either", "every", "several"):
            return (" or " if kind == "either" else " and " if must else " with ").join(map(GRAMMAR.quoted, value))
        return _name_text(value)

    return _SLOT.sub(argument, re.sub(r"\[(.*?)\]", optional, form))


def then_text(then: Any, *, regression: bool = False, must: str | None = None) -> str:
    """Return a rule's ``then`` as a cell. With ``must``, the verb that states its level, return it as a sentence."""
    given = list(_flattened(then))
    texts = []
    for part in given:
        if isinstance(part, Mapping):
            texts.append(
                ", ".join(f"{GRAMMAR.quoted(str(name))} {number_text(p, percent=True)}" for name, p in part.items())
            )
            texts[-1] = texts[-1] if must is None else f"the answers {must} be shared out as {texts[-1]}"
        elif type(part) in FORMS:
            texts.append(_filled(FORMS[type(part)][must is not None], part, regression, must))
        else:
            raise RuleError("its `then` is a consequence of your own")
    strict = any(
        isinstance(a, Never | NotTogether | Implies | Mapping) or isinstance(b, Implies) for a, b in pairwise(given)
    )
    return (", and " if must else "; " if strict else " and ").join(texts)


def _flattened(then: Any) -> Iterable[Any]:
    """Yield consequences, with soft ones as they were stated, before any rounding to a sum of 1."""
    if isinstance(then, list | tuple):
        for member in then:
            yield from _flattened(member)
    elif isinstance(then, Distribution):
        yield dict(zip(then.concepts, then.probabilities, strict=True))
    else:
        yield then if isinstance(then, Mapping) else parts_of(then)[0]
