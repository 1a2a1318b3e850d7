"""Composing the loss: the user's own, and the three rule terms."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_dfdl.errors import SetupError
from lightning_dfdl.rules._counterfactuals import NO_RULE
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.training._batches import Packed
from lightning_dfdl.training._goals import RuleCosts
from lightning_dfdl.training._head import ConceptHead
from lightning_dfdl.training._internals import is_logged_step, uses_reentrant_checkpointing
from lightning_dfdl.training._isolation import SpareBuffers, isolated
from lightning_dfdl.training._reader import Access, Reader, Reading
from lightning_dfdl.training._steps import Step


def check_weight(name: str, value: Any) -> float:
    """Return a loss weight as a float, or refuse it."""
    if isinstance(value, str) or not hasattr(value, "__float__") or not 0 <= value <= 1:
        raise SetupError(f"{name} is {value!r}. Give a number from 0 to 1.")
    return float(value)


@dataclass(frozen=True)
class Weights:
    """How the terms are weighed."""

    alpha: float | Callable[[int], float]
    beta: float
    on: Literal["head", "output", "both"]

    def alpha_at(self, step: int) -> float:
        """Return alpha after so many optimizer steps."""
        return check_weight(f"alpha at step {step}", self.alpha(step)) if callable(self.alpha) else self.alpha


class Objective:
    """The loss of ``loss.py``, for one module."""

    def __init__(self, module: Any, rules: RuleSet, weights: Weights, access: Access, head: ConceptHead) -> None:
        self._module, self.weights, self._forwarded, self.head = module, weights, access.forward is not None, head
        self._costs = RuleCosts(rules)
        needs_head = weights.beta > 0 or weights.on != "output"
        self.reader = Reader(module, rules._space, access, training=True, features=needs_head)
        self._buffers: SpareBuffers | None = None
        self._checked = False

    def compose(self, loss: Tensor, alpha: float, batch: Any, packed: Packed, replay: Step) -> Tensor:
        """Return the whole loss, while the reader still holds the calls of the user's step."""
        module, facts, beta, on = self._module, packed.facts, self.weights.beta, self.weights.on
        assert facts.targets is not None
        rows, made, first = len(facts.rules), None, not self._checked
        real = None if self._forwarded else self.reader.of_step(batch, rows)
        # Ranks must run the same layers, so only a lone process may skip a batch that no rule reaches.
        if beta < 1 and (module.trainer.world_size > 1 or (facts.rules != NO_RULE).any()):
            made = self._run_aside(packed.counterfactual, rows, replay)
        if real is None and (beta > 0 or (first and on == "head")):
            real = self._real_beside_forward(batch, rows, replay)
        if first:
            self._check(loss, real)

        terms = {}
        with torch.autocast(loss.device.type, enabled=False):
            if real is not None and beta > 0:
                targets = facts.targets if facts.mixed_targets is None else facts.mixed_targets
                terms["concept_loss"] = self._costs.concept(self.head(real.features), targets)
            if made is not None and on != "output":
                terms["head_loss"] = self._costs.head(self.head(made.features), facts.rules, facts.targets)
            if made is not None and on != "head":
                terms["output_loss"] = self._costs.output(made.scores, facts.rules, facts.targets)
            total = (1 - alpha) * loss
            for name, term in terms.items():
                total = total.add(term, alpha=alpha * (beta if name == "concept_loss" else 1 - beta))
        if self._buffers is not None:
            self._buffers.cover_backward(total, loss)
        if first or is_logged_step(module.trainer):  # logging takes as long as a small model's whole step
            self._log({"task_loss": loss, **terms}, rows)
        return total

    def _log(self, terms: dict[str, Tensor], rows: int) -> None:
        on, unreached = self.weights.on, terms["task_loss"].new_zeros(())
        used = {"head_loss": on != "output", "output_loss": on != "head"} if self.weights.beta < 1 else {}
        for name, value in ({name: unreached for name in used if used[name]} | terms).items():
            self._module.log(f"dfdl/{name}", value, on_step=True, on_epoch=False, batch_size=rows)

    def finish(self) -> None:
        """Make sure that the model has its own buffers, also after a backward pass that failed."""
        if self._buffers is not None:
            self._buffers.take_out()
            self._buffers = None

    def _run_aside(self, batch: Any, rows: int, replay: Step) -> Reading:
        with isolated(self._module, self._module.device) as self._buffers:
            return self.reader.of_run(batch, rows, replay)

    def _real_beside_forward(self, batch: Any, rows: int, replay: Step) -> Reading:
        if self.reader.layer is None:
            self._run_aside(batch, rows, replay)  # shows which layer is meant
        features = self.reader.features_of_step(batch, rows)
        return self._run_aside(batch, rows, replay) if features is None else Reading(features, None)

    def _check(self, loss: Tensor, real: Reading | None) -> None:
        self._checked = True
        if self.weights.on == "head" and real is not None and not real.features.requires_grad:
            raise SetupError(
                "The trunk is frozen, or the model is a single layer, so the concept head cannot teach it anything. "
                "Use on='both' or on='output', which also train the last layer."
            )
        wrapper = self._module.trainer.strategy.model
        under_ddp = isinstance(wrapper, torch.nn.parallel.DistributedDataParallel) and not wrapper.static_graph
        if under_ddp and uses_reentrant_checkpointing(loss):
            raise SetupError(
                "Reentrant activation checkpointing cannot run a layer twice under DDP, and counterfactuals need that. "
                "Checkpoint with use_reentrant=False, or use DDPStrategy(static_graph=True)."
            )
