"""Tables as people save them, read as text and with the place of every cell."""

from collections.abc import Sequence
from pathlib import Path

from lightning_dfdl._files import StrPath, read_bytes
from lightning_dfdl._sheets.delimited import read_delimited
from lightning_dfdl._sheets.sheet import Limits, Sheet
from lightning_dfdl.errors import DataError


def read_sheet(path: StrPath, required: Sequence[str], limits: Limits) -> Sheet:
    """Read a CSV, TSV or XLSX file. Its header is the row that has most of the ``required`` columns."""
    suffix = Path(path).suffix.lower()
    if suffix in (".xlsx", ".xlsm"):
        from lightning_dfdl._sheets.workbook import read_workbook  # openpyxl takes a while to load

        return read_workbook(path, read_bytes(path, limits.megabytes), required, limits)
    if suffix in (".xls", ".ods", ".numbers"):
        raise DataError(f"{path} is in a format that is not read. Save it as .xlsx or .csv.")
    return read_delimited(path, required, limits)
