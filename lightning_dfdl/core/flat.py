"""A position is a row with an owner: tokens, time steps and pixels become rows here, and are then treated alike.

A batch with one answer a row passes through as it is. The masks stay on the host, so nothing waits for a device.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lightning_dfdl.core.batch import RuleBatch
from lightning_dfdl.core.containers import to_device
from lightning_dfdl.core.positions import LABELLED, Layout
from lightning_dfdl.rules.positions import Grid
from lightning_dfdl.rules.predictions import Ints
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.rules.targets import Targets, dense

VALUES_AT_ONCE = 1 << 20  # past that, a term is worked out chunk by chunk, and again in the backward pass
CHUNKS = 8
_NONE = np.zeros(0, dtype=np.int64)


class Flat(NamedTuple):
    """Some positions as the rows of a batch.

    Attributes:
        made: Their entries and targets.
        after: Their flat places in ``batch``.
        before: And in ``before``.
        owners: The rows that they belong to.
        places: Their flat places in those rows' samples.
    """

    made: RuleBatch
    after: Ints
    before: Ints
    owners: Ints
    places: Ints


def flattened(made: RuleBatch, owners: range | None = None, every: slice = slice(None)) -> Flat:
    """Turn each (row, rule, weight) entry into one entry for each position that it covers.

    ``owners`` picks some rows, and ``every`` some of each row's positions.
    """
    if made.positions is None:
        every_row = np.arange(made.size)
        return Flat(made, every_row, every_row, every_row, np.zeros(made.size, dtype=np.int64))
    layout, as_labels = made.positions.tries[0], made.positions.as_labels
    owners, size = range(made.size) if owners is None else owners, 0
    found, rows, rules, weights, targets = [], [_NONE], [_NONE], [np.zeros(0)], []
    for owner in owners:
        marks, entries = layout.marks[owner], np.flatnonzero(made.rows == owner)
        masks = [marks.of_rule(rule) for rule in made.rules[entries].tolist()]
        places = np.flatnonzero(np.any(masks, axis=0))[every] if masks else _NONE
        for entry, mask in zip(entries, masks, strict=True):
            covered, rule = np.flatnonzero(mask[places]), made.rules[entry]
            count = np.count_nonzero(marks.live if rule >= 0 and as_labels[rule] else mask)
            rows.append(covered + size)
            rules.append(np.full(len(covered), rule))
            weights.append(np.full(len(covered), made.weights[entry] / max(count, 1)))
        sources = places if marks.came_from is None else marks.came_from.ravel()[places]
        earlier = (side.placed(owner, sources) for side in (made.positions.before, made.positions.real))
        found.append((layout.placed(owner, places), *earlier, np.full(len(places), owner), places))
        if marks.target is not None:
            targets.append(marks.target.reshape(marks.live.size, *marks.target.shape[marks.live.ndim :])[places])
        size += len(places)
    after, before, real, *origins = map(np.concatenate, zip(*found, strict=True))
    flat = RuleBatch(None, size, np.concatenate(rows), np.concatenate(rules), np.concatenate(weights))
    if targets:
        flat.targets = np.concatenate(targets, dtype=np.int64 if targets[0].ndim == 1 else np.float64)
    if made.used is not None:
        flat.used = made.used[to_device(real, made.used.device)]
    return Flat(flat, after, before, *origins)


def on_real_rows(made: RuleBatch, rows: Ints | None = None, rules: Ints | None = None) -> RuleBatch:
    """Return entries on the real batch: these or, by default, each row's labelled positions."""
    if rows is None or rules is None:
        rows, rules = np.arange(made.size), np.full(made.size, LABELLED)
    positions = made.positions and replace(made.positions, tries=[made.positions.real], before=made.positions.real)
    entries = rows, rules, np.ones(len(rows))
    cells = {name: own[:, -1:] for name, own in made.cells.items()}
    return RuleBatch(None, made.size, *entries, made.real_labels, positions=positions, cells=cells, used=made.used)


def pooled(made: RuleBatch, space: OutputSpace) -> RuleBatch:
    """Return a batch without its positions, in which a row's target is the mean of theirs."""
    assert made.positions is not None

    def means(layout: Layout) -> Targets:
        rows = [dense(space, marks.target[marks.live]) for marks in layout.marks if marks.target is not None]
        return np.array([row.sum(axis=0) / len(row) if len(row) else np.full(row.shape[1], np.nan) for row in rows])

    return replace(made, positions=None, targets=means(made.positions.before), real_targets=means(made.positions.real))


def at(values: Tensor, places: Ints, grid: Grid | None = None) -> Tensor:
    """Return (places, width) of (rows, *positions, width) values. Of a map coarser than ``grid``, the nearest."""
    if grid is not None and (sizes := values.shape[1:-1]) != grid:
        row, *axes = np.unravel_index(places, (len(values), *grid))
        nearest = [axis * size // whole for axis, size, whole in zip(axes, sizes, grid, strict=True)]
        places = np.asarray(np.ravel_multi_index([row, *nearest], values.shape[:-1]))
    return values.reshape(-1, values.shape[-1]).index_select(0, to_device(places, values.device))


def on_counterfactuals(made: RuleBatch, which: int) -> RuleBatch:
    """Return one entry for each row of ``made.batch``, which covers its ``LABELLED`` or its ``KEPT`` positions."""
    return replace(made, rows=np.arange(made.size), rules=np.full(made.size, which), weights=np.ones(made.size))


def added_up(term: Callable[..., Tensor], made: RuleBatch, after: Tensor, before: Tensor | None = None) -> Tensor:
    """Return ``term(flat batch, its rows of after, and of before)``. A large batch is summed chunk by chunk."""
    if made.positions is None:
        return term(made, after, before)
    grid, earlier_grid = made.positions.tries[0].grid, made.positions.before.grid
    chunks = CHUNKS if made.size * math.prod(grid) * after.shape[-1] > VALUES_AT_ONCE else 1
    count, parts = math.ceil(made.size / chunks), math.ceil(chunks / made.size)  # rows a chunk, and chunks a row

    def of_chunk(start: int, part: int, later: Tensor, earlier: Tensor | None) -> Tensor:
        flat = flattened(made, range(start, start + len(later)), slice(part, None, parts))
        if earlier is not None:
            earlier = at(earlier, flat.before - start * math.prod(earlier_grid), earlier_grid)
        return term(flat.made, at(later, flat.after - start * math.prod(grid), grid), earlier)

    sides = after.split(count), [None] * made.size if before is None else before.split(count)
    jobs = [
        partial(of_chunk, start, part, later, earlier)
        for start, later, earlier in zip(range(0, made.size, count), *sides, strict=False)
        for part in range(parts)
    ]
    if chunks > 1 and torch.is_grad_enabled():
        jobs = [partial(checkpoint, job, use_reentrant=False, preserve_rng_state=False) for job in jobs]
    return torch.stack([job() for job in jobs]).sum(dim=0)
