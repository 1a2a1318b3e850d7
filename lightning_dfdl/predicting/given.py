"""Predictions that were made already: labels, probabilities, logits or values, in a list, an array or a table."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_dfdl.errors import DataError
from lightning_dfdl.frames import frame_of
from lightning_dfdl.frames.cells import plain
from lightning_dfdl.frames.column import objects
from lightning_dfdl.frames.frame import as_rows
from lightning_dfdl.frames.records import as_array
from lightning_dfdl.predicting.names import ScoreColumns
from lightning_dfdl.rules.predictions import Ints, Predictions, shows_logits
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.rules.targets import as_predictions, by_name, read_targets

_ROWS_AT_ONCE = 1024


def of_labels(labels: Sequence[Any], space: OutputSpace) -> Predictions:
    """Read predictions that are given as targets are. Only a regression's have scores."""
    read = read_targets(space, by_name(space, labels))
    if read.ndim == 1:
        return as_predictions(space, read)
    found = space.predictions(read, logits=False)
    return found if space.regression else space.decisions(found.on, found.valid)


def unnamed(predictions: Any) -> tuple[Any, Sequence[object]]:
    """Return predictions as an array or a list, and the names of their columns if they are a table."""
    if not hasattr(predictions, "columns"):
        name = getattr(predictions, "name", None)  # a series has one
        values = (
            as_array(predictions)
            if hasattr(predictions, "detach") or hasattr(predictions, "to_numpy")
            else as_rows(predictions)
        )
        return values, [name] if isinstance(name, str) and name else ()
    frame = frame_of(predictions)
    values = np.column_stack([frame.cells(name) for name in frame.names])
    return values[:, 0] if len(frame.names) == 1 else values, frame.names


def _numbers(values: Any) -> Any:
    """Return predictions as a (rows, width) array with NaN for a missing one, or ``None`` if they hold names."""
    if not isinstance(values, np.ndarray) or values.dtype == object:
        rows = [plain(value) for value in values]
        try:
            missing = np.full(np.shape(next((row for row in rows if row is not None), 0)), np.nan)
            values = np.array([missing if row is None else row for row in rows])
        except ValueError:
            return None
    return values.reshape(len(values), -1) if values.dtype.kind in "biuf" else None


class Given:
    """Tells from all rows whether they are labels, probabilities or logits, and then reads some at a time."""

    def __init__(self, predictions: Any, space: OutputSpace) -> None:
        given, names = unnamed(predictions)
        self._space, self._given, self._logits = space, given if isinstance(given, np.ndarray) else objects(given), None
        values = _numbers(self._given)
        if len(names) > 1 and values is not None:
            self._given = values = ScoreColumns(names, space).ordered(values, logits=False)
        if space.regression or values is None or values.dtype.kind != "f" or not space.fits(values.shape[1]):
            return
        fractions = outside = False
        for part in np.array_split(values, len(values) // _ROWS_AT_ONCE + 1):
            finite = part[np.isfinite(part)]
            fractions, outside = fractions or bool((finite % 1).any()), outside or shows_logits(finite)
        by_argmax = space.single and values.shape[1] > 1
        if not (fractions or by_argmax):  # whole numbers are labels
            return
        if outside and not space.declared and not (by_argmax and space.threshold == 0.5):
            raise DataError("The predictions leave [0, 1]. Give probabilities, or pass outputs='logits' to RuleSet.")
        self._logits = outside and space.outputs == "logits"
        self._given = ScoreColumns(names, space).ordered(values, logits=self._logits) if len(names) == 1 else values

    def __len__(self) -> int:
        return len(self._given)

    def of_rows(self, rows: Ints) -> Predictions:
        """Return some rows' predictions."""
        if self._logits is None:
            return of_labels(list(self._given[rows]), self._space)
        return self._space.predictions(self._given[rows].astype(np.float64), logits=self._logits)
