"""What rules say of a record, as arrays, for the baselines that do not go through the callback."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_dfdl.rules import RuleSet
from lightning_dfdl.rules.terms import Wanted


class Knowledge:
    """Each rule as sets of labels, or of bins, one of which it wants. ``Never`` and ``Unchanged`` have none."""

    def __init__(self, rules: RuleSet) -> None:
        self.rules, space = rules, rules.compiled.space
        self._sets = [
            [np.isin(np.arange(len(space.atoms)), term.atoms) for term in terms if isinstance(term, Wanted)]
            for terms in rules.compiled.terms
        ]
        self._width = len(space.atoms)
        self.edges = torch.tensor(space.edges, dtype=torch.float32) if space.regression else None

    def matches(self, record: Any) -> Sequence[int]:
        """Return the numbers of the rules that a record matches."""
        return self.rules.compiled.matches(record, "a record")

    def input_concepts(self, records: Sequence[Any]) -> Tensor:
        """Return (rows, rules) indicators."""
        found = np.zeros((len(records), len(self.rules)), dtype=np.float32)
        for row, record in zip(found, records, strict=True):
            row[list(self.matches(record))] = 1
        return torch.from_numpy(found)

    def wanted(self, records: Sequence[Any]) -> Tensor:
        """Return (rows, sets, labels or bins) booleans, padded with empty sets."""
        sets = [[mask for number in self.matches(record) for mask in self._sets[number]] for record in records]
        found = np.zeros((len(records), max([1, *map(len, sets)]), self._width), dtype=bool)
        for row, masks in zip(found, sets, strict=True):
            if masks:
                row[: len(masks)] = masks
        return torch.from_numpy(found)

    def output_concepts(self, records: Sequence[Any]) -> Tensor:
        """Return indicators of the wanted labels. Bins are ordered, so they come as the lowest and highest value."""
        wanted = self.wanted(records).any(dim=1)
        if self.edges is None:
            return wanted.float()
        low = torch.where(wanted, self.edges[:, 0], torch.inf).amin(dim=1)
        high = torch.where(wanted, self.edges[:, 1], -torch.inf).amax(dim=1)
        return torch.stack([low, high], dim=1).nan_to_num(posinf=0.0, neginf=0.0)
