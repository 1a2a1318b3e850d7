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
MOST_EXCESS = 5.0
# A rule that outweighs the task is learned no sooner for more weight, and the task is starved. So past that point a
# weight grows slowly, which still serves labels that oppose the rule, and a loss that is summed over its rows.
HEAVY, HEAVY_PACE = 3.0, 0.06
MOST_ODDS = 4.0
_LEAST_WINDOW = 200  # counterfactuals
_STATE = ("weight", "broken", "pressure", "seen")


def allowance(targets: Floats) -> Floats:
    """Return the share of training counterfactuals that may break each rule.

    It aims past the target, since new rows break a rule more often than those trained on.

    >>> allowance(np.array([0.99, 0.9])).round(4).tolist()
    [0.003, 0.08]
    """
    return np.maximum(np.maximum(0.3 * (1 - targets), 0.98 - targets), 1e-4)


def ascended(xp: Any, weights: Any, recent: Any, counts: Any, settings: Any) -> tuple[Any, Any]:
    """Return the (rules,) weights and the (3, rules) recent counts after one step. ``xp`` is NumPy or torch."""
    (broken, seen), (allowed, fading) = counts, settings
    kept = recent * xp.exp(-seen * fading)
    window = kept[2] + seen
    room = xp.clip(window * allowed, 1e-12, None)
    pressure = xp.minimum(kept[1] + broken, room * (1 + MOST_EXCESS))
    excess = (pressure / room - 1) * xp.sign(seen)
    excess = xp.where((weights > HEAVY) & (excess > 0), excess * HEAVY_PACE, excess)
    return xp.clip(weights * xp.exp(RATE * excess), LEAST, MOST), xp.stack([kept[0] + broken, pressure, window])


class AdaptingWeights:
    """One multiplier a rule. All of it lives on the model's device, so that a step never waits for that.

    With v the recent share of a rule's counterfactuals that break it, and e its ``allowance``, each optimizer step
    multiplies the weight by ``exp(RATE * (v / e - 1))``. Recent means the last 1 / 2e or so. v is held to 6e as it is
    counted, so that the weight stops rising soon after the rule holds, however badly it was broken before.
    """

    def __init__(self, rules: RuleSet) -> None:
        self.names = [rule.name for rule in rules]
        self.adapts = np.array([rule.target is not None for rule in rules])
        self.targets = np.array([rule.target or 0.0 for rule in rules])
        allowed = allowance(self.targets)
        fading = np.minimum(2 * allowed, 1 / _LEAST_WINDOW)
        self._settings = torch.tensor(np.stack([allowed, fading]), dtype=torch.float32)
        self._weights = torch.full((len(rules),), START, dtype=torch.float32)
        self._recent = torch.zeros(3, len(rules), dtype=torch.float32)  # broken, the same held to 6e, and seen
        self._pending: Tensor | None = None
        self._odds: tuple[int, Floats] | None = None

    def on(self, device: torch.device) -> Tensor:
        """Return the (rules,) multipliers, which stay on this device from now on."""
        if self._weights.device != device:
            self._weights, self._recent = self._weights.to(device), self._recent.to(device)
            self._settings = self._settings.to(device)
        return self._weights

    def observe(self, counts: Tensor) -> None:
        """Add one batch's (2, rules) counts: of the counterfactuals that break each rule, and of all."""
        self._pending = counts if self._pending is None else self._pending + counts

    def update(self, add_up: Callable[[Tensor], Tensor] | None) -> None:
        """Move the weights by all that was observed since the last update, on every rank alike."""
        if self._pending is None:
            return
        counts, self._pending = self._pending if add_up is None else add_up(self._pending), None
        given = self.on(counts.device), self._recent, counts, self._settings
        if counts.is_cpu:  # on a few numbers NumPy is several times quicker
            self._weights, self._recent = map(torch.from_numpy, ascended(np, *(part.numpy() for part in given)))
        else:
            self._weights, self._recent = ascended(torch, *given)

    def figures(self) -> tuple[Floats, Floats]:
        """Return each rule's weight, and its recent adherence in training or NaN. This waits for the device."""
        weights, broken, _, seen = self._state()
        return weights, np.where(seen > 0, 1 - broken / np.maximum(seen, 1e-12), np.nan)

    def _state(self) -> Floats:
        return torch.cat([self._weights[None], self._recent]).cpu().numpy().astype(np.float64)

    def odds(self, epoch: int) -> Floats:
        """Return how much more often than others each rule is drawn. They hold for a whole epoch, so runs repeat."""
        if self._odds is None or self._odds[0] != epoch:
            behind = np.nan_to_num((1 - self.figures()[1]) / np.maximum(1 - self.targets, 1e-4))
            self._odds = epoch, np.where(self.adapts, np.sqrt(np.clip(behind, 1, MOST_ODDS**2)), 1.0)
        return self._odds[1]

    def state_dict(self) -> dict[str, Any]:
        """Return the state of each rule that adapts, by name."""
        epoch, odds = self._odds or (-1, np.ones(len(self.names)))
        columns = zip(self.names, self.adapts, self._state().T.tolist(), odds.tolist(), strict=True)
        rules = {name: dict(zip(_STATE, own, strict=True), odds=odd) for name, adapts, own, odd in columns if adapts}
        return {"epoch": epoch, "rules": rules}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Restore the rules that are still there. The others start anew."""
        new = dict.fromkeys(_STATE, 0.0) | {"weight": START, "odds": 1.0}
        known = state["rules"] if state else {}
        saved = [known.get(name, new) if adapts else new for name, adapts in zip(self.names, self.adapts, strict=True)]
        values = torch.tensor([[own[key] for own in saved] for key in _STATE], dtype=torch.float32)
        values = values.to(self._weights.device)
        self._weights, self._recent, self._pending = values[0], values[1:], None
        self._odds = (state["epoch"], np.array([own["odds"] for own in saved])) if state else None
