"""Setting a column of a table for a wrapped model, in a way that does not depend on the rows beside it."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from lightning_dfdl.errors import RuleError
from lightning_dfdl.frames import Field, Frame
from lightning_dfdl.frames.column import Bools, objects
from lightning_dfdl.rules.regions import merged
from lightning_dfdl.serving.scaling import steps_of


class Spellings:
    """The categories that some fitted encoders know."""

    def __init__(self, fitted: Iterable[object]) -> None:
        steps = [step for own in fitted for step in steps_of(own)]
        lists = [values for step in steps for values in getattr(step, "categories_", ())]
        lists += [values for step in steps for values in getattr(step, "table_columns", {}).values() if values]
        self._lists = [[value for value in values if isinstance(value, str)] for values in lists]

    def cell(self, frame: Frame, field: Field, value: Any) -> Any:
        """Return a rule's value as the model knows it."""
        domain = frame.domain(field)
        (shown,), key = domain.cells_for((value,)), domain.column.use.key
        if not isinstance(shown, str) or not isinstance(value, str):
            return shown
        lists = sorted(self._lists, key=lambda values: -len(set(values) & set(domain.values)))
        known = [own for values in lists for own in values if key(own) == key(value)]
        if known or value in domain.values or shown == value:
            return value if value in known or not known else known[0]
        raise RuleError(
            f"A must sets {field!r} to {value!r}, which the table spells {shown!r}. Use the model's spelling in the "
            f"rule."
        )

    def with_value(self, frame: Frame, field: Field, value: Any, rows: Bools) -> Frame:
        """Return a frame in which a field has this value in some rows."""
        cell = self.cell(frame, field, value)
        cells = objects([cell]) if isinstance(cell, str) else np.array([cell])
        return frame.edited({field: merged(rows, cells.repeat(len(frame)), frame.cells(field))})
