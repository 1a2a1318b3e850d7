"""Choosing the reader by a file's suffix."""

from collections.abc import Sequence
from pathlib import Path

from lightning_dfdl._files import StrPath, read_bytes
from lightning_dfdl.errors import DataError
from lightning_dfdl.tables.delimited import read_delimited
from lightning_dfdl.tables.sheet import DATA_LIMITS, Limits, Sheet, Wanted

WORKBOOKS = (".xlsx", ".xlsm")
PARQUET = (".parquet", ".pq")


def read_sheet(
    path: StrPath,
    required: Sequence[str] = (),
    limits: Limits = DATA_LIMITS,
    *,
    expected: Sequence[str] = (),
    encoding: str | None = None,
    tab: str | None = None,
) -> Sheet:
    """Read a table as text.

    Args:
        path: A CSV, TSV, XLSX or Parquet file. A text file may be packed as ``.gz``.
        required: Columns by which the header is found, below any title.
        limits: How large the file may be.
        expected: Columns that it may have, which also help to find the header.
        encoding: That of a text file, if it is not Unicode.
        tab: The sheet of a workbook. By default, the one that has the required columns.
    """
    suffix, wanted = Path(path).suffix.lower(), Wanted.of(required, expected)
    if suffix in WORKBOOKS:
        from lightning_dfdl.tables.workbook import read_workbook  # openpyxl and pyarrow take a while to load

        return read_workbook(path, read_bytes(path, limits.megabytes), wanted, limits, tab)
    if suffix in PARQUET:
        from lightning_dfdl.tables.parquet import read_parquet

        return read_parquet(path)
    if suffix in (".xls", ".ods", ".numbers"):
        raise DataError(f"{path} is in a format that is not read. Save it as .xlsx or .csv.")
    return read_delimited(path, wanted, limits, encoding)
