"""A fitted scikit-learn transformer in front of a model that takes tensors."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dfdl.errors import SetupError
from lightning_dfdl.frames.records import as_array
from lightning_dfdl.predicting.encoding import encoded

_LINEAR = {"StandardScaler", "RobustScaler", "MinMaxScaler", "MaxAbsScaler", "Pipeline", "ColumnTransformer"}


def steps_of(fitted: Any) -> Iterator[Any]:
    """Yield an estimator and each one inside it."""
    yield fitted
    inner = (
        getattr(fitted, "steps", None)
        or getattr(fitted, "transformers_", None)
        or getattr(fitted, "transformer_list", ())
    )
    for _, step, *_ in inner:
        yield from () if step is None or isinstance(step, str) else steps_of(step)


def _only_scales(step: Any) -> bool:
    passes_through = type(step).__name__ == "FunctionTransformer" and step.func is None
    return passes_through or (type(step).__name__ in _LINEAR and not getattr(step, "clip", False))


def transformed(transformer: Any, rows: Any) -> Any:
    """Run a transformer, whole, on an array of raw inputs."""
    if hasattr(transformer, "feature_names_in_"):
        import pandas as pd

        rows = pd.DataFrame(rows, columns=transformer.feature_names_in_)
    return np.asarray(encoded(transformer, rows.copy(), len(rows)), dtype=np.float64)


class Scaling(nn.Module):
    """``inputs * scale + shift``, which a graph can hold. It stays on the CPU and in double precision."""

    scale: Tensor
    shift: Tensor

    def __init__(self, scale: Any, shift: Any) -> None:
        super().__init__()
        self.register_buffer("scale", torch.tensor(scale))
        self.register_buffer("shift", torch.tensor(shift))

    @classmethod
    def of(cls, transformer: Any) -> "Scaling | None":
        """Return what a transformer does, if that is only to scale and shift each column in its place."""
        if (width := getattr(transformer, "n_features_in_", None)) is None and hasattr(transformer, "get_params"):
            raise SetupError(f"scaler is a {type(transformer).__name__} that has not been fitted. Call its fit first.")
        if width is None or not all(map(_only_scales, steps_of(transformer))):
            return None
        shift, *moved = transformed(transformer, np.vstack([np.zeros(width), np.eye(width) * 2.0**30]))
        slopes = (np.array(moved) - shift) / 2.0**30
        return cls(slopes.diagonal().copy(), shift) if np.array_equal(slopes, np.diag(slopes.diagonal())) else None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Scaling":
        return self  # .half() would round a mean of 2020 to whole numbers, and not every device has doubles

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.to(self.scale.device).double() * self.scale + self.shift


def as_model_inputs(scaled: Any, model: object, device: torch.device) -> Tensor:
    """Return transformed rows in the model's precision."""
    parameters = model.parameters() if isinstance(model, nn.Module) else ()
    dtype = next((own.dtype for own in parameters if own.is_floating_point()), torch.float32)
    return (scaled if isinstance(scaled, Tensor) else torch.tensor(as_array(scaled))).to(dtype).to(device)
