"""Where the tokens, time steps or pixels of each sample lie in a batch, and which of them each rule covers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from lightning_dfdl.core.containers import leaves
from lightning_dfdl.rules.positions import Grid
from lightning_dfdl.rules.predictions import Bools, Ints
from lightning_dfdl.rules.targets import Targets

Shape = int | tuple[int, ...]  # a batch's rows or, for a model with one answer a position, (rows, *positions)
LABELLED = -1  # stands for a rule that covers every position that is not ignored
KEPT = -2  # and for the positions that no rule covers, in a counterfactual whose generator gave their labels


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

    def covers(self, rule: int) -> bool:
        """Return whether some row has a mask for a rule."""
        return any(rule in marks.masks for marks in self.marks)

    def placed(self, row: int, places: Ints) -> Ints:
        """Return, for some flat positions of a sample, their flat positions in the batch."""
        own = self.marks[row].live.shape
        places = places.clip(0, math.prod(own) - 1)  # a counterfactual's new position has none in its row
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
