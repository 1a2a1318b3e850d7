"""Matchers of text and codes."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lightning_dfdl.rules.declarative import listed_texts
from lightning_dfdl.rules.matchers.base import Anchor, FieldMatcher
from lightning_dfdl.rules.patterns import compile_pattern, search_in_time
from lightning_dfdl.rules.records import Field, items
from lightning_dfdl.rules.values import text_of
from lightning_dfdl.rules.words import DOTLESS, find_whole, folded_words, readings, words_in


@dataclass(frozen=True, init=False)
class Contains(FieldMatcher):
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
        for text in map(text_of, items(value)):
            if self._found_in(text) or (self._turkish and "I" in text and self._found_in(text.replace("I", DOTLESS))):
                return True
        return False

    def _anchors(self) -> list[Anchor] | None:
        words = self._by_longest_word
        return None if "" in words else [Anchor(self.field, "word", word.replace(DOTLESS, "i")) for word in words]


@dataclass(frozen=True)
class Regex(FieldMatcher):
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

    def _holds(self, value: Any) -> bool:
        compiled = vars(self)["_compiled"]
        return any(search_in_time(compiled, text_of(item)) for item in items(value))


@dataclass(frozen=True, init=False)
class Prefix(FieldMatcher):
    """The text starts with one of these prefixes, as a code starts with its category.

    Args:
        prefixes: One prefix, or several. Letter case counts.
        field: The field that holds the code, or a list of codes.

    >>> Prefix("250", "codes")({"codes": ["401.9", "250.01"]})
    True
    """

    prefixes: tuple[str, ...]
    field: Field

    def __init__(self, prefixes: str | Iterable[str], field: Field = None) -> None:
        vars(self).update(prefixes=listed_texts(prefixes, "The list of prefixes"), field=field)

    def _holds(self, value: Any) -> bool:
        return any(text_of(item).startswith(self.prefixes) for item in items(value))

    def _anchors(self) -> list[Anchor]:
        return [Anchor(self.field, "prefix", prefix) for prefix in self.prefixes]
