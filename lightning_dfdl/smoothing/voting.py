"""Running the base classifier on noisy copies, and counting its votes without leaving the device."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dfdl.errors import SetupError
from lightning_dfdl.smoothing import precision as precisions
from lightning_dfdl.smoothing import statistics, switches
from lightning_dfdl.smoothing.modules import Substitutes, first_weight
from lightning_dfdl.smoothing.noise import Batch, Copies, Phase
from lightning_dfdl.smoothing.precision import Precision
from lightning_dfdl.smoothing.randomness import Randomness
from lightning_dfdl.smoothing.scores import Output, ScoreReader, Votes, describe

T = TypeVar("T")
BATCH_SIZE = 1000  # until a trial finds a better one
_GROUPS = 64  # batches vote in this many separate tallies, which should agree
ONE_AT_A_TIME = "Or pass batch_size=1, which is slow, and certifies the model as it runs on one input at a time."


def out_of_memory(error: BaseException) -> bool:
    """Tell whether an error says so. Only CUDA's has a class of its own."""
    words = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(word in str(error) for word in words)


class Voter:
    """The base classifier on one device, in one precision.

    Attributes:
        batch_size: The most copies in a forward pass. It halves when memory runs out.
        layout: The context that gives the weights their memory format.
        precision: The name of the precision that is in effect.
    """

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        precision: Precision | None = None,
        reader: ScoreReader | None = None,
        batch_size: int = BATCH_SIZE,
    ) -> None:
        switches.check_environment(device)
        self.model, self.device, self.batch_size = model, device, batch_size
        self.reader, self.asked = reader or ScoreReader(), precision or Precision()
        self._converted = None if self.asked.convert is None else Substitutes(model, self.asked.convert)
        self.layout: Callable[[], AbstractContextManager[Any]] = nullcontext
        self.channels_last = False
        with self.running():
            weight, found = first_weight(model), precisions.in_effect(model, device)
        self.dtype = None if weight is None else weight.dtype
        self.precision = found if self.asked.name in precisions.NAMES else self.asked.name

    @cached_property
    def randomness(self) -> Randomness:
        """The generators from which the model itself may draw."""
        return Randomness(self.model, self.device)

    @cached_property
    def _has_float64(self) -> bool:
        try:
            torch.zeros(1, dtype=torch.float64).to(self.device)
        except (TypeError, RuntimeError):  # Apple's MPS
            return False
        return True

    @contextmanager
    def running(self) -> Iterator[None]:
        """Hold the model in this voter's precision and memory format, without gradients."""
        with ExitStack() as stack:
            if self._converted is not None:
                stack.enter_context(self._converted.in_place())
            for context in (torch.no_grad, switches.switches_off, self.asked.context, self.layout):
                stack.enter_context(context())
            yield

    def place(self, x: Any) -> Any:
        """Move a clean example to the device, in a precision no lower than its own or the model's, if there is one."""
        if not isinstance(x, Tensor):
            return x
        if not x.is_floating_point():
            return x.to(self.device)
        dtype = torch.promote_types(x.dtype, self.dtype or x.dtype)
        if dtype == torch.float64 and self._has_float64:
            return x.to(self.device).to(dtype)
        return x.to(torch.float32 if dtype == torch.float64 else dtype).to(self.device)

    def forward(self, batch: Batch) -> Any:
        """Return what the model makes of a batch. Call it inside :meth:`running`."""
        if isinstance(batch, Tensor) and batch.is_floating_point():
            layout = torch.channels_last if self.channels_last and batch.ndim == 4 else torch.preserve_format
            batch = batch.to(self.dtype or batch.dtype, memory_format=layout)
        return self.model(batch)

    def logits(self, batch: Batch) -> dict[Output, Tensor]:
        """Return each output's scores, (batch, classes). Call it inside :meth:`running`."""
        return self.reader.read(self.forward(batch), batch)

    def seeded_logits(
        self, batch: Batch, seed: int = 0, watch: AbstractContextManager[Any] | None = None
    ) -> dict[Output, np.ndarray[Any, Any]]:
        """Return the scores of a check's batch on the host, with the model's own randomness fixed."""
        spare = batch.clone() if isinstance(batch, Tensor) else [x[:] for x in batch]  # a model may edit its input
        with self.running(), self.randomness.seeded(seed), watch or nullcontext():
            found = self.logits(spare)
        return {name: logits.detach().cpu().double().numpy().copy() for name, logits in found.items()}

    def fitting(self, work: Callable[[], T]) -> T:
        """Do work that reads ``batch_size``, and do it again with half of that while memory runs out."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if self.batch_size == 1 or not out_of_memory(error):
                    raise
            self.batch_size //= 2

    def votes(self, copies: Copies, phase: Phase, start: int, stop: int, what: str) -> Votes:
        """Count the votes of some copies. A second try sees the same ones, so running out of memory changes nothing."""
        return self.fitting(lambda: self.count(copies.batches(phase, start, stop, self.batch_size), what))

    def count(self, batches: Iterable[Batch], what: str) -> Votes:
        """Count each class's votes. The host waits for the device once, after the last batch."""
        tallies: dict[Output, Tensor] = {}
        with self.running():
            for number, batch in enumerate(batches):
                for name, logits in self.logits(batch).items():
                    classes = logits.shape[1]
                    if name not in tallies:
                        tallies[name] = logits.new_zeros((_GROUPS, classes + 1), dtype=torch.int64)
                    # max() hands on a NaN from anywhere in the row; those rows vote in an extra slot.
                    top, choice = logits.max(dim=1)
                    choice = choice.masked_fill(top.isnan(), classes)
                    tallies[name][number % _GROUPS].scatter_add_(0, choice, torch.ones_like(choice))
        together = torch.cat([tally[: number + 1].to(self.device) for tally in tallies.values()], dim=1).cpu().numpy()
        parts = np.split(together, np.cumsum([tally.shape[1] for tally in tallies.values()])[:-1], axis=1)
        return {name: self._checked(name, part, what) for name, part in zip(tallies, parts, strict=True)}

    def _checked(self, name: Output, groups: np.ndarray[Any, Any], what: str) -> list[int]:
        *votes, broken = groups.sum(axis=0).tolist()
        if broken:
            outside = ", or probabilities outside [0, 1]," if self.reader.gives_probability(name) else ""
            raise SetupError(
                f"On {what}, {describe(name)} holds NaN logits{outside} for {broken} noisy copies. Noise takes inputs "
                "outside their usual range, and a deletion may leave no token: look for a log, a root, a division or "
                "an overflow in the model."
            )
        if len(groups) > 1 and statistics.uneven(groups[:, np.argmax(votes)], groups.sum(axis=1)):
            raise SetupError(
                f"On {what}, {describe(name)} votes differently from batch to batch, so its rows are not independent "
                "and no certificate would hold. Draw any randomness for each row, and keep no state between calls. "
                + ONE_AT_A_TIME
            )
        return list(votes)
