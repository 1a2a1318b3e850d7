"""A PID controller that follows the centre line, and the states that it meets when it is pushed off the road."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_dfdl.tasks.racing.environment import (
    ACTIONS,
    CONTROLS,
    GAS,
    Observation,
    RacingEnv,
    training_tracks,
)
from lightning_dfdl.tasks.racing.simulator import SPEED_UNIT, Simulator

_COAST, _BRAKE = (list(ACTIONS).index(name) for name in ("coast", "brake"))
_STEERING_ACTIONS = np.flatnonzero(CONTROLS[:, 0])
_PROPORTIONAL, _INTEGRAL, _DERIVATIVE = 0.5, 0.01, 0.3


class Controller:
    """Steers at a point ahead on the centre line, for one episode. Unlike the DQN, it reads the track's geometry."""

    def __init__(self, simulator: Simulator, top_speed: float = 75.0) -> None:
        self._simulator, self._line, self._top_speed = simulator, simulator.centre_line(), top_speed
        self._nearest = 0
        self._error = self._error_sum = 0.0

    def _bearing(self, points_ahead: int) -> float:
        """Return the angle to a point of the line, positive to the right."""
        x, y, angle = self._simulator.pose()
        dx, dy = self._line[(self._nearest + points_ahead) % len(self._line)] - (x, y)
        return math.atan2(dx * math.cos(angle) + dy * math.sin(angle), dy * math.cos(angle) - dx * math.sin(angle))

    def act(self) -> int:
        """Return the next action."""
        nearby = (self._nearest + np.arange(-3, 12)) % len(self._line)
        self._nearest = nearby[np.square(self._line[nearby] - self._simulator.pose()[:2]).sum(axis=1).argmin()]
        speed = self._simulator.sensors()[0] * SPEED_UNIT
        error = self._bearing(3 + int(speed / 25))
        self._error_sum = 0.9 * self._error_sum + error
        steer = _PROPORTIONAL * error + _INTEGRAL * self._error_sum + _DERIVATIVE * (error - self._error)
        self._error = error
        wanted = self._top_speed / (1 + 0.8 * max(abs(self._bearing(ahead)) for ahead in (6, 9, 12)))
        if speed > wanted + 8:
            return _BRAKE
        if abs(steer) > 0.05 and speed > 15:
            return int(_STEERING_ACTIONS[np.abs(CONTROLS[_STEERING_ACTIONS, 0] - steer).argmin()])
        return GAS if speed < wanted else _COAST


@dataclass(frozen=True)
class Excursions:
    """States from a disturbed controller, with what they cost."""

    states: list[Observation]
    episodes: int
    frames: int


def disturbed_steps(episodes: int, seed: int) -> Iterator[tuple[Observation, int, Any]]:
    """Drive, and now and then hold a wrong steering action until the car is off the road; then recover.

    Yields each state, its action, and what ``env.step`` returned.
    """
    env, rng = RacingEnv(training_tracks(seed, purpose=0), patience=60), np.random.default_rng(seed)
    for top_speed in np.linspace(90, 65, episodes):
        state = env.reset()[0]
        controller, push, done = Controller(env.simulator, top_speed), None, False
        while not done:
            action = controller.act()
            if not env.simulator.on_road():
                push = None
            elif push is None and rng.random() < 0.02:
                push = int(rng.choice([*_STEERING_ACTIONS, _COAST]))
            action = action if push is None else push
            yield state, action, (result := env.step(action))
            state, done = result[0], result[2] or result[3]


def disturbed_runs(episodes: int, seed: int) -> Excursions:
    """Return the states that ``disturbed_steps`` leads to."""
    results = [result for _, _, result in disturbed_steps(episodes, seed)]
    frames = sum(info["frames"] for _, _, terminated, truncated, info in results if terminated or truncated)
    return Excursions([result[0] for result in results], episodes, frames)
