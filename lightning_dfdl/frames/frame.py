"""Rows with named, typed columns, whatever held them: a data frame, an array, or a list of records."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np

from lightning_dfdl.errors import RuleError, SetupError, suggest
from lightning_dfdl.frames.cells import Use, is_null, like, plain
from lightning_dfdl.frames.column import (
    Array,
    Bools,
    CellError,
    Cells,
    Column,
    ColumnType,
    Ints,
    cells_of,
    concatenated,
    objects,
)
from lightning_dfdl.frames.domain import Domain
from lightning_dfdl.frames.records import Field, as_array, checksum, read_field, with_field
from lightning_dfdl.frames.tables import Columnar, as_records, checksums_of, columnar
from lightning_dfdl.tables.sheet import key

_ROWS_THAT_SHOW_A_TYPE = 4096  # of records that are loaded one by one


@dataclass
class Door:
    """What a frame shares with all that is taken or edited from it.

    Attributes:
        uses: How the rules read each field.
        otherwise: How any other field is read.
        aliases: The column that stands for a field, as one does for a text that has no field.
        types: The type of each field in the rows that came in. A part of them may not show it.
    """

    uses: Mapping[Field, Use] = field(default_factory=dict)
    otherwise: Use = field(default_factory=Use)
    aliases: dict[Field, Field] = field(default_factory=dict)
    types: dict[Field, ColumnType] = field(default_factory=dict)


class Frame(ABC):
    """Rows that rules can read by column, and that a model can get back in the form in which they came."""

    def __init__(self, door: Door) -> None:
        self.door, self._columns = door, dict[Field, Column]()

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    def names(self) -> Sequence[Field]:
        """The names of its columns, where they have any."""
        return ()

    @abstractmethod
    def cells(self, field: Field) -> Cells:
        """Return one field of each row, as it came in."""

    @abstractmethod
    def take(self, rows: Ints) -> "Frame":
        """Return some rows, in that order."""

    @abstractmethod
    def edited(self, changes: Mapping[Field, Cells]) -> "Frame":
        """Return a copy with other cells in some fields."""

    @abstractmethod
    def records(self) -> list[Any]:
        """Return each row as a function of one record gets it."""

    @abstractmethod
    def native(self) -> Any:
        """Return all rows as an encoder or a model gets them: a data frame, an array or a list."""

    def record(self, row: int) -> Any:
        """Return one row."""
        return self.take(np.array([row])).records()[0]

    def checksums(self) -> Ints:
        """Return a number for each row, which equal rows share."""
        return np.fromiter(map(checksum, self.records()), np.int64, len(self))

    def with_records(self, records: Sequence[Any]) -> "Frame":
        """Return other records, to be read as these rows are."""
        return Records(records, self.door)

    def name_of(self, field: Field) -> Field:
        """Return the column that a rule means. Its exact name wins over one in other letter case or spacing."""
        aliases = self.door.aliases
        if field not in aliases and isinstance(field, str) and self.names and field not in self.names:
            alike = [name for name in self.names if isinstance(name, str) and key(name) == key(field)]
            aliases[field] = alike[0] if len(alike) == 1 else field
        return aliases.get(field, field)

    def column(self, field: Field) -> Column:
        """Return one field, for rules to read."""
        if field not in self._columns:
            self._columns[field] = Column(self.cells(field), self.door.uses.get(field, self.door.otherwise))
        return self._columns[field]

    def type_of(self, field: Field) -> ColumnType:
        """Return a field's type in the rows that came in."""
        if field not in self.door.types:
            self.door.types[field] = self._sample().column(field).type
        return self.door.types[field]

    def _sample(self) -> "Frame":
        return self

    def domain(self, field: Field) -> Domain:
        """Return the values that a field takes in these rows."""
        return Domain(self.column(field))

    def everywhere(self) -> Array:
        """Return a true value for each row."""
        return np.ones(len(self), dtype=bool)

    def by_item(self, fields: Sequence[Field], test: Callable[..., Array], asked: Array = None) -> Array:
        """Return the rows in which ``test(*columns)`` holds, for any item where a cell holds several.

        Outside the rows that are ``asked``, a cell that cannot be read is no error.
        """
        try:
            return _by_item([self.column(field) for field in fields], test)
        except CellError:
            if asked is None or asked.all():
                raise
        return self.only(asked, lambda frame: frame.by_item(fields, test))

    def only(self, asked: Bools | None, test: "Callable[[Frame], Bools]") -> Bools:
        """Apply a test to the rows that are asked. The others fail."""
        if asked is None:
            return test(self)
        found, rows = np.zeros(len(self), dtype=bool), np.flatnonzero(asked)
        try:
            found[rows] = test(self.take(rows)) if len(rows) else False
        except CellError as error:
            raise CellError(str(error), int(rows[error.row])) from error.__cause__
        return found

    def _with_columns(self, other: "Frame", changed: Sequence[Field]) -> "Frame":
        """Give an edited copy the columns that have been read already and did not change."""
        names = set(map(self.name_of, changed))
        if None not in names and not any(type(name) is int for name in names):
            kept = (field for field in self._columns if isinstance(field, str) and self.name_of(field) not in names)
            other._columns = {field: self._columns[field] for field in kept}
        return other


def _by_item(columns: list[Column], test: Callable[..., Array]) -> Array:
    if all(column.numeric or column.items is None for column in columns):
        return test(*columns)
    count, owners = len(columns[0]), None
    for place in range(len(columns)):  # a row for each combination of items
        if (items := columns[place].items) is not None:
            flat, rows = items
            columns = [flat if n == place else Column(own.cells[rows], own.use) for n, own in enumerate(columns)]
            owners = rows if owners is None else owners[rows]
    assert owners is not None
    found = np.zeros(count, dtype=bool)
    try:
        found[owners[test(*columns)]] = True
    except CellError as error:
        raise CellError(str(error), int(owners[error.row])) from None
    return found


class Table(Frame):
    """Some rows of a data frame or of a dict of columns, with any edits. A column is loaded once it is read."""

    def __init__(self, source: Columnar, door: Door) -> None:
        super().__init__(door)
        self.source, self._edits = source, dict[Field, Cells]()
        self._rows: Ints | None = None

    def __len__(self) -> int:
        return self.source.length if self._rows is None else len(self._rows)

    @property
    def names(self) -> Sequence[Field]:
        return self.source.names

    def name_of(self, field: Field) -> Field:
        name, names = super().name_of(field), self.names
        return names[name] if type(name) is int and name not in names and -len(names) <= name < len(names) else name

    def cells(self, field: Field) -> Cells:
        if (name := self.name_of(field)) in self._edits:
            return self._edits[name]
        if name is None:
            return objects(self.records())
        if name not in self.names:
            raise RuleError(f"The records have no field {name!r}. {_nearest(name, self.names)}")
        return self.source.cells(name) if self._rows is None else self.source.cells(name)[self._rows]

    def domain(self, field: Field) -> Domain:
        declared, ordered = self.source.categories(self.name_of(field))
        return Domain(self.column(field), declared, ordered=ordered)

    def _with(self, rows: Ints | None, edits: dict[Field, Cells]) -> "Table":
        other = Table(self.source, self.door)
        other._rows, other._edits = rows, edits
        return other

    def take(self, rows: Ints) -> Frame:
        edits = {name: cells[rows] for name, cells in self._edits.items()}
        return self._with(rows if self._rows is None else self._rows[rows], edits)

    def edited(self, changes: Mapping[Field, Cells]) -> Frame:
        edits = {self.name_of(field): self._fitted(field, cells) for field, cells in changes.items()}
        return self._with_columns(self._with(self._rows, self._edits | edits), list(changes))

    def _fitted(self, field: Field, cells: Cells) -> Cells:
        old = self.cells(field)
        if old.dtype != object:
            return cells
        return objects(_alike(old, cells.tolist(), self.source.cells(self.name_of(field))))

    def records(self) -> list[Any]:
        return as_records(self.source, self._rows, self._edits)

    def native(self) -> Any:
        return self.source.native(self._rows, self._edits)

    def checksums(self) -> Ints:
        found = self.source.checksums(frozenset(self._edits))[slice(None) if self._rows is None else self._rows]
        return found + checksums_of(self._edits, len(self))

    def with_records(self, records: Sequence[Any]) -> Frame:
        return Records(records, self.door, self.source)

    def joined(self, others: "Sequence[Table]") -> Frame:
        """Return these rows, and then those of other parts of the same table."""
        tables = [self, *others]
        rows = np.concatenate([np.arange(len(table)) if table._rows is None else table._rows for table in tables])
        edited = dict.fromkeys(name for table in tables for name in table._edits)
        return self._with(rows, {name: concatenated([table.cells(name) for table in tables]) for name in edited})


def _nearest(name: Field, names: Sequence[Field]) -> str:
    sums = isinstance(name, str) and any(sign in name for sign in "+-/") and not any(map(str.isspace, name))
    return suggest(name, names) + " For arithmetic, put spaces around + - and /." * sums


class Matrix(Frame):
    """A (rows, fields) array or tensor of numbers, whose fields are positions."""

    def __init__(self, values: Any, door: Door) -> None:
        super().__init__(door)
        self._tensor = values.new_empty(0) if hasattr(values, "new_empty") else None
        self.values: Cells = as_array(values)

    def __len__(self) -> int:
        return len(self.values)

    def cells(self, field: Field) -> Cells:
        if field is None:
            return self.values
        if type(field) is not int or not -self.values.shape[1] <= field < self.values.shape[1]:
            return cells_of([read_field(row, field) for row in self.values])
        return self.values[:, field]

    def _with(self, values: Cells) -> "Matrix":
        other = copy.copy(self)
        other.values, other._columns = values, {}
        return other

    def take(self, rows: Ints) -> Frame:
        return self._with(self.values[rows])

    def edited(self, changes: Mapping[Field, Cells]) -> Frame:
        values = self.values.copy()
        for position, cells in changes.items():
            self.cells(position)  # refuses an unknown field
            own = np.array(cells.tolist(), dtype=np.float64) if cells.dtype == object else cells
            target = values if position is None else values[:, int(position), None]
            with np.errstate(invalid="ignore"):
                target[...] = own.reshape(len(own), -1)
        return self._with(values)

    def records(self) -> list[Any]:
        return list(self.values if self._tensor is None else self._tensor.new_tensor(self.values))

    def native(self) -> Any:
        return self.values

    def joined(self, others: "Sequence[Matrix]") -> Frame:
        """Return these rows, and then those of other arrays."""
        return self._with(np.concatenate([self.values, *(other.values for other in others)]))


class Records(Frame):
    """A sequence of anything: texts, dicts, arrays, objects. A record that lacks a key which others have has no value.

    Args:
        rows: A list, or a data set that loads a record when it is asked for.
        door: How they are read.
        source: The table that they were made from, whose types they go back to.
    """

    def __init__(self, rows: Sequence[Any], door: Door, source: Columnar | None = None) -> None:
        super().__init__(door)
        self._rows, self.source = rows, source

    def __len__(self) -> int:
        return len(self._rows)

    @cached_property
    def names(self) -> Sequence[Field]:
        first = self._rows[0] if len(self) else None
        return list(first.keys() if hasattr(first, "keys") else getattr(first, "_fields", ()))  # type: ignore[union-attr]

    def cells(self, field: Field) -> Cells:
        name, rows = self.name_of(field), self.records()
        if name is None or not set(map(type, rows)) <= {dict}:
            values = []
            for place, row in enumerate(rows):
                try:
                    values.append(read_field(row, name))
                except RuleError as error:
                    raise CellError(str(error), place) from None
            return cells_of(values)
        if rows and field not in self.door.types and not any(name in row for row in rows):
            raise RuleError(f"The records have no field {name!r}. {_nearest(name, self.names)}")
        return cells_of(list(map(dict.get, rows, repeat(name))))

    def _sample(self) -> Frame:
        if isinstance(self._rows, list):
            return self
        return self.take(np.arange(0, len(self), len(self) // _ROWS_THAT_SHOW_A_TYPE + 1))

    def take(self, rows: Ints) -> Frame:
        return self.with_records([self._rows[row] for row in rows.tolist()])

    def edited(self, changes: Mapping[Field, Cells]) -> Frame:
        rows = self.records()
        for changed, cells in changes.items():
            name = self.name_of(changed)
            old = [row.get(name) if type(row) is dict and name is not None else read_field(row, name) for row in rows]
            rows = list(map(_with_cell, rows, repeat(name), _alike(old, as_list(cells), old)))
        return self.with_records(rows)

    def records(self) -> list[Any]:
        return self._rows if isinstance(self._rows, list) else [self._rows[row] for row in range(len(self))]

    def record(self, row: int) -> Any:
        return self._rows[row]

    def with_records(self, records: Sequence[Any]) -> Frame:
        return Records(records, self.door, self.source)

    def native(self) -> Any:
        rows = self.records()
        if rows and isinstance(rows[0], Mapping):
            return (self.source or columnar({})).of_records(rows)
        return np.asarray(rows) if rows and isinstance(rows[0], np.ndarray) else list(rows)


def as_list(cells: Cells) -> list[Any]:
    """Return cells as Python's own values."""
    return list(cells) if cells.dtype.kind in "Mm" or cells.ndim > 1 else list(cells.tolist())


def _alike(old: Iterable[Any], new: Iterable[Any], column: Iterable[Any]) -> Iterable[Any]:
    """Yield new cells in the types of the old ones, and for a gap in that of the column's first value."""
    example = next((cell for cell in column if not is_null(cell)), None)
    for before, after in zip(old, new, strict=True):
        yield like(before, after) if not is_null(before) else after if example is None else like(example, after)


def _with_cell(record: Any, name: Field, new: object) -> Any:
    if type(record) is dict and name is not None:
        return {**record, name: new}
    if is_null(new) and "int" in str(getattr(record, "dtype", "")):
        return record  # whole numbers have no way to be empty
    return with_field(record, name, new)


def frame_of(rows: Any, door: Door | None = None) -> Frame:
    """Return any rows as a frame: a data frame, a dict of columns, an array, a tensor, or a list of records."""
    door = door or Door()
    if isinstance(rows, Frame):
        other = copy.copy(rows)
        other.door, other._columns = Door(door.uses, door.otherwise, dict(rows.door.aliases)), {}
        return other
    if type(rows) is list:
        return Records(rows, door)
    if hasattr(rows, "with_format"):  # a Hugging Face data set, whose tensors and transforms are for the model
        return Records(rows.with_format(None), door)
    if getattr(rows, "ndim", 0) == 2 and any(
        kind in str(getattr(rows, "dtype", "")) for kind in ("float", "int", "bool")
    ):
        return Matrix(rows, door)
    if isinstance(rows, Mapping) or hasattr(rows, "columns") or getattr(getattr(rows, "dtype", None), "names", None):
        return Table(columnar(rows), door)
    if hasattr(rows, "to_list") or hasattr(rows, "to_pylist"):
        return Records(list(columnar({"": rows}).values("")), door)
    several = hasattr(rows, "__iter__") or hasattr(rows, "__getitem__")
    if isinstance(rows, str | bytes) or getattr(rows, "ndim", 1) == 0 or not several:
        raise SetupError(f"`records` is a {type(rows).__name__}. Give a list with one record a row, or a table.")
    return Records(rows if hasattr(rows, "__getitem__") else list(rows), door)


def is_table(rows: object) -> bool:
    """Return whether something holds rows with named columns: a data frame, or a list of dicts."""
    if isinstance(rows, list):
        return bool(rows) and type(rows[0]) is dict and not any(hasattr(own, "detach") for own in rows[0].values())
    return isinstance(rows, Frame) or hasattr(rows, "columns")


def split_off(rows: Any, name: Field | list[Field]) -> tuple[Any, list[Any]]:
    """Return a table without one of its columns, such as the target, and that column's values, or several's."""
    if isinstance(name, list):
        columns = []
        for own in name:
            rows, values = split_off(rows, own)
            columns.append(values)
        return rows, [[np.nan if value is None else value for value in row] for row in zip(*columns, strict=True)]
    frame = frame_of(rows)
    name, values = frame.name_of(name), [None if is_null(value) else value for value in map(plain, frame.cells(name))]
    if isinstance(frame, Table):
        rest = Table(frame.source.without(name), Door(aliases=frame.door.aliases))
        return rest._with(frame._rows, {own: cells for own, cells in frame._edits.items() if own != name}), values
    if isinstance(frame, Matrix):
        return np.delete(frame.values, int(name or 0), axis=1), values
    return [{own: value for own, value in dict(row).items() if own != name} for row in frame.records()], values


def as_rows(values: Any) -> Any:
    """Return values that index by position. Those of a series or a table are listed."""
    tabular = any(hasattr(values, name) for name in ("columns", "to_list", "to_pylist"))
    return frame_of(values).records() if tabular or not hasattr(values, "__getitem__") else values


def stacked(frames: Sequence[Frame]) -> Frame:
    """Return the rows of several frames as one."""
    first, *others = frames
    if not others:
        return first
    if isinstance(first, Table) and all(isinstance(own, Table) and own.source is first.source for own in others):
        return first.joined(others)  # type: ignore[arg-type]
    if isinstance(first, Matrix) and all(isinstance(other, Matrix) for other in others):
        return first.joined(others)  # type: ignore[arg-type]
    return first.with_records([record for frame in frames for record in frame.records()])
