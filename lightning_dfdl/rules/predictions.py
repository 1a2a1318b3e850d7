"""What a model said of some rows, in the one form in which rules judge it."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from lightning_dfdl.frames import Field
from lightning_dfdl.frames.column import Bools as Bools
from lightning_dfdl.frames.column import Floats as Floats
from lightning_dfdl.frames.column import Ints as Ints

Kind = Literal["single", "multilabel", "regression"]
PROBABILITY_RANGE = -1e-6, 1 + 1e-6  # rounding may take one this far outside [0, 1]


def is_probability(values: Any) -> Any:
    """Return which entries of an array or a tensor could be probabilities. NaN is none."""
    return (values >= PROBABILITY_RANGE[0]) & (values <= PROBABILITY_RANGE[1])


def shows_logits(values: Any) -> bool:
    """Return whether an array or a tensor holds a finite number that is no probability."""
    return bool((~is_probability(values) & (abs(values) < np.inf)).any())


class Predictions(NamedTuple):
    """Decisions and scores. ``OutputSpace`` makes them from outputs or from labels.

    Attributes:
        on: (rows, atoms) which labels, or bins, are predicted.
        scores: (rows, atoms) probabilities, or a regression's (rows, outputs) values. NaN where only labels are known.
        valid: (rows,) false for junk, such as NaN or infinite outputs.
        kind: The kind of task.
        edges: A regression's (atoms, 2) bins.
        cells: The rows' numbers in each column that a bound reads.
    """

    on: Bools
    scores: Floats
    valid: Bools
    kind: Kind
    edges: Floats | None = None
    cells: Mapping[Field, Floats] = {}

    @property
    def scored(self) -> bool:
        """Whether there are scores, and not only labels."""
        return not self.valid.any() or not np.isnan(self.scores[self.valid, 0]).all()

    def take(self, rows: Any) -> "Predictions":
        """Return some rows."""
        cells = {name: values[rows] for name, values in self.cells.items()}
        return Predictions(self.on[rows], self.scores[rows], self.valid[rows], self.kind, self.edges, cells)

    @staticmethod
    def joined(parts: "Sequence[Predictions]") -> "Predictions":
        """Return the rows of several as one."""
        on, scores, valid = (np.concatenate([part[field] for part in parts]) for field in range(3))
        return parts[0]._replace(on=on, scores=scores, valid=valid)

    def mass(self, atoms: tuple[int, ...]) -> Floats:
        """Return the probability that one of the atoms is on, or the value of a regression's output."""
        if self.kind == "regression":
            return self.scores[:, atoms[0] if self.scores.shape[1] > 1 else 0]
        if self.kind == "single" or len(atoms) == 1:
            return np.asarray(self.scores[:, atoms].sum(axis=1))
        return np.asarray(1 - (1 - self.scores[:, atoms]).prod(axis=1))
