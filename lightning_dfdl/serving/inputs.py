"""Where a wrapped model's inputs hold the fields that rules read."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_dfdl.errors import SetupError, suggest
from lightning_dfdl.rules.matchers import Equals
from lightning_dfdl.serving.conditions import as_array
from lightning_dfdl.serving.graph import Categories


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
        same = Equals(value)
        if field in self.categories:
            codes: Sequence[float] = [code for code, name in enumerate(self.categories[field]) if same(name)]
        else:
            codes = sorted(same.numbers, key=lambda number: len(repr(number)))
        if not codes:
            raise SetupError(
                f"A rule sets {field!r} to {value!r}, and the inputs hold numbers. "
                f"Say which number stands for which value with categories={{{field!r}: [...]}}."
            )
        return codes[0]

    def with_column(self, inputs: Any, field: Any, value: float, rows: Tensor) -> Any:
        """Return a copy of the inputs in which a field has this value in some rows."""
        old = self.column(inputs, field)
        new = torch.tensor(value, dtype=old.dtype, device=old.device)
        if isinstance(inputs, Mapping):
            return {**inputs, field: torch.where(rows, new, old).reshape(inputs[field].shape)}
        chosen = torch.arange(inputs.shape[1], device=old.device) == self.place(field) % inputs.shape[1]
        return torch.where(rows[:, None] & chosen, new, inputs)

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
            fields = [*(self.fields or range(table.shape[1])), *(field for field in read if field is not None)]
            columns = {field: table[:, self.place(field)] for field in fields}
        for field, names in self.categories.items():
            if field not in columns:
                raise SetupError(f"categories names {field!r}, which is no field. {suggest(field, columns)}")
            columns[field] = list(map(dict(enumerate(names)).get, columns[field].tolist()))
        return columns
