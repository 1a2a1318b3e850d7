"""Marking, for each sample of a batch and for its counterfactuals, the positions that each rule covers."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_dfdl.core.positions import KEPT, Layout, Marks
from lightning_dfdl.data.locating import arrays_in, first_axis, located
from lightning_dfdl.data.position_targets import TargetReader, grid_of, labelled, moved, numbers_of
from lightning_dfdl.data.samples import SampleFormat
from lightning_dfdl.drawing.maker import Counterfactual
from lightning_dfdl.errors import RuleError, SetupError
from lightning_dfdl.frames.records import as_array, same
from lightning_dfdl.rules.generators import DrawFrom, InsertWord
from lightning_dfdl.rules.positions import (
    Grid,
    Standing,
    attention_mask,
    pair_stands_by_position,
    picked_by,
    standing_by_position,
)
from lightning_dfdl.rules.predictions import Bools, Ints
from lightning_dfdl.rules.rule import only_paired
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.rules.targets import Targets, dense


class Marked(NamedTuple):
    """A sample with its marks. ``marks.masks`` holds every rule that its record matches, where that rule stands."""

    sample: Any
    marks: Marks
    place: str


class Marker:
    """Reads samples that have one label a position, or whose positions a rule's ``where`` shows."""

    def __init__(self, rules: RuleSet, form: SampleFormat) -> None:
        self.standing_at: Standing | None = None  # where hints vote
        self._rules, self._compiled, self._form = rules, rules.compiled, form
        self._space, self._read = rules.compiled.space, TargetReader(rules.compiled.space)

    def _numbers(self, sample: Any) -> Any:
        values = numbers_of(self._space, self._form.target(sample))
        return None if values is None or not values.ndim else values

    def _targets(self, samples: Sequence[Any]) -> list[Any]:
        arrays = [self._numbers(sample) for sample in samples]
        return [None] * len(arrays) if any(values is None for values in arrays) else self._read(arrays)

    def _grid(self, inputs: Any, target: Any, place: str) -> Grid:
        if target is not None:
            return grid_of(target)
        if not self._compiled.placed:
            raise SetupError(f"The target of {place} is not one label a position, as those of other rows are.")
        mask = picked_by(self._rules[min(self._compiled.placed)], inputs, None, place)
        return mask.shape[1:] if mask.ndim > 1 and mask.shape[0] == 1 else mask.shape

    def _marked(self, sample: Any, target: Any, matched: Iterable[int], place: str, *, known: bool = True) -> Marked:
        inputs = self._form.inputs(sample)
        grid = self._grid(inputs, target, place)
        attended = attention_mask(inputs, sample)
        attended = attended if attended is not None and attended.shape == grid else np.ones(grid, dtype=bool)
        live = attended if target is None or not known else attended & labelled(target, len(grid))
        masks = {n: picked_by(self._rules[n], inputs, grid, place) & self._reach(n, attended, live) for n in matched}
        return Marked(
            sample, Marks(live, target, standing_by_position(self._compiled, masks, place, self.standing_at)), place
        )

    def _reach(self, number: int, attended: Bools, live: Bools) -> Bools:
        """A ``where`` may pick a position without a label, such as the last word of a masked prompt."""
        return attended if number in self._compiled.placed and not self._compiled.paired[number] else live

    def of_rows(self, samples: Sequence[Any], matched: Sequence[Iterable[int]], places: Sequence[str]) -> list[Marked]:
        """Mark real rows, given the rules that each matches."""
        rows = zip(samples, self._targets(samples), matched, places, strict=True)
        return [self._marked(*row) for row in rows]

    def witnesses(self, sample_of: Callable[[int], Any], rows: Ints, numbers: Ints) -> Targets:
        """Return, for each (row, rule) match, the label of one covered position. A row's are not independent."""
        space, rng = self._space, np.random.default_rng(0)
        found = np.full((len(rows), space.width), np.nan)
        distinct, owners = np.unique(rows, return_inverse=True)
        for row, matches in zip(
            distinct.tolist(), np.split(np.argsort(owners), np.cumsum(np.bincount(owners))), strict=False
        ):
            ((_, marks, _),) = self.of_rows([sample_of(row)], [numbers[matches].tolist()], [f"training row {row}"])
            for match in matches:
                if marks.target is not None and len(labels := marks.target[marks.masks[numbers[match]] & marks.live]):
                    found[match] = dense(space, labels[rng.integers(len(labels), size=1)])[0]
        return found

    def with_target(self, row: Marked, sample: Any, made: Counterfactual, number: int) -> Any:
        """Return a counterfactual's sample with a target that fits it, or refuse it."""
        old, grid, rule = self._numbers(row.sample), row.marks.live.shape, self._rules[number]
        if made.target is not None or old is None:
            return sample
        axis = first_axis([old.shape], [grid]) or 0
        axes, was_list = range(axis, axis + len(grid)), isinstance(self._form.target(row.sample), list)
        if made.positions is not None:
            came_from = self._came_from(row, made, number)
            fill = old.dtype.type(0)  # a label that any loss accepts. Nothing trains on it
            new = np.moveaxis(
                moved(np.moveaxis(old, axes, range(len(grid))), came_from, grid, fill), range(len(grid)), axes
            )
        elif self._is_from_a_pool(made, number):
            new_grid = _grid_like(self._form.inputs(row.sample), grid, self._form.inputs(sample))
            new = np.zeros((*old.shape[:axis], *new_grid, *old.shape[axis + len(grid) :]), dtype=old.dtype)
        elif self._has_moved(row, sample, number):
            raise RuleError(
                f"The counterfactual of rule {rule.name!r} moves the positions of {row.place}, so the row's target no "
                "longer fits. Let its generator return Edited(record, target), or Edited(record, positions=...)."
            )
        else:
            return sample
        if isinstance(first := next(iter(self._form.target(row.sample)), None), str):
            return self._form.with_target(sample, [self._space.atoms[n] if n >= 0 else first for n in new.tolist()])
        return self._form.with_target(sample, new.tolist() if was_list else new)

    def keeps_labels(self, made: Counterfactual, number: int) -> bool:
        """Return whether each position of a counterfactual without a target has the label of one of its row's."""
        return not self._is_from_a_pool(made, number) and (
            made.positions is None or as_array(made.positions).min() >= 0
        )

    def _is_from_a_pool(self, made: Counterfactual, number: int) -> bool:
        generator = self._rules[number].counterfactual
        return made.resampled or isinstance(generator, DrawFrom)

    def _has_moved(self, row: Marked, sample: Any, number: int) -> bool:
        old, new = self._form.inputs(row.sample), self._form.inputs(sample)
        return (
            isinstance(self._rules[number].counterfactual, InsertWord)
            or [values.shape for values in arrays_in(old)] != [values.shape for values in arrays_in(new)]
            or (isinstance(old, list) and len(old) != len(new))
            or not same(attention_mask(old, row.sample), attention_mask(new, sample))
        )

    def _came_from(self, row: Marked, made: Counterfactual, number: int) -> Ints:
        came_from, live = as_array(made.positions), row.marks.live
        whole = came_from.dtype.kind in "iu" and came_from.ndim == live.ndim and came_from.size
        if not (whole and came_from.min() >= -1 and came_from.max() < live.size):
            raise RuleError(
                f"The generator of rule {self._rules[number].name!r} returned positions= that do not fit {row.place}, "
                f"of shape {live.shape}. Give, in the new record's shape, whole numbers from -1 to {live.size - 1}."
            )
        return np.asarray(came_from, dtype=np.int64)

    def of_counterfactual(
        self, row: Marked, sample: Any, made: Counterfactual, number: int, matched: Iterable[int]
    ) -> Marked:
        """Mark the sample of a rule's counterfactual, given the rules that it matches."""
        rule, place = self._rules[number], f"the counterfactual of {row.place}"
        known = made.target is not None or not (made.positions is not None or self._is_from_a_pool(made, number))
        marks = self._marked(sample, self._targets([sample, row.sample])[0], matched, place, known=known).marks
        grid, old = marks.live.shape, row.marks
        came_from = None if made.positions is None else self._came_from(row, made, number)
        if came_from is not None and came_from.shape != grid:
            raise RuleError(
                f"The generator of rule {rule.name!r} returned positions= of shape {came_from.shape}, and {place} has "
                f"positions of shape {grid}. Give one number for each of them."
            )

        def carried(values: Any, fill: Any) -> Any:
            return values if came_from is None else moved(values, came_from, old.live.shape, fill)

        masks = dict(marks.masks)
        if came_from is not None and made.target is None:
            masks = {n: mask & self._reach(n, marks.live, carried(old.live, True)) for n, mask in masks.items()}
        if not self._compiled.paired[number]:
            if made.target is not None and not made.resampled:
                masks[KEPT] = marks.live & ~np.any([~marks.live, *masks.values()], axis=0)
            return Marked(sample, Marks(marks.live, marks.target, masks), place)
        if came_from is None and (
            self._is_from_a_pool(made, number)
            or self._has_moved(row, sample, number)
            or not same(marks.target, old.target)
        ):
            raise RuleError(
                f"Rule {rule.name!r} compares a row with its counterfactual position by position, and that of "
                f"{row.place} has other positions. Give a generator that returns Edited(record, positions=...)."
            )
        earlier = {n: carried(mask, False) for n, mask in old.masks.items()}
        covered = picked_by(rule, self._form.inputs(row.sample), old.live.shape, row.place)
        own = carried(covered, False) if only_paired(rule) else masks.get(number, False)
        own = own & marks.live & carried(old.live, False)
        masks[number] = pair_stands_by_position(self._compiled, number, own, earlier, masks, place)
        target = None if old.target is None else carried(old.target, -1 if old.target.dtype.kind == "i" else np.nan)
        return Marked(sample, Marks(marks.live, target, masks, came_from), place)

    def layout(self, batch: Any, rows: Sequence[Marked]) -> Layout:
        """Return where these samples lie in their collated batch."""
        targets, inputs = ([read(row.sample) for row in rows] for read in (self._numbers, self._form.inputs))
        return located(batch, [row.marks for row in rows], targets, inputs)

    def relabelled(self, row: Marked, number: int, label: int) -> Any:
        """For ``mix``: return the sample with one label at the positions that a rule covers."""
        old, given = self._numbers(row.sample), self._form.target(row.sample)
        if old is None or not self._space.single or old.size != row.marks.live.size:
            raise SetupError(
                f"mix can write only one label a position, and rule {self._rules[number].name!r} needs more. Let its "
                "generator return Edited(record, target), or use mix=0 with DomainFaithfulCallback."
            )
        covered = row.marks.of_rule(number) & row.marks.live.ravel()
        new: Any = np.where(covered.reshape(old.shape), label, old).astype(old.dtype)
        if isinstance(given, list):
            new = [self._space.atoms[n] for n in new.tolist()] if isinstance(given[0], str) else new.tolist()
        return self._form.with_target(row.sample, new)


def _grid_like(old: Any, grid: Grid, new: Any) -> Grid:
    """Return the positions of new inputs, from the axes on which the old ones show theirs."""
    for first, second in zip(arrays_in(old), arrays_in(new), strict=False):
        if (axis := first_axis([first.shape], [grid])) is not None:
            return tuple(second.shape[axis : axis + len(grid)])
    return grid
