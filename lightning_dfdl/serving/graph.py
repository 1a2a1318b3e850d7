"""The guard as tensor operations with no branch on any value, which ``torch.export`` and ONNX can hold."""

import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_dfdl.errors import RuleError, SetupError
from lightning_dfdl.frames import Door, Field
from lightning_dfdl.rules.matchers import as_condition
from lightning_dfdl.serving.arrays import Form, Ops
from lightning_dfdl.serving.averaging import Averaging, mean_of
from lightning_dfdl.serving.enforcer import Enforcer
from lightning_dfdl.serving.tensors import Constants, TensorFrame

if TYPE_CHECKING:
    from lightning_dfdl.serving.guard import Guard


def is_tracing() -> bool:
    """Return whether the code is being recorded as a graph, in which anything done in NumPy would be frozen."""
    exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)
    return bool(exporting() or torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


class TorchOps(Ops):
    """The operations on tensors."""

    xp = torch

    def __init__(self, device: torch.device) -> None:
        self._constants = Constants(device)

    def constant(self, values: Any) -> Tensor:
        return self._constants(values)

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


def unexportable(guard: "Guard", averaging: Averaging, example: Callable[[Door], TensorFrame]) -> dict[str, str]:
    """Return the musts that no graph can hold, each with the reason. Each condition is tried on an example."""
    musts, door = [guard.rules.compiled.rules[n] for n in guard.musts], guard.rules.compiled.conditions.door
    found = {musts[n].name: "its answer takes a solver" for n in guard.enforcer.searched}
    found |= {rule.name: "its `where` is a Python function" for rule in musts if rule.where is not None}
    for rule in musts + averaging.limiting:
        try:
            as_condition(rule.when).bound(frame := example(door)).truth(frame)
        except RuleError as error:
            words = str(error)
            found[rule.name] = (
                words if words.startswith("its ") else f"{words} For text, give categories= or export from a table"
            )
    return found


def check_exportable(reasons: Mapping[str, str]) -> None:
    """Refuse the musts that ``unexportable`` found."""
    if reasons:
        lines = [f"The must {name!r} cannot be exported: {why}.\n" for name, why in reasons.items()]
        more = f"So it is with {len(lines) - 10} more, which `.unexportable` lists.\n" if len(lines) > 10 else ""
        raise RuleError(
            f"{''.join(lines[:10])}{more}Run Guard.apply on the exported model's scores, or use leave_out=."
        )


class InGraph(NamedTuple):
    """The guard's work before and after the model.

    Attributes:
        guard: The guard.
        averaging: Its variants.
        frame: Returns some inputs as conditions read them.
        with_value: Sets one field of the inputs in some rows.
    """

    guard: "Guard"
    averaging: Averaging
    frame: Callable[[Any, Door], TensorFrame]
    with_value: Callable[[Any, Field, Any, Tensor], Any]

    def _read(self, inputs: Any) -> TensorFrame:
        return self.frame(inputs, self.guard.rules.compiled.conditions.door)

    def rows(self, inputs: Any) -> dict[Field, Tensor]:
        """Return the rows in which each field is averaged over."""
        frame = self._read(inputs)
        return self.averaging.rows(self.averaging.limits.in_graph(frame)[0], frame.everywhere())

    def variants(self, inputs: Any) -> list[Any]:
        """Return the inputs on which the model has to run."""
        return (
            self.averaging.variants(inputs, self.rows(inputs), self.with_value) if self.averaging.choices else [inputs]
        )

    def guarded(
        self, inputs: Any, each: Sequence[Tensor], kind: str | None, failed: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return scores, predictions and (rows, musts) reasons, given each variant's scores."""
        guard, averaging, frame, shape = self.guard, self.averaging, self._read(inputs), each[0].shape
        if kind is None:
            raise SetupError(
                "The model does not show whether it returns logits or probabilities, and a graph has to know. "
                "Pass outputs='logits' or outputs='probabilities' to RuleSet."
            )
        if len(shape) > 2:
            raise SetupError("Scores per token or pixel cannot be guarded in a graph. Run Guard.apply on its output.")
        guard.space.check_shape((1, *map(int, shape[1:])), 1)
        each = [own.reshape(-1, int(shape[1]) if len(shape) == 2 else 1) for own in each]  # one row may be squeezed
        (truths, unknown), (limits, unlimited) = guard.conditions.in_graph(frame), averaging.limits.in_graph(frame)
        failed = unknown | unlimited if failed is None else unknown | unlimited | failed
        matches = torch.stack(truths, dim=1) if truths else failed[:, None][:, :0]
        if averaging.choices and truths:  # every variant obeys the musts of all, so that they still agree afterwards
            edited = list(map(self._read, self.variants(inputs)))
            for other in edited:
                other.tested = frame.tested
            found = (torch.stack(guard.conditions.in_graph(other)[0], dim=1) for other in edited)
            own, matches = matches, reduce(operator.or_, found)
            failed = failed | (own & ~matches).any(dim=1)
        form = Form(kind == "logits", str(each[0].dtype).removeprefix("torch."), guard.precision)
        cells, stop = guard.rules.compiled.cells(frame, guard.columns), guard.on_failure == "raise"
        scores, predictions, blamed, failed = _enforced(
            guard.enforcer, mean_of(each), matches, cells, failed, form, stop
        )
        reasons = dict(zip(guard.musts, blamed, strict=True))
        for rule_index, moved in (
            averaging.reasons(each, limits, averaging.unlisted.in_graph(frame)[0]) if averaging.choices else ()
        ):
            reasons[rule_index] = reasons[rule_index] | moved if rule_index in reasons else moved
        table = torch.stack([reasons[n] for n in sorted(reasons)], dim=1) if reasons else matches
        return scores if len(shape) == 2 else scores[:, 0], predictions, table & ~failed[:, None]


# A strict export traces Python itself, and cannot follow rules. It hands these two calls on whole, and they find their
# guard by a number.
_REGISTERED: dict[int, InGraph] = {}


def register(owner: object, work: InGraph) -> int:
    """Return the number by which ``variants`` and ``guarded`` find some work, for as long as its owner lives."""
    if id(owner) not in _REGISTERED:
        weakref.finalize(owner, _REGISTERED.pop, id(owner))
    _REGISTERED[id(owner)] = work
    return id(owner)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def variants(key: int, inputs: Any) -> list[Any]:
    """See ``InGraph.variants``."""
    return _REGISTERED[key].variants(inputs)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def guarded(key: int, inputs: Any, each: Sequence[Tensor], kind: str | None) -> tuple[Tensor, Tensor, Tensor]:
    """See ``InGraph.guarded``."""
    return _REGISTERED[key].guarded(inputs, each, kind)


def _enforced(
    enforcer: Enforcer,
    scores: Tensor,
    musts: Tensor,
    cells: Mapping[Field, Tensor],
    failed: Tensor,
    form: Form,
    stop: bool,
) -> tuple[Tensor, Tensor, list[Tensor], Tensor]:
    """Return (rows, width) scores that obey, their decisions, the rows that each must changed, and those that failed.

    A row that has no answer holds NaN and -1. With ``stop``, it also makes the run fail.
    """
    ops, before = TorchOps(scores.device), scores.double()
    failed, demands = failed | ~enforcer.valid(ops, before, form), enforcer.demands(ops, musts, cells)
    if torch.onnx.is_in_onnx_export():  # which can pick out rows. The first comes too, so that there are some
        suspect = enforcer.broken(ops, before, demands, form) if enforcer.always.any() else musts
        suspect = suspect.any(dim=1) | failed if len(enforcer.owners) else failed
        rows = torch.cat([suspect.new_zeros(2, dtype=torch.int64), suspect.nonzero()[:, 0]])
        found = _mended(enforcer, scores[rows], musts[rows], demands[rows], failed[rows], form)
        others = scores, _decisions(enforcer, scores, form), torch.zeros_like(musts), failed
        scores, decisions, blamed, failed = (
            old.index_put((rows,), new) for old, new in zip(others, found, strict=True)
        )
    else:
        scores, decisions, blamed, failed = _mended(enforcer, scores, musts, demands, failed, form)
    if stop:
        ones = _ones_unless(failed)
        scores = scores * ones.to(scores.dtype)[:, None]
        decisions = decisions * ones.to(decisions.dtype).reshape(-1, *[1] * (decisions.ndim - 1))
    return scores, decisions, list(blamed.unbind(dim=1)), failed


def _mended(
    enforcer: Enforcer, scores: Tensor, musts: Tensor, demands: Tensor, failed: Tensor, form: Form
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    ops, blamed = TorchOps(scores.device), musts
    scores = torch.where(failed[:, None], 0.0, scores)
    if len(enforcer.owners):
        before = scores.double()
        breaks = enforcer.broken(ops, before, demands, form).any(dim=1, keepdim=True)
        scores = torch.where(breaks, enforcer.nearest(ops, before, demands, form).to(scores.dtype), scores)
        failed = failed | ~enforcer.valid(ops, scores.double(), form)
        scores = torch.where(failed[:, None], 0.0, scores)
        failed = failed | enforcer.broken(ops, scores.double(), demands, form).any(dim=1)
        checks = enforcer.blamed(ops, before, scores.double(), demands, form) & breaks
        blamed = ops.lift(torch.zeros_like(musts, dtype=torch.float32), enforcer.owners, checks.float()) > 0
    decisions = _decisions(enforcer, scores, form)
    lost = failed[:, None] if decisions.ndim > 1 else failed
    decisions = torch.where(lost, torch.nan if enforcer.space.regression else -1, decisions)
    return torch.where(failed[:, None], torch.nan, scores), decisions, blamed, failed


def _decisions(enforcer: Enforcer, scores: Tensor, form: Form) -> Tensor:
    found: Tensor = enforcer.decisions(TorchOps(scores.device), scores.double(), form)
    return found.to(scores.dtype if enforcer.space.regression else torch.int64)


def _ones_unless(failed: Tensor) -> Tensor:
    """ONNX has no assertion. An index out of bounds stops the run, and the error shows the row, counted from 1."""
    places = torch.ones_like(failed, dtype=torch.int64).cumsum(0) * failed.long()
    return torch.ones(1, device=failed.device).index_select(0, places)
