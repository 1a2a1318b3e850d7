"""Choosing the batch size and the memory format by a short trial on the device."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_dfdl.smoothing.independence import differ, tolerances
from lightning_dfdl.smoothing.modules import Substitutes, is_compiled, replace, tensor_slots
from lightning_dfdl.smoothing.noise import BLOCK, Copies, NoisyCopies, Phase
from lightning_dfdl.smoothing.voting import BATCH_SIZE, Voter, out_of_memory

_SIZES = (25, 50, 100, 200, 500, 1000, 2000, 4000, 8000)
_CPU_IMAGES = 200  # beyond this, a convolution's activations tend to leave the cache
_SHARE = 0.04  # of a run's forward passes, the most that the search for a batch size may take
_LEAST_RUN = 10_000  # forward passes, below which no memory format is tried
_REPEATS = 3  # the first of them warms up
_GAIN = 0.95  # a change must bring the time down to this share


def _is_image(copies: Copies) -> bool:
    return isinstance(copies, NoisyCopies) and copies.x.ndim == 3


def first_batch_size(copies: Copies, device: torch.device) -> int:
    """Return the size from which the trial starts, and which a run too short for a trial keeps."""
    return _CPU_IMAGES if device.type == "cpu" and _is_image(copies) else BATCH_SIZE


class _ViewAsReshape(TorchFunctionMode):
    """Lets ``x.view(len(x), -1)`` copy, as ``reshape`` does, where channels-last strides allow no view."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **kwargs or {})
        except RuntimeError:
            if func is not Tensor.view or args[0].is_contiguous():
                raise
        return func(args[0].contiguous(), *args[1:], **kwargs or {})


def _to_channels_last(model: nn.Module) -> None:
    for store, key in tensor_slots(model):
        if store[key].ndim == 4:
            replace((store, key), store[key].detach().to(memory_format=torch.channels_last))


def _seconds_a_copy(voter: Voter, copies: Copies, size: int) -> float:
    """Time the real work, noise included. Counting waits for the device."""
    count, best = max(size, BLOCK), math.inf
    for _ in range(_REPEATS):
        began = time.perf_counter()
        voter.count(copies.batches(Phase.PROBE, 0, count, size), "example 0")
        best = min(best, time.perf_counter() - began)
    return best / count


def _try_channels_last(voter: Voter, copies: Copies) -> None:
    size = min(voter.batch_size, BLOCK if voter.device.type == "cpu" else 5 * BLOCK)
    batch = copies.sample(min(size, 8))
    expected, seconds = voter.seeded_logits(batch), _seconds_a_copy(voter, copies, size)
    with voter.running():
        weights = Substitutes(voter.model, _to_channels_last)
    for views in (nullcontext, _ViewAsReshape):

        @contextmanager
        def layout(views: Any = views) -> Iterator[None]:
            with weights.in_place(), views():
                yield

        voter.layout, voter.channels_last = layout, True
        try:
            same = not differ(expected, voter.seeded_logits(batch), tolerances(voter)[1])
            if same and _seconds_a_copy(voter, copies, size) < _GAIN * seconds:
                return
            break
        except Exception:  # the model ran in its own format, so it is this one that it cannot take
            continue
    voter.layout, voter.channels_last = nullcontext, False


def _climb(voter: Voter, copies: Copies, budget: float, largest: int) -> None:
    """Move to smaller sizes while that is faster, or else to larger ones."""
    start = voter.batch_size
    budget -= _REPEATS * max(start, BLOCK)
    if budget < _REPEATS * max(start // 2, BLOCK):
        return
    best = voter.fitting(lambda: _seconds_a_copy(voter, copies, voter.batch_size))
    larger = [size for size in _SIZES if start < size <= largest] if voter.batch_size == start else []
    smaller = [size for size in reversed(_SIZES) if size < voter.batch_size]
    for sizes in (smaller, larger) if voter.device.type == "cpu" else (larger, smaller):
        for size in sizes:
            if (budget := budget - _REPEATS * max(size, BLOCK)) < 0:
                return
            try:
                seconds = _seconds_a_copy(voter, copies, size)
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
                break
            if seconds > _GAIN * best:
                break
            voter.batch_size, best = size, seconds
        if voter.batch_size != start:
            return


def tune(voter: Voter, copies: Copies, passes: int, *, n: int, choose_batch_size: bool) -> None:
    """Set the voter's memory format, and its batch size if asked, for a run of about ``passes`` forward passes."""
    if is_compiled(voter.model):
        return  # each trial would be compiled anew
    with voter.randomness.seeded(0):  # how long the trial takes must not change what a random model draws later
        if passes >= _LEAST_RUN and any(store[key].ndim == 4 for store, key in tensor_slots(voter.model)):
            voter.fitting(lambda: _try_channels_last(voter, copies))
        if choose_batch_size:
            _climb(voter, copies, _SHARE * passes, min(n, BATCH_SIZE if voter.device.type == "cpu" else _SIZES[-1]))
