"""How sure a predictor is when a predicate is true, and when it is false: the noise of pseudo-data."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import integrate, optimize, special
from torch import Tensor

from lightning_dfdl.card.clause_set import checked_names
from lightning_dfdl.errors import SetupError, suggest
from lightning_dfdl.smoothing.settings import as_number

Floats = NDArray[np.float64]
_QUANTILES = 1024
_TINY = 1e-30


def check_confidences(s: Tensor, predicates: Sequence[str], *, values: bool = True) -> None:
    """Refuse anything but a batch with one confidence in [0, 1] for each predicate."""
    if s.ndim != 2 or s.shape[1] != len(predicates):
        raise SetupError(
            f"Confidences need the shape (batch, {len(predicates)}), one column a predicate, got {tuple(s.shape)}."
        )
    if not values or s.numel() == 0:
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

    Make one with :meth:`from_accuracy` or :meth:`fit`.

    Attributes:
        shapes: (predicates, 2, 2): the Beta's (a, b) when the predicate is false and when it is true. In a group,
            ``a`` is that predicate's Dirichlet parameter.
    """

    predicates: tuple[str, ...]
    groups: tuple[tuple[int, ...], ...]
    shapes: Floats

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
        shapes = np.stack([np.stack([one, a], axis=1), np.stack([a, one], axis=1)], axis=1)
        for group in map(list, members):
            shapes[group, :, 0] = _dirichlet_for(float(values[group].mean()), len(group))
        return cls(names, members, shapes)

    @classmethod
    def fit(
        cls, predicates: Iterable[str], confidences: Any, truth: Any, *, groups: Iterable[Iterable[str]] = ()
    ) -> "ConfidenceModel":
        """Match the means and variances of the predictors' outputs on noisy validation data.

        ``confidences`` and the 0/1 ``truth`` are (rows, predicates). Never use the rows that you will certify.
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
        shapes = np.empty((len(names), 2, 2))
        for column in range(len(names)):
            when_false, when_true = values[~true[:, column], column], values[true[:, column], column]
            # A truth value that the rows never show mirrors the other.
            shapes[column, 0] = _beta_by_moments(when_false if len(when_false) > 1 else 1 - when_true)
            shapes[column, 1] = _beta_by_moments(when_true if len(when_true) > 1 else 1 - when_false)
        for group in map(list, members):
            if (true[:, group].sum(axis=1) != 1).any():
                raise SetupError(f"In each row of truth, exactly one of the group of {names[group[0]]!r} must be 1.")
            a, b = _beta_by_moments(values[:, group][true[:, group]])  # the true member's marginal
            shapes[group, :, 0] = b / (len(group) - 1), a
        return cls(names, members, shapes)

    @cached_property
    def _quantiles(self) -> Tensor:
        """Tabulate each distribution: looking a draw up is many times faster than a Beta or Gamma sampler."""
        grouped = {column for group in self.groups for column in group}
        levels = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
        tables: dict[tuple[float, ...], Floats] = {}
        rows = []
        for column, pair in enumerate(self.shapes):
            for a, b in pair:
                key = (a,) if column in grouped else (a, b)
                if key not in tables:
                    inverse = special.gammaincinv if column in grouped else special.betaincinv
                    tables[key] = np.maximum(inverse(*key, levels), _TINY)
                rows.append(tables[key])
        return torch.from_numpy(np.concatenate(rows)).float()

    def sample(self, truth: Tensor, rng: np.random.Generator) -> Tensor:
        """Draw confidences for 0/1 truths of shape (rows, predicates)."""
        levels = torch.from_numpy(rng.integers(_QUANTILES, size=truth.shape, dtype=np.int16))
        tables = truth.int() + 2 * torch.arange(truth.shape[1], dtype=torch.int32)
        s = self._quantiles.index_select(0, tables.mul_(_QUANTILES).add_(levels).flatten()).view(truth.shape)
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


def _dirichlet_for(accuracy: float, size: int) -> tuple[float, float]:
    """Return the false and the true members' parameters, for which the true member wins with that probability."""
    false = 1 / (size - 1)

    def wins(log_true: float) -> float:
        def beats_all(level: float) -> float:
            return float(special.gammainc(false, special.gammaincinv(np.exp(log_true), level)) ** (size - 1))

        return float(integrate.quad(beats_all, 0, 1, epsabs=1e-6)[0])

    low, high = np.log(false) - 4, 4.0
    target = float(np.clip(accuracy, wins(low), wins(high)))
    return false, float(np.exp(optimize.brentq(lambda log_true: wins(log_true) - target, low, high, xtol=1e-4)))
