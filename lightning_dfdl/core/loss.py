"""The rule loss, for any training loop.

With z(x) the input of the model's last layer, h the concept head, and x' a counterfactual:

    L = (1 - alpha) L_task + alpha [beta CE(h(z(x)), c_y) + (1 - beta) (cost(h(z(x'))) + cost(model(x')))]

That is for rules with neither a target nor the level of a hint. A rule with a target adds its own adapting weight
times a hinge, and a hint its cost at the task's weight. Every term is divided by the batch size, and not by the rows
that a rule reached, so that several ranks compute what one process would. With one answer a token or
pixel, a row's cost is the mean over the positions that the term covers. ``core/balance.py`` then keeps the rules'
effect to the rows that they speak of.
"""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dfdl._files import check_version
from lightning_dfdl.core.balance import Balance, Budget, RulesPull, kinds_of, one_way_rules
from lightning_dfdl.core.batch import RuleBatch
from lightning_dfdl.core.containers import to_device
from lightning_dfdl.core.entry_costs import EntryCosts, by_rules, counted, picked
from lightning_dfdl.core.flat import added_up, at, flattened, on_counterfactuals, on_real_rows, pooled
from lightning_dfdl.core.hardest import hardest
from lightning_dfdl.core.head import ConceptHead, with_few_concepts
from lightning_dfdl.core.labels import check_labels
from lightning_dfdl.core.layers import Layer
from lightning_dfdl.core.outputs import OutputReader, Pull, Scores
from lightning_dfdl.core.pooling import Pooling, check_pooling
from lightning_dfdl.core.positions import KEPT, LABELLED, Shape
from lightning_dfdl.core.progress import Progress
from lightning_dfdl.core.scale import Scale
from lightning_dfdl.core.step import RuleStep, Watcher
from lightning_dfdl.core.tracing import Reading, Tracer
from lightning_dfdl.core.weights import AdaptingWeights
from lightning_dfdl.errors import SetupError, log, suggest
from lightning_dfdl.migrations.callback_state import rule_loss_attributes
from lightning_dfdl.rules.predictions import Bools
from lightning_dfdl.rules.rule import parts, swept
from lightning_dfdl.rules.ruleset import RuleSet, check_rules
from lightning_dfdl.rules.targets import concept_weights
from lightning_dfdl.rules.terms import SameDecision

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
        balanced: Keep the rules' effect to the rows that they speak of. ``False`` is the DFDL paper's plain formula.
        steps: The optimizer steps of the whole run, if you know them. The rules then give way sooner in a short one.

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
        balanced: bool = True,
        steps: float = math.inf,
    ) -> None:
        super().__init__()
        check_rules(rules)
        if on not in _PLACES:
            raise SetupError(f"on={on!r} is not known. {suggest(on, _PLACES)}")
        if not head_lr > 0:
            raise SetupError(f"head_lr is {head_lr}. Give a positive learning rate.")
        check_pooling(rules, pooling)
        self.rules, self.on, self.beta = rules, on, check_weight("beta", beta)
        # Kept from nn.Module, which would make submodules of the user's own layer or pooling.
        vars(self).update(
            alpha=alpha if callable(alpha) else check_weight("alpha", alpha), layer=layer, pooling=pooling
        )
        self.balanced, self.steps, self.updates = balanced and on != "head", steps, 0
        space, named = rules.compiled.space, (name for rule in rules for part in parts(rule) for name in part.names)
        self.concept_head = ConceptHead(with_few_concepts(space, named) if self.balanced else space, head_lr)
        self.adapting = AdaptingWeights(rules)
        self.scale, self.balance = Scale(), Balance()
        self._compile()

    def _compile(self) -> None:
        """Sort the rules into their kinds, and build their costs."""
        rules, compiled, space = self.rules, self.rules.compiled, self.rules.compiled.space
        self._shoulds = ~self.adapting.adapts & ~compiled.hints  # those that share alpha
        self.one_way, self.progress = one_way_rules(rules), Progress(rules)
        self._kinds = kinds_of(rules)
        self._hinged = self.adapting.adapts | [any(part.on_scores for part in parts(rule)) for rule in rules]
        self._squared = np.array([SameDecision() in terms for terms in compiled.terms]) & ~self._hinged
        self.sweeps = np.array([swept(rule) is not None for rule in rules])
        self.has_head = bool(self._shoulds.any() and space.concepts) and (self.beta > 0 or self.on != "output")
        self.trains_on_counterfactuals = self.beta < 1 or not self._shoulds.all()
        of_head = self.concept_head.space
        for_head = [
            [term for part in parts(rule) for term in part.for_head(of_head)] if should and self.has_head else []
            for rule, should in zip(rules, self._shoulds, strict=True)
        ]
        self._on_output = np.array([self.on != "head" or not terms for terms in for_head])
        self._head_costs = EntryCosts(of_head, for_head, [False] * len(rules), of_head=True)
        self.output_costs = EntryCosts(space, compiled.terms, self.adapting.adapts.tolist(), hints=compiled.hints)
        # A mean binary cross-entropy divides by the labels too. Unscaled, these terms would swamp it.
        self._labels = len(space.labels) if space.multilabel else 1
        self._reader = OutputReader(space, self.pooling)
        self._uses_all_labels = True
        self._watcher: tuple[weakref.ref[nn.Module], Watcher] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_watcher": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(rule_loss_attributes(state, Scale(), Balance()))  # type: ignore[no-untyped-call]
        self._compile()

    @property
    def head(self) -> nn.Linear | None:
        """The concept head, once the first step has built it."""
        return self.concept_head.linear

    def gave_way(self) -> Bools:
        """Return which rules their budget held back in the last step. This waits for the device."""
        return np.asarray((self.balance.factors < 1).cpu().numpy() @ self._kinds)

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
        counting = self.training and bool(self.adapting.adapts.any())

        def by_rule(flat: RuleBatch, logits: Tensor, earlier: Tensor | None) -> Tensor:
            found = list(self.output_costs(logits, flat, earlier))
            costs = by_rules(logits, flat, found, len(self.rules))
            return torch.cat([costs[None], counted(costs, flat, found)]) if counting else costs

        costs = added_up(by_rule, made, logits, earlier)
        if counting:
            self.adapting.observe(costs.detach()[1:].float())
        return (costs[0] if counting else costs) / (made.size * self._labels)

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
            self._watcher = weakref.ref(model), self.watcher(model, replays=False)
        with self._watcher[1].step(batch) as step:
            yield step

    def watcher(self, model: nn.Module, *, replays: bool, call: int | None = None) -> Watcher:
        """Return what follows a model from step to step. With ``replays``, counterfactuals run the whole step."""
        self._reader = OutputReader(self.rules.compiled.space, self.pooling)
        tracer = Tracer(model, self._reader, self.layer, call, replays=replays, training=True, features=self.has_head)
        return Watcher(model, tracer, self._total)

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

    def learned(self) -> dict[str, Any]:
        """Return all that training changes, as tensors and built-in types."""
        return {
            "head": self.concept_head.state_dict(),
            "weights": self.adapting.state_dict(),
            "scale": self.scale.state_dict(),
            "balance": self.balance.state_dict(),
        }

    def restore(self, state: dict[str, Any]) -> int:
        """Take up what ``learned`` gave, or start anew where it lacks a part. Return the head's kept concepts."""
        self.adapting.load_state_dict(state.get("weights"))
        self.scale.load_state_dict(state.get("scale"))
        self.balance.load_state_dict(state.get("balance"))
        self.progress, head, space = Progress(self.rules), state.get("head"), self.rules.compiled.space
        if head and len(self.concept_head.space.concepts) < len(space.concepts) <= len(head["concepts"]):
            self.concept_head = self.concept_head.over(space)  # it was stored with an output for every concept
            self._compile()
        return self.concept_head.load_state_dict(head)

    def get_extra_state(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, "updates": self.updates, **self.learned()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        check_version(state.get("version", STATE_VERSION), STATE_VERSION, "The RuleLoss's state")
        self.restore(state)
        self.updates = state["updates"]

    def alpha_at(self, step: int) -> float:
        """Return alpha after so many optimizer steps."""
        return check_weight(f"alpha at step {step}", self.alpha(step)) if callable(self.alpha) else self.alpha

    def _total(self, step: RuleStep, task: Tensor, made: RuleBatch, alpha: float | None) -> Tensor:
        """Run the model on all that the formula needs, and return the whole loss."""
        alpha = self.alpha_at(self.updates) if alpha is None else alpha
        if alpha == 0:
            return task
        made, after, before, features = self.as_read(made), None, None, None
        step.read_real(task, made)
        pull = self._pull(step, task, made)
        made = replace(made, used=None if pull is None else torch.linalg.norm(pull.gradient, 1, 1) != 0)
        if self._measures_scale and self.scale.starting and made.labelled:
            real = flattened(on_real_rows(made))
            self.scale.note_real(at(step.real_scores(made).values, real.after), _values(real.made, task.device))
        if self.trains_on_counterfactuals and not step.skips(made):
            made = self._hardest(step, made) if made.more else made
            after, before = step.read_counterfactuals(made)
            if not self.adapting.adapts.all():
                self.progress.observe(made, after.scores.logits(), None if before is None else before.scores.logits())
        if self.has_head and (self.beta > 0 or (step.is_first and self.on == "head")):
            features = step.real_features(made)
        if step.is_first:
            self._check(step, task, made, pull, features)
        with torch.autocast(task.device.type, enabled=False):
            total, step.terms = self.formula(task, alpha, made, features, after, before, pull)
        return total

    def formula(
        self,
        task: Tensor,
        alpha: float,
        made: RuleBatch,
        features: Tensor | None,
        after: Reading | None,
        before: Reading | None,
        pull: Pull | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the total and its terms, from the real rows' features, the counterfactuals and the task's pull."""
        alpha_of_shoulds, beta, terms = alpha * bool(self._shoulds.any()), self.beta, {"task_loss": task}
        own, per_row = 1 - alpha_of_shoulds, 1 / (made.size * self._labels)
        unit, units, hinge_unit = self._units(task, made, after, pull)

        # (1 - alpha) L_task + alpha beta CE(h(z(x)), c_y)
        total = own * task
        if features is not None and beta > 0:
            terms["concept_loss"] = added_up(self._concept_cost, on_real_rows(made), features) * per_row
            total = total.add(unit * terms["concept_loss"], alpha=alpha * beta)
        if after is None:
            return total, terms

        if self.balanced and self._uses_all_labels and made.positions and made.positions.tries[0].covers(KEPT):
            kept = added_up(self._label_cost, on_counterfactuals(made, KEPT), after.scores.logits())
            total = total.add(self._task_unit * kept, alpha=own * per_row)

        # + alpha (1 - beta) (cost(h(z(x'))) + cost(model(x'))), rule by rule. Targets and hints have their own weights.
        costs = []
        if after.features is not None and self.on != "output":
            on_head = added_up(self._head_cost, made, after.features) * per_row
            terms["head_loss"] = on_head.sum()
            costs.append(on_head * (unit * (alpha * (1 - beta))))
        if self._on_output.any():
            on_output = self.forward(after.scores, made, before and before.scores)
            terms["output_loss"] = on_output.sum()
            fixed = np.where(self._shoulds, alpha * (1 - beta) * self._on_output, own * self.rules.compiled.hints)
            fixed, adapts = to_device(np.stack([fixed, self.adapting.adapts]), on_output.device, on_output.dtype)
            costs.append(on_output * (units * fixed.addcmul(adapts, self.adapting.on(on_output.device))))
        by_rule = sum(costs[1:], costs[0])
        if pull is None or not (self.balanced and self.one_way.any()):
            return total + by_rule.sum(), terms

        # The rules that pull one way are held to their budget, and offset on the rows that they do not speak of.
        kinds = to_device(self._kinds, by_rule.device, by_rule.dtype)
        gradient = self._reader.gradient((kinds @ costs[-1]).sum(), after.source, made.shape())
        of_rules = RulesPull.of(pull.gradient[:0] if gradient is None else gradient, made, self._kinds)
        budget = Budget.at(self.updates, self.steps, alpha)
        factors, offset = self.balance(pull, of_rules, hinge_unit.detach() / self._labels, own, budget)
        return total + by_rule.dot((factors - 1) @ kinds + 1) + offset, terms

    @property
    def _measures_scale(self) -> bool:
        return self.rules.compiled.space.regression and (self.balanced or bool(self._hinged.any()))

    @property
    def _task_unit(self) -> Tensor:
        """The size of the user's loss over that of the usual mean."""
        return self.scale.units()[1] if self.rules.compiled.space.regression else self.balance.last_unit

    def _units(self, task: Tensor, made: RuleBatch, after: Reading | None, pull: Pull | None) -> tuple[Any, Any, Any]:
        """Return what puts a cost in the units of the task's loss: for the head, for each rule, and for a hinge."""
        if not self._measures_scale:
            unit = self.balance.unit(pull) if self.balanced and pull is not None else 1.0
            return unit, unit, unit
        gain = None
        if after is not None:
            targets = _values(flattened(on_real_rows(made)).made, task.device)
            outputs = at(after.scores.values.detach(), flattened(on_counterfactuals(made, LABELLED)).after)
            self.output_costs.spread, gain = self.scale.measure(task, targets, outputs)
        spread, size = (value.to(task.device) for value in self.scale.units())
        hinged, squared = to_device(np.stack([self._hinged, self._squared]), task.device)
        others = size * torch.where(squared, 1.0, spread) if self.balanced else 1.0
        units = None if gain is None else torch.where(hinged, gain, others)
        return size * spread.square() if self.balanced else 1.0, units, gain

    def _pull(self, step: RuleStep, task: Tensor, made: RuleBatch) -> Pull | None:
        """Return the task's pull. Where compiled code hides it, the usual loss on the real rows stands in."""
        pull = step.pull(task, made)
        if pull is not None or step.source is None or step.is_first or not made.labelled:
            return pull
        if not self._uses_all_labels:
            raise SetupError(
                "The step's loss leaves some labels out, and compiled code hides which, so rules might train on them. "
                "Compile the network and not the whole module, or set the labels that are left out to -100."
            )

        cost = added_up(self._label_cost, on_real_rows(made), step.source_scores(made).logits())
        return step.pull(cost * self._task_unit / (made.size * self._labels), made)

    def _hardest(self, step: RuleStep, made: RuleBatch) -> RuleBatch:
        """The tries run with gradients on, as a step may tell its own runs apart by that. Their graphs are dropped."""

        def logits(batch: Any, shape: Shape) -> Tensor:
            return step.aside(batch, shape).scores.logits().detach()

        tries = [logits(batch, made.shape(n)) for n, batch in enumerate((made.batch, *made.more))]
        compares_rows = made.before is not None and (self.rules.compiled.compares & ~self.sweeps).any()
        earlier = logits(made.before, made.shape_before) if compares_rows else None
        with torch.autocast(tries[0].device.type, enabled=False):
            return hardest(self.output_costs, made, tries, earlier, self.sweeps)

    def _check(self, step: RuleStep, task: Tensor, made: RuleBatch, pull: Pull | None, features: Tensor | None) -> None:
        if self.on == "head" and features is not None and not features.requires_grad:
            raise SetupError(
                "The trunk is frozen, or the model is a single layer, so the concept head cannot teach it anything. "
                "Use on='both' or on='output', which also train the last layer."
            )
        self._uses_all_labels = check_labels(self.rules, made, pull)
        if self.balanced and pull is None and self.one_way.any():
            log.info(
                "The rules are not balanced, since the outputs that they read were not found in the step's own loss. "
                "So they may shift rows that they do not speak of. Pass the layer= that gives the logits, if one does."
            )

    def _label_cost(self, flat: RuleBatch, logits: Tensor, _: None) -> Tensor:
        """Return the usual loss against the entries' labels."""
        costs = self.output_costs.against_labels(self.output_costs.geometry.prepared(logits), flat.rows, flat.targets)
        return costs.dot(to_device(flat.weights, costs.device, costs.dtype))

    def _head_cost(self, flat: RuleBatch, features: Tensor, _: None) -> Tensor:
        logits = self.concept_head(features)
        return by_rules(logits, flat, list(self._head_costs(logits, flat)), len(self.rules))

    def _concept_cost(self, flat: RuleBatch, features: Tensor, _: None) -> Tensor:
        """Return the head's cross-entropy against the concepts of the real rows' labels."""
        if flat.targets is None:
            raise SetupError("The concept head learns from the rows' labels. Give the RuleBatch `targets`, or beta=0.")
        rows, concepts, shares = concept_weights(self.concept_head.space, flat.targets)
        costs = picked(self.concept_head(features).log_softmax(dim=1), rows, concepts)
        weights = to_device(shares * flat.weights[rows], costs.device, costs.dtype)
        return costs.dot(weights if flat.used is None else weights * flat.used[to_device(rows, costs.device)])


def _values(flat: RuleBatch, device: torch.device) -> Tensor:
    """Return a regression's (rows, 1) targets, with NaN where the user's loss does not pull, unless it fits all."""
    if flat.targets is None:
        return torch.zeros(0, device=device)
    values = to_device(flat.targets, device, torch.float32)
    return values if flat.used is None else values.masked_fill(~flat.used[:, None] & flat.used.any(), torch.nan)
