"""Lists and ranges inside one cell. Double quotes keep an item whole, and ``""`` inside them is one quotation mark."""

import math
import re
from collections.abc import Iterable

from lightning_dfdl.errors import RuleError
from lightning_dfdl.frames import Field
from lightning_dfdl.rules.matchers import Between
from lightning_dfdl.tables.numbers import parse_number, with_point

QUOTED = r'"(?:[^"]|"")*"|[\u201c\u201e][^\u201c\u201d]*[\u201c\u201d]'  # a word processor curls them
COMMAS = "\uff0c\u3001\uff64\u060c\uff1b\u061b"  # those of Chinese, Japanese and Arabic, and their semicolons
LIST = rf"[,;|\n\r{COMMAS}]"
GROUPED = re.compile(r"(?<![\d,.])[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?(?!,?\d)")
_RANGE_MARKS = (r"\.{2,}|…", r"\bto\b|\band\b", r"[;\u2013\u2014]", r"(?<=[\d%])\s*-", r",\s")


def split(text: str, separator: str) -> list[str]:
    """Split at a pattern, but not inside quotes that open an item. The pieces keep their quotes."""
    pieces, start = [], 0
    for found in re.finditer(rf"(?<![^\s,;|/:={COMMAS}])(?:{QUOTED})|({separator})", text, re.IGNORECASE):
        if found.group(1) is not None:
            pieces.append(text[start : found.start()])
            start = found.end()
    return [piece.strip() for piece in [*pieces, text[start:]]]


def unquoted(item: str) -> str:
    """Return an item without the quotes around it."""
    return item[1:-1].replace('""', '"') if re.fullmatch(QUOTED, item) else item


def items(text: str) -> list[str]:
    """Return the items of a list whose separators are commas, semicolons, bars or line breaks."""
    return [unquoted(piece) for piece in split(text, LIST) if piece]


def values(text: str, *, decimal_comma: bool) -> list[str]:
    """Like ``items``, but refuses ``2,5`` and ``50,000`` where that could be one number or two."""
    for piece in split(text, r"[;|\n\r]|,\s"):
        if (number := with_point(piece, decimal_comma=decimal_comma)) != piece:
            raise RuleError(f"{piece} could be one number or two. Write {number}, or {piece.replace(',', ', ')}.")
        bare = re.sub(QUOTED, "", piece)
        if found := re.search(r"\d+(?:,000)+(?!\d)", bare) or (
            "," not in GROUPED.sub("", bare) and GROUPED.search(bare)
        ):
            raise RuleError(
                f"{found[0]} could be one number or a list. Write {found[0].replace(',', '')}, or "
                f"{found[0].replace(',', ', ')}, or put double quotes around the item to keep it as it is."
            )
    return items(text)


def in_quotes(text: str) -> str:
    """Put quotes around a text, and double its own."""
    return '"' + text.replace('"', '""') + '"'


def quoted(item: object, special: str = rf"[,;|/:=\n\r{COMMAS}]") -> str:
    """Put quotes around an item if it would not be read back whole."""
    text = str(item)
    plain = (
        text
        and text == text.strip()
        and not re.search('["\u201c\u201e]', text)
        and not re.search(special, text, re.IGNORECASE)
    )
    return text if plain else in_quotes(text)


def joined(members: Iterable[object]) -> str:
    """Return a list as the text of a cell."""
    return ", ".join(map(quoted, members))


def parse_range(text: str, field: Field = None, decimal_comma: bool = False) -> Between:
    """Read a range as people write one: ``18 to 65``, ``>= 65``, ``[0, 0.5)``."""

    def number(part: str, missing: float) -> float:
        return parse_number(part, decimal_comma=decimal_comma) if part.strip() else missing

    if found := re.fullmatch(r"(?:>=|≥)(.+)|(.+)\+", text):
        return Between(number(found[1] or found[2], -math.inf), math.inf, field)
    if found := re.fullmatch(r"(<=|≤|<)(.+)", text):
        return Between(-math.inf, number(found[2], math.inf), field, found[1] != "<")
    if text.startswith(">"):
        return Between(math.nextafter(number(text[1:], -math.inf), math.inf), math.inf, field)
    inner = text[1:-1] if text[0] == "[" and text[-1] in "])" else text
    for mark in _RANGE_MARKS if decimal_comma else (*_RANGE_MARKS, ","):
        ends = re.split(mark, inner, flags=re.IGNORECASE)
        if len(ends) == 2 and any(map(str.strip, ends)):
            if mark == "," and inner == text and GROUPED.fullmatch(text):
                raise RuleError(
                    f"{text} could be one number or a range. Write it as {ends[0]} to {ends[1]}, or with <."
                )
            return Between(number(ends[0], -math.inf), number(ends[1], math.inf), field, not text.endswith(")"))
    raise RuleError(f"{text!r} is not a range. Write it as 18 to 65, or >= 65, or < 18.")
