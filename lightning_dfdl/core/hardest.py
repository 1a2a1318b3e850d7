"""Choosing, for each row, the counterfactual that costs most, or the pair of a sweep that moves most the wrong way."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_dfdl.core.batch import RuleBatch
from lightning_dfdl.core.containers import has_rows, to_device, zipped
from lightning_dfdl.core.entry_costs import EntryCosts, summed
from lightning_dfdl.core.flat import at, flattened
from lightning_dfdl.core.pieces import Form
from lightning_dfdl.rules.predictions import Bools, Ints


@torch.no_grad()
def hardest(
    costs: EntryCosts, made: RuleBatch, tries: Sequence[Tensor], before: Tensor | None, sweeps: Bools
) -> RuleBatch:
    """Return the batch of each row's worst try, beside that of the input which it is compared with.

    ``tries`` and ``before`` are logits, and ``sweeps`` says which rules sweep a field.
    """
    first, second = (_worst_by_row if made.positions is None else _worst_by_position)(
        costs, made, tries, before, sweeps
    )
    batch, earlier = _assembled(made, second), None if made.before is None else _assembled(made, first)
    positions = made.positions and pairing(made, first.numpy(), second.numpy()).positions
    if positions is not None and made.recollate is not None:
        (after,), layout = positions.tries, positions.before
        layout = layout if earlier is None else layout.of_batch(layout.marks, earlier)
        positions = replace(positions, tries=[after.of_batch(after.marks, batch)], before=layout)
    cells = {name: to_device(own, second.device, tries[0].dtype) for name, own in made.cells.items()}
    cells = {name: torch.cat([own.gather(1, second[:, None]), own[:, -1:]], dim=1) for name, own in cells.items()}
    return replace(made, batch=batch, before=earlier, more=[], positions=positions, cells=cells)


def _worst_by_row(
    costs: EntryCosts, made: RuleBatch, tries: Sequence[Tensor], before: Tensor | None, sweeps: Bools
) -> tuple[Tensor, Tensor]:
    """Return each row's ``first`` and ``second``, as in ``pairing``. All of it runs on the device."""
    assert made.stretches is not None
    device, count, sweeping = tries[0].device, len(tries), sweeps[made.rules]
    stretches = to_device(made.stretches, device)
    first = torch.full((made.size,), count, device=device)
    chosen = (stretches >= 0).int().argmax(dim=1)
    others = replace(made, rows=made.rows[~sweeping], rules=made.rules[~sweeping], weights=made.weights[~sweeping])
    if ((made.stretches[others.rows] >= 0).sum(axis=1) > 1).any():
        by_try = []
        for number, logits in enumerate(tries):
            found = costs(logits, replace(others, cells={n: own[:, number:] for n, own in made.cells.items()}), before)
            by_try.append(summed(logits, [(others.rows[part.entries], part.costs) for part in found], made.size))
        chosen = torch.stack(by_try, dim=1).masked_fill(stretches < 0, -torch.inf).argmax(dim=1)
    if sweeping.any():
        table = costs.tables[Form.TREND]
        entries, pieces = table.select(made.rules[sweeping])
        rows = made.rows[sweeping][entries]
        every = (rows + made.size * np.arange(count)[:, None]).T.ravel()
        scores = costs.scores(costs.geometry.prepared(torch.cat(list(tries))), every, table, pieces.repeat(count))
        signs = to_device(table.factors[pieces], device, scores.dtype)[:, None]
        scores = costs.geometry.natural(scores)
        rising, room = signs * scores.reshape(-1, count), costs.tolerance(table, pieces.repeat(count), scores)
        falls = ((rising - room.reshape(-1, count))[:, :, None] - rising[:, None, :]).flatten(1)
        worst = falls.new_full((made.size, count * count), -torch.inf)
        worst.scatter_reduce_(0, to_device(rows, device)[:, None].expand_as(falls), falls, "amax")
        paired = ((stretches[:, :, None] == stretches[:, None, :]) & (stretches[:, :, None] >= 0)).triu(1)
        pair = worst.masked_fill(~paired.flatten(1), -torch.inf).argmax(dim=1)
        swept = to_device(np.bincount(rows, minlength=made.size) > 0, device)
        chosen, first = torch.where(swept, pair % count, chosen), torch.where(swept, pair // count, first)
    return first, chosen


def pairing(made: RuleBatch, first: Ints, second: Ints, kept: Bools | None = None) -> RuleBatch:
    """Return the entries, or the ``kept`` ones, with each row's ``second`` try beside its ``first``.

    One past the last try stands for ``made.before``. Where the rows differ in that, the grids are still to be set.
    """
    if kept is not None:
        made = replace(made, rows=made.rows[kept], rules=made.rules[kept], weights=made.weights[kept])
    if made.positions is None:
        return made
    layouts = [*made.positions.tries, made.positions.before]
    after, before = ([layouts[n].marks[row] for row, n in enumerate(side.tolist())] for side in (second, first))
    for row in np.flatnonzero(first < len(layouts) - 1):  # two points of a sweep
        masks = {n: mask & before[row].masks.get(n, False) for n, mask in after[row].masks.items()}
        after[row] = after[row]._replace(masks=masks)
    positions = replace(
        made.positions,
        tries=[replace(layouts[second[0]], marks=after)],
        before=replace(layouts[first[0]], marks=before),
    )
    return replace(made, positions=positions)


def _candidates(made: RuleBatch, sweeps: Bools) -> list[tuple[int, int, Bools]]:
    """Return each (first, second) that some row may train on, with those rows. ``sweeps`` says which rules sweep."""
    assert made.stretches is not None
    stretches, count = made.stretches, made.stretches.shape[1]
    sweeping = np.isin(np.arange(made.size), made.rows[sweeps[made.rules]])
    found = [(count, n, ~sweeping & (stretches[:, n] >= 0)) for n in range(count)]
    for first, second in combinations(range(count), 2) if sweeping.any() else ():
        together = (stretches[:, first] == stretches[:, second]) & (stretches[:, first] >= 0)
        found.append((first, second, sweeping & together))
    return [candidate for candidate in found if candidate[2].any()]


def _worst_by_position(
    costs: EntryCosts, made: RuleBatch, tries: Sequence[Tensor], before: Tensor | None, sweeps: Bools
) -> tuple[Tensor, Tensor]:
    """Return each row's ``first`` and ``second`` that cost most over its positions. This waits for the device."""
    options, sides = [(len(tries), 0, np.zeros(made.size, dtype=bool)), *_candidates(made, sweeps)], [*tries, before]
    by_option = []
    for first, second, rows in options:
        pair = pairing(made, np.full(made.size, first), np.full(made.size, second), rows[made.rows])
        flat, earlier = flattened(pair), sides[first]
        earlier = None if earlier is None else at(earlier, flat.before)
        owners = flat.owners[flat.made.rows]
        found = costs(at(tries[second], flat.after), flat.made, earlier)
        by_option.append(summed(tries[0], [(owners[part.entries], part.costs) for part in found], made.size))
    totals = np.where([rows for _, _, rows in options], torch.stack(by_option).cpu().numpy(), -np.inf)
    first_of, second_of = np.array([option[:2] for option in options])[totals.argmax(axis=0)].T
    return torch.from_numpy(first_of), torch.from_numpy(second_of)


def _assembled(made: RuleBatch, chosen: Tensor) -> Any:
    """Return the batch of each row's chosen try. Only tries of different shapes, and lists, wait for the device."""
    if made.recollate is not None:
        return made.recollate(chosen.tolist())

    def leaf(tries: list[Any]) -> Any:
        if not has_rows(tries[0], made.size):
            return tries[0]
        if isinstance(tries[0], Tensor):
            return torch.stack(tries)[chosen.to(tries[0].device), torch.arange(made.size, device=tries[0].device)]
        values = [tries[number][row] for row, number in enumerate(chosen.tolist())]
        return np.stack(values) if isinstance(tries[0], np.ndarray) else type(tries[0])(values)

    return zipped(leaf, [made.batch, *made.more, *([] if made.before is None else [made.before])])
