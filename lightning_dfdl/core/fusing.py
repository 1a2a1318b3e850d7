"""One forward pass for the real batch and its counterfactuals together, where that computes the same as two."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dfdl.core.containers import has_rows, leaves, zipped
from lightning_dfdl.core.hooks import has_compiled_parts, has_forward_hooks, patched
from lightning_dfdl.core.layers import Call
from lightning_dfdl.core.tracing import Tracer

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Called(BaseException):
    """Leaves a replayed step as it calls the model."""


class _Unlike(Exception):
    """The two batches' arguments cannot be put end to end."""


def arguments_of(network: nn.Module, run: Callable[[], Any]) -> Arguments | None:
    """Return what a step calls the network with, and leave the step there."""
    found: list[Arguments] = []

    def forward(*args: Any, **kwargs: Any) -> None:
        found.append((args, kwargs))
        raise _Called

    with patched(network, "forward", forward), suppress(_Called):
        run()
    return found[0] if found else None


def state_of(network: nn.Module) -> list[Any]:
    """Return a network's buffers and the tensors that it keeps as attributes, to see whether a run changes them."""
    kept = [value for part in network.modules() for value in vars(part).values() if isinstance(value, Tensor)]
    return [tensor.detach().clone() for tensor in (*network.buffers(), *kept)]


def obstacle(tracer: Tracer, calls: list[Call], rows: int, state: list[Any], model: nn.Module) -> str | None:
    """After a step that ran unfused: say why one pass would not compute the same as two, if it would not."""
    network = tracer.holder
    runs = [call for call in calls if call.module is network and call.hooked == tracer.holder_runs_hooks]
    now = state_of(model)
    if network is None or network is tracer.layer or len(runs) != 1:
        return "the step does not call one module, once, that returns the outputs"
    if not all(leaf is None or (isinstance(leaf, Tensor) and has_rows(leaf, rows)) for leaf in leaves(runs[0].output)):
        return "the network returns something that does not belong to single rows, such as a loss"
    if len(now) != len(state) or not all(map(torch.equal, now, state)):
        return "the network keeps state, as BatchNorm does"
    if has_compiled_parts(model) or has_forward_hooks(network):
        return "the network is compiled, or has forward hooks"
    return None


def _joined(rows: int, pair: list[Any]) -> Any:
    real, made = pair
    if isinstance(real, Tensor) and has_rows(real, rows) and real.shape == made.shape and real is not made:
        return torch.cat(pair)
    if real is made or (isinstance(real, str | int | float | tuple) and not has_rows(real, rows) and real == made):
        return real
    raise _Unlike


@contextmanager
def fused(network: nn.Module, made: Arguments, rows: int, calls: list[Call]) -> Iterator[list[Call]]:
    """While a step runs, let the network's first call take the counterfactuals along, and return only the real rows.

    Afterwards ``calls`` holds the real rows' part of what was recorded, and the yielded list the counterfactuals'. That
    stays empty if the batches differ in shape.
    """
    forward, theirs = network.forward, list[Call]()
    halves: dict[int, tuple[Tensor, ...]] = {}  # one tensor keeps one identity, by which the tracer knows it

    def half(which: int, values: Any) -> Any:
        def leaf(found: list[Any]) -> Any:
            if not isinstance(whole := found[0], Tensor) or not has_rows(whole, 2 * rows):
                return whole
            if id(whole) not in halves:
                halves[id(whole)] = whole[:rows], whole[rows:], whole
            return halves[id(whole)][which]

        return zipped(leaf, [values])

    def together(*args: Any, **kwargs: Any) -> Any:
        try:
            if theirs:
                raise _Unlike
            both = zipped(lambda pair: _joined(rows, pair), [(args, kwargs), made])
        except (_Unlike, ValueError, KeyError):
            return forward(*args, **kwargs)
        start, returned = len(calls), forward(*both[0], **both[1])
        inner = [*calls[start:], Call(network, both[0][0] if args else None, returned)]
        real, others = (
            [c._replace(features=half(n, c.features), output=half(n, c.output)) for c in inner] for n in (0, 1)
        )
        calls[start:] = real[:-1]  # the tracer records the network's own call once this returns
        theirs.extend(others)
        return real[-1].output

    with patched(network, "forward", together):
        yield theirs
