"""Scores per token, time step or pixel. Each position is guarded as a row of its own."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightning_dfdl.errors import RuleError, SetupError
from lightning_dfdl.rules import Rule
from lightning_dfdl.rules.positions import Grid, attention_mask, picked_by
from lightning_dfdl.rules.predictions import Bools
from lightning_dfdl.rules.space import OutputSpace


def row_of(inputs: Any, row: int) -> Any:
    """Return one row of a list, an array or a dict of columns."""
    return {name: values[row] for name, values in inputs.items()} if isinstance(inputs, Mapping) else inputs[row]


def label_axis_of(
    shape: Grid, space: OutputSpace, placed: Sequence[Rule], inputs: Any, stated: int | None
) -> int | None:
    """Return which axis of some scores holds the labels, or ``None`` if none does, as with one score a position.

    ``placed`` are the musts that have a ``where``, whose masks show the positions' shape.
    """
    if len(shape) < 3 and not (placed and len(shape) == 2 and space.fits(1)):
        if placed:
            raise SetupError(
                f"The must {placed[0].name!r} picks positions with `where`, and the scores have shape {shape}. "
                "Give scores for each position, as (rows, *positions, labels) or (rows, labels, *positions)."
            )
        return 1 if len(shape) == 2 else None
    grids: dict[int | None, Grid] = {1: shape[2:], -1: shape[1:-1]} if len(shape) > 2 else {}
    grids = {axis: grid for axis, grid in grids.items() if space.fits(shape[axis or 0]) and stated in (None, axis)}
    if (placed and space.fits(1) and stated is None and 1 not in (shape[1], shape[-1])) or len(shape) == 2:
        grids[None] = shape[1:]
    if len(grids) > 1 and placed and shape[0] and inputs is not None:
        grids = {axis: grid for axis, grid in grids.items() if _fits(placed[0], row_of(inputs, 0), grid)} or grids
    if len(grids) > 1:
        raise SetupError(f"In scores of shape {shape}, several axes could hold the labels. Pass label_axis=1 or -1.")
    if not grids:
        raise SetupError(
            f"The scores have shape {shape}, and `labels` names {len(space.labels)}. "
            "Give (rows, *positions, labels) or (rows, labels, *positions)."
        )
    return next(iter(grids))


def _fits(rule: Rule, inputs: Any, grid: Grid) -> bool:
    try:
        picked_by(rule, inputs, grid, "row 0")
    except RuleError:
        return False
    return True


def by_position(rules: Sequence[Rule], matches: Bools, inputs: Any, grid: Grid) -> Bools:
    """Spread (rows, rules) matches to (rows x positions, rules), within the positions that each ``where`` picks."""
    if not grid:
        return matches
    table = np.repeat(matches[:, None], np.prod(grid), axis=1)
    for place, rule in enumerate(rules):
        for row in np.flatnonzero(matches[:, place]).tolist() if rule.where is not None else ():
            if inputs is None:
                raise SetupError(f"The `where` of rule {rule.name!r} reads the model's inputs. Pass inputs=.")
            table[row, :, place] = picked_by(rule, row_of(inputs, row), grid, f"row {row}").ravel()
    return table.reshape(table.shape[0] * table.shape[1], len(rules))


def padding_of(inputs: Any, rows: int, grid: Grid) -> Bools | None:
    """Return which of the (rows x positions) are padding, if the inputs have an ``attention_mask``."""
    if not grid or inputs is None or not rows:
        return None
    if (count := len(next(iter(inputs.values())) if isinstance(inputs, Mapping) else inputs)) != rows:
        raise SetupError(f"There are {count} inputs for {rows} rows of scores. Give one for each row.")
    masks = [attention_mask(row_of(inputs, row)) for row in range(rows)]
    attended = [mask for mask in masks if mask is not None and mask.shape == grid]
    return ~np.stack(attended).ravel() if len(attended) == rows else None
