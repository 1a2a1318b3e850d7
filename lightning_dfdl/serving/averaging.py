"""Keeping an ``Unchanged`` must by running the model once for each value that it lists, and averaging."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import product
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from lightning_dfdl.errors import RuleError
from lightning_dfdl.frames import Field, Use
from lightning_dfdl.frames.column import Array
from lightning_dfdl.rules import Rule
from lightning_dfdl.rules.matchers import Not, OneOf, fields_of
from lightning_dfdl.rules.rule import only_paired
from lightning_dfdl.serving.matching import Matching
from lightning_dfdl.tables.sheet import key

if TYPE_CHECKING:
    from lightning_dfdl.serving.guard import Guard

MAX_VARIANTS = 64
Inputs = TypeVar("Inputs")


class Averaging:
    """The variants of a row that a guard's ``Unchanged`` musts ask for.

    Args:
        guard: The guard.
        names: The columns' names in order, where rules may also call a column by its place.

    Attributes:
        choices: The values of each field.
        limits: The conditions of the musts that speak of some rows only.
        limiting: Those musts.
    """

    def __init__(self, guard: "Guard", names: Sequence[Field] = ()) -> None:
        self._names, spellings = names, dict[Field, Field]()
        self._rules = {rule_index: guard.rules[rule_index] for rule_index in guard.averaged}
        self._field_of, listed = dict[Rule, Field](), dict[Field, dict[str, object]]()
        for rule in self._rules.values():
            generator: Any = rule.counterfactual
            field = self._field_of[rule] = spellings.setdefault(self._key(generator.field), generator.field)
            listed.setdefault(field, {}).update({Use(cased=True).key(str(value)): value for value in generator.choices})
        self.choices = {field: list(values.values()) for field, values in listed.items()}
        if (count := math.prod(map(len, listed.values()))) > MAX_VARIANTS:
            raise RuleError(
                f"Keeping {[rule.name for rule in self._field_of]} unchanged takes {count:,} runs of the model a row, "
                f"and the limit is {MAX_VARIANTS}. List fewer values, or pass some of these rules as leave_out=."
            )
        # A condition that an edit could change would average a row and not its counterfactual, so it always holds.
        read = {rule: fields_of(rule.when) for rule in self._field_of if only_paired(rule)}
        self.limiting = [
            rule for rule, fields in read.items() if fields and spellings.keys().isdisjoint(map(self._key, fields))
        ]
        door = guard.rules.compiled.conditions.door
        self.limits = Matching(self.limiting, door, strict=True)
        outside = [
            Rule(rule.name, Not(OneOf(self.choices[field], field)), rule.then, rule.counterfactual)
            for rule, field in self._field_of.items()
        ]
        self.unlisted = Matching(outside, door, strict=False)

    def _key(self, field: Field) -> Field:
        name = self._names[field] if type(field) is int and self._names and field not in self._names else field
        return key(name) if isinstance(name, str) else name

    def _rows_of(self, rule: Rule, limits: Sequence[Array], everywhere: Array) -> Array:
        return limits[self.limiting.index(rule)] if rule in self.limiting else everywhere

    def rows(self, limits: Sequence[Array], everywhere: Array) -> dict[Field, Array]:
        """Return the rows in which each field is averaged over, given where each of ``limits`` holds."""
        found = dict.fromkeys(self.choices, ~everywhere)
        for rule, field in self._field_of.items():
            found[field] = found[field] | self._rows_of(rule, limits, everywhere)
        return found

    def variants(
        self, inputs: Inputs, rows: dict[Field, Array], edit: Callable[[Inputs, Field, Any, Array], Inputs]
    ) -> list[Inputs]:
        """Return the inputs with each combination of the values. ``edit`` sets one field in some rows."""
        found = []
        for values in product(*self.choices.values()):
            found.append(inputs)
            for field, value in zip(self.choices, values, strict=True):
                found[-1] = edit(found[-1], field, value, rows[field])
        return found

    def reasons(
        self, scores: Sequence[Tensor], limits: Sequence[Tensor], unlisted: Sequence[Tensor]
    ) -> Iterator[tuple[int, Tensor]]:
        """Yield each must with the rows that it changed: its field moves their scores, or holds no listed value."""
        sizes = list(map(len, self.choices.values()))
        table = torch.stack([own.reshape(own.shape[0], -1) for own in scores], dim=1).unflatten(1, sizes)
        for (rule_index, rule), outside in zip(self._rules.items(), unlisted, strict=True):
            axis = 1 + list(self.choices).index(self._field_of[rule])
            moved = (table != table.narrow(axis, 0, 1)).flatten(1).any(dim=1) | outside.to(table.device)
            yield rule_index, moved & self._rows_of(rule, limits, moved).to(table.device)


def mean_of(scores: Sequence[Tensor]) -> Tensor:
    """Return the mean of the variants' scores. Where all are equal, it is that very number."""
    first, *rest = scores
    if not rest:
        return first
    mean = (sum((own.double() for own in rest), first.double()) / len(scores)).to(first.dtype)
    return torch.where(reduce(operator.and_, (own == first for own in rest)), first, mean)
