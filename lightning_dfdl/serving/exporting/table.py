"""The graph from a table's raw columns to guarded decisions."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from lightning_dfdl.errors import RuleError
from lightning_dfdl.frames import Door, Field, Frame, frame_of
from lightning_dfdl.frames.cells import FLAGS
from lightning_dfdl.rules.matchers import Condition, Contains, Missing, OneOf, Prefix, Regex, leaves
from lightning_dfdl.serving.exporting.builder import Builder, Proto, traced
from lightning_dfdl.serving.exporting.columns import UNLISTED, Inputs
from lightning_dfdl.serving.exporting.models import Part, model_part
from lightning_dfdl.serving.graph import InGraph, check_exportable, unexportable
from lightning_dfdl.serving.tensors import Reading, TensorFrame

if TYPE_CHECKING:
    from lightning_dfdl.serving.module import GuardedModel

_ANY_OTHER = "\ufffd"  # stands for every text that no rule names


class _Read:
    """The columns that the guard's conditions read, as numbers and as codes of categories."""

    def __init__(self, served: "GuardedModel", inputs: Inputs, edges: Sequence[Frame]) -> None:
        self._inputs, self._frame, self._edges = inputs, inputs.frame, edges
        self._codes: dict[Field, dict[str, int]] = {}
        self._readers: dict[Field, list[Condition]] = defaultdict(list)
        refused = {}
        for matching in (served.guard.conditions, served.averaging.limits, served.averaging.unlisted):
            conditions = matching.conditions
            for rule, when in zip(conditions.rules, conditions.binding(self._frame).whens, strict=True):
                for leaf in leaves(when):
                    if isinstance(leaf, Contains | Regex):
                        refused[rule.name] = "its condition searches text"
                    for field in leaf.fields:
                        self._readers[self._frame.name_of(field)].append(leaf)
        check_exportable(refused)
        self.readings: dict[Field, Reading] = {}
        self.values = {name: self._value(name, own) for name, own in self._readers.items()}

    def _value(self, name: Field, readers: Sequence[Condition]) -> str:
        inputs = self._inputs
        field = next(own for own in readers[0].fields if self._frame.name_of(own) == name)
        column = self._frame.column(field)
        if column.type.kind in ("time", "duration"):
            kind = "duration" if column.type.kind == "duration" else "date" if column.times.only_dates else "moment"
            self.readings[name] = Reading(kind)
            return inputs.numbers(name)
        if inputs.dtype(name) is not object:
            return inputs.raw(name)
        named = [str(value) for leaf in readers if isinstance(leaf, OneOf) for value in leaf.values]
        held = (str(value) for frame in (self._frame, *self._edges) for value in frame.domain(field).values)
        texts = list(dict.fromkeys([*held, *named]))
        by_pattern = all(isinstance(leaf, OneOf | Prefix | Missing) for leaf in readers)
        if column.type.kind == "flag" or not by_pattern:  # only these very texts are known
            texts += [word for word in FLAGS if column.type.kind == "flag" and word not in texts]
            self.readings[name] = Reading("category", texts)
            self._codes[name] = {text: code for code, text in enumerate(texts)}
            codes = inputs.codes(name, column.use, self._codes[name])
            inputs.unreadable.append(inputs.builder.op("Equal", codes, UNLISTED))
            return codes
        prefixes = [text for leaf in readers if isinstance(leaf, Prefix) for text in leaf.prefixes]
        examples = [_ANY_OTHER, *texts, *(text + _ANY_OTHER for text in prefixes)]
        rows = frame_of(
            [{name: text} for text in examples], Door(self._frame.door.uses, aliases=self._frame.door.aliases)
        )
        # Texts that meet the same conditions share a code.
        _, firsts, kinds = np.unique(
            [leaf.truth(rows) for leaf in readers], axis=1, return_index=True, return_inverse=True
        )
        self.readings[name], (other, *places) = (
            Reading("category", [examples[first] for first in firsts]),
            kinds.ravel().tolist(),
        )
        self._codes[name] = dict(zip(texts, places, strict=False))
        return inputs.codes(
            name, column.use, self._codes[name], dict(zip(prefixes, places[len(texts) :], strict=True)), other
        )

    def examples(self) -> list[Tensor]:
        """Return one row of each value, in its type."""
        kinds = {name: self.readings.get(name, Reading()).kind for name in self.values}
        types = (
            self._inputs.dtype(name) if kind == "number" else np.int64 if kind == "category" else np.float64
            for name, kind in kinds.items()
        )
        return [torch.tensor(np.zeros(1, dtype)) for dtype in types]

    def frame(self, tensors: dict[Field, Tensor], door: Door) -> TensorFrame:
        """Return them as conditions read them. The tensor under ``None`` only gives the number of rows."""
        return TensorFrame(tensors.__getitem__, self._frame.names, self.readings, tensors[None], door)

    def with_value(self, tensors: dict[Field, Tensor], field: Field, value: Any, rows: Tensor) -> dict[Field, Tensor]:
        """Return them with a rule's value in some rows."""
        name = self._frame.name_of(field)
        if (reading := self.readings.get(name)) is None:
            (number,) = self._frame.domain(field).cells_for((value,))
        elif reading.kind == "category":
            number = self._codes[name][str(value)]
        else:
            raise RuleError(f"A must sets the times in {field!r}, which a graph cannot. Use leave_out=.")
        return {**tensors, name: torch.where(rows, torch.tensor(number, dtype=tensors[name].dtype), tensors[name])}


def _of_guarded(inner: Any, frame: Frame, edges: Sequence[Frame]) -> Part:
    """Return the part of a model that has a guard of its own inside."""
    frame = inner.guard.rules.compiled.conditions.frame(frame)
    inner.kind = inner.kind or inner.predictor.outputs(frame.take(np.arange(1))).kind
    graph, names = table_graph(inner, frame, edges), {str(name): name for name in frame.names}
    return lambda own: own.builder.inline(graph, [own.raw(names[one.name]) for one in graph.graph.input])[0]


def table_graph(served: "GuardedModel", frame: Frame, edges: Sequence[Frame]) -> Proto:
    """Return the graph for tables like this one. ``edges`` are further rows, whose texts it is to know."""
    guard, averaging, builder = served.guard, served.averaging, Builder()
    inputs, example = Inputs(builder, frame), frame.take(np.arange(min(len(frame), 2)))
    read, outputs = _Read(served, inputs, edges), served.predictor.outputs(example)
    work, inner = InGraph(guard, averaging, read.frame, read.with_value), getattr(served.model, "served", None)
    part = _of_guarded(inner, frame, edges) if hasattr(inner, "guard") else model_part(served, example, inputs)
    blank = {None: torch.zeros(1), **dict(zip(read.values, read.examples(), strict=True))}
    check_exportable(unexportable(guard, averaging, partial(read.frame, blank)))

    def added(function: Callable[..., Any], more: Sequence[str] = (), examples: Sequence[Tensor] = ()) -> list[str]:
        def of_tensors(*tensors: Tensor) -> Any:
            named = {
                None: tensors[0].reshape(tensors[0].shape[0], -1)[:, 0],
                **dict(zip(read.values, tensors, strict=False)),
            }
            return function(named, *tensors[len(read.values) :])

        return builder.inline(traced(of_tensors, [*read.examples(), *examples]), [*read.values.values(), *more])

    rows: Sequence[str | None] = (
        added(lambda own: tuple(work.rows(own).values())) if averaging.limiting else [None] * len(averaging.choices)
    )
    each = []
    for values in product(*averaging.choices.values()):
        cells = (served.spellings.cell(frame, *setting) for setting in zip(averaging.choices, values, strict=True))
        each.append(
            part(
                inputs.edited(
                    dict(zip(map(frame.name_of, averaging.choices), zip(cells, rows, strict=True), strict=True))
                )
            )
        )
    exact = isinstance(served.model, torch.nn.Module) and outputs.values.dtype == np.float64
    scores = torch.zeros(1, outputs.values.shape[1], dtype=torch.float64 if exact else torch.float32)
    unreadable = [reduce(partial(builder.op, "Or"), inputs.unreadable)] if inputs.unreadable else []
    flat = guard.space.regression and scores.shape[1] == 1

    def guarded(own: dict[Field, Tensor], *tensors: Tensor) -> tuple[Tensor, ...]:
        variants = [one.reshape(-1) if flat else one for one in tensors[: len(each)]]
        return work.guarded(own, variants, served.kind, *tensors[len(each) :])

    examples = [*[scores] * len(each), *[torch.zeros(1, dtype=torch.bool)] * len(unreadable)]
    results = added(guarded, [*(builder.op("Reshape", own, [0, -1]) for own in each), *unreadable], examples)
    return builder.model(dict(zip(("scores", "predictions", "reasons"), results, strict=True)))
