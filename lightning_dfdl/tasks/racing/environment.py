"""The game as the agent meets it: nine actions, each held for three frames, and a flat observation."""

from collections.abc import Iterable
from itertools import cycle
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from lightning_dfdl.tasks.racing.simulator import SENSORS, Simulator
from lightning_dfdl.tasks.racing.views import SIZE, PixelView, RasterView

Observation = NDArray[np.float32]
STEERING = (0.1, 0.2, 0.4)  # wheel angles in radians; 0.4 is full lock
ACTIONS = {
    "coast": (0.0, 0.0, 0.0),
    **{f"left {level}": (-angle, 0.0, 0.0) for level, angle in enumerate(STEERING, 1)},
    **{f"right {level}": (angle, 0.0, 0.0) for level, angle in enumerate(STEERING, 1)},
    "gas": (0.0, 0.33, 0.0),
    "brake": (0.0, 0.0, 0.5),
}
CONTROLS = np.array(list(ACTIONS.values()))
GAS = list(ACTIONS).index("gas")
FRAMES_PER_ACTION = 3
OBSERVATION_SIZE = SIZE * SIZE + len(SENSORS)
SPEED, CLOCK = (SIZE * SIZE + SENSORS.index(name) for name in ("speed", "clock"))

# Tracks are named by their seeds. Training draws from above both of these ranges.
TEST_TRACKS, TUNING_TRACKS = range(1000), range(1000, 2000)


def training_tracks(seed: int, purpose: int) -> list[int]:
    """Return tracks that neither tuning nor testing uses. Different purposes get different ones."""
    tracks: list[int] = np.random.default_rng([seed, purpose]).integers(TUNING_TRACKS.stop, 2**31, 10_000).tolist()
    return tracks


class RacingEnv(gymnasium.Env[Observation, np.int64]):
    """Each reset moves on to the next of ``tracks``.

    Args:
        tracks: The seeds of the tracks.
        patience: End an episode after so many actions without reward. Only training uses it.
        stock_pixels: Run the unchanged environment, and read the road from its frames.
    """

    def __init__(self, tracks: Iterable[int], *, patience: int | None = None, stock_pixels: bool = False) -> None:
        self.simulator = Simulator(draw=stock_pixels)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (OBSERVATION_SIZE,), np.float32)
        self.action_space = gymnasium.spaces.Discrete(len(ACTIONS))
        self._tracks, self._patience = cycle(tracks), patience
        self._make_view = PixelView if stock_pixels else RasterView
        self._idle = self._off_road = 0

    def _observe(self) -> Observation:
        return np.concatenate([self._view(), self.simulator.sensors()], dtype=np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self.simulator.reset(next(self._tracks))
        self._view = self._make_view(self.simulator)
        self._idle = self._off_road = 0
        return self._observe(), {}

    def step(self, action: np.int64 | int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(FRAMES_PER_ACTION):
            reward, terminated, truncated = self.simulator.step(CONTROLS[action])
            total += reward
            self._off_road += not self.simulator.on_road()
            if terminated or truncated:
                break
        self._idle = 0 if total > 0 else self._idle + 1
        stalled = self._idle == self._patience
        info = {"frames": self.simulator.frames, "frames_off_road": self._off_road, "stalled": stalled}
        return self._observe(), total, terminated, truncated or stalled, info
