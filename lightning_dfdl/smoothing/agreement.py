"""Making sure that all ranks certify one model on one data set."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from lightning_dfdl.errors import DFDLWarning, SetupError
from lightning_dfdl.smoothing import fingerprints
from lightning_dfdl.smoothing.modules import Substitutes, replace, tensor_slots
from lightning_dfdl.smoothing.ranks import Ranks


def disagreement(what: str) -> SetupError:
    """Return the error for ranks that were not given the same thing."""
    return SetupError(
        f"The ranks disagree on the {what}. Call certify with the same arguments on each, "
        "seed any random split, and leave random transforms out."
    )


def check_views(views: list[Mapping[str, Any]]) -> None:
    """Ranks that each shuffled the data in their own way would certify some examples twice, and some never."""
    for what, first in views[0].items():
        if any(view[what] != first for view in views):
            raise disagreement(what)


@contextmanager
def first_ranks_weights(model: nn.Module, ranks: Ranks) -> Iterator[None]:
    """Lend rank 0's weights, which are the checkpoint's. After a DDP fit, BatchNorm's statistics differ by rank."""
    if ranks.size == 1:
        yield
        return
    slots = tensor_slots(model)
    views = ranks.together(lambda: [(store[key].shape, fingerprints.digest([store[key]])) for store, key in slots])
    check_views([{"model": [shape for shape, _ in view]} for view in views])
    unequal = [slot for slot, *seen in zip(slots, *views, strict=True) if len(set(seen)) > 1]
    if not unequal:
        yield
        return
    if any(isinstance(store[key], nn.Parameter) for store, key in unequal):
        warnings.warn(
            "The ranks hold different weights, and the certificates speak of rank 0's. Load one checkpoint on each.",
            DFDLWarning,
            stacklevel=2,
        )
    firsts = ranks.gather([store[key].detach().cpu() for store, key in unequal if ranks.rank == 0])[0]

    def lend(_: nn.Module) -> None:
        for (store, key), values in zip(unequal, firsts, strict=True):
            replace((store, key), values.to(store[key].device))

    with Substitutes(model, lend).in_place():
        yield
