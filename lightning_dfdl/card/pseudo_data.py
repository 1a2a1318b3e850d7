"""Simulated confidences on which to fit clause weights, with no images."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_dfdl._namespaces import DataModule
from lightning_dfdl.card.clause_set import ClauseSet
from lightning_dfdl.card.confidences import ConfidenceModel
from lightning_dfdl.card.statement import Direction, Literal
from lightning_dfdl.errors import SetupError
from lightning_dfdl.smoothing.arguments import whole_number


def implied_truth(clauses: ClauseSet) -> tuple[Tensor, Tensor]:
    """Return the predicates' true values in each kind of member of each class, and those kinds' classes.

    A class meets every literal of its ``and`` bodies. It meets one literal of each ``class => or``, and one of all
    its other sufficient literals, such as a hierarchy's leaves: each choice is a kind. The rest is false, except
    where being false would imply another class.
    """
    column = {name: index for index, name in enumerate(clauses.predicates)}
    background = [False] * len(column)
    fixed: dict[str, list[Literal]] = {name: [] for name in clauses.classes}
    leaves: dict[str, list[Literal]] = {name: [] for name in clauses.classes}
    choices: dict[str, list[list[Literal]]] = {name: [] for name in clauses.classes}
    for one in clauses.statements:
        each_suffices = one.direction is not Direction.NECESSARY and (one.disjunction or len(one.body) == 1)
        for name, negated in one.body:
            background[column[name]] |= each_suffices and negated
        if each_suffices and one.direction is Direction.SUFFICIENT:
            leaves[one.label] += one.body
        elif one.disjunction:
            choices[one.label].append(list(one.body))
        else:
            fixed[one.label] += one.body
    rows, labels = [], []
    for label, name in enumerate(clauses.classes):
        open_leaves = [leaf for leaf in dict.fromkeys(leaves[name]) if leaf not in fixed[name]]
        pools = [pool for pool in (*choices[name], open_leaves) if pool]
        for kind in range(max(map(len, pools), default=1)):
            row = list(background)
            for predicate, negated in (*(pool[kind % len(pool)] for pool in pools), *fixed[name]):
                row[column[predicate]] = not negated
            rows.append(row)
            labels.append(label)
    return torch.tensor(rows), torch.tensor(labels)


class PseudoDataModule(DataModule):
    """Batches ``(confidences, class)``: a random class, its predicates' true values, and a predictor's doubt.

    Every epoch and every rank draws its own rows. The ranks share an epoch's ``rows_per_class`` between them.

    Args:
        clauses: Gives the classes and the predicates.
        confidences: A ``ConfidenceModel``, or one accuracy for all predicates.
        truth: ``(values, classes)``: a 0/1 row over the predicates for each kind of example, such as a hierarchy's
            leaves, and each kind's class index. By default it is read from the clauses.
        rows_per_class: An epoch's rows, over the number of classes.
        batch_size: Rows a batch.
        seed: Decides the draws.

    Example:
        >>> data = PseudoDataModule(ClauseSet.parse("cat => furry", ["cat", "whale"], ["furry"]), 0.9, batch_size=64)
        >>> [tuple(part.shape) for part in next(iter(data.train_dataloader()))]
        [(64, 1), (64,)]
    """

    def __init__(
        self,
        clauses: ClauseSet,
        confidences: ConfidenceModel | float = 0.9,
        *,
        truth: tuple[Any, Any] | None = None,
        rows_per_class: int = 10_000,
        batch_size: int = 2048,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if not isinstance(confidences, ConfidenceModel):
            confidences = ConfidenceModel.from_accuracy(clauses.predicates, confidences)
        if confidences.predicates != clauses.predicates:
            raise SetupError("The ConfidenceModel has other predicates, or another order. Use clauses.predicates.")
        self.confidences = confidences
        self.rows = whole_number("rows_per_class", rows_per_class) * len(clauses.classes)
        self.batch_size, self.seed = whole_number("batch_size", batch_size), whole_number("seed", seed, least=0)
        self.values, self.labels = implied_truth(clauses) if truth is None else _checked_truth(clauses, *truth)
        for group in confidences.dirichlets:
            if len(wrong := (self.values[:, list(group)].sum(dim=1) != 1).nonzero()):
                raise SetupError(
                    f"Exactly one of the softmax group of {clauses.predicates[group[0]]!r} must be true, and that "
                    f"fails for the class {clauses.classes[self.labels[wrong[0, 0]]]!r}. Pass truth=(values, classes)."
                )
        self._chances = (1 / torch.bincount(self.labels).double()[self.labels] / len(clauses.classes)).numpy()

    def draw(self, rows: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Return simulated confidences and their classes."""
        kinds = torch.from_numpy(rng.choice(len(self.labels), size=rows, p=self._chances))
        return self.confidences.sample(self.values, kinds, rng), self.labels[kinds]

    def train_dataloader(self) -> Any:
        return _Batches(self, self.rows, training=True)

    def val_dataloader(self) -> Any:
        return _Batches(self, max(self.rows // 20, 1), training=False)


class _Batches:
    """Whole batches, drawn on demand. It is no DataLoader, so Lightning adds no sampler."""

    def __init__(self, data: PseudoDataModule, rows: int, *, training: bool) -> None:
        self.data, self.training = data, training
        self.rows = -(-rows // (data.trainer.world_size if data.trainer else 1))

    def __len__(self) -> int:
        return -(-self.rows // self.data.batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        data, trainer = self.data, self.data.trainer
        rank, epoch = (trainer.global_rank, trainer.current_epoch) if trainer else (0, 0)
        rng = np.random.default_rng(np.random.SeedSequence(data.seed, spawn_key=(rank, self.training * (epoch + 1))))
        for start in range(0, self.rows, data.batch_size):
            yield data.draw(min(data.batch_size, self.rows - start), rng)


def _checked_truth(clauses: ClauseSet, values: Any, classes: Any) -> tuple[Tensor, Tensor]:
    table, labels = torch.as_tensor(values).cpu(), torch.as_tensor(classes).cpu()
    shape = (labels.numel(), len(clauses.predicates))
    if labels.ndim != 1 or table.shape != shape or not ((table == 0) | (table == 1)).all():
        raise SetupError(f"truth needs 0/1 values of shape {shape}, one row a class index, got {tuple(table.shape)}.")
    if set(labels.tolist()) != set(range(len(clauses.classes))):
        raise SetupError(f"truth needs a row for each class index from 0 to {len(clauses.classes) - 1}, and no other.")
    return table.bool(), labels.long()
