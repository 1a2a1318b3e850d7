"""A network built from the sheet, for those who have a table and no model yet."""

from lightning_dfdl.tabular.model import TableModel

__all__ = ["TableModel"]
