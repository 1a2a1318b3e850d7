"""Chooses CarRacing's settings on the tuning tracks: the learner without rules, and each method's own."""

from functools import partial
from typing import Annotated, Any

import typer

from benchmarks.ledger import Ledger
from benchmarks.racing_methods import run
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.racing.environment import TUNING_TRACKS
from recipes.car_racing import TUNED

LEARNERS: list[tuple[str, dict[str, Any]]] = [
    ("baseline", {"classic": True}),
    ("baseline", {"classic": False}),
    ("stable-baselines3", {}),
]
METHODS: dict[str, list[dict[str, Any]]] = {
    "ra": [{"controller_episodes": 3}, {"controller_episodes": 12}],
    "distillation": [{"imitation": share} for share in (0.03, 0.003, 0.2)],
    "decay": [{"alpha": alpha} for alpha in (0.03, 0.003, 0.2)],
}


def main(part: Annotated[str, typer.Argument(help="learners, methods, or report.")] = "learners") -> None:
    ledger, tracks = Ledger("racing_tuning"), TUNING_TRACKS[:8]
    part = recipe.choose("PART", part, ["learners", "methods", "report"])[0]
    for name, learner in LEARNERS if part == "learners" else ():
        for seed in range(100, 107):
            job = partial(run, name, seed, (50, 75, 100), tracks, TUNED | learner)
            ledger.once(job, method=name, settings=str(learner), seed=seed)
    for name, tried in METHODS.items() if part == "methods" else ():
        for settings in tried:
            for seed in (100, 101):
                job = partial(run, name, seed, (25,), tracks, **settings)
                ledger.once(job, method=name, settings=str(settings), seed=seed)
    runs = ledger.frame().groupby(["method", "settings", "seed"], sort=False)["reward"].mean()
    table = runs.groupby(["method", "settings"], sort=False).agg(partial(recipe.spread, digits=0))
    print_table(table.reset_index(), "Reward: the learners' mean at 50, 75 and 100 episodes, and the methods' at 25")


if __name__ == "__main__":
    recipe.run(main)
