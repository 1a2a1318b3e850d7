"""Learn a predicate on [-1, 1] from labelled points near zero and rules on a grid."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import lightning as L
import numpy as np
import pandas as pd
import typer
from lightning.pytorch.utilities import rank_zero_only

from lightning_dfdl import DomainFaithfulCallback, RuleAugmentDataModule, audit, cluster_trainer
from lightning_dfdl.reporting import plots
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.predicates import regression
from lightning_dfdl.tasks.predicates.exchange import exchanged_samples
from lightning_dfdl.tasks.predicates.geometry import PREDICATES, labelled_points
from lightning_dfdl.tasks.predicates.grid import Grid
from lightning_dfdl.tasks.progress import StepBar
from lightning_dfdl.tasks.variants import NAMES, Learner, Problem, Variant, compare, result_of, summarize

VARIANTS = (*NAMES[:3], "exchange", *NAMES[3:])
SWEEPS = {"grid": (3, 5, 10, 20, 40), "noise": (0.0, 0.1, 0.3, 0.5, 1.0)}
POINTS, BATCH_SIZE = 256, 64
ALPHA, BETA = 0.2, 0.0


def problem_of(predicate: str, seed: int, *, grid: int, noise: float, epochs: int, exchange: bool = False) -> Problem:
    """Return what ``Learner``, an ordinary LightningModule, needs to predict y from x."""
    # 1. The data: labelled points, all within [-0.1, 0.1].
    rng = np.random.default_rng(seed)
    train = regression.as_samples(labelled_points(PREDICATES[predicate], POINTS, 0.1, rng))

    # 2. The rules: for each cell of x in [-1, 1], the bins in which y may lie. For x² = y², one of them is
    #    Rule("cell 3", Between(-0.7, -0.6), AnyOf("bin 3", "bin 16"), DrawFrom(other_x_of_that_cell)).
    stated = Grid.of(PREDICATES[predicate], grid, noise, rng)
    validation: dict[str, Any] = regression.validation_of(stated, 256, rng)
    if exchange:  # that variant trains on points that it samples from the rules
        train += regression.as_samples(exchanged_samples(stated.allowed, 4 * POINTS, rng))

    # 3. The module's network, and its training.
    return Problem(
        rules=stated.rules(),
        train=train,
        encode=regression.encode,
        network=regression.SmallNetwork,
        steps=epochs * POINTS // BATCH_SIZE,
        batch_size=BATCH_SIZE,
        lr=0.03,
        alpha=ALPHA,
        beta=BETA,
        **validation,
    )


def without_and_with_rules(problem: Problem, seed: int, report: Path, **options: Any) -> dict[Variant, Learner]:
    rules, options = problem.rules, options | problem.schedule()

    # 4. An ordinary model. cluster_trainer is L.Trainer, safe for several fits in a SLURM job.
    L.seed_everything(seed, verbose=False)
    plain = Learner(problem)
    cluster_trainer(callbacks=[StepBar("without rules")], **options).fit(plain)

    # 5. The same module with the plugin. The data module wraps the module's own loaders.
    L.seed_everything(seed, verbose=False)
    model, callback = Learner(problem), DomainFaithfulCallback(rules, alpha=ALPHA, beta=BETA)
    trainer = cluster_trainer(callbacks=[callback, StepBar("with rules")], **options)
    trainer.fit(model, datamodule=RuleAugmentDataModule(model, rules, seed=seed))

    # 6. The audit of both, rule by rule, on unlabelled x from all of [-1, 1].
    if trainer.is_global_zero:
        before = audit(plain, plain.val_dataloader(), rules, forward=Learner.__call__)
        after = audit(model, model.val_dataloader(), rules, forward=Learner.__call__)
        after.to_html(report, before=before, title="Without and with the rules")
    return {Variant("baseline"): plain, Variant("dfdl", ALPHA, BETA): model}


def runs(
    predicate: str, names: list[str], seeds: range, trials: int, out: Path, options: dict[str, Any], **setting: Any
) -> list[dict[str, Any]]:
    """Return a row for each variant and seed. ``compare`` trains whatever the steps above do not."""
    problem, rows = partial(problem_of, predicate, **setting), []
    examine = partial(regression.examine, PREDICATES[predicate])
    recipe.say(f"{predicate}, {setting['grid']} cells, {setting['noise']:.0%} of the rules random:")
    if {"baseline", "dfdl"} <= set(names) and len(seeds) == 1 and not trials:
        models = without_and_with_rules(problem(seed=seeds[0]), seeds[0], out / f"report-{predicate}.html", **options)
        rows += [result_of(variant, seeds[0], examine(model)) for variant, model in models.items()]
    done = ["exchange", *(row["variant"] for row in rows)]
    rows += compare(problem, examine, [name for name in names if name not in done], seeds, trials, **options)
    if "exchange" in names:
        rows += compare(partial(problem, exchange=True), examine, ["exchange"], seeds, trials, **options)
    rows.sort(key=lambda row: names.index(row["variant"]))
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
    names, changes = (["dfdl"], [{sweep: value} for value in SWEEPS[sweep]]) if sweep else (names, [{}])
    rows = [
        row
        for predicate in chosen
        for change in changes
        for row in runs(predicate, names, range(seed, seed + seeds), search, out, options, **setting | change)
    ]
    title = f"RMSE over [-1, 1]{', quick run' * quick}"
    conclude(out, title, pd.DataFrame(rows), sweep, setting | {"seed": seed, "search": search})


if __name__ == "__main__":
    recipe.run(main)
