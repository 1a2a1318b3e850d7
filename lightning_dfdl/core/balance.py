"""Keeping a rule's effect to the rows that it speaks of.

A loss's *pull* is its gradient at the model's logits. A rule such as a floor only ever pulls one way, so the cheapest
way to obey it is to shift every row. Three things prevent that, and all are read off the pulls:

- Rule costs are measured in the *unit* of the task's loss, so a sum trains as a mean does.
- One-way rules together have a *budget*: a share of the task's pull.
- Their net pull is *offset* by an opposite one on the real rows that no such rule matches.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_dfdl.core.batch import RuleBatch
from lightning_dfdl.core.containers import to_device
from lightning_dfdl.core.labels import matched_rows
from lightning_dfdl.core.outputs import Pull
from lightning_dfdl.rules.matchers import Always
from lightning_dfdl.rules.predictions import Bools
from lightning_dfdl.rules.ruleset import RuleSet

EARLY_SHARE, LATE_SHARE = 1.5, 0.08  # of the task's pull, at the default alpha
LEAST_BUDGET = 0.01  # in units, so that a model which fits its task perfectly still learns its rules
MOST_OFFSET = 0.5  # as a share of the task's pull. More than that unsettles the layers below the output
MOST_SHIFT = 4.0  # of a real row's logit
FULL_RUN, _MOST_EARLY_STEPS = 480, 300
_STEPS_REMEMBERED, _UNIT_READ_EVERY = 10, 16


def one_way_rules(rules: RuleSet) -> Bools:
    """Return which rules pull some rows one way and say nothing of the others.

    A rule that compares two inputs pulls both ways. A hint, and a rule that always applies, are meant for every row.
    """
    everywhere = np.array([type(rule.when) is Always and rule.where is None for rule in rules])
    return np.asarray(~(everywhere | rules.compiled.paired | rules.compiled.hints))


def share_at(step: int, steps: float, alpha: float) -> float:
    """Return the share of the task's pull that one-way rules may have, in a run of so many optimizer steps.

    A high share at first lets the network set units aside for the rules. Under the low one that follows, it keeps what
    costs the task little, and gives up the rest. A short run has no time to recover, so it starts lower.

    >>> [round(share_at(step, 600, 0.2), 2) for step in (0, 240, 300, 360, 600)]
    [1.5, 1.5, 0.35, 0.08, 0.08]
    """
    early_steps, early = min(0.4 * steps, _MOST_EARLY_STEPS), EARLY_SHARE * min(steps / FULL_RUN, 1) ** 3
    progress = min(max(2 * (step / early_steps - 1), 0), 1)
    return float(max(early, LATE_SHARE) ** (1 - progress) * LATE_SHARE**progress * 4 * alpha / max(1 - alpha, 1e-3))


def unit_of(task: Pull) -> Tensor:
    """Return how many times as hard a classifier's loss pulls as a mean cross-entropy would, or 0 if that is unclear.

    A cross-entropy pulls a logit by p - y. The gradient's sign shows y, so no label is read.
    """
    gradient, p = task.gradient, task.probabilities
    assert p is not None
    if task.softmax:
        largest = gradient.abs().argmax(dim=1, keepdim=True)
        gradient, p = gradient.gather(1, largest), p.gather(1, largest)
    used = gradient != 0
    error, count = (torch.where(gradient > 0, p, 1 - p) * used).sum(), used.sum()
    return torch.where(error > 1e-4 * count, gradient.abs().sum() * count / error, 0.0).nan_to_num(0, 0)


class RulesPull(NamedTuple):
    """The pull of the one-way rules. Those with a target have a budget of their own, so that neither kind starves.

    Attributes:
        sizes: (2,) the summed size of each kind's pull: that of the shoulds, and that of the rules with a target.
        net: (2, width) what is left of it when opposite pulls cancel.
        unmatched: (rows x positions,) 1 where no such rule matches the real batch, and otherwise 0.
    """

    sizes: Tensor
    net: Tensor
    unmatched: Tensor

    @classmethod
    def of(cls, gradient: Tensor, made: RuleBatch, kinds: Bools) -> "RulesPull":
        """Sum up a (rows x positions, width) gradient. ``kinds`` is (2, rules)."""
        served = np.zeros((2, made.size))
        kind, entries = np.nonzero(kinds[:, made.rules])
        served[kind, made.rows[entries]] = 1
        by_kind = to_device(served.repeat(len(gradient) // made.size, axis=1), gradient.device, gradient.dtype)
        unmatched = to_device(~matched_rows(made, kinds[0] | kinds[1]), gradient.device, gradient.dtype)
        return cls(by_kind @ gradient.abs().sum(dim=1), by_kind @ gradient, unmatched)


class Balance:
    """The unit, and the recent pulls. They are alike on all ranks, and stay on the model's device.

    Attributes:
        alone: Whether this process trains by itself, even if it belongs to a process group.
        factors: The share of their costs that the two kinds of one-way rule were last allowed.
    """

    def __init__(self) -> None:
        self._batches = self._balanced = 0
        self.alone, self.factors = False, torch.ones(2, dtype=torch.float32)
        self._unit = torch.zeros((), dtype=torch.float32)
        self._recent = torch.zeros(6, dtype=torch.float32)

    def unit(self, task: Pull) -> Tensor:
        """Return the largest ``unit_of`` so far. Smoothed or soft labels can only make it seem smaller."""
        self._unit = self._unit.to(task.gradient)
        if self._batches < _STEPS_REMEMBERED or self._batches % _UNIT_READ_EVERY == 0:
            self._unit = torch.maximum(self._unit, self._mean(unit_of(task)))
        self._batches += 1
        return self.last_unit

    @property
    def last_unit(self) -> Tensor:
        """The same without a new batch. It is 1 until a batch has shown it."""
        return torch.where(self._unit > 0, self._unit, 1.0)

    def __call__(self, task: Pull, rules: RulesPull, unit: Tensor, own: float, share: float) -> tuple[Tensor, Tensor]:
        """Return the (2,) factors that keep one-way rules within their budgets, and the offset as a loss of value 0.

        Args:
            task: The task's pull on the real batch.
            rules: The one-way rules' pull on the counterfactuals.
            unit: The pull of a rule that every counterfactual breaks, at a weight of 1.
            own: The task's weight.
            share: As ``share_at`` gives it.
        """
        sizes, p = task.gradient.abs().sum(dim=1), task.probabilities
        used = sizes.sign()
        others = used * rules.unmatched
        # In proportion to p (1 - p), an offset acts as a shift of the logits, and spares the rows that are certain.
        room = others[:, None] if p is None else others[:, None] * p.addcmul(p, p, value=-1)
        totals = torch.stack([sizes, sizes * others, used, others]).sum(dim=1)
        sums = self._mean(torch.cat([totals, rules.sizes, rules.net.flatten(), room.sum(dim=0)]))
        pulls, by_label = sums[:6], sums[6:].view(3, -1)

        self._balanced += 1
        recent = self._recent.to(pulls)
        moved = recent.lerp(pulls, 1 / min(self._balanced, _STEPS_REMEMBERED))
        self._recent = torch.where(moved.isfinite(), moved, recent)
        (of_task, of_others, all_rows, other_rows), of_rules = self._recent[:4], self._recent[4:]
        # A rule may overrule the labels of the rows that it matches. They then pull harder than other rows do.
        share_of_others = other_rows / all_rows
        opposed = own * (of_task - of_others / share_of_others).clamp(min=0)
        budget = torch.maximum(opposed.mul(2).add(of_task, alpha=share), LEAST_BUDGET * unit) / share_of_others
        self.factors = (budget / of_rules).nan_to_num(1.0).clamp(max=1)

        # What those labels pull back needs no offset.
        left = (self.factors - opposed / of_rules.sum()).clamp(min=0) @ by_label[:2]
        left = left * (-MOST_OFFSET * of_task / left.abs().sum()).clamp(min=-1)
        most = own * MOST_SHIFT * (of_task if p is None else unit) / sums[2]
        offset = room * (left / by_label[2]).clamp(-most, most).nan_to_num()
        if p is not None and task.softmax:
            offset = offset.addcmul(p, offset.sum(dim=1, keepdim=True), value=-1)
        term = (offset * task.logits).nansum()
        return self.factors, (term - term.detach()).nan_to_num()

    def _mean(self, values: Tensor) -> Tensor:
        if self.alone or not torch.distributed.is_initialized():
            return values
        torch.distributed.all_reduce(values)
        return values / torch.distributed.get_world_size()

    def state_dict(self) -> dict[str, Any]:
        """Return the state, in built-in types."""
        counts = {"batches": self._batches, "balanced": self._balanced}
        return counts | {"unit": self._unit.item(), "recent": self._recent.tolist()}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Restore the state, or start anew."""
        state = state or Balance().state_dict()
        self._batches, self._balanced = state["batches"], state["balanced"]
        self._unit, self._recent = (torch.tensor(state[key], dtype=torch.float32) for key in ("unit", "recent"))
