"""What counts as one word, and as the same word, in any script."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache

import regex

_UNSPACED = (
    "".join(
        rf"\p{{{script}}}" for script in ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
    )
    + "\u30fc\uff70"
)  # the long-vowel marks, which the two kana share
_LETTER = rf"[\w--[{_UNSPACED}\p{{Extended_Pictographic}}\p{{Enclosing_Mark}}\p{{Variation_Selector}}]]"
# In a script that is written without spaces, a word may start or end at any character.
WORD = regex.compile(rf"(?V1){_LETTER}+|[\w&&[{_UNSPACED}]]")
_SPACED = regex.compile(rf"(?V1){_LETTER}")
_ASCII_WORD = re.compile(r"\w+", re.ASCII)
DOTLESS = "\N{LATIN SMALL LETTER DOTLESS I}"
_INVISIBLE = regex.compile(r"\p{Default_Ignorable_Code_Point}")
_PLAIN_FORMS = {
    **{wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)},
    **dict.fromkeys(map(ord, "\u2018\u2019\u02bc"), ord("'")),
    ord("\N{ZERO WIDTH SPACE}"): ord(" "),
}


def _folded(text: str) -> str:
    if text.isascii():
        return " ".join(text.lower().split())
    plain = " ".join(_INVISIBLE.sub("", text.translate(_PLAIN_FORMS)).split())
    return unicodedata.normalize("NFC", plain.casefold().replace("i\N{COMBINING DOT ABOVE}", "i"))


def readings(text: str) -> list[str]:
    """Return a text in lower case, singly spaced. A capital I gives two readings: in Turkish it has no dot."""
    return [_folded(text), _folded(text.replace("I", DOTLESS))] if "I" in text else [_folded(text)]


def words_in(folded: str) -> list[str]:
    """Return the words of one reading."""
    found: list[str] = (_ASCII_WORD if folded.isascii() else WORD).findall(folded)
    return found


@lru_cache(maxsize=16)
def folded_words(text: str) -> tuple[str, frozenset[str]]:
    """Return a text's first reading, and its words. Cached, since many rules read one text in turn."""
    folded = _folded(text)
    return folded, frozenset(words_in(folded))


def index_words(text: str) -> Iterable[str]:
    """Return a text's words as an index knows them, which does not tell an i from one without a dot."""
    words = folded_words(text)[1]
    return [word.replace(DOTLESS, "i") for word in words] if DOTLESS in text else words


def find_whole(phrase: str, text: str) -> Iterator[int]:
    """Yield where a phrase starts in a text, unless it starts or ends inside a word there."""
    start = text.find(phrase)
    while start >= 0:
        if not _inside_a_word(text, start) and not _inside_a_word(text, start + len(phrase)):
            yield start
        start = text.find(phrase, start + 1)


def _inside_a_word(text: str, cut: int) -> bool:
    return 0 < cut < len(text) and bool(_SPACED.match(text[cut - 1]) and _SPACED.match(text[cut]))
