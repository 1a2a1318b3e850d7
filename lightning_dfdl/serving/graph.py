"""The guard as tensor operations with no branch on any value, which ``torch.export`` and ONNX can hold."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_dfdl.rules import Always, Between, Compare, Missing, OneOf, Rule
from lightning_dfdl.rules.matchers import And, Not, Or, fields_of, leaves
from lightning_dfdl.rules.matchers.values import OPERATORS
from lightning_dfdl.serving.arrays import Form, Ops
from lightning_dfdl.serving.conditions import needed_by
from lightning_dfdl.serving.enforcer import Enforcer

Categories = Mapping[Any, Sequence[Any]]


def is_tracing() -> bool:
    """Return whether the code is being recorded as a graph, in which anything done in NumPy would be frozen."""
    exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)
    return bool(exporting() or torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


class TorchOps(Ops):
    """The operations on tensors."""

    xp = torch

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def constant(self, values: Any) -> Tensor:
        return torch.tensor(np.array(values, order="C"), device=self.device)

    def floats(self, values: Tensor) -> Tensor:
        return values.double()

    def take(self, values: Tensor, columns: Any) -> Tensor:
        # Indexing would export with a transpose, which older ONNX Runtimes fuse into a product that they cannot run.
        taken = values.index_select(1, self.constant(np.ravel(columns)))
        return taken if np.ndim(columns) == 1 else taken.unflatten(1, np.shape(columns))

    def lift(self, values: Tensor, columns: Any, floors: Tensor) -> Tensor:
        return values.scatter_reduce(1, self.constant(columns).expand_as(floors), floors.to(values.dtype), "amax")

    def possible(self, flags: Tensor) -> Any:
        return np.ones(flags.shape[1], dtype=bool)


def obstacle_in(when: Any, categories: Categories) -> str | None:
    """Return what keeps a condition out of a graph, if anything does."""
    for leaf in leaves(when):
        fields = fields_of(leaf)
        if fields is None:
            return "its condition is a Python function"
        if None in fields:
            return "its condition names no field"
        if isinstance(leaf, Compare) and not categories.keys().isdisjoint(fields):
            return "it compares fields that hold categories"
        if isinstance(leaf, Always | Missing | Compare) or fields[0] in categories:
            continue
        if isinstance(leaf, OneOf) and not leaf.numbers:
            return f"it looks for text in {leaf.field!r}, and categories= does not say which number stands for which"
        if not (isinstance(leaf, OneOf) or (isinstance(leaf, Between) and not leaf.dated)):
            return "its condition reads text or dates"
    return None


class GraphConditions:
    """Evaluates conditions on a batch, as ``Conditions`` does. ``column`` returns a field's (rows,) values."""

    def __init__(self, column: Callable[[Any], Tensor], categories: Categories, rows: Tensor) -> None:
        self._column, self._categories, self._ops = column, categories, TorchOps(rows.device)
        self._true = torch.ones_like(rows, dtype=torch.bool)

    def match(self, rules: Sequence[Rule]) -> tuple[Tensor, Tensor]:
        """Return the (rows, rules) matches, and which rows lack a value that a rule reads."""
        needed = dict.fromkeys(unknown.field for rule in rules for unknown in needed_by(rule))
        unknown = reduce(operator.or_, (self._holds(Missing(field)) for field in needed), ~self._true)
        found = [self._holds(rule.when) for rule in rules]
        return torch.stack(found, dim=1) if found else self._true[:, None][:, :0], unknown

    def _among(self, field: Any, numbers: Sequence[float]) -> Tensor:
        if not len(numbers):
            return ~self._true
        return (self._column(field).double()[:, None] == self._ops.constant(np.array(numbers, dtype=float))).any(dim=1)

    def _holds(self, when: Any) -> Tensor:
        if isinstance(when, And | Or):
            return reduce(operator.and_ if isinstance(when, And) else operator.or_, map(self._holds, when.parts))
        if isinstance(when, Not):
            return ~self._holds(when.part)
        if isinstance(when, Always):
            return self._true
        own = self._column(when.field)
        if (names := self._categories.get(when.field)) is not None:
            found = self._among(when.field, [code for code, name in enumerate(names) if when({when.field: name})])
            return found | ~self._among(when.field, range(len(names))) if isinstance(when, Missing) else found
        if isinstance(when, Missing):
            return own.double().isnan()
        if isinstance(when, OneOf):
            return self._among(when.field, when.numbers)
        if isinstance(when, Compare):
            other = self._column(when.other).double() * self._ops.constant(when.factor)
            return OPERATORS[when.op](own.double(), other)  # type: ignore[no-any-return]
        bounds = when.bounds(np.float32 if own.dtype in (torch.float32, torch.bfloat16) else np.float64)
        low, high = (self._ops.constant(float(bound)) for bound in bounds)
        return (own.double() >= low) & (own.double() <= high)


def enforce_in_graph(
    enforcer: Enforcer, scores: Tensor, matches: Tensor, failed: Tensor, form: Form, *, stop: bool
) -> tuple[Tensor, Tensor]:
    """Return (rows, width) scores that obey, and their decisions. A row that has no answer holds NaN and -1.

    With ``stop``, such a row also makes the run fail.
    """
    ops = TorchOps(scores.device)
    failed = failed | ~enforcer.valid(ops, scores.double(), form)
    scores = torch.where(failed[:, None], 0.0, scores)
    if len(enforcer.owners):
        breaks = enforcer.broken(ops, scores.double(), matches, form).any(dim=1, keepdim=True)
        scores = torch.where(breaks, enforcer.nearest(ops, scores.double(), matches, form).to(scores.dtype), scores)
        failed = failed | ~enforcer.valid(ops, scores.double(), form)
        scores = torch.where(failed[:, None], 0.0, scores)
        failed = failed | enforcer.broken(ops, scores.double(), matches, form).any(dim=1)
    if stop:
        scores = scores * _ones_unless(failed).to(scores.dtype)[:, None]
    decisions = enforcer.decisions(ops, scores.double(), form)
    scores = torch.where(failed[:, None], torch.nan, scores)
    if enforcer.space.regression:
        return scores, scores[:, 0]
    return scores, torch.where(failed[:, None] if decisions.ndim > 1 else failed, -1, decisions.long())


def _ones_unless(failed: Tensor) -> Tensor:
    """ONNX has no assertion. An index out of bounds stops the run, and the error shows the row, counted from 1."""
    places = torch.ones_like(failed, dtype=torch.int64).cumsum(0) * failed.long()
    return torch.ones(1, device=failed.device).index_select(0, places)
