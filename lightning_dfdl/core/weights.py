"""The weights of the rules that have a target, moved by dual ascent until each target is met and no further."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_dfdl.rules.predictions import Floats
from lightning_dfdl.rules.ruleset import RuleSet

START, LEAST, MOST = 1.0, 1e-3, 100.0
RATE = 0.01  # of a weight's logarithm, in one optimizer step
AIM = 0.5  # of the share that may break a rule, since new rows break it more often than those trained on
MOST_ODDS = 4.0
_STATE = ("weight", "broken", "seen")


class AdaptingWeights:
    """One multiplier a rule. All of it lives on the model's device, so that a step never waits for that.

    With v the recent share of a rule's counterfactuals that break it, and e the share that may, each optimizer step
    multiplies the weight by ``exp(RATE * clip((v - e) / e, -1, 5))``. Recent means the last 1 / e or so.
    """

    def __init__(self, rules: RuleSet) -> None:
        self.names = [rule.name for rule in rules]
        self.adapts = np.array([rule.target is not None for rule in rules])
        self.targets = np.array([rule.target or 0.0 for rule in rules])
        self._allowed = torch.tensor(np.maximum(AIM * (1 - self.targets), 1e-4), dtype=torch.float32)
        self._state = torch.zeros(len(_STATE), len(rules), dtype=torch.float32)
        self._state[0] = START
        self._pending: Tensor | None = None
        self._odds: tuple[int, Floats] | None = None

    def on(self, device: torch.device) -> Tensor:
        """Return the (rules,) multipliers, which stay on this device from now on."""
        if self._state.device != device:
            self._state, self._allowed = self._state.to(device), self._allowed.to(device)
        return self._state[0]

    def observe(self, counts: Tensor) -> None:
        """Add one batch's (2, rules) counts: of the counterfactuals that break each rule, and of all."""
        self._pending = counts if self._pending is None else self._pending + counts

    def update(self, add_up: Callable[[Tensor], Tensor] | None) -> None:
        """Move the weights by all that was observed since the last update, on every rank alike."""
        if self._pending is None:
            return
        counts, self._pending = self._pending if add_up is None else add_up(self._pending), None
        weight = self.on(counts.device)
        recent = self._state[1:] * torch.exp(-counts[1] * self._allowed) + counts
        excess = (recent[0] / (recent[1] * self._allowed).clamp(min=1e-12) - 1).clamp(max=5) * (counts[1] > 0)
        self._state = torch.cat([(weight * torch.exp(RATE * excess)).clamp(LEAST, MOST)[None], recent])

    def figures(self) -> tuple[Floats, Floats]:
        """Return each rule's weight, and its recent adherence in training or NaN. This waits for the device."""
        weight, broken, seen = self._state.cpu().numpy().astype(np.float64)
        return weight, np.where(seen > 0, 1 - broken / np.maximum(seen, 1e-12), np.nan)

    def odds(self, epoch: int) -> Floats:
        """Return how much more often than others each rule is drawn. They hold for a whole epoch, so runs repeat."""
        if self._odds is None or self._odds[0] != epoch:
            behind = np.nan_to_num((1 - self.figures()[1]) / np.maximum(1 - self.targets, 1e-4))
            self._odds = epoch, np.where(self.adapts, np.sqrt(np.clip(behind, 1, MOST_ODDS**2)), 1.0)
        return self._odds[1]

    def state_dict(self) -> dict[str, Any]:
        """Return the state of each rule that adapts, by name."""
        epoch, odds = self._odds or (-1, np.ones(len(self.names)))
        columns = zip(self.names, self.adapts, self._state.T.tolist(), odds.tolist(), strict=True)
        rules = {name: dict(zip(_STATE, own, strict=True), odds=odd) for name, adapts, own, odd in columns if adapts}
        return {"epoch": epoch, "rules": rules}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Restore the rules that are still there. The others start anew."""
        new = {"weight": START, "broken": 0.0, "seen": 0.0, "odds": 1.0}
        saved = [(state or {}).get("rules", {}).get(name, new) for name in self.names]
        values = torch.tensor([[own[key] for own in saved] for key in _STATE], dtype=torch.float32)
        self._state, self._pending = values.to(self._state.device), None
        self._odds = state and (state["epoch"], np.array([own["odds"] for own in saved]))  # type: ignore[assignment]
