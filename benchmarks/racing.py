"""CarRacing on 10 unseen tracks: each method's learning curve, long runs, and drivers that do not learn."""

from functools import partial
from typing import Annotated, Any

import pandas as pd
import typer

from benchmarks.ledger import Ledger
from benchmarks.racing_methods import run
from benchmarks.racing_peers import ControllerDriver, unlearned
from lightning_dfdl.reporting import plots
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.racing.environment import TEST_TRACKS
from lightning_dfdl.tasks.racing.evaluation import evaluate
from lightning_dfdl.tasks.recipe import spread
from recipes.car_racing import road_rules

TRACKS = TEST_TRACKS[:10]
SHORT = (10, 25, 50, 75, 100)
LONG = (*SHORT, 200, 350, 500, 750)
MAIN = ("guarded", "baseline", "stable-baselines3")
OTHERS = ("shield", "targets", "decay", "guarded, no speed rules", "ra", "distillation", "ra-wcr")
JOBS: dict[str, list[tuple[str, int, tuple[int, ...]]]] = {
    "long": [(name, seed, LONG) for name in MAIN[:2] for seed in range(3)],
    "curves": [(name, seed, SHORT) for name in MAIN for seed in range(5)],
    "extras": [(name, seed, (25, 50, 100)) for seed in range(3) for name in OTHERS],
    "report": [],
}


def scored(driver: Any) -> list[dict[str, Any]]:
    return [{"episodes": 0, **evaluate(driver, TRACKS, road_rules())}]


def score_unlearned(ledger: Ledger) -> None:
    rules = road_rules()
    drivers = [("controller", 0, ControllerDriver()), ("shield, full throttle", 0, unlearned(rules, None))]
    for name, seed, driver in [*drivers, *(("shield, at random", seed, unlearned(rules, seed)) for seed in range(3))]:
        ledger.once(partial(scored, driver), method=name, seed=seed, length=0)


def summary(name: str, rows: pd.DataFrame) -> dict[str, Any]:
    last = rows[rows["episodes"] == min(100, rows["episodes"].max())]
    return {
        "method": name,
        "seeds": len(last),
        **{f"at {n}": spread(at["reward"], 0) for n, at in rows.groupby("episodes")},
        "training frames off road": spread(last["of them off road"], 0),
        "as a share": spread(last["of them off road"] / last["training frames"]),
        **{name: spread(last[name], 2) for name in ("adherence", "unshielded adherence") if name in last},
        **{name: spread(rows[name], 0) for name in ("unshielded reward", "reward on stock pixels") if name in rows},
    }


def main(
    part: Annotated[str, typer.Argument(help="long, curves, extras, or report.")] = "curves",
    only: Annotated[str, typer.Option(help="One method.")] = "",
) -> None:
    """A long run begins as its seed's short one does, so run `long` first: `curves` then adds only what is missing."""
    ledger = Ledger("racing")
    score_unlearned(ledger)
    for name, seed, at in JOBS[recipe.choose("PART", part, JOBS)[0]]:
        done = ledger.frame()
        covered = ((done["method"] == name) & (done["seed"] == seed) & (done["length"] > at[-1])).any()
        if only in ("", name) and not covered:
            ledger.once(partial(run, name, seed, at, TRACKS), method=name, seed=seed, length=at[-1])
    frame = ledger.frame().drop_duplicates(["method", "seed", "episodes"])
    if "training frames" in frame:
        table = pd.DataFrame(summary(str(name), rows) for name, rows in frame.groupby("method", sort=False))
        for _, row in table.iterrows():
            print_table(row.dropna().to_frame().T)
        drawn = frame[frame["method"].isin(MAIN) & (frame["episodes"] <= 100)]
        plots.save(plots.curves(drawn, "episodes", "reward", "method"), "runs/benchmarks/racing.png")


if __name__ == "__main__":
    recipe.run(main)
