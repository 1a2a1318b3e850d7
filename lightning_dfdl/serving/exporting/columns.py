"""A table's columns as the inputs of a graph, and as the numbers and codes that models and conditions read."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from lightning_dfdl.errors import SetupError
from lightning_dfdl.frames import Column, Field, Frame, Use
from lightning_dfdl.frames.cells import FLAGS
from lightning_dfdl.serving.exporting.builder import Builder
from lightning_dfdl.tables.cells import NO_NUMBER

GAP, UNLISTED = -2, -1  # beside the codes of categories
_PRINTED_GAPS = ("", "nan", "None", "<NA>", "NaT")  # ONNX Runtime makes these of the gaps in an array of objects
_SPACES = r"[\s\p{Z}\x0b\x1c-\x1f\x85]*"
_DAY = r"(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DATE = rf"(?:\d{{4}}-(?:{_DAY})|(?:\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"[T ](?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d{1,9})?)?"


def pattern_of(texts: Iterable[str], use: Use, *, prefixes: bool = False) -> str:
    """Return the regular expression for all that reads as one of some texts, or starts with one."""
    spellings = set()
    for text in texts:
        key = use.spelt(text) if prefixes else use.key(text)
        spellings |= {key, text if use.spaced else text.strip()}
        if not prefixes:
            spellings |= {word for word, flag in FLAGS.items() if str(flag).lower() == key}
            spellings |= {f"{key}.0"} if use.key(f"{key}.0") == key else set()
    forms = sorted({unicodedata.normalize(form, text) for text in spellings for form in ("NFC", "NFD")})
    escaped = ("".join(sign if sign.isalnum() else f"\\x{{{ord(sign):x}}}" for sign in text) for text in forms)
    around = "" if use.spaced else _SPACES
    return f"(?s{'' if use.cased else 'i'}){around}(?:{'|'.join(escaped)}){'.*' if prefixes else around}"


class Inputs:
    """One input for each column that is read, in the column's own type. Text, dates and moments are strings.

    Attributes:
        unreadable: For each reading so far, the rows on which it failed.
    """

    def __init__(self, builder: Builder, frame: Frame) -> None:
        self.builder, self.frame = builder, frame
        self.unreadable: list[str] = []
        self._values: dict[Field, str] = {}
        self._declared: dict[Field, str] = {}

    def edited(self, changes: Mapping[Field, tuple[Any, str | None]]) -> "Inputs":
        """Return them with a fixed cell in some columns: in the rows that a value marks, or in all."""
        other, op = Inputs(self.builder, self.frame), self.builder.op
        other._declared, other.unreadable = self._declared, self.unreadable
        for name, (cell, rows) in changes.items():
            old = self.raw(name)
            new = op("Expand", np.array([cell], self.dtype(name)), op("Shape", old))
            other._values[name] = new if rows is None else op("Where", rows, new, old)
        return other

    def _column(self, name: Field) -> Column:
        return Column(self.frame.cells(name), Use())

    def dtype(self, name: Field) -> Any:
        """Return the type of a column's input."""
        column = self._column(name)
        if column.type.listed or column.type.kind == "opaque":
            raise SetupError(
                f"The column {name!r} holds lists or objects, which no input of an ONNX file can. Drop it."
            )
        if column.numeric:
            return np.int64 if column.cells.dtype.kind in "iu" else column.cells.dtype.type
        strings = column.type.text or column.type.kind in ("time", "empty")
        return object if strings else np.float64

    def raw(self, name: Field) -> str:
        """Return a column as it comes in."""
        if name not in self._declared:
            self._declared[name] = self.builder.input(str(name), self.dtype(name))
        return self._values.get(name, self._declared[name])

    def _gaps(self, name: Field, named: Iterable[object] = ()) -> list[str]:
        values = {*self._column(name).categories[0], *named}
        return [word for word in _PRINTED_GAPS if word not in values]

    def _looked_up(self, strings: str, codes: Mapping[str, int], default: int) -> str:
        table: dict[str, Any] = {"keys_strings": list(codes), "values_int64s": list(codes.values())}
        return self.builder.op("LabelEncoder", strings, domain="ai.onnx.ml", default_int64=default, **table)

    def strings(self, name: Field) -> str:
        """Return a column of text, with the empty string for each gap."""
        op, raw = self.builder.op, self.raw(name)
        gaps = self.builder.cast(self._looked_up(raw, dict.fromkeys(self._gaps(name), 1), 0), bool)
        return op("Where", gaps, np.array([""]), raw)

    def codes(
        self, name: Field, use: Use, texts: Mapping[str, int], prefixes: Mapping[str, int] = {}, other: int = UNLISTED
    ) -> str:
        """Return the code of the text that each cell equals, or else of its longest prefix, or ``other``, or ``GAP``.

        The spellings that are known are looked up, and only the other cells meet the regular expressions.
        """
        op, raw, groups = self.builder.op, self.raw(name), defaultdict[tuple[float, int], list[str]](list)
        for text, code in prefixes.items():
            groups[len(text), code].append(text)
        for text, code in texts.items():
            groups[np.inf, code].append(text)
        patterns = [
            (pattern_of(own, use, prefixes=size < np.inf), code) for (size, code), own in sorted(groups.items())
        ]
        words = [*(own for own in use.markers if isinstance(own, str)), *(NO_NUMBER - use.named if use.typed else [""])]
        patterns.append((pattern_of(sorted(words), Use()), GAP))
        known = dict.fromkeys(self._gaps(name, texts), GAP) | dict(texts)
        codes = self._looked_up(raw, known, GAP - 1)
        places = op("Squeeze", op("NonZero", op("Less", codes, GAP)), [0])
        rest, found = op("Gather", raw, places), op("Expand", other, op("Shape", places))
        for pattern, code in patterns:
            found = op("Where", op("RegexFullMatch", rest, pattern=pattern), code, found)
        return op("ScatterElements", codes, places, found)

    def places(self, name: Field, categories: Sequence[object]) -> str:
        """Return what ``as_code_cells`` does."""
        op, cast = self.builder.op, self.builder.cast
        if self.dtype(name) is object:
            texts = {str(own): place for place, own in list(enumerate(categories))[::-1]}
            codes = self.codes(name, Use.of(texts, (), typed=False), texts)
            return op("Where", op("Equal", codes, GAP), np.nan, cast(codes, np.float64))
        numbers = self.numbers(name)
        equal = op("Equal", op("Unsqueeze", numbers, [1]), np.array([np.nan, *map(float, categories)]))  # type: ignore[arg-type]
        places = op("Sub", cast(op("ArgMax", cast(equal, np.int32), axis=1, keepdims=0), np.float64), 1.0)
        return op("Where", op("IsNaN", numbers), numbers, places)

    def numbers(self, name: Field) -> str:
        """Return what ``as_number_cells`` does."""
        column = Column(self.frame.cells(name), Use(typed=True))
        if self.dtype(name) is not object:
            return self.builder.cast(self.raw(name), np.float64)
        if column.type.kind != "time" or not np.isnan(column.times.offset).all():
            remedy = (
                "Convert it to one zone, and drop the zone." if column.type.kind == "time" else "Give it as numbers."
            )
            raise SetupError(
                f"The column {name!r} is read as numbers or times, and a graph cannot read its text. {remedy}"
            )
        op, raw = self.builder.op, self.raw(name)
        readable = op("RegexFullMatch", raw, pattern=_DATE if column.times.only_dates else f"{_DATE}(?:{_CLOCK})?")
        gaps = op("RegexFullMatch", raw, pattern=pattern_of(sorted(NO_NUMBER), Use()))
        self.unreadable.append(op("Not", op("Or", readable, gaps)))
        return op("Where", readable, self._seconds(op("Where", readable, raw, np.array(["1970-01-01"]))), np.nan)

    def _split(self, strings: str, mark: str, padding: str, count: int) -> list[str]:
        op = self.builder.op
        pieces = op("StringSplit", op("StringConcat", strings, np.array([padding])), outputs=2, delimiter=mark)
        return [op("Gather", pieces, place, axis=1) for place in range(count)]

    def _seconds(self, strings: str) -> str:
        """Read dates and moments that are written year first."""
        op = self.builder.op
        (head, after_space), total = self._split(strings, " ", " 0", 2), partial(reduce, partial(op, "Add"))
        day, after_t = self._split(head, "T", "T0", 2)
        dated = self._split(day, "-", "", 3)
        year, month, day = (self.builder.cast(own, np.float64) for own in dated)
        clocks = (
            zip(self._split(own, ":", ":0:0", 3), (3600.0, 60.0, 1.0), strict=True) for own in (after_space, after_t)
        )
        clock = total(op("Mul", self.builder.cast(part, np.float64), size) for own in clocks for part, size in own)
        # Years that start in March end with their leap day.
        early = self.builder.cast(op("Less", month, 3.0), np.float64)
        year, month = op("Sub", year, early), op("Add", month, op("Sub", op("Mul", early, 12.0), 3.0))
        leaps = (
            op("Mul", op("Floor", op("Div", year, every)), sign)
            for every, sign in ((4.0, 1.0), (100.0, -1.0), (400.0, 1.0))
        )
        months = op("Floor", op("Div", op("Add", op("Mul", month, 153.0), 2.0), 5.0))
        days = total([op("Mul", year, 365.0), *leaps, months, op("Sub", day, 719_469.0)])
        return str(op("Add", op("Mul", days, 86_400.0), clock))
