"""The raw rows that rules read, and turning many new ones into model inputs at once."""

import pickle
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from torch import Tensor

from lightning_dfdl.errors import DFDLError, SetupError
from lightning_dfdl.rules.columns import Columns
from lightning_dfdl.rules.generators import as_rows


class Records:
    """A list, an array, a DataFrame or a Hugging Face data set, by position. Tables also give whole columns."""

    def __init__(self, rows: Any) -> None:
        if hasattr(rows, "with_format"):  # its tensors and transforms are for the model
            rows = rows.with_format(None)
        self._rows = as_rows(rows)
        self._types = dict(rows.dtypes) if isinstance(rows, pd.DataFrame) else {}
        self.columns: Columns | None = None
        if isinstance(rows, pd.DataFrame):
            self.columns = Columns({name: values.to_numpy() for name, values in rows.items()})
        elif isinstance(rows, np.ndarray) and rows.ndim == 2 and rows.dtype.kind in "biuf":
            self.columns = Columns(rows)

    @classmethod
    def of(cls, rows: Any) -> "Records | None":
        """Return what a user gave as ``Records``."""
        return rows if rows is None or isinstance(rows, Records) else cls(rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: int) -> Any:
        return self._rows[int(row)]

    def together(self, records: Sequence[Any] | Columns) -> Any:
        """Return new records as ``encode_batch`` takes them: dicts as a DataFrame, arrays as one, and others listed."""
        table: Any = records.table if isinstance(records, Columns) else records
        if not isinstance(table, Mapping) and not isinstance(table[0], Mapping):
            return np.asarray(table) if isinstance(table[0], np.ndarray) else list(table)
        frame = pd.DataFrame(table)
        for name, dtype in self._types.items():
            if isinstance(dtype, pd.CategoricalDtype) and frame[name].dropna().isin(dtype.categories).all():
                frame[name] = frame[name].astype(dtype)
        return frame


def encoded(encode_batch: Any, records: Any, count: int) -> Any:
    """Return the inputs of some records: an array or a tensor with a row for each, or else a list."""
    try:
        inputs = getattr(encode_batch, "transform", encode_batch)(records)
    except DFDLError:
        raise
    except Exception as error:
        raise SetupError(
            f"encode_batch failed on new records: {type(error).__name__}: {error}. It gets a "
            f"{type(records).__name__} of them, and has to accept every value that a counterfactual sets."
        ) from error
    if isinstance(inputs, Mapping):  # as a tokenizer returns them
        inputs = [dict(zip(inputs, row, strict=True)) for row in zip(*inputs.values(), strict=True)]
    elif isinstance(inputs, pd.DataFrame) or sparse.issparse(inputs):
        inputs = inputs.to_numpy() if isinstance(inputs, pd.DataFrame) else inputs.toarray()
    if len(inputs) != count:
        raise SetupError(f"encode_batch returned {len(inputs)} rows for {count} records. Return one for each.")
    return inputs


def checksum(record: Any, start: int = 0) -> int:
    """Return a number that changes when a record does, and is the same in every process."""
    if isinstance(record, str):
        return zlib.crc32(record.encode("utf-8", "surrogatepass"), start)
    if isinstance(record, Tensor) and not record.is_sparse:
        record = record.detach().cpu()
        record = (record.float() if record.is_floating_point() and record.itemsize < 4 else record).numpy()
    if isinstance(record, np.ndarray) and record.dtype != object:
        return zlib.crc32(record.tobytes(), start)
    if isinstance(record, Mapping | tuple | pd.Series):
        for member in record.values() if isinstance(record, Mapping) else record:
            start = checksum(member, start)
        return start
    if isinstance(record, list) and any(isinstance(member, Tensor) for member in record[:1]):
        return checksum(tuple(record), start)
    with suppress(Exception):  # what cannot be pickled counts as unchanged
        return zlib.crc32(pickle.dumps(record), start)
    return start
