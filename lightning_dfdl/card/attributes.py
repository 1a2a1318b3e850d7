"""A class-attribute table, in which values may be unknown."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_dfdl.card.clause_set import checked_names
from lightning_dfdl.errors import ClauseError

_WORDS = dict.fromkeys(["1", "1.0", "yes", "true"], 1.0) | dict.fromkeys(["0", "0.0", "no", "false"], 0.0)
_UNKNOWN = ("", "?", "unknown")


def truth_value(cell: Any, label: str, attribute: str) -> float:
    """Return 1, 0, or NaN for a value that is not known."""
    text = str(cell).strip().casefold()
    if text in _WORDS:
        return _WORDS[text]
    if text in _UNKNOWN or pd.isna(cell) is True:
        return np.nan
    raise ClauseError(
        f"The matrix holds {cell!r} for {label!r} and {attribute!r}. Use 0 or 1, or leave it empty if it is not known."
    )


@dataclass(frozen=True, eq=False)
class AttributeTable:
    """``values`` is (classes, attributes), and holds 1, 0 or NaN."""

    classes: tuple[str, ...]
    attributes: tuple[str, ...]
    values: Tensor

    @classmethod
    def of(cls, table: Any) -> "AttributeTable":
        """Read a DataFrame whose index names the classes."""
        if not isinstance(table, pd.DataFrame):
            raise ClauseError(
                f"attributes must be a DataFrame with a row for each class, got a {type(table).__name__}. "
                "From a file: pandas.read_csv(path, index_col=0)."
            )
        classes = checked_names("The table's index", map(str, table.index))
        attributes = checked_names("The table's columns", map(str, table.columns))
        try:
            values = [
                [truth_value(cell, label, name) for name, cell in zip(attributes, row, strict=True)]
                for label, row in zip(classes, table.to_numpy(dtype=object), strict=True)
            ]
        except ClauseError as error:
            if isinstance(table.index, pd.RangeIndex):
                raise ClauseError(f"{error} If a column names the classes, make it the index.") from None
            raise
        found = cls(classes, attributes, torch.tensor(values, dtype=torch.float32))
        if not attributes:
            raise ClauseError("The table has no attribute. Give it a column for each.")
        for name, column in zip(attributes, found.values.T, strict=True):
            if not ((column == 0).any() and (column == 1).any()):
                raise ClauseError(
                    f"{name!r} cannot be learned without a class that has it and one that lacks it. "
                    "Fill in more of that column, or drop it."
                )
        return found
