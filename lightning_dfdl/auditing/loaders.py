"""A model and a DataLoader as the subject of an audit."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from torch import nn
from torch.utils.data import DataLoader, default_collate

from lightning_dfdl.auditing.subjects import Answers, Rows, Subject, rows_at_once
from lightning_dfdl.core.containers import leaves, shallow
from lightning_dfdl.core.hooks import patched
from lightning_dfdl.core.outputs import OutputReader, scores_in
from lightning_dfdl.core.positions import Shape
from lightning_dfdl.data.loading import listed_samples
from lightning_dfdl.data.marking import Marked, Marker
from lightning_dfdl.data.samples import SampleFormat, check_order
from lightning_dfdl.data.sources import Source
from lightning_dfdl.drawing.maker import Tries
from lightning_dfdl.errors import SetupError
from lightning_dfdl.frames.records import as_array
from lightning_dfdl.predicting.predictors import OnlyLabels, are_labels, labels_predicted
from lightning_dfdl.rules.binding import named_rows
from lightning_dfdl.rules.predictions import Ints, Predictions
from lightning_dfdl.rules.targets import Targets, by_name, dense, read_targets
from lightning_dfdl.smoothing.modules import device_of
from lightning_dfdl.training.patching.forwarding import TRANSFER_HOOKS, own_hook

_BYTES_AT_ONCE, _SAMPLES_AT_ONCE = 2**25, 2048  # that wait to be counted. They may be images
_REMEDY = "Pass forward=lambda model, batch: ..., which returns the model's outputs."
_VALIDATING = SimpleNamespace(
    **dict.fromkeys(("training", "testing", "predicting", "sanity_checking"), False),
    **dict.fromkeys(("validating", "evaluating"), True),
    **dict.fromkeys(("current_epoch", "global_step", "global_rank", "local_rank"), 0),
)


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
            if are_labels(returned):
                raise OnlyLabels(returned)
            return returned

        try:
            return self.reader.call(run, rows, batch).predictions()
        except OnlyLabels as found:
            (labels,) = found.args
        if isinstance(rows, tuple):
            if (labels := as_array(labels)).shape != rows:
                raise SetupError(f"The model returns labels of shape {labels.shape} for positions {rows}. {_REMEDY}")
            labels, rows = labels.ravel(), labels.size
        self.predicts_labels = True
        return labels_predicted(OnlyLabels(labels), rows, self.reader.space)


class LoaderSubject(Subject):
    """Predicts samples in batches as the user's loader would build them. ``by_position`` gives each position a line."""

    def __init__(self, source: Source, loader: DataLoader[Any], caller: Caller, *, by_position: bool) -> None:
        assert source.index is not None
        self._source, self._loader, self._caller, self._form = source, loader, caller, source.samples
        self._marker = Marker(source.rules, source.samples) if by_position else None
        self._batch = loader.batch_size or len(next(iter(loader.batch_sampler or [[0]])))
        held = sum(getattr(leaf, "nbytes", 0) for leaf in leaves(source.dataset[0]))
        most = 0 if by_position else min(rows_at_once(source.rules), _SAMPLES_AT_ONCE, _BYTES_AT_ONCE // max(held, 1))
        self.index, self.maker, self.where = source.index, source.maker, named_rows(source.split)
        self.size = max(most // self._batch, 1) * self._batch
        self.encode = source.encoded if source.samples.encodes else None
        if source.by_position and not by_position:
            caller.reader.pool.warn()

    def _rows(self, samples: Mapping[int, Any]) -> Rows:
        numbers, listed = np.array(list(samples)), list(samples.values())
        frame = self._source.frame_of(numbers, listed)
        return Rows(numbers, frame, self._source.standing(numbers, frame), list(map(self._form.target, listed)), listed)

    def rows(self, numbers: Ints) -> Rows:
        return self._rows({row: self._source.dataset[row] for row in numbers.tolist()})

    def real_rows(self) -> Iterator[Rows]:
        for part, samples in enumerate(listed_samples(self._source.dataset, self.size, like=self._loader)):
            if found := {row: sample for row, sample in enumerate(samples, part * self.size) if sample is not None}:
                yield self._rows(found)

    def _batches(self, samples: Sequence[Any]) -> Iterator[tuple[slice, Any]]:
        for start in range(0, len(samples), self._batch):
            part = slice(start, start + self._batch)
            yield part, self._loader.collate_fn([shallow(sample) for sample in samples[part]])

    def _of_samples(self, samples: Sequence[Any]) -> Answers:
        found = []
        for part, batch in self._batches(samples):
            if self._loader.collate_fn is not default_collate:
                check_order(batch, [self._form.target(sample) for sample in samples[part]])
            found.append(self._caller(batch, len(samples[part])))
        return Answers(Predictions.joined(found))

    def _of_marked(self, marker: Marker, rows: Sequence[Marked]) -> Answers:
        found = []
        for part, batch in self._batches([row.sample for row in rows]):
            layout = marker.layout(batch, rows[part])
            lines = [layout.placed(place, np.arange(row.marks.live.size)) for place, row in enumerate(rows[part])]
            found.append(self._caller(batch, layout.shape).take(np.concatenate(lines)))
        return Answers(Predictions.joined(found), [row.marks for row in rows])

    def _marked(self, marker: Marker, rows: Rows) -> list[Marked]:
        matched = [np.flatnonzero(own).tolist() for own in rows.standing]
        return marker.of_rows(rows.samples, matched, list(map(self.where, rows.numbers.tolist())))

    def answers(self, rows: Rows) -> Answers:
        marker = self._marker
        return self._of_samples(rows.samples) if marker is None else self._of_marked(marker, self._marked(marker, rows))

    def answers_to(self, tries: Tries, rows: Rows, rule_index: int) -> Answers:
        made, marker, owners = self._source.counterfactuals(tries), self._marker, tries.rows.tolist()
        samples = [
            self._form.with_counterfactual(rows.samples[row], new) for row, new in zip(owners, made, strict=True)
        ]
        if marker is None:
            return self._of_samples(samples)
        real = self._marked(marker, rows)
        standing = self.maker.standing(tries.frame, lambda place: f"the counterfactual of {real[owners[place]].place}")
        marked = [
            marker.of_counterfactual(
                real[row],
                marker.with_target(real[row], sample, new, rule_index),
                new,
                rule_index,
                np.flatnonzero(matched).tolist(),
            )
            for row, sample, new, matched in zip(owners, samples, made, standing, strict=True)
        ]
        return self._of_marked(marker, marked)

    def targets(self, rows: Rows, answers: Answers) -> Targets:
        space = self._source.rules.compiled.space
        if answers.marks is not None and all(own.target is not None for own in answers.marks):
            each = [
                dense(space, own.target.reshape(own.live.size, *own.target.shape[own.live.ndim :]))
                for own in answers.marks
                if own.target is not None
            ]
            return np.where(
                np.concatenate([own.live.ravel() for own in answers.marks])[:, None], np.concatenate(each), np.nan
            )
        if self._source.by_position:
            return read_targets(space, [None] * len(answers.owners))
        if self._caller.predicts_labels:
            return read_targets(space, by_name(space, rows.labels))
        return self._source.read_targets(rows.labels)
