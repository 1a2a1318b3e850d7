"""The rule loss, for any training loop.

With z(x) the input of the model's last layer, h the concept head, and x' a counterfactual:

    L = (1 - alpha) L_task + alpha [beta CE(h(z(x)), c_y) + (1 - beta) (cost(h(z(x'))) + cost(model(x')))]

That is for rules with neither a target nor the level of a hint. A rule with a target adds its own adapting weight
times a hinge, and a hint its cost at the task's weight. Every term is divided by the batch size, and not by the rows
that a rule reached, so that several ranks compute what one process would. With one answer a token or
pixel, a row's cost is the mean over the positions that the term covers.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dfdl._files import check_version
from lightning_dfdl.core.batch import RuleBatch
from lightning_dfdl.core.containers import to_device
from lightning_dfdl.core.entry_costs import EntryCosts, counted, picked, summed
from lightning_dfdl.core.head import ConceptHead
from lightning_dfdl.core.layers import Layer
from lightning_dfdl.core.outputs import OutputReader, Scores
from lightning_dfdl.core.pooling import Pooling, check_pooling
from lightning_dfdl.core.positions import Shape, added_up, on_real_rows, pooled, without_padding
from lightning_dfdl.core.scale import Scale
from lightning_dfdl.core.step import RuleStep, Watcher
from lightning_dfdl.core.tracing import Reading
from lightning_dfdl.core.weights import AdaptingWeights
from lightning_dfdl.errors import SetupError, suggest
from lightning_dfdl.rules.predictions import Floats
from lightning_dfdl.rules.rule import parts, swept
from lightning_dfdl.rules.ruleset import RuleSet, check_rules
from lightning_dfdl.rules.targets import Targets, concept_weights

STATE_VERSION = 1
_PLACES = ("head", "output", "both")


def check_weight(name: str, value: Any) -> float:
    """Return a loss weight as a float, or refuse it."""
    if isinstance(value, str) or not hasattr(value, "__float__") or not 0 <= value <= 1:
        raise SetupError(f"{name} is {value!r}. Give a number from 0 to 1.")
    return float(value)


def sum_over_ranks(values: Tensor) -> Tensor:
    """Add a tensor up over the default process group, in place and with no barrier."""
    torch.distributed.all_reduce(values)
    return values


def _added(costs: EntryCosts, made: RuleBatch, logits: Tensor, before: Tensor | None = None) -> Tensor:
    """Return the sum of all entries' costs. With none it still depends on the logits, as DDP needs."""
    found = [part.costs.sum() for part in costs(logits, made, before)] or [logits[:0].sum()]
    return sum(found[1:], found[0])


class RuleLoss(nn.Module):
    """The cost of each rule on a batch of counterfactuals, with the concept head and the rules' weights.

    ``DomainFaithfulCallback`` is one user of it, and a plain PyTorch or Fabric loop can be another. It has no
    parameters for your optimizer: ``update`` steps the head and the weights, and ``state_dict`` holds them.

    Args:
        rules: The rules.
        alpha: The weight of the rules, or a function from the number of updates to it. At 0 no rule is trained.
        beta: The share of that weight for the concept head's loss on real rows.
        on: Where the counterfactual term applies: the concept ``"head"``, the model's ``"output"``, or ``"both"``.
        layer: The last layer, or its name. Its input is what the head reads. Defaults to the final ``nn.Linear``.
        pooling: For per-token values, as in ``DomainFaithfulCallback``.
        head_lr: The learning rate of the head's own Adam.

    >>> from torch.utils.data import DataLoader, TensorDataset
    >>> from lightning_dfdl import Rule, RuleLoader, RuleSet
    >>> from lightning_dfdl.rules import Between, SetField
    >>> rules = RuleSet([Rule("risky", Between(low=2, field=1), "wait", SetField(1, 3.0))], labels=["wait", "treat"])
    >>> model, rule_loss = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2)), RuleLoss(rules)
    >>> optimizer = torch.optim.Adam(model.parameters())
    >>> loader = DataLoader(TensorDataset(torch.rand(64, 2), torch.ones(64).long()), batch_size=32)
    >>> for batch, made in RuleLoader(loader, rule_loss):
    ...     with rule_loss.watch(model, batch) as step:
    ...         loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
    ...     step.total(loss, made, lambda batch: model(batch[0])).backward()
    ...     optimizer.step()
    ...     optimizer.zero_grad()
    ...     rule_loss.update()
    >>> rule_loss(model(made.batch[0]), made).shape  # one cost a rule
    torch.Size([1])
    """

    alpha: float | Callable[[int], float]
    layer: Layer | None
    pooling: Pooling | None

    def __init__(
        self,
        rules: RuleSet,
        alpha: float | Callable[[int], float] = 0.2,
        beta: float = 0.5,
        *,
        on: Literal["head", "output", "both"] = "both",
        layer: Layer | None = None,
        pooling: Pooling | None = None,
        head_lr: float = 1e-3,
    ) -> None:
        super().__init__()
        check_rules(rules)
        if on not in _PLACES:
            raise SetupError(f"on={on!r} is not known. {suggest(on, _PLACES)}")
        if not head_lr > 0:
            raise SetupError(f"head_lr is {head_lr}. Give a positive learning rate.")
        check_pooling(rules, pooling)
        space = rules.compiled.space
        self.rules, self.on, self.beta = rules, on, check_weight("beta", beta)
        # Kept from nn.Module, which would make submodules of the user's own layer or pooling.
        vars(self).update(
            alpha=alpha if callable(alpha) else check_weight("alpha", alpha), layer=layer, pooling=pooling
        )
        self.concept_head, self.adapting = ConceptHead(space, head_lr), AdaptingWeights(rules)
        self.updates = 0
        hinged = [rule.target is not None or any(part.on_scores for part in parts(rule)) for rule in rules]
        self._scaled = np.array(hinged) & space.regression
        self.scale = Scale() if self._scaled.any() else None
        self._reader = OutputReader(space, pooling)
        self._hints = rules.compiled.hints
        self._shared = ~self.adapting.adapts & ~self._hints
        self._all_shared, self._any_shared = bool(self._shared.all()), bool(self._shared.any())
        self.has_head = self._any_shared and bool(space.concepts) and (self.beta > 0 or on != "output")
        self.sweeps = np.array([swept(rule) is not None for rule in rules])
        self.trains_on_counterfactuals = self.beta < 1 or not self._all_shared
        self.compares_rows = bool((rules.compiled.compares & ~self.sweeps).any())
        self.output_costs = EntryCosts(space, rules.compiled.terms, self.adapting.adapts.tolist(), hints=self._hints)
        for_head = [
            [term for part in parts(rule) for term in part.for_head(space)] if shared and self.has_head else []
            for rule, shared in zip(rules, self._shared, strict=True)
        ]
        self._head_costs = EntryCosts(space, for_head, [False] * len(rules), of_head=True)
        # A mean binary cross-entropy divides by the labels too. Unscaled, these terms would swamp it.
        self._labels = len(space.labels) if space.multilabel else 1
        self._on_output = np.array([on != "head" or not terms for terms in for_head], dtype=float)
        self._watcher: tuple[weakref.ref[nn.Module], Watcher] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_watcher": None}

    @property
    def head(self) -> nn.Linear | None:
        """The concept head, once the first step has built it."""
        return self.concept_head.linear

    @property
    def weights(self) -> dict[str, float]:
        """The current weight of each rule that has a target."""
        found = zip(self.adapting.names, self.adapting.figures()[0].tolist(), self.adapting.adapts, strict=True)
        return {name: weight for name, weight, adapts in found if adapts}

    def forward(self, scores: Any, made: RuleBatch, before: Any = None) -> Tensor:
        """Return the (rules,) costs, each summed over its counterfactuals and divided by the batch size.

        In training mode, what the rules with a target scored counts towards the next ``update``.

        Args:
            scores: The model's outputs for ``made.batch``: (rows, labels), or one such row for each position.
            made: The counterfactuals.
            before: The outputs for ``made.before``, where there is one.
        """
        if made.more:
            raise SetupError("This RuleBatch holds several tries a row, to choose from. Use rule_loss.watch(...).")
        made = self.as_read(made)
        logits = self._logits(scores, made.shape())
        earlier = None if before is None else self._logits(before, made.shape_before)
        found = (
            self._by_rule(made, logits, earlier)
            if made.positions is None
            else added_up(self._by_rule, made, logits, earlier)
        )
        if found.ndim > 1:
            self.adapting.observe(found.detach()[1:].float())
        return (found[0] if found.ndim > 1 else found) / (made.size * self._labels)

    def _by_rule(self, made: RuleBatch, logits: Tensor, earlier: Tensor | None) -> Tensor:
        """Return the (rules,) summed costs. Where weights adapt, (3, rules): also the entries that break, and all."""
        found = list(self.output_costs(logits, made, earlier))
        costs = summed(logits, [(made.rules[part.entries], part.costs) for part in found], len(self.rules))
        if not (self.training and self.adapting.adapts.any()):
            return costs
        return torch.cat([costs[None], counted(costs, made, found)])

    def _logits(self, scores: Any, rows: Shape) -> Tensor:
        return (scores if isinstance(scores, Scores) else self._reader.read(scores, rows)).logits()

    def as_read(self, made: RuleBatch) -> RuleBatch:
        """Return the batch as this loss reads it: with ``pooling``, row by row, even if it has positions."""
        if made.positions is None or self.pooling is None:
            return made
        self._reader.pool.warn()
        return pooled(made, self.rules.compiled.space)

    @contextmanager
    def watch(self, model: nn.Module, batch: Any) -> Iterator[RuleStep]:
        """Watch the model run on a real batch. Afterwards, the step's ``total`` adds the rules to your loss.

        Args:
            model: The module that holds every layer, wrapped by DDP or Fabric or not.
            batch: The real batch, on its device.
        """
        if self._watcher is None or self._watcher[0]() is not model:
            self._watcher = weakref.ref(model), Watcher(self, model, replays=False)
        with self._watcher[1].step(batch) as step:
            yield step

    def update(self, *, loss_scale: float | Tensor | None = None, clip: float | None = None) -> None:
        """Step the head and the rules' weights. Call it after each optimizer step, on every rank.

        Args:
            loss_scale: What a GradScaler multiplied the loss by.
            clip: The largest norm of the head's gradient.
        """
        ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        add_up = sum_over_ranks if ranks > 1 else None
        self.concept_head.step(add_up, ranks, loss_scale, clip)
        self.adapting.update(add_up)
        self.updates += 1
        if self._watcher is not None:
            self._watcher[1].finish()

    def get_extra_state(self) -> dict[str, Any]:
        state = {"head": self.concept_head.state_dict(), "weights": self.adapting.state_dict(), "updates": self.updates}
        return state | {"version": STATE_VERSION, "scale": self.scale and self.scale.state_dict()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        check_version(state.get("version", STATE_VERSION), STATE_VERSION, "The RuleLoss's state")
        self.concept_head.load_state_dict(state["head"])
        self.adapting.load_state_dict(state["weights"])
        self.updates = state["updates"]
        if self.scale is not None:
            self.scale.load_state_dict(state.get("scale"))

    def alpha_at(self, step: int) -> float:
        """Return alpha after so many optimizer steps."""
        return check_weight(f"alpha at step {step}", self.alpha(step)) if callable(self.alpha) else self.alpha

    def combined(
        self,
        task: Tensor,
        alpha: float,
        made: RuleBatch,
        features: Tensor | None,
        after: Reading | None,
        before: Reading | None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the formula's total and its terms, from the real rows' features and the counterfactuals' readings."""
        own, shared = 1 - alpha * self._any_shared, alpha * (1 - self.beta)
        total, terms, per_row = own * task, {"task_loss": task}, 1 / (made.size * self._labels)
        if features is not None and self.beta > 0:
            if made.positions is None:
                targets = made.real_labels
                terms["concept_loss"] = self._concept_cost(features, targets, per_row)
            else:
                terms["concept_loss"] = added_up(self._concept_cost_at, on_real_rows(made), features) * per_row
            total = total.add(terms["concept_loss"], alpha=alpha * self.beta)
        if after is None:
            return total, terms
        if after.features is not None and self.on != "output":
            flat = made.positions is None
            cost = self._head_cost(made, after.features) if flat else added_up(self._head_cost, made, after.features)
            terms["head_loss"] = cost * per_row
            total = total.add(terms["head_loss"], alpha=shared)
        one_weight = self._all_shared and self.on != "head" and self.scale is None
        if one_weight and made.positions is None:  # no cost per rule is needed
            earlier = before and before.scores.logits()
            terms["output_loss"] = _added(self.output_costs, made, after.scores.logits(), earlier) * per_row
            total = total.add(terms["output_loss"], alpha=shared)
        elif self._on_output.any():
            costs = self._costs_beside(task, made, after.scores, before and before.scores)
            fixed = np.where(self._shared, shared * self._on_output, own * self._hints)
            fixed, adapts = to_device(np.stack([fixed, self.adapting.adapts]), costs.device, costs.dtype)
            terms["output_loss"] = costs.sum()
            total = total + costs.dot(fixed.addcmul(adapts, self.adapting.on(costs.device)))
        return total, terms

    def _head_cost(self, made: RuleBatch, features: Tensor, _: None = None) -> Tensor:
        return _added(self._head_costs, made, self.concept_head(features))

    def _costs_beside(self, task: Tensor, made: RuleBatch, after: Scores, before: Scores | None) -> Tensor:
        """Return the rules' costs, with a regression's hinges in the units of the task's loss."""
        if self.scale is None:
            return self.forward(after, made, before)
        self.output_costs.spread, gain = self.scale.measure(task, *without_padding(made, after.values))
        costs = self.forward(after, made, before)
        return torch.where(to_device(self._scaled, costs.device), costs * gain, costs)

    def _concept_cost_at(self, positions: RuleBatch, features: Tensor, _: None) -> Tensor:
        return self._concept_cost(features, positions.targets, positions.weights)

    def _concept_cost(self, features: Tensor, targets: Targets | None, scale: float | Floats) -> Tensor:
        """Return the head's cross-entropy against the concepts of the real rows' labels."""
        if targets is None:
            raise SetupError("The concept head learns from the rows' labels. Give the RuleBatch `targets`, or beta=0.")
        space = self.rules.compiled.space
        if targets.ndim == 1 and not self.rules.concepts and isinstance(scale, float):  # the concepts are the labels
            logits, labels = self.concept_head(features), to_device(targets, features.device)
            return nn.functional.cross_entropy(logits, labels, ignore_index=-1, reduction="sum") * scale
        rows, concepts, shares = concept_weights(space, targets)
        costs = picked(self.concept_head(features).log_softmax(dim=1), rows, concepts)
        scale = scale[rows] if isinstance(scale, np.ndarray) else scale
        return costs.dot(to_device(shares * scale, costs.device, costs.dtype))
