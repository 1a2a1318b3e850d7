"""Whether a model returns logits or probabilities. It follows operations and no values, so it works under export."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_dfdl.core.outputs import scores_in, warn_of_squashed_logits
from lightning_dfdl.errors import SetupError
from lightning_dfdl.rules.space import OutputSpace

_MAKES = {
    **dict.fromkeys(["sigmoid", "expit", "softmax", "special_expit", "special_softmax"], "probabilities"),
    **dict.fromkeys(["linear", "addmm", "conv1d", "conv2d", "conv3d", "log_softmax", "log_sigmoid", "logit"], "logits"),
}
_MOVES = {
    *("getitem", "squeeze", "unsqueeze", "view", "reshape", "flatten", "permute", "transpose", "contiguous", "clone"),
    *("cat", "stack", "mean", "to", "float", "double", "half", "cpu", "detach", "dropout", "rsub"),
}
_KEEPS = {"probabilities": _MOVES, "logits": _MOVES | {"add", "sub", "neg", "mul", "div", "truediv", "interpolate"}}
_MARK = "_dfdl_kind"


def _tensors(arguments: Any) -> Iterator[Tensor]:
    for argument in arguments:
        if isinstance(argument, Tensor) and argument.is_floating_point():
            yield argument
        elif isinstance(argument, list | tuple):
            yield from _tensors(argument)


class _Lineage(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "").split(".")[0].strip("_")
        if isinstance(result, Tensor):
            kinds = {vars(tensor).get(_MARK) for tensor in _tensors(args)}
            kind = kinds.pop() if len(kinds) == 1 else None
            if (kind := _MAKES.get(name) or (kind if kind and name in _KEEPS[kind] else None)) is None:
                vars(result).pop(_MARK, None)
            else:
                vars(result)[_MARK] = kind
        return result


def watched(run: Callable[[], Any], space: OutputSpace) -> tuple[Tensor, Any]:
    """Run a model, and return its scores with their kind: as declared, as seen, or ``None`` if neither shows it."""
    with _Lineage():
        scores = scores_of(run())
    seen = vars(scores).pop(_MARK, None)
    if space.regression:
        return scores, "logits"
    if seen == "probabilities" and space.declared and space.outputs == "logits":
        warn_of_squashed_logits()
        return scores, seen
    return scores, space.outputs if space.declared else seen


def scores_of(returned: Any) -> Tensor:
    """Return the one tensor of scores in what a model returned."""
    scores = scores_in(returned)
    if not isinstance(scores, Tensor) or not scores.is_floating_point():
        found = f"tensor of {scores.dtype}" if isinstance(scores, Tensor) else type(scores).__name__
        raise SetupError(f"The model returned a {found}. The guard needs one tensor of logits or probabilities.")
    return scores
