"""Finding the axis of the labels, or of the features, in values per token, time step or pixel."""

import math

import torch
from torch import Tensor, nn

from lightning_dfdl.errors import SetupError
from lightning_dfdl.rules.space import OutputSpace

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def channels_last(values: Tensor, layer: nn.Module | None) -> Tensor:
    """Return a view of a layer's input or output with its channels on the last axis."""
    return values.movedim(1, -1) if isinstance(layer, CONVOLUTIONS) else values


def _alike(outputs: Tensor, logits: Tensor) -> bool:
    """Scaling, shifting and squashing all keep the order of a position's labels."""
    return outputs.shape == logits.shape and torch.equal(outputs.argmax(dim=-1), logits.argmax(dim=-1))


class LabelAxis:
    """Puts one model's labels last. Where a batch has as many positions as labels, earlier batches or the layer tell.

    Attributes:
        layers_own: The last layer's latest output with its channels last, for as long as the axis is not known.
    """

    def __init__(self, space: OutputSpace) -> None:
        self._space = space
        self.first: bool | None = None
        self.layers_own: Tensor | None = None

    def __call__(self, outputs: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Return a (rows, *positions, width) view of the outputs for a batch of this shape."""
        own, self.layers_own = self.layers_own, None
        found, count = tuple(outputs.shape), math.prod(shape)
        if self._space.fits(1) and found in (shape, (count,)):
            return outputs.reshape(*shape, 1)
        if len(found) == 2 and found[0] == count and self._space.fits(found[1]):
            return outputs.reshape(*shape, -1)
        last = found[:-1] == shape and self._space.fits(found[-1])
        first = (*found[:1], *found[2:]) == shape and self._space.fits(found[1])
        if first != last:
            self.first = first
        elif not first:
            raise self._misfit(found, shape)
        elif self.first is None and found[-1] > 1:
            options = [own is not None and _alike(view, own) for view in (outputs.movedim(1, -1), outputs)]
            if options[0] == options[1]:
                raise SetupError(
                    f"The model's outputs have shape {found}, so either axis could hold the labels. Pad the batch to "
                    "another length, or pass a forward= that returns them as (rows x positions, labels)."
                )
            self.first = options[0]
        return outputs.movedim(1, -1) if self.first else outputs

    def _misfit(self, found: tuple[int, ...], shape: tuple[int, ...]) -> SetupError:
        labels = len(self._space.labels)
        if len(found) <= 2:
            return SetupError(
                f"The targets or `where` speak of positions of shape {shape[1:]}, which does not fit the {labels} "
                f"`labels` as one answer a row, and the model's outputs have shape {found}. Correct `labels`, pass a "
                "target= that picks the label, or pass a forward= that returns one row of scores for each position."
            )
        return SetupError(
            f"The model's outputs have shape {found}, and a batch of {shape[0]} rows with positions {shape[1:]} and "
            f"{labels} `labels` needs {(*shape, labels)} or {(shape[0], labels, *shape[1:])}. List one label per "
            "output, and pass a forward= that returns the batch first and at the targets' size."
        )


def features_by_position(values: Tensor, shape: tuple[int, ...], layer: nn.Module | None) -> Tensor:
    """Return a (rows, *positions, features) view of the last layer's input. An image's map may be coarser."""
    if values.ndim == 2 and len(values) == math.prod(shape):
        return values.reshape(*shape, -1)
    if values.ndim == len(shape) + 1 and len(values) == shape[0]:
        if isinstance(layer, CONVOLUTIONS):
            return values.movedim(1, -1)
        if isinstance(layer, nn.Linear) and values.shape[:-1] == shape:
            return values
        fitting = [view for view in (values, values.movedim(1, -1)) if view.shape[:-1] == shape]
        if len(fitting) == 1:
            return fitting[0]
    raise SetupError(
        f"The last layer's inputs have shape {tuple(values.shape)}, and not one vector for each of the positions "
        f"{shape}. Pass another layer=, or on='output' and beta=0, which need no features."
    )


def resized_from(returned: Tensor, own: Tensor) -> bool:
    """Return whether a tensor could be a convolution's (rows, labels, *positions) output at another size."""
    return returned.ndim == own.ndim > 2 and returned.shape[:2] == own.shape[:2] and returned.is_floating_point()


def looks_squashed(outputs: Tensor, logits: Tensor) -> bool:
    """Return whether a convolution's logits became probabilities on the way to these outputs, of any size."""
    outputs, logits = outputs.detach().float().flatten(2), logits.detach().float().flatten(2)
    if not bool(((outputs >= 0) & (outputs <= 1)).all()):
        return False
    means = [kind.mean(dim=2) for kind in (logits, logits.sigmoid(), logits.softmax(dim=1))]
    return bool(torch.stack([(mean - outputs.mean(dim=2)).abs().sum() for mean in means]).argmin() > 0)
