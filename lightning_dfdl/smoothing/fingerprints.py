"""Telling whether a model and a data set are the ones that a stored run used."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dfdl.smoothing.examples import load_example
from lightning_dfdl.smoothing.noise import NoisyCopies, Phase
from lightning_dfdl.smoothing.voting import Output, Voter, all_modules

_BYTES = 12
_PROBE_COPIES, _PROBE_CLASSES = 2, 4


def _digest(values: Iterable[object]) -> int:
    digest = hashlib.sha256()
    for value in values:
        if isinstance(value, Tensor):
            plain = (value.dequantize() if value.is_quantized else value.detach().to_dense()).cpu()
            digest.update(f"{plain.dtype}{tuple(plain.shape)}".encode())
            digest.update(plain.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy().data)
        else:
            digest.update(repr(value).encode())
    return int.from_bytes(digest.digest()[:_BYTES], "big")


def combine(digests: Iterable[int]) -> str:
    """Join digests so that their order, and so the number of ranks that made them, does not matter."""
    return f"{sum(digests) % 256**_BYTES:0{2 * _BYTES}x}"


def weights_digest(model: nn.Module) -> int:
    """Digest every parameter and buffer. Names are left out, so a wrapper such as ``torch.compile`` is no change."""
    return _digest(
        tensor
        for module in all_modules(model)
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))
    )


def examples_digest(dataset: Any, indices: Iterable[int]) -> int:
    """Digest some examples, each with its index."""
    total = 0
    for idx in indices:
        x, y = load_example(dataset, idx)
        total += _digest([idx, x, sorted(y.items()) if isinstance(y, Mapping) else y])
    return total


def probe(voter: Voter, x: Tensor, sigma: float, batch_size: int) -> dict[Output, list[float]]:
    """Return some logits on fixed inputs. They show changes of code, such as another activation, as weights cannot."""
    batches = NoisyCopies(voter.place(x), sigma, seed=0, example=0).batches(Phase.PROBE, 0, _PROBE_COPIES, batch_size)
    with torch.random.fork_rng(devices=[voter.device] if voter.device.type == "cuda" else []):
        torch.default_generator.manual_seed(0)  # a base classifier may be random itself
        if voter.device.type == "cuda":
            torch.cuda.manual_seed(0)
        outputs = [voter.logits(batch) for batch in batches]
    return {
        name: torch.cat([output[name][:, :_PROBE_CLASSES] for output in outputs]).flatten().tolist()
        for name in outputs[0]
    }


def same_logits(stored: list[float], found: list[float], tolerance: float) -> bool:
    """Compare two probes, allowing for the rounding of another processor."""
    scale = max((abs(value) for value in stored if np.isfinite(value)), default=0.0)
    return len(stored) == len(found) and np.allclose(found, stored, rtol=0, atol=tolerance * scale, equal_nan=True)
