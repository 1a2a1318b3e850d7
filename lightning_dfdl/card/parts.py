"""The parts of an input that vary independently within a class, and a knowledge network that reads them one by one.

A network that sees the whole input at once is fooled by the same noise as the main predictor. Evidence from
independent parts adds up, and where the parts are alike, as the letters of a word are, each teaches the others' reader.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import linalg
from torch import Tensor, nn

_MOST_FEATURES, _ROWS, _MOST_PARTS = 4096, 4096, 16
_WIDTH, _SUMMARY = 256, 64
_ALIGNED = 0.9  # the share of the features' ties that must agree, for parts to count as equal slices of an axis


class Parts(NamedTuple):
    """A split of the flattened input.

    Attributes:
        features: Each part's indices.
        mean: Each feature's mean.
        variance: Each feature's variance under noise.
    """

    features: list[Tensor]
    mean: Tensor
    variance: Tensor


def find_parts(batches: Iterable[Any], sigma: float) -> Parts | None:
    """Cluster the features by how they vary together within a class. ``None`` if they are too many, or none do."""
    seen: list[tuple[Tensor, Tensor]] = []
    for x, y, *_ in batches:
        if x[0].numel() > _MOST_FEATURES:
            return None
        seen.append((x.detach().cpu().float(), y.cpu().long()))
        if sum(len(labels) for _, labels in seen) >= _ROWS:
            break
    inputs, labels = (torch.cat(column) for column in zip(*seen, strict=True))
    flat = inputs.reshape(len(inputs), -1)
    residuals = flat.clone()
    for label in labels.unique():
        residuals[labels == label] -= flat[labels == label].mean(dim=0)
    residuals[:, residuals.std(dim=0) < 1e-3 * sigma] = 0  # no more than rounding
    ties = torch.atleast_2d(residuals.T.corrcoef()).nan_to_num().square().fill_diagonal_(0).numpy()
    if ties.any(axis=0).sum() < 4:
        return None
    part = _as_slices(_clusters(ties), ties.sum(axis=0), inputs.shape[1:])
    features = [torch.from_numpy(np.flatnonzero(part == one)) for one in np.unique(part)]
    return Parts(features, flat.mean(dim=0), flat.var(dim=0) + sigma**2)


def _clusters(ties: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Spectral clustering, into as many parts as there are eigenvalues above the widest gap."""
    count, degrees = len(ties), ties.sum(axis=0)
    scale = (degrees + 0.1 * degrees.mean()) ** -0.5  # so that a few weakly tied features make no part of their own
    largest = [max(count - _MOST_PARTS - 1, 0), count - 1]
    values, vectors = linalg.eigh(scale[:, None] * ties * scale, subset_by_index=largest)
    vectors = vectors[:, -(2 + np.diff(values)[::-1][1:].argmax()) :]
    typical = linalg.qr(vectors.T, mode="r", pivoting=True)[1][: vectors.shape[1]]  # one feature of each part
    return np.asarray((vectors @ linalg.polar(vectors[typical].T)[0]).argmax(axis=1))


def _as_slices(part: np.ndarray[Any, Any], weights: np.ndarray[Any, Any], shape: Sequence[int]) -> np.ndarray[Any, Any]:
    """Return equal slices of one axis where the parts are nearly those. A blank border belongs to no part by itself."""
    count = part.max() + 1
    for size, place in zip(shape, np.indices(shape).reshape(len(shape), -1), strict=True):
        slices, overlap = place * count // size, np.zeros((count, count))
        np.add.at(overlap, (slices, part), weights)
        if size % count == 0 and overlap.max(axis=1).sum() >= _ALIGNED * weights.sum():
            return np.asarray(slices)
    return part


class PartsNetwork(nn.Module):
    """An MLP sums up each part, and a linear layer reads the summaries. Parts of one size share their MLP."""

    order: Tensor
    mean: Tensor
    spread: Tensor

    def __init__(self, parts: Parts, outputs: int) -> None:
        super().__init__()
        self.sizes, order = [len(features) for features in parts.features], torch.cat(parts.features)
        mean, variance = parts.mean[order], parts.variance[order]
        if len(set(self.sizes)) == 1:
            mean, variance = (
                one.view(len(self.sizes), -1).mean(dim=0).repeat(len(self.sizes)) for one in (mean, variance)
            )
            self.readers = nn.ModuleList([_reader(self.sizes[0])] * len(self.sizes))
        else:
            self.readers = nn.ModuleList(map(_reader, self.sizes))
        self.head = nn.Linear(_SUMMARY * len(self.sizes), outputs)
        for name, values in {"order": order, "mean": mean, "spread": variance.sqrt()}.items():
            self.register_buffer(name, values)

    def forward(self, x: Tensor) -> Tensor:
        parts = ((x.flatten(1).index_select(1, self.order) - self.mean) / self.spread).split(self.sizes, dim=1)
        logits: Tensor = self.head(torch.cat([read(part) for read, part in zip(self.readers, parts, strict=True)], 1))
        return logits


def _reader(features: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(features, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _SUMMARY)
    )
