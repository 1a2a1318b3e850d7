"""Cells that hold a list or a date, and values as cells."""

import json
import re
from collections.abc import Iterable
from datetime import date, datetime, time
from typing import Any

from lightning_dfdl.errors import DataError

NO_VALUE = frozenset({"", "na", "n/a", "nan", "nat", "null", "<na>", "#n/a"})  # in lower case
NO_NUMBER = NO_VALUE | {"none", "?"}  # among words, these may be values
_BRACKETED = re.compile(r"\[.*\]|\{.*\}|\((?:\s*['\"].*)?\)|set\(\)", re.DOTALL)
_ITEM = re.compile(r"""(?:np\.\w+\()?("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')\)?|([^\s,;][^,;]*)""")
_DAYS = ("%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d-%b-%Y")
_DAYS_IN_WORDS = ("%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y")
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


def as_text(value: Any) -> str:
    """Return a value as a cell, from which it can be read again."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, list | tuple):
        return json.dumps([as_text(item) for item in value], ensure_ascii=False)
    if value is None or value != value:
        return ""
    if isinstance(value, datetime) and value.time() == time.min:
        return value.date().isoformat()
    return value.isoformat(" ", "microseconds").replace(".000000", "") if isinstance(value, datetime) else str(value)


def printed_list(text: str) -> list[str] | None:
    """Return the items of a list as Python, NumPy or JSON print it, and ``None`` for any other text.

    >>> printed_list("['aspirin', 'vitamin D']"), printed_list("aspirin")
    (['aspirin', 'vitamin D'], None)
    """
    if not _BRACKETED.fullmatch(text):
        return None
    found = _ITEM.findall("" if text == "set()" else text[1:-1])
    return [_unescaped(quoted[1:-1]) if quoted else bare.strip() for quoted, bare in found]


def _unescaped(text: str) -> str:
    return re.sub(r"\\u([0-9a-fA-F]{4})|\\(.)", lambda found: found[2] or chr(int(found[1], 16)), text)


def read_dates(texts: Iterable[str]) -> dict[str, date]:
    """Return the date of each text that holds one. The column as a whole must show whether the day comes first."""
    dates: dict[str, date] = {}
    others = []
    for text in dict.fromkeys(texts):
        try:
            dates[text] = datetime.fromisoformat(text.replace("Z", "+00:00") if text[4:5] == "-" else "")
        except ValueError:
            others += [text] if any(map(str.isdigit, text)) else []
    readings = [_read_all(others, day) for day in (*_DAYS, *_DAYS_IN_WORDS)] if others else [{}]
    best = max(readings, key=len)
    for rival in (reading for reading in readings if reading.keys() == best.keys() and reading != best):
        text = next(text for text in best if best[text] != rival[text])
        raise DataError(
            f"{text!r} could be {best[text]:%Y-%m-%d} or {rival[text]:%Y-%m-%d}. Write the column's dates year first."
        )
    return dates | best


def _read_all(texts: list[str], day: str) -> dict[str, date]:
    import pandas as pd

    found: dict[str, date] = {}
    for clock in _TIMES if any(":" in text for text in texts) else _TIMES[:1]:
        moments = pd.to_datetime(texts, format=day + clock, errors="coerce")
        found |= {text: at.to_pydatetime() for text, at in zip(texts, moments, strict=True) if at is not pd.NaT}
    return found
