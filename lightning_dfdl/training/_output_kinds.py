"""Telling logits from probabilities. Their range alone cannot, since logits may lie in [0, 1] too."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_dfdl.errors import SetupError
from lightning_dfdl.rules._outputs import OutputSpace


class SigmoidWatch(TorchFunctionMode):
    """Remembers what each sigmoid returns during a block."""

    def __init__(self) -> None:
        super().__init__()
        self._results: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", "") in ("sigmoid", "sigmoid_", "special_expit"):
            self._results.append(result)
        return result

    def gave(self, outputs: Any) -> bool:
        """Return whether one of them returned these values."""
        return isinstance(outputs, Tensor) and any(
            torch.equal(result.flatten().to(outputs), outputs.flatten()) for result in self._results
        )


def in_single_precision(values: Tensor) -> Tensor:
    """Return values in at least float32."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def as_logits(outputs: Tensor, space: OutputSpace) -> Tensor:
    """Return (rows, width) outputs as logits in at least single precision, given what the rules say they are."""
    outputs = in_single_precision(outputs)
    if space.outputs == "logits" or space.regression:
        return outputs
    return outputs.clamp(min=1e-30).log() if space.single and outputs.shape[1] > 1 else outputs.logit(eps=1e-7)


def check_kind(outputs: Tensor, space: OutputSpace) -> None:
    """Refuse outputs that plainly are not what ``RuleSet(outputs=...)`` says."""
    if space.regression:
        return
    outside = bool(((outputs < 0) | (outputs > 1)).any())
    if space.outputs == "probabilities" and outside:
        raise SetupError("The rules say outputs='probabilities', and the model's leave [0, 1]. Use outputs='logits'.")
    sums_to_one = outputs.shape[1] > 1 and len(outputs) > 1 and bool(((outputs.sum(dim=1) - 1).abs() < 1e-4).all())
    if space.outputs == "logits" and sums_to_one and not outside:
        raise SetupError("The model's outputs are probabilities, not logits. Pass outputs='probabilities' to RuleSet.")


def only_squashed(outputs: Tensor, own: Tensor, space: OutputSpace) -> bool:
    """Return whether the outputs are the layer's own, or their softmax or sigmoid, so that its own are the logits."""
    if outputs is own:
        return True
    if space.regression or outputs.shape != own.shape:
        return False
    logits = own.detach().float()
    return any(
        torch.allclose(outputs.detach().float(), squashed, rtol=1e-2, atol=1e-5)
        for squashed in (logits.softmax(dim=-1), logits.sigmoid())
    )
