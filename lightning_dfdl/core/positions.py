"""Outputs per token, time step or pixel, reduced to the flat case: each position that a rule covers is one row.

The masks stay on the host, so nothing here waits for a device.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lightning_dfdl.core.containers import leaves, to_device
from lightning_dfdl.rules.positions import Grid
from lightning_dfdl.rules.predictions import Bools, Ints
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.rules.targets import Targets, dense

if TYPE_CHECKING:
    from lightning_dfdl.core.batch import RuleBatch

Shape = int | tuple[int, ...]  # a batch's rows or, for a model with one answer a position, (rows, *positions)
LABELLED = -1  # stands for a rule that covers every position that is not ignored
VALUES_AT_ONCE = 1 << 20  # past that, a term is worked out piece by piece, and again in the backward pass
PIECES = 8
_NONE = np.zeros(0, dtype=np.int64)


class Marks(NamedTuple):
    """One sample's positions, in its own shape, before the collate function pads it.

    Attributes:
        live: False for padding and for ignored targets.
        target: Label indices, or rows of weights or values. For a counterfactual that is compared with its row, the
            row's labels at the positions that each came from.
        masks: The positions that each rule covers, by its number.
        came_from: The flat position in the original row of each position, or -1. ``None`` if nothing has moved.
    """

    live: Bools
    target: Targets | None
    masks: Mapping[int, Bools]
    came_from: Ints | None = None

    def of_rule(self, number: int) -> Bools:
        """Return the flat mask of a rule."""
        mask = self.live if number == LABELLED else self.masks.get(number)
        return np.zeros(self.live.size, dtype=bool) if mask is None else mask.ravel()


@dataclass(frozen=True)
class Layout:
    """Where samples lie in a collated batch.

    Attributes:
        marks: Each row's.
        grid: The shape of a row's positions, with its padding.
        pads_left: Whether the padding comes before a sample, and not after it.
        witness: A tensor of the batch, by its place among the leaves, and the first of its axes that show the grid.
    """

    marks: Sequence[Marks]
    grid: Grid
    pads_left: bool
    witness: tuple[int, int]

    @property
    def shape(self) -> tuple[int, ...]:
        """(rows, *positions)."""
        return len(self.marks), *self.grid

    def placed(self, row: int, places: Ints) -> Ints:
        """Return, for some flat positions of a sample, their flat positions in the batch."""
        own = self.marks[row].live.shape
        if own != self.grid:
            shifts = np.subtract(self.grid, own) * self.pads_left
            axes = [axis + shift for axis, shift in zip(np.unravel_index(places, own), shifts, strict=True)]
            places = np.asarray(np.ravel_multi_index(axes, self.grid))
        return places + row * math.prod(self.grid)

    def of_batch(self, marks: Sequence[Marks], batch: Any) -> "Layout":
        """Return the layout of other samples that were collated in the same way."""
        leaf, axis = self.witness
        return replace(self, marks=marks, grid=tuple(leaves(batch)[leaf].shape[axis : axis + len(self.grid)]))


@dataclass(frozen=True)
class Positions:
    """The layouts of the batches in a ``RuleBatch``.

    Attributes:
        tries: Of ``batch`` and each of ``more``.
        before: Of the inputs that they are compared with.
        real: Of the real batch.
        as_labels: Which rules weigh a position as a label does. Any other weighs each of its rows alike, however
            many positions it covers there.
    """

    tries: Sequence[Layout]
    before: Layout
    real: Layout
    as_labels: Bools


class Flat(NamedTuple):
    """Some positions as the rows of a batch.

    Attributes:
        made: Their entries and targets.
        after: Their flat places in ``batch``.
        before: And in ``before``.
        owners: Their rows.
        places: Their flat places in those rows' samples.
    """

    made: "RuleBatch"
    after: Ints
    before: Ints
    owners: Ints
    places: Ints


def flattened(made: "RuleBatch", start: int = 0, stop: int | None = None, part: int = 0, parts: int = 1) -> Flat:
    """Turn each (row, rule, weight) entry of some rows into one entry for each position that it covers.

    With several ``parts``, each has its share of every row's positions.
    """
    assert made.positions is not None
    layout, earlier, as_labels = made.positions.tries[0], made.positions.before, made.positions.as_labels
    after, before, rows, rules, weights, targets, size = [_NONE], [_NONE], [_NONE], [_NONE], [np.zeros(0)], [], 0
    span, found = range(start, made.size if stop is None else min(stop, made.size)), []
    for row in span:
        marks, entries = layout.marks[row], np.flatnonzero(made.rows == row)
        masks = [marks.of_rule(number) for number in made.rules[entries].tolist()]
        places = np.flatnonzero(np.any(masks, axis=0))[part::parts] if masks else _NONE
        for entry, mask in zip(entries, masks, strict=True):
            own, number = np.flatnonzero(mask[places]), made.rules[entry]
            count = np.count_nonzero(marks.live if number != LABELLED and as_labels[number] else mask)
            rows.append(own + size)
            rules.append(np.full(len(own), number))
            weights.append(np.full(len(own), made.weights[entry] / max(count, 1)))
        sources = places if marks.came_from is None else marks.came_from.ravel()[places]
        after.append(layout.placed(row, places))
        before.append(earlier.placed(row, sources.clip(0, earlier.marks[row].live.size - 1)))
        if marks.target is not None:
            targets.append(marks.target.reshape(marks.live.size, *marks.target.shape[marks.live.ndim :])[places])
        found.append(places)
        size += len(places)
    flat = type(made)(None, size, np.concatenate(rows), np.concatenate(rules), np.concatenate(weights))
    if targets:
        flat.targets = np.concatenate(targets, dtype=np.int64 if targets[0].ndim == 1 else np.float64)
    owners = np.repeat(span, [len(places) for places in found])
    return Flat(flat, np.concatenate(after), np.concatenate(before), owners, np.concatenate(found))


def on_real_rows(made: "RuleBatch", rows: Ints | None = None, rules: Ints | None = None) -> "RuleBatch":
    """Return entries on the real batch: these or, by default, each row's labelled positions."""
    assert made.positions is not None
    if rows is None or rules is None:
        rows, rules = np.arange(made.size), np.full(made.size, LABELLED)
    real = made.positions.real
    positions = replace(made.positions, tries=[real], before=real)
    return type(made)(None, made.size, rows, rules, np.ones(len(rows)), positions=positions)


def pooled(made: "RuleBatch", space: OutputSpace) -> "RuleBatch":
    """Return a batch without its positions, in which a row's target is the mean of theirs."""
    assert made.positions is not None

    def means(layout: Layout) -> Targets:
        rows = [dense(space, own.target[own.live]) for own in layout.marks if own.target is not None]
        return np.array([row.sum(axis=0) / len(row) if len(row) else np.full(row.shape[1], np.nan) for row in rows])

    return replace(made, positions=None, targets=means(made.positions.before), real_targets=means(made.positions.real))


def at(values: Tensor, places: Ints, grid: Grid) -> Tensor:
    """Return (places, width) of (rows, *positions, width) values. Of a coarser map of features, the nearest."""
    own = tuple(values.shape[1:-1])
    if own != grid:
        row, *axes = np.unravel_index(places, (len(values), *grid))
        nearest = [axis * size // whole for axis, size, whole in zip(axes, own, grid, strict=True)]
        places = np.asarray(np.ravel_multi_index([row, *nearest], values.shape[:-1]))
    return values.reshape(-1, values.shape[-1]).index_select(0, to_device(places, values.device))


def without_padding(made: "RuleBatch", outputs: Tensor) -> tuple[Targets | None, Tensor]:
    """Return the real batch's targets and the outputs for ``made.batch``, a row for each position that counts."""
    if made.positions is None:
        return made.targets, outputs
    layout = made.positions.tries[0]
    places = [layout.placed(row, np.flatnonzero(own.live)) for row, own in enumerate(layout.marks)]
    return flattened(on_real_rows(made)).made.targets, at(outputs.detach(), np.concatenate(places), layout.grid)


def pieces(made: "RuleBatch", after: Tensor, before: Tensor | None) -> Iterator[Callable[[], tuple[Any, ...]]]:
    """Yield for each piece of a batch a function that returns its entries and its rows of ``after`` and ``before``."""
    assert made.positions is not None
    grid, earlier_grid = made.positions.tries[0].grid, made.positions.before.grid
    wanted = PIECES if made.size * math.prod(grid) * after.shape[-1] > VALUES_AT_ONCE else 1
    count, parts = math.ceil(made.size / wanted), math.ceil(wanted / made.size)  # rows a piece, and pieces a row

    def piece(start: int, part: int, own: Tensor, earlier: Tensor | None) -> tuple[Any, ...]:
        flat = flattened(made, start, start + count, part, parts)
        if earlier is not None:
            earlier = at(earlier, flat.before - start * math.prod(earlier_grid), earlier_grid)
        return flat.made, at(own, flat.after - start * math.prod(grid), grid), earlier

    sides = after.split(count), [None] * made.size if before is None else before.split(count)
    for start, own, earlier in zip(range(0, made.size, count), *sides, strict=False):
        yield from (partial(piece, start, part, own, earlier) for part in range(parts))


def added_up(term: Callable[..., Tensor], made: "RuleBatch", after: Tensor, before: Tensor | None = None) -> Tensor:
    """Return the sum of ``term(flat batch, after, before)`` over all positions, keeping no large tensor for later."""
    parts = list(pieces(made, after, before))
    if len(parts) == 1 or not torch.is_grad_enabled():
        return torch.stack([term(*part()) for part in parts]).sum(dim=0)
    found = [
        checkpoint(lambda part=part: term(*part()), use_reentrant=False, preserve_rng_state=False) for part in parts
    ]
    return torch.stack(found).sum(dim=0)
