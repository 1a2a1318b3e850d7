"""How sure a predictor is when a predicate is true, and when it is false: the noise of pseudo-data."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import integrate, optimize, special
from torch import Tensor

from lightning_dfdl.card.clause_set import checked_names
from lightning_dfdl.errors import SetupError, suggest
from lightning_dfdl.migrations.confidences import confidence_model_state
from lightning_dfdl.smoothing.arguments import as_number

Floats = NDArray[np.float64]
_QUANTILES = 1024
_TINY = 1e-30
_HALF_REPLAYED_AT = 20  # real rows of one kind; a reasoner would learn fewer by heart


def check_confidences(s: Tensor, predicates: Sequence[str], *, values: bool = True) -> None:
    """Refuse anything but a batch with one confidence in [0, 1] for each predicate."""
    if s.ndim != 2 or s.shape[1] != len(predicates):
        raise SetupError(
            f"Confidences need the shape (batch, {len(predicates)}), one column a predicate, got {tuple(s.shape)}."
        )
    # An exported graph cannot branch on values. Torch 2.6 has only the wider test.
    if not values or getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)() or s.numel() == 0:
        return
    low, high = torch.aminmax(s.detach())
    if not (low >= 0) & (high <= 1):
        row, column = (~((s >= 0) & (s <= 1))).nonzero()[0].tolist()
        raise SetupError(
            f"Confidences must lie in [0, 1], but {predicates[column]!r} is {s[row, column].item():.9g} in row {row}. "
            "Apply a softmax or a sigmoid to the predictors' logits."
        )


@dataclass(frozen=True, eq=False)
class ConfidenceModel:
    """A Beta distribution for each predicate and truth value, or a Dirichlet for a softmax group of predicates.

    Make one with :meth:`from_accuracy` or :meth:`fit`. The distributions are independent, and real predictors are not:
    they see the same noise, and are fooled together. So a fitted model also replays whole real rows.

    >>> model = ConfidenceModel.from_accuracy(["furry", "flippers"], 0.9)
    >>> model.sample(torch.tensor([[1, 0]]), torch.zeros(5, dtype=torch.long), np.random.default_rng(0)).shape
    torch.Size([5, 2])

    Attributes:
        betas: (predicates, 2, 2): the Beta's (a, b) when the predicate is false and when it is true.
        dirichlets: For the columns of each group, a square matrix: row j is the Dirichlet when member j is true.
        real_rows: For each row of true values, as bytes, the confidences that were seen with it.
    """

    predicates: tuple[str, ...]
    betas: Floats
    dirichlets: Mapping[tuple[int, ...], Floats]
    real_rows: Mapping[bytes, Tensor] = field(default_factory=dict, repr=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(confidence_model_state(state))

    @classmethod
    def from_accuracy(
        cls, predicates: Iterable[str], accuracy: float | Mapping[str, float], *, groups: Iterable[Iterable[str]] = ()
    ) -> "ConfidenceModel":
        """Simulate predictors that are right with a stated probability: one for all, or one for each predicate.

        A sigmoid is right on the true side of 1/2. A softmax group is right where its true member is the largest,
        and takes the mean of its members' accuracies.
        """
        names = checked_names("predicates", predicates)
        members = _group_indices(names, groups)
        stated = accuracy if isinstance(accuracy, Mapping) else dict.fromkeys(names, accuracy)
        for name in stated:
            if name not in names:
                raise SetupError(f"accuracy names the unknown predicate {name!r}. {suggest(name, names)}")
        for name in names:
            if not 0 < as_number(stated.get(name)) < 1:
                raise SetupError(f"The accuracy of {name!r} is {stated.get(name)!r}. Give one between 0 and 1.")
        values = np.array([float(stated[name]) for name in names])
        # Beta(a, 1) passes 1/2 with probability 1 - 2^-a.
        a, one = -np.log2(1 - values), np.ones(len(names))
        betas = np.stack([np.stack([one, a], axis=1), np.stack([a, one], axis=1)], axis=1)
        dirichlets = {group: _dirichlet_for(float(values[list(group)].mean()), len(group)) for group in members}
        return cls(names, betas, dirichlets)

    @classmethod
    def fit(
        cls,
        predicates: Iterable[str],
        confidences: Any,
        truth: Any,
        *,
        groups: Iterable[Iterable[str]] = (),
        replay: bool = True,
    ) -> "ConfidenceModel":
        """Match the predictors' outputs on noisy validation data: means, variances, and each group's confusions.

        Args:
            predicates: The columns' names.
            confidences: (rows, predicates). Never use the rows that you will certify.
            truth: 0 or 1, in the same shape.
            groups: The names of each softmax's members.
            replay: Where n rows have the true values that are asked for, make n / (n + 20) of the draws from those.
        """
        names = checked_names("predicates", predicates)
        members = _group_indices(names, groups)
        s, known = torch.as_tensor(confidences).detach().cpu().double(), torch.as_tensor(truth).cpu()
        check_confidences(s, names)
        if known.shape != s.shape or len(s) < 2 or not ((known == 0) | (known == 1)).all():
            raise SetupError(
                f"truth must hold 0 or 1 for each of at least two rows of confidences {tuple(s.shape)}, "
                f"and has shape {tuple(known.shape)}."
            )
        values, true = s.numpy(), known.bool().numpy()
        betas = np.empty((len(names), 2, 2))
        for column in range(len(names)):
            when_false, when_true = values[~true[:, column], column], values[true[:, column], column]
            # A truth value that the rows never show mirrors the other.
            betas[column, 0] = _beta_by_moments(when_false if len(when_false) else 1 - when_true)
            betas[column, 1] = _beta_by_moments(when_true if len(when_true) else 1 - when_false)
        for group in members:
            if (true[:, group].sum(axis=1) != 1).any():
                raise SetupError(f"In each row of truth, exactly one of the group of {names[group[0]]!r} must be 1.")
        dirichlets = {group: _dirichlet_by_moments(values[:, group], true[:, group]) for group in members}
        kinds: dict[bytes, list[int]] = {}
        for row, values_of_row in enumerate(true if replay else ()):
            kinds.setdefault(values_of_row.tobytes(), []).append(row)
        return cls(names, betas, dirichlets, {kind: s[rows].float() for kind, rows in kinds.items()})

    @cached_property
    def _tables(self) -> "_QuantileTables":
        return _QuantileTables(self)

    def sample(self, truth: Tensor, rows: Tensor, rng: np.random.Generator) -> Tensor:
        """Draw confidences for ``truth[rows]``, where ``truth`` holds 0 or 1 for each predicate."""
        s = self._tables.draw(self._tables.starts(truth).index_select(0, rows), rng)
        asked, values = rows.numpy(), truth.bool().numpy()
        for kind in np.unique(asked) if self.real_rows else ():
            if (real := self.real_rows.get(values[kind].tobytes())) is not None:
                places = np.flatnonzero(asked == kind)
                picks = rng.integers(len(real) + _HALF_REPLAYED_AT, size=len(places))
                s.numpy()[places[picks < len(real)]] = real.numpy()[picks[picks < len(real)]]
        return s


class _QuantileTables:
    """Each distribution, tabulated: looking a draw up is many times faster than a Beta or Gamma sampler."""

    def __init__(self, model: ConfidenceModel) -> None:
        levels = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
        places: dict[tuple[float, ...], int] = {}

        def start(*shape: float) -> int:
            return places.setdefault(shape, len(places)) * _QUANTILES

        grouped = {column for group in model.dirichlets for column in group}
        self.singles = torch.tensor(
            [[0, 0] if i in grouped else [start(*shape) for shape in pair] for i, pair in enumerate(model.betas)]
        )
        # A Dirichlet is a row of normalised Gammas. Rounding their shapes by up to 1% lets them share tables.
        self.groups = {
            group: torch.tensor([[start(a) for a in row] for row in np.exp(np.round(np.log(matrix) * 50) / 50)])
            for group, matrix in model.dirichlets.items()
        }
        tables = [(special.betaincinv if len(shape) == 2 else special.gammaincinv)(*shape, levels) for shape in places]
        self.values = torch.from_numpy(np.maximum(np.concatenate(tables), _TINY)).float()

    def starts(self, truth: Tensor) -> Tensor:
        """Return where each entry's table begins."""
        starts = torch.where(truth.bool(), self.singles[:, 1], self.singles[:, 0])
        for group, by_true_member in self.groups.items():
            starts[:, group] = by_true_member[truth[:, group].int().argmax(dim=1)]
        return starts.int()

    def draw(self, starts: Tensor, rng: np.random.Generator) -> Tensor:
        levels = torch.from_numpy(rng.integers(_QUANTILES, size=starts.shape, dtype=np.int32))
        s = self.values.index_select(0, levels.add_(starts).flatten()).view(starts.shape)
        for group in self.groups:
            columns = slice(group[0], group[-1] + 1) if group[-1] - group[0] + 1 == len(group) else list(group)
            s[:, columns] /= s[:, columns].sum(dim=1, keepdim=True)
        return s


def _group_indices(predicates: Sequence[str], groups: Iterable[Iterable[str]]) -> tuple[tuple[int, ...], ...]:
    listed = [checked_names("A group", group) for group in groups]
    for name in checked_names("groups", [name for group in listed for name in group]):
        if name not in predicates:
            raise SetupError(f"groups names the unknown predicate {name!r}. {suggest(name, predicates)}")
    if any(len(group) < 2 for group in listed):
        raise SetupError("A softmax group needs at least two predicates. Leave a single one out of groups.")
    return tuple(tuple(sorted(predicates.index(name) for name in group)) for group in listed)


def _beta_by_moments(values: Floats) -> tuple[float, float]:
    mean = float(np.clip(values.mean(), 1e-4, 1 - 1e-4))
    total = float(np.clip(mean * (1 - mean) / max(values.var(), 1e-12) - 1, 0.05, 1e3))
    return mean * total, (1 - mean) * total


def _dirichlet_by_moments(values: Floats, true: NDArray[np.bool_]) -> Floats:
    """Give each true member its own mean row, drawn towards the group's average by the weight of one example."""
    size = true.shape[1]
    a, b = _beta_by_moments(values[true])  # the true member's marginal sets the spread
    average = np.where(np.eye(size), a, b / (size - 1)) / (a + b)
    means: Floats = (true.T @ values + average) / (true.sum(axis=0)[:, None] + 1)
    return (a + b) * means


def _dirichlet_for(accuracy: float, size: int) -> Floats:
    """Return Dirichlets under which the true member is the largest with that probability."""
    false = 1 / (size - 1)

    def wins(log_true: float) -> float:
        def beats_all(level: float) -> float:
            return float(special.gammainc(false, special.gammaincinv(np.exp(log_true), level)) ** (size - 1))

        return float(integrate.quad(beats_all, 0, 1, epsabs=1e-6)[0])

    low, high = np.log(false) - 4, 4.0
    target = float(np.clip(accuracy, wins(low), wins(high)))
    true = np.exp(optimize.brentq(lambda log_true: wins(log_true) - target, low, high, xtol=1e-4))
    return np.where(np.eye(size), true, false)
