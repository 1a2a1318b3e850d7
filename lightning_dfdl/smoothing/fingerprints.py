"""Telling whether a model and a data set are the ones that a stored run used."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dfdl.smoothing.attributes import packed_state, read_attributes
from lightning_dfdl.smoothing.examples import Examples
from lightning_dfdl.smoothing.modules import all_modules
from lightning_dfdl.smoothing.noise import Copies
from lightning_dfdl.smoothing.scores import Output, magnitude
from lightning_dfdl.smoothing.voting import Voter

_BYTES = 12
PROBE_EXAMPLES, _PROBE_COPIES = 4, 2
_MOST_CLASSES = 1024  # beyond it, classes share a place in the probe


def digest(values: Iterable[object]) -> int:
    """Digest tensors by their bytes, wherever they are, and anything else by its ``repr``."""
    hashed = hashlib.sha256()
    for value in values:
        if isinstance(value, Tensor):
            plain = (value.dequantize() if value.is_quantized else value.detach().to_dense()).cpu()
            hashed.update(f"{plain.dtype}{tuple(plain.shape)}".encode())
            hashed.update(plain.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy().data)
        else:
            hashed.update(repr(value).encode())
    return int.from_bytes(hashed.digest()[:_BYTES], "big")


def combine(digests: Iterable[int]) -> str:
    """Join digests so that their order, and so the number of ranks that made them, does not matter."""
    return f"{sum(digests) % 256**_BYTES:0{2 * _BYTES}x}"


def weights_digest(model: nn.Module) -> int:
    """Digest every parameter and buffer. Names are left out, so a wrapper such as ``torch.compile`` is no change."""
    return digest(
        tensor
        for module in all_modules(model)
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))
    )


def examples_digest(examples: Examples, indices: Iterable[int]) -> int:
    """Digest some examples, each with its index."""
    total = 0
    for idx in indices:
        x, y = examples[idx]
        total += digest([idx, x, sorted(y.items()) if isinstance(y, Mapping) else y])
    return total


def probe(voter: Voter, examples: Sequence[Copies]) -> dict[Output, list[float]]:
    """Sum up the scores on fixed inputs. They show changes of code, such as another activation, as weights cannot.

    The first number is the scores' magnitude. Then come each row's two highest scores, and each class's mean.
    """
    step = min(voter.batch_size, _PROBE_COPIES)
    batches = [copies.sample(_PROBE_COPIES) for copies in examples]
    outputs = [voter.seeded_logits(one[row : row + step]) for one in batches for row in range(0, len(one), step)]
    found = {}
    for name in outputs[0]:
        scores = np.concatenate([output[name] for output in outputs])
        with np.errstate(invalid="ignore"):
            means = scores.mean(axis=0)
        shared = [group.max() for group in np.array_split(means, min(len(means), _MOST_CLASSES))]
        found[name] = [magnitude(scores), *np.sort(scores, axis=1)[:, -2:].ravel().tolist(), *map(float, shared)]
    return found


def same_probe(stored: Sequence[float], found: Sequence[float], tolerance: float) -> bool:
    """Compare two probes, allowing for the rounding of another processor. A NaN gets its own error later."""
    if len(stored) != len(found) or not stored:
        return False
    close = np.isclose(found, stored, rtol=tolerance, atol=tolerance * stored[0])
    return bool((close | np.isnan(found) | np.isnan(stored))[1:].all())


def probe_and_attributes(voter: Voter, examples: Sequence[Copies]) -> tuple[dict[Output, list[float]], int]:
    """Return :func:`probe`, and a digest of packed weights and plain attributes, less those that the probe changed."""

    def attributes() -> dict[Any, int]:
        return {key: digest([key[1], *values]) for key, values in read_attributes(voter.model).items()}

    before, scores, after = attributes(), probe(voter, examples), attributes()
    return scores, digest(
        [digest(packed_state(voter.model)), *(one for key, one in after.items() if before.get(key) == one)]
    )
