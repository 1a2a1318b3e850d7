"""The classifier that a certificate speaks of."""

import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dfdl.errors import DataError, DFDLWarning, SetupError
from lightning_dfdl.migrations import certificates as migration
from lightning_dfdl.smoothing import fingerprints, independence, preparing, speed, statistics
from lightning_dfdl.smoothing.arguments import checked_failure_prob, whole_number
from lightning_dfdl.smoothing.certificates import Certificates
from lightning_dfdl.smoothing.deletion import Deletion
from lightning_dfdl.smoothing.modules import check_model, device_of, evaluating, placed
from lightning_dfdl.smoothing.noise import Phase
from lightning_dfdl.smoothing.precision import Precision, checked_name, last_certified
from lightning_dfdl.smoothing.procedure import Count, certify_example
from lightning_dfdl.smoothing.scores import LOGITS, Output, ScoreReader
from lightning_dfdl.smoothing.settings import Settings, checked_noise
from lightning_dfdl.smoothing.voting import Voter

_SWAPPING = threading.RLock()  # two threads that each lend a model other weights would not give its own back


class Certified(NamedTuple):
    """A batch's certificates.

    Attributes:
        predictions: (batch,) classes, with -1 to abstain.
        radii: (batch,) certified radii, with 0 where it abstains.
    """

    predictions: Tensor
    radii: Tensor


class SmoothedClassifier(nn.Module):
    """``g(x)``: the class that ``model`` returns most often under noise.

    Deploy this, not ``model``: a certificate says nothing about one forward pass. It runs where the model is. The
    noise is fresh on each call unless ``seed`` is given: an attacker who knows the noise is outside the guarantee.
    A model that returns a dict of logits gets a dict from each method. As in ``certify``, TF32 and torch's other
    precision switches are off during a call.

    Args:
        model: As for ``certify``.
        sigma: The standard deviation of Gaussian noise.
        noise: A ``Deletion``, in place of ``sigma``.
        precision: Lightning's name for the precision to run in, such as ``"bf16-mixed"``. Give the one that was
            certified, ``Certificates.precision``. By default it runs as the model would, under any open autocast,
            and warns if this process certified the model in another precision.
        outputs: As for ``certify``.

    >>> smoothed = SmoothedClassifier(nn.Identity(), sigma=0.5)
    >>> batch = torch.tensor([[2.0, 0.0], [0.0, 2.0], [1.0, 1.0]])
    >>> smoothed(batch, seed=0)
    tensor([ 0,  1, -1])
    >>> smoothed.certify(batch, n=1000, seed=0).radii > 1
    tensor([ True,  True, False])
    """

    def __init__(
        self,
        model: nn.Module,
        sigma: float | None = None,
        *,
        noise: Deletion | None = None,
        precision: str | None = None,
        outputs: str | None = None,
    ) -> None:
        super().__init__()
        check_model(model)
        checked_noise(sigma, noise)
        self.model, self.sigma, self.noise = model, None if sigma is None else float(sigma), noise
        self.precision = None if precision is None else checked_name(precision)
        self._reader = ScoreReader(outputs)
        self._examined: tuple[int, int] | None = None  # which model proved independent, and in batches of how many
        self._width: int | None = None  # the one width of padded inputs, for a model whose scores depend on it

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migration.classifier_state(SmoothedClassifier, state))  # type: ignore[no-untyped-call]

    @classmethod
    def from_certificates(cls, model: nn.Module, certificates: Certificates) -> "SmoothedClassifier":
        """Return the classifier of which some certificates speak, with their noise and in their precision.

        Args:
            model: The model that was certified. Other weights than those that a file records are refused.
            certificates: From ``certify``, or from ``Certificates.read``.
        """
        settings, header = getattr(certificates, "settings", None), getattr(certificates, "header", {})
        if settings is None:
            raise SetupError("These are no Certificates that record their noise. Pass one run of certify.")
        smoothed = cls(model, settings.sigma, noise=settings.deletion, precision=migration.deployed_precision(header))
        smoothed._reader.recorded = header.get("outputs")
        if "weights" in header:
            with smoothed._voter(device_of(model) or torch.device("cpu")) as voter, voter.running():
                if fingerprints.combine([fingerprints.weights_digest(model)]) != header["weights"]:
                    raise SetupError("These certificates speak of other weights. Load those, or certify this model.")
        if "switches" not in header:
            warnings.warn(
                "These certificates do not record torch's precision switches, and this classifier runs with them off. "
                "Certify again if they were made on a GPU, or after torch.set_float32_matmul_precision.",
                DFDLWarning,
                stacklevel=2,
            )
        return smoothed

    def extra_repr(self) -> str:
        return f"{checked_noise(self.sigma, self.noise)}, precision={self.precision}"

    def forward(
        self,
        batch: Any,
        n: int = 1000,
        *,
        failure_prob: float = 0.001,
        batch_size: int | None = None,
        seed: int | None = None,
    ) -> Any:
        """Return ``g(x)`` for each example of a batch, as a tensor of shape (batch,) with -1 to abstain.

        The chance that one of them is a class other than ``g(x)`` is at most ``failure_prob``.

        Args:
            batch: A tensor with the examples along its first dimension, or a list of examples.
            n: The noisy copies of each example.
            failure_prob: The chance of a wrong class, for each example.
            batch_size: The most copies in one forward pass. It halves when memory runs out.
            seed: Decides the noise, with an example's place in the batch.
        """
        classes = self._predictions(batch, n, failure_prob, batch_size, seed)
        found = {name: _like(batch, values, torch.int64) for name, values in classes.items()}
        return found.get(None, found)

    def predict(
        self,
        x: Any,
        n: int = 1000,
        *,
        failure_prob: float = 0.001,
        batch_size: int | None = None,
        seed: int | None = None,
    ) -> Any:
        """Return ``g(x)`` as an int for one example without a batch dimension. The arguments are :meth:`forward`'s.

        A model that returns a dict, or a Hugging Face output, gets a dict of classes under the same keys.
        """
        found = {name: one for name, (one,) in self._predictions([x], n, failure_prob, batch_size, seed).items()}
        return {LOGITS: found[None]} if None in found and self._reader.under_logits else found.get(None, found)

    def certify(
        self,
        batch: Any,
        n: int = 100_000,
        *,
        n0: int = 100,
        failure_prob: float = 0.001,
        bound: str = "top",
        tolerance: float | None = None,
        radii: Any = None,
        batch_size: int | None = None,
        seed: int | None = None,
    ) -> Any:
        """Return ``(predictions, radii)``, each of shape (batch,). The arguments are the function ``certify``'s."""
        settings = Settings.checked(
            self.sigma, n, n0, failure_prob, radii, seed or 0, bound=bound, tolerance=tolerance, noise=self.noise
        )
        rows = self._each(
            batch, settings.n, batch_size, seed, lambda idx, count: certify_example(idx, None, count, settings)
        )
        found = {
            name: Certified(
                _like(batch, [row.predict for row in some], torch.int64),
                _like(batch, [_rounded_down(row.radius) for row in some], torch.float32),
            )
            for name, some in rows.items()
        }
        return found.get(None, found)

    def _predictions(
        self, batch: Any, n: Any, failure_prob: Any, batch_size: Any, seed: Any
    ) -> dict[Output, list[int]]:
        n, failure_prob = whole_number("n", n), checked_failure_prob(failure_prob)
        if n < (needed := statistics.votes_to_decide(failure_prob)):
            raise SetupError(
                f"With n={n}, even a unanimous vote abstains at failure_prob={failure_prob:g}. "
                f"It needs n={needed} or more."
            )

        def decide(_: int, count: Count) -> dict[Output, int]:
            return {name: statistics.winner(votes, failure_prob) for name, votes in count(Phase.PREDICT, 0, n).items()}

        return self._each(batch, n, batch_size, seed, decide)

    @contextmanager
    def _voter(self, device: torch.device) -> Iterator[Voter]:
        converts = self.precision is not None and self.precision.endswith("-true")
        with _SWAPPING if converts else nullcontext(), placed(self.model, device), evaluating(self.model):
            precision = Precision() if self.precision is None else Precision.named(self.precision, self.model, device)
            voter = Voter(self.model, device, precision, self._reader)
            if self.precision is None and (certified := last_certified(self.model)) not in (None, voter.precision):
                warnings.warn(
                    f"This model was certified in the precision {certified}, and now runs in {voter.precision}, where "
                    f"it is another classifier. Pass precision={certified!r} to SmoothedClassifier.",
                    DFDLWarning,
                    stacklevel=6,
                )
            yield voter

    def _each(
        self, batch: Any, n: int, batch_size: Any, seed: Any, work: Callable[[int, Count], Mapping[Output, Any]]
    ) -> dict[Output, list[Any]]:
        """Return what ``work`` makes of each example's votes, as a list for each output."""
        size = None if batch_size is None else whole_number("batch_size", batch_size)
        seed = None if seed is None else whole_number("seed", seed, least=0)
        if isinstance(batch, str | Mapping) or getattr(batch, "ndim", 1) == 0 or not hasattr(batch, "__len__"):
            raise DataError(f"A {type(batch).__name__} is no batch. Pass a tensor or a list of examples.")
        noise = checked_noise(self.sigma, self.noise)
        inputs = [noise.checked(x, "x" if len(batch) == 1 else f"Example {idx}") for idx, x in enumerate(batch)]
        if not inputs:
            return {None: []}
        found: dict[Output, list[Any]] = {}
        with self._voter(device_of(self.model) or getattr(inputs[0], "device", torch.device("cpu"))) as voter:
            copies = [noise.copies(voter.place(x), seed, idx) for idx, x in enumerate(inputs)]
            voter.batch_size = size or speed.first_batch_size(copies[0], voter.device)
            if self._examined != (examined := (id(self.model), min(voter.batch_size, 2))):
                by_width = preparing.examine(voter, copies[:3], n * len(inputs))
                self._examined, self._width = examined, len(inputs[0]) if by_width else None
            if self._width is not None and (odd := [len(x) for x in inputs if len(x) != self._width]):
                raise independence.refuse_widths(self._width, odd[0])
            for idx, some in enumerate(copies):
                for name, value in work(idx, partial(voter.votes, some, what=f"example {idx}")).items():
                    found.setdefault(name, []).append(value)
        return found


def _like(batch: Any, values: list[Any], dtype: torch.dtype) -> Tensor:
    return torch.tensor(values, dtype=dtype).to(batch.device if isinstance(batch, Tensor) else "cpu")


def _rounded_down(radius: float) -> float:
    """Return the largest float32 that is no larger."""
    single = np.float32(radius)
    return float(single if float(single) <= radius else np.nextafter(single, np.float32(0)))
