"""Checking, by how a model behaves, that each row of a batch is a vote of its own.

The bounds take the votes as independent draws of one function of the noisy copy. That function may be random, as
under dropout, if it draws afresh for each row.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor, nn

from lightning_dfdl.errors import SetupError
from lightning_dfdl.smoothing import statistics
from lightning_dfdl.smoothing.deletion import DeletedCopies
from lightning_dfdl.smoothing.modules import all_modules, is_compiled
from lightning_dfdl.smoothing.noise import Batch, Copies
from lightning_dfdl.smoothing.precision import is_coarse
from lightning_dfdl.smoothing.randomness import Draws
from lightning_dfdl.smoothing.scores import Output, magnitude
from lightning_dfdl.smoothing.voting import ONE_AT_A_TIME, Voter, out_of_memory

Scores = Mapping[Output, np.ndarray[Any, Any]]

_ROWS = 8
_PASSES = 16  # of a random model
_FALSE_ALARM = 1e-9
_REFUSAL = "The model's rows are not independent, so no certificate would hold: "
_SHARED_DRAW = (
    _REFUSAL + "it draws randomness once for a whole batch, as variational layers do. Draw for each row, "
    "or fix the draw, such as by using the mean weights. " + ONE_AT_A_TIME
)


def tolerances(voter: Voter) -> tuple[float, float]:
    """Return the relative change that rounding explains: in a batch of the same shape, and in any other."""
    if any(map(_quantises_by_batch, all_modules(voter.model))):
        return 0.15, 0.15
    return (2e-2, 1e-1) if is_coarse(voter.precision) else (1e-4, 1e-2)


def _quantises_by_batch(module: nn.Module) -> bool:
    """Dynamic quantisation rounds each layer's inputs to a grid that spans their batch."""
    if isinstance(module, torch.jit.ScriptModule):
        return any("_dynamic" in module._c._get_method(name).code for name in module._c._method_names())
    return "quantized.dynamic" in type(module).__module__


def _take(batch: Batch, rows: Sequence[int]) -> Batch:
    return torch.stack([batch[row] for row in rows]) if isinstance(batch, Tensor) else [batch[row] for row in rows]


def _join(first: Any, second: Any) -> Batch:
    return torch.cat([first, second]) if isinstance(first, Tensor) else [*first, *second]


def _unsquashed(scores: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """A saturated softmax hides any change, and its logarithm does not."""
    with np.errstate(invalid="ignore"):
        softmax = (scores >= 0).all() and np.allclose(scores.sum(axis=1), 1, rtol=0, atol=1e-5)
    return np.log(np.maximum(scores, 1e-30)) if softmax else scores


def differ(first: Scores, second: Scores, tolerance: float, rows: Any = slice(None), other: Any = slice(None)) -> bool:
    """Tell whether ``rows`` of the first differ from ``other`` rows of the second.

    One row alone does not count, since rounding may tip a choice inside the model.
    """
    for name, scores in first.items():
        if name not in second or scores.shape[1] != second[name].shape[1]:
            return True
        old, new = np.split(_unsquashed(np.concatenate([scores[rows], second[name][other]])), 2)
        same = np.isclose(new, old, rtol=tolerance, atol=tolerance * magnitude(old), equal_nan=True).all(axis=1)
        if (~same).sum() >= min(2, len(same)):
            return True
    return False


def check_independence(voter: Voter, copies: Copies, spare: int = 0) -> None:
    """Refuse a model that keeps state, mixes the rows of a batch, or shares its randomness among them.

    Args:
        voter: The model, at the batch size that will be used.
        copies: Of one example.
        spare: Forward passes that may be spent on a closer look at a random model.
    """
    size, (exact, loose) = min(_ROWS, voter.batch_size), tolerances(voter)
    batch, odd = copies.sample(size), slice(1, None, 2)
    mixed = _take(_join(batch, copies.strangers(size)), [row if row % 2 else size + row for row in range(size)])
    first, among_strangers, again = (voter.seeded_logits(rows) for rows in (batch, mixed, batch))
    if differ(first, again, exact):
        raise SetupError(
            _REFUSAL + "the same batch gives other scores the second time. Reset any state at the start of forward, "
            "and draw any randomness for each row, from torch's own generator."
        )
    if size == 1:
        return
    if differ(first, among_strangers, exact, odd, odd):
        raise SetupError(
            _REFUSAL + "a row's scores change with the other rows of its batch. Look for statistics of the batch, "
            "padding without a mask, or a wrong axis, as in softmax(dim=0) or batch_first=False. " + ONE_AT_A_TIME
        )
    if voter.randomness.used and _is_random(voter, batch, exact, spare):
        return
    reordered = list(range(size - 1, size // 4 - 1, -1))
    if differ(first, voter.seeded_logits(_take(batch, reordered)), loose, reordered):
        raise SetupError(
            _REFUSAL + "a row's scores change with its place in the batch, or with the batch's size. Look for a "
            "wrong axis, as in a positional encoding, or a seed that forward sets. " + ONE_AT_A_TIME
        )


def _is_random(voter: Voter, batch: Batch, tolerance: float, spare: int) -> bool:
    """Run one input many times, in several passes. Rows of one pass must be no more alike than rows of two."""
    size = min(voter.batch_size, max(32, spare // _PASSES))
    passes = [voter.seeded_logits(_take(batch, [0] * size), seed) for seed in range(1, _PASSES + 1)]
    random = False
    for name in passes[0]:
        scores = np.nan_to_num(_unsquashed(np.concatenate([one[name] for one in passes])), posinf=0, neginf=0)
        second, top = np.argsort(scores.mean(axis=0))[-2:]
        step = tolerance * magnitude(scores) or 1.0
        margins = (scores[:, top] - scores[:, second]).reshape(_PASSES, size) / step
        random |= bool((np.ptp(scores.reshape(_PASSES, size, -1), axis=0) > step).any())
        if np.ptp(margins, axis=0).max() > 1 and _passes_differ(margins):
            raise SetupError(_SHARED_DRAW)
    if random and not is_compiled(voter.model) and _shares_a_draw(voter, batch, tolerance):
        raise SetupError(_SHARED_DRAW)
    return random


def _shares_a_draw(voter: Voter, batch: Batch, tolerance: float) -> bool:
    """Find torch's draws that do not grow with the batch, and redraw only those. No share is too small for this."""
    whole, part = Draws(voter.randomness), Draws(voter.randomness)
    voter.seeded_logits(batch, watch=whole)
    voter.seeded_logits(batch[: (len(batch) + 1) // 2], watch=part)
    pairs = zip(whole.sizes, part.sizes, strict=True) if len(whole.sizes) == len(part.sizes) else ()
    if not (shared := {place for place, (first, second) in enumerate(pairs) if first == second}):
        return False
    first, *others = (voter.seeded_logits(batch, watch=Draws(voter.randomness, shared, seed)) for seed in range(1, 5))
    return any(differ(first, other, tolerance) for other in others)


def _passes_differ(margins: np.ndarray[Any, Any]) -> bool:
    """Test values of shape (passes, rows), in units of the rounding error, for a share that is common to a pass."""
    passes, size = margins.shape
    if np.ptp(margins, axis=1).max() <= 1:
        return True
    values = np.sort(margins, axis=None)
    if len(np.unique(values)) > 0.9 * len(values):  # Kruskal and Wallis's test
        ranks = margins.argsort(axis=None).argsort().reshape(margins.shape)
        statistic = size * passes * ranks.mean(axis=1).var() / ranks.var()
        return bool(special.chdtrc(passes - 1, statistic) < _FALSE_ALARM)
    median = values[len(values) // 2]
    sides = (margins > median + 1, margins < median - 1)
    return any(statistics.uneven(side.sum(axis=1), [size] * passes, _FALSE_ALARM) for side in sides)


def depends_on_width(voter: Voter, copies: Copies) -> bool:
    """Tell whether padding changes a model's scores. The width would then give away the length before deletion."""
    if not isinstance(copies, DeletedCopies) or not isinstance(copies.x, Tensor):
        return False
    drawn: Any = copies.sample(4 * _ROWS)
    lengths = (drawn != copies.deletion.padding).sum(dim=1).tolist()
    width = max(min(lengths), len(copies.x) // 2, 1)
    short = [row for row, length in enumerate(lengths) if length <= width][: min(_ROWS, voter.batch_size)]
    batch: Any = _take(drawn, short)
    whole = voter.seeded_logits(batch)
    try:
        return differ(whole, voter.seeded_logits(batch[:, :width]), tolerances(voter)[1])
    except (RuntimeError, ValueError, IndexError) as error:
        if out_of_memory(error):
            raise
        return True  # the model takes one width only


def refuse_widths(first: int, second: int) -> SetupError:
    """Return the error for two widths, where :func:`depends_on_width`."""
    return SetupError(
        f"The model's scores change with the amount of padding, and the examples have the widths {first} and {second}. "
        "It could tell an edited sequence by its width, so no certificate would hold. Pad all examples to one width, "
        "or mask the padding in the model. If its id is not 0, pass Deletion(p, padding=...)."
    )
