"""One field of many rows, and the readings that conditions ask of it. Each is worked out once, when it is asked for."""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from lightning_dfdl.errors import RuleError, suggest
from lightning_dfdl.frames.cells import DAY, SEVERAL, Use, duration_of, is_null, kind_of, number_of, plain, time_of
from lightning_dfdl.frames.records import same
from lightning_dfdl.tables.cells import NO_NUMBER

T = TypeVar("T")
Bools = NDArray[np.bool_]
Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Cells = NDArray[Any]
Array = Any  # a NumPy array, or a tensor while a graph is traced
Indexer = Callable[[Use, Any], Iterable[Hashable]]  # from a cell to the keys by which it is found

CODE = re.compile(r"[A-Za-z]{1,3}\d[\w.]*")
_KINDS = {"b": "flag", "i": "number", "u": "number", "f": "number", "M": "time", "m": "duration"}
_HASHED_AS_THEY_ARE = frozenset({str, int, float, bool, type(None)})


class CellError(RuleError):
    """Something is wrong with one row, whose place in its frame is ``row``."""

    def __init__(self, message: str, row: int = 0) -> None:
        super().__init__(message)
        self.row = row


class ColumnType(NamedTuple):
    """What binding knows of a column, or of the items of its lists.

    Attributes:
        kind: ``number``, ``flag``, ``category``, ``time``, ``duration``, ``opaque``, or ``empty`` if no cell shows it.
        text: Whether some cells are text, whatever they spell.
        codes: Whether some are codes with a letter, such as ``V58``.
        listed: Whether cells hold several values.
    """

    kind: str
    text: bool = False
    codes: bool = False
    listed: bool = False


class Times(NamedTuple):
    """Microseconds on each cell's own clock, its zone's offset or NaN, and which cells have no time of day."""

    clock: Floats
    offset: Floats
    timeless: Bools

    @property
    def only_dates(self) -> bool:
        """Whether no cell has a time of day."""
        return bool((self.timeless | np.isnan(self.clock)).all())

    @property
    def days(self) -> Floats:
        """The start of each cell's own day."""
        return self.clock // DAY * DAY

    @property
    def instants(self) -> Floats:
        """The same moment on one clock for all zones."""
        return self.clock if np.isnan(self.offset).all() else self.clock - np.nan_to_num(self.offset)


def objects(values: Iterable[object]) -> Cells:
    """Return cells that may hold anything, even lists."""
    return np.fromiter(values, object)


def cells_of(values: Sequence[Any]) -> Cells:
    """Return values as an array of numbers where that loses nothing, and otherwise of objects."""
    types = set(map(type, values))
    if len(types) == 1 and issubclass(next(iter(types)), float | int | np.number | np.bool_ | np.datetime64):
        cells = np.array(values)
        return cells if cells.dtype.kind != "f" or types != {int} else objects(values)
    exact = types == {int, float} and max(abs(value) for value in values if type(value) is int) < 2**53
    return np.array(values) if exact else objects(values)


def concatenated(parts: Sequence[Cells]) -> Cells:
    """Return the cells of several parts, as objects unless they are of one kind."""
    kinds = {part.dtype.kind for part in parts}
    return np.concatenate(parts if len(kinds) == 1 or kinds <= set("iuf") else [objects(part) for part in parts])


class Column:
    """Cells as they came in, which is how a model gets them back, and what they mean to rules."""

    def __init__(self, cells: Cells, use: Use) -> None:
        self.cells, self.use = cells.astype(object) if cells.dtype.kind in "SUT" else cells, use
        self.numeric = cells.dtype.kind in "biuf" and cells.ndim == 1
        self._indices: dict[Indexer, dict[Hashable, list[int]]] = {}

    def __len__(self) -> int:
        return len(self.cells)

    @cached_property
    def _plain(self) -> list[Any]:
        values = self.cells.tolist() if self.cells.dtype == object else list(self.cells)
        return values if _HASHED_AS_THEY_ARE.issuperset(map(type, values)) else list(map(plain, values))

    @cached_property
    def items(self) -> "tuple[Column, Ints] | None":
        """Where cells hold several values: those values as one column, and the row of each."""
        if self.cells.ndim > 1:
            return Column(self.cells.ravel(), self.use), np.arange(len(self)).repeat(math.prod(self.cells.shape[1:]))
        if self.cells.dtype != object or not any(issubclass(kind, SEVERAL) for kind in set(map(type, self._plain))):
            return None
        lists = [value if isinstance(value, SEVERAL) else (value,) for value in self._plain]
        flat = Column(objects(item for members in lists for item in members), self.use)
        owners = np.arange(len(self)).repeat(list(map(len, lists)))
        return (flat, owners) if flat.items is None else (flat.items[0], owners[flat.items[1]])

    @cached_property
    def categories(self) -> tuple[list[Any], Ints]:
        """The different plain values, with ``None`` for no value, and each cell's place among them."""
        if self.cells.dtype != object:
            distinct, codes = np.unique(self.cells, return_inverse=True)
            values = list(map(plain, distinct))
        else:
            try:
                places = {value: place for place, value in enumerate(dict.fromkeys(self._plain))}
                values, codes = list(places), np.fromiter(map(places.__getitem__, self._plain), np.int64, len(self))
            except TypeError:
                values, codes = self._plain, np.arange(len(self))
        return [None if self.use.lacks_value(value) else value for value in values], codes

    @cached_property
    def type(self) -> ColumnType:
        """Its kind, which the first value shows. A cell of another kind is refused once it is read."""
        if self.items is not None:
            return self.items[0].type._replace(listed=True)
        if self.cells.dtype != object:
            return ColumnType("empty" if self.missing.all() else _KINDS.get(self.cells.dtype.kind, "opaque"))
        values = [value for value in self.categories[0] if value is not None]
        texts = [value for value in values if isinstance(value, str)]
        telling = (value for value in values if not (isinstance(value, str) and value.strip().casefold() in NO_NUMBER))
        kind = next(map(kind_of, telling), "category" if values else "empty")
        return ColumnType(kind, bool(texts), self.use.typed and any(CODE.fullmatch(text.strip()) for text in texts))

    @cached_property
    def missing(self) -> Array:
        """Which cells have no value."""
        if not self.numeric:
            values, codes = self.categories
            return np.array([value is None for value in values], dtype=bool)[codes]
        return self.numbers != self.numbers

    def _read(self, reader: Callable[[Any], T], nothing: T, places: Iterable[int] | None = None) -> list[T]:
        values, codes = self.categories
        found = [nothing] * len(values)
        for place in range(len(values)) if places is None else places:
            try:
                if isinstance(value := values[place], Mapping):
                    raise RuleError(f"The record has several fields, so the matcher needs one. {suggest('', value)}")
                found[place] = nothing if value is None else reader(value)
            except RuleError as error:
                raise CellError(str(error), int((codes == place).argmax())) from None
        return found

    def passes(self, test: Callable[[Any], bool], among: Iterable[int] | None = None) -> Bools:
        """Test each different value once, or only those at some places. A cell without a value fails."""
        return np.array(self._read(test, False, among), dtype=bool)[self.categories[1]]

    def mapped(self, reader: Callable[[Any], object]) -> Cells:
        """Return what a function makes of each value, and ``None`` for no value."""
        return objects(self._read(reader, None))[self.categories[1]]

    def index(self, indexer: Indexer) -> dict[Hashable, list[int]]:
        """Return the places of the different values under each of their keys. Many rules can share it."""
        if indexer not in self._indices:
            index: dict[Hashable, list[int]] = {}
            nothing: Iterable[Hashable] = ()
            for place, keys in enumerate(self._read(partial(indexer, self.use), nothing)):
                for key in keys:
                    index.setdefault(key, []).append(place)
            self._indices[indexer] = index
        return self._indices[indexer]

    def places_of(self, indexer: Indexer, keys: Iterable[Hashable]) -> list[int]:
        """Return the places of the different values that have one of these keys."""
        index = self.index(indexer)
        return [place for key in keys for place in index.get(key, ())]

    def holding(self, places: list[int]) -> Bools:
        """Return which cells hold the different values at these places."""
        values, codes = self.categories
        found = np.zeros(len(values), dtype=bool)
        found[places] = True
        return found[codes]

    @cached_property
    def numbers(self) -> Array:
        """The cells as 64-bit numbers, with NaN for no value."""
        if not self.numeric:
            return np.array(self._read(number_of, math.nan), dtype=np.float64)[self.categories[1]]
        numbers = self.cells.astype(np.int64 if self.cells.dtype.kind == "i" else np.float64, copy=False)
        marks = [self.held(mark) for mark in self.use.markers if isinstance(mark, int | float)]
        return np.where(np.isin(numbers, marks), np.nan, numbers) if marks else numbers

    @property
    def precision(self) -> Any:
        """The NumPy type to which its fractions were rounded."""
        return self.cells.dtype.type if self.cells.dtype.kind == "f" else np.float64

    def constant(self, values: Any) -> Array:
        """Return fixed numbers in a form that can meet the column's own."""
        return values

    def held(self, number: float) -> float:
        """Return a number as this column would hold it, so that a reading of 37.8 is not under 37.8."""
        if self.precision is np.float64 or not abs(number) < 2**11 + 2**24 * (self.precision is np.float32):
            return number
        rounded = float(self.precision(number))
        return rounded if rounded % 1 else number

    def among(self, numbers: Sequence[float]) -> Array:
        """Return which cells of a column of numbers are one of these."""
        wanted = [self.held(number) for number in numbers]
        if self.cells.dtype.kind in "iu":  # long identifiers, which fractions cannot tell apart
            limits = np.iinfo(self.cells.dtype)
            whole = [int(number) for number in wanted if number % 1 == 0 and limits.min <= number <= limits.max]
            found = _among(self.cells, np.array(whole, self.cells.dtype))
            return found & ~self.missing if self.use.markers else found
        return _among(self.numbers, np.array([number for number in wanted if abs(number) < 2**1023], np.float64))

    def equals(self, cells: Cells) -> Bools:
        """Return where other cells, one a row, mean what its own do."""
        if self.numeric and cells.dtype.kind in "biuf":
            return np.asarray((self.cells == cells) | ((self.cells != self.cells) & (cells != cells)))
        if self.cells.ndim > 1:
            return np.fromiter(map(same, self.cells, cells), bool, len(self))
        mine, theirs = (
            [
                self.use.key(value) if isinstance(value, str) else None if is_null(value) else value
                for value in own._plain
            ]
            for own in (self, Column(cells, self.use))
        )
        return np.fromiter(map(same, mine, theirs), bool, len(self))

    def _microseconds(self) -> Floats:
        return np.where(np.isnat(self.cells), np.nan, self.cells.astype(f"{self.cells.dtype.kind}8[us]").view(np.int64))

    @cached_property
    def times(self) -> Times:
        """The cells as dates and moments."""
        if self.cells.dtype.kind == "M":
            timeless = np.datetime_data(self.cells.dtype)[0] == "D"
            return Times(self._microseconds(), np.full(len(self), np.nan), np.full(len(self), timeless))
        found = np.array(self._read(time_of, (math.nan, math.nan, 0.0))).reshape(-1, 3)[self.categories[1]]
        return Times(found[:, 0], found[:, 1], found[:, 2] == 1)

    @cached_property
    def durations(self) -> Floats:
        """The cells as microseconds."""
        if self.cells.dtype.kind == "m":
            return self._microseconds()
        return np.array(self._read(duration_of, math.nan), dtype=np.float64)[self.categories[1]]


def _among(values: Cells, wanted: Cells) -> Bools:
    return np.isin(values, wanted) if len(wanted) > 16 else np.asarray((values == wanted[:, None]).any(axis=0))
