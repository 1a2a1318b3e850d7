"""Running any model on a batch, for an audit."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from torch import nn

from lightning_dfdl.auditing.predictions import of_labels
from lightning_dfdl.core.hooks import patched
from lightning_dfdl.core.outputs import OutputReader, scores_in
from lightning_dfdl.core.positions import Shape
from lightning_dfdl.data.samples import SampleFormat
from lightning_dfdl.errors import SetupError
from lightning_dfdl.rules.positions import as_array
from lightning_dfdl.rules.predictions import Predictions
from lightning_dfdl.smoothing.modules import device_of
from lightning_dfdl.training.patching.forwarding import TRANSFER_HOOKS, own_hook

_REMEDY = "Pass forward=lambda model, batch: ..., which returns the model's outputs."
_VALIDATING = SimpleNamespace(
    **dict.fromkeys(("training", "testing", "predicting", "sanity_checking"), False),
    **dict.fromkeys(("validating", "evaluating"), True),
    **dict.fromkeys(("current_epoch", "global_step", "global_rank", "local_rank"), 0),
)


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Switch dropout and gradients off, and give each submodule its own mode back afterwards."""
    modes = [(module, module.training) for module in model.modules()] if isinstance(model, nn.Module) else []
    try:
        if modes:
            model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


class Caller:
    """Takes a batch through the batch-transfer hooks, as a Trainer would, and then through the model."""

    def __init__(
        self,
        model: Any,
        owner: Any,
        forward: Callable[[Any, Any], Any] | None,
        samples: SampleFormat,
        reader: OutputReader,
    ) -> None:
        if forward is None and not callable(model):
            raise SetupError(f"The model is a {type(model).__name__}, which cannot be called. {_REMEDY}")
        self._model, self._forward, self._samples, self.reader = model, forward or self._on_inputs, samples, reader
        self._hooks = [own_hook(owner, name) or own_hook(model, name) for name in TRANSFER_HOOKS]
        self.device = (device_of(model) if isinstance(model, nn.Module) else None) or torch.device("cpu")
        self._hook_owners = {getattr(hook, "__self__", None) for hook in self._hooks if hook} - {None}
        self.predicts_labels = False

    def _on_inputs(self, model: Any, batch: Any) -> Any:
        inputs = self._samples.inputs_of_batch(batch)
        try:
            if isinstance(inputs, Mapping) and isinstance(model, nn.Module):
                return model(**inputs)
            return model(*inputs) if self._samples.several_inputs and isinstance(inputs, tuple) else model(inputs)
        except (TypeError, NotImplementedError) as error:
            raise SetupError(f"The model cannot be called on a batch's inputs ({error}). {_REMEDY}") from error

    def _transferred(self, batch: Any) -> Any:
        before, transfer, after = self._hooks
        with ExitStack() as stack:
            for owner in self._hook_owners:  # hooks ask `self.trainer.training`
                stack.enter_context(
                    patched(owner, "_trainer" if isinstance(owner, nn.Module) else "trainer", _VALIDATING)
                )
            batch = before(batch, 0) if before else batch
            batch = transfer(batch, self.device, 0) if transfer else move_data_to_device(batch, self.device)
            return after(batch, 0) if after else batch

    def __call__(self, batch: Any, rows: Shape) -> Predictions:
        """Return a prediction for each row or, where ``rows`` is a shape, for each position of each row."""
        batch = self._transferred(batch)

        def run() -> Any:
            returned = scores_in(self._forward(self._model, batch))
            if _are_labels(returned):
                raise _NoScores(returned)
            return returned

        try:
            return self.reader.call(run, rows, batch).predictions()
        except _NoScores as found:
            (labels,) = found.args
        if isinstance(rows, tuple):
            if (labels := as_array(labels)).shape != rows:
                raise SetupError(f"The model returns labels of shape {labels.shape} for positions {rows}. {_REMEDY}")
            labels, rows = labels.ravel(), labels.size
        if len(labels) != rows:
            raise SetupError(f"The model returns {len(labels)} predictions for {rows} rows. {_REMEDY}")
        self.predicts_labels = True
        return of_labels(labels.tolist() if hasattr(labels, "tolist") else labels, self.reader.space)


class _NoScores(Exception):
    """The model predicts labels, as scikit-learn's do."""


def _are_labels(returned: Any) -> bool:
    if isinstance(returned, torch.Tensor):
        return not returned.is_floating_point()
    if isinstance(returned, Mapping) or not hasattr(returned, "__len__") or any(map(torch.is_tensor, returned)):
        return False
    names = any(isinstance(row, list) and all(isinstance(name, str) for name in row) for row in returned)
    return names or np.asarray(returned).dtype.kind != "f"
