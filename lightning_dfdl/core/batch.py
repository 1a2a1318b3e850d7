"""The counterfactuals of one batch, and the rules that each of their rows serves."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from lightning_dfdl.core.containers import on_tensors, tensors_in, to_device
from lightning_dfdl.core.positions import Positions, Shape
from lightning_dfdl.frames import Field
from lightning_dfdl.rules.predictions import Floats, Ints
from lightning_dfdl.rules.targets import Targets


@dataclass
class RuleBatch:
    """Counterfactuals, row for row beside a real batch. A row that no rule reaches stands as it is.

    ``RuleLoader`` makes them. The entries and targets stay in NumPy, so that reading them never waits for a device.

    Attributes:
        batch: The counterfactuals, collated as the real batch is.
        size: Its number of rows.
        rows: (entries,) the row of each entry. A row may serve several rules, or none.
        rules: (entries,) each entry's rule, by its position in the ``RuleSet``.
        weights: (entries,) each entry's weight.
        targets: The labels of the rows that they were made from: (size,) indices, or (size, labels) weights.
        before: For rules that compare scores, the batch of the inputs that each counterfactual is compared with.
        more: With ``hardest`` or a direction's sweep, further batches like ``batch``, of which each row trains on one.
        stretches: (size, 1 + len(more)) -1 where a row has no such try. Points of a sweep pair up within a stretch.
        recollate: Builds the batch of some tries, one a row, where the tries differ in shape.
        real: Where the collate function blends rows, as Mixup does, the real batch without that.
        real_targets: The real batch's labels, where ``mix`` has replaced some.
        positions: For one answer a token, time step or pixel: those that each entry covers, and their labels.
        matches: The (row, rule) pairs of the real rows that rules match. Other rows are left as they are.
        cells: For each column that a bound reads, its (size, tries + 1) numbers in each try, and then in the real row.
        used: During a step, (rows x positions,) where the user's own loss reads the real batch. No other label is read.

    >>> import numpy as np
    >>> made = RuleBatch(torch.zeros(4, 2), 4, rows=np.array([0, 3]), rules=np.array([0, 0]), weights=np.ones(2))
    >>> made.to("cpu").batch.shape
    torch.Size([4, 2])
    """

    batch: Any
    size: int
    rows: Ints
    rules: Ints
    weights: Floats
    targets: Targets | None = None
    before: Any = None
    more: list[Any] = field(default_factory=list)
    stretches: Ints | None = None
    recollate: Callable[[list[int]], Any] | None = None
    real: Any = None
    real_targets: Targets | None = None
    positions: Positions | None = None
    matches: tuple[Ints, Ints] | None = None
    used: Tensor | None = None
    cells: dict[Field, Any] = field(default_factory=dict)

    def shape(self, attempt: int = 0) -> Shape:
        """Return the number of rows or, with positions, the (rows, *positions) of ``batch`` or a further try."""
        return self.size if self.positions is None else self.positions.tries[attempt].shape

    @property
    def shape_before(self) -> Shape:
        """The same for ``before``."""
        return self.size if self.positions is None else self.positions.before.shape

    @property
    def real_shape(self) -> Shape:
        """The same for the real batch."""
        return self.size if self.positions is None else self.positions.real.shape

    @property
    def real_labels(self) -> Targets | None:
        """The real batch's labels, whether or not ``mix`` has replaced some."""
        return self.targets if self.real_targets is None else self.real_targets

    @property
    def labelled(self) -> bool:
        """Whether it holds the real batch's labels, by row or by position."""
        return (self.real_labels if self.positions is None else self.positions.real.marks[0].target) is not None

    def map(self, function: Callable[[Any], Any]) -> "RuleBatch":
        """Return a copy with a function applied to each batch that it holds."""
        recollate = self.recollate
        return replace(
            self,
            batch=function(self.batch),
            before=None if self.before is None else function(self.before),
            more=[function(batch) for batch in self.more],
            recollate=recollate and (lambda tries: function(recollate(tries))),
            real=None if self.real is None else function(self.real),
        )

    def to(self, device: torch.device | str) -> "RuleBatch":
        """Return a copy with its batches on a device."""
        return self._on_tensors(lambda tensor: to_device(tensor, torch.device(device)))

    def beside(self, real: Any, device: torch.device) -> "RuleBatch":
        """Return a copy on a device, but for the tensors whose counterparts in the real batch stay, as lengths do."""
        places = [tensor.device for tensor in tensors_in(real)]

        def placed(batch: Any) -> Any:
            each = iter(places) if device in places and len(tensors_in(batch)) == len(places) else repeat(device)
            return on_tensors(lambda tensor: to_device(tensor, next(each)), batch)

        return self.map(placed)

    def pin_memory(self) -> "RuleBatch":
        """Return a copy in pinned memory. A DataLoader with ``pin_memory=True`` calls this."""
        return replace(self._on_tensors(Tensor.pin_memory), recollate=self.recollate)

    def _on_tensors(self, function: Callable[[Tensor], Tensor]) -> "RuleBatch":
        return self.map(lambda batch: on_tensors(function, batch))
