"""Reading the scores that a user gives, and giving results back in the same kind of array."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lightning_dfdl.errors import SetupError
from lightning_dfdl.frames.records import as_array
from lightning_dfdl.predicting.given import unnamed
from lightning_dfdl.predicting.names import ScoreColumns
from lightning_dfdl.rules.predictions import Floats, shows_logits
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.serving.arrays import ROUNDING
from lightning_dfdl.serving.reasons import IN_DOUBT


class GivenScores:
    """A tensor, an array, a table or nested lists of scores, or a dict or Hugging Face output that holds ``logits``.

    Attributes:
        values: A (rows x positions, width) copy in double precision.
        rows: The number of rows.
        grid: The shape of a row's positions, which is empty for one answer a row.
        dtype: The name of their format.
    """

    def __init__(
        self, scores: Any, space: OutputSpace, label_axis: Callable[[tuple[int, ...]], int | None], outputs: str | None
    ) -> None:
        scores = scores.get("logits", scores) if isinstance(scores, Mapping) else getattr(scores, "logits", scores)
        scores, names = unnamed(scores) if hasattr(scores, "columns") or hasattr(scores, "to_list") else (scores, ())
        self._columns = ScoreColumns(names, space) if names else None
        self._tensor = scores.new_empty(0) if hasattr(scores, "new_empty") else None
        try:
            array = np.asarray(as_array(scores))
            array = array if array.dtype.kind in "biuf" else array.astype(np.float64)
        except (TypeError, ValueError):
            raise SetupError(
                f"`scores` is a {type(scores).__name__}. Give one (rows, labels) array of numbers."
            ) from None
        if array.dtype.kind in "biu" and space.single and array.ndim == 1:
            raise SetupError("`scores` holds whole numbers, which look like labels. Give the model's scores.")
        self._shape = array.shape
        if array.shape == (0,):
            array = array.reshape(0, len(space.labels))
        if array.ndim == 0 or (array.ndim == 1 and not space.fits(1)):
            raise SetupError(
                f"The scores have shape {array.shape}, and not (rows, labels). For one row, give [scores]."
            )
        self._axis = label_axis(array.shape)
        last = array[..., None] if self._axis is None else np.moveaxis(array, self._axis, -1)
        self.rows, self.grid, width = len(last), last.shape[1:-1], last.shape[-1]
        space.check_shape((self.rows, width), self.rows)
        self.values: Floats = last.astype(np.float64, order="C").reshape(-1, width)
        kind = outputs or (
            space.outputs if space.declared else "logits" if names and shows_logits(self.values) else None
        )
        if self._columns:
            if self._columns.opposite and kind is None:
                raise SetupError(IN_DOUBT)
            self._logits = kind == "logits"
            self.values = self._columns.ordered(self.values, logits=self._logits)
        dtype = array.dtype.name if self._tensor is None else str(scores.dtype).removeprefix("torch.")
        self.dtype = dtype if dtype in ROUNDING else "float64"

    def like(self, values: Any) -> Any:
        """Return an array as the user's kind of array. Fractions take the scores' format."""
        if self._tensor is None:
            return values.astype(self.dtype) if values.dtype.kind == "f" else values
        import torch

        dtype = getattr(torch, self.dtype) if values.dtype.kind == "f" else None
        return torch.tensor(np.ascontiguousarray(values), dtype=dtype, device=self._tensor.device)

    def laid_out(self, values: Any) -> Any:
        """Return each position's value, or its values by label, with the labels on the axis that the scores use."""
        own = values.reshape(self.rows, *self.grid, *values.shape[1:])
        return self.like(np.moveaxis(own, -1, 1) if values.ndim > 1 and self._axis == 1 and self.grid else own)

    def shaped(self, values: Floats) -> Any:
        """Return scores in the shape and the kind of array that came in."""
        values = self._columns.restored(values, logits=self._logits) if self._columns else values
        return self.laid_out(values).reshape(self._shape)


def are_logits(values: Floats, space: OutputSpace) -> bool | None:
    """Return whether scores of an undeclared kind are logits, or ``None`` if they do not show it."""
    if shows_logits(values):
        return True
    if space.single and values.shape[1] > 1:
        off = np.abs(values[np.isfinite(values).all(axis=1)].sum(axis=1) - 1) > 2e-2
        return None if off.any() and not off.all() else bool(off.any())
    return None
