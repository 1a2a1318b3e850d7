"""Reading labels, in any of the forms in which samples and tables hold them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_dfdl.errors import DataError
from lightning_dfdl.rules.predictions import Floats, Ints, Predictions
from lightning_dfdl.rules.space import OutputSpace

UNLABELLED = (-1, -100)
Targets = Any  # (rows,) label indices with -1 for none, or (rows, atoms) weights or values with NaN for none


def _marks(space: OutputSpace) -> tuple[int, ...]:
    return () if space.regression else UNLABELLED


def _plain(target: Any) -> Any:
    if hasattr(target, "tolist"):
        return target.tolist()
    return [_plain(value) for value in target] if isinstance(target, list | tuple | set | frozenset) else target


def _as_name(label: Any) -> Any:
    label = label[0] if isinstance(label, list) and len(label) == 1 else label
    return f"{label:.0f}" if isinstance(label, int | float) and label % 1 == 0 else label


def by_name(space: OutputSpace, labels: Sequence[Any]) -> list[Any]:
    """Return labels with numbers as text, where the labels are named by numbers such as -1, 0, 1."""
    if not (space.single and all(name.lstrip("-").isdecimal() for name in space.atoms)):
        return list(labels)
    return [_as_name(_plain(label)) for label in labels]


def minus_one_is_a_label(space: OutputSpace, targets: Sequence[Any]) -> bool:
    """Return whether targets are the labels' names with -1 among them, and not indices with -1 for no label."""
    if not (space.single and "-1" in space.atom_ids):
        return False
    names = {name for target in targets if isinstance(name := _as_name(_plain(target)), str)} - {"-100"}
    return "-1" in names and names <= space.atom_ids.keys()


def read_targets(space: OutputSpace, targets: Any, *, named: bool | None = None) -> Targets:
    """Return label indices where each row has one label, and otherwise rows of weights or values.

    ``named`` says that numbers are the labels' names. By default they are if ``minus_one_is_a_label``.
    """
    width, marks = space.width, _marks(space)
    if isinstance(targets, np.ndarray) and targets.shape[1:] == (width,) and targets.dtype.kind in "biuf" and width > 1:
        return np.where(np.isin(targets, marks), np.nan, targets.astype(np.float64))
    plains = _plain(targets)
    if minus_one_is_a_label(space, plains) if named is None else named:
        plains = [None if name == "-100" else name for name in map(_as_name, plains)]
    if space.single:
        indices = [-1 if p is None else space.atom_ids.get(p) if type(p) is str else p for p in plains]
        if all(type(index) is int and (-1 <= index < width or index == -100) for index in indices):
            return np.maximum(np.array(indices, dtype=np.int64), -1)
    rows = np.full((len(plains), width), np.nan)
    for row, plain in zip(rows, plains, strict=True):
        try:
            _read_one(space, row, plain)
        except (ValueError, TypeError, LookupError, OverflowError):
            expected = (
                "one number, or one per output"
                if space.regression
                else "a label's name or index, or one value per label"
            )
            raise DataError(
                f"A sample's target is {str(plain)[:80]}, which does not fit the {len(space.labels)} `labels`. "
                f"Expected {expected}. Correct `labels`, or pass a target= that picks the label."
            ) from None
    return rows


def _read_one(space: OutputSpace, row: Floats, target: Any) -> None:
    if isinstance(target, list) and len(target) == 1 and not space.multilabel:
        target = target[0]
    if target is None or target != target:
        return
    if isinstance(target, list) and not all(isinstance(value, str) for value in target):
        row[:] = np.reshape(target, row.shape)
        row[np.isin(row, _marks(space))] = np.nan
    elif space.regression:
        row[:] = float(target)  # several quantiles have one target
    elif isinstance(target, str | list):
        row[:] = 0.0
        row[[space.atom_ids[name] for name in ([target] if isinstance(target, str) else target)]] = 1.0
    elif target in UNLABELLED:
        return
    elif len(row) <= (2 if space.single else 1) and 0 <= target <= 1:
        row[0], row[-1] = 1 - target, target
    elif target == int(target) >= 0:
        row[:] = 0.0
        row[int(target)] = 1.0
    else:
        raise ValueError(target)


def dense(space: OutputSpace, targets: Targets) -> Floats:
    """Return targets as rows of weights over the atoms, or of values. NaN means no label."""
    if targets.ndim == 2:
        return np.asarray(targets)
    return np.where(targets[:, None] < 0, np.nan, targets[:, None] == np.arange(len(space.atoms)))


def as_predictions(space: OutputSpace, targets: Targets) -> Predictions:
    """Return labels as decisions, so that they can be judged as a model is. A row without a label is not ``valid``."""
    if targets.ndim == 1:
        return space.decisions(targets[:, None] == np.arange(len(space.atoms)), targets >= 0)
    if space.regression:
        return space.predictions(targets, logits=False)
    known = np.asarray(~np.isnan(targets).all(axis=1))
    if space.multilabel:
        return space.decisions(targets >= 0.5, known)
    known = np.asarray(~np.isnan(targets).any(axis=1))
    return space.decisions((np.arange(targets.shape[1]) == targets.argmax(axis=1)[:, None]) & known[:, None], known)


def concept_weights(space: OutputSpace, targets: Targets) -> tuple[Ints, Ints, Floats]:
    """Return each row's distribution over the concepts of its label, as sparse (row, concept, weight) entries."""
    shares = space.shares
    if targets.ndim == 1 and shares.nnz == len(space.atoms):  # each label is in one concept
        rows = np.flatnonzero(targets >= 0)
        return rows, shares.indices[targets[rows]], np.ones(len(rows))
    weights = space.bins_of(targets) if space.regression else np.fmax(dense(space, targets), 0)
    mass = weights.astype(np.float64) @ shares
    rows, concepts = np.nonzero(mass)
    return rows, concepts, mass[rows, concepts] / np.maximum(mass.sum(axis=1), 1e-12)[rows]
