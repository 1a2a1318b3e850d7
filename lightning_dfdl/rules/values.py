"""The plain values of a field, read as text, as numbers or as dates."""

import math
import re
from datetime import date, datetime, time
from typing import Any

import numpy as np

from lightning_dfdl.errors import RuleError
from lightning_dfdl.rules.records import copied, is_missing, plain, rebuilt

MISSING_NUMBERS = {"", "na", "n/a", "nan", "null", "none"}
MISSING_DATES = MISSING_NUMBERS | {"nat"}
_TRUTHS = {"true": True, "yes": True, "y": True, "1": True, "false": False, "no": False, "n": False, "0": False}
_PLAIN_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,14})(?:\.[0-9]*[1-9])?")
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?(?:Z|[+-]\d\d:\d\d)?)?", re.ASCII)


def text_of(item: Any) -> str:
    """Return an item as text. A whole number is a code; any other value means that the wrong field is read."""
    if isinstance(item, str):
        return item
    if isinstance(item, int):
        return str(item)
    raise RuleError(f"Expected text and got {item!r}. Read codes as text, or pass the raw rows as records=.")


def number_of(item: Any) -> Any:
    """Return an item as a number. Text that stands for no value, such as ``NA``, is NaN."""
    if isinstance(item, int | float):
        return item
    try:
        return math.nan if isinstance(item, str) and item.strip().casefold() in MISSING_NUMBERS else float(item)
    except (TypeError, ValueError):
        raise RuleError(f"Expected a number and got {item!r}. Correct the value, or leave it empty.") from None


def date_in(text: str) -> date | None:
    """Return the date, or date and time, that a text writes year first, and ``None`` for any other text."""
    text = text.strip()
    if not ISO_DATE.fullmatch(text):
        return None
    try:
        return date.fromisoformat(text) if len(text) == 10 else datetime.fromisoformat(text.replace("Z", "+00:00"))
    except ValueError:
        return None


def is_date(item: Any) -> bool:
    """Return whether an item is a date, or a text that writes one year first."""
    return isinstance(item, date) or (isinstance(item, str) and date_in(item) is not None)


def moment_of(item: Any) -> datetime | None:
    """Return an item as the time on its own clock, where a date is its midnight, or ``None`` for no value."""
    found = date_in(item) if isinstance(item, str) else item
    if isinstance(found, datetime):
        return found.replace(tzinfo=None)
    if isinstance(found, date):
        return datetime.combine(found, time.min)
    if isinstance(item, str) and item.strip().casefold() in MISSING_DATES:
        return None
    raise RuleError(f"Expected a date and got {item!r}. Write it year first, as in 2024-03-31, or leave it empty.")


def like(old: Any, new: Any) -> Any:
    """Return a field's new value in the type of its old one."""
    if type(old) is str:
        return new
    if isinstance(new, str | int | float) and _is_series(old):
        if isinstance(old, list | tuple):
            return rebuilt(old, [like(item, new) for item in old])
        filled = copied(old)
        filled[...] = number_of(new)
        return filled
    if isinstance(new, str):
        held = plain(old)
        if isinstance(held, list | tuple | set):
            return rebuilt(old, [new])
        new = _read_as(held, new)
    if isinstance(new, date) and isinstance(old, datetime | np.datetime64):
        moment: Any = moment_of(new)
        if isinstance(old, np.datetime64):
            return np.datetime64(moment)
        return moment if is_missing(old) else type(old).combine(moment.date(), moment.time()).replace(tzinfo=old.tzinfo)
    return old.new_tensor(new) if hasattr(old, "new_tensor") and not hasattr(new, "new_tensor") else new


def _is_series(value: Any) -> bool:
    """Return whether a field holds several numbers."""
    if getattr(value, "ndim", 0):
        return "int" in str(value.dtype) or "float" in str(value.dtype)
    return isinstance(value, list | tuple) and bool(value) and all(type(item) in (int, float) for item in value)


def _read_as(old: Any, text: str) -> Any:
    """Read a text as a value like ``old``. An empty field does not show its type, so the text's own form decides."""
    if isinstance(old, date):
        return date_in(text) or moment_of(text)
    if is_missing(old):
        if _PLAIN_NUMBER.fullmatch(text):
            return float(text) if isinstance(old, float) or "." in text else int(text)
        return {"true": True, "false": False}.get(text.casefold(), text)
    if isinstance(old, bool):
        if text.casefold() not in _TRUTHS:
            raise RuleError(f"The field holds a truth value, and {text!r} is none. Write true or false.")
        return _TRUTHS[text.casefold()]
    if not isinstance(old, int | float):
        return text
    if isinstance(old, int) and text.lstrip("+-").isdecimal():
        return int(text)
    number = float(_TRUTHS[text.casefold()]) if text.casefold() in ("true", "false") else number_of(text)
    return int(number) if isinstance(old, int) and number.is_integer() else number
