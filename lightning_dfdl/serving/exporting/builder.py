"""Joining ONNX graphs: single operations, whole models, and traced torch code."""

import logging
import warnings
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dfdl.errors import require
from lightning_dfdl.predicting.predictors import evaluating

Proto = Any  # a message of the onnx package, which is an extra
OPSETS = {"": 20, "ai.onnx.ml": 3}
_IR_VERSION = 9  # the first with those, so that older runtimes open the file


class _Calling(nn.Module):
    def __init__(self, function: Callable[..., Any], owner: object) -> None:
        super().__init__()
        self.function, self.owner = function, owner

    def forward(self, *tensors: Tensor) -> Any:
        return self.function(*tensors)


def traced(function: Callable[..., Any], examples: Sequence[Tensor], owner: object = None, **names: Any) -> Proto:
    """Return the graph of a function of tensors, which takes any number of rows. ``owner`` holds its weights."""
    rows = torch.export.Dim("rows", min=2)  # torch 2.9 asks it. The file takes 1 too
    examples = tuple(torch.cat([own[:1]] * 3) for own in examples)
    levels = {(logger := logging.getLogger(name)): logger.level for name in ("torch.onnx", "onnx_ir")}
    module = _Calling(function, owner)
    try:
        for logger in levels:  # they remark on libraries that are not installed, and on their own attributes
            logger.setLevel(logging.ERROR)
        with evaluating(module), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            shapes = (tuple({0: rows} for _ in examples),)
            options = {"dynamo": True, "verbose": False, "opset_version": OPSETS[""], **names}
            return torch.onnx.export(module, examples, dynamic_shapes=shapes, **options).model_proto  # type: ignore[union-attr]
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def without_notes(message: Proto) -> Proto:
    """Take out what exporters note of each node, which holds the paths and source lines of this machine."""
    for field, value in message.ListFields():
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)
        elif field.message_type is not None:
            for inner in [value] if hasattr(value, "ListFields") else value:
                without_notes(inner)
    return message


class Builder:
    """A graph in the making. Its values are known by their names."""

    def __init__(self) -> None:
        self.onnx = require("onnx", "onnx")
        self._numbers, self._opsets = count(), dict(OPSETS)
        self._types: dict[str, Proto] = {}
        self._inputs, self._nodes, self._constants, self._functions = [], [], [], []  # type: ignore[var-annotated]

    def _name(self) -> str:
        return f"_{next(self._numbers)}"

    def _type(self, dtype: Any) -> int:
        return int(self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def input(self, name: str, dtype: Any) -> str:
        """Add an input with one value a row."""
        self._inputs.append(self.onnx.helper.make_tensor_value_info(name, self._type(dtype), ["rows"]))
        return name

    def constant(self, values: Any) -> str:
        """Add fixed numbers or texts."""
        array = np.asarray(values)
        array = array.astype(object) if array.dtype.kind == "U" else array
        self._constants.append(self.onnx.numpy_helper.from_array(array, name := self._name()))
        return name

    def op(self, kind: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> str:
        """Add an operation, and return its first result. An input that is no name is a constant."""
        names = [own if isinstance(own, str) else self.constant(own) for own in inputs]
        results = [self._name() for _ in range(outputs)]
        self._nodes.append(self.onnx.helper.make_node(kind, names, results, **attributes))
        return results[0]

    def cast(self, value: str, dtype: Any) -> str:
        """Return a value in another type."""
        return self.op("Cast", value, to=self._type(dtype))

    def stacked(self, columns: Iterable[str]) -> str:
        """Return some (rows,) values as the columns of one."""
        return self.op("Concat", *(self.op("Unsqueeze", column, [1]) for column in columns), axis=1)

    def inline(self, model: Proto, inputs: Sequence[str]) -> list[str]:
        """Add a whole model that reads these values, and return its outputs."""
        model = self.onnx.compose.add_prefix(model, f"{self._name()}/", rename_functions=False)
        weights = {own.name for own in model.graph.initializer}
        for own, value in zip((own for own in model.graph.input if own.name not in weights), inputs, strict=True):
            fitted = self.op("Cast", value, to=own.type.tensor_type.elem_type)
            self._nodes.append(self.onnx.helper.make_node("Identity", [fitted], [own.name]))
        self._nodes += model.graph.node
        self._constants += model.graph.initializer
        self._functions += [own for own in model.functions if own not in self._functions]
        self._opsets = {own.domain: own.version for own in model.opset_import} | self._opsets
        self._types |= {own.name: own.type for own in model.graph.output}
        return [own.name for own in model.graph.output]

    def model(self, outputs: dict[str, str]) -> Proto:
        """Return the whole, given a name for each of some outputs of the models that were added."""
        helper, described = self.onnx.helper, []
        for name, value in outputs.items():
            self._nodes.append(helper.make_node("Identity", [value], [name]))
            described.append(helper.make_value_info(name, self._types[value]))
        graph = helper.make_graph(self._nodes, "guarded", self._inputs, described, self._constants)
        opsets = [helper.make_opsetid(*own) for own in self._opsets.items()]
        return helper.make_model(graph, opset_imports=opsets, functions=self._functions, ir_version=_IR_VERSION)
