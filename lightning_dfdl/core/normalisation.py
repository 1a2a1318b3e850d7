"""BatchNorm on counterfactuals, with the real batch's statistics and their gradient.

Normalised by its own statistics, a counterfactual batch would lose any edit that all its rows share.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lightning_dfdl.core.hooks import BatchNorm, leading_to, patched
from lightning_dfdl.core.outputs import in_single_precision

_ARGUMENTS = ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, values.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(grad, ctx.group), None


def moments(inputs: Sequence[Tensor], layer: nn.Module) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and variance over some inputs, and for SyncBatchNorm over all its ranks."""
    synced = isinstance(layer, nn.SyncBatchNorm) and torch.distributed.is_initialized()

    def mean_of(values: list[Tensor]) -> Tensor:
        total: Any = sum(value.sum(dim=[0, *range(2, value.ndim)]) for value in values)
        count = sum(value.numel() // value.shape[1] for value in values)
        if not synced:
            return total / count  # type: ignore[no-any-return]
        both = _SumOverRanks.apply(F.pad(total, (0, 1), value=count), layer.process_group)
        return both[:-1] / both[-1]  # type: ignore[no-any-return]

    values = [in_single_precision(value) for value in inputs]
    mean = mean_of(values)
    # The variance's gradient through the mean is zero.
    return mean, mean_of([(value - _spread(mean.detach(), value)).square() for value in values])


def _spread(per_channel: Tensor, like: Tensor) -> Tensor:
    return per_channel.reshape(-1, *[1] * (like.ndim - 2))


def normalised(x: Tensor, mean: Tensor, variance: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
    """Return batch normalisation by given statistics, which unlike torch's own passes gradients on to them."""
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    return torch.addcmul(_spread(shift, x), x, _spread(scale, x)).to(x.dtype)


class _Layer(TorchFunctionMode):
    """Stands in for one layer's ``forward``. A subclass with its own, such as timm's, is met at ``F.batch_norm``."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer, self._forward = layer, layer.forward
        self._plain = type(layer).forward in (BatchNorm.forward, nn.SyncBatchNorm.forward)
        self._synced = isinstance(layer, nn.SyncBatchNorm)  # it calls F.batch_norm only when it is not training
        self.inputs: list[Tensor] = []
        self.without_gradient: list[Tensor] = []
        self.statistics: tuple[Tensor, Tensor] | None = None
        self._reusing = False
        # Not bound methods, whose object the compiler of torch 2.6 cannot follow.
        self.stand_ins = {"record": partial(_Layer.record, self), "reuse": partial(_Layer.reuse, self)}

    def _note(self, x: Tensor) -> None:
        (self.inputs if torch.is_grad_enabled() else self.without_gradient).append(x)

    def record(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._plain or self._synced:
            self._note(x)
            return self._forward(x, *args, **kwargs)
        self._reusing = False
        with self:
            return self._forward(x, *args, **kwargs)

    def reuse(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.statistics is None:
            return self._forward(x, *args, **kwargs)
        if self._plain:
            return normalised(x, *self.statistics, self.layer.weight, self.layer.bias, self.layer.eps)
        self._reusing = True
        with self, patched(self.layer, "training", self.layer.training and not self._synced):
            return self._forward(x, *args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm:
            given = {"weight": None, "bias": None, "eps": 1e-5, **dict(zip(_ARGUMENTS, args, strict=False)), **kwargs}
            if self._reusing and self.statistics is not None:
                return normalised(given["input"], *self.statistics, given["weight"], given["bias"], given["eps"])
            self._note(given["input"])
        return func(*args, **kwargs or {})


class RealStatistics:
    """The BatchNorm layers of one model. One that ran several times on the real batch pools those runs."""

    def __init__(self) -> None:
        self._known: dict[nn.Module, _Layer] = {}  # the same objects in every step, so that compiled code is kept
        self._active: list[_Layer] = []

    @contextmanager
    def recording(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        """Keep the inputs of the layers that normalise by the batch."""
        self.forget()
        layers = [m for m in modules if isinstance(m, BatchNorm) and (m.training or m.running_mean is None)]
        self._active = [self._known.get(m) or self._known.setdefault(m, _Layer(m)) for m in layers]
        with self._standing_in("record"):
            yield

    def forget(self) -> None:
        """Let go of the real batch."""
        for own in self._active:
            own.inputs, own.without_gradient, own.statistics = [], [], None

    def __bool__(self) -> bool:
        return bool(self._active)

    def settle(self, loss: Tensor) -> None:
        """Compute the statistics, outside any checkpointed block. A layer that did not run uses its running ones."""
        recorded = [x for own in self._active for x in own.inputs]
        if any(len(own.inputs) > 1 for own in self._active):  # a run for an attack, say, has spent its graph
            recorded = leading_to(loss, recorded)
        usable = set(map(id, recorded))
        for own in self._active:
            inputs = [x for x in own.inputs if id(x) in usable] or [x.detach() for x in own.inputs]
            if inputs := inputs or own.without_gradient:  # reentrant checkpointing runs without gradients
                own.statistics = moments(inputs, own.layer)
            elif own.layer.running_mean is not None:
                own.statistics = own.layer.running_mean.clone(), own.layer.running_var.clone()

    def reusing(self) -> ExitStack:
        """Normalise by those statistics until the stack closes."""
        return self._standing_in("reuse")

    def _standing_in(self, method: str) -> ExitStack:
        stack = ExitStack()
        for own in self._active:
            stack.enter_context(patched(own.layer, "forward", own.stand_ins[method]))
        return stack
