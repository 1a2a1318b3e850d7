"""Reading a user's data set, one checked example at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from lightning_dfdl.errors import DataError
from lightning_dfdl.smoothing.procedure import Label
from lightning_dfdl.smoothing.settings import as_number
from lightning_dfdl.smoothing.voting import as_input


def check_dataset(dataset: Any) -> None:
    """Refuse data whose examples cannot be reached by index."""
    if isinstance(dataset, DataLoader):
        raise DataError("certify takes a data set, not a DataLoader. Pass loader.dataset.")
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise DataError(
            f"certify needs a data set with a length and indices, got {type(dataset).__name__}. "
            "Collect the (x, y) pairs in a list."
        )
    if len(dataset) == 0:
        raise DataError("The data set is empty. Give it at least one (x, y) pair.")


def load_example(dataset: Any, idx: int) -> tuple[Tensor, Label]:
    """Return an input and its class, or its dict with a class for each of the model's outputs."""
    sample = dataset[idx]
    if not isinstance(sample, Sequence) or len(sample) != 2:
        size = f" of length {len(sample)}" if isinstance(sample, Sequence) else ""
        raise DataError(f"Example {idx} is a {type(sample).__name__}{size}. Make the data set return pairs (x, y).")
    x, y = as_input(sample[0], f"The input of example {idx}"), sample[1]
    if isinstance(y, Mapping):
        return x, {name: _as_class(value, idx) for name, value in y.items()}
    return x, _as_class(y, idx)


def _as_class(y: Any, idx: int) -> int:
    number = float(y) if isinstance(y, bool) else as_number(y)
    if not number.is_integer():
        raise DataError(f"Example {idx} has the label {y!r}. Give each example one class index.")
    return int(number)
