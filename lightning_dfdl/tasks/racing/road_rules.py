"""Stay on the track: steer back when heading off the road, or at least do nothing that leads off; and do not speed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lightning_dfdl.rules import AnyOf, DrawFrom, Never, Rule, RuleSet
from lightning_dfdl.tasks.racing.environment import ACTIONS, CLOCK, OBSERVATION_SIZE, SPEED, Observation
from lightning_dfdl.tasks.racing.simulator import SPEED_UNIT
from lightning_dfdl.tasks.racing.views import AHEAD, RIGHT

_FIRST_FRAMES = 10.5 / 50  # on the clock sensor, which reads seconds at 50 frames each
_MOVING = 0.4  # a slow car needs the throttle, which no action combines with steering

# Summed over the view, these give the road's amount about 14 units ahead, and its moment to the right. The weights
# fall off sideways, so that the far side of a hairpin counts for little.
_NEAR = np.exp(-(((AHEAD - 14) / 6) ** 2) - (RIGHT / 18) ** 2)
_AMOUNT, _MOMENT = (np.pad(row, (0, OBSERVATION_SIZE - len(row))).astype(np.float32) for row in (_NEAR, _NEAR * RIGHT))


@dataclass(frozen=True)
class RoadLiesTo:
    """The car is moving, past its first 10 frames, and the road ahead lies at least ``offset`` units to one side."""

    side: str
    offset: float = 2.5

    def __call__(self, state: Observation) -> bool:
        moment = float(state.dot(_MOMENT)) * (1 if self.side == "right" else -1)
        if moment <= 0 or state[SPEED] < _MOVING or state[CLOCK] <= _FIRST_FRAMES:
            return False
        return moment > self.offset * float(state.dot(_AMOUNT))


@dataclass(frozen=True)
class FasterThan:
    """The car goes too fast to take a bend that comes into its view."""

    speed: float

    def __call__(self, state: Observation) -> bool:
        return bool(state[SPEED] * SPEED_UNIT > self.speed)


@dataclass(frozen=True)
class OwnOrPooled:
    """A counterfactual generator: the agent's own state if it is in the concept, or else one of the controller's."""

    when: Callable[[Observation], bool]
    pooled: DrawFrom | None

    def __call__(self, state: Observation, rng: np.random.Generator) -> Any:
        return state if self.when(state) else self.pooled and self.pooled(state, rng)


def stay_on_track(
    states: list[Observation], form: Literal["steer back", "never"] = "steer back", speed_limit: float | None = 62.0
) -> RuleSet:
    """Return a rule for each side of the road, and one against speeding. ``states`` supplies counterfactuals."""

    def rule(name: str, when: Callable[[Observation], bool], then: AnyOf | Never) -> Rule:
        pool = [state for state in states if when(state)]
        return Rule(name, when, then, OwnOrPooled(when, DrawFrom(pool) if pool else None))

    rules = []
    for side, away in (("left", "right"), ("right", "left")):
        then = AnyOf(f"steer {side}") if form == "steer back" else Never(f"steer {away}", "gas", "coast")
        rules.append(rule(f"heading off to the {away}", RoadLiesTo(side), then))
    if speed_limit is not None:
        rules.append(rule("too fast", FasterThan(speed_limit), Never("gas")))
    steering = {f"steer {side}": [name for name in ACTIONS if name.startswith(side)] for side in ("left", "right")}
    return RuleSet(rules, labels=list(ACTIONS), concepts=steering)
