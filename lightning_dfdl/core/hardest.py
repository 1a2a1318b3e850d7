"""Choosing, for each row, the counterfactual that costs most, or the pair of a sweep that moves most the wrong way."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_dfdl.core.batch import RuleBatch
from lightning_dfdl.core.containers import has_rows, to_device, zipped
from lightning_dfdl.core.entry_costs import EntryCosts, summed
from lightning_dfdl.core.pieces import Form
from lightning_dfdl.rules.predictions import Bools


@torch.no_grad()
def choose(
    costs: EntryCosts, made: RuleBatch, tries: Sequence[Tensor], before: Tensor | None, sweeps: Bools
) -> tuple[Tensor, Tensor]:
    """Return each row's try and the input to compare it with, where ``len(tries)`` stands for ``made.before``.

    ``tries`` and ``before`` are (rows, width) logits, and ``sweeps`` says which rules sweep a field.
    """
    assert made.stretches is not None
    device, count, sweeping = tries[0].device, len(tries), sweeps[made.rules]
    stretches = to_device(made.stretches, device)
    first = torch.full((made.size,), count, device=device)
    chosen = (stretches >= 0).int().argmax(dim=1)
    others = replace(made, rows=made.rows[~sweeping], rules=made.rules[~sweeping], weights=made.weights[~sweeping])
    if ((made.stretches[others.rows] >= 0).sum(axis=1) > 1).any():
        by_try = [
            summed(
                logits, [(others.rows[part.entries], part.costs) for part in costs(logits, others, before)], made.size
            )
            for logits in tries
        ]
        chosen = torch.stack(by_try, dim=1).masked_fill(stretches < 0, -torch.inf).argmax(dim=1)
    if sweeping.any():
        table = costs.tables[Form.TREND]
        entries, pieces = table.select(made.rules[sweeping])
        rows = made.rows[sweeping][entries]
        every = (rows + made.size * np.arange(count)[:, None]).T.ravel()
        scores = costs.scores(costs.geometry.prepared(torch.cat(list(tries))), every, table, pieces.repeat(count))
        signs = to_device(table.factors[pieces], device, scores.dtype)[:, None]
        rising = signs * costs.geometry.natural(scores).reshape(-1, count)
        falls = (rising[:, :, None] - rising[:, None, :]).flatten(1)
        worst = falls.new_full((made.size, count * count), -torch.inf)
        worst.scatter_reduce_(0, to_device(rows, device)[:, None].expand_as(falls), falls, "amax")
        paired = ((stretches[:, :, None] == stretches[:, None, :]) & (stretches[:, :, None] >= 0)).triu(1)
        pair = worst.masked_fill(~paired.flatten(1), -torch.inf).argmax(dim=1)
        swept = to_device(np.bincount(rows, minlength=made.size) > 0, device)
        chosen, first = torch.where(swept, pair % count, chosen), torch.where(swept, pair // count, first)
    return chosen, first


def gathered(tries: Sequence[Tensor], chosen: Tensor) -> Tensor:
    """Return, for each row, that row of the chosen tensor."""
    chosen = chosen.to(tries[0].device)
    return torch.stack(list(tries))[chosen, torch.arange(len(chosen), device=chosen.device)]


def assembled(made: RuleBatch, chosen: Tensor) -> Any:
    """Return the batch of each row's chosen try. Only tries of different shapes, and lists, wait for the device."""
    if made.recollate is not None:
        return made.recollate(chosen.tolist())

    def leaf(tries: list[Any]) -> Any:
        if not has_rows(tries[0], made.size):
            return tries[0]
        if isinstance(tries[0], Tensor):
            return gathered(tries, chosen)
        values = [tries[number][row] for row, number in enumerate(chosen.tolist())]
        return np.stack(values) if isinstance(tries[0], np.ndarray) else type(tries[0])(values)

    return zipped(leaf, [made.batch, *made.more, *([] if made.before is None else [made.before])])
