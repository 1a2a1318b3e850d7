"""Logic distillation (Hu et al., 2016): a student imitates its own prediction, projected onto the rules."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_dfdl.drawing.choosing import Chooser
from lightning_dfdl.drawing.maker import Maker, Request
from lightning_dfdl.rules.binding import named_rows
from lightning_dfdl.rules.draws import Draws
from lightning_dfdl.tasks.variants.knowledge import Knowledge
from lightning_dfdl.tasks.variants.learner import Learner, labels_of, loader
from lightning_dfdl.tasks.variants.problem import Batch, Problem

STRENGTH = 6.0  # their C: an outcome that breaks a rule keeps exp(-C) of its weight
_RAMP = 0.2  # the share of training over which the teacher gains its full say


def projected_labels(logits: Tensor, wanted: Tensor) -> Tensor:
    """Return each label's probability under q(y) ~ p(y) exp(-C [no label of a set is on]), one set after another."""
    chances = logits.double().sigmoid()
    for members in wanted.unbind(dim=1):
        none_on = torch.where(members, 1 - chances, 1.0).prod(dim=1, keepdim=True)
        chances = torch.where(members, chances / (1 - (1 - math.exp(-STRENGTH)) * none_on), chances).clamp(max=1)
    return chances.to(logits.dtype)


def projected_values(values: Tensor, wanted: Tensor, edges: Tensor) -> Tensor:
    """Return the nearest value in a wanted bin, which is the projection's mode under a hard rule."""
    for members in wanted.unbind(dim=1):
        nearest = values.clamp(edges[:, 0], edges[:, 1])
        best = torch.where(members, (nearest - values).abs(), torch.inf).argmin(dim=1, keepdim=True)
        values = torch.where(members.any(dim=1, keepdim=True), nearest.gather(1, best), values)
    return values


class Student(Learner):
    """The semi-supervised form. Its unlabelled inputs are counterfactuals, so it sees what DFDL sees."""

    def __init__(self, problem: Problem, imitation: float, seed: int) -> None:
        super().__init__(problem)
        self._imitation, self._rng = imitation, np.random.default_rng(seed)
        self._knowledge, self._maker = Knowledge(problem.rules), Maker(Chooser(problem.rules))

    def _counterfactuals(self, records: list[Any]) -> list[Any]:
        frame, where = self.problem.rules.compiled.conditions.frame(records), named_rows("training")
        standing, draws = self._maker.standing(frame, where), Draws(self._rng.integers(2**63, size=len(records)))
        drawn, _ = self._maker.chooser.draw(standing, draws, None)
        return self._maker.make(Request(frame, drawn, draws, where, standing=standing)).frame.records()

    def _with_unlabelled(self, samples: Sequence[tuple[Any, Any]]) -> Batch:
        records = [record for record, _ in samples]
        records += self._counterfactuals(records)
        return self.encode(records) | {"labels": labels_of(samples), "wanted": self._knowledge.wanted(records)}

    def train_dataloader(self) -> DataLoader[Any]:
        return loader(self.problem.train, self.problem.batch_size, self._with_unlabelled, shuffle=True)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        outputs, labels, edges = self(batch), batch["labels"], self._knowledge.edges
        if edges is None:
            teacher = projected_labels(outputs.detach(), batch["wanted"])
        else:
            teacher = projected_values(outputs.detach(), batch["wanted"], edges.to(self.device))
        share = self._imitation * min(1.0, self.global_step / (_RAMP * self.problem.steps))
        return (1 - share) * self.loss(outputs[: len(labels)], labels) + share * self.loss(outputs, teacher)
