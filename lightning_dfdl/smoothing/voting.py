"""Running the base classifier on noisy copies, and counting its votes without leaving the device."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dfdl.errors import DataError, SetupError

Output = str | None  # a key of the model's dict of logits; None where it returns one tensor
Votes = dict[Output, list[int]]

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def check_model(model: object) -> None:
    """Refuse anything but a module, since only a module can be put in evaluation mode."""
    if not isinstance(model, nn.Module):
        raise SetupError(f"model must be a torch.nn.Module, got {type(model).__name__}. Wrap it in one.")


def all_modules(model: nn.Module) -> list[nn.Module]:
    """Return the submodules, with those kept in plain lists and dicts, which ``eval()`` would miss."""
    found = dict.fromkeys(model.modules())
    pending = list(found)
    while pending:
        for value in vars(pending.pop()).values():
            items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
            for item in items:
                if isinstance(item, nn.Module) and item not in found:
                    pending.extend(item.modules())
                    found.update(dict.fromkeys(item.modules()))
    return list(found)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Hold every layer in evaluation mode, then give each its own mode back."""
    modes = {module: module.training for module in all_modules(model)}
    if any(isinstance(module, _BATCH_NORMS) and module.running_mean is None for module in modes):
        raise SetupError(
            "A BatchNorm layer has track_running_stats=False, so each prediction depends on the rest of its batch "
            "and no certificate would hold. Track running statistics, or use GroupNorm or LayerNorm."
        )
    try:
        model.eval()
        for module in modes:
            module.training = False  # an overridden train() may have left some on
        yield
    finally:
        model.train(modes[model])
        for module, mode in modes.items():
            module.training = mode


def first_weight(model: nn.Module) -> Tensor | None:
    """Return a tensor that shows the device and the precision in which the model takes inputs."""
    return next((t for t in itertools.chain(model.parameters(), model.buffers()) if t.is_floating_point()), None)


def as_input(x: Any, what: str) -> Tensor:
    """Check that Gaussian noise can be added to one example."""
    try:
        tensor = torch.as_tensor(x).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"{what} is a {type(x).__name__}. Convert it to one floating-point tensor.") from error
    if not tensor.is_floating_point():
        raise DataError(f"{what} has dtype {tensor.dtype}. Convert it to floating point, in the units of sigma.")
    if not tensor.isfinite().all():
        raise DataError(f"{what} holds NaN or infinity. Mend or drop that example.")
    return tensor


class Voter:
    """The base classifier on one device."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        weight = first_weight(model)
        self.model, self.device = model, device
        self.dtype = None if weight is None else weight.dtype

    def place(self, x: Tensor) -> Tensor:
        """Move a clean example to the device, in a precision no lower than its own or the model's."""
        return x.to(self.device, torch.promote_types(x.dtype, self.dtype or x.dtype))

    def logits(self, batch: Tensor) -> dict[Output, Tensor]:
        """Run the model, and check the shapes of what it returns."""
        result = self.model(batch if self.dtype is None else batch.to(self.dtype))
        if isinstance(result, Mapping) and not (result and all(isinstance(name, str) for name in result)):
            raise SetupError(f"The model's dict of logits needs names as keys, got {list(result)}.")
        outputs: dict[Output, Any] = dict(result) if isinstance(result, Mapping) else {None: result}
        for name, logits in outputs.items():
            if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != len(batch) or logits.shape[1] < 2:
                found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
                raise SetupError(
                    f"For inputs of shape {tuple(batch.shape)}, {describe(name)} is {found}. Return logits of shape "
                    f"({len(batch)}, classes), or a dict of them. For one binary logit z, return the columns (0, z)."
                )
        return outputs

    def count(self, batches: Iterable[Tensor], what: str) -> Votes:
        """Count each class's votes. The host waits for the device once, after the last batch."""
        tallies: dict[Output, Tensor] = {}
        for batch in batches:
            ones = batch.new_ones(len(batch), dtype=torch.int64)
            for name, logits in self.logits(batch).items():
                classes = logits.shape[1]
                if name not in tallies:
                    tallies[name] = ones.new_zeros(classes + 1)
                # max() hands on a NaN from anywhere in the row; those rows vote in an extra slot.
                top, choice = logits.max(dim=1)
                tallies[name].scatter_add_(0, choice.masked_fill(top.isnan(), classes), ones)
        flat = iter(torch.cat(list(tallies.values())).tolist())
        votes = {name: list(itertools.islice(flat, len(tally))) for name, tally in tallies.items()}
        for name, counts in votes.items():
            if broken := counts.pop():
                raise SetupError(
                    f"On {what}, {describe(name)} holds NaN logits for {broken} noisy copies. Noise takes inputs "
                    "outside their usual range: look for a log, a root, a division or an overflow in the model."
                )
        return votes


def describe(name: Output) -> str:
    """Name one of the model's outputs in a message."""
    return "the model's output" if name is None else f"the model's output {name!r}"
