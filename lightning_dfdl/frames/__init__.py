"""The one door for users' rows. Whatever comes in becomes a ``Frame``, and nothing past here parses a cell."""

from lightning_dfdl.frames.cells import Use
from lightning_dfdl.frames.column import CellError, Column, ColumnType
from lightning_dfdl.frames.domain import Domain
from lightning_dfdl.frames.frame import Door, Frame, frame_of, stacked
from lightning_dfdl.frames.records import Field

__all__ = ["CellError", "Column", "ColumnType", "Domain", "Door", "Field", "Frame", "Use", "frame_of", "stacked"]
