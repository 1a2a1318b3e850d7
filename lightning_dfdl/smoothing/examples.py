"""Reading a user's data set, one checked example at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from torch.utils.data import DataLoader, IterableDataset

from lightning_dfdl.errors import DataError, SetupError
from lightning_dfdl.smoothing.arguments import as_number
from lightning_dfdl.smoothing.deletion import Deletion
from lightning_dfdl.smoothing.procedure import Label
from lightning_dfdl.smoothing.settings import Noise

Selector = int | str | Callable[[Any], Any] | None
_LABEL_KEYS = ("label", "labels", "target", "y")


@dataclass(frozen=True)
class Examples:
    """A data set as pairs of an input, checked for the noise, and a label or None."""

    dataset: Any = field(repr=False)
    noise: Noise
    inputs: Selector = None
    target: Selector = None

    def __post_init__(self) -> None:
        dataset = self.dataset
        if isinstance(dataset, DataLoader):
            raise DataError("certify takes a data set, not a DataLoader. Pass loader.dataset.")
        indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if isinstance(dataset, IterableDataset | str) or not indexed:
            raise DataError(
                f"certify needs a data set with a length and indices, got {type(dataset).__name__}. "
                "Collect the examples in a list."
            )
        if len(dataset) == 0:
            raise DataError("The data set is empty. Give it at least one example.")
        for name, selector in (("inputs", self.inputs), ("target", self.target)):
            if not (selector is None or isinstance(selector, int | str) or callable(selector)):
                raise SetupError(
                    f"{name} is {selector!r}. Give one index, one key, or a function of a sample: "
                    "a certificate speaks of one input and one class."
                )

    def __len__(self) -> int:
        return len(self.dataset)

    def spread(self, most: int) -> list[int]:
        """Return up to ``most`` indices, from the first to the last."""
        return sorted({place * (len(self) - 1) // max(most - 1, 1) for place in range(most)})

    def __getitem__(self, idx: int) -> tuple[Any, Label]:
        table = isinstance(self.dataset, pd.DataFrame | pd.Series)
        sample = self.dataset.iloc[idx] if table else self.dataset[idx]
        inputs, target = self._selectors(sample, idx)
        x = self.noise.checked(_pick(sample, inputs, "inputs", idx), f"The input of example {idx}")
        y = None if target is None else _pick(sample, target, "target", idx)
        if isinstance(y, Mapping):
            return x, {name: _as_class(value, idx) for name, value in y.items()}
        return x, _as_class(y, idx)

    def _selectors(self, sample: Any, idx: int) -> tuple[Selector, Selector]:
        """Fill in what the user left out, where a sample leaves no doubt."""
        inputs, target = self.inputs, self.target
        if hasattr(sample, "keys"):
            keys = list(sample.keys())
            if target is None:
                target = next((key for key in _LABEL_KEYS if key in keys and key != inputs), None)
            others = [key for key in keys if key != target]
            if inputs is None and len(others) != 1:
                raise DataError(f"Example {idx} has the keys {keys}. Name the input and the label: inputs=, target=.")
            return others[0] if inputs is None else inputs, target
        if not isinstance(sample, Sequence) or isinstance(sample, str) or self._is_bare_list(sample):
            return inputs, target
        if inputs is None and len(sample) not in (1, 2):
            raise DataError(
                f"Example {idx} is a {type(sample).__name__} of length {len(sample)}. Make the data set return "
                "pairs (x, y), or give the places of both: inputs=, target=."
            )
        if len(sample) == 2 and target is None:
            target = 0 if inputs == 1 else 1
        return (int(target == 0) if inputs is None else inputs), target

    def _is_bare_list(self, sample: Sequence[Any]) -> bool:
        """Tell a list of tokens, such as ``["E11", "I10"]`` or ``[5, 1]``, from a pair such as ``("a text", 1)``."""
        if not isinstance(self.noise, Deletion) or self.inputs is not None or self.target is not None:
            return False
        if isinstance(sample, tuple) and len(sample) <= 2 and sample and isinstance(sample[0], str):
            return False  # a label that is a string gets its own error
        words = all(isinstance(item, str) for item in sample)
        return words or all(as_number(item).is_integer() and not getattr(item, "ndim", 0) for item in sample)


def _pick(sample: Any, selector: Selector, argument: str, idx: int) -> Any:
    if selector is None:
        return sample
    if callable(selector):
        return selector(sample)
    try:
        return getattr(sample, selector) if selector in getattr(sample, "_fields", ()) else sample[selector]  # type: ignore[arg-type]
    except (LookupError, TypeError):
        holds = f"has the keys {list(sample.keys())}" if hasattr(sample, "keys") else f"is a {type(sample).__name__}"
        raise DataError(f"{argument}={selector!r} finds nothing in example {idx}, which {holds}.") from None


def _as_class(y: Any, idx: int) -> int | None:
    if y is None:
        return None
    number = float(y) if isinstance(y, bool) else as_number(y)
    if not number.is_integer():
        raise DataError(f"Example {idx} has the label {y!r}. Give each example one class index.")
    return int(number)
