"""The ``then`` cell, read and written."""

import re
from collections.abc import Iterable
from itertools import pairwise

from lightning_dfdl.errors import RuleError
from lightning_dfdl.rules.consequences import AnyOf, Consequence, Never, Unchanged
from lightning_dfdl.rules.files import words
from lightning_dfdl.rules.files.labels import Labels

Hard = AnyOf | Never | Unchanged
_KEYWORDS = r"\b(or|and|never|unchanged)\b"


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


def label_text(name: str) -> str:
    """Return a label as it stands in the cell."""
    return words.quoted(name, _KEYWORDS)


def then_text(parts: Iterable[Consequence]) -> str:
    """Return the cell for some consequences."""
    return " and ".join(
        "unchanged"
        if isinstance(part, Unchanged)
        else "never " * isinstance(part, Never) + " or ".join(map(label_text, part.names))
        for part in sorted(parts, key=lambda part: isinstance(part, Never))
    )
