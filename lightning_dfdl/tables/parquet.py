"""Parquet files. Their values become the text that a CSV file would hold, so that both read alike."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from lightning_dfdl._files import StrPath, read_bytes, replacing
from lightning_dfdl.errors import DataError
from lightning_dfdl.tables.cells import as_text
from lightning_dfdl.tables.sheet import Sheet, composed


def _load(path: StrPath) -> Any:
    try:
        return pq.ParquetFile(pa.BufferReader(read_bytes(path))).read()
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise DataError(f"{path} is not a readable Parquet file: {error}. Fetch or export it again.") from error


def _texts(column: Any) -> list[str]:
    if pa.types.is_float32(column.type):  # by way of text, so that 37.8 does not become 37.79999923
        column = column.cast(pa.string()).cast(pa.float64())
    return [composed(as_text(value)) for value in column.to_pylist()]


def read_parquet(path: StrPath) -> Sheet:
    """Read every column but the row numbers that pandas adds."""
    table = _load(path)
    kept = [place for place, name in enumerate(table.column_names) if not name.startswith("__index_level_")]
    table = table.select(kept)
    sheet = Sheet(path, table.column_names, has_cells=False, arrow=table)
    sheet.rows = [list(row) for row in zip(*map(_texts, table.columns), strict=True)]
    sheet.numbers = list(range(1, len(sheet.rows) + 1))
    kinds = [str(column.type).partition("<")[0] for column in table.columns]
    sheet.lists = {place for place, kind in enumerate(kinds) if kind.endswith("list")}
    sheet.strings = {place for place, kind in enumerate(kinds) if "string" in kind or "binary" in kind}
    return sheet


def write_parquet(path: StrPath, columns: Sequence[tuple[str, Sequence[Any]]], *, after: StrPath | None = None) -> None:
    """Write named columns, after those of another Parquet file if one is named."""
    table = None if after is None else _load(after)
    for name, values in columns:
        table = pa.table({name: values}) if table is None else table.append_column(name, pa.array(values))
    with replacing(path) as scratch:
        pq.write_table(table, scratch)
