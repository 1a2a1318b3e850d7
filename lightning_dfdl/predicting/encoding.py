"""Turning many rows into model inputs at once."""

from collections.abc import Mapping
from typing import Any

from scipy import sparse

from lightning_dfdl.errors import DFDLError, SetupError


def encoded(encode_batch: Any, records: Any, count: int) -> Any:
    """Return the inputs of some records: an array or a tensor with a row for each, or else a list."""
    return as_rows_of(transformed_by(encode_batch, records), count)


def transformed_by(encode_batch: Any, records: Any) -> Any:
    """Return what a fitted transformer, or a function, makes of some records."""
    try:
        return getattr(encode_batch, "transform", encode_batch)(records)
    except DFDLError:
        raise
    except Exception as error:
        raise SetupError(
            f"encode_batch failed on new records: {type(error).__name__}: {error}. It gets a "
            f"{type(records).__name__} of them, and has to accept every value that a counterfactual sets."
        ) from error


def as_rows_of(inputs: Any, count: int) -> Any:
    """Return that in a form which indexes by row."""
    if isinstance(inputs, Mapping):  # as a tokenizer returns them
        inputs = [dict(zip(inputs, row, strict=True)) for row in zip(*inputs.values(), strict=True)]
    elif hasattr(inputs, "columns") or sparse.issparse(inputs):
        inputs = inputs.toarray() if sparse.issparse(inputs) else inputs.to_numpy()
    if len(inputs) != count:
        raise SetupError(f"encode_batch returned {len(inputs)} rows for {count} records. Return one for each.")
    return inputs
