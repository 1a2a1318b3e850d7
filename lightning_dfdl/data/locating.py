"""Finding where a collate function has put each sample's positions, by looking for the samples in its batch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from lightning_dfdl.core.containers import leaves
from lightning_dfdl.core.positions import Layout, Marks
from lightning_dfdl.errors import SetupError
from lightning_dfdl.frames.records import as_array
from lightning_dfdl.rules.positions import Grid


def arrays_in(value: Any) -> Iterator[Any]:
    """Yield the arrays, tensors and lists of numbers that a sample's inputs hold."""
    if isinstance(value, Mapping):
        members: Any = value.values()
    elif isinstance(value, tuple) and not all(isinstance(item, int | float) for item in value):
        members = value
    else:
        members = ()
        with suppress(TypeError, ValueError, RuntimeError):
            if (array := as_array(value)).dtype.kind in "biuf" and array.ndim:
                yield array
    for member in members:
        yield from arrays_in(member)


def first_axis(shapes: Sequence[Grid], grids: Sequence[Grid]) -> int | None:
    """Return the axis from which each of these shapes shows its row's positions, as (channels, height, width) does."""
    width = len(grids[0])
    starts = range(len(shapes[0]) - width + 1)
    return next((n for n in starts if all(s[n : n + width] == g for s, g in zip(shapes, grids, strict=True))), None)


def _holds(stacked: Any, rows: Sequence[Any], *, pads_left: bool) -> bool:
    for whole, own in zip(stacked, rows, strict=True):
        part = whole[tuple(slice(-size, None) if pads_left else slice(size) for size in own.shape)]
        if part.shape != own.shape:
            return False
        if not (np.array_equal(part, own) or np.allclose(part, own, rtol=1e-3, atol=1e-6, equal_nan=True)):
            return False
    return True


def _sightings(batch: Any, rows: Sequence[Any], grids: Sequence[Grid]) -> dict[tuple[Grid, bool], tuple[int, int]]:
    """Return each (grid, side of the padding) under which some tensor holds these arrays, with that tensor."""
    found: dict[tuple[Grid, bool], tuple[int, int]] = {}
    axis = first_axis([own.shape for own in rows], grids)
    for place, leaf in enumerate(leaves(batch)):
        if axis is None or not isinstance(leaf, Tensor) or leaf.ndim != rows[0].ndim + 1 or len(leaf) != len(rows):
            continue
        grid, stacked = tuple(leaf.shape[axis + 1 : axis + 1 + len(grids[0])]), as_array(leaf)
        for pads_left in (False,) if all(own == grid for own in grids) else (False, True):
            if _holds(stacked, rows, pads_left=pads_left):
                found.setdefault((grid, pads_left), (place, axis + 1))
    return found


def located(batch: Any, marks: Sequence[Marks], targets: Sequence[Any], inputs: Sequence[Any]) -> Layout:
    """Return a batch's layout. The targets, as arrays, show it, and the inputs settle what those leave open."""
    grids = [own.live.shape for own in marks]
    found = {} if any(target is None for target in targets) else _sightings(batch, targets, grids)
    for rows in zip(*map(arrays_in, inputs), strict=False) if len(found) != 1 else ():
        seen = _sightings(batch, rows, grids)
        found = {key: found[key] for key in found if key in seen} or found or seen
    if not found:
        raise SetupError(
            "Rules find each sample's tokens or pixels in the batch, and this one holds neither the samples' targets "
            "nor their inputs. The collate_fn may pad and stack them, in order and with the batch first. Tokenise, "
            "crop and flip in the data set, or pass the ready batches to RuleLoader, with RuleLoss in your own loop."
        )
    (grid, pads_left), witness = next(iter(found.items()))
    return Layout(marks, grid, pads_left, witness)
