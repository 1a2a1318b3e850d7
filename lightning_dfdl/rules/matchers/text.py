"""Matchers of text and codes."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lightning_dfdl.frames import Column, Field, Frame, Use
from lightning_dfdl.frames.cells import text_of
from lightning_dfdl.frames.column import Array
from lightning_dfdl.rules.arguments import listed_texts
from lightning_dfdl.rules.matchers.base import Anchor, Condition, Style
from lightning_dfdl.rules.patterns import compile_pattern, search_in_time
from lightning_dfdl.rules.words import DOTLESS, find_whole, folded_words, index_words, readings, words_in


def _words(use: Use, value: object) -> Iterable[Hashable]:
    return index_words(text_of(value))


@dataclass(frozen=True, init=False)
class Contains(Condition):
    """The text holds one of these words or phrases, whole and in any letter case.

    In a script without spaces, such as Chinese, Japanese or Thai, a word is found anywhere. Straight and curly
    apostrophes count as one, and invisible characters do not count.

    Args:
        words: One word or phrase, or several.
        field: The field that holds the text. Without one, the record is the text.

    >>> Contains(["prize", "free gift"])("A FREE  gift!"), Contains("prize")("surprized")
    (True, False)
    """

    words: tuple[str, ...]
    field: Field

    def __init__(self, words: str | Iterable[str], field: Field = None) -> None:
        vars(self).update(words=listed_texts(words, "The word list"), field=field)

    @cached_property
    def _by_longest_word(self) -> dict[str, list[str]]:
        """Searching a text for every phrase is far slower than looking up its words."""
        terms: dict[str, list[str]] = {}
        for term in dict.fromkeys(term for word in self.words for term in readings(word) if term):
            terms.setdefault(max(words_in(term), key=len, default=""), []).append(term)
        return terms

    @cached_property
    def _turkish(self) -> bool:
        return any(DOTLESS in word for word in self.words)

    def _found_in(self, text: str) -> bool:
        terms, (folded, words) = self._by_longest_word, folded_words(text)
        for word in (*(terms.keys() & words if len(terms) > 8 else filter(words.__contains__, terms)), ""):
            for term in terms.get(word, ()):
                if term == word or next(find_whole(term, folded), None) is not None:
                    return True
        return False

    def _holds(self, value: Any) -> bool:
        text = text_of(value)
        return self._found_in(text) or (self._turkish and "I" in text and self._found_in(text.replace("I", DOTLESS)))

    @cached_property
    def _keys(self) -> set[str] | None:
        words = self._by_longest_word
        return None if "" in words else {word.replace(DOTLESS, "i") for word in words}

    def test(self, *columns: Column) -> Array:
        (column,) = columns
        return column.passes(self._holds, None if self._keys is None else set(column.places_of(_words, self._keys)))

    def anchors(self, uses: Mapping[Field, Use]) -> list[Anchor] | None:
        return None if self._keys is None else [Anchor(self.field, _words, word) for word in self._keys]

    def clause(self, style: Style) -> tuple[str, str, str]:
        return style.field(self.field), "contains", style.words(self.words)


@dataclass(frozen=True)
class Regex(Condition):
    """The pattern is found somewhere in the text.

    A search that takes over a second raises, so a pattern that backtracks without end cannot hang a run.

    Args:
        pattern: A regular expression. Start it with ``(?i)`` to ignore letter case.
        field: The field that holds the text. Without one, the record is the text.

    >>> Regex("check.*out")("check it out")
    True
    """

    pattern: str
    field: Field = None

    def __post_init__(self) -> None:
        vars(self)["_compiled"] = compile_pattern(self.pattern)

    def test(self, *columns: Column) -> Array:
        return columns[0].passes(lambda value: search_in_time(vars(self)["_compiled"], text_of(value)))

    def truth(self, frame: Frame, asked: Array = None) -> Array:
        return frame.only(asked, super().truth)  # a search is slow, so it spares the rows that are not asked

    def clause(self, style: Style) -> tuple[str, str, str]:
        return style.field(self.field), "matches", style.quoted(self.pattern)


@dataclass(frozen=True)
class _Start:
    """Indexes a code by its first characters."""

    length: int

    def __call__(self, use: Use, value: object) -> Iterable[Hashable]:
        use.refuse_list(text := text_of(value))
        return (use.spelt(text)[: self.length],)


@dataclass(frozen=True, init=False)
class Prefix(Condition):
    """The text starts with one of these prefixes, as a code starts with its category.

    Args:
        prefixes: One prefix, or several. Letter case counts only as it does for ``OneOf``.
        field: The field that holds the code, or a list of codes.

    >>> Prefix("250", "codes")({"codes": ["401.9", "250.01"]})
    True
    """

    prefixes: tuple[str, ...]
    field: Field

    def __init__(self, prefixes: str | Iterable[str], field: Field = None) -> None:
        vars(self).update(prefixes=listed_texts(prefixes, "The list of prefixes"), field=field)

    @property
    def texts(self) -> tuple[str, ...]:
        return self.prefixes

    def test(self, *columns: Column) -> Array:
        (column,) = columns
        keys = map(column.use.spelt, self.prefixes)
        return column.holding([place for key in keys for place in column.places_of(_Start(len(key)), [key])])

    def anchors(self, uses: Mapping[Field, Use]) -> list[Anchor]:
        return [Anchor(self.field, _Start(len(key)), key) for key in map(uses[self.field].spelt, self.prefixes)]

    def clause(self, style: Style) -> tuple[str, str, str]:
        return style.field(self.field), "starts with", style.words(self.prefixes)
