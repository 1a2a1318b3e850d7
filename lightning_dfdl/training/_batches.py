"""The collate function that builds counterfactuals beside the user's batch, in the loader's workers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_dfdl.errors import SetupError
from lightning_dfdl.rules._counterfactuals import NO_RULE, RowRandom
from lightning_dfdl.rules._outputs import Floats, Ints
from lightning_dfdl.training._isolation import own_randomness
from lightning_dfdl.training._mixing import drawn_target
from lightning_dfdl.training._samples import check_order, shallow
from lightning_dfdl.training._sources import Source

_BATCHES_CHECKED = 20


class Row(NamedTuple):
    """A sample with its place. ``origin`` tells the ranks and workers of a stream apart."""

    number: int
    sample: Any
    origin: int = 0


@dataclass
class Facts:
    """What is known of each row of a batch. It stays in NumPy, so that reading it never waits for a device."""

    drawn: Ints
    rules: Ints  # as drawn, but NO_RULE where the counterfactual was dropped
    matches: list[list[int]]
    targets: Floats | None = None
    mixed_targets: Floats | None = None  # of the user's batch, once mix has replaced some rows
    real_rows: int = 0  # those after them are a DistributedSampler's padding


class Packed(NamedTuple):
    """What crosses from a worker. A NamedTuple, so that ``pin_memory`` reaches both batches."""

    batch: Any
    counterfactual: Any
    facts: Facts


class BatchMaker:
    """Collates the user's batch, and a full-size counterfactual one in which unreached rows stand as they are."""

    def __init__(
        self, source: Source, collate: Callable[[list[Any]], Any], seed: int, *, mix: float, carry: bool
    ) -> None:
        self.source, self._collate, self._mix, self._carry = source, collate, mix, carry
        self._training = source.split == "training"
        self._random, self._mix_random = RowRandom(seed, 1 + self._training), RowRandom(seed, 3)
        self._reach = source.counterfactuals.reach(source.index) if mix and source.index is not None else None
        self._batches = 0
        self.epoch = torch.zeros((), dtype=torch.int64)  # moved to shared memory when there are workers

    def __call__(self, rows: Sequence[Row]) -> Packed:
        samples = [row.sample for row in rows]
        checking = self._carry and self._batches < _BATCHES_CHECKED
        self._batches += 1
        with own_randomness():
            made, facts = self._counterfactuals(rows)
            labels = self._labels(samples) if checking or (self._carry and self._training) else []
            if self._carry and self._training:
                facts.targets = self.source.rules._space.read_targets(labels)
            counterfactual = self._collate_made(samples, made) if self._carry else None
            if checking:
                check_order(counterfactual, labels)
            if self._mix:
                self._mix_in(samples, rows, made, facts)
                if self._carry:
                    facts.mixed_targets = self.source.rules._space.read_targets(self._labels(samples))
        return Packed(self._collate(samples), counterfactual, facts)

    def _labels(self, samples: list[Any]) -> list[Any]:
        return [self.source.samples.target(sample) for sample in samples]

    def _counterfactuals(self, rows: Sequence[Row]) -> tuple[list[Any], Facts]:
        source, drawing, epoch = self.source, self.source.counterfactuals, int(self.epoch)
        made, drawn, matches = [], [], []
        for row, sample, origin in rows:
            rng, record = self._random.at(epoch, row, origin), source.record(row, sample)
            matched = source.matches(row, record)
            rule = drawing.draw(matched, rng)
            new = None if rule == NO_RULE else drawing.make(rule, record, rng, f"{source.split} row {row}")
            made.append(None if new is None else source.samples.with_counterfactual(sample, new))
            drawn.append(rule)
            matches.append(matched)
        kept = [NO_RULE if new is None else rule for rule, new in zip(drawn, made, strict=True)]
        return made, Facts(np.array(drawn), np.array(kept), [] if self._training else matches)

    def _mix_in(self, samples: list[Any], rows: Sequence[Row], made: list[Any], facts: Facts) -> None:
        """Only rows that a rule reaches can be replaced, so each is replaced more often the fewer they are."""
        rules, form, epoch = self.source.rules, self.source.samples, int(self.epoch)
        reach = float(np.mean(facts.drawn != NO_RULE)) if self._reach is None else self._reach
        for place in np.flatnonzero(facts.rules != NO_RULE).tolist():
            rng = self._mix_random.at(epoch, rows[place].number, rows[place].origin)
            if rng.random() * reach < self._mix:
                label = drawn_target(rules[facts.rules[place]], rules._space, form.target(samples[place]), rng)
                samples[place] = form.with_target(made[place], label)

    def _collate_made(self, samples: list[Any], made: list[Any]) -> Any:
        try:
            return self._collate([shallow(old if new is None else new) for old, new in zip(samples, made, strict=True)])
        except Exception as error:
            self._collate(samples)  # if the user's own batch fails too, that is the error to show
            raise SetupError(
                f"The loader's collate_fn failed on counterfactuals: {type(error).__name__}: {error}. "
                "A generator, or encode=, must return inputs of the same form as a sample's."
            ) from error
