"""Chooses the DQN's settings on tuning tracks, in 11 runs without the rules and 10 with them."""

from functools import partial
from typing import Any

import lightning as L

from benchmarks.ledger import Ledger
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.racing.controller import disturbed_runs
from lightning_dfdl.tasks.racing.dqn import DQN
from lightning_dfdl.tasks.racing.environment import TUNING_TRACKS
from recipes.car_racing import Guidance, learning_curve, train

START: dict[str, Any] = {
    "stall_is_final": True,
    "lr": 1e-3,
    "gamma": 0.985,
    "exploring_episodes": 5,
    "actions_per_step": 4,
    "target_rate": 0.02,
}
LEARNERS: list[dict[str, Any]] = [
    {},
    {"lr": 4e-4},
    {"gamma": 0.97},
    {"gamma": 0.993},
    {"target_rate": 0.005},
    {"target_rate": 0.06},
    {"exploring_episodes": 15},
    {"actions_per_step": 2, "lr": 5e-4, "target_rate": 0.01},
]
# A second round follows up what did best on each side.
CALM = {"lr": 4e-4, "gamma": 0.97}
PLAIN_AGAIN: list[dict[str, Any]] = [
    {"stall_is_final": False},
    {"stall_is_final": False, "gamma": 0.97},
    {"stall_is_final": False, "gamma": 0.95, "lr": 6e-4},
]
GUIDED_AGAIN: list[dict[str, Any]] = [
    CALM | {"half_life": 8000},
    CALM | {"half_life": 8000, "stall_is_final": False},
]


def run(settings: dict[str, Any], guided: bool, seed: int = 100) -> list[dict[str, Any]]:
    L.seed_everything(seed, verbose=False)
    learner = START | settings
    guidance = Guidance(half_life=learner.pop("half_life", 2500))
    agent, options = DQN(50, seed, **learner), recipe.trainer_options("cpu", 1)
    excursions = disturbed_runs(3, seed)
    curve = learning_curve("tuning", excursions, TUNING_TRACKS[:6])
    train(agent, guidance if guided else None, excursions, curve, **options)
    return curve.rows


def main() -> None:
    ledger = Ledger("racing_tuning")
    for guided, again in ((False, PLAIN_AGAIN), (True, GUIDED_AGAIN)):
        for settings in [*LEARNERS, *again]:
            ledger.once(partial(run, settings, guided), learner=str(settings), guided=guided)
    late = ledger.frame().query("episodes >= 30").pivot_table("reward", "learner", "guided", sort=False)
    print_table(late.reset_index(), "Mean reward at 30, 40 and 50 episodes, without the rules and with them")


if __name__ == "__main__":
    recipe.run(main)
