"""Telling, from what ran in one step, which layer is the model's last and what the model made of its output."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_dfdl.errors import SetupError, suggest
from lightning_dfdl.rules._outputs import OutputSpace

Layer = str | nn.Module


class Call(NamedTuple):
    """One run of one submodule."""

    module: nn.Module
    features: Any
    output: Any
    hooked: bool = True  # false for a record of its `forward` itself, which may be called directly


def name_of(layer: nn.Module, model: nn.Module) -> str:
    """Return the name by which ``layer=`` finds a submodule."""
    return str(next(name for name, module in model.named_modules() if module is layer)).replace("._orig_mod", "")


def named_layer(layer: Layer, model: nn.Module) -> nn.Module:
    """Return the submodule that ``layer=`` names."""
    known: dict[str, nn.Module] = {
        name.replace("._orig_mod", ""): module for name, module in model.named_modules() if name
    }
    if isinstance(layer, str):
        if layer not in known:
            raise SetupError(f"layer={layer!r} is no submodule of the model. {suggest(layer, known)}")
        return known[layer]
    if not any(module is layer for module in model.modules()):
        raise SetupError("layer= is not a submodule of the model being trained. Pass its name, such as layer='head'.")
    return layer


def last_layer(calls: Sequence[Call], model: nn.Module, space: OutputSpace, *, must_fit: bool) -> nn.Module:
    """Return the one Linear that fits the labels and that feeds no later one."""
    linear: list[Any] = [call for call in calls if isinstance(call.module, nn.Linear)]
    linear = [call for call in linear if call.module.weight.requires_grad] or linear
    if not linear:
        raise SetupError(
            "No nn.Linear ran in the step with gradients on, so the model's last layer is unknown. Pass "
            "layer='its.name', or forward=lambda module, batch: ... with on='output' and beta=0, which need no layer."
        )

    def feeds(call: Any, later: Any) -> bool:
        return bool(later.module.in_features == call.module.out_features and later.features is not call.features)

    ends = [call.module for n, call in enumerate(linear) if not any(feeds(call, later) for later in linear[n + 1 :])]
    ends = list(dict.fromkeys(ends))
    fitting = [end for end in ends if end.out_features == len(space.labels)]
    fitting = fitting or [end for end in ends if space.fits(end.out_features)] or ([] if must_fit else ends[-1:])
    if not fitting:
        raise SetupError(
            f"The model's last layer, {name_of(ends[-1], model)!r}, has {ends[-1].out_features} outputs, but `labels` "
            f"names {len(space.labels)}. List one label per output, or pass layer= or forward= if it is not the last."
        )
    if len(fitting) > 1:
        names = [name_of(end, model) for end in fitting]
        raise SetupError(f"Any of {names} could be the model's last layer. Choose with layer={names[0]!r}.")
    chosen: nn.Module = fitting[0]
    return chosen


def outermost_holder(calls: Sequence[Call], layer: nn.Module) -> nn.Module:
    """Return the largest module that ran around the layer. Callers return after what they call."""
    holder = layer
    for call in calls[next(n for n, call in enumerate(calls) if call.module is layer) :]:
        if call.module is not holder and any(part is holder for part in call.module.modules()):
            holder = call.module
    return holder


def scores_in(returned: Any) -> Any:
    """Return the ``logits`` of a Hugging Face output or a dict, and anything else as it is."""
    if isinstance(returned, Tensor):
        return returned
    return (
        returned["logits"]
        if isinstance(returned, Mapping) and "logits" in returned
        else getattr(returned, "logits", returned)
    )


def model_output(returned: Any, layers_own: Tensor) -> Tensor:
    """Return the layer's output as the model hands it out, after any scaling, masking or pooling."""
    returned = scores_in(returned)
    several = returned.values() if isinstance(returned, Mapping) else returned
    members = list(several) if isinstance(returned, Mapping | tuple | list) else [returned]
    if any(member is layers_own for member in members):
        return layers_own
    shapes = (_squeezed(layers_own.shape), _squeezed((layers_own.shape[0], layers_own.shape[-1])))
    alike = [m for m in members if isinstance(m, Tensor) and m.is_floating_point() and _squeezed(m.shape) in shapes]
    if len(alike) != 1:
        return layers_own
    same_size = alike[0].numel() == layers_own.numel()
    return alike[0].reshape(layers_own.shape if same_size else (len(layers_own), -1))


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
