"""Columns out of pandas, polars, Arrow and dicts, and edited rows back into the library that they came from."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import narwhals as nw
import numpy as np

from lightning_dfdl.errors import SetupError
from lightning_dfdl.frames.cells import is_null, plain
from lightning_dfdl.frames.column import Cells, Ints, cells_of, objects
from lightning_dfdl.frames.records import Field, as_array, checksum

Edits = Mapping[Field, Cells]


class Columnar:
    """A dict of equally long columns. A model gets its rows as a pandas DataFrame."""

    def __init__(self, table: Any, names: Sequence[Field], length: int) -> None:
        self.table, self.names, self.length = table, names, length
        self._cells: dict[Field, Cells] = {}
        self._values: dict[Field, Cells] = {}
        self._checksums: dict[frozenset[Field], Ints] = {}

    def without(self, name: Field) -> "Columnar":
        """Return all its columns but one."""
        other = copy.copy(self)
        other.names, other._checksums = [own for own in self.names if own != name], {}
        if isinstance(table := nw.from_native(self.table, eager_only=True, pass_through=True), nw.DataFrame):
            other.table = table.drop(name).to_native()  # type: ignore[arg-type]
        return other

    def checksums(self, but: frozenset[Field]) -> Ints:
        """Return a number for each row, from all its cells but some."""
        if not self._checksums:
            self._checksums[frozenset()] = checksums_of({name: self.cells(name) for name in self.names}, self.length)
        if but not in self._checksums:
            left_out = checksums_of({name: self.cells(name) for name in but}, self.length)
            self._checksums[but] = self._checksums[frozenset()] - left_out
        return self._checksums[but]

    def read_as(self, name: Field, cells: Cells) -> None:
        """Let rules read other cells than a model gets, as dates where a file holds text."""
        self._cells[name] = cells

    def cells(self, name: Field) -> Cells:
        """Return a column for rules to read."""
        if name not in self._cells:
            self._cells[name] = _cells(self.table[name])
        return self._cells[name]

    def values(self, name: Field) -> Cells:
        """Return a column as the objects that a record holds."""
        if name not in self._values:
            column = self.table[name]
            series = nw.from_native(column, series_only=True, pass_through=True)
            if isinstance(series, nw.Series):  # as a Python number, a single-precision 37.8 would be under 37.8
                column = self.cells(name) if series.dtype == nw.Float32 else series.to_list()
            self._values[name] = objects(column)
        return self._values[name]

    def categories(self, name: Field) -> tuple[list[Any], bool]:
        """Return the categories that a column's type lists, and whether they have an order."""
        column = self.table[name]
        series = nw.from_native(column, series_only=True, pass_through=True)
        if isinstance(series, nw.Series) and isinstance(series.dtype, nw.Enum):
            return list(series.dtype.categories), True
        if not isinstance(series, nw.Series) or series.dtype != nw.Categorical or series.implementation.is_polars():
            return [], False  # polars shares that list with other columns
        if series.implementation.is_pyarrow():
            return column.combine_chunks().dictionary.to_pylist(), column.type.ordered
        return column.cat.categories.tolist(), column.cat.ordered

    def native(self, rows: Ints | None, edits: Edits) -> Any:
        """Return some rows, with some columns replaced."""
        import pandas as pd

        taken = {name: self.cells(name)[slice(None) if rows is None else rows] for name in self.names} | dict(edits)
        return pd.DataFrame({name: list(own) if own.ndim > 1 else own for name, own in taken.items()}).infer_objects()

    def of_records(self, records: Sequence[Mapping[Any, Any]]) -> Any:
        """Return new rows in the form of ``native``."""
        import pandas as pd

        return pd.DataFrame(records)


class _Pandas(Columnar):
    def native(self, rows: Ints | None, edits: Edits) -> Any:
        import pandas as pd

        table = self.table.copy() if rows is None else self.table.take(rows)
        table.index = pd.RangeIndex(len(table))
        for name, cells in edits.items():
            table[name] = self._typed(name, cells)
        return table

    def _typed(self, name: Field, cells: Any) -> Any:
        """Give cells their column's type, unless that would change one of them."""
        import pandas as pd

        if (dtype := self.table[name].dtype) == cells.dtype:
            return cells
        new = pd.Series(cells).infer_objects()
        if isinstance(dtype, pd.CategoricalDtype):
            return new.astype(dtype) if new.dropna().isin(dtype.categories).all() else new
        with suppress(TypeError, ValueError, OverflowError):
            typed, known = new.astype(dtype), new.notna()
            if dtype.kind == "f" or (typed.notna().equals(known) and (typed[known] == new[known]).all()):
                return typed
        return new

    def of_records(self, records: Sequence[Mapping[Any, Any]]) -> Any:
        table = super().of_records(records)
        for name in table.columns.intersection(self.names):
            table[name] = self._typed(name, table[name])
        return table


class _Narwhals(Columnar):
    def native(self, rows: Ints | None, edits: Edits) -> Any:
        table = nw.from_native(self.table, eager_only=True)
        table = table if rows is None else table[rows]
        return table.with_columns(*(self._series(str(name), cells) for name, cells in edits.items())).to_native()

    def _series(self, name: str, cells: Cells) -> Any:
        table = nw.from_native(self.table, eager_only=True)
        values = [None if is_null(value) else value for value in map(plain, cells)]
        if any(isinstance(value, float) for value in values):  # beside whole numbers or decimals
            values = [float(value) if isinstance(value, int | Decimal) else value for value in values]
        series, dtype = nw.new_series(name, values, backend=table.implementation), table.schema[name]
        with suppress(Exception):  # each library has errors of its own
            if dtype.is_float() or series.cast(dtype).to_list() == values:
                series = series.cast(dtype)
                if table.implementation.is_pyarrow():  # it has more types than narwhals tells apart
                    return nw.from_native(series.to_native().cast(self.table[name].type), series_only=True).alias(name)
        return series

    def of_records(self, records: Sequence[Mapping[Any, Any]]) -> Any:
        columns = {name: objects(record.get(name) for record in records) for name in self.names}
        return self.native(np.zeros(len(records), dtype=np.int64), columns)


def _cells(column: Any) -> Cells:
    if isinstance(column, list | tuple):
        return cells_of(column)
    if isinstance(getattr(column, "dtype", None), np.dtype) and column.dtype.kind in "biuf":
        return np.asarray(as_array(getattr(column, "values", column)))  # narwhals takes longer than a row's guard
    series = nw.from_native(column, series_only=True, pass_through=True)
    if not isinstance(series, nw.Series):
        return np.asarray(as_array(column))
    dtype = series.dtype
    exact = dtype.is_float() or dtype == nw.Duration or (dtype == nw.Datetime and dtype.time_zone is None)  # type: ignore[attr-defined]
    if exact or ((dtype.is_integer() or dtype == nw.Boolean) and not series.null_count()):
        return np.asarray(series.to_numpy())
    return cells_of(series.to_list())


def checksums_of(columns: Edits, rows: int) -> Ints:
    """Return the sum of a hash of each cell in a row."""
    from pandas.util import hash_array

    found = np.zeros(rows, dtype=np.uint64)
    for name, cells in columns.items():
        if cells.ndim > 1 or (cells.dtype == object and not set(map(type, cells)) <= {str, float, type(None)}):
            cells = np.fromiter(map(checksum, cells), np.int64, rows)
        found += hash_array(hash_array(cells) + np.uint64(checksum(name)))
    return found.view(np.int64)


def columnar(table: Any) -> Columnar:
    """Return the columns of a data frame, a dict of columns or a structured array."""
    if isinstance(table, np.ndarray):
        return Columnar(table, list(table.dtype.names or ()), len(table))
    if isinstance(table, Mapping):
        sized = all(hasattr(own, "__len__") and not isinstance(own, str | bytes) for own in table.values())
        if not sized or any(getattr(own, "ndim", 1) == 0 for own in table.values()) or len(_lengths(table)) > 1:
            raise SetupError("`records` is a dict, and not one of equally long columns. For one row, give [record].")
        return Columnar(table, list(table), max(_lengths(table), default=0))
    if hasattr(table, "iloc"):
        if not table.columns.is_unique:
            raise SetupError(
                f"The table has two columns named {table.columns[table.columns.duplicated()][0]!r}. Rename one."
            )
        return _Pandas(table, table.columns.tolist(), len(table))
    frame = nw.from_native(table, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        raise SetupError(f"The table is a {type(table).__name__}. Collect it into a pandas, polars or Arrow table.")
    return _Narwhals(table, frame.columns, len(frame))


def _lengths(table: Mapping[Any, Any]) -> set[int]:
    return set(map(len, table.values()))


def as_records(source: Columnar, rows: Ints | None, edits: Edits) -> list[dict[Field, Any]]:
    """Return some rows as dicts."""

    def values(name: Field) -> Any:
        if name not in edits:
            return source.values(name) if rows is None else source.values(name)[rows]
        cells = edits[name]
        if cells.dtype.kind in "Mm":
            return map(_stamp, cells)
        return cells if cells.dtype == np.float32 else cells.tolist()

    return [dict(zip(source.names, row, strict=True)) for row in zip(*map(values, source.names), strict=True)]


def _stamp(cell: Any) -> Any:
    """pandas' times are Python's own too, so they serve whichever library the table came from."""
    import pandas as pd

    return pd.Timestamp(cell) if cell.dtype.kind == "M" else pd.Timedelta(cell)
