"""A fitted scikit-learn scaler as a module, so that it can be exported in front of the model."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dfdl.errors import SetupError


class Scaling(nn.Module):
    """``inputs * scale + shift`` in double precision, measured from a scaler's ``transform``."""

    scale: Tensor
    shift: Tensor

    def __init__(self, scaler: Any) -> None:
        super().__init__()
        width = getattr(scaler, "n_features_in_", None)
        if width is None:
            raise SetupError(f"scaler is a {type(scaler).__name__} that has not been fitted. Call its fit first.")
        probes = np.random.default_rng(0).normal(size=(16, width)) * np.logspace(-3, 9, 16)[:, None]
        try:
            (shift, far), expected = (
                _transformed(scaler, np.full((2, width), [[0], [2.0**30]])),
                _transformed(scaler, probes),
            )
            scale = (far - shift) / 2.0**30
            linear = expected.shape == probes.shape and np.allclose(probes * scale + shift, expected, rtol=1e-6)
        except (ValueError, TypeError):
            linear = False
        if not linear:
            raise SetupError(
                f"This {type(scaler).__name__} does more than scale and shift each column. "
                "Pass as scaler= an nn.Module from raw inputs to the model's inputs."
            )
        self.register_buffer("scale", torch.tensor(scale))
        self.register_buffer("shift", torch.tensor(shift))

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.double() * self.scale + self.shift


def _transformed(scaler: Any, rows: Any) -> Any:
    if hasattr(scaler, "feature_names_in_"):
        import pandas as pd

        rows = pd.DataFrame(rows, columns=scaler.feature_names_in_)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the probes lie far outside the data
        return np.asarray(scaler.transform(rows.copy()), dtype=np.float64)
