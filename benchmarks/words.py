"""Every kind of clause and of fit, on handwritten words: ``python -m benchmarks.words``.

Each (seed, sigma) is kept under ``--out`` once it is finished, and is not run again.
"""

import json
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer

from benchmarks.data import DATA
from benchmarks.word_methods import METHODS, Comparison
from lightning_dfdl._files import write_text
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.smoothing import Certificates, certify, summarize
from lightning_dfdl.smoothing.journal import path_for
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.words.contest import MAIN, by_level
from lightning_dfdl.tasks.words.data import Sizes, WordData, load

HEADLINE = ("all weights 1", "pseudo-trained", "log costs pseudo-trained", "log costs fitted on noisy outputs")
RESAMPLES = 2000


def workshop(words: WordData, sigma: float, seed: int) -> Comparison:
    """Return the training set-up of every word benchmark."""
    return Comparison(
        words, sigma, seed=seed, options={**recipe.trainer_options("cpu", 1), "enable_progress_bar": False}
    )


def certified(data: Path, sigma: float, seed: int, headline: bool, folder: Path) -> dict[str, Certificates]:
    """Train and certify, unless that is done already."""
    done, rows = folder / "outputs.json", folder / "rows.tsv"
    if not done.exists():
        words = load(data / "letters", Sizes(), seed)
        methods = {name: METHODS[name] for name in (HEADLINE if headline else METHODS)}
        by_letter = [MAIN, "pseudo-trained", "log costs pseudo-trained"]
        contest = workshop(words, sigma, seed).contest(methods, () if headline else (3, 5), by_letter)
        results = certify(contest, contest.examples(words.test), sigma, n=10_000, seed=seed, out=rows)
        write_text(done, json.dumps(list(results)))
    return {name: Certificates.read(path_for(rows, name)) for name in json.loads(done.read_text())}


def ratios(results: dict[str, Certificates]) -> pd.DataFrame:
    """Return each average radius over the main predictor's, with a 95% interval from resampling the test words."""
    radii = {name: run.to_frame().eval("radius * correct").to_numpy() for name, run in results.items()}
    resamples = np.random.default_rng(0).integers(len(radii[MAIN]), size=(RESAMPLES, len(radii[MAIN])))
    rows = []
    for name, values in radii.items():
        low, high = np.quantile(values[resamples].mean(axis=1) / radii[MAIN][resamples].mean(axis=1), [0.025, 0.975])
        ratio = values.mean() / radii[MAIN].mean()
        rows.append({"level": "word", "model": name, "times main": ratio, "low": low, "high": high})
    return pd.DataFrame(rows)


def main(
    sigma: Annotated[list[float], typer.Option(help="Repeat for each noise level.")] = [1.0, 1.25],  # noqa: B006
    seed: Annotated[list[int], typer.Option(help="Repeat for each seed.")] = [0],  # noqa: B006
    headline: Annotated[bool, typer.Option("--headline", help="Four reasoners and no ensembles.")] = False,
    data: Path = DATA,
    out: Path = Path("runs/words"),
) -> None:
    """Certify 500 test words with n = 10,000, every method in one pass."""
    for one_seed in seed:
        for level in sigma:
            folder = out / f"{'headline' if headline else 'all'}-sigma{level:g}-seed{one_seed}"
            results = certified(data, level, one_seed, headline, folder)
            table = by_level(summarize(results, [0, 0.5, 1, 1.5, 2])).merge(ratios(results), how="left")
            write_text(folder / "table.csv", table.to_csv(index=False))
            print_table(table, f"Handwritten words, sigma {level:g}, seed {one_seed}")


if __name__ == "__main__":
    recipe.run(main)
