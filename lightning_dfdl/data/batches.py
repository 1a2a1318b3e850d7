"""The collate function that builds counterfactuals beside the user's batch, in the loader's workers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset, default_collate

from lightning_dfdl.core.batch import RuleBatch
from lightning_dfdl.core.containers import cloned, has_rows, leaves, shallow, to_device
from lightning_dfdl.core.isolation import own_randomness
from lightning_dfdl.data.ahead import Ahead, Edits
from lightning_dfdl.data.blending import Collate, blends_rows, collated_apart
from lightning_dfdl.data.drawing import Drawn, Row, Unfetched, draw, keys_of
from lightning_dfdl.data.marking import Marker
from lightning_dfdl.data.mixing import drawn_target
from lightning_dfdl.data.position_batches import MarkedBatch
from lightning_dfdl.data.samples import check_order
from lightning_dfdl.data.sources import Source
from lightning_dfdl.drawing.choosing import NO_RULE
from lightning_dfdl.drawing.maker import Tries
from lightning_dfdl.errors import DataError, DFDLError, SetupError, described
from lightning_dfdl.rules.draws import Draws
from lightning_dfdl.rules.predictions import Floats, Ints

_BATCHES_CHECKED, _CHECKED_AGAIN_AFTER = 20, 64
_BATCHES_NOTICED = 4  # those in which a stream may show that it has one label a position


@dataclass
class Notes:
    """What the main process learns of a batch beside its counterfactuals."""

    drawn: Drawn | None = None
    problem: str | None = None  # why there are no counterfactuals, where that may not stop the run
    samples: list[list[Any]] | None = None  # of each try, where their batches differ in shape
    apart: bool = False
    real_rows: int = 0  # those after them are a DistributedSampler's padding


class Prepared(NamedTuple):
    """What crosses from a worker. A NamedTuple, so that ``pin_memory`` reaches every batch."""

    batch: Any
    made: RuleBatch | None
    notes: Notes


@dataclass(frozen=True)
class Settings:
    """How one split's batches are made. Without ``carry`` only ``mix`` is applied and nothing goes beside them."""

    seed: int = 0
    mix: float = 0.0
    hardest: int = 1
    carry: bool = True
    lenient: bool = False


class BatchMaker:
    """Collates the user's batch, and full-size counterfactual ones in which unreached rows stand as they are."""

    def __init__(self, source: Source, collate: Collate, settings: Settings) -> None:
        self.source, self.collate, self._settings = source, collate, settings
        self._marker, self.ahead = Marker(source.rules, source.samples), Ahead()
        self.restart()
        self._wants_before = bool(source.rules.compiled.compares.any()) and not source.measuring
        self._batches, self._blends = 0, False
        self.epoch, self.odds = torch.zeros((), dtype=torch.int64), torch.ones(len(source.rules), dtype=torch.float64)

    def restart(self) -> None:
        """Take up the source's index."""
        source, settings = self.source, self._settings
        self._quick = not settings.mix and source.maker.edits_columns and source.samples.encode is None
        self._reach = source.chooser.reach(source.index) if settings.mix and source.index is not None else None

    def start(self, epoch: int, odds: Floats | None) -> None:
        """Begin a pass, in which each rule is drawn with these odds."""
        if self.source.refresh():
            self.restart()
        self.ahead.expect([])
        self.epoch.fill_(epoch)
        self.odds.copy_(torch.from_numpy(np.ones(1) if odds is None else odds))

    def prepare_for_workers(self) -> None:
        """Let workers see each new epoch and its odds, and find out here what each would read all the targets for."""
        self.epoch.share_memory_()
        self.odds.share_memory_()
        if not (self.source.measuring or self.source.by_position):
            _ = self.source.labels_are_names

    def __call__(self, rows: Sequence[Row]) -> Prepared:
        self._batches += 1
        try:
            if self.source.index is None and self._batches <= _BATCHES_NOTICED:
                self.source.notice([row.sample for row in rows if row.sample is not None])
            if rows and self.collate is default_collate and (prepared := self._stacked(rows)):
                return prepared
            rows = list(rows)
            present = [row for row in rows if row.sample is not None]
            with own_randomness():
                made, notes, mixed = self._sample_by_sample(present) if present else (None, Notes(), {})
        except Exception as error:
            if not self._settings.lenient:
                raise
            made, notes, mixed = None, Notes(problem=described(error)), {}
        samples = [row.sample for row in rows]
        if mixed:
            replaced = {id(present[place]): sample for place, sample in mixed.items()}
            samples = [replaced.get(id(row), row.sample) for row in rows]
        return Prepared(self.collate(samples), made, notes)

    def _draws(self, keys: Ints, stream: int) -> Draws:
        return Draws.of_rows(keys, self._settings.seed, stream, int(self.epoch))

    def _draw(self, numbers: Ints, keys: Ints, samples: Sequence[Any], inputs: Tensor | None) -> tuple[Drawn, Tries]:
        source, draws = self.source, self._draws(keys, 2 - self.source.measuring)
        frame, odds, tries = source.frame_of(numbers, samples, inputs), self.odds.numpy(), self._settings.hardest
        return draw(source, numbers, frame, draws, odds, tries, lambda row: source.samples.target(samples[row]))

    def _edits(self, numbers: Ints, keys: Ints, inputs: Tensor) -> Edits:
        source, (drawn, made) = self.source, self._draw(numbers, keys, (), inputs)
        tries = inputs.repeat(drawn.stretches.shape[1], *[1] * (inputs.ndim - 1))
        if len(made.rows) and source.samples.encodes:
            with own_randomness():
                tries[torch.from_numpy(made.places)] = source.samples.like_inputs(inputs, source.encoded(made.frame))
        elif len(made.rows):
            tries[torch.from_numpy(made.places)] = to_device(made.frame.native(), inputs.device)
        return Edits(drawn, inputs, tries.unflatten(0, (-1, len(inputs))))

    @property
    def works_ahead(self) -> bool:
        """Whether rows can be edited before they are fetched."""
        return self._quick and self.collate is default_collate and type(self.source.dataset) is TensorDataset

    def _edits_ahead(self, numbers: Ints) -> Edits:
        inputs = self.source.samples.inputs(self.source.dataset.tensors)
        return self._edits(numbers, numbers, inputs.index_select(0, torch.from_numpy(numbers).to(inputs.device)))

    def _stacked(self, rows: Sequence[Row]) -> Prepared | None:
        """The quick way: edit the collated inputs, and touch no single sample."""
        source, form, first = self.source, self.source.samples, rows[0].sample
        if not self._quick or source.by_position or first is None or not form.reads_batches(first):
            return None
        if isinstance(rows, Unfetched):
            batch, numbers = rows.collated(), tuple(rows.numbers)
        else:
            batch, numbers = default_collate([row.sample for row in rows]), tuple(row.number for row in rows)
        inputs = form.inputs(batch)
        if not (isinstance(inputs, Tensor) and form.encodes if source.records is not None else _is_table(inputs)):
            self._quick = False
            return None
        edits = self.ahead.take(numbers, self._edits_ahead, len(source.rules))
        if edits is None or not torch.equal(edits.inputs, inputs):  # the user may have written into the data set
            edits = self._edits(np.array(numbers), keys_of(rows), inputs)
        drawn, batches = edits.drawn, [form.with_inputs(cloned(batch, inputs), part.clone()) for part in edits.tries]
        targets = form.target(batch)
        labels = targets.cpu().numpy() if _is_plain(targets) else [form.target(row.sample) for row in rows]
        before = cloned(batch) if self._wants_before else None
        return Prepared(batch, self._rule_batch(drawn, batches, before, labels), Notes(drawn))

    def _rule_batch(self, drawn: Drawn, batches: list[Any], before: Any, labels: Any) -> RuleBatch:
        size, rows, riders = len(drawn.rules), drawn.kept, self.source.chooser.riders
        rules = drawn.rules[rows]
        if riders:
            carrying, riding = np.nonzero(np.ones((size, len(riders))) if drawn.riding is None else drawn.riding)
            rows, rules = np.append(rows, carrying), np.append(rules, np.array(riders)[riding])
        targets = None
        with suppress(*[DataError] * self.source.measuring):  # only the closing table reads a validation's labels
            targets = None if self.source.by_position else self.source.read_targets(labels)
        weights = np.ones(len(rows))
        if drawn.weights is not None:
            weights[: len(drawn.kept)] = drawn.weights[drawn.kept]
        made = RuleBatch(batches[0], size, rows, rules, weights, targets, before, batches[1:], drawn.stretches)
        made.matches, made.cells = drawn.matches, drawn.cells
        return made

    def _tries(self, rows: Sequence[Row]) -> tuple[Drawn, list[list[Any]], list[list[Any]]]:
        """Return what was drawn, and each try's counterfactuals and samples."""
        samples = [row.sample for row in rows]
        drawn, tries = self._draw(np.array([row.number for row in rows]), keys_of(rows), samples, None)
        made: list[Any] = [None] * drawn.stretches.size
        edited = samples * drawn.stretches.shape[1]
        for place, new in zip(tries.places.tolist(), self.source.counterfactuals(tries), strict=True):
            made[place], edited[place] = new, self.source.samples.with_counterfactual(edited[place], new)
        spans = [slice(start, start + len(rows)) for start in range(0, len(edited), len(rows))]
        return drawn, [made[span] for span in spans], [edited[span] for span in spans]

    def _sample_by_sample(self, rows: Sequence[Row]) -> tuple[RuleBatch | None, Notes, dict[int, Any]]:
        form, samples = self.source.samples, [row.sample for row in rows]
        drawn, new, tries = self._tries(rows)
        marked = MarkedBatch(self.source, self._marker, rows, drawn, new, tries) if self.source.by_position else None
        mixed = self._mixed(rows, drawn, new[0], tries[0], marked) if self._settings.mix else {}
        if not self._settings.carry:
            return None, Notes(drawn), mixed
        labels = [form.target(sample) for sample in samples]
        checking = self._batches <= _BATCHES_CHECKED or self._batches % _CHECKED_AGAIN_AFTER == 0
        if checking and self.collate is not default_collate and not self._blends:
            check_order(self._collated(tries[0], samples), [form.target(sample) for sample in tries[0]])
            self._blends = blends_rows(self.collate, samples, form, trials=24 if self._batches == 1 else 2)
        batches = [self._collated(own, samples) for own in tries]
        before = self._collated(samples, samples) if self._wants_before else None
        made, notes = self._rule_batch(drawn, batches, before, labels), Notes(drawn, apart=self._blends)
        real = [mixed.get(place, sample) for place, sample in enumerate(samples)]
        made.real = self._collated(real, samples) if self._blends else None
        if marked is not None:
            marked.add_to(made, mixed, lambda own: self._collated(own, samples))
        elif mixed:
            made.real_targets = self.source.read_targets([form.target(sample) for sample in real])
        if made.more and not _stackable([*batches, *([] if before is None else [before])], len(rows)):
            notes.samples = [*tries, samples]
        return made, notes, mixed

    def _mixed(
        self, rows: Sequence[Row], drawn: Drawn, new: list[Any], made: list[Any], marked: MarkedBatch | None
    ) -> dict[int, Any]:
        """Only rows that a rule reaches can be replaced, so each is replaced more often the fewer they are."""
        source, form, mixed = self.source, self.source.samples, {}
        reach = float(np.mean(drawn.rules != NO_RULE)) if self._reach is None else self._reach
        draws = self._draws(keys_of(rows), 3)
        for place in np.flatnonzero(drawn.stretches[:, 0] >= 0).tolist():
            rng = draws.generator(place)
            if not rng.random() * reach < self._settings.mix:
                continue
            if marked is not None:
                mixed[place] = marked.mixed(place, rng)
            elif new[place].target is not None:
                mixed[place] = made[place]
            else:
                old = form.target(rows[place].sample)
                label = drawn_target(source.rules, drawn.rules[place], old, rng, named=bool(source.labels_are_names))
                mixed[place] = form.with_target(made[place], label)
        return mixed

    def _collated(self, samples: list[Any], real: list[Any]) -> Any:
        try:
            return collated_apart(self.collate, samples) if self._blends else self.collate(list(map(shallow, samples)))
        except DFDLError:
            raise
        except Exception as error:
            self.collate(real)  # if the user's own batch fails too, that is the error to show
            raise SetupError(
                f"The loader's collate_fn failed on counterfactuals: {type(error).__name__}: {error}. "
                "A generator, or encode=, must return inputs of the same form as a sample's."
            ) from error

    def recollating(self, notes: Notes) -> Callable[[list[int]], Any] | None:
        """In the main process: return a function from each row's try to their batch, if the notes hold the samples."""
        tries = notes.samples

        def recollate(chosen: list[int]) -> Any:
            assert tries is not None
            samples = [shallow(tries[number][row]) for row, number in enumerate(chosen)]
            with own_randomness():
                return collated_apart(self.collate, samples) if notes.apart else self.collate(samples)

        return None if tries is None else recollate


def _is_plain(values: Any) -> bool:
    return (
        isinstance(values, Tensor) and values.dtype not in (torch.bfloat16, torch.float16) and not values.requires_grad
    )


def _is_table(inputs: Any) -> bool:
    return _is_plain(inputs) and inputs.ndim == 2 and not inputs.is_sparse


def _stackable(batches: list[Any], rows: int) -> bool:
    """Return whether a batch can be put together row by row from these. Any other leaf has to be a plain setting."""
    found = [leaves(batch) for batch in batches]
    return len(set(map(len, found))) == 1 and all(
        all(has_rows(leaf, rows) and getattr(leaf, "shape", None) == getattr(same[0], "shape", None) for leaf in same)
        or all(isinstance(leaf, str | int | float | None) for leaf in same)
        for same in zip(*found, strict=True)
    )
