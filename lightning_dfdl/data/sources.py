"""One split of the user's data as rules see it: its records, which rules they match, and what can be resampled."""

import warnings
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import zip_longest
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import IterableDataset

from lightning_dfdl.core.balance import one_way_rules
from lightning_dfdl.core.containers import leaves
from lightning_dfdl.core.isolation import own_randomness
from lightning_dfdl.data.marking import Marker
from lightning_dfdl.data.pool_use import held_back
from lightning_dfdl.data.position_targets import per_position
from lightning_dfdl.data.samples import SampleFormat
from lightning_dfdl.data.units import check_units
from lightning_dfdl.drawing.choosing import Chooser, Pool
from lightning_dfdl.drawing.hints import WithHints
from lightning_dfdl.drawing.index import RowIndex, parts_of
from lightning_dfdl.drawing.maker import Counterfactual, Maker, Tries
from lightning_dfdl.drawing.probing import check_edits, named
from lightning_dfdl.errors import DFDLError, DFDLWarning, SetupError, log
from lightning_dfdl.frames import Frame
from lightning_dfdl.frames.frame import Matrix
from lightning_dfdl.frames.records import as_array, checksum, copied, same
from lightning_dfdl.predicting.predictors import encoded_rows
from lightning_dfdl.reporting.terminal import progress_bar
from lightning_dfdl.rules.binding import named_rows
from lightning_dfdl.rules.predictions import Bools, Ints
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.rules.targets import Targets, minus_one_is_a_label, read_targets

PLAIN_LOOP = "Or add the rules in your own step or loop, with RuleLoader and RuleLoss."
NOT_BY_NUMBER = (
    "Rules read rows by their number, so the data set has to take 0 to len - 1, and the sampler to yield those. "
    f"Wrap it in an IterableDataset that follows the sampler. {PLAIN_LOOP}"
)
_ROWS_WORTH_A_BAR = 5_000
_READS_TO_BE_SURE = 16
_ROWS_AT_ONCE, _BYTES_AT_ONCE, _ROWS_PROBED = 2048, 2**25, 256


def index_rows(rules: RuleSet, parts: Iterable[tuple[Ints, Frame]], count: int, split: str, progress: bool) -> RowIndex:
    """Match every row once. Reading a row may draw random numbers, which must not move the user's streams."""

    def tracked() -> Iterator[tuple[Ints, Frame]]:
        with progress_bar(enabled=progress and count >= _ROWS_WORTH_A_BAR) as bar:
            task = bar.add_task(f"Matching rules to {split} rows", total=count)
            for rows, frame in parts:
                yield rows, frame
                bar.advance(task, len(rows))

    with own_randomness():
        return RowIndex(rules, tracked(), count, split)


def _spread(count: int, most: int) -> range:
    return range(0, count, max(count // most, 1))


class Unlabelled:
    """A pool of records without labels."""

    def __init__(self, rules: RuleSet, records: Any, progress: bool) -> None:
        self._frame = frame = rules.compiled.conditions.frame(records)
        self.pool = Pool(index_rows(rules, parts_of(rules, frame), len(frame), "unlabelled", progress), self._read)

    def _read(self, row: int) -> tuple[Any, None]:
        return self._frame.record(row), None


class Source:
    """A data set with its index. A stream, or ``None`` for ready batches, has none, and is matched as it passes.

    A row that is no longer what was indexed, as after a random transform, is matched anew.

    Attributes:
        records: The raw rows, if they were given.
        reads_rows: Whether drawing has to know which rules each row matches.
        by_position: Whether there is one answer a token, time step or pixel, as a ``where`` or the targets show.
    """

    def __init__(
        self,
        rules: RuleSet,
        dataset: Any,
        split: str,
        samples: SampleFormat,
        records: Any = None,
        unlabelled: Unlabelled | None = None,
        *,
        progress: bool = True,
    ) -> None:
        self.rules, self.dataset, self.split, self.samples = rules, dataset, split, samples
        self.records = None if records is None else rules.compiled.conditions.frame(records)
        self.measuring, self._first = split != "training", self.records
        self._unlabelled, self._progress = unlabelled, progress
        self._stream = dataset is None or isinstance(dataset, IterableDataset)
        self.index: RowIndex | None = None
        self._checksums = array("I")
        self._check_records()
        self.by_position = bool(rules.compiled.placed)
        self.notice(list(self._some_samples(8).values()))
        self._index()
        self._witnesses = self._question_records()

    def notice(self, samples: Sequence[Any]) -> None:
        """See whether some samples have one label a position."""
        self.by_position |= per_position(self.rules.compiled.space, [self.samples.target(s) for s in samples])

    def _index(self) -> None:
        pools = [self._unlabelled.pool] if self._unlabelled else []
        if not self._stream:
            self._checksums = array("I")
            parts = self._parts() if self.records is None else parts_of(self.rules, self.records)
            self.index = index_rows(self.rules, parts, len(self.dataset), self.split, self._progress)
            pools.insert(0, Pool(self.index, self._resampled, fixed=self.records is not None))
        compiled = self.rules.compiled
        if self.measuring or not compiled.hints.any():
            self.chooser = Chooser(self.rules, pools, measuring=self.measuring)
        else:
            self.chooser = WithHints(self.rules, pools, None if self._stream else self.labels_for)
            if self._progress and (silence := self.chooser.silence()):
                _warn(silence)
        if self._unlabelled and self.index is not None:
            self._use_pool(held_back(self.chooser, self.index, self._unlabelled.pool.index))
        self.maker, chooser = Maker(self.chooser), self.chooser
        local = chooser.draws_hints or bool((chooser.drawable & chooser.needs_match).any())
        self.reads_rows = self.measuring or compiled.ranked or local or bool(one_way_rules(self.rules).any())

    def _use_pool(self, widened: Bools) -> None:
        self.chooser.needs_match &= ~widened
        if widened.any() and self._progress:
            names = named([self.rules[rule_index].name for rule_index in np.flatnonzero(widened).tolist()])
            log.info("Few training rows match %s, so every row may draw an unlabelled one that does.", names)

    def labels_of(self, rows: Ints) -> Targets:
        """Return some rows' labels, without moving the user's random streams."""
        with own_randomness():
            samples = (self._sample(row) for row in rows.tolist())
            return self.read_targets([None if sample is None else self.samples.target(sample) for sample in samples])

    def labels_for(self, rows: Ints, numbers: Ints) -> tuple[Targets, Ints]:
        """Return labels that bear on some (row, rule) matches, and each match's place among them."""
        if self.by_position:
            with own_randomness():
                return Marker(self.rules, self.samples).witnesses(self._sample, rows, numbers), np.arange(len(rows))
        distinct, places = np.unique(rows, return_inverse=True)
        return self.labels_of(distinct), places

    def hint_verdicts(self) -> pd.DataFrame | None:
        """Return what the labels said of each hint, if there are hints."""
        return self.chooser.to_frame() if isinstance(self.chooser, WithHints) else None

    def _parts(self) -> Iterator[tuple[Ints, Frame]]:
        """Yield the samples' inputs as records, in parts that stay small even where they are images."""
        records, size = dict[int, Any](), 0
        for row in range(count := len(self.dataset)):
            sample = self._sample(row)
            record = None if sample is None else self.samples.inputs(sample)
            self._checksums.append(checksum(record))
            if sample is not None:
                records[row], size = (
                    record,
                    size + len(self.rules) + sum(getattr(leaf, "nbytes", 0) for leaf in leaves(record)),
                )
            if records and (row == count - 1 or len(records) == _ROWS_AT_ONCE or size > _BYTES_AT_ONCE):
                yield np.array(list(records)), self._frame(list(records.values()))
                records, size = {}, 0

    def _frame(self, records: Any) -> Frame:
        """Return inputs as a frame. All are read as the first ones were, since a batch may not show a column's type."""
        records = _as_table(records) if isinstance(records, list) else records
        if self._first is None or self._stream:
            frame = self.rules.compiled.conditions.frame(records)
            self._first = frame.take(np.arange(0))
            return frame
        return self._first.with_records(records) if isinstance(records, list) else Matrix(records, self._first.door)

    def frame_of(self, rows: Ints, samples: Iterable[Any], inputs: Any = None) -> Frame:
        """Return what rules see of some rows, given their samples or their stacked inputs."""
        if self.records is not None:
            return self.records.take(rows)
        return self._frame(list(map(self.samples.inputs, samples)) if inputs is None else inputs)

    def standing(self, rows: Ints, frame: Frame) -> Bools:
        """Return (rows, rules): the rules that each row matches, but for those that yield on it."""
        if self.index is not None and self.records is not None:
            return self.index.of_rows(rows)
        quick = isinstance(frame, Matrix) and self.maker.edits_columns  # matching is quicker than checking
        if self.index is not None and rows.max() < len(self.index) and not quick:
            records = zip(rows.tolist(), frame.records(), strict=True)
            if all(self._checksums[row] == checksum(record) for row, record in records):
                return self.index.of_rows(rows)
        return self.maker.standing(frame, named_rows(self.split, rows))

    def _sample(self, row: int) -> Any:
        try:
            return self.dataset[row]
        except (TypeError, KeyError) as error:
            if row or isinstance(error, DFDLError):
                raise
            raise SetupError(f"dataset[0] raised {type(error).__name__}: {error}. {NOT_BY_NUMBER}") from error

    def _some_samples(self, most: int) -> dict[int, Any]:
        with own_randomness():
            found = (
                {} if self._stream or not most else {row: self._sample(row) for row in _spread(len(self.dataset), most)}
            )
        return {row: sample for row, sample in found.items() if sample is not None}

    def _spot_checksums(self) -> dict[int, int]:
        """Return the checksums of some rows' inputs. Reading them may draw random numbers."""
        samples = {row: self._sample(row) for row in _spread(len(self.dataset), 16)}
        return {row: checksum(self.samples.inputs(sample)) for row, sample in samples.items() if sample is not None}

    def _changed(self, known: Callable[[int], int | None]) -> bool:
        """Return whether some rows differ from their known checksums, and not for a random transform such as a flip."""
        with own_randomness():
            differs = any(known(row) not in (found, None) for row, found in self._spot_checksums().items())
        return differs and not self.transforms_at_random()

    def transforms_at_random(self) -> bool:
        """Return whether some rows' inputs differ from one reading to the next."""
        with own_randomness():
            first = self._spot_checksums()
            return any(self._spot_checksums() != first for _ in range(_READS_TO_BE_SURE))

    def _check_records(self) -> None:
        if self.records is None:
            return
        if self._stream:
            raise SetupError(
                "records= goes by row number, and an IterableDataset or a loader of ready batches has none. "
                "Keep the raw record in each sample, and pick it with inputs=(getter, setter)."
            )
        if len(self.records) != len(self.dataset):
            raise SetupError(
                f"There are {len(self.records):,} {self.split} records for {len(self.dataset):,} samples. "
                "Give one record per sample, in the data set's order, after any split or filter."
            )

    def _question_records(self) -> dict[int, int]:
        """Warn if ``encode`` shows that the records are other rows than the samples, as after a new random split."""
        if self.records is None:
            return {}
        if self.samples.encodes and (samples := self._some_samples(8)):
            with own_randomness():
                made = [
                    Counterfactual(None, inputs) for inputs in self.encoded(self.records.take(np.array(list(samples))))
                ]
                again = list(map(self.samples.with_counterfactual, samples.values(), made))
            inputs = self.samples.inputs
            if (
                sum(_alike(inputs(new), inputs(old)) for new, old in zip(again, samples.values(), strict=True))
                < len(again) / 2
            ):
                _warn(
                    f"encode(record) differs from the {self.split} sample of the same row, so rules may be applied to "
                    "the wrong rows, or counterfactuals be unlike real ones. Unless the data set transforms at random, "
                    "make encode scale and shape a record as it does, give records= in its order, and seed any split."
                )
        with own_randomness():
            return self._spot_checksums()

    def refresh(self) -> bool:
        """Before a pass: follow a data set that has grown or has new rows. Return whether it was indexed anew."""
        if self.index is None:
            return False
        self._check_records()
        if self.records is not None:
            if self._changed(self._witnesses.get):
                with own_randomness():
                    self._witnesses = self._spot_checksums()
                _warn(
                    f"The {self.split} data set holds other inputs than before, and records= is the same, so rules may "
                    "be applied to the wrong rows. For another fold or split, wrap the data anew with its own records."
                )
            return False
        if len(self.dataset) != len(self.index) or self._changed(self._checksums.__getitem__):
            vars(self).pop("labels_are_names", None)
            self._index()
            return True
        return False

    def serves(self, dataset: Any) -> bool:
        """Return whether the index may still hold. With ``records=`` it outlives a data set that is built anew."""
        if self.index is None or isinstance(dataset, IterableDataset):
            return dataset is self.dataset
        return len(dataset) == len(self.index) and (dataset is self.dataset or self.records is not None)

    def record(self, row: int, sample: Any = None) -> Any:
        """Return what rules see of a row."""
        if self.records is not None:
            return self.records.record(row)
        return self.samples.inputs(self.dataset[row] if sample is None else sample)

    def matches(self, row: int, record: Any) -> list[int]:
        """Return the rules that one row matches, but for those that yield on it."""
        rows = np.array([row])
        frame = self._frame([record]) if self.records is None else self.records.take(rows)
        return list(np.flatnonzero(self.standing(rows, frame)[0]).tolist())

    def _resampled(self, row: int) -> tuple[Any, ...]:
        if (sample := self.dataset[row] if row < len(self.dataset) else None) is None:
            return None, None
        target = self.samples.target(sample) if self.by_position else None
        return self.record(row, sample), self.samples.inputs(sample), target

    def encoded(self, frame: Frame) -> Any:
        """Return the model inputs of new rows. ``encode_batch`` runs once."""
        form = self.samples
        if form.encode_batch is not None:
            return encoded_rows(form.encode_batch, frame)
        return frame.records() if form.encode is None else [form.encode(copied(own)) for own in frame.records()]

    def counterfactuals(self, tries: Tries) -> list[Counterfactual]:
        """Return each of them as a sample takes it."""
        by_batch = self.samples.encode_batch is not None
        records = tries.frame.records() if self.by_position or not by_batch else [None] * len(tries.frame)
        made = [own or Counterfactual(record) for own, record in zip_longest(tries.given, records)]
        if by_batch and (raw := [place for place, new in enumerate(made) if new.inputs is None]):
            for place, inputs in zip(raw, self.encoded(tries.frame.take(np.array(raw))), strict=True):
                made[place] = made[place]._replace(inputs=inputs)
        return made

    @cached_property
    def labels_are_names(self) -> bool | None:
        """Whether -1 is a label here, and no mark for the lack of one. A stream has to show that batch by batch."""
        space = self.rules.compiled.space
        if "-1" not in space.atom_ids or self._stream:
            return None if self._stream else False
        with own_randomness():
            samples = map(self._sample, range(len(self.dataset)))
            targets = [self.samples.target(sample) for sample in samples if sample is not None]
        return minus_one_is_a_label(space, targets)

    def read_targets(self, labels: Any) -> Targets:
        """Return some of its samples' labels in one form."""
        return read_targets(self.rules.compiled.space, labels, named=self.labels_are_names)

    def check_for_training(self) -> None:
        """Refuse a rule that a stream can never serve. Warn of those that no row draws, and of bins in other units."""
        maker, idle = self.chooser, []
        for number, rule in enumerate(self.rules):
            if maker.excused(number):
                continue
            if self.index is None and not maker.possible[number] and number not in maker.riders:
                raise SetupError(
                    f"Rule {rule.name!r} resamples, and an IterableDataset cannot be resampled. "
                    "Give the rule a counterfactual generator, or pass matching records as unlabelled=."
                )
            unmatched = self.index is not None and maker.needs_match[number] and not self.index.support[number]
            if unmatched or not (maker.possible[number] or number in maker.riders):
                idle.append(rule.name)
        if idle:
            _warn(
                f"No training row reaches {named(idle)}, so the model will learn nothing from that. Check `when`, or "
                "give a counterfactual generator, or pass unlabelled= and applies_to='all'."
            )
        if self.index is None and isinstance(maker, WithHints):
            _warn(
                "A stream's labels cannot be read ahead, so every hint is trained on, wrong or not. Try them first "
                "with `dfdl rules check --data`, or use a DataLoader over a data set that has row numbers."
            )
        if self.index is not None and self.samples.encodes:
            samples = self._some_samples(_ROWS_PROBED if self.records is None else 0)
            rows = np.array(list(samples) if self.records is None else _spread(len(self.index), _ROWS_PROBED))
            with own_randomness():
                for doubt in check_edits(
                    self.maker, self.frame_of(rows, samples.values()), named_rows(self.split, rows), self.encoded
                ):
                    _warn(doubt)
        if self.rules.compiled.space.regression and (samples := self._some_samples(16 if self.by_position else 256)):
            labels = [self.samples.target(sample) for sample in samples.values()]
            if self.by_position:
                labels = [value for label in labels for value in np.ravel(as_array(label)).tolist() if value != -100]
            check_units(self.rules, self.read_targets(labels))


def _as_table(records: list[Any]) -> Any:
    """Return rows of numbers as one (rows, fields) array or tensor, and any other records as they are."""
    first: Any = records[0] if records else None
    tensors = isinstance(first, torch.Tensor) and not first.is_sparse and first.dtype != torch.bfloat16
    numeric = tensors or (isinstance(first, np.ndarray) and first.dtype.kind in "biuf")
    if not (
        numeric and first.ndim == 1 and all(type(own) is type(first) and own.shape == first.shape for own in records)
    ):
        return records
    return torch.stack(records) if tensors else np.stack(records)


def _alike(first: Any, second: Any) -> bool:
    """A transformer's single rows and its batches may differ in the last bit."""
    if hasattr(first, "shape") and getattr(second, "shape", None) == first.shape and "float" in str(first.dtype):
        return bool(np.allclose(first.tolist(), second.tolist(), rtol=1e-4, atol=1e-6, equal_nan=True))
    return same(first, second)


def _warn(message: str) -> None:
    warnings.warn(message, DFDLWarning, stacklevel=3)
