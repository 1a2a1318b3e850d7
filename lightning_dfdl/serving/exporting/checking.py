"""Writing the file, once it has answered as Python does: on the given rows, at each rule's edges, and row by row."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from lightning_dfdl._files import StrPath, replacing
from lightning_dfdl.errors import RuleError, SetupError, require
from lightning_dfdl.frames import Frame, stacked
from lightning_dfdl.frames.column import Bools, objects
from lightning_dfdl.frames.records import as_array
from lightning_dfdl.predicting.columns import METADATA, fed_to
from lightning_dfdl.predicting.predictors import evaluating
from lightning_dfdl.rules.draws import Draws
from lightning_dfdl.rules.matchers import Not
from lightning_dfdl.rules.regions import Plan, branches_of
from lightning_dfdl.rules.satisfying import can_satisfy
from lightning_dfdl.rules.terms import columns_read
from lightning_dfdl.serving.decided import Decided
from lightning_dfdl.serving.exporting.builder import Proto, traced, without_notes
from lightning_dfdl.serving.exporting.table import table_graph
from lightning_dfdl.serving.graph import check_exportable

if TYPE_CHECKING:
    from lightning_dfdl.serving.module import GuardedModel

TOLERANCE = 1e-4  # of a probability, and as a share of a regression's values
_ROWS_AT_AN_EDGE, _ROWS_ALONE, _ROWS_AT_ONCE = 16, 8, 2**16


def export(served: "GuardedModel", path: StrPath, example: Any) -> None:
    """See ``GuardedModel.to_onnx``."""
    with evaluating(served):
        model = _of_tensors(served, example) if isinstance(example, Tensor) else _of_table(served, example)
    guard = served.guard
    musts = [guard.rules[rule_index].name for rule_index in sorted({*guard.musts, *guard.averaged})]
    facts = {
        "labels": list(guard.space.labels),
        "musts": musts,
        "rules": served.rules.fingerprint,
        "outputs": served.kind,
    }
    facts["guaranteed"] = dict(served.guaranteed(served.rules))
    plain = {
        "labels": json.dumps(facts["labels"]),
        "musts": json.dumps(musts),
        "rules_digest": served.rules.fingerprint,
    }
    require("onnx", "onnx").helper.set_model_props(model, {**plain, METADATA: json.dumps(facts)})
    with replacing(path) as scratch:
        scratch.write_bytes(model.SerializeToString())


def _of_tensors(served: "GuardedModel", example: Tensor) -> Proto:
    check_exportable(served.unexportable)
    served(
        example[:1].repeat(2, *[1] * (example.ndim - 1))
    )  # a mistake gets its own message here, and not the exporter's
    names = ["scores", "predictions"][: 1 + served.decisions]
    model = without_notes(traced(served, [example], served, input_names=["inputs"], output_names=names))
    check = _Check(served, model)
    check.rows(lambda rows: example[rows], lambda own: {"inputs": own.cpu().numpy()}, len(example))
    return model


def _of_table(served: "GuardedModel", table: Any) -> Proto:
    frame = served.guard.rules.compiled.conditions.frame(table)
    if not (len(frame) and frame.names):
        raise SetupError("to_onnx needs a tensor, or a table with named columns and at least one row.")
    python = served.abstaining()
    python.decide(frame.take(np.arange(min(len(frame), _ROWS_AT_ONCE))))
    served.kind = python.kind
    edges = list(_edges(served, frame))
    model = without_notes(table_graph(served, frame, edges))
    check = _Check(served, model)
    for own in (frame, *([stacked(edges)] if edges else [])):
        check.rows(own.take, lambda part: fed_to(check.session, part), len(own))
    return model


def _edges(served: "GuardedModel", frame: Frame) -> Iterator[Frame]:
    """Yield rows just inside and just outside each must's condition, and others in other spellings."""
    conditions, rows = (
        served.guard.conditions.conditions,
        np.linspace(0, len(frame) - 1, _ROWS_AT_AN_EDGE).astype(np.int64),
    )
    some, found = frame.take(rows), []
    for when in filter(can_satisfy, conditions.binding(frame).whens):
        for branch in (*branches_of(when, frame), *branches_of(Not(when), frame)):
            with suppress(RuleError):
                edited, made = Plan(branch, frame, frame.domain)(some, Draws.of_rows(rows, 0), np.zeros_like(rows))
                found.append(edited.take(np.flatnonzero(made)))
    for field in (own for own in conditions.fields if frame.type_of(own) == ("category", True, False, False)):
        found.append(
            some.edited(
                {field: objects(f" {own.upper()}" if isinstance(own, str) else own for own in some.cells(field))}
            )
        )
    for own in filter(len, found):
        with suppress(Exception):  # an encoder may refuse a value that it has not seen
            served.predictor.outputs(own)
            yield own


class _Check:
    """Compares a graph with the module that it was made from."""

    def __init__(self, served: "GuardedModel", model: Proto) -> None:
        runtime = require("onnxruntime", "onnx")
        options = runtime.SessionOptions()
        options.log_severity_level = 4  # a row without an answer is meant to fail
        try:
            self.session = runtime.InferenceSession(
                model.SerializeToString(), options, providers=["CPUExecutionProvider"]
            )
        except Exception as error:
            raise SetupError(f"ONNX Runtime cannot load the graph, so it was not written: {error}") from error
        self._python, self._stops = served.abstaining(), served.guard.on_failure == "raise"

    def rows(self, take: Callable[[Any], Any], feed: Callable[[Any], dict[str, Any]], count: int) -> None:
        """Compare some rows together, and a few of them alone. One without an answer has to stop the graph too."""
        for start in range(0, count, _ROWS_AT_ONCE):
            rows = np.arange(start, min(start + _ROWS_AT_ONCE, count))
            raw, decided = self._python.scored(take(rows))
            lost = as_array(decided.abstained) & self._stops
            kept, changed = np.flatnonzero(~lost), np.flatnonzero(as_array(decided.changed))
            for own in filter(len, [kept, *kept[:1, None], *changed[:_ROWS_ALONE, None]]):
                try:
                    answers = self.session.run(None, feed(take(rows[own])))
                except Exception as error:
                    raise SetupError(
                        f"The graph fails on {len(own)} rows that Python answers, so it was not written: {error}"
                    ) from error
                if (wrong := self._differing(answers, decided, own) & ~self._ties(raw, decided)[own]).any():
                    row = own[wrong.argmax()]
                    raise SetupError(
                        f"The graph answers {wrong.sum():,} of {len(own):,} rows otherwise than Python, so it was not "
                        f"written. For "
                        f"{feed(take(rows[[row]]))} it gives {answers[0][wrong.argmax()]}, and Python "
                        f"{as_array(decided.scores)[row]}. "
                        "A converter has probably changed a step of the model. Replace that step, or serve from Python."
                    )
            for row in rows[lost][:_ROWS_ALONE]:
                try:
                    self.session.run(None, feed(take(np.array([row]))))
                except Exception:  # the runtime's errors share no base class
                    continue
                raise SetupError(f"The graph answers row {row}, for which Python has no answer, so it was not written.")

    def _read(self, scores: Any) -> Any:
        values = as_array(scores).astype(np.float64).reshape(len(scores), -1)
        return self._python.guard.space.predictions(values, logits=self._python.kind != "probabilities").scores

    def _room(self, scores: Any) -> Any:
        """Return by how much two scores may differ. Half precision rounds them more than the tolerance does."""
        guard, values = self._python.guard, self._read(scores)
        share = TOLERANCE if as_array(scores).itemsize > 2 else 50 * TOLERANCE
        return share * (np.abs(np.nan_to_num(values)).max(initial=1e-30) if guard.space.regression else 1.0)

    def _differing(self, answers: list[Any], decided: Decided, rows: Any) -> Bools:
        guard, expected = self._python.guard, as_array(decided.scores)[rows]
        if answers[0].size != expected.size:
            return np.ones(len(rows), dtype=bool)
        close = np.isclose(
            self._read(answers[0].reshape(expected.shape)), self._read(expected), 0, self._room(decided.scores), True
        )
        wrong = ~close.all(axis=1)
        reasons = decided.changed_by[:, sorted({*guard.musts, *guard.averaged})]
        own = np.isin(sorted({*guard.musts, *guard.averaged}), guard.averaged, invert=True)  # rounding may move a mean
        if len(answers) > 1 and not guard.space.regression:
            wrong |= (answers[1] != as_array(decided.predictions)[rows]).reshape(len(rows), -1).any(axis=1)
        return np.asarray(wrong | (answers[2] != reasons[rows])[:, own].any(axis=1) if len(answers) > 2 else wrong)

    def _ties(self, raw: Any, decided: Decided) -> Bools:
        """Return the rows whose scores lie so near an edge that rounding may put them on either side."""
        guard, room = self._python.guard, self._room(decided.scores)
        scores, space = self._read(raw), guard.space
        gaps = [scores[:, :, None] - (space.edges.ravel() if space.regression else space.threshold)] * (
            not space.single or space.binary
        )
        gaps += (
            [np.diff(np.sort(own, axis=1)[:, -2:]) for own in (scores, self._read(decided.scores))]
            if space.single
            else []
        )
        said, terms = space.predictions(scores, logits=False), guard.rules.compiled.terms
        for term in (t for n in guard.musts for t in terms[n] if t.on_scores and not (t.paired or columns_read([t]))):
            gaps.append(term.margin(said, said))
        return np.asarray(np.any([(np.abs(own) < room).reshape(len(scores), -1).any(axis=1) for own in gaps], axis=0))
