"""A model with its guard inside, which takes raw inputs and exports as one graph."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

from lightning_dfdl._files import StrPath
from lightning_dfdl.errors import SetupError, require
from lightning_dfdl.frames import Frame
from lightning_dfdl.frames.frame import is_table
from lightning_dfdl.frames.records import as_array, copied
from lightning_dfdl.migrations.guards import wrapped_attributes
from lightning_dfdl.predicting.predictors import (
    OnlyLabels,
    Outputs,
    Predictor,
    guaranteed_by,
    is_estimator,
    predictor_of,
)
from lightning_dfdl.rules import RuleSet
from lightning_dfdl.rules.predictions import shows_logits
from lightning_dfdl.serving import graph
from lightning_dfdl.serving.averaging import Averaging, mean_of
from lightning_dfdl.serving.decided import Decided
from lightning_dfdl.serving.ending import scores_of, watched
from lightning_dfdl.serving.inputs import Categories, Layout
from lightning_dfdl.serving.scaling import Scaling, as_model_inputs, transformed
from lightning_dfdl.serving.table_inputs import Spellings

if TYPE_CHECKING:
    from lightning_dfdl.serving.guard import Guard

_UNLISTED = "It holds a value that an Unchanged must does not list, and another must reads it. List the value."


class GuardedModel(nn.Module):
    """What ``Guard.wrap`` returns: a module from raw inputs, or from a table, to guarded scores.

    Attributes:
        model: The model.
        guard: The guard.
        transformer: The fitted transformer that it was given, if any.
        kind: Whether the scores are logits or probabilities, once a run has shown it.
    """

    transformer: Any = None

    def __init__(
        self,
        guard: "Guard",
        model: Any,
        fields: Sequence[Any] | None,
        scaler: Any,
        categories: Categories | None,
        decisions: bool,
    ) -> None:
        super().__init__()
        self.guard, self.model, self.decisions = guard, model, decisions
        self.training = getattr(model, "training", False)
        if hasattr(scaler, "transform") and not callable(scaler):
            self.transformer, scaler = scaler, Scaling.of(scaler)
        self.scaler, self.layout = scaler, Layout(fields_for(self.transformer, fields), categories)
        self.kind: Any = None
        self._watched = False
        _ = self.averaging, self.predictor  # which refuse what cannot work

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(wrapped_attributes(state))  # type: ignore[no-untyped-call]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("predictor", "averaging")}

    @cached_property
    def averaging(self) -> Averaging:
        """The variants that its ``Unchanged`` musts ask for."""
        return Averaging(self.guard, self.layout.fields or ())

    @cached_property
    def predictor(self) -> Predictor:
        """The model as it reads tables."""
        takes_tensors = self.transformer is None and (self.layout.fields or self.scaler is not None)
        return predictor_of(self.model, self.guard.space, self._encoded if takes_tensors else self.transformer)

    @cached_property
    def spellings(self) -> Spellings:
        """The categories as its encoders know them."""
        return Spellings([self.transformer, self.model])

    @property
    def unexportable(self) -> dict[str, str]:
        """The musts that no graph of tensors can hold, each with the reason."""
        return graph.unexportable(self.guard, self.averaging, self.layout.example_frame)

    @property
    def rules(self) -> RuleSet:
        """The rules that it answers for."""
        return self.guard.rules

    def guaranteed(self, rules: RuleSet) -> Mapping[str, str]:
        """Return those of some rules that hold for all inputs, each with the reason."""
        guard, kept = self.guard, guaranteed_by(self.model, self.guard.rules)
        idle = all(guard.rules[n].name in kept for n in (*guard.musts, *guard.averaged))
        # A change that the guard makes could undo what the model proves.
        return {**(guaranteed_by(self.model, rules) if idle else {}), **guard.guaranteed(rules)}

    def _reads_as_table(self, inputs: Any, more: Any, named: Any) -> bool:
        if more or named or inputs is None:
            return False
        if not callable(self.model) or is_estimator(self.model):
            return True
        return is_table(inputs) and bool(
            not isinstance(inputs, list) or self.layout.fields or hasattr(self.model, "table_columns")
        )

    def forward(self, inputs: Any = None, *more: Any, records: Any = None, **named: Any) -> Any:
        """Return guarded scores, or with ``decisions`` the scores and the predictions.

        Args:
            inputs: A table, or the model's first argument in raw units. Conditions read it, or else ``named``.
            more: The model's further arguments.
            records: What the conditions read instead, such as the texts behind some tokens.
            named: The model's named arguments.
        """
        if graph.is_tracing():
            scores, predictions = self._in_graph(inputs, more, named, records)
        else:
            raw, decided = self._decide(inputs, more, named, records)
            scores, predictions = decided.scores, decided.predictions
            scores = torch.where(scores == raw, raw, scores) if isinstance(scores, Tensor) else scores
        return (scores, predictions) if self.decisions else scores

    def decide(self, inputs: Any = None, *more: Any, records: Any = None, **named: Any) -> Decided:
        """Like calling the module, but return what ``Guard.apply`` does, with each row's reasons."""
        decided: Decided = self._decide(inputs, more, named, records)[1]
        return decided

    def scored(self, inputs: Any) -> tuple[Any, Decided]:
        """Return the scores as they reached the guard, and what ``decide`` does."""
        found: tuple[Any, Decided] = self._decide(inputs, (), {}, None)
        return found

    def guarded_outputs(self, frame: Frame) -> Outputs:
        """Return a table's guarded scores with their kind, as an audit reads them."""
        scores = self.decide(frame).scores
        return Outputs(scores.reshape(len(frame), -1), self.kind)

    def _encoded(self, table: Any) -> Any:
        return self._scaled(self.layout.tensor_of(table))

    def _scaled(self, raw: Any) -> Any:
        if isinstance(self.scaler, Scaling):
            return as_model_inputs(self.scaler(raw), self.model, raw.device)
        if self.transformer is None:
            return raw if self.scaler is None else self.scaler(raw)
        if graph.is_tracing():
            raise SetupError(
                f"This {type(self.transformer).__name__} does more than scale and shift each column, so torch cannot "
                "export it. Pass a table to to_onnx, or as scaler= an nn.Module from raw inputs to the model's."
            )
        return as_model_inputs(transformed(self.transformer, as_array(raw).astype(np.float64)), self.model, raw.device)

    def _run(self, raw: Any, more: Any, named: Any, by_name: bool) -> Any:
        return self.model(**self._scaled(raw)) if by_name else self.model(self._scaled(raw), *more, **named)

    def _scores(self, variants: list[Any], run: Callable[[Any], Any]) -> list[Tensor]:
        """Return the model's scores for each variant. Its first run shows their kind, if anything does."""
        if self.averaging.choices and isinstance(self.model, nn.Module) and any(map(_varies, self.model.modules())):
            raise SetupError("Unchanged cannot hold while dropout or batch normalisation trains. Call .eval() first.")
        found = []
        if not self._watched:
            first, self.kind = watched(partial(run, variants[0]), self.guard.space)
            found, self._watched = [first], True
        return found + [scores_of(run(raw)) for raw in variants[len(found) :]]

    def _of_tables(self, variants: list[Frame]) -> list[Tensor]:
        try:
            found = [self.predictor.outputs(frame) for frame in variants]
        except OnlyLabels:
            raise SetupError(
                "The guard changes scores, and the model gives only labels. Give it a predict_proba."
            ) from None
        self.kind = "logits" if self.guard.space.regression else found[-1].kind or self.kind
        return [
            torch.tensor(own.values[:, 0] if self.guard.space.regression and own.values.shape[1] == 1 else own.values)
            for own in found
        ]

    def _raw(self, inputs: Any, named: Any, records: Any) -> Any:
        if records is not None and self.averaging.choices:
            raise SetupError("Unchanged edits the inputs, so the conditions have to read them too. Leave records= out.")
        self.layout.check(inputs if records is None else records)
        return named if inputs is None else inputs

    def _records(self, raw: Any) -> Any:
        guard = self.guard
        if guard.conditions.reads_records or self.averaging.choices or self.layout.fields:
            return self.layout.records(
                raw, guard.conditions.conditions.fields + self.averaging.limits.conditions.fields
            )
        return copied(raw) if guard.other_conditions.reads_records else raw

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _decide(self, inputs: Any, more: Any, named: Any, records: Any) -> tuple[Any, Decided]:
        raw, guard, averaging = self._raw(inputs, named, records), self.guard, self.averaging
        if of_table := self._reads_as_table(inputs, more, named):
            raw = guard.rules.compiled.conditions.frame(raw)
        records_of: Callable[[Any], Any] = (lambda frame: frame) if of_table else self._records
        if records is None or isinstance(records, Tensor):
            records = records_of(raw if records is None else records)
        elif isinstance(records, Mapping | np.ndarray):  # they may be views of inputs that the model scales in place
            records = copied(records)
        read = self._scaled(copied(raw)) if guard.rules.compiled.placed and not of_table else raw
        variants, unreadable = [raw], dict[int, str]()
        if averaging.choices:
            unlisted = averaging.unlisted.match(records)[0]
            limits, unreadable = averaging.limits.match(records, len(unlisted))
            rows = averaging.rows(list(limits.T), np.ones(len(limits), dtype=bool))
            variants = averaging.variants(raw, rows, self.spellings.with_value if of_table else self.layout.with_value)
        edited = [records_of(own) for own in variants if averaging.choices]
        each = (
            self._of_tables(variants)
            if of_table
            else self._scores(variants, lambda own: self._run(own, more, named, inputs is None))
        )
        if (first := each[0]).ndim < 2 and (
            first.ndim == 0 or not guard.space.fits(1) or (len(first) > 1 and _rows(raw) == 1)
        ):
            each = [own[None] for own in each]  # a batch of one row, which the model squeezed
        scores = mean_of(each).numpy() if of_table else mean_of(each)
        given = guard.read(scores, read)
        self.kind = self.kind or ("logits" if shows_logits(given.values) else None)
        matches, problems = guard.conditions.match(records, given.rows)
        if edited:  # every variant obeys the musts of all, so that they still agree afterwards
            own, matches = matches, np.any([guard.conditions.match(r, len(matches))[0] for r in edited], axis=0)
            problems = dict.fromkeys(np.flatnonzero((own & ~matches).any(axis=1)).tolist(), _UNLISTED) | problems
        decided = guard.decide(given, matches, unreadable | problems, records, read, self.kind)
        for rule_index, moved in (
            averaging.reasons(each, *(list(torch.tensor(own.T)) for own in (limits, unlisted))) if edited else ()
        ):
            decided.add_reason(rule_index, given.like(moved.cpu().numpy()))
        return scores, decided

    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def _ready_for_graph(self, inputs: Any) -> tuple[int, Any]:
        """Return the graph's key, and the scores' kind. Dynamo runs this on the example, and does not trace it."""
        graph.check_exportable(self.unexportable)
        if not self._watched and isinstance(inputs, Tensor) and type(inputs) is Tensor and not torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            self.kind, self._watched = watched(lambda: self.model(self._scaled(inputs)), self.guard.space)[1], True
        return graph.register(
            self, graph.InGraph(self.guard, self.averaging, self.layout.frame, self.layout.with_value)
        ), self.kind

    def _in_graph(self, inputs: Any, more: Any, named: Any, records: Any) -> tuple[Tensor, Tensor]:
        raw = named if inputs is None else inputs
        key, kind = self._ready_for_graph(None if more or named else inputs)
        variants = graph.variants(key, raw)
        if kind is None:
            self._raw(inputs, named, records)
            kind = watched(lambda: self._run(variants[0], more, named, inputs is None), self.guard.space)[1]
        each = [scores_of(self._run(own, more, named, inputs is None)) for own in variants]
        scores, predictions, _ = graph.guarded(key, raw if records is None else records, each, kind)
        return scores, predictions

    def abstaining(self) -> "GuardedModel":
        """Return it with a guard that marks the rows which have no answer."""
        other = copy.copy(self)
        other.guard = copy.copy(self.guard)
        other.guard.on_failure = "abstain"
        return other

    def to_onnx(self, path: StrPath, example: Any) -> None:
        """Write one ONNX file that takes any batch size. It is kept only if it answers as Python does.

        Args:
            path: The file.
            example: A table, for a file with an input for each column and the outputs ``scores``, ``predictions`` and
                ``reasons``. Or a (rows, fields) tensor, for one that takes ``inputs`` of that type, and gives
                ``scores`` and, with ``decisions``, ``predictions``.
        """
        require("onnxscript", "onnx")
        from lightning_dfdl.serving.exporting.checking import export

        export(self, path, example)


def _rows(raw: Any) -> int:
    return len(next(iter(raw.values())) if hasattr(raw, "items") and not hasattr(raw, "columns") else raw)


def _varies(module: nn.Module) -> bool:
    return module.training and (
        isinstance(module, BatchNorm) or ("Dropout" in type(module).__name__ and vars(module).get("p") != 0)
    )


def fields_for(scaler: Any, fields: Sequence[Any] | None) -> Sequence[Any] | None:
    """Return the names of the inputs' columns, and refuse others than those that it was fitted on."""
    fitted = getattr(scaler, "feature_names_in_", None)
    if fitted is not None and fields is not None and list(fitted) != list(fields):
        raise SetupError(
            f"{type(scaler).__name__} was fitted on {list(fitted)}, and fields= differs. Leave fields= out."
        )
    return fields if fitted is None else list(fitted)
