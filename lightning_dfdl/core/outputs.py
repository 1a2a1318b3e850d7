"""The one reader of what a model returns. Training, validation, the metric, the audit and certification all use it."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_dfdl.core.axes import LabelAxis, looks_squashed, resized_from
from lightning_dfdl.core.pooling import Pooler, Pooling
from lightning_dfdl.core.positions import Shape
from lightning_dfdl.errors import DFDLWarning, SetupError
from lightning_dfdl.rules.predictions import Predictions, shows_logits
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.rules.terms import Term

_SQUASHING = ("sigmoid", "sigmoid_", "special_expit", "softmax", "special_softmax")
_CONVOLVING = tuple(f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3))
_REMEMBERED = 4


def scores_in(returned: Any) -> Any:
    """Return the ``logits`` of a Hugging Face output or a dict, and anything else as it is."""
    if isinstance(returned, Tensor):
        return returned
    if isinstance(returned, Mapping) and "logits" in returned:
        return returned["logits"]
    return getattr(returned, "logits", returned)


def in_single_precision(values: Tensor) -> Tensor:
    """Return values in at least float32."""
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


class Scores(NamedTuple):
    """A model's outputs for a batch.

    Attributes:
        values: (rows, width), or (rows, *positions, width), in at least float32. A binary model's width may be 1.
        space: What they speak of.
        probabilities: Whether they are probabilities, and not logits or a regression's values.
        axis: That of the labels, if ``values`` are a layer's own output, which may be laid out unlike the model's.
    """

    values: Tensor
    space: OutputSpace
    probabilities: bool = False
    axis: int | None = None

    @property
    def softmax(self) -> bool:
        """Whether a row's outputs compete."""
        return self.space.single and self.values.shape[-1] > 1

    def logits(self) -> Tensor:
        """Return them as logits, or as a regression's values, with their gradient."""
        if not self.probabilities:
            return self.values
        return self.values.clamp(min=1e-30).log() if self.softmax else self.values.logit(eps=1e-7)

    def predictions(self) -> Predictions:
        """Return them as rules judge them. Each position is a row. This waits for the device."""
        outputs = self.values.detach().flatten(end_dim=-2).cpu().numpy().astype(np.float64)
        return self.space.predictions(outputs, logits=not self.probabilities)


class Pull(NamedTuple):
    """A loss's gradient at a batch's logits, or at a regression's values. All tensors are (rows x positions, width).

    Attributes:
        gradient: The gradient.
        logits: Those logits or values, with their graph.
        probabilities: Theirs, without a graph, or ``None`` in a regression.
        softmax: Whether a row's outputs compete.
        on_sum: If so, (rows x positions, 1) the pull on a row's sum, which a loss on a softmax of logits does not have.
    """

    gradient: Tensor
    logits: Tensor
    probabilities: Tensor | None = None
    softmax: bool = False
    on_sum: Tensor | None = None


def squashes(outputs: Tensor, logits: Tensor) -> bool:
    """Return whether some outputs are the softmax or the sigmoid of these logits, or one column of it."""
    if not logits.is_floating_point() or not logits.ndim:
        return False
    own = logits.detach().float()
    return any(_among(outputs, squashed, 1e-2) for squashed in (own.softmax(dim=-1), own.sigmoid()))


def _among(outputs: Tensor, result: Tensor, tolerance: float = 0.0) -> bool:
    found, result = outputs.detach().float().flatten(), result.detach().float().to(outputs.device)
    options = [result, *(result.unbind(-1) if result.ndim > 1 and result.shape[-1] == 2 else ())]
    return any(
        option.numel() == len(found)
        and torch.allclose(found, option.flatten(), rtol=tolerance, atol=tolerance / 1000, equal_nan=True)
        for option in options
    )


class EndingWatch(TorchFunctionMode):
    """Remembers the last linear maps, sigmoids and softmaxes of a block. Range alone cannot tell what outputs are."""

    def __init__(self) -> None:
        super().__init__()
        self._squashed: list[Tensor] = []
        self._linear: list[Tensor] = []
        self._convolved: Tensor | None = None
        self.last_logits: Tensor | None = None  # of the last linear map or convolution, with its channels last

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if name in _SQUASHING:
            self._squashed = [*self._squashed[1 - _REMEMBERED :], result]
        elif name == "linear":
            self._linear = [*self._linear[1 - _REMEMBERED :], result]
            self._convolved, self.last_logits = None, result
        elif name in _CONVOLVING:
            self._convolved, self.last_logits = result, result.movedim(1, -1)
        return result

    def gave_probabilities(self, outputs: Tensor) -> bool | None:
        """Return whether the outputs are probabilities, or ``None`` if the block does not show it."""
        if any(_among(outputs, result) for result in self._squashed):
            return True
        if any(_among(outputs, result) for result in self._linear):
            return False
        if self._convolved is not None and resized_from(outputs, self._convolved) and outputs.shape[2:].numel() > 1:
            return looks_squashed(outputs, self._convolved)
        return True if any(squashes(outputs, result) for result in self._linear) else None


def warn_of_squashed_logits() -> None:
    """Say that a model which was declared to return logits was seen to return probabilities."""
    warnings.warn(
        "The rules say outputs='logits', and the model ends in a sigmoid or a softmax, so its outputs are "
        "read as probabilities. Pass outputs='probabilities' to RuleSet.",
        DFDLWarning,
        stacklevel=3,
    )


class OutputReader:
    """Turns what one model returns into ``Scores``, and finds out once whether they are logits or probabilities.

    Args:
        space: The rules' output space.
        pooling: For per-token outputs, as in ``DomainFaithfulCallback``.
        measuring: Whether to follow the range of all outputs for ``doubt``, which waits for the device.
    """

    def __init__(self, space: OutputSpace, pooling: Pooling | None = None, *, measuring: bool = False) -> None:
        self.space, self.pool, self._measuring = space, Pooler(pooling), measuring
        self.label_axis = LabelAxis(space)
        self.probabilities = space.outputs == "probabilities" and not space.regression
        self.watched = space.regression
        self._known = space.declared or space.regression
        self._width = 0
        self._inside: bool | None = None  # whether every output so far lies in [0, 1]

    @property
    def kind(self) -> Literal["logits", "probabilities"] | None:
        """What the outputs are, or ``None`` while nothing has shown it."""
        return "probabilities" if self.probabilities else "logits" if self._known or self._inside is False else None

    def call(self, run: Callable[[], Any], rows: Shape, batch: Any = None) -> Scores:
        """Run the model, and read what it returns. The first run is watched for a final sigmoid or softmax."""
        if self.watched:
            return self.read(run(), rows, batch)
        with EndingWatch() as ending:
            outputs = scores_in(run())
        self.watched = True
        self.label_axis.layers_own = None if ending.last_logits is None else ending.last_logits.detach()
        if isinstance(outputs, Tensor) and (seen := ending.gave_probabilities(outputs)) is not None:
            self.saw(probabilities=seen)
        return self.read(outputs, rows, batch)

    def saw(self, *, probabilities: bool) -> None:
        """Note that the outputs were seen to come from a sigmoid or softmax, or straight from a linear layer."""
        if probabilities and not self.probabilities and self.space.declared:
            warn_of_squashed_logits()
        self.probabilities, self._known = self.probabilities or probabilities, True

    def read(self, returned: Any, rows: Shape, batch: Any = None) -> Scores:
        """Read a tensor, an array, a list of numbers, or a dict or Hugging Face output that holds ``logits``."""
        values = self.shaped(returned, rows, batch)
        if not self.space.regression and (self._measuring or not self._width):
            self._check_range(values.detach())
        return Scores(values, self.space, self.probabilities)

    def shaped(self, returned: Any, rows: Shape, batch: Any = None) -> Tensor:
        """Return outputs in at least float32, without asking what kind they are.

        They come as (rows, width) or, where ``rows`` is a shape (rows, *positions), as (rows, *positions, width).
        """
        outputs = scores_in(returned)
        if not isinstance(outputs, Tensor):
            outputs = _as_tensor(outputs)
        if isinstance(rows, tuple):
            return in_single_precision(self.label_axis(outputs, rows))
        if outputs.ndim > 2 and self.pool.pools:
            self.pool.question(outputs, batch)
        if rows == 1 and outputs.ndim < 2:  # a last batch that the model squeezed
            outputs = outputs.reshape(1, -1)
        pooled = self.pool(outputs, batch, "model's outputs")
        self.space.check_shape(pooled.shape, rows)
        return in_single_precision(pooled)

    def like(self, source: Scores, values: Tensor, rows: Shape, batch: Any = None) -> Tensor:
        """Return ``shaped`` values that are laid out as those of ``source`` are."""
        if source.axis is None or not isinstance(rows, tuple):
            return self.shaped(values, rows, batch)
        return in_single_precision(values.movedim(source.axis, -1).reshape(*rows, -1))

    def gradient(self, loss: Tensor, source: Scores | None, rows: Shape) -> Tensor | None:
        """Return a loss's gradient as in ``Pull``, or ``None`` where autograd hides it, as inside compiled code."""
        if source is None or not (loss.requires_grad and source.values.requires_grad):
            return None
        (gradient,) = torch.autograd.grad(loss, source.values, retain_graph=True, allow_unused=True)
        if gradient is None:
            return None
        if source.probabilities:
            gradient, p = (self.like(source, values, rows) for values in (gradient, source.values.detach()))
            competing = (gradient * p).sum(dim=-1, keepdim=True) if source._replace(values=p).softmax else gradient * p
            return (p * (gradient - competing)).flatten(end_dim=-2)
        if gradient.ndim > 2 and self.pool.pools:  # pooling spreads a row's pull over its tokens or pixels
            gradient = gradient.sum(dim=1) if gradient.ndim == 3 else gradient.flatten(2).sum(dim=2)
            return in_single_precision(gradient) if self.space.fits(gradient.shape[1]) else None
        return self.like(source, gradient, rows).flatten(end_dim=-2)

    def pull(self, loss: Tensor, source: Scores | None, rows: Shape, batch: Any) -> Pull | None:
        """Return that gradient together with the outputs that it pulls on."""
        if source is None or (gradient := self.gradient(loss, source, rows)) is None:
            return None
        scores = source._replace(values=self.like(source, source.values, rows, batch))
        logits = scores.logits().flatten(end_dim=-2)
        if not scores.softmax:
            return Pull(gradient, logits, None if self.space.regression else logits.detach().sigmoid())
        p, on_sum = logits.detach().softmax(dim=1), gradient.sum(dim=1, keepdim=True)
        return Pull(gradient.addcmul(p, on_sum, value=-1), logits, p, True, on_sum)  # outputs may be a log-softmax

    def _check_range(self, values: Tensor) -> None:
        first, self._width = not self._width, values.shape[-1]
        inside = not shows_logits(values)
        if self.probabilities and not inside:
            raise SetupError(
                "The model's outputs were read as probabilities, and leave [0, 1]. Pass outputs='logits' to RuleSet."
            )
        shares = self.space.single and values.shape[-1] > 1 and inside
        if first and shares and not self._known and bool(((values.sum(dim=-1) - 1).abs() < 1e-2).all()):
            self.saw(probabilities=True)
        self._inside = inside and self._inside is not False

    def doubt(self, terms: Iterable[Term]) -> str | None:
        """After all rows: say so if what was read as logits may be probabilities, and a verdict depends on which."""
        space = self.space
        by_threshold = not space.single or self._width == 1 or (space.binary and space.threshold != 0.5)
        if not self._inside or self._known or not (by_threshold or any(term.on_scores for term in terms)):
            return None
        return (
            "Every output lies in [0, 1], so they may be probabilities or logits, and the verdict depends on which. "
            "Pass outputs='probabilities' or outputs='logits' to RuleSet."
        )


def _as_tensor(outputs: Any) -> Tensor:
    try:
        if isinstance(outputs, Mapping) or (not isinstance(outputs, np.ndarray) and any(map(torch.is_tensor, outputs))):
            raise TypeError
        return torch.from_numpy(np.array(outputs, dtype=np.float64))
    except (TypeError, ValueError):
        raise SetupError(
            f"The model's outputs are a {type(outputs).__name__}, and not one array of scores. "
            "Pass a forward=lambda module, batch: ... that returns one tensor of scores."
        ) from None
