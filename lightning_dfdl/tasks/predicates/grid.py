"""A predicate as an expert would state it: for each cell of x, the bins in which y may lie."""

from dataclasses import dataclass

import numpy as np

from lightning_dfdl.rules import AnyOf, Between, DrawFrom, Rule, RuleSet
from lightning_dfdl.tasks.predicates.geometry import Floats, Predicate, solvable

_POINTS_A_CELL = 51


@dataclass(frozen=True)
class Grid:
    """``table[i, j]`` says whether y may lie in bin j when x lies in cell i. Both divide [-1, 1] evenly."""

    table: np.ndarray[tuple[int, ...], np.dtype[np.bool_]]

    @classmethod
    def of(cls, predicate: Predicate, size: int, noise: float, rng: np.random.Generator) -> "Grid":
        """Read the predicate at the middle of each cell's solvable x. The share ``noise`` get a random bin instead."""
        grid = cls(np.zeros((size, size), dtype=bool))
        for cell, row in enumerate(grid.table):
            if len(x := solvable(predicate, grid._points(cell))):
                low, high = predicate(x[[len(x) // 2]])[0].T
                row[:] = ((low[:, None] < grid.edges[1:]) & (high[:, None] >= grid.edges[:-1])).any(axis=0)
        stated = np.flatnonzero(grid.table.any(axis=1))
        wrong = rng.permutation(stated)[: round(noise * len(stated))]
        grid.table[wrong] = np.eye(size, dtype=bool)[rng.integers(size, size=len(wrong))]
        return grid

    @property
    def edges(self) -> Floats:
        """The ends of the cells, and of the bins."""
        return np.linspace(-1, 1, len(self.table) + 1)

    def _points(self, cell: int) -> Floats:
        return np.linspace(self.edges[cell], self.edges[cell + 1], _POINTS_A_CELL + 2)[1:-1]

    def allowed(self, x: Floats) -> Floats:
        """Return the bins that the rules allow, in a predicate's form."""
        cells = np.digitize(x, self.edges[1:-1])
        return np.where(self.table[cells][..., None], np.stack([self.edges[:-1], self.edges[1:]], axis=1), np.nan)

    def rules(self) -> RuleSet:
        """Return one rule for each cell that allows a bin. Its counterfactuals are other x from that cell."""
        edges = self.edges.tolist()
        bins = {f"bin {place}": (edges[place], edges[place + 1]) for place in range(len(self.table))}
        rules = [
            Rule(
                f"cell {cell}",
                Between(edges[cell], edges[cell + 1]),
                AnyOf([f"bin {place}" for place in np.flatnonzero(row)]),
                DrawFrom(self._points(cell).tolist()),
            )
            for cell, row in enumerate(self.table)
            if row.any()
        ]
        return RuleSet(rules, ["y"], bins)
