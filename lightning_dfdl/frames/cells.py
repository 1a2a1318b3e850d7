"""What one cell means: no value, a category, a number, a flag, a time or a duration."""

import math
import re
import unicodedata
from collections.abc import Collection, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from lightning_dfdl.errors import DataError, RuleError
from lightning_dfdl.frames.records import copied, rebuilt
from lightning_dfdl.tables.cells import NO_NUMBER, printed_list
from lightning_dfdl.tables.numbers import parse_number

FLAGS = {"true": True, "yes": True, "false": False, "no": False}
SECOND, DAY = 1e6, 86_400e6  # times and durations count microseconds
EPOCH = datetime(1970, 1, 1)
SEVERAL = (list, tuple, set, frozenset)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?(?:Z|[+-]\d\d:\d\d)?)?", re.ASCII)
_DURATION = re.compile(r"-?[\d.]+ ?(days?|hours?|minutes?|seconds?)\b.*", re.IGNORECASE)
_WHOLE_WITH_POINT = re.compile(r"-?(?:0|[1-9]\d*)\.0")
_PLAIN_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,14})(?:\.[0-9]*[1-9])?")


def plain(value: Any) -> Any:
    """Return a cell as Python's own values. A single-precision 37.8 is 37.8, as it was typed."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if not hasattr(value, "tolist"):
        return value
    name = str(getattr(value, "dtype", ""))
    if name.endswith("float32") and not value.ndim:
        return float(str(np.float32(value.tolist())))
    if name.startswith(("datetime64", "timedelta64")) and not name.endswith("[D]"):
        value = value.astype(f"{value.dtype.kind}8[us]")  # finer times would come out as integers
    return value.tolist()


def is_null(value: object) -> bool:
    """Return whether a plain value is ``None``, NaN, or one of pandas' marks for no value."""
    return value is None or type(value).__name__ == "NAType" or (value != value) is True


@dataclass(frozen=True)
class Use:
    """How a set of rules reads one column.

    Attributes:
        typed: Whether a rule reads it as numbers, times or flags, so that words such as ``NA`` are no value.
        cased: Whether letter case counts.
        spaced: Whether the spaces around a text count.
        named: The keys of the categories that rules name. Those are always values.
        markers: Further cells that are no value.
    """

    typed: bool = False
    cased: bool = False
    spaced: bool = False
    named: frozenset[str] = frozenset()
    markers: frozenset[Hashable] = frozenset()

    @classmethod
    def of(cls, texts: Collection[str], markers: Iterable[object], *, typed: bool) -> "Use":
        """Ignore letter case and spaces, unless two of the ``texts`` that the rules name differ only so."""
        exact, stripped, folded = (
            len(set(map(use.spelt, texts))) for use in (cls(cased=True, spaced=True), cls(cased=True), cls())
        )
        use = cls(typed, cased=folded < stripped, spaced=stripped < exact)
        marks = frozenset(mark for marker in markers for mark in cls().keys_of_literal(marker))
        return replace(use, named=frozenset(map(use.key, texts)), markers=marks)

    def spelt(self, text: str) -> str:
        """Return a text without the differences that do not count."""
        text = text if self.spaced else text.strip()
        text = text if self.cased else text.casefold()
        return text if text.isascii() else unicodedata.normalize("NFC", text)

    def key(self, text: str) -> str:
        """Return what equal categories share. Yes is true, and the ``.0`` that a program adds does not count."""
        key = self.spelt(text)
        if key in FLAGS:
            return str(FLAGS[key]).lower()
        return key[:-2] if key.endswith(".0") and _WHOLE_WITH_POINT.fullmatch(key) else key

    def lacks_value(self, value: object) -> bool:
        """Return whether a plain value stands for none."""
        if not isinstance(value, str):
            return is_null(value) or (bool(self.markers) and isinstance(value, Hashable) and value in self.markers)
        if self.typed and value.strip().casefold() in NO_NUMBER and self.key(value) not in self.named:
            return True
        return not value.strip() or (bool(self.markers) and Use().key(value) in self.markers)

    def refuse_list(self, text: str) -> None:
        """Refuse a list that has become text on its way through a file. As one value, it would meet no rule."""
        if text[:2] in ("['", '["', "{'") and printed_list(text) and self.key(text) not in self.named:
            raise RuleError(f"{text[:80]!r} is a list that was saved as text. Turn it into a list, or pass --list.")

    def keys_of_cell(self, value: Any) -> tuple[Hashable, ...]:
        """Return what a cell equals: text by its key, a number by its value, and a moment also as its day."""
        if isinstance(value, str):
            self.refuse_list(value)
            day = date_in(value) if value[4:5] == "-" else None
            return (self.key(value),) if day is None else (self.key(value), *self.keys_of_cell(day))
        if isinstance(value, date):
            return value, value.date() if isinstance(value, datetime) else datetime.combine(value, time.min)
        return (float(value) if isinstance(value, Decimal) and value % 1 else value,)

    def keys_of_literal(self, value: Any) -> set[Hashable]:
        """Return the keys of the cells that equal a rule's value. ``"250.00"`` equals 250, but not ``"250"``."""
        text = str(value := plain(value))
        keys = {self.key(text), *([] if isinstance(value, str) else [value])}
        if (flag := FLAGS.get(text.strip().casefold())) is not None:
            return keys | {flag}
        if (day := date_in(text)) is not None:
            return keys | {day}
        try:
            number = int(value) if text.strip().lstrip("+-").isdecimal() else number_of(value)
        except ValueError:
            return keys
        if number != number:
            return keys
        return keys | {number, plain(np.float32(number)) if number % 1 and abs(number) < 1e30 else number}


def text_of(value: object) -> str:
    """Return a value as text. A whole number is a code; any other value means that the wrong field is read."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and value % 1 == 0:
        return str(int(value))
    raise RuleError(f"Expected text and got {value!r}. Read codes as text, or pass the raw rows as records=.")


def number_of(value: Any) -> float:
    """Return a value as a number. A word for no value, such as ``NA``, is NaN."""
    if isinstance(value, str) and (word := value.strip().casefold()) in (*NO_NUMBER, *FLAGS):
        return float(FLAGS.get(word, math.nan))
    with suppress(TypeError, ValueError, OverflowError):
        return float(value)
    with suppress(DataError):
        return parse_number(str(value))
    raise RuleError(f"Expected a number and got {value!r}. Correct the value, or leave it empty.")


def date_in(text: str) -> date | None:
    """Return the date, or date and time, that a text writes year first, and ``None`` for any other text."""
    text = text.strip()
    if not _ISO_DATE.fullmatch(text):
        return None
    try:
        return date.fromisoformat(text) if len(text) == 10 else datetime.fromisoformat(text.replace("Z", "+00:00"))
    except ValueError:
        return None


def time_of(value: object) -> tuple[float, float, float]:
    """Return the time on a value's own clock, its zone's offset or NaN, and 1 for a date without a time of day."""
    found = date_in(value) if isinstance(value, str) else value
    if isinstance(found, datetime):
        offset = found.utcoffset()
        clock = duration_of(datetime.combine(found.date(), found.time()) - EPOCH)
        return clock, math.nan if offset is None else duration_of(offset), 0
    if isinstance(found, date):
        return (found - EPOCH.date()).days * DAY, math.nan, 1
    if isinstance(value, str) and value.strip().casefold() in NO_NUMBER:
        return math.nan, math.nan, 0
    raise RuleError(f"Expected a date and got {value!r}. Write it year first, as in 2024-03-31, or leave it empty.")


def duration_of(value: object) -> float:
    """Return a duration, or a text such as ``45 days``, in microseconds."""
    if isinstance(value, str) and _DURATION.fullmatch(value.strip()):
        import pandas as pd

        with suppress(ValueError):
            value = pd.Timedelta(value.strip().lower())
    if isinstance(value, timedelta):
        return value / timedelta(microseconds=1)
    if isinstance(value, str) and value.strip().casefold() in NO_NUMBER:
        return math.nan
    raise RuleError(f"Expected a duration and got {value!r}. Give it a unit, as in 45 days, or leave it empty.")


def kind_of(value: object) -> str:
    """Return the kind of a plain value. That of a text is what it spells."""
    if isinstance(value, str):
        with suppress(RuleError):
            return (
                "flag"
                if value.strip().casefold() in FLAGS
                else "category"
                if math.isnan(number_of(value))
                else "number"
            )
        return "time" if date_in(value) else "duration" if _DURATION.fullmatch(value.strip()) else "category"
    kinds: dict[Any, str] = {bool: "flag", Real: "number", Decimal: "number", date: "time", timedelta: "duration"}
    return next((kind for base, kind in kinds.items() if isinstance(value, base)), "opaque")


def like(old: Any, new: Any) -> Any:
    """Return a field's new value in the type of its old one. One number fills a series, and one code is a list."""
    if type(old) is type(new) or type(old) is str:
        return new
    if isinstance(new, str | int | float) and _is_series(old):
        if isinstance(old, list | tuple):
            return rebuilt(old, [like(item, new) for item in old])
        filled = copied(old)
        filled[...] = number_of(new)
        return filled
    if isinstance(held := plain(old), SEVERAL):
        return rebuilt(old, [new] * (new is not None)) if isinstance(new, str | None) else new
    new = _read_as(held, new) if isinstance(new, str) else new
    if isinstance(new, date) and isinstance(old, datetime | np.datetime64):
        moment = new if isinstance(new, datetime) else datetime.combine(new, time.min)
        if isinstance(old, np.datetime64):
            return np.datetime64(moment)
        zone = moment.tzinfo or getattr(old, "tzinfo", None)
        return moment if is_null(old) else type(old).combine(moment.date(), moment.time()).replace(tzinfo=zone)
    return _number_like(old, held, new) if isinstance(new, int | float) else new


def _number_like(old: Any, held: object, new: float) -> Any:
    if hasattr(old, "new_tensor"):
        return old.new_tensor(new)
    if isinstance(old, Decimal):
        return Decimal(repr(new))
    fits = isinstance(held, float) or (isinstance(held, int) and new % 1 == 0 and type(held)(new) == new)
    if fits and isinstance(old, np.integer):
        fits = np.iinfo(old.dtype).min <= new <= np.iinfo(old.dtype).max
    return type(old)(new) if fits else new


def _is_series(value: Any) -> bool:
    """Return whether a field holds several numbers."""
    if getattr(value, "ndim", 0):
        return "int" in str(value.dtype) or "float" in str(value.dtype)
    return isinstance(value, list | tuple) and bool(value) and all(type(item) in (int, float) for item in value)


def _read_as(old: object, text: str) -> object:
    """Read a text as a value like ``old``. An empty field does not show its type, so the text's own form decides."""
    if isinstance(old, date):
        time_of(text)  # refuses what is no date
        return date_in(text)
    if is_null(old):
        if _PLAIN_NUMBER.fullmatch(text):
            return float(text) if "." in text else int(text)
        return {"true": True, "false": False}.get(text.casefold(), text)
    if isinstance(old, bool) and text.casefold() not in (*FLAGS, "0", "1"):
        raise RuleError(f"The field holds a truth value, and {text!r} is none. Write true or false.")
    if not isinstance(old, int | float | Decimal):
        return text
    return int(text) if text.lstrip("+-").isdecimal() else number_of(text)
