"""The generator that makes any record satisfy a condition on its fields."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from lightning_dfdl.errors import RuleError
from lightning_dfdl.frames import Door, Field, Frame, stacked
from lightning_dfdl.rules.draws import Draws
from lightning_dfdl.rules.generators import BuiltIn, Domains, Edit
from lightning_dfdl.rules.matchers import as_condition, fields_of, leaves, uses_of
from lightning_dfdl.rules.predictions import Bools, Ints
from lightning_dfdl.rules.regions import Plan, branches_of


def can_satisfy(when: Any) -> bool:
    """Return whether a condition is made of comparisons, lists and ``Missing`` on named fields alone."""
    return all(leaf.settable and None not in leaf.fields for leaf in leaves(when))


@dataclass(frozen=True)
class Satisfy(BuiltIn):
    """Set the fields that a condition reads to values that satisfy it. Reaches every row.

    Each branch of an ``or`` is drawn equally often. Only the fields that fail it change; in a record that satisfies it
    already, they are drawn again. A number lands at the edge of its range, among the data's values, or well past them,
    and a whole number stays whole. A category comes from the rule or the data, and is made up where neither has one.

    Args:
        when: ``Between``, ``Compare``, ``Equals``, ``OneOf`` and ``Missing``, combined in any way.

    >>> from lightning_dfdl.rules import Between
    >>> Satisfy(Between(high=17, field="age"))({"age": 40, "income": 900}, np.random.default_rng(0))["age"] <= 17
    True
    """

    when: Any
    applies_to: ClassVar[str] = "all"

    def __post_init__(self) -> None:
        if not can_satisfy(self.when):
            raise RuleError("It can only satisfy comparisons, lists and `is empty`, each on a named field.")

    @property
    def fields(self) -> tuple[Field, ...]:
        return fields_of(self.when) or ()

    def _door(self) -> Door:
        return Door(uses_of(leaves(self.when)))

    def editor(self, frame: Frame, domains: Domains) -> "Satisfier":
        branches = branches_of(as_condition(self.when).bound(frame), frame)
        return Satisfier([Plan(branch, frame, domains) for branch in branches])


class Satisfier:
    """A ``Satisfy`` for one table.

    Attributes:
        plans: One for each branch of its condition.
        drawn: Those from which it draws.
    """

    def __init__(self, plans: list[Plan]) -> None:
        self.plans, self.drawn = plans, [plan for plan in plans if plan.possible]

    def __call__(self, frame: Frame, draws: Draws) -> Edit:
        if len(self.drawn) < 2:
            return self.drawn[0](frame, draws) if self.drawn else Edit(frame, np.zeros(len(frame), dtype=bool))
        chosen = (draws.uniform() * len(self.drawn)).astype(np.intp)
        pending, parts = np.arange(len(frame)), list[tuple[Ints, Frame, Bools]]()
        for turn in range(len(self.drawn)):  # a row that cannot be made to meet its branch tries the next
            places, failed = (chosen[pending] + turn) % len(self.drawn), [pending[:0]]
            for place in np.unique(places).tolist():
                edit = self.drawn[place](frame.take(rows := pending[places == place]), draws.take(rows))
                kept = np.flatnonzero(edit.made | (turn == len(self.drawn) - 1))
                parts += [(rows[kept], edit.frame.take(kept), edit.made[kept])] if len(kept) else []
                failed.append(np.delete(rows, kept))
            pending = np.concatenate(failed)
        numbers, frames, made = zip(*parts, strict=True)
        order = np.argsort(np.concatenate(numbers))
        return Edit(stacked(frames).take(order), np.concatenate(made)[order])
