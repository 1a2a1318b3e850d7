"""What the guard decided for a batch, and why."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from lightning_dfdl.rules.predictions import Bools


class Decided:
    """The result of ``Guard.apply``. Its arrays are tensors if the scores were, and NumPy arrays otherwise.

    Attributes:
        predictions: (rows,) label indices; multi-label: (rows, labels) zeros and ones; regression: the values.
            A row on which the guard abstained holds -1, or NaN in regression. With scores per token or pixel, there
            is one for each position.
        scores: Scores of the kind, shape and type that came in. NaN where the guard abstained.
        changed: (rows,) whether the guard changed the row's scores.
        abstained: (rows,) whether it gave no answer.
        problems: Why it gave none, by row.
        sources: Each rule's source by its name, in the rules' order.

    >>> from lightning_dfdl import Guard, Never, Rule, RuleSet
    >>> from lightning_dfdl.rules import Between
    >>> rule = Rule("minors", Between(high=17, field="age"), Never("approve"), level="must", source="Act 4.1")
    >>> Guard(RuleSet([rule], ["approve", "decline"])).apply([[2.0, -1.0]], [{"age": 16}]).explain(0)
    'minors (Act 4.1)'
    """

    def __init__(
        self,
        predictions: Any,
        scores: Any,
        changed: Any,
        abstained: Any,
        problems: Mapping[int, str],
        sources: Mapping[str, str],
        *,
        blame: Callable[[], Bools],
        review: Callable[[], Bools],
    ) -> None:
        self.predictions, self.scores, self.changed, self.abstained = predictions, scores, changed, abstained
        self.problems, self.sources = problems, sources
        self._pending = {"changed_by": blame, "_breaks": review}

    def __len__(self) -> int:
        return len(self.changed)

    def __repr__(self) -> str:
        return f"Decided({len(self)} rows, {int(self.changed.sum())} changed, {len(self.problems)} abstained)"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "changed_by": self.changed_by, "_breaks": self._breaks, "_pending": {}}

    def add_reason(self, number: int, rows: Any) -> None:
        """Note that a rule changed some rows before their scores reached the guard. ``rows`` is like ``changed``."""
        rows = rows & ~self.abstained
        self.changed = self.changed | rows
        self.changed_by[np.array(rows.tolist(), dtype=bool), number] = True

    def to(self, device: Any, **options: Any) -> "Decided":
        """Move its tensors to a device, as Lightning does with each batch of predictions, and return it."""
        for name in ("predictions", "scores", "changed", "abstained"):
            if hasattr(vars(self)[name], "to"):
                vars(self)[name] = vars(self)[name].to(device, **options)
        return self

    @cached_property
    def changed_by(self) -> Bools:
        """A (rows, rules) NumPy table of which rules changed each row."""
        return self._pending["changed_by"]()

    @cached_property
    def _breaks(self) -> Bools:
        return self._pending["_breaks"]()

    @cached_property
    def reasons(self) -> list[list[str]]:
        """For each row, the names of the musts that changed it."""
        return self._named(self.changed_by)

    @cached_property
    def broken(self) -> list[list[str]]:
        """For each row, the names of the shoulds, and of the musts left out, that its answer breaks.

        A should that yields to a must on the row is not among them, nor is a rule that no single row can break.
        """
        return self._named(self._breaks)

    def _named(self, table: Bools) -> list[list[str]]:
        names, found = list(self.sources), [list[str]() for _ in range(len(table))]
        for row, number in np.argwhere(table).tolist():
            found[row].append(names[number])
        return found

    def explain(self, row: int) -> str:
        """Return the rules that changed a row, with their sources, or why there is no answer. Empty if neither."""
        if (problem := self.problems.get(range(len(self))[row])) is not None:
            return problem
        return "; ".join(f"{name} ({self.sources[name]})" if self.sources[name] else name for name in self.reasons[row])
