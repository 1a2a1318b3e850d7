"""What rules say of a record, as arrays, for the baselines that do not go through the callback."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_dfdl.rules import RuleSet
from lightning_dfdl.rules.binding import named_rows
from lightning_dfdl.rules.predictions import Bools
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

    def _matches(self, records: Sequence[Any]) -> Bools:
        conditions = self.rules.compiled.conditions
        return conditions.matches(conditions.frame(list(records)), named_rows("training"))

    def input_concepts(self, records: Sequence[Any]) -> Tensor:
        """Return (rows, rules) indicators."""
        return torch.from_numpy(self._matches(records).astype(np.float32, order="C"))

    def wanted(self, records: Sequence[Any]) -> Tensor:
        """Return (rows, sets, labels or bins) booleans, padded with empty sets."""
        sets = [
            [mask for number in np.flatnonzero(row) for mask in self._sets[number]] for row in self._matches(records)
        ]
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
