"""Randomized deletion (Huang et al., 2023): noise for text and codes, whose radius counts edits."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_dfdl.errors import DataError, SetupError
from lightning_dfdl.smoothing import statistics
from lightning_dfdl.smoothing.arguments import as_number, whole_number
from lightning_dfdl.smoothing.noise import BLOCK, Batch, Copies, Phase

Tokens = str | list[Any] | Tensor


@dataclass(frozen=True, init=False)
class Deletion:
    """Delete each token with probability ``p``. A radius is then a number of tokens inserted, deleted or replaced.

    ======================  ===================  ==============================================================
    An example is           Its tokens           The model gets
    ======================  ===================  ==============================================================
    a string                words between blanks a list of strings: the words that are left, one blank apart
    a list or tuple         its items            a list of lists
    ids, of shape (width,)  all but ``padding``  a tensor (batch, width): the ids that are left, then padding
    ======================  ===================  ==============================================================

    A copy may be empty. ``p`` above 0.5 can certify one edit, above 0.71 two, and above 0.8 three.

    Args:
        p: The probability that a token is deleted.
        padding: The id that fills a tensor, and is no token.
        keep: Ids that are never deleted, such as a tokenizer's first and last. No edit of these is covered.

    >>> Deletion(0.5).apply(["win a free prize now", "see you at six"], seed=1)
    ['win a prize', 'you six']
    """

    p: float
    padding: int
    keep: tuple[int, ...]

    def __init__(self, p: float, *, padding: int = 0, keep: Iterable[int] = ()) -> None:
        if not 0 < as_number(p) < 1:
            raise SetupError(f"Deletion takes a probability between 0 and 1, got {p!r}. For 70% of tokens, give 0.7.")
        if not as_number(padding).is_integer():
            raise SetupError(f"padding must be the id that fills a tensor, such as 0, got {padding!r}.")
        ids = {
            whole_number("Each id in keep", one, least=0) for one in (keep if isinstance(keep, Iterable) else [keep])
        }
        object.__setattr__(self, "p", float(p))
        object.__setattr__(self, "padding", int(padding))
        object.__setattr__(self, "keep", tuple(sorted(ids - {int(padding)})))

    def __str__(self) -> str:
        return f"Deletion({self.p:g})"

    def apply(self, batch: Any, seed: int | np.random.SeedSequence | None = None) -> Any:
        """Return one noisy copy of each example in a batch, for a training loop of your own.

        Args:
            batch: A list of strings or of lists, or ids of shape (batch, width).
            seed: By default the noise is fresh.
        """
        rng = np.random.default_rng(seed)
        if isinstance(batch, Tensor) and batch.ndim == 2:
            self.checked(batch.flatten(), "The batch")
            return self._packed(batch, rng.random(batch.shape) >= self.p)
        if not isinstance(batch, list | tuple) or any(isinstance(x, Tensor) for x in batch):
            raise DataError(
                f"Deletion cannot take this {type(batch).__name__} as a batch. Collate the examples into a list of "
                "strings, a list of lists, or one padded tensor of ids."
            )
        examples = [self.checked(x, "An example of the batch") for x in batch]
        return [self._copies(x, rng.random((1, len(_tokens(x)))) >= self.p)[0] for x in examples]

    def _copies(self, x: Tokens, kept: NDArray[np.bool_]) -> Batch:
        if isinstance(x, Tensor):
            return self._packed(x.expand(len(kept), -1), kept)
        tokens = _tokens(x)
        left = (itertools.compress(tokens, row) for row in kept.tolist())
        return [" ".join(some) if isinstance(x, str) else list(some) for some in left]

    def _packed(self, ids: Tensor, drawn: NDArray[np.bool_]) -> Tensor:
        """Close the gaps: a model that saw where tokens had been would see a difference between equal copies."""
        kept = torch.from_numpy(drawn).to(ids.device)
        for special in self.keep:
            kept = kept | (ids == special)
        kept = kept & (ids != self.padding)
        width = ids.shape[1]
        places = (kept.cumsum(dim=1) - 1).masked_fill(~kept, width)  # the deleted go to a spare column
        return ids.new_full((len(ids), width + 1), self.padding).scatter_(1, places, ids)[:, :width].contiguous()

    def checked(self, x: Any, what: str) -> Tokens:
        """Return one example as this noise takes it."""
        if isinstance(x, np.ndarray):
            x = torch.tensor(x) if x.dtype.kind in "iufb" else x.tolist()
        if isinstance(x, Tensor):
            if x.ndim == 1 and not (x.is_floating_point() or x.dtype == torch.bool):
                return x.detach()
            found = f"a tensor of {x.dtype} and shape {tuple(x.shape)}"
        elif isinstance(x, str | list | tuple):
            if self.keep:
                raise SetupError(f"keep names ids of a tensor, and {what.lower()} is a {type(x).__name__}. Drop keep.")
            if isinstance(x, str):
                return x
            return [token.tolist() if isinstance(token, Tensor | np.generic) else token for token in x]
        else:
            found = f"a {type(x).__name__}"
        raise DataError(f"{what} is {found}. Deletion takes a string, a list of tokens, or one row of integer ids.")

    def copies(self, x: Tokens, seed: int | None, example: int) -> "DeletedCopies":
        """Return the noisy copies of a checked example, on its device."""
        return DeletedCopies(x, self, seed, example)

    def radius(self, p: float) -> float:
        """Return the radius that a lower bound on the top class's probability gives, before it is rounded down."""
        return statistics.edit_radius(p, self.p)

    def log_probability(self, radius: float) -> float:
        """Return the logarithm of the probability that a radius needs."""
        return math.log(1.5 - self.p**radius)

    def stated(self, radius: float) -> float:
        """Return a radius as a row states it: in whole edits."""
        return float(max(0, math.floor(radius)))

    def to_header(self) -> dict[str, str]:
        """Return this noise as a certificate file spells it."""
        return {"deletion": repr(self.p), "padding": str(self.padding), "keep": "/".join(map(str, self.keep))}

    @classmethod
    def from_header(cls, header: Mapping[str, str]) -> "Deletion":
        """Undo :meth:`to_header`."""
        keep = [int(one) for one in header["keep"].split("/") if one]
        return cls(float(header["deletion"]), padding=int(header["padding"]), keep=keep)


def _tokens(x: Tokens) -> Any:
    return x.split() if isinstance(x, str) else x


class DeletedCopies(Copies):
    """The streams of one example's subsequences."""

    def __init__(self, x: Tokens, deletion: Deletion, seed: int | None, example: int) -> None:
        super().__init__(seed, example)
        self.x, self.deletion, self._length = x, deletion, len(_tokens(x))

    def _kept(self, seed: int, size: int) -> NDArray[np.bool_]:
        return np.random.default_rng(seed).random((size, self._length)) >= self.deletion.p

    def _draw(self, seeds: list[int]) -> Batch:
        return self.deletion._copies(self.x, np.concatenate([self._kept(seed, BLOCK) for seed in seeds]))

    def sample(self, size: int) -> Batch:
        return self.deletion._copies(self.x, self._kept(self.block_seed(Phase.PROBE, 0), size))

    def strangers(self, size: int, distance: float = 1.0) -> Batch:
        return self.deletion._copies(self.x, np.ones((size, self._length), dtype=bool))  # longer than the copies
