"""From one input, through every predictor, to the reasoner: the model that is certified."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from lightning_dfdl._namespaces import Container
from lightning_dfdl.card.clause_set import checked_names
from lightning_dfdl.card.diagnosis import Diagnosis
from lightning_dfdl.card.reasoner import CARDReasoner
from lightning_dfdl.core.outputs import scores_in
from lightning_dfdl.errors import DataError, SetupError, suggest
from lightning_dfdl.smoothing.arguments import checked_sigma, whole_number
from lightning_dfdl.smoothing.augmentation import with_noise
from lightning_dfdl.smoothing.modules import check_model, evaluating, first_weight
from lightning_dfdl.smoothing.noise import as_input

_ACTIVATIONS = ("softmax", "sigmoid")


def logits_in(returned: Any) -> Tensor:
    """Return a network's logits: the tensor itself, or those of a Hugging Face output or a dict."""
    logits = scores_in(returned)
    if not isinstance(logits, Tensor):
        raise SetupError(f"A network returns a {type(returned).__name__}. Return logits, or a dict that has 'logits'.")
    return logits


class Predictor(Container):
    """A network whose logits, in order, stand for the named predicates.

    Args:
        network: From a batch to logits (batch, predicates), or to a Hugging Face output or a dict with ``logits``.
        predicates: A name for each logit.
        activation: ``"softmax"`` where exactly one of the predicates is true, and ``"sigmoid"`` otherwise.

    Example:
        >>> Predictor(nn.Identity(), ["furry", "flippers"], "sigmoid")(torch.zeros(1, 2)).tolist()
        [[0.5, 0.5]]
    """

    def __init__(self, network: nn.Module, predicates: Iterable[str], activation: str) -> None:
        super().__init__()
        check_model(network)
        self.network, self.predicates, self.activation = network, checked_names("predicates", predicates), activation
        if activation not in _ACTIVATIONS:
            raise SetupError(f"activation cannot be {activation!r}. {suggest(activation, _ACTIVATIONS)}")
        if len(self.predicates) < (2 if activation == "softmax" else 1):
            raise SetupError("A predictor needs a predicate, and a softmax needs two. For one logit, use 'sigmoid'.")

    def forward(self, x: Tensor) -> Tensor:
        """Return confidences, (batch, predicates)."""
        logits = logits_in(self.network(x))
        logits = logits[:, None] if logits.ndim == 1 else logits
        if logits.shape[1:] != (len(self.predicates),):
            raise SetupError(
                f"The predictor of {self.predicates[0]!r} returns shape {tuple(logits.shape)}, "
                f"and names {len(self.predicates)} predicates. Name one for each logit."
            )
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return logits.softmax(dim=1) if self.activation == "softmax" else logits.sigmoid()


class _Wired(nn.Module):
    """A reasoner with the columns that it reads, since predicates are matched by name."""

    columns: Tensor | None

    def __init__(self, reasoner: CARDReasoner, available: Sequence[str]) -> None:
        super().__init__()
        if not isinstance(reasoner, CARDReasoner):
            raise SetupError(f"reasoner must be a CARDReasoner or a dict of them, got a {type(reasoner).__name__}.")
        self.reasoner = reasoner
        columns = _columns(reasoner.clauses.predicates, available)
        in_order = columns == list(range(len(available)))
        self.register_buffer("columns", None if in_order else torch.tensor(columns), persistent=False)

    def forward(self, s: Tensor) -> Any:
        # A softmax or a sigmoid is in range, or NaN, which reaches the logits. So nothing waits for the device.
        return self.reasoner(s if self.columns is None else s.index_select(1, self.columns), check=False)


class CARDPipeline(Container):
    """Every predictor sees the same input, so one noisy copy goes through all of them.

    Args:
        predictors: Between them, they give each predicate of the clauses, in any order.
        reasoner: With a dict of reasoners, the output is a dict of logits, from one pass over the predictors.
        backbone: Runs once, and the predictors are heads on its output. Without one, they take the input itself.

    Attributes:
        diagnosis: What ``fit_pipeline`` found on held-out examples. ``None`` for a pipeline that you put together.

    Example:
        >>> from lightning_dfdl.card import main_clauses
        >>> clauses = main_clauses(["cat", "whale"])
        >>> pipeline = CARDPipeline([Predictor(nn.Linear(8, 2), clauses.predicates, "softmax")], CARDReasoner(clauses))
        >>> pipeline(torch.randn(4, 8)).shape
        torch.Size([4, 2])
    """

    diagnosis: Diagnosis | None = None

    def __init__(
        self,
        predictors: Iterable[Predictor],
        reasoner: CARDReasoner | Mapping[str, CARDReasoner],
        *,
        backbone: nn.Module | None = None,
    ) -> None:
        super().__init__()
        listed = list(predictors)
        if not all(isinstance(one, Predictor) for one in listed):
            raise SetupError("Wrap each network as Predictor(network, predicates, activation).")
        self.predictors = nn.ModuleList(listed)
        self.predicates = checked_names("predictors", [name for one in listed for name in one.predicates])
        self.groups = [one.predicates for one in listed if one.activation == "softmax"]
        self.backbone = nn.Identity() if backbone is None else backbone
        self.names = checked_names("reasoner", list(reasoner)) if isinstance(reasoner, Mapping) else None
        reasoners = reasoner.values() if isinstance(reasoner, Mapping) else [reasoner]
        self.reasoners = nn.ModuleList(_Wired(one, self.predicates) for one in reasoners)

    @property
    def reasoner(self) -> Any:
        """The reasoner, or the dict of them."""
        found = [one.reasoner for one in self.reasoners]
        return found[0] if self.names is None else dict(zip(self.names, found, strict=True))

    def confidences(self, x: Tensor, predicates: Sequence[str] | None = None) -> Tensor:
        """Return the predictors' outputs, in the order of ``predicates``; by default of ``self.predicates``."""
        features = self.backbone(x)
        s = torch.cat([predictor(features) for predictor in self.predictors], dim=1)
        return s if predicates is None else s[:, _columns(predicates, self.predicates)]

    def forward(self, x: Tensor) -> Any:
        """Return the reasoner's logits, or a dict with each reasoner's."""
        return self.reason(self.confidences(x))

    def reason(self, s: Tensor) -> Any:
        """Do the second half of ``forward``, from what ``confidences(x)`` returned."""
        logits = [reasoner(s) for reasoner in self.reasoners]
        return logits[0] if self.names is None else dict(zip(self.names, logits, strict=True))

    @torch.no_grad()
    def noisy_confidences(
        self, batches: Iterable[Any], sigma: float, predicates: Sequence[str], *, copies: int = 1, seed: int = 0
    ) -> TensorDataset:
        """Return ``(confidences, y)`` for noisy copies of batches ``(x, y)``, such as a validation loader's.

        Fit a reasoner or a ``ConfidenceModel`` on it. Never pass the examples that you will certify.
        """
        sigma, copies, weight = checked_sigma(sigma), whole_number("copies", copies), first_weight(self)
        assert weight is not None  # every reasoner has weights
        generator = torch.Generator(weight.device).manual_seed(seed)
        rows, labels = [], []
        with evaluating(self):
            for x, y in batches:
                clean = as_input(x, "A batch").to(weight.dtype).to(weight.device)  # MPS takes no float64
                for _ in range(copies):
                    rows.append(self.confidences(with_noise(clean, sigma, generator), predicates).cpu())
                    labels.append(torch.as_tensor(y).cpu())
        if not rows:
            raise DataError("There are no batches. Pass a loader of (x, y) with at least one.")
        return TensorDataset(torch.cat(rows), torch.cat(labels))


def _columns(wanted: Sequence[str], available: Sequence[str]) -> list[int]:
    column = {name: index for index, name in enumerate(available)}
    for name in wanted:
        if name not in column:
            raise SetupError(f"No predictor gives the predicate {name!r}. {suggest(name, available)}")
    return [column[name] for name in wanted]
