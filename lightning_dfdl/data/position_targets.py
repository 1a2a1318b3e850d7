"""Targets with one label a token, time step or pixel."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from lightning_dfdl.errors import DataError
from lightning_dfdl.frames.records import as_array
from lightning_dfdl.rules.predictions import Bools, Ints
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.rules.targets import UNLABELLED, Targets


def numbers_of(space: OutputSpace, target: Any) -> Any:
    """Return a target as an array of numbers, with tags' names as indices, or ``None`` if it is none."""
    with suppress(TypeError, ValueError, RuntimeError, KeyError):
        values = as_array(target)
        if values.dtype.kind == "U" and space.single and values.ndim == 1:
            return np.array([space.atom_ids[name] for name in values.tolist()], dtype=np.int64)
        return values if values.dtype.kind in "biuf" else None
    return None


def per_position(space: OutputSpace, targets: Sequence[Any]) -> bool:
    """Return whether some of these targets hold more than one row's answer."""
    width = space.width
    found = (numbers_of(space, target) for target in targets if not _is_names(target) or _are_tags(space, target))
    return any(values is not None and values.size > 1 and not _is_one_row(values, width) for values in found)


def _is_names(target: Any) -> bool:
    return isinstance(target, list | tuple) and bool(target) and isinstance(target[0], str)


def _are_tags(space: OutputSpace, names: Sequence[str]) -> bool:
    """Several names without a repeat are one row's labels."""
    return space.single and len(set(names)) < len(names)


def _is_one_row(values: Any, width: int) -> bool:
    return bool(values.size == width == max(values.shape))


class TargetReader:
    """Finds the axis of the labels, where targets have one, from all the rows that it has seen."""

    def __init__(self, space: OutputSpace) -> None:
        self._space, self._width = space, space.width
        self._axes: set[int] | None = None

    def __call__(self, arrays: Sequence[Any]) -> list[Targets]:
        """Return (*positions) label indices with -1 for none, or (*positions, width) weights or values with NaN."""
        space, width = self._space, self._width
        indices = space.single and all(values.dtype.kind != "f" for values in arrays)
        dense = not indices and width > 1 and all(width in (v.shape[0], v.shape[-1]) and v.ndim > 1 for v in arrays)
        if dense and space.single:  # weights add up to 1, where indices in a float tensor do not
            dense = any(all(_are_shares(values, axis, width) for values in arrays) for axis in (0, -1))
        if dense or (space.multilabel and width > 1):
            axis = self._axis(arrays)
            return [_without_marks(np.moveaxis(values, axis, -1)) for values in arrays]
        for axis in (0, -1):
            if all(values.ndim > 1 and values.shape[axis] == 1 for values in arrays):
                arrays = [values.squeeze(axis) for values in arrays]
                break
        if not space.single:
            return [_without_marks(v[..., None], (-100,) if space.regression else UNLABELLED) for v in arrays]
        if space.binary and not indices:
            shares = [np.where((values >= 0) & (values <= 1), values, np.nan) for values in arrays]
            return [np.stack([1 - values, values], axis=-1) for values in shares]
        return [self._indices(values) for values in arrays]

    def _indices(self, values: Any) -> Ints:
        """The task's own loss would fail on an index that is no label's, so any such index is one that it ignores."""
        inside = (values >= 0) & (values < self._width)
        if values.dtype.kind == "f" and (values[inside] % 1).any():
            raise self._misfit(values)
        return np.where(inside, values, np.int32(-1)).astype(np.int32)

    def _axis(self, arrays: Sequence[Any]) -> int:
        axes = {axis for axis in (0, -1) if all(v.ndim > 1 and v.shape[axis] == self._width for v in arrays)}
        self._axes = axes = axes if self._axes is None else axes & self._axes
        if not axes:
            raise self._misfit(arrays[0])
        if len(axes) > 1:
            raise DataError(
                f"The targets have shape {arrays[0].shape}, so either axis could hold the labels. "
                "Pad the samples to another length."
            )
        return next(iter(axes))

    def _misfit(self, values: Any) -> DataError:
        return DataError(
            f"A sample's target has shape {values.shape}, which does not fit the {len(self._space.labels)} `labels`. "
            "Expected one value per label, or a label for each position. Correct `labels`, or pass a target= that "
            "picks the label."
        )


def _are_shares(values: Any, axis: int, width: int) -> bool:
    return bool(values.shape[axis] == width and not (values.sum(axis=axis) > 1.01).any() and values.max() <= 1)


def _without_marks(values: Any, marks: Sequence[int] = UNLABELLED) -> Targets:
    return np.where(np.isin(values, marks), np.nan, values)


def labelled(target: Targets, ndim: int) -> Bools:
    """Return which positions have a label."""
    return np.asarray(target >= 0 if target.ndim == ndim else ~np.isnan(target).all(axis=-1))


def grid_of(target: Targets) -> tuple[int, ...]:
    """Return the shape of the positions of what ``TargetReader`` gave."""
    return tuple(target.shape if target.dtype.kind == "i" else target.shape[:-1])


def moved(values: Any, came_from: Ints, grid: tuple[int, ...], fill: Any) -> Any:
    """Return (*grid, ...) values at the positions that ``came_from`` names, and ``fill`` where it says -1."""
    taken = values.reshape(-1, *values.shape[len(grid) :])[came_from]
    return np.where((came_from >= 0).reshape(came_from.shape + (1,) * (values.ndim - len(grid))), taken, fill)
