"""Learn a predicate on [-1, 1] from labelled points near zero and rules on a grid."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import typer
from lightning.pytorch.utilities import rank_zero_only

from lightning_dfdl.reporting import plots
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.predicates import regression
from lightning_dfdl.tasks.predicates.exchange import exchanged_samples
from lightning_dfdl.tasks.predicates.geometry import PREDICATES, labelled_points
from lightning_dfdl.tasks.predicates.grid import Grid
from lightning_dfdl.tasks.variants import NAMES, Problem, compare, summarize

VARIANTS = (*NAMES[:3], "exchange", *NAMES[3:])
SWEEPS = {"grid": (3, 5, 10, 20, 40), "noise": (0.0, 0.1, 0.3, 0.5, 1.0)}
POINTS, BATCH_SIZE = 256, 64


def problem_of(predicate: str, variant: str, seed: int, *, grid: int, noise: float, epochs: int) -> Problem:
    """Labelled points lie in [-0.1, 0.1]. Predicate exchange adds points that it samples from the rules."""
    rng = np.random.default_rng(seed)
    points = labelled_points(PREDICATES[predicate], POINTS, 0.1, rng)
    stated = Grid.of(PREDICATES[predicate], grid, noise, rng)
    validation: dict[str, Any] = regression.validation_of(stated, 256, rng)
    problem = Problem(
        rules=stated.rules(),
        train=regression.as_samples(points),
        encode=regression.encode,
        network=regression.SmallNetwork,
        steps=epochs * POINTS // BATCH_SIZE,
        batch_size=BATCH_SIZE,
        lr=0.03,
        beta=0.0,
        **validation,
    )
    if variant == "exchange":
        sampled = regression.as_samples(exchanged_samples(stated.allowed, 4 * POINTS, rng))
        return replace(problem, train=[*problem.train, *sampled])
    return problem


def runs(
    predicate: str, variant: str, seeds: range, trials: int, options: dict[str, Any], **setting: Any
) -> list[dict[str, Any]]:
    """Tune one variant on one predicate, and test it with every seed."""
    problem = partial(problem_of, predicate, variant, **setting)
    examine = partial(regression.examine, PREDICATES[predicate])
    rows = compare(problem, examine, [variant], seeds, trials, **options)
    return [{"predicate": predicate, **setting, **row} for row in rows]


def overview(frame: pd.DataFrame, by: str) -> pd.DataFrame:
    """Return each predicate's RMSE, and the means over the predicates."""
    each = frame.pivot_table("RMSE", [by, "seed"], "predicate", sort=False)
    means = frame.groupby([by, "seed"], sort=False)[["RMSE", "adherence"]].mean()
    return summarize(each.join(means).reset_index(), by=by)


@rank_zero_only
def conclude(out: Path, title: str, frame: pd.DataFrame, sweep: str, settings: dict[str, Any]) -> None:
    if sweep:
        plots.save(plots.curves(frame, sweep, "RMSE", "predicate"), out / "sweep.png")
    else:
        first = frame[frame["seed"] == frame["seed"].min()].set_index(["predicate", "variant"])
        plots.save(regression.picture(first["curve"].to_dict()), out / "learned.png")
    recipe.finish(out, title, frame.drop(columns="curve"), settings, shown=overview(frame, sweep or "variant"))


def main(
    predicates: Annotated[str, typer.Option(help=f"Any of {', '.join(PREDICATES)}.")] = ",".join(PREDICATES),
    variants: Annotated[str, typer.Option(help=f"Any of {', '.join(VARIANTS)}.")] = ",".join(VARIANTS),
    grid: Annotated[int, typer.Option(help="Cells of x, and bins of y.", min=2)] = 20,
    noise: Annotated[float, typer.Option(help="Share of the rules that name a random bin.", min=0, max=1)] = 0.0,
    sweep: Annotated[str, typer.Option(help="Train DFDL alone, over values of grid or of noise.")] = "",
    epochs: Annotated[int, typer.Option(min=1)] = 100,
    search: recipe.Search = 0,
    seeds: recipe.Seeds = 1,
    out: recipe.Out = Path("runs/synthetic_predicates"),
    seed: recipe.Seed = 0,
    accelerator: recipe.Accelerator = "cpu",
    devices: recipe.Devices = 1,
    quick: recipe.Quick = False,
) -> None:
    """Compare ways to use rules by their RMSE over [-1, 1]."""
    chosen = recipe.choose("--predicates", predicates, PREDICATES)
    names = recipe.choose("--variants", variants, VARIANTS)
    sweep = sweep and recipe.choose("--sweep", sweep, SWEEPS)[0]
    options = recipe.trainer_options(accelerator, devices)
    recipe.prepare(out)
    setting = {"grid": grid, "noise": noise, "epochs": min(epochs, 3) if quick else epochs}
    cases = [("dfdl", {sweep: value}) for value in SWEEPS[sweep]] if sweep else [(name, {}) for name in names]
    rows = [
        row
        for predicate in chosen
        for name, change in cases
        for row in runs(predicate, name, range(seed, seed + seeds), search, options, **setting | change)
    ]
    title = f"RMSE over [-1, 1]{', quick run' * quick}"
    conclude(out, title, pd.DataFrame(rows), sweep, setting | {"seed": seed, "search": search})


if __name__ == "__main__":
    recipe.run(main)
