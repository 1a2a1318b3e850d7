"""Does the search fail safely when rules are wrong, and which sampler finds good values soonest?"""

import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import optuna
import pandas as pd
import typer

from benchmarks.data import data_folder
from benchmarks.ledger import Ledger
from benchmarks.youtube import (
    LABELS,
    OUT,
    STEPS,
    BagOfWords,
    Task,
    trained,
    trainer_options,
    write_rule_file,
)
from lightning_dfdl import DFDLWarning, RuleSet, search
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.recipe import spread
from lightning_dfdl.tuning.study import RANDOM_TRIALS

RULES, TRIALS = 7, 12
SAMPLERS: dict[str, Any] = {
    "GP": partial(optuna.samplers.GPSampler, n_startup_trials=RANDOM_TRIALS),
    "TPE": partial(optuna.samplers.TPESampler, n_startup_trials=RANDOM_TRIALS),
    "random": optuna.samplers.RandomSampler,
}


def rules_with(folder: Path, count: int, seed: int) -> RuleSet:
    """Return the rules, with some of them turned round."""
    flipped = np.random.default_rng(seed).permutation(RULES)[:count]
    return RuleSet.from_file(write_rule_file(folder, OUT / "youtube-flipped.csv", frozenset(flipped.tolist())), LABELS)


def searched(task: Task, rules: RuleSet, seed: int, sampler: Any = None) -> tuple[pd.DataFrame, dict[str, float]]:
    with tempfile.TemporaryDirectory() as scratch:
        make_model = partial(BagOfWords, len(task.vocabulary))
        options: dict[str, Any] = {"seeds": [seed], "seed": seed, "sampler": sampler, "directory": scratch}
        best = search(
            make_model, task.data(rules, seed), rules, "val_acc", "max", TRIALS, trainer_options(STEPS), **options
        )
        assert best.baseline is not None
        models = {"baseline": best.baseline.checkpoint, "searched": best.checkpoint}
        scores = {
            name: task.accuracy(BagOfWords.load_from_checkpoint(path), task.test) for name, path in models.items()
        }
    return best.to_frame(), scores | {"alpha": best.alpha, "dropped": len(best.dropped)}


def safety(folder: Path, count: int, seed: int, labels: int, sampler: str) -> list[dict[str, Any]]:
    task, rules = Task.of(folder, seed, labels), rules_with(folder, count, seed)
    return [
        searched(task, rules, seed, SAMPLERS[sampler](seed=seed))[1]
        | {"fixed": task.accuracy(trained(task, rules, seed, "rules", STEPS), task.test)}
    ]


def progress(folder: Path, sampler: str, seed: int) -> list[dict[str, Any]]:
    trials, _ = searched(Task.of(folder, seed), rules_with(folder, 0, seed), seed, SAMPLERS[sampler](seed=seed))
    return [{"trials": n, "best": best} for n, best in enumerate(trials["metric"].cummax(), 1)]


def main(
    part: Annotated[str, typer.Argument(help="safety or samplers.")] = "safety",
    labels: int = 200,
    sampler: str = "TPE",
    flipped: Annotated[list[int] | None, typer.Option(help="How many of the 7 rules. Default: 0, 1, 2 and 7.")] = None,
    seeds: int = 10,
) -> None:
    warnings.simplefilter("ignore", DFDLWarning)
    folder, ledger = data_folder("youtube"), Ledger(f"youtube_{recipe.choose('PART', part, ['safety', 'samplers'])[0]}")
    if part == "samplers":
        for seed in range(100, 105):
            for sampler in SAMPLERS:
                ledger.once(partial(progress, folder, sampler, seed), sampler=sampler, seed=seed)
        table = ledger.frame().pivot_table("best", "trials", "sampler", aggfunc=partial(spread, digits=4))
        print_table(table.reset_index(), "Best validation accuracy so far")
        return
    setting = {"labels": labels, "sampler": sampler}
    for count in flipped or (0, 1, 2, RULES):
        for seed in range(seeds):
            ledger.once(partial(safety, folder, count, seed, labels, sampler), flipped=count, seed=seed, **setting)
    frame = ledger.frame()
    frame = frame[(frame["labels"] == labels) & (frame["sampler"] == sampler)].drop(columns=list(setting))
    frame = frame.assign(**{f"{name} - baseline": frame[name] - frame["baseline"] for name in ("searched", "fixed")})
    table = frame.drop(columns=["seed", "alpha"]).groupby("flipped").agg(spread)
    table["chose alpha = 0"] = frame["alpha"].eq(0).groupby(frame["flipped"]).sum()
    print_table(table.reset_index(), "Test accuracy")


if __name__ == "__main__":
    recipe.run(main)
