"""Training under the noise that certification will add."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_dfdl._namespaces import Callback
from lightning_dfdl.errors import SetupError
from lightning_dfdl.smoothing.arguments import checked_sigma, whole_number

Selector = int | str | Callable[[Any], Any]


def pick(batch: Any, argument: str, selector: Selector) -> Any:
    """Return the part of a batch that an index, a key or a function names. A bare tensor is the inputs."""
    try:
        if callable(selector):
            return selector(batch)
        return {"inputs": batch}[argument] if torch.is_tensor(batch) else batch[selector]
    except (LookupError, TypeError) as error:
        raise SetupError(
            f"{argument}={selector!r} finds nothing in a batch of type {type(batch).__name__}. "
            f"Give {argument}= an index, a key, or a function of the batch."
        ) from error


def with_noise(x: Tensor, sigma: float, generator: torch.Generator | None = None) -> Tensor:
    """Return ``x + sigma * N(0, I)``. Half precision has too few values to be Gaussian, so only the sum is rounded."""
    noise = torch.empty_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    return noise.normal_(0.0, sigma, generator=generator).add_(x).to(x.dtype)


class NoiseCallback(Callback):
    """Noise on a batch's inputs for one step, drawn anew for each rank, step and counterfactual batch."""

    def __init__(self, inputs: Selector, validation: bool, seed: int | None) -> None:
        self.inputs, self.validation = inputs, validation
        self.seed = None if seed is None else whole_number("seed", seed, least=0)
        self._swapped: list[tuple[Tensor, Tensor]] = []
        self._key: tuple[int, ...] = ()  # of the latest draw, and empty while the batch is clean

    def _change(self, batch: Any) -> None:
        """Put noise on the batch's inputs, drawn by ``_key``, until ``_restore``."""
        raise NotImplementedError

    def _add_noise(self, batch: Any, *key: int) -> None:
        self._key = key
        self._change(batch)

    def _seed(self, *key: int) -> np.random.SeedSequence:
        return np.random.SeedSequence(torch.initial_seed() if self.seed is None else self.seed, spawn_key=key)

    def _point(self, tensor: Tensor, values: Tensor) -> None:
        # A callback cannot replace the batch, and changing it in place would pile noise up in a data set that hands
        # out views. So the tensor points at other memory for one step.
        self._swapped.append((tensor, tensor.data))
        tensor.data = values.to(tensor.dtype)

    def _restore(self) -> None:
        self._key = ()
        while self._swapped:
            x, clean = self._swapped.pop()
            x.data = clean

    def _on_counterfactual_batch(self, batch: Any) -> None:
        if self._key:
            self._add_noise(batch, *self._key, 1)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._restore()
        self._add_noise(batch, 0, trainer.global_rank, trainer.current_epoch, batch_idx)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._restore()
        if self.validation:
            self._add_noise(batch, 1, trainer.global_rank, dataloader_idx, batch_idx)

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._restore()

    on_train_batch_end = on_validation_batch_end = on_exception


class GaussianNoiseCallback(NoiseCallback):
    """Add fresh noise ``sigma * N(0, I)`` to the inputs of every training batch of any LightningModule.

    The counterfactuals of a ``DomainFaithfulCallback`` in the same Trainer get noise of their own.

    Args:
        sigma: The standard deviation, in the units of the batch. Normalise inside the model, as ``certify`` needs.
        inputs: The index or key of the inputs in a batch, or a function that returns that tensor of the batch.
        validation: Add noise to validation batches too, the same in every epoch.
        seed: By default torch's own, as ``seed_everything`` sets it. Each rank and step draws its own noise.

    Example:
        >>> import lightning as L
        >>> trainer = L.Trainer(callbacks=[GaussianNoiseCallback(0.5, inputs="image")], logger=False)
    """

    def __init__(
        self,
        sigma: float,
        *,
        inputs: int | str | Callable[[Any], Tensor] = 0,
        validation: bool = False,
        seed: int | None = None,
    ) -> None:
        self.sigma = checked_sigma(sigma)
        super().__init__(inputs, validation, seed)

    def _select(self, batch: Any) -> Tensor:
        x = pick(batch, "inputs", self.inputs)
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            raise SetupError(
                f"inputs={self.inputs!r} picks {getattr(x, 'dtype', type(x).__name__)} from the batch. "
                "Gaussian noise needs a floating-point tensor."
            )
        if callable(self.inputs) and self.inputs(batch) is not x:
            raise SetupError(
                "inputs= returns a new tensor, so the step would never see the noise. "
                "Return the batch's own tensor, without slicing or converting it."
            )
        return x

    def _generator(self, device: torch.device, *key: int) -> torch.Generator:
        return torch.Generator(device).manual_seed(int(self._seed(*key).generate_state(1, np.uint64)[0]))

    def _change(self, batch: Any) -> None:
        x = self._select(batch)
        self._point(x, with_noise(x.data, self.sigma, self._generator(x.device, *self._key)))
