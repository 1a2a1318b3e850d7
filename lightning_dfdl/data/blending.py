"""Collate functions that blend rows, as Mixup and CutMix do. A blend of two counterfactuals belongs to no rule."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_dfdl.core.containers import has_rows, leaves, shallow, zipped
from lightning_dfdl.data.samples import SampleFormat
from lightning_dfdl.errors import SetupError
from lightning_dfdl.frames.records import same

Collate = Callable[[list[Any]], Any]
_ROWS = 4
_CONTROLS = 50


def blends_rows(collate: Collate, samples: Sequence[Any], form: SampleFormat, trials: int) -> bool:
    """Return whether one row's label reaches other rows of the batch, in any of so many trials, and its inputs too.

    With all labels alike, a blend of them is the same whatever is drawn. So no random generator has to be reset.
    """

    def by_row(rows: list[Any]) -> list[Tensor]:
        found = leaves(collate([shallow(row) for row in rows]))
        return [leaf.cpu().float() for leaf in found if isinstance(leaf, Tensor) and has_rows(leaf, _ROWS)]

    def inputs_reach_others(own: Any, stranger: Any) -> bool:
        """Weights that balance a batch's labels are no blend. Both batches hold the same rows, and so pad alike."""
        pairs = (
            zip(by_row([stranger, own, own, own]), by_row([own, stranger, own, own]), strict=True)
            for _ in range(_CONTROLS)
        )
        return any(not _close(first[2:], second[2:]) for pair in pairs for first, second in pair)

    try:
        label = form.target(samples[0])
        unlike = next(sample for sample in samples if not same(form.target(sample), label))
        other, alike = form.target(unlike), [samples[0]] * _ROWS
        usual = by_row(alike)
        for _ in range(trials):
            runs = list(
                zip(usual, by_row(alike), by_row([form.with_target(samples[0], other), *alike[1:]]), strict=True)
            )
            steady = [(first, edited) for first, again, edited in runs if _close(first, again)]
            # A longer label pads the others, and that is no blend.
            if any(a.shape == b.shape and not _close(a[1:], b[1:]) for a, b in steady):
                # An augmentation that is applied now and then would do that to alike labels too.
                controls = [by_row(alike) for _ in range(_CONTROLS)]
                return inputs_reach_others(samples[0], form.with_target(unlike, label)) and any(
                    not _close(first[1:], edited[1:]) and all(_close(first, control[n]) for control in controls)
                    for n, (first, _, edited) in enumerate(runs)
                )
    except Exception:  # all labels are alike, they cannot be replaced, or the function wants another batch size
        return False
    return False


def _close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, atol=1e-5, equal_nan=True)


def collated_apart(collate: Collate, samples: Sequence[Any]) -> Any:
    """Return the batch without blending: each row is collated beside a copy of itself, which changes nothing."""

    def joined(pairs: list[Any]) -> Any:
        if not has_rows(pairs[0], 2):
            return pairs[0]
        if isinstance(pairs[0], Tensor | np.ndarray):
            return (torch.stack if isinstance(pairs[0], Tensor) else np.stack)([pair[0] for pair in pairs])
        return type(pairs[0])(pair[0] for pair in pairs)

    batches = [collate([shallow(sample), shallow(sample)]) for sample in samples]
    try:
        return zipped(joined, batches)
    except (RuntimeError, ValueError) as error:
        raise SetupError(
            "The loader's collate_fn blends rows, as Mixup does, so counterfactuals are collated one by one, and these "
            f"do not stack ({error}). Pad them to one length, or blend in training_step and pass forward=."
        ) from error
