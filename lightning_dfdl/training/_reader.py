"""Reading the model's features and outputs, from the user's own step or from a run on counterfactuals."""

import functools
import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_dfdl.errors import SetupError
from lightning_dfdl.rules._outputs import OutputSpace
from lightning_dfdl.training._internals import has_compiled_parts, hooked, is_compiled, patched, uncompiled
from lightning_dfdl.training._isolation import use_spare_containers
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
from lightning_dfdl.training._output_kinds import (
    SigmoidWatch,
    as_logits,
    check_kind,
    in_single_precision,
    only_squashed,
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


class Reader:
    """Finds the last layer in the first step, with hooks on every submodule, and from then on hooks only two."""

    def __init__(self, model: nn.Module, space: OutputSpace, access: Access, *, training: bool, features: bool) -> None:
        self._model, self._space, self._access = model, space, access
        self._training, self._wants_features = training, features
        self._needs_layer = features or access.forward is None
        self.layer: nn.Module | None = None
        self._holder: nn.Module | None = None
        self._holder_runs_hooks = True
        self._ends_in_sigmoid: bool | None = None
        self._calls_per_run = 1
        self._layer_gives_logits: bool | None = None
        self._kind_checked = False
        self.calls: list[Call] = []
        self.may_leave = False
        self._leave_after = 0
        self._hook = self._record  # one object, so that compiled code sees the same hook in every step

    def _record(self, module: nn.Module, args: tuple[Any, ...], output: Any, by_hook: bool = True) -> None:
        if self._training and not torch.is_grad_enabled():
            return
        self.calls.append(Call(module, args[0] if args else None, output, by_hook))
        last = module is self._holder and by_hook == self._holder_runs_hooks
        if self.may_leave and last and 0 < self._leave_after <= len(self.layer_calls()):
            self.leave()

    def _watching_forward(self, module: nn.Module) -> AbstractContextManager[None]:
        """``self.forward(x)`` runs no hooks, and would hide what the model does after its last layer."""
        forward = inspect.unwrap(module.forward, stop=lambda function: not hasattr(function, "_dfdl"))

        @functools.wraps(forward)
        def watched(*args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            self._record(module, args, output, by_hook=False)
            return output

        vars(watched)["_dfdl"] = True
        return patched(module, "forward", watched)

    def _may_be_called_directly(self) -> list[nn.Module]:
        if self._access.forward is not None or has_compiled_parts(self._model):
            return []
        named = None if self._access.layer is None else named_layer(self._access.layer, self._model)
        outer = [self._model, *self._model.children()]
        return [
            part
            for part in outer
            if part is not named and callable(part.forward) and any(True for _ in part.children())
        ]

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
            with ExitStack() as stack:
                if self.layer is not None and self._holder is not None:
                    stack.enter_context(hooked({self.layer, self._holder}, self._hook))
                    watched = [] if self._holder_runs_hooks else [self._holder]
                elif self._needs_layer:
                    stack.enter_context(uncompiled(self._model))
                    stack.enter_context(hooked(self._model.modules(), self._hook))
                    watched = self._may_be_called_directly()
                else:
                    watched = []
                for part in watched:
                    stack.enter_context(self._watching_forward(part))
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
        self._holder_runs_hooks = any(call.module is self._holder and call.hooked for call in calls)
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
            return in_single_precision(pooled)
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
            self._layer_gives_logits = isinstance(self.layer, nn.Linear) and only_squashed(outputs, own, self._space)
        return self._scores(
            own if self._layer_gives_logits else outputs, batch, rows, are_logits=self._layer_gives_logits
        )

    def _scores_of_forward(self, forward: Callable[[Any, Any], Any], batch: Any, rows: int) -> Tensor:
        if self._ends_in_sigmoid is None:
            with uncompiled(self._model), SigmoidWatch() as sigmoids:
                outputs = scores_in(forward(self._model, shallow(batch)))
            self._ends_in_sigmoid = not self._space.regression and sigmoids.gave(outputs)
        else:
            outputs = scores_in(forward(self._model, shallow(batch)))
        if self._ends_in_sigmoid:
            return self._scores(in_single_precision(outputs).logit(eps=1e-7), batch, rows, are_logits=True)
        return self._scores(outputs, batch, rows)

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
                scores = self._scores_of_forward(self._access.forward, batch, rows)
                self.settle()
                return Reading(self._features(batch, rows), scores)
            # An exception inside compiled code would silently turn compilation off.
            self.may_leave = self._holder is not None and not is_compiled(self._model) and not is_compiled(self._holder)
            if not self.may_leave:
                use_spare_containers(self._model)
            try:
                step(shallow(batch))
            except _Enough:
                pass
            finally:
                self.may_leave = False
            return self.of_step(batch, rows)
