"""Each kind of model as part of a graph, through its own library's converter."""

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from lightning_dfdl.errors import DFDLError, SetupError, require
from lightning_dfdl.frames import Field, Frame
from lightning_dfdl.frames.cells import is_null
from lightning_dfdl.predicting.fitted import as_fitted, library_of
from lightning_dfdl.predicting.predictors import by_classes, is_estimator
from lightning_dfdl.serving.ending import scores_of
from lightning_dfdl.serving.exporting.builder import OPSETS, Proto, traced
from lightning_dfdl.serving.exporting.columns import Inputs
from lightning_dfdl.serving.scaling import as_model_inputs, steps_of

if TYPE_CHECKING:
    from lightning_dfdl.serving.module import GuardedModel

Part = Callable[[Inputs], str]  # adds its nodes, and returns its (rows, width) result
_BOOSTED = {"xgboost": ("XGBoost", "convert_xgboost"), "lightgbm": ("LightGbm", "convert_lightgbm")}


def _register_boosted(fitted: Any) -> None:
    """Tell skl2onnx of onnxmltools' converter for an estimator of XGBoost or LightGBM."""
    if (library := library_of(fitted)) in _BOOSTED:
        module, name = _BOOSTED[library]
        converter = getattr(require(f"onnxmltools.convert.{library}.operator_converters.{module}", "onnx"), name)
        shapes = require("skl2onnx.common.shape_calculator", "onnx")
        classifies = hasattr(fitted, "predict_proba")
        shape = (
            shapes.calculate_linear_classifier_output_shapes
            if classifies
            else shapes.calculate_linear_regressor_output_shapes
        )
        options = {"nocl": [True, False], "zipmap": [True, False]} if classifies else {"split": None}
        require("skl2onnx", "onnx").update_registered_converter(
            type(fitted), type(fitted).__name__, shape, converter, options=options
        )
    if library == "xgboost":
        fitted.get_booster().feature_names = None  # its converter knows columns by their places alone


def _converted(fitted: Any, types: Sequence[tuple[str, str, int]]) -> Proto:
    """Convert a scikit-learn object, given each input's name, type and width. In a graph, a gap in text is ``""``."""
    fitted, kinds = copy.deepcopy(fitted), require("skl2onnx.common.data_types", "onnx")
    for step in steps_of(fitted):
        if getattr(getattr(step, "statistics_", None), "dtype", None) == np.dtype(object) and is_null(
            step.missing_values
        ):
            step.missing_values = ""
        for categories in (own for own in getattr(step, "categories_", ()) if own.dtype == object):
            categories[list(map(is_null, categories))] = ""
    _register_boosted(fitted)
    inputs = [(name, getattr(kinds, f"{kind}TensorType")([None, width])) for name, kind, width in types]
    options = {id(fitted): {"zipmap": False}} if hasattr(fitted, "predict_proba") else None
    try:
        return require("skl2onnx", "onnx").convert_sklearn(
            fitted, initial_types=inputs, options=options, target_opset=OPSETS
        )
    except DFDLError:
        raise
    except Exception as error:  # each converter has errors of its own
        raise SetupError(
            f"skl2onnx cannot convert this {type(fitted).__name__}: {str(error).splitlines()[0][:300]} "
            "Use steps that it knows, or serve the wrapped model from Python."
        ) from error


def _in_double(transformer: Any, types: Sequence[tuple[str, str, int]]) -> Proto:
    """ONNX Runtime imputes in single precision alone, and a tree's threshold would see the rounding."""
    onnx, model, nodes = require("onnx", "onnx"), _converted(transformer, types), []
    filled = (value for step in steps_of(transformer) for value in getattr(step, "statistics_", ()))
    exact = {float(np.float32(value)): value for value in filled if isinstance(value, float)}
    for node in model.graph.node:
        settings = {own.name: onnx.helper.get_attribute_value(own) for own in node.attribute}
        if node.op_type != "Imputer" or "imputed_value_floats" not in settings:
            nodes.append(node)
            continue
        (values,), (result,), mark = node.input, node.output, settings.get("replaced_value_float", 0.0)
        for name, constant in (
            ("mark", mark),
            ("filled", [exact.get(own, own) for own in settings["imputed_value_floats"]]),
        ):
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(constant), f"{result}/{name}"))
        test = ("IsNaN", [values]) if np.isnan(mark) else ("Equal", [values, f"{result}/mark"])
        nodes.append(onnx.helper.make_node(*test, [f"{result}/gap"]))
        nodes.append(onnx.helper.make_node("Where", [f"{result}/gap", f"{result}/filled", values], [result]))
    model.graph.CopyFrom(
        onnx.helper.make_graph(nodes, "steps", model.graph.input, model.graph.output, model.graph.initializer)
    )
    return model


def _names(fitted: Any, frame: Frame) -> list[Field]:
    return list(getattr(as_fitted(fitted, frame.take(np.arange(1))), "columns", frame.names))


def _prepared(transformer: Any, frame: Frame, inputs: Inputs) -> Part:
    """Return a transformer's part, which runs in double precision."""
    if not hasattr(transformer, "transform"):
        raise SetupError(
            f"The scaler is a {type(transformer).__name__}, which has no graph. Give a fitted transformer."
        )
    names = _names(transformer, frame)
    texts = [inputs.dtype(name) is object for name in names]
    if not any(hasattr(step, "transformers_") for step in steps_of(transformer)):  # it takes all columns as one input
        model = _in_double(transformer, [("table", "String" if texts[0] else "Double", len(names))])
        return lambda own: own.builder.inline(
            model, [own.builder.stacked(map(own.strings if texts[0] else own.numbers, names))]
        )[0]
    types = [(str(name), "String" if text else "Double", 1) for name, text in zip(names, texts, strict=True)]
    model = _in_double(transformer, types)

    def part(own: Inputs) -> str:
        columns = (own.strings(name) if text else own.numbers(name) for name, text in zip(names, texts, strict=True))
        return own.builder.inline(model, [own.builder.stacked([column]) for column in columns])[0]

    return part


def _side_by_side(names: Sequence[Field], categories: Any = None) -> Part:
    listed = categories or {}
    return lambda own: own.builder.stacked(
        own.places(name, listed[name]) if listed.get(name) else own.numbers(name) for name in names
    )


def _of_estimator(served: "GuardedModel", model: Any, frame: Frame, inputs: Inputs) -> Part:
    from sklearn.pipeline import make_pipeline

    model = getattr(model, "best_estimator_", model)
    steps = [served.transformer, *(step for _, step in getattr(model, "steps", [("", model)]))]
    *steps, last = (step for step in steps if step is not None and not isinstance(step, str))
    transformer = steps[0] if len(steps) == 1 else make_pipeline(*steps) if steps else None
    first = _prepared(transformer, frame, inputs) if steps else _side_by_side(_names(last, frame))
    example = transformer.transform(as_fitted(transformer, frame)) if transformer else as_fitted(last, frame)
    drops_zeros = sparse.issparse(example) and library_of(last) == "xgboost"  # it takes them for gaps
    graph, space = _converted(last, [("inputs", "Float", example.shape[1])]), served.guard.space

    def part(own: Inputs) -> str:
        builder = own.builder
        values = builder.cast(first(own), np.float64)
        values = builder.op("Where", builder.op("Equal", values, 0.0), np.nan, values) if drops_zeros else values
        scores = builder.inline(graph, [values])[-1]
        if not space.single:
            return scores
        order = by_classes(np.eye(len(last.classes_), dtype=np.float32), last.classes_, space)
        return builder.op("MatMul", scores, order)

    return part


def _of_file(served: "GuardedModel", frame: Frame, inputs: Inputs) -> Part:
    onnx = require("onnx", "onnx")
    model, wanted = onnx.load(served.model), served.predictor.model.get_inputs()
    model = onnx.version_converter.convert_version(model, OPSETS[""])
    returned = served.predictor.model.get_outputs()
    scores = next(
        (place for place, own in enumerate(returned) if own.type in ("tensor(float)", "tensor(double)")), None
    )
    if scores is None:
        raise SetupError(
            "The ONNX file returns no tensor of scores. Convert it with zipmap=False, or wrap the model itself."
        )
    whole = len(wanted) == 1 and (served.transformer is not None or frame.name_of(wanted[0].name) not in frame.names)
    first = _side_by_side(frame.names) if served.transformer is None else _prepared(served.transformer, frame, inputs)

    def column(own: Inputs, described: Any) -> str:
        values = (own.strings if described.type == "tensor(string)" else own.numbers)(frame.name_of(described.name))
        return own.builder.stacked([values]) if len(described.shape) > 1 else values

    return lambda own: own.builder.inline(model, [first(own)] if whole else [column(own, one) for one in wanted])[
        scores
    ]


def _of_module(served: "GuardedModel", model: nn.Module, frame: Frame, inputs: Inputs) -> Part:
    columns: Any = getattr(model, "table_columns", None)
    layout, example = served.layout, frame.take(np.arange(1))
    if served.transformer is not None:
        first, width = _prepared(served.transformer, frame, inputs), len(served.predictor.inputs(example)[0])
    else:
        names = list(columns or layout.fields or frame.names)
        first, width = _side_by_side(list(map(frame.name_of, names)), columns or layout.categories), len(names)

    def run(values: Tensor) -> Tensor:
        if columns:
            return scores_of(model(dict(zip(columns, values.unbind(1), strict=True))))
        scaled = values if served.transformer is not None or served.scaler is None else served.scaler(values.float())
        return scores_of(model(as_model_inputs(scaled, model, values.device)))

    device = next(model.parameters(), torch.zeros(())).device
    graph = traced(
        lambda values: run(values).reshape(values.shape[0], -1),
        [torch.zeros(1, width, dtype=torch.float64, device=device)],
        served,
    )
    return lambda own: own.builder.inline(graph, [first(own)])[0]


def model_part(served: "GuardedModel", frame: Frame, inputs: Inputs) -> Part:
    """Return what adds a wrapped model, from a table's columns to scores in the labels' order."""
    model = served.predictor.model
    if hasattr(model, "get_inputs"):
        return _of_file(served, frame, inputs)
    if isinstance(model, nn.Module) and not hasattr(model, "guard"):
        return _of_module(served, model, frame, inputs)
    if is_estimator(model) and hasattr(model, "get_params") and not hasattr(model, "guard"):
        return _of_estimator(served, model, frame, inputs)
    raise SetupError(
        f"The model is a {type(model).__name__}, which has no graph. Wrap a torch module, or an estimator of "
        "scikit-learn, XGBoost or LightGBM, once."
    )
