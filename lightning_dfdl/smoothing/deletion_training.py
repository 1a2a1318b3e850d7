"""Training under the deletions that certification will make."""

from collections.abc import Mapping, MutableMapping
from typing import Any

from torch import Tensor

from lightning_dfdl.errors import SetupError
from lightning_dfdl.smoothing.augmentation import NoiseCallback, Selector, pick
from lightning_dfdl.smoothing.deletion import Deletion

_MASK = "attention_mask"


class DeletionCallback(NoiseCallback):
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
        super().__init__(inputs, validation, seed)
        self.noise = noise
        self._replaced: list[tuple[Any, Any, Any]] = []

    def _change(self, batch: Any) -> None:
        bare = self.inputs == 0 and isinstance(batch, list | tuple) and all(isinstance(x, str) for x in batch)
        clean = batch if bare else pick(batch, "inputs", self.inputs)
        noisy = self.noise.apply(clean, self._seed(*self._key))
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

    def _set(self, container: Any, key: Any, values: Any) -> None:
        self._replaced.append((container, key, container[key]))
        container[key] = values

    def _restore(self) -> None:
        super()._restore()
        while self._replaced:
            container, key, clean = self._replaced.pop()
            container[key] = clean
