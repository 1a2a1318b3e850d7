"""CARD's gain on handwritten words, under both bounds and beside SWEEN: ``python -m benchmarks.card_gain``.

Votes are counted once, and both bounds are read from them. Models and votes are kept under ``--out``.
"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import pandas as pd
import torch
import typer
from torch import Tensor

from benchmarks.data import data_folder
from benchmarks.word_methods import Comparison, Method
from benchmarks.words import workshop
from lightning_dfdl._files import replacing, write_text
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.smoothing.settings import Settings
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.words.contest import MAIN
from lightning_dfdl.tasks.words.data import Sizes, load

SIGMA, N0, FAILURE_PROB, BATCH = 1.0, 100, 0.001, 1000
METHODS = {
    "linear costs, all weights 1": Method(fit="none"),
    "linear costs, pseudo-trained": Method(fit="pseudo"),
    "log costs, all weights 1": Method(cost="log", fit="none"),
    "log costs, pseudo-trained without replay": Method(cost="log", fit="independent"),
    "log costs, pseudo-trained": Method(cost="log", fit="pseudo"),
}


def votes(comparison: Comparison, ensembles: list[int], n: int) -> dict[str, Tensor]:
    """Return each model's votes, (test words, 2, classes): on the copies that select, and on those that count."""
    contest = comparison.contest(METHODS, ensembles, by_letter=()).eval()
    images, classes = comparison.data.test.images, len(comparison.data.words)
    names = [MAIN, *contest.ensembles, *METHODS]
    counts = {name: torch.zeros(len(images), 2, classes, dtype=torch.long) for name in names}
    generator = torch.Generator().manual_seed(comparison.seed)
    for row, image in enumerate(images):
        for phase, size in [(0, N0), *((1, min(BATCH, n - start)) for start in range(0, n, BATCH))]:
            with torch.no_grad():
                outputs = contest(image + SIGMA * torch.randn(size, *image.shape, generator=generator))
            for name in names:
                counts[name][row, phase] += outputs[name].argmax(dim=1).bincount(minlength=classes)
    return counts


def radii(counts: Tensor, labels: Tensor, bound: str) -> pd.Series:
    """Return each word's certified radius, with 0 where the selected class is wrong or nothing is certified."""
    found, settings = [], Settings(SIGMA, bound=bound)
    for (selecting, counting), label in zip(counts.tolist(), labels.tolist(), strict=True):
        n, hits, rival = sum(counting), counting[label], max(counting[:label] + counting[label + 1 :])
        radius = settings.radius(hits, rival, n, FAILURE_PROB)
        found.append(max(radius, 0.0) if selecting.index(max(selecting)) == label else 0.0)
    return pd.Series(found)


def main(
    seeds: recipe.Seeds = 3,
    epochs: int = 40,
    sween: Annotated[str, typer.Option(help="Comma-separated sizes.")] = "5,10,20",
    n: Annotated[int, typer.Option("--n")] = 1000,
    out: Path = Path("runs/card_gain"),
) -> None:
    """Train everything anew for each seed, and certify 500 test words at sigma 1."""
    ensembles, rows = [int(size) for size in sween.split(",") if size], []
    for seed in range(seeds):
        words = load(data_folder("letters") / "letters", Sizes(), seed)
        kept = out / f"votes-epochs{epochs}-sween{sween}-n{n}-seed{seed}.pt"
        if not kept.exists():
            counted = votes(replace(workshop(words, SIGMA, seed), epochs=epochs, out=out), ensembles, n)
            with replacing(kept) as scratch:
                torch.save(counted, scratch)
        for bound in ("top", "runner-up"):
            found = {name: radii(counts, words.test.labels, bound) for name, counts in torch.load(kept).items()}
            for name, radius in found.items():
                figures = {"r = 0": (radius > 0).mean(), "r = 1": (radius >= 1).mean(), "radius": radius.mean()}
                times = radius.mean() / found[MAIN].mean()
                rows.append({"seed": seed, "bound": bound, "model": name, **figures, "times main": times})
    table = pd.DataFrame(rows)
    write_text(out / f"table-epochs{epochs}-n{n}.csv", table.to_csv(index=False))
    shown = table.drop(columns="seed").groupby(["bound", "model"], sort=False).agg(recipe.spread).reset_index()
    print_table(shown, f"Handwritten words, sigma {SIGMA:g}, {epochs} epochs, n = {n}, {seeds} seeds")


if __name__ == "__main__":
    recipe.run(main)
