"""Reading the model's features and outputs, from the user's own step or from a run on counterfactuals."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_dfdl.errors import SetupError
from lightning_dfdl.rules._outputs import OutputSpace
from lightning_dfdl.training._internals import hooked, is_compiled, uncompiled
from lightning_dfdl.training._layers import (
    Call,
    Layer,
    last_layer,
    model_output,
    name_of,
    named_layer,
    outermost_holder,
    scores_in,
)
from lightning_dfdl.training._pooling import Pooler
from lightning_dfdl.training._samples import shallow

_log = logging.getLogger("lightning.pytorch.dfdl")  # under Lightning's, whose handler prints it


@dataclass(frozen=True)
class Access:
    """The arguments that say how to get at the model."""

    layer: Layer | None
    pool: Pooler
    forward: Callable[[Any, Any], Any] | None
    call: int | None


class Reading(NamedTuple):
    """One row per example: the input of the last layer, and the model's logits or regression values."""

    features: Any
    scores: Any


class _Enough(BaseException):
    """Leaves a replayed step once the model has run. No ``except Exception`` of the user's can catch it."""


def as_logits(outputs: Tensor, space: OutputSpace) -> Tensor:
    """Return (rows, width) outputs as logits in at least single precision, given what the rules say they are."""
    outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
    if space.outputs == "logits" or space.regression:
        return outputs
    return outputs.clamp(min=1e-30).log() if space.single and outputs.shape[1] > 1 else outputs.logit(eps=1e-7)


def check_kind(outputs: Tensor, space: OutputSpace) -> None:
    """Refuse outputs that plainly are not what ``RuleSet(outputs=...)`` says."""
    if space.regression:
        return
    outside = bool(((outputs < 0) | (outputs > 1)).any())
    if space.outputs == "probabilities" and outside:
        raise SetupError("The rules say outputs='probabilities', and the model's leave [0, 1]. Use outputs='logits'.")
    sums_to_one = outputs.shape[1] > 1 and len(outputs) > 1 and bool(((outputs.sum(dim=1) - 1).abs() < 1e-4).all())
    if space.outputs == "logits" and sums_to_one and not outside:
        raise SetupError("The model's outputs are probabilities, not logits. Pass outputs='probabilities' to RuleSet.")


class Reader:
    """Finds the last layer in the first step, with hooks on every submodule, and from then on hooks only two."""

    def __init__(self, model: nn.Module, space: OutputSpace, access: Access, *, training: bool, features: bool) -> None:
        self._model, self._space, self._access = model, space, access
        self._training, self._wants_features = training, features
        self._needs_layer = features or access.forward is None
        self.layer: nn.Module | None = None
        self._holder: nn.Module | None = None
        self._calls_per_run = 1
        self._layer_gives_logits: bool | None = None
        self._kind_checked = False
        self.calls: list[Call] = []
        self.may_leave = False
        self._leave_after = 0
        self._hook = self._record  # one object, so that compiled code sees the same hook in every step

    def _record(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if self._training and not torch.is_grad_enabled():
            return
        self.calls.append(Call(module, args[0] if args else None, output))
        if self.may_leave and module is self._holder and 0 < self._leave_after <= len(self.layer_calls()):
            self.leave()

    @staticmethod
    def leave() -> None:
        """End the replay that is under way."""
        raise _Enough

    def layer_calls(self) -> list[int]:
        """Return where in ``calls`` the last layer ran."""
        return [place for place, call in enumerate(self.calls) if call.module is self.layer]

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Record the calls of a block. An outer block's calls come back afterwards."""
        outer, self.calls = self.calls, []
        try:
            if self.layer is not None and self._holder is not None:
                with hooked({self.layer, self._holder}, self._hook):
                    yield
            else:
                with ExitStack() as stack:
                    if self._needs_layer:
                        stack.enter_context(uncompiled(self._model))
                        stack.enter_context(hooked(self._model.modules(), self._hook))
                    yield
        finally:
            self.calls = outer

    def settle(self) -> None:
        """Choose the layer from the calls so far, unless that is done."""
        if self.layer is not None or not self._needs_layer:
            return
        access, calls = self._access, self.calls
        if access.layer is not None:
            layer = named_layer(access.layer, self._model)
        else:
            live = [call for call in calls if getattr(call.output, "requires_grad", False) or not self._training]
            layer = last_layer(live, self._model, self._space, must_fit=access.forward is None)
        self.layer = layer
        if not self.layer_calls():
            raise self._did_not_run()
        self._holder = outermost_holder(calls, layer)
        self._calls_per_run = len(self.layer_calls())
        if self._training and getattr(self._model, "global_rank", 0) == 0:
            _log.info("Rules read the model at layer %r. Pass layer= to choose another.", name_of(layer, self._model))

    def _did_not_run(self) -> SetupError:
        assert self.layer is not None
        return SetupError(
            f"The layer {name_of(self.layer, self._model)!r} did not run in this step"
            f"{' with gradients on' * self._training}. Call it as layer(x), not layer.forward(x), and outside "
            "reentrant activation checkpointing; or pass another layer=, or forward=lambda module, batch: ..."
        )

    def _chosen(self) -> list[int]:
        places, call = self.layer_calls(), self._access.call
        if not places:
            raise self._did_not_run()
        if isinstance(call, int) and (self._training or len(places) > 1) and self._access.forward is None:
            if not -len(places) <= call < len(places):
                raise SetupError(f"call={call}, but the last layer ran {len(places)} time(s). Count from 0.")
            self._leave_after = call + 1 if call >= 0 else len(places)
            return [places[call]]
        if len(places) > 1 and self._access.forward is None:
            raise SetupError(
                f"The last layer ran {len(places)} times in one step, so it is unclear which run saw the batch. Pass "
                "forward=lambda module, batch: ... (for a siamese model or a DQN), or call=0 for the first run."
            )
        self._leave_after = 1
        return places

    def _features(self, batch: Any, rows: int) -> Tensor | None:
        if not self._wants_features:
            return None
        inputs = [self.calls[place].features for place in self._chosen()]
        if not all(isinstance(value, Tensor) for value in inputs):
            raise SetupError("The chosen layer's first argument is not a tensor. Pass another layer=.")
        pooled = [self._access.pool(value, batch, "last layer's inputs") for value in inputs]
        if any(value.ndim != 2 or len(value) != rows for value in pooled):
            raise SetupError(
                f"The last layer's inputs have shape {tuple(pooled[0].shape)} for a batch of {rows} rows. Pass a "
                "layer= or pooling= that gives one vector per row, or on='output' and beta=0, which need no features."
            )
        return pooled[0] if len(pooled) == 1 else torch.cat(pooled, dim=1)

    def _scores(self, outputs: Any, batch: Any, rows: int, *, are_logits: bool = False) -> Tensor:
        if not isinstance(outputs, Tensor):
            raise SetupError(
                f"The model's outputs are a {type(outputs).__name__}. "
                "Pass a forward=lambda module, batch: ... that returns one tensor of scores."
            )
        pooled = self._access.pool(outputs, batch, "model's outputs")
        self._space.check_shape(pooled.shape, rows)
        if are_logits:
            return pooled.to(torch.promote_types(pooled.dtype, torch.float32))
        if not self._kind_checked:
            check_kind(pooled.detach().float(), self._space)
            self._kind_checked = True
        return as_logits(pooled, self._space)

    def _scores_of_step(self, batch: Any, rows: int) -> Tensor:
        place = self._chosen()[0]
        own = outputs = self.calls[place].output
        if isinstance(own, Tensor):
            returned = next((call.output for call in self.calls[place:] if call.module is self._holder), own)
            outputs = model_output(returned, own)
        if self._layer_gives_logits is None:
            self._layer_gives_logits = isinstance(self.layer, nn.Linear) and _only_squashed(outputs, own, self._space)
        return self._scores(
            own if self._layer_gives_logits else outputs, batch, rows, are_logits=self._layer_gives_logits
        )

    def of_step(self, batch: Any, rows: int) -> Reading:
        """Read what the step that is being listened to computed."""
        self.settle()
        return Reading(self._features(batch, rows), self._scores_of_step(batch, rows))

    def features_of_step(self, batch: Any, rows: int) -> Tensor | None:
        """With ``forward=``: the step's own features, if it ran the layer just as ``forward`` does."""
        inputs = [self.calls[place].features for place in self.layer_calls()]
        alike = len(inputs) == self._calls_per_run and all(len(value) == rows for value in inputs)
        return self._features(batch, rows) if alike else None

    def of_run(self, batch: Any, rows: int, step: Callable[[Any], Any]) -> Reading:
        """Run the model on a batch: through ``forward=``, or else by replaying ``step`` until the model returns."""
        with self.listening():
            if self._access.forward is not None:
                outputs = scores_in(self._access.forward(self._model, shallow(batch)))
                scores = self._scores(outputs, batch, rows)
                self.settle()
                return Reading(self._features(batch, rows), scores)
            # An exception inside compiled code would silently turn compilation off.
            self.may_leave = self._holder is not None and not is_compiled(self._model) and not is_compiled(self._holder)
            try:
                step(shallow(batch))
            except _Enough:
                pass
            finally:
                self.may_leave = False
            return self.of_step(batch, rows)


def _only_squashed(outputs: Tensor, own: Tensor, space: OutputSpace) -> bool:
    """Return whether the outputs are the layer's own, or their softmax or sigmoid, so that its own are the logits."""
    if outputs is own:
        return True
    if space.regression or outputs.shape != own.shape:
        return False
    logits = own.detach().float()
    return any(
        torch.allclose(outputs.detach().float(), squashed, rtol=1e-2, atol=1e-5)
        for squashed in (logits.softmax(dim=-1), logits.sigmoid())
    )
