"""The ``then`` cell, read and written."""

import re
from collections.abc import Iterable
from itertools import pairwise

from lightning_dfdl.errors import RuleError, suggester
from lightning_dfdl.rules._file import words
from lightning_dfdl.rules.consequences import AnyOf, Never, Unchanged
from lightning_dfdl.tables.sheet import composed

Hard = AnyOf | Never | Unchanged
_KEYWORDS = r"\b(or|and|never|unchanged)\b"


class ThenReader:
    """Reads consequences over known names. Without any, every name is taken as it stands."""

    def __init__(self, known: Iterable[str] | None) -> None:
        self._known = None if known is None else dict.fromkeys(known)
        self._folded: dict[str, list[str]] = {}
        for name in self._known or ():
            self._folded.setdefault(composed(name).casefold(), []).append(name)
        self._suggest = suggester(self._known or ())

    def _lookup(self, text: str) -> str | None:
        alike = self._folded.get(text.casefold(), [])
        return text if text in alike else alike[0] if len(alike) == 1 else None

    def _name(self, text: str) -> str:
        text = words.unquoted(text)
        if not text:
            raise RuleError("A label is missing. Write a label, or X or Y, or never X, or unchanged.")
        name = text if self._known is None else self._lookup(text)
        if name is None:
            raise RuleError(f"{text!r} is not a label or concept. {self._suggest(text)}")
        return name

    def _names(self, text: str) -> list[str]:
        pieces = [text] if self._lookup(text) else words.split(text, r"\sor\s")
        return [self._name(piece) for piece in pieces]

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


def label_text(name: str) -> str:
    """Return a label as it stands in the cell."""
    return words.quoted(name, _KEYWORDS)


def then_text(parts: Iterable[Hard]) -> str:
    """Return the cell for some consequences."""
    return " and ".join(
        "unchanged"
        if isinstance(part, Unchanged)
        else "never " * isinstance(part, Never) + " or ".join(map(label_text, part.concepts))
        for part in sorted(parts, key=lambda part: isinstance(part, Never))
    )
