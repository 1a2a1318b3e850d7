"""One ``Predictor`` for each kind of model: a function, a torch module, an estimator, and an ONNX file."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from os import PathLike
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import nn

from lightning_dfdl._files import StrPath, read_bytes
from lightning_dfdl.core.outputs import OutputReader, scores_in
from lightning_dfdl.errors import DataError, SetupError, require
from lightning_dfdl.frames import Field, Frame
from lightning_dfdl.frames.frame import Table
from lightning_dfdl.frames.records import as_array, copied
from lightning_dfdl.predicting.columns import METADATA, as_input, as_model_cells, as_number_cells, fed_to
from lightning_dfdl.predicting.encoding import as_rows_of, encoded, transformed_by
from lightning_dfdl.predicting.fitted import as_fitted, gives_probabilities, is_booster, predicts_the_likeliest
from lightning_dfdl.predicting.given import of_labels, unnamed
from lightning_dfdl.predicting.names import ScoreColumns, check_decisions, labels_of_classes, names_a_label
from lightning_dfdl.rules.predictions import Floats, Predictions, shows_logits
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.rules.space import OutputSpace

Kind = Literal["logits", "probabilities"]
ROWS_AT_ONCE = 4096


class Outputs(NamedTuple):
    """(rows, width) scores in the labels' order, and their kind if the model shows it."""

    values: Floats
    kind: Kind | None


class OnlyLabels(Exception):
    """The model predicts labels, which the argument holds, and no scores."""


def are_labels(returned: Any) -> bool:
    """Return whether what a model returned holds labels, and not scores."""
    if isinstance(returned, torch.Tensor):
        return not returned.is_floating_point()
    if isinstance(returned, Mapping) or not hasattr(returned, "__len__") or any(map(torch.is_tensor, returned[:1])):
        return False
    if isinstance(returned, np.ndarray):
        return bool(returned.dtype.kind != "f")
    names = any(isinstance(row, list) and all(isinstance(name, str) for name in row) for row in returned)
    return names or np.asarray(returned).dtype.kind != "f"


@contextmanager
def evaluating(model: object) -> Iterator[None]:
    """Switch dropout and gradients off, and give each submodule its own mode back afterwards."""
    modes = [(module, module.training) for module in model.modules()] if isinstance(model, nn.Module) else []
    try:
        if isinstance(model, nn.Module):
            model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def _taken_by(encoder: Any, frame: Frame) -> Any:
    return as_fitted(encoder, frame) if hasattr(encoder, "transform") else frame.native()


def encoded_rows(encoder: Any, frame: Frame) -> Any:
    """Return the model inputs of some rows, by a fitted transformer or a function of a table."""
    if getattr(encoder, "reads_frames", False):
        return encoder(frame)
    return encoded(encoder, _taken_by(encoder, frame), len(frame))


class Predictor:
    """Frame in, scores out. This one calls a function of a table, which may return labels, scores or named scores.

    Args:
        model: The model.
        space: The rules' output space.
        encoder: A fitted transformer, or a function, from a table to the model's inputs.
    """

    def __init__(self, model: Any, space: OutputSpace, encoder: Any = None) -> None:
        self.model, self.space, self.encoder = model, space, encoder
        self.reader = OutputReader(space, measuring=True)

    def inputs(self, frame: Frame) -> Any:
        """Return what the model is called on."""
        if self.encoder is None:
            return frame.native()
        return encoded_rows(self.encoder, frame)

    def seen(self, frame: Frame) -> Sequence[Any]:
        """Return what of each row reaches the model, as far as that can be known."""
        return frame.records() if self.encoder is None else self.inputs(frame)

    def guaranteed(self, rules: RuleSet) -> Mapping[str, str]:
        """Return the rules that hold for all inputs by the way the model is built, each with the reason."""
        return guaranteed_by(self.model, rules)

    def _call(self, inputs: Any) -> Any:
        return self.model(inputs)

    def _scores(self, inputs: Any, frame: Frame) -> Any:
        returned = scores_in(self._call(inputs))
        returned, names = (
            unnamed(returned) if hasattr(returned, "columns") or hasattr(returned, "to_list") else (returned, ())
        )
        if are_labels(returned):
            raise OnlyLabels(returned)
        if len(names) == 1 and names[0] in frame.names and not names_a_label(str(names[0]), self.space):
            names = ()  # arithmetic on a column keeps its name
        if names:
            values = returned.reshape(len(returned), -1)
            logits = shows_logits(values) or (self.space.declared and not self.reader.probabilities)
            if (columns := ScoreColumns(names, self.space)).opposite:
                self.reader.saw(probabilities=not logits)
            returned = columns.ordered(values, logits=logits)
        return returned

    def outputs(self, frame: Frame) -> Outputs:
        """Return the rows' scores, or raise ``OnlyLabels``."""
        scores = self.reader.call(partial(self._scores, self.inputs(frame), frame), len(frame))
        return Outputs(as_array(scores.values).reshape(len(frame), -1), self.reader.kind)

    def __call__(self, frame: Frame) -> Predictions:
        try:
            values, kind = self.outputs(frame)
        except OnlyLabels as found:
            return labels_predicted(found, len(frame), self.space)
        return self.space.predictions(values.astype(np.float64), logits=kind != "probabilities")


def labels_predicted(found: OnlyLabels, rows: int, space: OutputSpace) -> Predictions:
    """Return the predictions of a model that gave labels."""
    (labels,) = found.args
    if len(labels) != rows:
        raise SetupError(f"The model returns {len(labels)} predictions for {rows} rows. Return one for each.")
    return of_labels(labels.tolist() if hasattr(labels, "tolist") else labels, space)


def guaranteed_by(model: object, rules: RuleSet) -> Mapping[str, str]:
    """Ask a model which rules it proves. A wrapped model and a ``TableModel`` can tell."""
    own = getattr(model, "guaranteed", None)
    return own(rules) if callable(own) else {}


class OfRecords(Predictor):
    """A function of a list of records."""

    def inputs(self, frame: Frame) -> Any:
        return copied(frame.records()) if not isinstance(frame, Table) else frame.records()


class _Module(Predictor):
    def inputs(self, frame: Frame) -> Any:
        if self.encoder is not None:
            return super().inputs(frame)
        numeric = frame.names and all(frame.column(name).numeric for name in frame.names)
        return np.column_stack([frame.cells(name) for name in frame.names]) if numeric else frame.native()

    def _call(self, inputs: Any) -> Any:
        weight = next((own for own in self.model.parameters() if own.is_floating_point()), torch.zeros(()))

        def moved(values: Any) -> Any:
            tensor = values if torch.is_tensor(values) else torch.tensor(np.asarray(values))
            tokens = not tensor.is_floating_point() and any(
                isinstance(own, nn.Embedding | nn.EmbeddingBag) for own in self.model.modules()
            )
            return tensor.to(weight.device) if tokens else tensor.to(weight)

        def run(rows: Any) -> Any:
            if isinstance(rows[0], Mapping):
                return self.model(**{name: moved(np.array([as_array(row[name]) for row in rows])) for name in rows[0]})
            return self.model(moved(rows))

        if hasattr(inputs, "columns") or isinstance(inputs[0], str):
            try:
                return self.model(inputs)
            except TypeError as error:
                raise SetupError(
                    f"The model cannot be called on a table that holds more than numbers ({error}). "
                    "Pass the fitted transformer that made its inputs, as encode_batch= or scaler=."
                ) from error
        parts = [inputs[start : start + ROWS_AT_ONCE] for start in range(0, len(inputs), ROWS_AT_ONCE)]
        if len(parts) == 1:
            return run(inputs)
        return torch.cat([scores_in(run(part)).reshape(len(part), -1) for part in parts])

    def outputs(self, frame: Frame) -> Outputs:
        with evaluating(self.model):
            if not self.reader.watched and len(frame) > ROWS_AT_ONCE:  # the first run has to be one piece
                super().outputs(frame.take(np.arange(ROWS_AT_ONCE)))
            return super().outputs(frame)


class _OfColumns(Predictor):
    """A module of a dict of (rows,) doubles, whose ``table_columns`` give each one's categories, or ``None``."""

    def inputs(self, frame: Frame) -> dict[Field, Floats]:
        return as_model_cells(frame, self.model.table_columns, frame.door.otherwise.markers)

    def seen(self, frame: Frame) -> Sequence[Any]:
        return list(np.column_stack(list(self.inputs(frame).values())))

    def _call(self, inputs: Any) -> Any:
        device = next(self.model.parameters()).device
        parts = zip(*(torch.tensor(own, device=device).split(ROWS_AT_ONCE) for own in inputs.values()), strict=True)
        with evaluating(self.model):
            first, *others = (scores_in(self.model(dict(zip(inputs, part, strict=True)))) for part in parts)
        return torch.cat([first, *others]) if others else first


class Estimator(Predictor):
    """Anything with scikit-learn's ``predict_proba`` or ``predict``, and the boosters of XGBoost and LightGBM."""

    def __init__(self, model: Any, space: OutputSpace, encoder: Any = None) -> None:
        super().__init__(model, space, encoder)
        if is_booster(model) and not space.regression and gives_probabilities(model):
            self.reader.saw(probabilities=True)

    def inputs(self, frame: Frame) -> Any:
        """A transformer's output stays as it is: XGBoost takes what a sparse matrix leaves out for gaps."""
        if self.encoder is None:
            return as_fitted(self.model, frame)
        return transformed_by(self.encoder, _taken_by(self.encoder, frame))

    def seen(self, frame: Frame) -> Sequence[Any]:
        inputs = self.inputs(frame)
        if len(getattr(self.model, "steps", ())) > 1:
            inputs = transformed_by(self.model[:-1], inputs)
        return list(as_rows_of(inputs, len(frame)))

    def _call(self, inputs: Any) -> Any:
        model = self.model
        if is_booster(model):
            return np.asarray(getattr(model, "inplace_predict", model.predict)(inputs), dtype=np.float64)
        if self.space.regression:
            return np.asarray(model.predict(inputs), dtype=np.float64)
        if not hasattr(model, "classes_"):
            return model.predict(inputs)
        classes = list(model.classes_)
        places = dict(zip(classes, labels_of_classes(classes, self.space), strict=True)) if self.space.single else {}
        predicted = model.predict(inputs)
        return [self.space.atoms[places[own]] for own in predicted] if places else predicted

    def outputs(self, frame: Frame) -> Outputs:
        if self.space.regression or not hasattr(self.model, "predict_proba"):
            return super().outputs(frame)
        inputs, classes = self.inputs(frame), getattr(self.model, "classes_", None)
        values = self.model.predict_proba(inputs)
        if isinstance(values, list):  # one for each label, with a single column where training showed only one class
            last = [bool(own[-1]) for own in classes] if classes is not None else True
            values = np.column_stack([own[:, -1] for own in values]) * last
        values = by_classes(np.asarray(values), classes, self.space)
        self.space.check_shape(values.shape, len(frame))
        if hasattr(self.model, "predict") and not predicts_the_likeliest(self.model):
            check_decisions(self.model.predict(inputs), values, self.space)
        return Outputs(values, "probabilities")


def by_classes(values: Floats, classes: Sequence[object] | None, space: OutputSpace) -> Floats:
    """Return the probabilities of some classes as those of the labels. A label that is no class has none."""
    if classes is None or not space.single:
        return values
    ordered = np.zeros((len(values), len(space.atoms)), dtype=values.dtype)
    ordered[:, labels_of_classes(classes, space)] = values
    return ordered


class _Onnx(Predictor):
    """A file with an input for each column, or with one for all of them."""

    def __init__(self, path: StrPath, space: OutputSpace, encoder: Any = None) -> None:
        runtime, data = require("onnxruntime", "onnx"), read_bytes(path)
        try:
            session = runtime.InferenceSession(data, providers=["CPUExecutionProvider"])
        except Exception as error:
            raise DataError(f"{path} is no ONNX file that can be run here: {error}. Export it again.") from error
        super().__init__(session, space, encoder)
        self._facts = json.loads(session.get_modelmeta().custom_metadata_map.get(METADATA, "{}"))
        if sorted(self._facts.get("labels", space.labels)) != sorted(space.labels):
            raise DataError(
                f"{path} predicts {self._facts['labels']}, and the labels are {list(space.labels)}. Use the file's."
            )

    def guaranteed(self, rules: RuleSet) -> Mapping[str, str]:
        return self._facts["guaranteed"] if self._facts.get("rules") == rules.fingerprint else {}

    def inputs(self, frame: Frame) -> dict[str, Any]:
        first, *others = self.model.get_inputs()
        if others or (self.encoder is None and frame.name_of(first.name) in frame.names):
            return fed_to(self.model, frame)
        numbers = self.encoder is None and frame.names
        cells = (
            np.column_stack([as_number_cells(frame, name) for name in frame.names])
            if numbers
            else super().inputs(frame)
        )
        return {first.name: as_input(first, cells)}

    def seen(self, frame: Frame) -> Sequence[Any]:
        return list(zip(*self.inputs(frame).values(), strict=True))

    def _call(self, inputs: Any) -> Any:
        try:
            returned = self.model.run(None, inputs)
        except Exception as error:
            raise DataError(
                f"The ONNX file failed on the table: {error}. Give it the columns that it was made for."
            ) from error
        scores = next((own for own in returned if isinstance(own, list) or own.dtype.kind == "f"), returned[0])
        if isinstance(scores, list):  # skl2onnx gives a dict of probabilities for each row
            self.reader.saw(probabilities=True)
            scores = by_classes(np.array([list(row.values()) for row in scores]), list(scores[0]), self.space)
        if self.model.get_outputs()[0].name in ("label", "output_label") and scores is not returned[0]:
            check_decisions(returned[0], scores.reshape(len(scores), -1), self.space)
        if self._facts and not self.space.regression:
            self.reader.saw(probabilities=self._facts["outputs"] == "probabilities")
            values, labels = scores.reshape(len(scores), -1), self._facts["labels"]
            return ScoreColumns(labels[-values.shape[1] :], self.space).ordered(
                values, logits=not self.reader.probabilities
            )
        return scores


class _Served(Predictor):
    """A model behind the guard, which reads frames itself."""

    def outputs(self, frame: Frame) -> Outputs:
        found: Outputs = self.model.guarded_outputs(frame)
        return found


def is_estimator(model: object) -> bool:
    """Return whether a model is asked through ``predict`` or ``predict_proba``, and not called."""
    return hasattr(model, "predict_proba") or (hasattr(model, "predict") and not callable(model))


def predictor_of(model: Any, space: OutputSpace, encoder: Any = None, *, of_records: bool = False) -> Predictor:
    """Return the predictor that fits a model. With ``of_records``, a function takes a list and not a table."""
    if isinstance(model, Predictor):
        return model
    if getattr(model, "__name__", "") == "predict_proba" and hasattr(getattr(model, "__self__", None), "classes_"):
        model = model.__self__
    kinds: dict[Callable[..., Predictor], bool] = {
        _Onnx: isinstance(model, str | PathLike),
        _Served: hasattr(model, "guarded_outputs"),
        _OfColumns: hasattr(model, "table_columns"),
        Estimator: is_estimator(model),
        _Module: isinstance(model, nn.Module),
        OfRecords if of_records else Predictor: callable(model),
    }
    for kind, fits in kinds.items():
        if fits:
            return kind(model, space, encoder)
    raise SetupError(
        f"The model is a {type(model).__name__}. Give a torch module, a fitted estimator, an ONNX file or a function."
    )
