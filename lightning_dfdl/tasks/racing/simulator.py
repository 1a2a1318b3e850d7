"""CarRacing-v3 without its drawing. All that reaches into Gymnasium's internals is in this file."""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.box2d import car_racing as stock
from numpy.typing import NDArray

MAX_FRAMES = gymnasium.spec("CarRacing-v3").max_episode_steps or 1000
HALF_WIDTH = stock.TRACK_WIDTH
SENSORS = ("speed", "wheel 1", "wheel 2", "wheel 3", "wheel 4", "steering angle", "turn rate", "clock")
SPEED_UNIT = 50.0


class _Undrawn(stock.CarRacing):
    def _render(self, mode: str) -> Any:
        return None if mode == "state_pixels" else super()._render(mode)


class Simulator:
    """The game, with or without the 96 x 96 frame that takes 99% of its time. Physics and rewards are Gymnasium's."""

    def __init__(self, *, draw: bool = False) -> None:
        self.game: Any = (stock.CarRacing if draw else _Undrawn)(render_mode="rgb_array")
        self.frames = 0
        self.pixels: Any = None

    def reset(self, seed: int) -> None:
        """Start on the track of this seed."""
        self.pixels, _ = self.game.reset(seed=seed)
        self.frames = 0

    def step(self, controls: NDArray[np.float64]) -> tuple[float, bool, bool]:
        """Advance one frame under (steer, gas, brake), and return the reward, terminated and truncated."""
        self.pixels, reward, terminated, _, _ = self.game.step(controls)
        self.frames += 1
        return float(reward), terminated, self.frames >= MAX_FRAMES

    def pose(self) -> tuple[float, float, float]:
        """Return the car's x, y and angle. It points along (-sin, cos) of the angle."""
        hull = self.game.car.hull
        position = hull.position
        return position.x, position.y, hull.angle

    def sensors(self) -> list[float]:
        """Return the seven readings of the game's dashboard, scaled to about 1, and the time up to one second."""
        hull, wheels = self.game.car.hull, self.game.car.wheels
        return [
            hull.linearVelocity.length / SPEED_UNIT,
            *(math.tanh(wheel.omega / 200) for wheel in wheels),
            wheels[0].joint.angle / 0.4,
            hull.angularVelocity / 3,
            min(self.frames / stock.FPS, 1.0),
        ]

    def on_road(self) -> bool:
        """Return whether any wheel touches the road."""
        return any(wheel.tiles for wheel in self.game.car.wheels)

    def centre_line(self) -> NDArray[np.float64]:
        """Return the track's points, in driving order."""
        return np.array(self.game.track)[:, 2:]

    def tiles(self) -> NDArray[np.float64]:
        """Return the four corners of each road tile, without the kerbs."""
        return np.array([corners for corners, colour in self.game.road_poly if not isinstance(colour, tuple)])

    def pixel_of(self, right: Any, ahead: Any) -> tuple[Any, Any]:
        """Return the row and column in the stock frame of a point seen from the car. The first second zooms in."""
        seconds = self.game.t
        zoom = stock.SCALE * (0.1 * max(1 - seconds, 0) + stock.ZOOM * min(seconds, 1))
        row = (0.75 - ahead * zoom / stock.WINDOW_H) * stock.STATE_H
        return row - 0.5, (0.5 + right * zoom / stock.WINDOW_W) * stock.STATE_W - 0.5

    def picture(self) -> Any:
        """Return the game's own 600 x 400 rendering."""
        return self.game.render()
