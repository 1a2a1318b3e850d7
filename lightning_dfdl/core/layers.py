"""Telling, from what ran in one step, which layer is the model's last and what the model made of its output."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_dfdl.core.outputs import scores_in
from lightning_dfdl.errors import SetupError, suggest
from lightning_dfdl.rules.space import OutputSpace

Layer = str | nn.Module


class Call(NamedTuple):
    """One run of one submodule."""

    module: Any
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
        wrapped = (prefix + layer for prefix in ("", "module.", "_forward_module.", "_forward_module.module."))
        if (found := next((name for name in wrapped if name in known), None)) is None:
            raise SetupError(f"layer={layer!r} is no submodule of the model. {suggest(layer, known)}")
        return known[found]
    if not any(module is layer for module in model.modules()):
        raise SetupError("layer= is not a submodule of the model being trained. Pass its name, such as layer='head'.")
    return layer


def _ends(linear: Sequence[Call]) -> list[Any]:
    """Return the layers that feed no later one. One that reads what an earlier one read starts another branch."""
    first_reader: dict[int, int] = {}
    for place, call in enumerate(linear):
        first_reader.setdefault(id(call.features), place)

    def feeds(place: int, later: Call) -> bool:
        return (
            later.module.in_features == linear[place].module.out_features and first_reader[id(later.features)] > place
        )

    found = [call.module for n, call in enumerate(linear) if not any(feeds(n, later) for later in linear[n + 1 :])]
    return list(dict.fromkeys(found))


def _adapted(calls: Sequence[Call], ends: Sequence[nn.Module]) -> nn.Module | None:
    """Return the module that adds an adapter, such as LoRA, to a frozen Linear, if the ends lie in one."""
    for outer in (call for call in calls if call.hooked and isinstance(call.output, Tensor)):
        inside = set(outer.module.modules()) - {outer.module}
        bases = [c for c in calls if c.module in inside and isinstance(c.module, nn.Linear)]
        if inside.issuperset(ends) and any(
            base.features is outer.features and base.output.shape == outer.output.shape and [base.module] != list(ends)
            for base in bases
            if not base.module.weight.requires_grad
        ):
            return outer.module  # type: ignore[no-any-return]
    return None


def last_layer(calls: Sequence[Call], model: nn.Module, space: OutputSpace, *, must_fit: bool) -> nn.Module:
    """Return the one Linear that fits the labels and that feeds no later one, with its adapter if it has one."""
    linear = [call for call in calls if isinstance(call.module, nn.Linear)]
    linear = [call for call in linear if call.output.requires_grad] or linear
    if not linear:
        raise SetupError(
            "No nn.Linear ran in the step with gradients on, so the model's last layer is unknown. Pass "
            "layer='its.name', or forward=lambda module, batch: ... with on='output' and beta=0, which need no layer."
        )
    if len(linear) > 1 and linear[-1].features is linear[-2].output and linear[-2].module.weight.requires_grad:
        last = linear[-1].module  # a fixed map of the logits, such as a calibration, is not the layer that learns
        linear = linear[:-1] if last.in_features == last.out_features and not last.weight.requires_grad else linear
    ends = _ends(linear)
    fitting = [end for end in ends if end.out_features == len(space.labels)]
    fitting = fitting or [end for end in ends if space.fits(end.out_features)] or ([] if must_fit else ends[-1:])
    if not fitting:
        raise SetupError(
            f"The model's last layer, {name_of(ends[-1], model)!r}, has {ends[-1].out_features} outputs, but `labels` "
            f"names {len(space.labels)}. List one label per output, or pass layer= or forward= if it is not the last."
        )
    if adapted := _adapted(calls, fitting):
        return adapted
    fitting = [end for end in fitting if end.weight.requires_grad] or fitting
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


def possible_outputs(returned: Any, layers_own: Tensor) -> list[Tensor]:
    """Return what a model hands out that could be its last layer's output, after any scaling, masking or pooling."""
    returned = scores_in(returned)
    if returned is layers_own:
        return [layers_own]
    several = returned.values() if isinstance(returned, Mapping) else returned
    members = list(several) if isinstance(returned, Mapping | tuple | list) else [returned]
    shapes = (_squeezed(layers_own.shape), _squeezed((layers_own.shape[0], layers_own.shape[-1])))
    return [
        m
        if m is layers_own
        else m.reshape(layers_own.shape if m.numel() == layers_own.numel() else (len(layers_own), -1))
        for m in members
        if isinstance(m, Tensor) and m.is_floating_point() and _squeezed(m.shape) in shapes
    ]


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
