"""Reading and rewriting one field of a record: a mapping, a sequence, an array, a pandas row or an object."""

import copy
import dataclasses
import pickle
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from lightning_dfdl.errors import RuleError, suggest

Field = str | int | None
TEXT = "text"
_SCALARS = (str, int, float, bytes, type(None))


def _by_attribute(record: Any, field: Field) -> bool:
    return isinstance(field, str) and not hasattr(record, "keys") and hasattr(record, field)


def read_field(record: Any, field: Field) -> Any:
    """Return a field by key, index or attribute. ``None`` means the record itself, as does ``"text"`` in a text."""
    if type(record) is dict and field is not None and field in record:
        return record[field]
    if field is None or (field == TEXT and isinstance(record, str)):
        return record
    try:
        if type(field) is not int and type(record) is not dict and _by_attribute(record, field):
            return getattr(record, str(field))
        return record[field]
    except (LookupError, TypeError, ValueError):
        remedy = "Leave the field out, correct it, or pass the raw rows as records=."
        remedy = suggest(field, record.keys()) if hasattr(record, "keys") else remedy
        raise RuleError(f"This {type(record).__name__} has no field {field!r}. {remedy}") from None


def with_field(record: Any, field: Field, value: Any) -> Any:
    """Return a copy of the record with one field replaced."""
    if field is None or (field == TEXT and isinstance(record, str)):
        return value
    if type(record) is tuple and type(field) is int and 0 <= field < len(record):
        return (*record[:field], value, *record[field + 1 :])
    read_field(record, field)
    if _by_attribute(record, field):
        if hasattr(record, "_replace"):
            return record._replace(**{str(field): value})
        edited = copy.copy(record)
        setter = object.__setattr__ if dataclasses.is_dataclass(record) else setattr
        setter(edited, str(field), value)
        return edited
    if isinstance(record, tuple):
        values = list(record)
        values[int(field)] = value
        return rebuilt(record, values)
    edited = record.clone() if hasattr(record, "clone") else copy.copy(record)
    edited[field] = value
    return edited


def rebuilt(original: Any, values: list[Any]) -> Any:
    """Return ``values`` in a container of the same kind as ``original``."""
    if hasattr(original, "_make"):
        return original._make(values)
    if hasattr(original, "new_tensor"):
        return original.new_tensor(values)
    return np.array(values) if isinstance(original, np.ndarray) else type(original)(values)


def as_array(values: Any) -> Any:
    """Return a list, an array or a tensor on any device as an array, without importing torch."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if str(values.dtype).endswith("bfloat16") else values
    elif isinstance(values, np.ma.MaskedArray) and values.mask.any():  # asarray would show what the mask hides
        return np.where(values.mask, np.nan if values.dtype.kind in "biuf" else np.array(None), values.data)
    return np.asarray(values)


def copied(record: Any) -> Any:
    """Copy a record deeply. ``copy.deepcopy`` would copy the whole data set behind a tensor's row."""
    if isinstance(record, _SCALARS):
        return record
    if hasattr(record, "clone"):
        return record.clone()
    if isinstance(record, np.ndarray) and record.dtype != object:
        return record.copy()
    if type(record) is dict:
        return {key: copied(value) for key, value in record.items()}
    if isinstance(record, list | tuple):
        return rebuilt(record, [copied(value) for value in record])
    return copy.deepcopy(record)


def same(first: Any, second: Any) -> bool:
    """Return whether two records hold equal values. Two NaN are equal."""
    if hasattr(first, "keys") and hasattr(second, "keys"):
        keys = list(first.keys())
        return set(keys) == set(second.keys()) and all(same(first[key], second[key]) for key in keys)
    if hasattr(first, "shape") and hasattr(second, "shape"):
        return first.shape == second.shape and not ((first != second) & ((first == first) | (second == second))).any()
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(same, first, second))
    try:
        return bool(first == second or (first != first and second != second))
    except (ValueError, TypeError, RuntimeError):  # they compare item by item, and have no one answer
        return False


def checksum(record: Any, start: int = 0) -> int:
    """Return a number that changes when a record does, and is the same in every process."""
    if isinstance(record, str):
        return zlib.crc32(record.encode("utf-8", "surrogatepass"), start)
    if hasattr(record, "detach") and not record.is_sparse:
        record = as_array(record)
    if isinstance(record, np.ndarray) and record.dtype != object:
        return zlib.crc32(record.tobytes(), start)
    tensors = isinstance(record, list) and any(hasattr(member, "detach") for member in record[:1])
    if tensors or isinstance(record, Mapping | tuple) or hasattr(record, "iloc"):
        for member in record.values() if isinstance(record, Mapping) else record:
            start = checksum(member, start)
        return start
    with suppress(Exception):  # what cannot be pickled counts as unchanged
        return zlib.crc32(pickle.dumps(record), start)
    return start
