"""The one reader of users' tables: CSV, TSV, XLSX and Parquet as people save them, with the place of every cell."""

from lightning_dfdl.tables.reading import read_sheet
from lightning_dfdl.tables.table import Table, read_frame

__all__ = ["Table", "read_frame", "read_sheet"]
