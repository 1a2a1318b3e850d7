"""Drawing a rule for each row of a batch, and making its counterfactuals."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import TensorDataset

from lightning_dfdl.data.sources import Source
from lightning_dfdl.drawing.choosing import NO_RULE
from lightning_dfdl.drawing.maker import Request, Tries
from lightning_dfdl.frames import Field, Frame
from lightning_dfdl.rules.binding import named_rows
from lightning_dfdl.rules.draws import Draws
from lightning_dfdl.rules.predictions import Bools, Floats, Ints

_ORIGIN = 0x9E3779B97F4A7C15  # sets the rows of the ranks and workers of a stream far apart


class Row(NamedTuple):
    """A sample with its place. ``origin`` tells the ranks and workers of a stream apart."""

    number: int
    sample: Any
    origin: int = 0


class Unfetched(Sequence[Row]):
    """Some rows of a TensorDataset, which is far quicker to index by the batch than by the row."""

    def __init__(self, dataset: TensorDataset, numbers: list[int]) -> None:
        self._dataset, self.numbers = dataset, numbers

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, place: Any) -> Any:
        return Row(self.numbers[place], self._dataset[self.numbers[place]])

    def collated(self) -> list[torch.Tensor]:
        """Return the batch that ``default_collate`` would."""
        index = torch.from_numpy(np.array(self.numbers))
        return [tensor.index_select(0, index.to(tensor.device)).contiguous() for tensor in self._dataset.tensors]


@dataclass
class Drawn:
    """What was drawn for each row of a batch.

    Attributes:
        rules: (rows,) the rule drawn, or ``NO_RULE``.
        stretches: (rows, tries) as in ``RuleBatch``.
        dropped: (rows,) where no try was usable, for another reason than a rule of a higher level.
        matches: The (row, rule) pairs of the real rows, where they were matched.
        riding: (rows, riders) where each rule that rides along stands, if any of them can be overruled.
        weights: (rows,) how much each row's counterfactual counts, if not 1.
        cells: As in ``RuleBatch``.
    """

    rules: Ints
    stretches: Ints
    dropped: Bools
    matches: tuple[Ints, Ints] | None = None
    riding: Bools | None = None
    weights: Floats | None = None
    cells: dict[Field, Floats] = field(default_factory=dict)

    @property
    def kept(self) -> Ints:
        """The rows that have a counterfactual."""
        return np.flatnonzero((self.stretches >= 0).any(axis=1))

    def part(self, rows: slice) -> "Drawn":
        """Return what was drawn for some consecutive rows."""
        matches, riding = self.matches, None if self.riding is None else self.riding[rows]
        weights = None if self.weights is None else self.weights[rows]
        if matches is not None:
            inside = slice(*matches[0].searchsorted([rows.start, rows.stop]))
            matches = matches[0][inside] - rows.start, matches[1][inside]
        cells = {name: own[rows] for name, own in self.cells.items()}
        return Drawn(self.rules[rows], self.stretches[rows], self.dropped[rows], matches, riding, weights, cells)


def keys_of(rows: Sequence[Row]) -> Ints:
    """Return the number from which each row's random numbers follow."""
    if isinstance(rows, Unfetched):
        return np.array(rows.numbers)
    return np.array([row.number + row.origin * _ORIGIN % 2**62 for row in rows])


def draw(
    source: Source,
    numbers: Ints,
    frame: Frame,
    draws: Draws,
    odds: Floats | None,
    tries: int,
    target_of: Callable[[int], Any] | None = None,
) -> tuple[Drawn, Tries]:
    """Return what was drawn for some rows, and their counterfactuals."""
    chooser, where = source.maker.chooser, named_rows(source.split, numbers)
    standing = source.standing(numbers, frame) if source.reads_rows else None
    drawn, weights = chooser.draw(standing, draws, odds)
    request = Request(frame, drawn, draws, where, tries, standing, target_of)
    made, riding = source.maker.make(request), None
    if chooser.riders and made.standing is not None and standing is not None:
        riding = standing[:, chooser.riders]
        np.logical_and.at(riding, made.rows, made.standing[:, chooser.riders])
    dropped = (drawn != NO_RULE) & ~(made.segments >= 0).any(axis=1) & ~made.overruled
    matches: Any = None if standing is None else np.nonzero(standing)
    compiled, width = source.rules.compiled, made.segments.shape[1] + 1
    cells = {name: own[:, None].repeat(width, axis=1) for name, own in compiled.cells(frame).items()}
    for name, own in compiled.cells(made.frame).items() if len(made.rows) else ():
        cells[name][made.rows, made.attempts] = own
    return Drawn(drawn, made.segments, dropped, matches, riding, weights, cells), made
