"""A table with a column of labels, as the data set and the records that training with rules needs."""

from collections.abc import Sequence
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from lightning_dfdl.errors import DataError, SetupError
from lightning_dfdl.frames import Field, Frame
from lightning_dfdl.frames.frame import frame_of, is_table, split_off
from lightning_dfdl.frames.records import as_array
from lightning_dfdl.predicting.names import in_order, labels_of_classes
from lightning_dfdl.predicting.predictors import encoded_rows
from lightning_dfdl.rules.data_files import DataFile
from lightning_dfdl.rules.predictions import Floats
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.rules.space import OutputSpace


def split_table(table: Any, rules: RuleSet, target: str | Sequence[str], split: str) -> tuple[Frame, Tensor]:
    """Return a table's rows without its target, and the target as a loss takes it."""
    names, space = [target] if isinstance(target, str) else list(target), rules.compiled.space
    if isinstance(table, str | PathLike):
        file = DataFile(table, rules, names)
        file.table.check_points(range(len(file.table.columns)))
        table = file.frame(rules.missing, aside=[file.table.place(name) for name in names])
    elif not is_table(table):
        raise SetupError(f"The {split} table is a {type(table).__name__}. Give pandas, polars, Arrow, or a path.")
    if len(names) != (1 if space.single else len(space.labels)):
        wanted = "the one column of labels" if space.single else f"a column for each of {list(space.labels[:12])}"
        raise SetupError(f"target is {target!r}. Name {wanted}.")
    columns = []
    for name in in_order(names, space):
        table, values = split_off(table, name)
        if not values:
            raise DataError(f"The {split} table has no rows. Give it at least one.")
        if None in values:
            raise DataError(
                f"Row {values.index(None)} of the {split} table has no {name!r}. Leave such rows out, or pass them "
                "as unlabelled=."
            )
        columns.append(_indices(values, name, space) if space.single else _numbers(values, name))
    one_column = space.single or isinstance(target, str)
    return rules.compiled.conditions.frame(table), columns[0] if one_column else torch.stack(columns, dim=1)


def _indices(values: list[Any], name: Field, space: OutputSpace) -> Tensor:
    classes = list(dict.fromkeys(values))
    try:
        index_of = dict(zip(classes, labels_of_classes(classes, space), strict=True))
    except DataError:
        raise DataError(
            f"The column {name!r} holds {classes[:12]}, and the labels are {list(space.atoms[:12])}. "
            "Give it the labels' names, or their positions from 0."
        ) from None
    return torch.tensor([index_of[value] for value in values])


def _numbers(values: list[Any], name: Field) -> Tensor:
    if odd := [value for value in values if not isinstance(value, int | float)]:
        raise DataError(f"The column {name!r} holds {odd[0]!r}. Give a number in each of its cells.")
    return torch.tensor(values, dtype=torch.get_default_dtype())


def holds_only_numbers(frame: Frame) -> bool:
    """Return whether a model can take a table's columns as they are."""
    return all(frame.column(name).numeric for name in frame.names)


def numbers_in(names: Sequence[Field], table: Any) -> Floats:
    """Encode some columns of numbers as one (rows, columns) array."""
    frame = frame_of(table)
    return np.column_stack([frame.cells(name) for name in names]).astype(np.float64)


def table_loader(frame: Frame, labels: Tensor, encoder: Any, split: str, **options: Any) -> DataLoader[Any]:
    """Return a loader of (inputs, labels). Without an encoder, the inputs of a batch are a table like the user's."""
    if encoder is None:
        samples: Any = list(zip(frame.records(), labels, strict=True))
        return DataLoader(samples, collate_fn=partial(_as_table, frame.take(np.arange(0))), **options)
    encoded = encoded_rows(encoder, frame)
    try:
        inputs = torch.tensor(as_array(encoded))
    except (TypeError, ValueError) as error:
        raise SetupError(
            f"encode_batch has to return one array of numbers, with a row for each of the table's ({error}). "
            "Encode its text columns too, as OneHotEncoder does."
        ) from error
    if len(unfit := (~inputs.isfinite()).nonzero()):
        raise DataError(
            f"Row {unfit[0, 0]} of the {split} table has a gap or an infinite number once it is encoded. "
            "Fill gaps in encode_batch, as SimpleImputer does."
        )
    codes = not inputs.is_floating_point() and not hasattr(encoder, "transform")  # a function may give an Embedding's
    return DataLoader(TensorDataset(inputs if codes else inputs.to(torch.get_default_dtype()), labels), **options)


def _as_table(frame: Frame, samples: list[tuple[Any, Tensor]]) -> tuple[Any, Tensor]:
    records, labels = zip(*samples, strict=True)
    return frame.with_records(list(records)).native(), torch.stack(labels)
