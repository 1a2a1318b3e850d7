"""Frames a second of the fast simulator with its view, against stock CarRacing-v3. Run it on a quiet machine."""

import time

import gymnasium
import pandas as pd

from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.racing.controller import Controller
from lightning_dfdl.tasks.racing.environment import CONTROLS, FRAMES_PER_ACTION, RacingEnv
from lightning_dfdl.tasks.recipe import spread

ACTIONS = 200


def rates(track: int) -> tuple[float, float]:
    """Replay the same actions in both, so that both see the same road."""
    ours, stock, actions = RacingEnv([track]), gymnasium.make("CarRacing-v3"), []
    ours.reset()
    controller = Controller(ours.simulator)
    for _ in range(ACTIONS):
        actions.append(controller.act())
        ours.step(actions[-1])
    ours.reset()
    stock.reset(seed=track)
    start = time.perf_counter()
    for action in actions:
        ours.step(action)
    middle = time.perf_counter()
    for action in actions:
        for _ in range(FRAMES_PER_ACTION):
            stock.step(CONTROLS[action])
    frames = ACTIONS * FRAMES_PER_ACTION
    return frames / (middle - start), frames / (time.perf_counter() - middle)


def main() -> None:
    frame = pd.DataFrame([rates(track) for track in range(3)], columns=["fast", "stock"])
    frame["ratio"] = frame["fast"] / frame["stock"]
    print_table(pd.DataFrame([{name: spread(frame[name], 0) for name in frame}]), "Frames a second, over 3 tracks")


if __name__ == "__main__":
    recipe.run(main)
