"""AwA2's class-attribute table, and the paper's clause sets on it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from lightning_dfdl._files import read_text
from lightning_dfdl.card import ClauseSet, attribute_clauses, hierarchy_clauses, main_clauses
from lightning_dfdl.errors import DataError
from lightning_dfdl.tasks.animals.groups import GROUPS

PARENTS = tuple(GROUPS)
FULL = "main+attrPN+hierPN"


@dataclass(frozen=True)
class Knowledge:
    """``matrix`` is (animals, attributes), with the animals in the order of ``classes.txt``."""

    animals: tuple[str, ...]
    attributes: tuple[str, ...]
    matrix: Tensor

    @classmethod
    def read(cls, folder: Path) -> "Knowledge":
        """Read ``classes.txt``, ``predicates.txt`` and ``predicate-matrix-binary.txt``."""
        animals, attributes = _names(folder / "classes.txt"), _names(folder / "predicates.txt")
        if strays := sorted(set(animals) ^ {animal for group in GROUPS.values() for animal in group}):
            raise DataError(f"{folder / 'classes.txt'} differs from AwA2's 50 animals in {strays[0]!r}. Restore it.")
        path = folder / "predicate-matrix-binary.txt"
        rows = _rows(path)
        for number, cells in rows.items():
            if len(cells) != len(attributes) or not set(cells) <= {"0", "1"}:
                raise DataError(f"{path}, line {number}: expected {len(attributes)} values of 0 or 1. Restore it.")
        if len(rows) != len(animals):
            raise DataError(f"{path} has {len(rows)} rows for {len(animals)} animals. Restore it.")
        return cls(animals, attributes, torch.tensor([[cell == "1" for cell in cells] for cells in rows.values()]))

    @property
    def parents(self) -> Tensor:
        """Each animal's parent class."""
        parent = {animal: index for index, group in enumerate(GROUPS.values()) for animal in group}
        return torch.tensor([parent[animal] for animal in self.animals])

    def clause_sets(self) -> dict[str, ClauseSet]:
        """Return the paper's four sets. P stands for positive clauses, and N for negative ones."""
        has = torch.stack([self.matrix[self.parents == parent].any(dim=0) for parent in range(len(PARENTS))]).numpy()
        main, positive = main_clauses(PARENTS), attribute_clauses(PARENTS, self.attributes, has)
        both = attribute_clauses(PARENTS, self.attributes, has, negative=True)
        return {
            "main+attrP": main + positive,
            "main+hierP": main + hierarchy_clauses(GROUPS),
            "main+attrP+hierP": main + positive + hierarchy_clauses(GROUPS),
            FULL: main + both + hierarchy_clauses(GROUPS, negative=True),
        }

    def truth(self, predicates: Sequence[str]) -> Tensor:
        """Return (animals, predicates). An animal keeps its own attributes, not its parent's."""
        columns = dict(zip(self.attributes, self.matrix.T, strict=True))
        columns |= {f"main.{name}": self.parents == index for index, name in enumerate(PARENTS)}
        columns |= {f"leaf.{name}": torch.arange(len(self.animals)) == i for i, name in enumerate(self.animals)}
        return torch.stack([columns[name] for name in predicates], dim=1)


def _rows(path: Path) -> dict[int, list[str]]:
    cells = (re.findall(r'[^\s,;"]+', line) for line in read_text(path).splitlines())
    return {number: row for number, row in enumerate(cells, 1) if row}


def _names(path: Path) -> tuple[str, ...]:
    """Read lines of a number and a name. The numbers, not the lines, give the order."""
    names: dict[int, str] = {}
    for line, cells in _rows(path).items():
        if len(cells) != 2 or not cells[0].isdecimal() or int(cells[0]) in names or cells[1] in names.values():
            raise DataError(f"{path}, line {line}: expected a new number and a new name. Restore the file.")
        names[int(cells[0])] = cells[1]
    return tuple(names[number] for number in sorted(names))
