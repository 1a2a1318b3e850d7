"""Where a wrapped model's inputs hold the fields that rules read."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_dfdl.errors import SetupError, suggest
from lightning_dfdl.frames import Door, frame_of
from lightning_dfdl.frames.records import as_array
from lightning_dfdl.predicting.columns import as_code_cells, as_number_cells
from lightning_dfdl.rules.matchers import Equals
from lightning_dfdl.serving.tensors import Reading, TensorFrame
from lightning_dfdl.tables.sheet import key

Categories = Mapping[Any, Sequence[Any]]


class Layout:
    """A (rows, fields) tensor, whose columns ``fields`` names, or a dict with a tensor for each field.

    A field in ``categories`` holds the place of its value in that list.
    """

    def __init__(self, fields: Sequence[Any] | None, categories: Categories | None) -> None:
        self.fields = None if fields is None else list(fields)
        self.categories = {field: list(names) for field, names in (categories or {}).items()}
        if self.fields is not None and (isinstance(fields, str) or len(set(self.fields)) < len(self.fields)):
            raise SetupError(f"fields is {fields!r}. List each column of the inputs once, in order.")

    def place(self, field: Any) -> int:
        """Return a field's column."""
        if self.fields is not None and field in self.fields:
            return self.fields.index(field)
        if type(field) is int:
            return field
        if len(alike := [name for name in self.fields or () if key(str(name)) == key(str(field))]) == 1:
            return self.place(alike[0])
        remedy = "Name the columns with fields=[...]." if self.fields is None else suggest(field, self.fields)
        raise SetupError(f"A rule reads {field!r}, which is no column of the inputs. {remedy}")

    def check(self, inputs: Any) -> None:
        """Refuse a tensor that does not have the named columns."""
        if self.fields is not None and isinstance(inputs, Tensor) and inputs.shape[1:] != (len(self.fields),):
            raise SetupError(
                f"The inputs have shape {tuple(inputs.shape)}, and fields= names {len(self.fields)} columns. "
                "Name each column of the inputs, in order."
            )

    def column(self, inputs: Any, field: Any) -> Tensor:
        """Return a field's (rows,) values."""
        if isinstance(inputs, Mapping) and field not in inputs:
            raise SetupError(f"A rule reads {field!r}, which is none of the inputs. {suggest(field, inputs)}")
        found = inputs.get(field) if isinstance(inputs, Mapping) else None
        if isinstance(inputs, Tensor) and inputs.ndim == 2:
            found = inputs[:, self.place(field)]
        if not isinstance(found, Tensor) or found.shape[1:] not in ((), (1,)):
            raise SetupError(
                f"The inputs hold no number a row for {field!r}. Give a (rows, fields) tensor, or a dict of tensors."
            )
        return found.reshape(-1)

    def code(self, field: Any, value: Any) -> float:
        """Return the number that stands for a value of a field."""
        same, names = Equals(value), self.categories.get(self._name(field))
        if names is None:
            codes: Sequence[float] = sorted(same.numbers, key=lambda number: len(repr(number)))
        else:
            codes = sorted(
                (code for code, name in enumerate(names) if same(name)), key=lambda code: names[int(code)] != value
            )
        if not codes:
            raise SetupError(
                f"A rule sets {field!r} to {value!r}, and the inputs hold numbers. "
                f"Say which number stands for which value with categories={{{field!r}: [...]}}."
            )
        return codes[0]

    def _name(self, field: Any) -> Any:
        return field if self.fields is None else self.fields[self.place(field)]

    def with_value(self, inputs: Any, field: Any, value: Any, rows: Any) -> Any:
        """Return a copy of the inputs in which a field has a rule's value in some rows."""
        old = self.column(inputs, field)
        new = torch.tensor(self.code(field, value), dtype=old.dtype, device=old.device)
        rows = torch.as_tensor(rows, device=old.device)
        if isinstance(inputs, Mapping):
            return {**inputs, field: torch.where(rows, new, old).reshape(inputs[field].shape)}
        chosen = torch.arange(inputs.shape[1], device=old.device) == self.place(field) % inputs.shape[1]
        return torch.where(rows[:, None] & chosen, new, inputs)

    def _frame(self, column: Callable[[Any], Tensor], names: Sequence[Any], rows: Tensor, door: Door) -> TensorFrame:
        readings = {field: Reading("category", values) for field, values in self.categories.items()}
        return TensorFrame(column, names, readings, rows, door)

    def frame(self, inputs: Any, door: Door) -> TensorFrame:
        """Return the inputs as conditions read them in a graph."""
        first = inputs if isinstance(inputs, Tensor) else next(iter(inputs.values()))
        names = list(inputs) if isinstance(inputs, Mapping) else self.fields or ()
        return self._frame(partial(self.column, inputs), names, first.reshape(first.shape[0], -1)[:, 0], door)

    def example_frame(self, door: Door) -> TensorFrame:
        """Return one row of zeros in any field."""
        return self._frame(lambda _: torch.zeros(1), self.fields or (), torch.zeros(1), door)

    def tensor_of(self, table: Any) -> Tensor:
        """Return a table's ``fields`` as the inputs."""
        frame = frame_of(table)
        columns = [
            as_code_cells(frame, field, self.categories[field])
            if field in self.categories
            else as_number_cells(frame, field)
            for field in self.fields or frame.names
        ]
        return torch.tensor(np.column_stack(columns), dtype=torch.float32)

    def records(self, inputs: Any, read: Sequence[Any]) -> Any:
        """Return a copy of the inputs as ``Guard.apply`` takes records. ``read`` lists the fields that rules read."""
        if isinstance(inputs, Mapping):
            columns = {name: own.detach().clone() if isinstance(own, Tensor) else own for name, own in inputs.items()}
            columns |= {name: own[:, 0] for name, own in columns.items() if getattr(own, "shape", ())[1:] == (1,)}
        elif not isinstance(inputs, Tensor):
            return inputs
        elif self.fields is None and not self.categories and all(type(field) is not str for field in read):
            return inputs.detach().clone()
        else:
            table = np.array(as_array(inputs))
            fields = [
                *(self.fields or range(table.shape[1])),
                *(field for field in read if type(field) is int or (field and not self.fields)),
            ]
            columns = {field: table[:, self.place(field)] for field in fields}
        for field, names in self.categories.items():
            if field not in columns:
                raise SetupError(f"categories names {field!r}, which is no field. {suggest(field, columns)}")
            columns[field] = list(map(dict(enumerate(names)).get, columns[field].tolist()))
        return columns
