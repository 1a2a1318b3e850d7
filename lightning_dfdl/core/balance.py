"""Keeping a rule's effect to the rows that it speaks of.

A loss's *pull* is its gradient at the model's logits. A rule such as a floor only ever pulls one way, so the cheapest
way to obey it is to shift every row. Three things prevent that, and all are read off the pulls:

- Rule costs are measured in the *unit* of the task's loss, so a sum trains as a mean does.
- Each kind of one-way rule has a *budget*: a share of the task's pull.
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
from lightning_dfdl.frames.column import Array
from lightning_dfdl.rules.matchers import Always
from lightning_dfdl.rules.predictions import Bools, Floats
from lightning_dfdl.rules.ruleset import RuleSet

EARLY_SHARE, LATE_SHARE = 1.5, 0.08  # of the task's pull, at the default alpha
LEAST_BUDGET = 0.01  # in units, so that a model which fits its task perfectly still learns its rules
MOST_OFFSET = 0.5  # as a share of the task's pull. More than that unsettles the layers below the output
MOST_SHIFT = 4.0  # of a real row's logit
FULL_RUN, _MOST_EARLY_STEPS = 480, 300
_STEPS_REMEMBERED, _UNIT_READ_EVERY = 10, 16
_QUICKER_IN_NUMPY, _TINY = 4096, 1e-20


def one_way_rules(rules: RuleSet) -> Bools:
    """Return which rules pull some rows one way and say nothing of the others.

    A rule that compares two inputs pulls both ways. A hint, and a rule that always applies, are meant for every row.
    """
    everywhere = np.array([type(rule.when) is Always and rule.where is None for rule in rules])
    return np.asarray(~(everywhere | rules.compiled.paired | rules.compiled.hints))


def kinds_of(rules: RuleSet) -> Bools:
    """Return (3, rules) which one-way rules are plain shoulds, shoulds with a target, and musts.

    Each kind has a budget of its own, so that weights which adapt cannot starve the others.
    """
    kinds = np.array([(rule.target is not None) + (rule.level == "must") for rule in rules])
    return np.asarray((kinds == np.arange(3)[:, None]) & one_way_rules(rules))


class Budget(NamedTuple):
    """How hard one-way rules may pull in one step.

    Attributes:
        of_shoulds: Their share of the task's pull.
        of_musts: The musts' share, before ``fullness``.
        fullness: 1 for a run of full length. A short one has no time to recover from what musts cost, and the guard
            keeps those anyway, so this scales their whole budget.
    """

    of_shoulds: float
    of_musts: float
    fullness: float

    @classmethod
    def at(cls, step: int, steps: float, alpha: float) -> "Budget":
        """Return the budget in a run of so many optimizer steps.

        A high share at first lets the network set units aside for the rules. Under the low one that follows, it keeps
        what costs the task little, and gives up the rest.

        >>> [round(Budget.at(step, 600, 0.2).of_musts, 2) for step in (0, 240, 300, 360, 600)]
        [1.5, 1.5, 0.35, 0.08, 0.08]
        """
        fullness, early_steps = min(steps / FULL_RUN, 1) ** 2, min(0.4 * max(steps, 1), _MOST_EARLY_STEPS)
        progress, by_alpha = min(max(2 * (step / early_steps - 1), 0), 1), 4 * alpha / max(1 - alpha, 1e-3)

        def share(early: float) -> float:
            return float(by_alpha * max(early, LATE_SHARE) ** (1 - progress) * LATE_SHARE**progress)

        return cls(share(EARLY_SHARE), share(EARLY_SHARE * fullness), fullness)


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
    """The pull of the one-way rules.

    Attributes:
        gradient: (rows x positions, width) their pull on the counterfactuals.
        served: (kinds, rows x positions) 1 where a counterfactual serves a rule of each kind.
        unmatched: (rows x positions,) where no such rule matches the real batch.
    """

    gradient: Tensor
    served: Floats
    unmatched: Bools

    @classmethod
    def of(cls, gradient: Tensor, made: RuleBatch, kinds: Bools) -> "RulesPull":
        """Tell whose a gradient is. ``kinds`` is as ``kinds_of`` gives it."""
        served = np.zeros((len(kinds), made.size))
        kind, entries = np.nonzero(kinds[:, made.rules])
        served[kind, made.rows[entries]] = 1
        return cls(
            gradient, served.repeat(len(gradient) // made.size, axis=1), ~matched_rows(made, kinds.sum(axis=0) > 0)
        )


def allowed_shares(xp: Any, recent: Array, own: float, budget: Budget, unit: Array) -> tuple[Array, Array]:
    """Return the share of its costs that each kind of rule may have, and the part of that to be offset.

    ``xp`` is NumPy or torch. ``recent`` holds the task's pull on all rows and on the other rows, the number of each,
    and the pull of each kind.
    """
    of_task, of_others, of_rules = recent[0], recent[1], recent[4:] + _TINY
    share_of_others = recent[3] / (recent[2] + _TINY) + _TINY
    # A rule may overrule the labels of the rows that it matches. They then pull harder than other rows do.
    opposed = own * (of_task - of_others / share_of_others).clip(min=0)
    of_shoulds, of_musts = (2 * opposed + share * of_task for share in (budget.of_shoulds, budget.of_musts))
    allowed = (
        xp.stack([of_shoulds, of_shoulds, budget.fullness * of_musts]).clip(min=LEAST_BUDGET * unit) / share_of_others
    )
    factors = (allowed / of_rules).clip(max=1)
    return factors, (factors - opposed / of_rules.sum()).clip(min=0)  # what those labels pull back needs no offset


class _Pulled(torch.autograd.Function):
    """A loss of value 0 with a given gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, gradient: Tensor) -> Tensor:
        ctx.gradient = gradient
        return logits.new_zeros(())

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, None]:
        return scale * ctx.gradient, None


class Balance:
    """The unit, and the recent pulls. They are alike on all ranks, and stay on the model's device.

    Attributes:
        alone: Whether this process trains by itself, even if it belongs to a process group.
        factors: The share of their costs that each kind of one-way rule was last allowed.
    """

    def __init__(self) -> None:
        self._batches = self._balanced = 0
        self.alone, self.factors = False, torch.ones(3, dtype=torch.float32)
        self._unit = torch.zeros((), dtype=torch.float32)
        self._recent = torch.zeros(7, dtype=torch.float32)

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

    @np.errstate(all="ignore")  # a GradScaler lets some steps overflow
    def __call__(self, task: Pull, rules: RulesPull, unit: Tensor, own: float, budget: Budget) -> tuple[Tensor, Tensor]:
        """Return the factors that keep each kind of rule within its budget, and the offset as a loss of value 0.

        Args:
            task: The task's pull on the real batch.
            rules: The one-way rules' pull on the counterfactuals.
            unit: The pull of a rule that every counterfactual breaks, at a weight of 1.
            own: The task's weight.
            budget: This step's.
        """
        like = task.gradient
        xp: Any = np if like.is_cpu and like.numel() <= _QUICKER_IN_NUMPY else torch

        def read(values: Any) -> Array:
            if xp is np and isinstance(values, Tensor):
                return values.numpy()
            return values if xp is np else to_device(values, like.device, like.dtype)

        def tensor(values: Array) -> Tensor:
            return to_device(values, like.device, like.dtype)

        gradient, served, unit_of_rule = read(rules.gradient), read(rules.served), read(unit)
        sizes, of_rules = (xp.linalg.norm(values, 1, 1) for values in (read(like), gradient))
        p = None if task.probabilities is None else read(task.probabilities)
        used = xp.sign(sizes)
        others = used * read(rules.unmatched)
        # In proportion to p (1 - p), an offset acts as a shift of the logits, and spares the rows that are certain.
        room = xp.ones_like(read(like)) if p is None else 1 - p
        room *= others[:, None]
        room *= 1 if p is None else p
        totals = xp.stack([sizes, sizes * others, used, others]).sum(axis=1)
        sums = xp.concatenate([totals, served @ of_rules, (served @ gradient).ravel(), room.sum(axis=0)])
        sums = read(self._mean(tensor(sums)))
        self._balanced += 1
        recent = read(self._recent)
        moved = recent + (sums[:7] - recent) / min(self._balanced, _STEPS_REMEMBERED)
        recent, by_label = xp.where(xp.isfinite(moved), moved, recent), sums[7:].reshape(4, -1)
        factors, to_offset = allowed_shares(xp, recent, own, budget, unit_of_rule)
        self._recent, self.factors, left = tensor(recent), tensor(factors), to_offset @ by_label[:3]
        left = left * (MOST_OFFSET * recent[0] / (abs(left).sum() + _TINY)).clip(max=1)
        most = own * MOST_SHIFT * (recent[0] if p is None else unit_of_rule) / (sums[2] + _TINY)
        shift = (-left / (by_label[3] + _TINY)).clip(-most, most)
        on_sum = room @ shift
        room *= shift  # in place, since with many labels each new array is costly
        if task.softmax:
            room -= p * on_sum[:, None]
        return self.factors, _Pulled.apply(task.logits, tensor(room))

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
