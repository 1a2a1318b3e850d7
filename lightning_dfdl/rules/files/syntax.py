"""Parsing one cell. A keyword counts as one only where the grammar allows it, so ``state in CA, OR`` names Oregon."""

import difflib
import math
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import regex

from lightning_dfdl.errors import DFDLError, RuleError
from lightning_dfdl.rules.files.words import COMMAS, QUOTED, in_quotes, unquoted
from lightning_dfdl.tables.numbers import parse_number

MAX_NESTING = 50
_SIGNS = rf"<>=!*,;|()\[\]{{}}\u00d7\u2264\u2265\u2260\uff08\uff09{COMMAS}"
_PLAIN = rf"[^\s\"\u201c\u201d\u201e{_SIGNS}]"
_END = r"[+\-\u2212]?[$€£]?(?:\.?\d(?:[\d:T%\-]|[.{0}]\d)*|inf|\u221e)"
_WITH_COMMA, _WITHOUT = _END.format(","), _END.format("")
_ENDS = rf"\s*(?|({_WITH_COMMA})\s*(?:\.\.\.?|;|,\s)\s*({_WITH_COMMA})|({_WITHOUT}),({_WITHOUT}))\s*"
INTERVAL = regex.compile(rf"([\[(\]]){_ENDS}([\])\[])")
# Two values in round brackets are a list, as in SQL.
_AN_INTERVAL = rf"(?=[\[(\]])(?<=(?:\b[iI][nN]|=)\s*)(?!\((?:[^.\[\]()]|\.(?!\.))*\)){INTERVAL.pattern}"
_WORDS = regex.compile(
    rf"{_AN_INTERVAL}|{QUOTED}|['\u2018][^'\u2018\u2019]*['\u2019](?!\w)|(?:{_PLAIN}|(?<=\d),(?=\d)|(?<=\d)\s(?=%))+|[<>=!]+|\S"
)
_SAME = {
    **dict.fromkeys(f"|{COMMAS}", ","),
    "==": "=",
    "<>": "!=",
    "\u2260": "!=",
    "\u2264": "<=",
    "\u2265": ">=",
    "\u00d7": "*",
    "[": "(",
    "]": ")",
    "\uff08": "(",
    "\uff09": ")",
}
_BARE = re.compile(rf"(?!['\u2018]){_PLAIN}+")
_KIND = re.compile(
    r"(?P<NUMBER>[+\-\u2212]?(?:[.$€£]?\d|inf\Z))|(?P<QUOTED>[\"\u201c\u201e].|['\u2018].*['\u2019]\Z)"
    rf"|(?P<INTERVAL>[\[(\]].)|(?P<SIGN>[\"\u201c\u201d\u201e{_SIGNS}])",
    re.DOTALL,
)
_DESCRIBED = {"WORD": "a name or value", "NUMBER": "a number", "$END": "the end"}
_TERMINALS = "\n%declare WORD NUMBER QUOTED INTERVAL\n?atom: WORD | NUMBER | QUOTED\n"


class Word:
    """A word of a cell.

    Attributes:
        typed: The word as it was typed.
        place: Which of the cell's words it is, from 0.
        text: The word without its quotation marks.
        numeric: Whether it starts as a number or a date does.
    """

    __slots__ = ("numeric", "place", "quoted", "text", "typed")

    def __init__(self, typed: str, place: int, kind: str | None = None) -> None:
        self.typed, self.place, kind = typed, place, kind or _kind_of(typed)
        self.quoted, self.numeric = kind == "QUOTED", kind == "NUMBER"
        self.text = typed if not self.quoted else typed[1:-1] if typed[0] in "'\u2018" else unquoted(typed)


def _kind_of(typed: str) -> str:
    found = _KIND.match(typed)
    return str(found.lastgroup) if found else "WORD"


class WordError(RuleError):
    """A mistake that one word of a cell shows."""

    def __init__(self, message: str, place: int = 0) -> None:
        super().__init__(message)
        self.place = place


def number(word: Word, *, decimal_comma: bool) -> float:
    """Read a word as a number. A percentage is the number nearest to what was typed: 99.9% is 0.999."""
    try:
        value = parse_number(word.typed, decimal_comma=decimal_comma)
    except DFDLError as error:
        raise WordError(str(error), word.place) from None
    return float(f"{value:.15g}") if word.typed.endswith("%") else value


def number_text(value: float, *, percent: bool = False) -> str:
    """Return a number as it is read back exactly."""
    if percent and math.isfinite(value):
        short = f"{100 * value:.12g}"
        if "e" not in short and float(f"{float(short) / 100:.15g}") == value:
            return f"{short}%"
    return repr(float(value)).removesuffix(".0")


class _Node(NamedTuple):
    action: str
    children: tuple["_Node | int", ...]  # a number is a word's place


class _Stuck(NamedTuple):
    place: int
    expected: tuple[str, ...]


class Grammar:
    """A Lark grammar over ``atom``, ``NUMBER`` and quoted keywords, whose rules' aliases name a reader's methods.

    The cells of a large sheet have few shapes, such as ``WORD < NUMBER and WORD = WORD``, and each is parsed once.
    """

    def __init__(self, rules: str, hint: Callable[[Sequence[str], int], str]) -> None:
        self._rules, self._hint = rules, hint
        self.keywords = frozenset(re.findall(r'"([^"]+)"', rules))
        self._parsed = lru_cache(20_000)(self._parse)
        self._spellings = {word: word for word in self.keywords} | {
            sign: same for sign, same in _SAME.items() if same in self.keywords
        }

    @cached_property
    def _lark(self) -> Any:
        from lark import Lark  # it takes a while to load

        return Lark(self._rules + _TERMINALS, parser="lalr", lexer="basic", maybe_placeholders=False)

    @cached_property
    def _terminals(self) -> dict[str, str]:
        return {terminal.pattern.value: terminal.name for terminal in self._lark.terminals}

    def _parse(self, shape: tuple[str, ...]) -> _Node | _Stuck:
        from lark import Token, UnexpectedToken

        parser, fed = self._lark.parse_interactive(), list[Any]()
        for place, kind in enumerate((*shape, "$END")):
            terminal = self._terminals.get(kind, kind)
            if kind in self.keywords and (kind.isalpha() or kind in "+-/:") and terminal not in parser.choices():
                terminal = "WORD"
            try:
                tree = parser.feed_token(token := Token(terminal, place))
            except UnexpectedToken:
                return _Stuck(place, self._expected_after(fed))
            fed.append(token)
        return _node(tree)

    def _expected_after(self, tokens: Sequence[Any]) -> tuple[str, ...]:
        parser = self._lark.parse_interactive()  # the one that failed has lost its place
        for token in tokens:
            parser.feed_token(token)
        accepted = parser.accepts()
        keywords = sorted(text for text in self.keywords if self._terminals[text] in accepted)
        plain = [text for text in keywords if f"{text}s" not in keywords and f"{text}es" not in keywords]
        return (*plain, *(name for name in _DESCRIBED if name in accepted))

    def read(self, text: str, reader: Any) -> Any:
        """Return what a reader makes of a cell. An error shows the cell, and points at the wrong word."""
        typed = [found[0] for found in _WORDS.finditer(text)]
        try:
            shape = tuple([self._spellings.get(word.casefold()) or _kind_of(word) for word in typed])
            if len(shape) > MAX_NESTING:
                _check_nesting(shape)
            tree = self._parsed(shape)
            if isinstance(tree, _Stuck):
                raise WordError(self._complaint(typed, tree), tree.place)
            reader.length = len(typed)
            return _evaluated(tree, typed, shape, reader)
        except WordError as error:
            raise RuleError(f"{error}\n{_pointer(text, error.place)}") from None

    def _complaint(self, typed: Sequence[str], stuck: _Stuck) -> str:
        word = typed[stuck.place] if stuck.place < len(typed) else ""
        if word in ('"', "\u201c", "\u201d", "\u201e"):
            return "This quotation mark has no partner. Close it, and write one that is part of the text twice."
        wrong = f"{word[:60]!r} cannot stand here." if word else "It ends too soon."
        keywords = [name for name in stuck.expected if name not in _DESCRIBED]
        turned = [word[::-1]] if not word.isalnum() and word[::-1] in keywords else []  # => for >=
        if near := word and (turned or difflib.get_close_matches(word[:60].casefold(), keywords, 1, 0.6)):
            return f"{wrong} Did you mean {near[0]!r}?"
        return f"{wrong} {self._hint(typed, stuck.place)}Expected {_either(stuck.expected)}."

    def quoted(self, text: str, *, numeric: bool = True) -> str:
        """Return a name or value as it is read back. Without ``numeric``, one that looks like a number is quoted."""
        bare = (
            _BARE.fullmatch(text) and text.casefold() not in self.keywords and (numeric or _kind_of(text) != "NUMBER")
        )
        return text if bare and not text.startswith("%") else in_quotes(text)


def _node(tree: Any) -> _Node:
    children = (_node(child) if hasattr(child, "children") else child.value for child in tree.children)
    return _Node(str(tree.data), tuple(children))


def _evaluated(node: _Node, typed: Sequence[str], shape: Sequence[str], reader: Any) -> Any:
    arguments = [
        Word(typed[child], child, shape[child]) if isinstance(child, int) else _evaluated(child, typed, shape, reader)
        for child in node.children
    ]
    try:
        return getattr(reader, node.action)(*arguments)
    except WordError:
        raise
    except DFDLError as error:
        raise WordError(str(error), _last_word(node)) from None


def _last_word(node: _Node | int) -> int:
    return node if isinstance(node, int) else _last_word(node.children[-1]) if node.children else 0


def _check_nesting(shape: Sequence[str]) -> None:
    negations = [0]  # how many `not` are open inside each open bracket
    signs = 0  # of arithmetic, in one comparison
    for place, kind in enumerate(shape):
        signs = signs + (kind in "+-*/") if kind not in ("and", "or", ",", ";") else 0
        if signs > MAX_NESTING:
            raise WordError(
                f"It has more than the limit of {MAX_NESTING} signs in one sum. Make a column of it.", place
            )
        if kind == "(":
            negations.append(0)
        elif kind == ")" and len(negations) > 1:
            negations.pop()
        elif kind == "not":
            negations[-1] += 1
        else:
            negations[-1] = 0
            continue
        if max(len(negations) - 1, sum(negations)) > MAX_NESTING:
            raise WordError(f"It nests deeper than the limit of {MAX_NESTING}. Split it into several rules.", place)


def _either(expected: Iterable[str]) -> str:
    names = [_DESCRIBED.get(name, repr(name)) for name in expected]
    names = [name for name in names if name != "a number" or "a name or value" not in names]
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} or {names[-1]}"


def _pointer(text: str, place: int) -> str:
    """Return two lines: the stretch of a cell around a word, and marks under that word."""
    from rich.cells import cell_len

    spans = [found.span() for found in _WORDS.finditer(text)]
    start, end = spans[place] if place < len(spans) else (len(text), len(text) + 1)
    end = min(end, start + 40)
    flat = "".join(sign if sign.isprintable() else " " for sign in text[max(start - 50, 0) : end + 25])
    before = ("..." if start > 50 else "") + flat[: min(start, 50)]
    word, after = flat[min(start, 50) :][: end - start], flat[min(start, 50) + end - start :]
    more = "..." if len(text) > end + 25 else ""
    return f"      {before}{word}{after}{more}\n      {' ' * cell_len(before)}{'^' * max(cell_len(word), 1)}"
