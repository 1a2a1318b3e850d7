"""Telling, from what ran in one step, which layer is the model's last and what the model made of its output."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_dfdl.core.axes import CONVOLUTIONS, resized_from
from lightning_dfdl.core.hooks import leading_to
from lightning_dfdl.core.outputs import scores_in
from lightning_dfdl.errors import SetupError, suggest
from lightning_dfdl.rules.positions import squeezed
from lightning_dfdl.rules.space import OutputSpace

Layer = str | nn.Module


class LayerNotFound(SetupError):
    """No layer that could be the model's last one ran in a step."""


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


class _Map(NamedTuple):
    """A run of an ``nn.Linear``, or of a module that adds an adapter such as LoRA to a frozen one."""

    call: Call
    reads: int
    gives: int
    trains: bool


def _adapts(outer: Call, linear: Sequence[Call]) -> bool:
    """Return whether a module gives its input to a frozen Linear of its own, and returns that's shape."""
    children = list(outer.module.children())
    if len(children) == 0 or isinstance(outer.module, nn.Sequential) or not isinstance(outer.output, Tensor):
        return False
    return any(parameter.requires_grad for parameter in outer.module.parameters()) and any(
        base.features is outer.features and base.output.shape == outer.output.shape
        for base in linear
        if base.module in children and not base.module.weight.requires_grad
    )


def _linear_maps(calls: Sequence[Call]) -> list[_Map]:
    linear = [call for call in calls if isinstance(call.module, nn.Linear)]
    frozen = [call for call in linear if not call.module.weight.requires_grad]
    adapted = {call.module for call in calls if frozen and call.hooked and _adapts(call, frozen)}
    inside = {part for module in adapted for part in module.modules() if part is not module}
    return [
        _Map(call, call.features.shape[-1], call.output.shape[-1], True)
        if call.module in adapted
        else _Map(call, call.module.in_features, call.module.out_features, call.module.weight.requires_grad)
        for call in calls
        if call.hooked and call.module not in inside and (call.module in adapted or isinstance(call.module, nn.Linear))
    ]


def _with_convolutions(maps: Sequence[_Map], calls: Sequence[Call]) -> list[_Map]:
    """At each position, a convolution is a linear map too."""
    linear = {id(own.call): own for own in maps}
    return [
        linear.get(id(call))
        or _Map(call, call.module.in_channels, call.module.out_channels, call.module.weight.requires_grad)
        for call in calls
        if id(call) in linear or (call.hooked and isinstance(call.module, CONVOLUTIONS))
    ]


def _ends(maps: Sequence[_Map]) -> list[_Map]:
    """Return the maps that feed no later one. One that reads what an earlier one read starts another branch."""
    first_reader: dict[int, int] = {}
    for place, own in enumerate(maps):
        first_reader.setdefault(id(own.call.features), place)

    def feeds(place: int, later: _Map) -> bool:
        return later.reads == maps[place].gives and first_reader[id(later.call.features)] > place

    found = [own for place, own in enumerate(maps) if not any(feeds(place, later) for later in maps[place + 1 :])]
    return list({own.call.module: own for own in found}.values())


def _leads_to(first: _Map, others: Sequence[_Map]) -> bool:
    output = first.call.output
    later = [other.call.output for other in others if other is not first]
    return output.grad_fn is not None and any(leading_to(other, [output]) for other in later)


def _before_critic(maps: list[_Map], calls: Sequence[Call], space: OutputSpace) -> list[_Map]:
    """Leave out frozen maps that judge the logits, as an adversary does. A frozen last layer stays."""
    trained = [own for own in maps if own.trains]
    fitting = [end for end in _ends(trained) if space.fits(end.gives)]
    if not fitting:
        return maps
    holder, places = outermost_holder(calls, fitting[-1].call.module), {id(call): n for n, call in enumerate(calls)}
    returned = max(n for n, call in enumerate(calls) if call.module is holder)
    later = [places[id(own.call)] for own in maps if places[id(own.call)] > places[id(fitting[-1].call)]]
    apart = len(later) > 1 and later[0] > returned
    return trained if apart or not space.fits(maps[-1].gives) else maps


def last_layer(
    calls: Sequence[Call], model: nn.Module, space: OutputSpace, *, must_fit: bool, by_position: bool = False
) -> nn.Module:
    """Return the one Linear that fits the labels and that feeds no later one, with its adapter if it has one."""
    maps = _with_convolutions(_linear_maps(calls), calls) if by_position else _linear_maps(calls)
    maps = [own for own in maps if own.call.output.requires_grad] or maps
    if not maps:
        raise LayerNotFound(
            "No nn.Linear ran in the step with gradients on, so the model's last layer is unknown. Pass "
            "layer='its.name', or forward=lambda module, batch: ... with on='output' and beta=0, which need no layer."
        )
    fixed = not maps[-1].trains and maps[-1].reads == maps[-1].gives
    if fixed and len(maps) > 1 and maps[-1].call.features is maps[-2].call.output and maps[-2].trains:
        maps = maps[:-1]  # a calibration of the logits is not the layer that learns
    ends = _ends(_before_critic(maps, calls, space))
    fitting = [end for end in ends if end.gives == len(space.labels)]
    fitting = fitting or [end for end in ends if space.fits(end.gives)] or ([] if must_fit else ends[-1:])
    if not fitting:
        raise LayerNotFound(
            f"The model's last layer, {name_of(ends[-1].call.module, model)!r}, has {ends[-1].gives} outputs, but "
            f"`labels` names {len(space.labels)}. List one label per output, or pass layer= or forward= if it is not "
            "the last."
        )
    fitting = [end for end in fitting if not _leads_to(end, fitting)]
    fitting = [end for end in fitting if end.trains] or fitting
    if len(fitting) > 1:
        names = [name_of(end.call.module, model) for end in fitting]
        raise SetupError(f"Any of {names} could be the model's last layer. Choose with layer={names[0]!r}.")
    chosen: nn.Module = fitting[0].call.module
    return chosen


def outermost_holder(calls: Sequence[Call], layer: nn.Module) -> nn.Module:
    """Return the largest module that ran around the layer. Callers return after what they call."""
    holder = layer
    for call in calls[next(n for n, call in enumerate(calls) if call.module is layer) :]:
        if call.module is not holder and any(part is holder for part in call.module.modules()):
            holder = call.module
    return holder


def possible_outputs(returned: Any, layers_own: Tensor, *, resized: bool = False) -> list[Tensor]:
    """Return what a model hands out that could be its last layer's output, after any scaling, masking or pooling.

    With ``resized``, a convolution's output may also have been brought to the image's size.
    """
    returned = scores_in(returned)
    if returned is layers_own:
        return [layers_own]
    several = returned.values() if isinstance(returned, Mapping) else returned
    members = list(several) if isinstance(returned, Mapping | tuple | list) else [returned]
    if resized and (found := [m for m in members if isinstance(m, Tensor) and resized_from(m, layers_own)]):
        return found
    shapes = (squeezed(layers_own.shape), squeezed((layers_own.shape[0], layers_own.shape[-1])))
    return [
        m
        if m.shape == layers_own.shape
        else m.reshape(layers_own.shape if m.numel() == layers_own.numel() else (len(layers_own), -1))
        for m in members
        if isinstance(m, Tensor) and m.is_floating_point() and squeezed(m.shape) in shapes
    ]
