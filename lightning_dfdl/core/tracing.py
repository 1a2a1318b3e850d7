"""Following a model's layers, to read its features and outputs off the user's step or off a run on counterfactuals."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_dfdl.core.axes import CONVOLUTIONS, channels_last, features_by_position, looks_squashed
from lightning_dfdl.core.containers import shallow
from lightning_dfdl.core.hooks import has_compiled_parts, hooked, is_compiled, patched, uncompiled
from lightning_dfdl.core.isolation import isolated, use_spare_containers
from lightning_dfdl.core.layers import (
    Call,
    Layer,
    LayerNotFound,
    last_layer,
    name_of,
    named_layer,
    outermost_holder,
    possible_outputs,
)
from lightning_dfdl.core.outputs import OutputReader, Scores, squashes
from lightning_dfdl.core.positions import Shape
from lightning_dfdl.errors import SetupError, log


class Reading(NamedTuple):
    """What was read of one run of the model.

    Attributes:
        features: The input of the last layer, if the concept head needs it.
        scores: The model's outputs.
        source: The very tensor that those were made of, before any reshaping, at which a loss's pull is read.
    """

    features: Tensor | None
    scores: Scores
    source: Scores | None = None


class _Enough(BaseException):
    """Leaves a replayed step once the model has run. No ``except Exception`` of the user's can catch it."""


class Tracer:
    """Finds the last layer in the first step, with hooks on every submodule, and from then on hooks only two.

    With ``replays`` the model's outputs are read off the user's step, and otherwise a function returns them.
    """

    def __init__(
        self,
        model: nn.Module,
        reader: OutputReader,
        layer: Layer | None,
        call: int | None,
        *,
        replays: bool,
        training: bool,
        features: bool,
    ) -> None:
        self._model, self.reader, self._named, self._call = model, reader, layer, call
        self.replays, self._training, self._wants_features = replays, training, features
        self._needs_layer = features or replays or training
        self.layer: nn.Module | None = None
        self.holder: nn.Module | None = None
        self.holder_runs_hooks = True
        self._calls_per_run = self._width = 1
        self._output_place: int | None = None
        self._layer_gives_logits: bool | None = None
        self.calls: list[Call] = []
        self.may_leave = self._nudging = self._by_position = False
        self._leave_after = 0
        self._hook = self._record  # one object, so that compiled code sees the same hook in every step

    def _record(self, module: nn.Module, args: tuple[Any, ...], output: Any, by_hook: bool = True) -> Any:
        if self._training and not torch.is_grad_enabled():
            return None
        if self._nudging and module is self.layer:
            output = output + torch.arange(1, output.shape[-1] + 1, device=output.device)
        self.calls.append(Call(module, args[0] if args else None, output, by_hook))
        last = module is self.holder and by_hook == self.holder_runs_hooks
        if self.may_leave and last and 0 < self._leave_after <= len(self.layer_calls(self.calls)):
            self.leave()
        return output if self._nudging else None

    def _watching_forward(self, module: nn.Module) -> AbstractContextManager[None]:
        """``self.forward(x)`` runs no hooks, and would hide what the model does after its last layer."""
        forward = inspect.unwrap(module.forward, stop=lambda function: getattr(function, "_dfdl", None) is not self)

        @functools.wraps(forward)
        def watched(*args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            self._record(module, args, output, by_hook=False)
            return output

        vars(watched)["_dfdl"] = self
        return patched(module, "forward", watched)

    def _may_be_called_directly(self) -> list[nn.Module]:
        if not self.replays or has_compiled_parts(self._model):
            return []
        named = None if self._named is None else named_layer(self._named, self._model)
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

    @property
    def has_run(self) -> bool:
        """Whether a run has shown which layer is the last, and what the model makes of it."""
        return self._layer_gives_logits is not None

    def layer_calls(self, calls: list[Call]) -> list[int]:
        """Return where among some calls the last layer ran."""
        return [place for place, call in enumerate(calls) if call.module is self.layer]

    @contextmanager
    def listening(self) -> Iterator[list[Call]]:
        """Record the calls of a block. An outer block's calls come back afterwards."""
        outer, self.calls = self.calls, []
        try:
            with ExitStack() as stack:
                if self.layer is not None and self.holder is not None:
                    stack.enter_context(hooked({self.layer, self.holder}, self._hook))
                    watched = [] if self.holder_runs_hooks else [self.holder]
                elif self._needs_layer:
                    stack.enter_context(uncompiled(self._model))
                    stack.enter_context(hooked(self._model.modules(), self._hook))
                    watched = self._may_be_called_directly()
                else:
                    watched = []
                for part in watched:
                    stack.enter_context(self._watching_forward(part))
                yield self.calls
        finally:
            self.calls = outer

    def _settle(self, calls: list[Call], rows: Shape) -> None:
        """Choose the layer from a first run."""
        self._by_position = isinstance(rows, tuple)
        if self.layer is not None or not self._needs_layer:
            return
        if self._named is not None:
            layer = named_layer(self._named, self._model)
        else:
            try:
                layer = last_layer(
                    calls, self._model, self.reader.space, must_fit=self.replays, by_position=self._by_position
                )
            except SetupError:
                if self.replays or self._wants_features:
                    raise
                self._needs_layer = False  # only pulls would be read there, and training says that it goes without
                return
        self.layer = layer
        if not self.layer_calls(calls):
            raise self._did_not_run()
        self.holder = outermost_holder(calls, layer)
        self.holder_runs_hooks = any(call.module is self.holder and call.hooked for call in calls)
        self._calls_per_run = len(self.layer_calls(calls))
        if self._training and getattr(self._model, "global_rank", 0) == 0:
            log.info("Rules read the model at layer %r. Pass layer= to choose another.", name_of(layer, self._model))

    def _did_not_run(self) -> SetupError:
        assert self.layer is not None
        return LayerNotFound(
            f"The layer {name_of(self.layer, self._model)!r} did not run in this step"
            f"{' with gradients on' * self._training}. Call it as layer(x), not layer.forward(x), and outside "
            "reentrant activation checkpointing; or pass another layer=, or forward=lambda module, batch: ..."
        )

    def _chosen(self, calls: list[Call]) -> list[int]:
        places, call = [place for place in self.layer_calls(calls) if calls[place].hooked], self._call
        if not places:
            raise self._did_not_run()
        if not self.replays:
            return places
        if isinstance(call, int) and (self._training or len(places) > 1):
            if not -len(places) <= call < len(places):
                raise SetupError(f"call={call}, but the last layer ran {len(places)} time(s). Count from 0.")
            self._leave_after = call + 1 if call >= 0 else len(places)
            return [places[call]]
        outputs = [calls[place].output for place in places]
        if len(places) > 1 and (self._training or not all(_equal(outputs[0], other) for other in outputs[1:])):
            raise SetupError(
                f"The last layer ran {len(places)} times in one {'training' if self._training else 'evaluation'} step, "
                "so it is unclear which run saw the batch. Pass forward=lambda module, batch: ... (for a siamese model "
                "or a DQN), or call=0 for the first run."
            )
        self._leave_after = 1
        return places[:1]

    def _features(self, calls: list[Call], batch: Any, rows: Shape) -> Tensor | None:
        if not self._wants_features:
            return None
        inputs = [calls[place].features for place in self._chosen(calls)]
        if not all(isinstance(value, Tensor) for value in inputs):
            raise SetupError("The chosen layer's first argument is not a tensor. Pass another layer=.")
        if isinstance(rows, tuple):
            maps = [features_by_position(value, rows, self.layer) for value in inputs]
            return maps[0] if len(maps) == 1 else torch.cat(maps, dim=-1)
        pooled = [self.reader.pool(value, batch, "last layer's inputs") for value in inputs]
        if any(value.ndim != 2 or len(value) != rows for value in pooled):
            raise SetupError(
                f"The last layer's inputs have shape {tuple(pooled[0].shape)} for a batch of {rows} rows. Pass a "
                "layer= or pooling= that gives one vector per row, or on='output' and beta=0, which need no features."
            )
        return pooled[0] if len(pooled) == 1 else torch.cat(pooled, dim=1)

    def _outputs(self, calls: list[Call]) -> tuple[Any, list[Any]]:
        """Return the layer's own output, and what the model returned that could be made of it."""
        place = self._chosen(calls)[0]
        own = calls[place].output
        returned = next((call.output for call in calls[place:] if call.module is self.holder), own)
        resized = self._by_position and isinstance(self.layer, CONVOLUTIONS)
        return own, (possible_outputs(returned, own, resized=resized) if isinstance(own, Tensor) else []) or [own]

    def _made_of_the_layer(self, own: Tensor, batch: Any, step: Callable[[Any], Any]) -> int:
        """Among several outputs of one shape, find the one that moves when the layer's own is nudged."""
        runs = []
        for nudging in (False, True):
            with isolated(list(self._model.modules()), own.device), patched(self, "_nudging", nudging):
                runs.append(self._outputs(self._replayed(batch, step)))
        (own, plain), (_, nudged) = runs
        moving = [place for place, output in enumerate(plain) if not _equal(output, nudged[place])]
        unchanged = [place for place in moving if _equal(plain[place], own)]
        if not self.reader.space.regression:
            unchanged = unchanged or [place for place in moving if squashes(plain[place], own)]
        if unchanged and (not self.reader.space.regression or unchanged == moving):
            return unchanged[0]
        if len(moving) > 1:
            raise SetupError(
                f"The model returns {len(moving)} different tensors that are made of its last layer's output. "
                "Pass forward=lambda module, batch: ... that returns the one that rules speak of."
            )
        return moving[0] if moving else -1

    def _scores_of_step(
        self, calls: list[Call], batch: Any, rows: Shape, step: Callable[[Any], Any]
    ) -> tuple[Scores, Tensor]:
        own, possible = self._outputs(calls)
        if len(possible) > 1 and self._output_place is None:
            self._output_place = self._made_of_the_layer(own, batch, step)
        outputs, space = (
            possible[0] if len(possible) == 1 else [*possible, own][self._output_place or 0],
            self.reader.space,
        )
        if self._layer_gives_logits is None:  # they are exact, where the logarithm of a probability may not be
            squashed = outputs is not own and not space.regression and squashes(outputs, own)
            self._layer_gives_logits = isinstance(self.layer, nn.Linear) and (outputs is own or squashed)
            if self._by_position and isinstance(self.layer, CONVOLUTIONS) and not space.regression:
                self._layer_gives_logits = outputs is own
                self.reader.saw(probabilities=outputs is not own and looks_squashed(outputs, own))
        if self._by_position and self.reader.label_axis.first is None and isinstance(own, Tensor) and own.ndim > 1:
            self.reader.label_axis.layers_own = channels_last(own.detach(), self.layer)
        if self._layer_gives_logits:
            return Scores(self.reader.shaped(own, rows, batch), space), own
        return self.reader.read(outputs, rows, batch), outputs

    def of_step(self, calls: list[Call], batch: Any, rows: Shape, step: Callable[[Any], Any]) -> Reading:
        """Read what a step computed, from its calls."""
        self._settle(calls, rows)
        scores, source = self._scores_of_step(calls, batch, rows, step)
        return Reading(self._features(calls, batch, rows), scores, scores._replace(values=source))

    def source_in(self, calls: list[Call], rows: Shape) -> Scores | None:
        """Without ``replays``: the layer's output in some calls, if it ran once on these rows and gives the logits."""
        outputs = [calls[place].output for place in self.layer_calls(calls)]
        if self._layer_gives_logits is False or len(outputs) != 1 or not getattr(outputs[0], "ndim", 0):
            return None
        shape, axis = rows if isinstance(rows, tuple) else (rows,), 1 if isinstance(self.layer, CONVOLUTIONS) else -1
        fits = outputs[0].numel() == math.prod(shape) * self._width and len(outputs[0]) in (shape[0], math.prod(shape))
        return Scores(outputs[0], self.reader.space, axis=axis) if fits else None

    def features_of_step(self, calls: list[Call], batch: Any, rows: Shape) -> Tensor | None:
        """Without ``replays``: the step's own features, if it ran the layer just as the function does."""
        inputs = [calls[place].features for place in self.layer_calls(calls)]
        sizes = (rows[0], math.prod(rows)) if isinstance(rows, tuple) else (rows,)
        alike = len(inputs) == self._calls_per_run and all(len(value) in sizes for value in inputs)
        return self._features(calls, batch, rows) if alike else None

    def _replayed(self, batch: Any, step: Callable[[Any], Any]) -> list[Call]:
        with self.listening() as calls:
            # An exception inside compiled code would silently turn compilation off.
            self.may_leave = self.holder is not None and not is_compiled(self._model) and not is_compiled(self.holder)
            if not self.may_leave:
                use_spare_containers(self._model)
            try:
                step(shallow(batch))
            except _Enough:
                pass
            finally:
                self.may_leave = False
        return calls

    def of_run(self, batch: Any, rows: Shape, run: Callable[[Any], Any]) -> Reading:
        """Run the model on a batch. With ``replays``, ``run`` is the user's step, left once the model returns."""
        if self.replays:
            return self.of_step(self._replayed(batch, run), batch, rows, run)
        with self.listening() as calls, nullcontext() if self.reader.watched else uncompiled(self._model):
            scores = self.reader.call(lambda: run(shallow(batch)), rows, batch)
        self._settle(calls, rows)
        if self._layer_gives_logits is None:
            self._width = scores.values.shape[-1]
            self._layer_gives_logits = self._gives(scores, self.source_in(calls, rows), rows)
        return Reading(self._features(calls, batch, rows), scores, self.source_in(calls, rows))

    def _gives(self, scores: Scores, source: Scores | None, rows: Shape) -> bool:
        """Return whether the layer's outputs are the logits of these scores. A regression's may be in other units."""
        if source is None:
            return False
        try:
            own = self.reader.like(source, source.values, rows)
        except SetupError:
            return False
        logits = scores.logits()
        return scores.space.regression or squashes(logits.softmax(dim=-1) if scores.softmax else logits.sigmoid(), own)


def _equal(first: Any, second: Any) -> bool:
    alike = isinstance(first, Tensor) and isinstance(second, Tensor) and first.shape == second.shape
    return alike and torch.allclose(first.float(), second.float(), rtol=1e-4, atol=1e-6, equal_nan=True)
