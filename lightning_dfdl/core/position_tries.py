"""Several tries a row, for outputs per position: the hardest one to train on, and whether each position holds."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from lightning_dfdl.core.batch import RuleBatch
from lightning_dfdl.core.entry_costs import EntryCosts, summed
from lightning_dfdl.core.hardest import assembled
from lightning_dfdl.core.positions import at, flattened
from lightning_dfdl.rules.predictions import Bools, Ints


def pairing(made: RuleBatch, first: Ints, second: Ints, kept: Bools | None = None) -> RuleBatch:
    """Return the entries, or the ``kept`` ones, with each row's ``second`` try beside its ``first``.

    One past the last try stands for ``made.before``. Where the rows differ in that, the grids are still to be set.
    """
    assert made.positions is not None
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
    kept = np.ones(len(made.rows), dtype=bool) if kept is None else kept
    return replace(
        made, rows=made.rows[kept], rules=made.rules[kept], weights=made.weights[kept], more=[], positions=positions
    )


def candidates(made: RuleBatch, sweeps: Bools) -> list[tuple[int, int, Bools]]:
    """Return each (first, second) that some row may train on, with those rows. ``sweeps`` says which rules sweep."""
    assert made.stretches is not None
    stretches, count = made.stretches, made.stretches.shape[1]
    sweeping = np.isin(np.arange(made.size), made.rows[sweeps[made.rules]])
    found = [(count, n, ~sweeping & (stretches[:, n] >= 0)) for n in range(count)]
    for first, second in combinations(range(count), 2) if sweeping.any() else ():
        together = (stretches[:, first] == stretches[:, second]) & (stretches[:, first] >= 0)
        found.append((first, second, sweeping & together))
    return [candidate for candidate in found if candidate[2].any()]


@torch.no_grad()
def worst_pairs(
    costs: EntryCosts, made: RuleBatch, tries: Sequence[Tensor], before: Tensor | None, sweeps: Bools
) -> tuple[Ints, Ints]:
    """Return each row's ``first`` and ``second`` that cost most over its positions. This waits for the device."""
    options, sides = [(len(tries), 0, np.zeros(made.size, dtype=bool)), *candidates(made, sweeps)], [*tries, before]
    by_option = []
    for first, second, rows in options:
        pair = pairing(made, np.full(made.size, first), np.full(made.size, second), rows[made.rows])
        assert pair.positions is not None
        flat, grid, earlier = flattened(pair), pair.positions.tries[0].grid, sides[first]
        earlier = None if earlier is None else at(earlier, flat.before, pair.positions.before.grid)
        owners = flat.owners[flat.made.rows]
        found = costs(at(tries[second], flat.after, grid), flat.made, earlier)
        by_option.append(summed(tries[0], [(owners[part.entries], part.costs) for part in found], made.size))
    totals = np.where([rows for _, _, rows in options], torch.stack(by_option).cpu().numpy(), -np.inf)
    first_of, second_of = np.array([option[:2] for option in options])[totals.argmax(axis=0)].T
    return first_of, second_of


def with_tries(made: RuleBatch, first: Ints, second: Ints) -> RuleBatch:
    """Return the batch of each row's ``second`` try, beside that of its ``first``."""
    pair, batch = pairing(made, first, second), assembled(made, torch.from_numpy(second))
    before = None if made.before is None else assembled(made, torch.from_numpy(first))
    positions = pair.positions
    assert positions is not None
    if made.recollate is not None:
        (after,), earlier = positions.tries, positions.before
        earlier = earlier if before is None else earlier.of_batch(earlier.marks, before)
        positions = replace(positions, tries=[after.of_batch(after.marks, batch)], before=earlier)
    return replace(pair, batch=batch, before=before, positions=positions)
