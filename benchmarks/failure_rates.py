"""How often each way of counting gives a false radius, on simulated votes: ``python -m benchmarks.failure_rates``."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from lightning_dfdl._files import write_text
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.smoothing import Deletion
from lightning_dfdl.smoothing.noise import Phase
from lightning_dfdl.smoothing.procedure import certify_example
from lightning_dfdl.smoothing.scores import Votes
from lightning_dfdl.smoothing.settings import Settings
from lightning_dfdl.tasks import recipe

GAUSSIAN = ([0.5, 0.5], [0.7, 0.3], [0.99, 0.01], [0.6, 0.2, 0.2], [0.3, 0.3, 0.2, 0.2], [0.4, 0.1, *[0.05] * 10])
AT_AN_EDIT = ([0.5, 0.5], [0.7, 0.3], [0.86, 0.14], [0.988, 0.012])  # where Deletion(0.8) is about to gain one
WAYS: dict[str, dict[str, Any]] = {
    "top": {},
    "runner-up": {"bound": "runner-up"},
    "top, radii": {"radii": "true"},
    "runner-up, radii": {"bound": "runner-up", "radii": "true"},
    "top, tolerance": {"tolerance": 0.03},
    "runner-up, tolerance": {"bound": "runner-up", "tolerance": 0.03},
    "deletion": {"sigma": None, "deletion": Deletion(0.8)},
    "deletion, radii": {"sigma": None, "deletion": Deletion(0.8), "radii": (0.0, 1.0, 2.0, 3.0)},
}


def dice(rng: np.random.Generator, p: Sequence[float], phase: Phase, start: int, stop: int) -> Votes:
    """Return the votes of a model whose classes have these probabilities."""
    return {None: rng.multinomial(stop - start, p).tolist()}


def true_radius(p: Sequence[float], settings: Settings, predict: int = 0) -> float:
    """Return the radius that the bound's theorem gives a class at its true probability."""
    top, rival = p[predict], max(share for other, share in enumerate(p) if other != predict)
    if settings.deletion:
        return float(sum(settings.deletion.p**edits > 1.5 - top + 1e-12 for edits in range(100)) - 1)
    return float(stats.norm.ppf(top) - stats.norm.ppf(1 - top if settings.bound == "top" else rival)) / 2


def false_share(p: Sequence[float], options: Mapping[str, Any], runs: int, seed: int = 0) -> float:
    """Return the share of rows that claim more than is true. ``radii="true"`` asks for a hair more: the worst case."""
    settings, rng = Settings(**{"sigma": 1.0, **options}), np.random.default_rng(seed)
    if options.get("radii") == "true":
        settings = Settings(**{"sigma": 1.0, **options, "radii": (true_radius(p, settings) + 1e-9,)})
    truths = [true_radius(p, settings, predict) for predict in range(len(p))]
    found = (certify_example(0, None, partial(dice, rng, p), settings)[None] for _ in range(runs))
    return sum(row.predict >= 0 and row.radius > truths[row.predict] for row in found) / runs


def main(runs: int = 10_000, failure_prob: float = 0.05, out: Path = Path("runs/failure_rates.csv")) -> None:
    """Print each way's worst share of false rows, over several sets of class probabilities, at n = 100,000."""
    table = pd.DataFrame(
        {"way": way, "p": str(p), "false": false_share(p, {**options, "failure_prob": failure_prob}, runs, seed)}
        for way, options in WAYS.items()
        for seed, p in enumerate(AT_AN_EDIT if "deletion" in options else GAUSSIAN)
    )
    write_text(out, table.to_csv(index=False))
    print_table(table.loc[table.groupby("way", sort=False)["false"].idxmax()], f"At failure_prob {failure_prob:g}")


if __name__ == "__main__":
    recipe.run(main)
