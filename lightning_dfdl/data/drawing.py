"""Drawing a rule for each row of a batch, and making its counterfactuals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lightning_dfdl.data.sources import Source
from lightning_dfdl.drawing.choosing import NO_RULE
from lightning_dfdl.drawing.maker import Request, Tries
from lightning_dfdl.rules.binding import named_rows
from lightning_dfdl.rules.draws import Draws
from lightning_dfdl.rules.predictions import Bools, Floats, Ints

_ORIGIN = 0x9E3779B97F4A7C15  # sets the rows of the ranks and workers of a stream far apart


class Row(NamedTuple):
    """A sample with its place. ``origin`` tells the ranks and workers of a stream apart."""

    number: int
    sample: Any
    origin: int = 0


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
    """

    rules: Ints
    stretches: Ints
    dropped: Bools
    matches: tuple[Ints, Ints] | None = None
    riding: Bools | None = None
    weights: Floats | None = None

    @property
    def kept(self) -> Ints:
        """The rows that have a counterfactual."""
        return np.flatnonzero((self.stretches >= 0).any(axis=1))


def draws_of(rows: Sequence[Row], *seeds: int) -> Draws:
    """Return random numbers that depend only on the seeds and on each row."""
    return Draws.of_rows(np.array([row.number + row.origin * _ORIGIN % 2**62 for row in rows]), *seeds)


def draw(
    source: Source, rows: Sequence[Row], draws: Draws, odds: Floats | None, tries: int, inputs: Any = None
) -> tuple[Drawn, Tries]:
    """Return what was drawn for a batch, and its counterfactuals. ``inputs`` are the samples' own, if stacked."""
    chooser, numbers = source.maker.chooser, np.array([row.number for row in rows])
    frame, where = source.frame_of(numbers, (row.sample for row in rows), inputs), named_rows(source.split, numbers)
    standing = source.standing(numbers, frame) if source.reads_rows else None
    drawn, weights = chooser.draw(standing, draws, odds)
    request = Request(frame, drawn, draws, where, tries, standing, lambda row: source.samples.target(rows[row].sample))
    made, riding = source.maker.make(request), None
    if chooser.riders and made.standing is not None and standing is not None:
        riding = standing[:, chooser.riders]
        np.logical_and.at(riding, made.rows, made.standing[:, chooser.riders])
    dropped = (drawn != NO_RULE) & ~(made.segments >= 0).any(axis=1) & ~made.overruled
    matches: Any = None if standing is None else np.nonzero(standing)
    return Drawn(drawn, made.segments, dropped, matches, riding, weights), made
