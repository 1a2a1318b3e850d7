"""A frame of tensors. Conditions run on it as on any other, with no branch on a value, so a graph can hold them."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lightning_dfdl.errors import RuleError
from lightning_dfdl.frames import Column, ColumnType, Door, Field, Frame, Use
from lightning_dfdl.frames.cells import SECOND
from lightning_dfdl.frames.column import Array, Bools, Times, objects

_MOST_COMBINATIONS = 4_000_000  # of the categories of the fields that one condition reads
_PRECISIONS = {torch.float16: np.float16, torch.float32: np.float32, torch.bfloat16: np.float32}


class Reading(NamedTuple):
    """What the numbers of one input stand for.

    Attributes:
        kind: ``number``, ``category``, or a ``date``, a ``moment`` or a ``duration`` in seconds.
        categories: The values, of which the input holds the place. Any other number is no value.
    """

    kind: str = "number"
    categories: Sequence[object] = ()


def _refuse(why: str) -> NoReturn:
    raise RuleError(f"its condition {why}")


class Constants:
    """Makes each constant once, since an export takes as long for one as for three operations."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._made = device, dict[Hashable, Tensor]()

    def __call__(self, values: ArrayLike) -> Tensor:
        array = np.array(values, order="C")
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._made:
            self._made[key] = torch.as_tensor(array, device=self._device)
        return self._made[key]


class _Numbers(Column):
    def __init__(self, values: Tensor, kind: str, use: Use, constants: Constants) -> None:
        self.values, self._kind, self.use, self.numeric = values, kind, use, True
        self._indices, self._constants = {}, constants

    @property
    def type(self) -> ColumnType:
        number = "flag" if self.values.dtype == torch.bool else "number"
        return ColumnType({"number": number, "duration": "duration"}.get(self._kind, "time"))

    @property
    def precision(self) -> Any:
        return _PRECISIONS.get(self.values.dtype, np.float64)

    def constant(self, values: Any) -> Array:
        return self._constants(np.asarray(values, dtype=np.float64))

    def _equal(self, values: Tensor, numbers: Sequence[float]) -> Array:
        return (values[:, None] == self.constant([math.nan, *map(self.held, numbers)])).any(dim=1)

    @cached_property
    def numbers(self) -> Array:
        numbers, marks = self.values.double(), [mark for mark in self.use.markers if isinstance(mark, int | float)]
        return numbers.masked_fill(self._equal(numbers, marks), math.nan) if marks else numbers

    @cached_property
    def missing(self) -> Array:
        return self.numbers.isnan()

    def among(self, numbers: Sequence[float]) -> Array:
        if self._kind != "number":
            _refuse("lists dates. Write a range")
        if self.values.is_floating_point():
            return self._equal(self.numbers, numbers)
        whole = [int(own) for own in numbers if own % 1 == 0 and abs(own) < 2**63 and own not in self.use.markers]
        listed = torch.tensor(whole or [0], device=self.values.device)
        return (self.values.long()[:, None] == listed).any(dim=1) & bool(whole)

    @cached_property
    def durations(self) -> Array:
        return (self.numbers * self.constant(SECOND)).round()

    @cached_property
    def times(self) -> Times:
        return Times(self.durations, np.array([np.nan]), np.array([self._kind == "date"]))

    @property
    def categories(self) -> NoReturn:
        _refuse("reads text, and categories= does not say which number stands for which")


class TensorFrame(Frame):
    """Some rows with one (rows,) tensor a field.

    Args:
        tensor_of: Returns a field's tensor.
        names: The fields, where they have names.
        readings: What the numbers of some fields stand for.
        rows: Any (rows,) tensor.
        door: How rules read the fields.

    Attributes:
        tested: The outcome of each test on some tensors. Frames of one graph may share it.
    """

    tested: dict[Hashable, tuple[Tensor, list[Tensor]]]

    def __init__(
        self,
        tensor_of: Callable[[Field], Tensor],
        names: Sequence[Field],
        readings: Mapping[Field, Reading],
        rows: Tensor,
        door: Door,
    ) -> None:
        super().__init__(Door(door.uses, door.otherwise))
        self._tensor_of, self._names, self._readings, self._rows = tensor_of, names, readings, rows
        self._constants, self.tested = Constants(rows.device), {}

    @property
    def names(self) -> Sequence[Field]:
        return self._names

    def _reading(self, field: Field) -> Reading:
        return self._readings.get(self.name_of(field), Reading())

    def column(self, field: Field) -> Column:
        """Return a field's numbers or, for categories, the list of them with no value at its end."""
        if field is None:
            _refuse("names no field")
        if field not in self._columns:
            (kind, categories), use = self._reading(field), self.door.uses.get(field, self.door.otherwise)
            listed = kind == "category"
            self._columns[field] = (
                Column(objects([*categories, None]), use)
                if listed
                else _Numbers(self._tensor_of(self.name_of(field)), kind, use, self._constants)
            )
        return self._columns[field]

    def everywhere(self) -> Array:
        return torch.ones_like(self._rows, dtype=torch.bool)

    def by_item(self, fields: Sequence[Field], test: Callable[..., Array], asked: Array = None) -> Array:
        columns = [self.column(field) for field in fields]
        tensors = [self._tensor_of(self.name_of(field)) for field in fields]
        if (key := (test, *map(id, tensors))) not in self.tested:
            self.tested[key] = self._test(test, columns, tensors), tensors  # held, so that no other gets their ids
        return self.tested[key][0]

    def _test(self, test: Callable[..., Array], columns: Sequence[Column], tensors: Sequence[Tensor]) -> Array:
        """Categories are tested once for each combination, and each row then looks its own up."""
        if all(isinstance(column, _Numbers) for column in columns):
            return test(*columns)
        if any(isinstance(column, _Numbers) for column in columns) or math.prod(map(len, columns)) > _MOST_COMBINATIONS:
            _refuse("compares categories with numbers, or with too many others")
        grids = np.indices([len(column) for column in columns]).reshape(len(columns), -1)
        table = test(*(Column(column.cells[grid], column.use) for column, grid in zip(columns, grids, strict=True)))
        places: Any = 0
        for tensor, column in zip(tensors, columns, strict=True):
            codes, last = tensor.double(), len(column) - 1
            known = (codes >= 0) & (codes < last) & (codes == codes.round())
            places = places * len(column) + torch.where(known, codes, last).long()
        return self._constants(table).index_select(0, places)

    def only(self, asked: Bools | None, test: Callable[[Frame], Bools]) -> Bools:
        return test(self)

    def _has_no_rows(self, *arguments: object) -> NoReturn:
        _refuse("is a Python function")

    __len__ = cells = take = edited = records = native = _has_no_rows  # type: ignore[assignment]
