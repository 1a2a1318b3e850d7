"""Catching a step or a batch-transfer hook that flips or crops, after the positions that rules cover were marked."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_dfdl.core.containers import cloned, leaves
from lightning_dfdl.errors import SetupError
from lightning_dfdl.training.patching.probes import first_layers_input

_LEAST_LIKENESS = 0.2  # other colours, noise and blur leave far more, and a flip or a shift about none


def _edges(images: Tensor) -> Tensor:
    images = images.detach().float().cpu()
    return torch.cat([images.diff(dim=axis).flatten(1) for axis in range(2, images.ndim)], dim=1)


def watching_pixels(scores_of: Callable[[Any], Tensor], model: nn.Module) -> Callable[[Any], Tensor]:
    """Return ``scores_of``, which now refuses a model whose first layer sees the images' edges elsewhere."""

    def watched(batch: Any) -> Tensor:
        given = [leaf for leaf in leaves(cloned(batch)) if isinstance(leaf, Tensor) and leaf.ndim > 3]
        with first_layers_input(model) as seen:
            scores = scores_of(batch)
        alike = [_edges(images) for images in given if seen and images.shape == seen[0].shape]
        if alike and all(
            ((F.cosine_similarity(edges, _edges(seen[0])).abs() < _LEAST_LIKENESS) & edges.any(dim=1)).any()
            for edges in alike
        ):
            raise SetupError(
                "The step or a batch-transfer hook flips, shifts or crops the images, so rules and labels would be "
                "applied to the wrong pixels. Move that augmentation into the data set. If it is the model's own "
                "forward that transforms them, and its outputs are in place, pass forward=."
            )
        return scores

    return watched
