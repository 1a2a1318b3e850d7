"""Training under the deletions that certification will make."""

from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from operator import setitem
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_dfdl._namespaces import Callback
from lightning_dfdl.errors import SetupError
from lightning_dfdl.smoothing.arguments import whole_number
from lightning_dfdl.smoothing.augmentation import Selector, pick
from lightning_dfdl.smoothing.deletion import Deletion

_MASK = "attention_mask"


class DeletionCallback(Callback):
    """Delete tokens afresh from the inputs of every training batch of any LightningModule.

    The counterfactuals of a ``DomainFaithfulCallback`` in the same Trainer get deletions of their own.

    Args:
        noise: The ``Deletion`` that will be certified.
        inputs: The index or key of the inputs in a batch, or a function that returns them. They are a list of strings,
            a list of lists, or padded ids of shape (batch, width). An ``attention_mask`` beside the ids follows them.
        validation: Delete from validation batches too, the same in every epoch.
        seed: By default torch's own, as ``seed_everything`` sets it. Each rank and step draws its own deletions.

    >>> import lightning as L
    >>> trainer = L.Trainer(callbacks=[DeletionCallback(Deletion(0.7), inputs="input_ids")], logger=False)
    """

    def __init__(
        self, noise: Deletion, *, inputs: Selector = 0, validation: bool = False, seed: int | None = None
    ) -> None:
        if not isinstance(noise, Deletion):
            raise SetupError(f"noise must be a Deletion, such as Deletion(0.7), got {noise!r}.")
        self.noise, self.inputs, self.validation = noise, inputs, validation
        self.seed = None if seed is None else whole_number("seed", seed, least=0)
        self._undo: list[Callable[[], object]] = []
        self._key: tuple[int, ...] = ()

    def _delete(self, batch: Any, *key: int) -> None:
        """A callback cannot replace the batch, so its inputs are changed for one step, and then put back."""
        bare = self.inputs == 0 and isinstance(batch, list | tuple) and all(isinstance(x, str) for x in batch)
        clean, self._key = batch if bare else pick(batch, "inputs", self.inputs), key
        seed = np.random.SeedSequence(torch.initial_seed() if self.seed is None else self.seed, spawn_key=key)
        noisy = self.noise.apply(clean, seed)
        own = not callable(self.inputs) or self.inputs(batch) is clean
        if own and isinstance(clean, Tensor):
            self._point(clean, noisy)
            for holder in (batch, *(batch if isinstance(batch, list | tuple) else ())):
                if isinstance(holder, Mapping) and getattr(holder.get(_MASK), "shape", None) == clean.shape:
                    self._point(holder[_MASK], noisy != self.noise.padding)
        elif own and isinstance(clean, list):
            self._set(clean, slice(None), noisy)
        elif not (bare or callable(self.inputs)) and isinstance(batch, list | MutableMapping):
            self._set(batch, self.inputs, tuple(noisy))
        else:
            raise SetupError(
                "The step would never see the deletions, since the batch's inputs cannot be changed in place. "
                "Collate them into a list or a tensor, and let inputs= name that very object."
            )

    def _point(self, tensor: Tensor, values: Tensor) -> None:
        self._undo.append(partial(setattr, tensor, "data", tensor.data))
        tensor.data = values.to(tensor.dtype)

    def _set(self, container: Any, key: Any, values: Any) -> None:
        self._undo.append(partial(setitem, container, key, container[key]))
        container[key] = values

    def _restore(self, *_: Any, **__: Any) -> None:
        while self._undo:
            self._undo.pop()()

    def _on_counterfactual_batch(self, batch: Any) -> None:
        if self._undo:  # the step's own batch has deletions
            self._delete(batch, *self._key, 1)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._restore()
        self._delete(batch, 0, trainer.global_rank, trainer.current_epoch, batch_idx)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._restore()
        if self.validation:
            self._delete(batch, 1, trainer.global_rank, dataloader_idx, batch_idx)

    on_train_batch_end = on_validation_batch_end = on_exception = _restore
