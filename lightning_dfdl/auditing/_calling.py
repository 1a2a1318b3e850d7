"""Running any model on a batch, for an audit."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from torch import nn

from lightning_dfdl.auditing._evidence import Predictions
from lightning_dfdl.errors import DFDLWarning, SetupError
from lightning_dfdl.rules._outputs import OutputSpace
from lightning_dfdl.training._forwarding import TRANSFER_HOOKS, own_hook
from lightning_dfdl.training._internals import patched
from lightning_dfdl.training._layers import scores_in
from lightning_dfdl.training._output_kinds import SigmoidWatch
from lightning_dfdl.training._samples import SampleFormat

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
        space: OutputSpace,
    ) -> None:
        if forward is None and not callable(model):
            raise SetupError(f"The model is a {type(model).__name__}, which cannot be called. {_REMEDY}")
        self._model, self._forward, self._samples, self._space = model, forward or self._on_inputs, samples, space
        self._hooks = [own_hook(owner, name) or own_hook(model, name) for name in TRANSFER_HOOKS]
        first = next(model.parameters(), None) if isinstance(model, nn.Module) else None
        self._device = torch.device("cpu") if first is None else first.device
        self._low, self._high = np.inf, -np.inf
        self._hook_owners = {getattr(hook, "__self__", None) for hook in self._hooks if hook} - {None}
        self._ends_in_sigmoid: bool | None = None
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
            batch = transfer(batch, self._device, 0) if transfer else move_data_to_device(batch, self._device)
            return after(batch, 0) if after else batch

    def _outputs(self, batch: Any) -> Any:
        if self._ends_in_sigmoid is not None:
            return scores_in(self._forward(self._model, batch))
        with SigmoidWatch() as sigmoids:
            returned = scores_in(self._forward(self._model, batch))
        self._ends_in_sigmoid = not self._space.regression and sigmoids.gave(returned)
        return returned

    def __call__(self, batch: Any, rows: int) -> Predictions:
        returned = self._outputs(self._transferred(batch))
        if self._ends_in_sigmoid and self._space.outputs == "logits":
            returned = returned.double().logit()
        if isinstance(returned, torch.Tensor):
            returned = (returned.double() if returned.is_floating_point() else returned).cpu().numpy()
        elif isinstance(returned, Mapping) or not hasattr(returned, "__len__") or any(map(torch.is_tensor, returned)):
            raise SetupError(f"The model returns a {type(returned).__name__}, and not one array of scores. {_REMEDY}")
        names = isinstance(returned, list) and any(
            isinstance(row, list) and all(isinstance(v, str) for v in row) for row in returned
        )
        outputs = returned if names else np.asarray(returned)
        if names or outputs.dtype.kind != "f":  # it predicts labels, as scikit-learn's models do
            if len(outputs) != rows:
                raise SetupError(f"The model returns {len(outputs)} predictions for {rows} rows. {_REMEDY}")
            self.predicts_labels = True
            return Predictions.of_labels(list(outputs), self._space)
        outputs = outputs.reshape(1, -1) if rows == 1 and outputs.ndim < 2 else outputs  # a squeezed last batch
        self._space.check_shape(outputs.shape, rows)
        self._low, self._high = np.fmin(self._low, outputs.min()), np.fmax(self._high, outputs.max())
        self._width = outputs.size // rows
        return Predictions.of_outputs(outputs.reshape(rows, -1).astype(np.float64), self._space)

    def check_kind(self) -> None:
        """Where a threshold decides, it matters whether the outputs are logits or probabilities."""
        space = self._space
        if space.regression or self._ends_in_sigmoid or self._low > self._high or (space.single and self._width > 1):
            return
        inside = self._low >= 0 and self._high <= 1
        if space.outputs == "probabilities" and not inside:
            raise SetupError(
                "The rules say outputs='probabilities', and the model's leave [0, 1]. Use outputs='logits'."
            )
        if space.outputs == "logits" and inside:
            warnings.warn(
                "Every output lies in [0, 1], and they were read as logits. "
                "If they are probabilities, pass outputs='probabilities' to RuleSet.",
                DFDLWarning,
                stacklevel=3,
            )
