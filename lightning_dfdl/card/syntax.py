"""Reading clause text. Every mistake is reported at once, by line and column."""

import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from lightning_dfdl._files import check_version
from lightning_dfdl.card.statement import Direction, Literal, Statement
from lightning_dfdl.card.tokens import Mistake, Token, Tokens
from lightning_dfdl.errors import ClauseError, suggest

VERSION = 1
CHOICES = {"conjunction": ("mean", "lukasiewicz"), "cost": ("linear", "log")}
NAME_LISTS = ("classes", "predicates")
_SHOWN = 10


class _Side(NamedTuple):
    """What stands on one side of an arrow: names, each with its ``not``."""

    names: list[tuple[Token, Token | None]]
    disjunction: bool


def read(text: str, given: Mapping[str, Any], source: str) -> tuple[list[Statement], dict[str, Any]]:
    """Return the statements, and the settings from ``given`` or else from the text's own declarations."""
    # Before anything else, since a newer format may hold lines that this parser would call mistakes.
    lines = re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff"))
    for line in lines:
        if found := re.match(r"\s*format\s*:\s*([^\s#]*)", line, re.IGNORECASE):
            check_version(int(found[1]) if found[1].isdecimal() else found[1], VERSION, source or "The clause text")
    return _Reader(source).read(lines, given)


def check_apart(classes: Sequence[str], predicates: Sequence[str]) -> None:
    """Refuse a name that a clause could mean in two ways."""
    if both := sorted(set(classes) & set(predicates)):
        raise ClauseError(f"{both[0]!r} is both a class and a predicate. Rename one, for example to 'is_{both[0]}'.")


class _Reader:
    def __init__(self, source: str) -> None:
        self.source = source
        self.problems: list[tuple[int, int, str]] = []
        self.settings: dict[str, Any] = {}
        self.tied: dict[str, float] = {}

    @contextmanager
    def _on_line(self, number: int) -> Iterator[None]:
        try:
            yield
        except Mistake as mistake:
            self.problems.append((number, mistake.column, str(mistake)))

    def _raise_problems(self) -> None:
        prefix = f"{self.source}, " if self.source else ""
        lines = [f"{prefix}line {line}, column {column}: {text}" for line, column, text in sorted(self.problems)]
        if lines:
            more = [f"... and {len(lines) - _SHOWN} more."] if len(lines) > _SHOWN else []
            raise ClauseError("\n".join([*lines[:_SHOWN], *more]))

    def read(self, lines: Sequence[str], given: Mapping[str, Any]) -> tuple[list[Statement], dict[str, Any]]:
        clause_lines, statements = [], []
        for number, line in enumerate(lines, 1):
            with self._on_line(number):
                tokens = Tokens(line)
                if tokens.peek(1).kind == ":":
                    self._declaration(tokens)
                elif tokens.peek().kind != "end":
                    clause_lines.append((number, tokens))
        if not clause_lines:
            self._raise_problems()
            raise ClauseError(f"{self.source or 'The text'} has no clauses. Write one, such as 'class => predicate'.")
        for key in NAME_LISTS:
            if key in given and self.settings.get(key, list(given[key])) != list(given[key]):
                raise ClauseError(f"The {key} that you passed differ from those that the text declares. Leave one out.")
            if key not in given and key not in self.settings:
                self._raise_problems()
                raise ClauseError(f"The {key} are unknown. Pass {key}=[...], or add a line '{key}: first, second'.")
        self.settings.update(given)
        check_apart(self.settings["classes"], self.settings["predicates"])
        self.classes, self.predicates = (_by_spelling(self.settings[key]) for key in NAME_LISTS)
        for number, tokens in clause_lines:
            with self._on_line(number):
                statements.append(self._statement(tokens))
        self._raise_problems()
        weighted = [replace(one, weight=self.tied[one.tie]) if one.tie in self.tied else one for one in statements]
        return weighted, self.settings

    def _declaration(self, tokens: Tokens) -> None:
        key = tokens.expect("the name of a setting", "name")
        tokens.accept(":")
        name, values = key.text.casefold(), []
        while not tokens.accept("end"):
            values.append(tokens.expect("a name", "name"))
            tokens.expect("a comma", ",", "end")
        if name in NAME_LISTS:  # a long list may go on over several declarations
            self.settings.setdefault(name, []).extend(value.text for value in values)
        elif name in CHOICES:
            choice = " ".join(value.text for value in values).casefold().replace("ł", "l")
            if choice not in CHOICES[name]:
                raise Mistake((values or [key])[0].column, f"{name} is {choice!r}. {suggest(choice, CHOICES[name])}")
            if self.settings.setdefault(name, choice) != choice:
                raise Mistake(key.column, f"{name} is set twice. Remove one line.")
        elif name != "format":
            raise Mistake(key.column, f"unknown setting {key}. {suggest(name, ['format', *NAME_LISTS, *CHOICES])}")

    def _statement(self, tokens: Tokens) -> Statement:
        left = _side(tokens)
        arrow = tokens.expect("'and', 'or', => or <=>", "=>", "<=>")
        right = _side(tokens)
        weight, tie = self._weight(tokens) if tokens.accept("[") else (1.0, None)
        tokens.expect("'and', 'or', a [weight] or the end of the line", "end")

        names = [token for token, _ in (*left.names, *right.names)]
        labels = [token for token in names if _lookup(self.classes, token)]
        for token in names:
            if token not in labels and _lookup(self.predicates, token) is None:
                known = [*self.settings["predicates"], *([] if labels else self.settings["classes"])]
                kind = "predicate" if labels else "predicate or class"
                raise Mistake(token.column, f"unknown {kind} {token}. {suggest(token.text, known)}")
        if not labels:
            raise Mistake(names[0].column, "the clause names no class. Put one class alone on one side of the arrow.")
        if len(labels) > 1:
            raise Mistake(
                labels[1].column, f"the clause names two classes, {labels[0]} and {labels[1]}. Write one for each."
            )
        own, body = (left, right) if labels[0].column < arrow.column else (right, left)
        if len(own.names) > 1:
            raise Mistake(labels[0].column, f"the class {labels[0]} must stand alone on its side of the arrow.")
        if negation := own.names[0][1]:
            raise Mistake(negation.column, "a class cannot be negated. Write 'a => not class' as 'class => not a'.")
        one_way = Direction.NECESSARY if own is left else Direction.SUFFICIENT
        literals = tuple(Literal(_lookup(self.predicates, name) or "", bool(no)) for name, no in body.names)
        label = _lookup(self.classes, labels[0]) or ""
        direction = Direction.BOTH if arrow.kind == "<=>" else one_way
        return Statement(label, direction, literals, body.disjunction, weight, tie)

    def _weight(self, tokens: Tokens) -> tuple[float, str | None]:
        """Read ``2.5]``, ``name]`` or ``name = 2.5]``."""
        first = tokens.expect("a weight or its name", "name")
        number: Token | None
        if tokens.accept("="):
            tie, number = first.text, tokens.expect("a weight", "name")
        elif re.match(r"[-+\N{MINUS SIGN}.\d]|(nan|inf)$", first.text, re.IGNORECASE):
            tie, number = None, first
        else:
            tie, number = first.text, None
        tokens.expect("] (decimals take a point)" if tokens.peek().kind == "," else "]", "]")
        if number is None:
            return 1.0, tie
        try:
            weight = float(number.text)
        except ValueError:
            weight = math.nan
        if not 0 < weight < math.inf:
            raise Mistake(number.column, f"the weight {number} is not a number above 0. To drop a clause, delete it.")
        if tie is not None and self.tied.setdefault(tie, weight) != weight:
            raise Mistake(number.column, f"the weight {tie!r} is {self.tied[tie]:g} above. Give it one value.")
        return weight, tie


def _side(tokens: Tokens) -> _Side:
    names, connective = [], None
    while True:
        negation = tokens.accept("not")
        names.append((tokens.expect("a class or a predicate", "name"), negation))
        joiner = tokens.accept("and", "or")
        if joiner is None:
            return _Side(names, connective == "or")
        if connective not in (None, joiner.kind):
            raise Mistake(joiner.column, "a clause cannot mix 'and' with 'or'. Write one clause for each part.")
        connective = joiner.kind


def _by_spelling(names: Sequence[str]) -> dict[str, str]:
    """Editors differ in how they encode an accented letter, so a name also answers to its composed form."""
    return {**{unicodedata.normalize("NFC", name): name for name in names}, **{name: name for name in names}}


def _lookup(names: Mapping[str, str], token: Token) -> str | None:
    return names.get(token.text, names.get(unicodedata.normalize("NFC", token.text)))
