"""A model with its guard inside."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dfdl._files import StrPath
from lightning_dfdl.core.hooks import BatchNorm
from lightning_dfdl.errors import RuleError, SetupError, require
from lightning_dfdl.rules import Rule
from lightning_dfdl.rules.matchers import fields_of
from lightning_dfdl.rules.predictions import shows_logits
from lightning_dfdl.rules.records import copied
from lightning_dfdl.rules.rule import only_paired
from lightning_dfdl.serving.arrays import Form
from lightning_dfdl.serving.conditions import Conditions
from lightning_dfdl.serving.decided import Decided
from lightning_dfdl.serving.ending import scores_of, watched
from lightning_dfdl.serving.graph import Categories, GraphConditions, enforce_in_graph, is_tracing, obstacle_in
from lightning_dfdl.serving.guard import Guard
from lightning_dfdl.serving.inputs import Layout
from lightning_dfdl.serving.scaling import Scaling

MAX_VARIANTS = 64
_UNLISTED = "It holds a value that an Unchanged must does not list, and another must reads it. List the value."


class GuardedModel(nn.Module):
    """What ``Guard.wrap`` returns: a module from inputs to guarded scores.

    Attributes:
        model: The model.
        guard: The guard.
        unexportable: The musts that no exported graph can hold, each with the reason.
    """

    def __init__(
        self,
        guard: Guard,
        model: Callable[..., Any],
        fields: Sequence[Any] | None,
        scaler: Any,
        categories: Categories | None,
        decisions: bool,
    ) -> None:
        super().__init__()
        if not callable(model):
            raise SetupError(f"`model` is a {type(model).__name__}. Give an nn.Module from inputs to scores.")
        self.guard, self.model, self._decisions = guard, model, decisions
        self.training = getattr(model, "training", False)
        self.scaler = Scaling(scaler) if hasattr(scaler, "transform") and not callable(scaler) else scaler
        self._layout = Layout(_fields_for(scaler, fields), categories)
        self._outputs: Any = None
        self._watched = False
        rules = guard.rules
        self._musts, unchanged = [rules[n] for n in guard.musts], [rules[n] for n in guard.averaged]
        self._choices = self._listed_values(unchanged)
        # A condition that an edit could change would average a row and not its counterfactual, so it always holds.
        self._limiting = [
            rule
            for rule in unchanged
            if only_paired(rule)
            and (read := fields_of(rule.when))
            and self._choices.keys().isdisjoint(map(self._key, read))
        ]
        self._everywhere = {self._key(_edited(rule)) for rule in unchanged if rule not in self._limiting}
        self._limits = Conditions(self._limiting, strict=True)
        found = ((rule.name, obstacle_in(rule.when, self._layout.categories)) for rule in self._musts + self._limiting)
        self.unexportable = {
            **{self._musts[n].name: "its answer takes a solver" for n in guard.enforcer.searched},
            **{rule.name: "its `where` is a Python function" for rule in self._musts if rule.where is not None},
            **{name: obstacle for name, obstacle in found if obstacle},
        }

    def _key(self, field: Any) -> Any:
        """Return one name for a field that rules may call by its name or by its place."""
        names = self._layout.fields
        return names[field] if names is not None and type(field) is int and field not in names else field

    def _listed_values(self, unchanged: Sequence[Rule]) -> dict[Any, list[float]]:
        choices: dict[Any, list[float]] = {}
        for rule in unchanged:
            field, values = self._key(_edited(rule)), getattr(rule.counterfactual, "choices", ())
            choices[field] = sorted({*choices.get(field, ()), *(self._layout.code(field, value) for value in values)})
        if (count := math.prod(map(len, choices.values()))) > MAX_VARIANTS:
            raise RuleError(
                f"Keeping {[rule.name for rule in unchanged]} unchanged takes {count:,} runs of the model a row, "
                f"and the limit is {MAX_VARIANTS}. List fewer values, or pass some of these rules as leave_out=."
            )
        return choices

    def forward(self, inputs: Any = None, *more: Any, records: Any = None, **named: Any) -> Any:
        """Return guarded scores, or with ``decisions`` the scores and the predictions.

        Args:
            inputs: The model's first argument, in raw units. Conditions read it, or without it the named arguments.
            more: The model's further arguments.
            records: What the conditions read instead, such as the texts behind some tokens.
            named: The model's named arguments.
        """
        if is_tracing():
            scores, predictions = self._in_graph(inputs, more, named, records)
        else:
            raw, decided = self._decide(inputs, more, named, records)
            scores, predictions = torch.where(decided.scores == raw, raw, decided.scores), decided.predictions
        return (scores, predictions) if self._decisions else scores

    def decide(self, inputs: Any = None, *more: Any, records: Any = None, **named: Any) -> Decided:
        """Like calling the module, but return what ``Guard.apply`` does, with each row's reasons."""
        decided: Decided = self._decide(inputs, more, named, records)[1]
        return decided

    def _variants(self, raw: Any, limits: Tensor | None) -> list[Any]:
        """Return the inputs with each combination of the listed values, in the rows where their rule matches."""
        rows = {}
        for field in self._choices:
            rows[field] = torch.ones_like(self._layout.column(raw, field), dtype=torch.bool)
            if field not in self._everywhere and limits is not None:
                own = [limits[:, n] for n, rule in enumerate(self._limiting) if self._key(_edited(rule)) == field]
                rows[field] = reduce(operator.or_, own).to(rows[field].device)
        variants = []
        for values in product(*self._choices.values()):
            variants.append(raw)
            for field, value in zip(self._choices, values, strict=True):
                variants[-1] = self._layout.with_column(variants[-1], field, value, rows[field])
        return variants

    def _scaled(self, raw: Any) -> Any:
        scaled = raw if self.scaler is None else self.scaler(raw)
        return scaled.to(_precision_of(self.model)) if isinstance(self.scaler, Scaling) else scaled

    def _scores(self, variants: list[Any], more: Any, named: Any, *, by_name: bool) -> tuple[Tensor, Any]:
        """Return the model's scores, averaged over the variants, and their kind if it is known."""

        def run(raw: Any) -> Any:
            return self.model(**self._scaled(raw)) if by_name else self.model(self._scaled(raw), *more, **named)

        if self._choices and isinstance(self.model, nn.Module) and any(map(_varies, self.model.modules())):
            raise SetupError("Unchanged cannot hold while dropout or batch normalisation trains. Call .eval() first.")
        if self._watched:
            first, kind = scores_of(run(variants[0])), self._outputs
        else:
            first, kind = watched(lambda: run(variants[0]), self.guard.space)
        if len(variants) == 1:
            return first, kind
        rest = [scores_of(run(raw)) for raw in variants[1:]]
        mean = (sum((own.double() for own in rest), first.double()) / len(variants)).to(first.dtype)
        return torch.where(reduce(operator.and_, (own == first for own in rest)), first, mean), kind

    def _raw(self, inputs: Any, named: Any, records: Any) -> Any:
        if records is not None and self._choices:
            raise SetupError("Unchanged edits the inputs, so the conditions have to read them too. Leave records= out.")
        self._layout.check(inputs if records is None else records)
        return named if inputs is None else inputs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _decide(self, inputs: Any, more: Any, named: Any, records: Any) -> tuple[Tensor, Decided]:
        raw, guard, layout = self._raw(inputs, named, records), self.guard, self._layout
        needed = guard.conditions.reads_records or self._limiting or layout.fields
        if isinstance(records, Tensor) or (records is None and needed):
            records = layout.records(raw if records is None else records, guard.conditions.fields + self._limits.fields)
        elif isinstance(records, Mapping | np.ndarray):  # they may be views of inputs that the model scales in place
            records = copied(records)
        shown = records if records is not None else copied(raw) if guard.other_conditions.reads_records else raw
        read = self._scaled(copied(raw)) if guard.rules.compiled.placed else raw
        limits, unreadable = self._limits.match(records)
        variants = self._variants(raw, torch.from_numpy(limits))
        edited = [layout.records(own, guard.conditions.fields) for own in variants if self._choices]
        scores, kind = self._scores(variants, more, named, by_name=inputs is None)
        if scores.ndim < 2 and (scores.ndim == 0 or not guard.space.fits(1) or (len(scores) > 1 and _rows(raw) == 1)):
            scores = scores[None]  # a batch of one row, which the model squeezed
        given = guard.read(scores, read)
        self._watched, self._outputs = True, kind or ("logits" if shows_logits(given.values) else None)
        matches, problems = guard.conditions.match(records, given.rows)
        if edited:  # every variant obeys the musts of all, so that they still agree afterwards
            own, matches = matches, np.any([guard.conditions.match(r, len(matches))[0] for r in edited], axis=0)
            problems = dict.fromkeys(np.flatnonzero((own & ~matches).any(axis=1)).tolist(), _UNLISTED) | problems
        decided = guard.decide(given, matches, unreadable | problems, shown, read, self._outputs)
        for number in guard.averaged:
            rule = guard.rules[number]
            rows = limits[:, self._limiting.index(rule)] if rule in self._limiting else np.ones(given.rows, dtype=bool)
            decided.add_reason(number, given.like(rows))
        return scores, decided

    def _in_graph(self, inputs: Any, more: Any, named: Any, records: Any) -> tuple[Tensor, Tensor]:
        self._check_exportable()
        raw, guard, layout = self._raw(inputs, named, records), self.guard, self._layout
        shown = raw if records is None else records
        first = shown if isinstance(shown, Tensor) else next(iter(shown.values()))
        rows = first.reshape(first.shape[0], -1)[:, 0]

        def match(own: Any, rules: Sequence[Rule]) -> tuple[Tensor, Tensor]:
            return GraphConditions(lambda field: layout.column(own, field), layout.categories, rows).match(rules)

        (matches, failed), (limits, unknown) = match(shown, self._musts), match(shown, self._limiting)
        variants, failed = self._variants(raw, limits), failed | unknown
        if self._choices and self._musts:
            own, matches = matches, reduce(operator.or_, (match(variant, self._musts)[0] for variant in variants))
            failed = failed | (own & ~matches).any(dim=1)
        scores, kind = self._scores(variants, more, named, by_name=inputs is None)
        if kind is None:
            raise SetupError(
                "The model does not show whether it returns logits or probabilities, and a graph has to know. "
                "Pass outputs='logits' or outputs='probabilities' to RuleSet."
            )
        if scores.ndim > 2:
            raise SetupError("Scores per token or pixel cannot be guarded in a graph. Run Guard.apply on its output.")
        guard.space.check_shape((1, *map(int, scores.shape[1:])), 1)
        form = Form(kind == "logits", str(scores.dtype).removeprefix("torch."), guard.precision)
        table = scores if scores.ndim == 2 else scores[:, None]
        table, predictions = enforce_in_graph(
            guard.enforcer, table, matches, failed, form, stop=guard.on_failure == "raise"
        )
        return table if scores.ndim == 2 else table[:, 0], predictions

    def _check_exportable(self) -> None:
        if self.unexportable:
            lines = [f"The must {name!r} cannot be exported: {why}.\n" for name, why in self.unexportable.items()]
            more = f"So it is with {len(lines) - 10} more, which `.unexportable` lists.\n" if len(lines) > 10 else ""
            raise RuleError(
                f"{''.join(lines[:10])}{more}Run Guard.apply on the exported model's scores, or use leave_out=."
            )

    def to_onnx(self, path: StrPath, example: Tensor) -> None:
        """Write one ONNX file that takes any batch size, with the model in evaluation mode.

        Args:
            path: The file. It takes ``inputs``, and gives ``scores`` and, with ``decisions``, ``predictions``.
            example: (rows, fields) inputs of the type that the file is to take.
        """
        require("onnxscript", "onnx")
        self._check_exportable()
        modes = [(module, module.training) for module in self.modules()]
        example = torch.cat([example[:2], example[:1]])  # a batch of one would be fixed at one
        try:
            with torch.no_grad():
                self.eval()(example)  # a mistake gets its own message here, and not the exporter's
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            torch.onnx.export(
                self,
                (example,),
                str(path),
                input_names=["inputs"],
                output_names=["scores", "predictions"][: 1 + self._decisions],
                dynamic_shapes=({0: torch.export.Dim("rows", min=2)},),  # torch 2.9 asks it. The file takes 1 too
                dynamo=True,
                external_data=False,
                verbose=False,
            )
        finally:
            for module, training in modes:
                module.training = training


def _edited(rule: Rule) -> Any:
    return getattr(rule.counterfactual, "field", None)


def _rows(raw: Any) -> int:
    return len(next(iter(raw.values())) if hasattr(raw, "items") and not hasattr(raw, "columns") else raw)


def _varies(module: nn.Module) -> bool:
    return module.training and (
        isinstance(module, BatchNorm) or ("Dropout" in type(module).__name__ and vars(module).get("p") != 0)
    )


def _precision_of(model: Any) -> torch.dtype:
    parameters = model.parameters() if isinstance(model, nn.Module) else ()
    return next((parameter.dtype for parameter in parameters if parameter.is_floating_point()), torch.float32)


def _fields_for(scaler: Any, fields: Sequence[Any] | None) -> Sequence[Any] | None:
    fitted = getattr(scaler, "feature_names_in_", None)
    if fitted is not None and fields is not None and list(fitted) != list(fields):
        raise SetupError(
            f"The scaler was fitted on the columns {list(fitted)}, and fields= differs. Leave fields= out."
        )
    return fields if fitted is None else list(fitted)
