"""A table's columns as a graph takes them: one array of numbers, or of strings, for each."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from lightning_dfdl.errors import DataError
from lightning_dfdl.frames import CellError, Column, Field, Frame, Use
from lightning_dfdl.frames.cells import SECOND
from lightning_dfdl.frames.column import Cells, Floats, objects

METADATA = "lightning_dfdl"  # the key of an ONNX file's metadata that holds all the others as JSON


def as_number_cells(frame: Frame, name: Field, markers: frozenset[Hashable] = frozenset()) -> Floats:
    """Return a column as numbers, with NaN for a gap. Times count seconds since 1970, and durations seconds."""
    column = Column(frame.cells(name), Use(typed=True, markers=markers))
    if column.type.kind in ("time", "duration"):
        return (column.times.instants if column.type.kind == "time" else column.durations) / SECOND
    return np.asarray(column.numbers, dtype=np.float64)


def as_text_cells(frame: Frame, name: Field) -> Cells:
    """Return a column as strings, with the empty one for a gap."""
    return objects(text or "" for text in Column(frame.cells(name), Use()).mapped(str))


def as_code_cells(frame: Frame, name: Field, categories: Sequence[object]) -> Floats:
    """Return each cell's place among some categories, whatever its letter case: -1 if it is none, and NaN for a gap."""
    use = Use.of([own for own in categories if isinstance(own, str)], (), typed=False)
    column, codes = Column(frame.cells(name), use), np.full(len(frame), -1.0)
    for code, category in list(enumerate(categories))[::-1]:
        codes[column.holding(column.places_of(Use.keys_of_cell, use.keys_of_literal(category)))] = code
    return np.where(column.missing, np.nan, codes)


def as_model_cells(
    frame: Frame, columns: Mapping[Field, Sequence[object] | None], markers: frozenset[Hashable]
) -> dict[Field, Floats]:
    """Return some columns as numbers, or as places among the categories that they list. ``markers`` are gaps."""
    found = {}
    for name, listed in columns.items():
        try:
            found[name] = (
                as_number_cells(frame, name, markers) if listed is None else as_code_cells(frame, name, listed)
            )
        except CellError as error:
            raise CellError(f"The model cannot read {name!r} in row {error.row}. {error}", error.row) from None
    return found


def as_input(wanted: Any, cells: Any) -> Cells:
    """Return cells in the type and shape of one of an ONNX session's inputs."""
    name = wanted.type.removeprefix("tensor(").removesuffix(")")
    cells = np.asarray(cells).reshape(len(cells), *[-1] * (len(wanted.shape) > 1))
    with np.errstate(invalid="ignore"):
        typed = cells.astype({"float": "float32", "string": "object"}.get(name, name))
    if typed.dtype.kind in "biu" and (typed != cells).any():
        raise DataError(
            f"The ONNX file takes {wanted.name!r} as {name}, and a cell is {cells[typed != cells][0]}. "
            "Export it from a table in which that column holds fractions."
        )
    return typed  # type: ignore[no-any-return]


def fed_to(session: Any, frame: Frame) -> dict[str, Cells]:
    """Return the inputs of an ONNX session that has one for each column."""

    def cells(wanted: Any) -> Cells:
        if (own := frame.cells(wanted.name)).dtype.kind in "iu" and "int" in wanted.type:
            return own
        return (as_text_cells if wanted.type == "tensor(string)" else as_number_cells)(frame, wanted.name)

    return {wanted.name: as_input(wanted, cells(wanted)) for wanted in session.get_inputs()}
