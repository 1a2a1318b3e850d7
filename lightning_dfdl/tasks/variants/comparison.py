"""Running variants over seeds, and setting their results side by side."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import pandas as pd
from lightning.pytorch.utilities import rank_zero_only

from lightning_dfdl.reporting import plots
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.variants.learner import Learner
from lightning_dfdl.tasks.variants.problem import Problem
from lightning_dfdl.tasks.variants.training import BASELINE, Variant, fit_or_reuse, tuned

Row = dict[str, Any]
_SETTINGS = ["seed", *(field.name for field in fields(Variant))]


def result_of(variant: Variant, seed: int, figures: Mapping[str, Any]) -> Row:
    """Return one run's row: its variant, settings and figures."""
    settings = asdict(variant)
    return {"variant": settings.pop("name"), "seed": seed, **settings, **figures}


def compare(
    problem_of: Callable[[int], Problem],
    examine: Callable[[Learner], Mapping[str, Any]],
    names: Sequence[str],
    seeds: Sequence[int],
    trials: int,
    baseline: Learner | None = None,
    **options: Any,
) -> list[Row]:
    """Tune each variant with the first seed, train it with every seed, and return what ``examine`` finds.

    ``baseline`` is the first seed's model without rules, if that has been trained already.
    """
    rows, variants = [], {}
    for seed in seeds:
        problem, baselines = problem_of(seed), {BASELINE: baseline} if baseline and seed == seeds[0] else {}
        for name in sorted(names, key=lambda name: name != "dfdl"):  # its search goes first, and leaves a baseline
            if name not in variants:
                variants[name] = tuned(problem, name, trials, seed, baselines, **options)
        for variant in (variants[name] for name in names):
            rows.append(result_of(variant, seed, examine(fit_or_reuse(problem, variant, seed, baselines, **options))))
    return rows


def summarize(rows: pd.DataFrame, columns: Sequence[str] | None = None, by: str = "variant") -> pd.DataFrame:
    """Return each figure's mean and standard deviation over the seeds."""
    columns = columns or [name for name in rows.select_dtypes("number") if name not in (by, *_SETTINGS)]
    return rows.groupby(by, sort=False)[list(columns)].agg(recipe.spread).reset_index()


@rank_zero_only
def conclude(out: Path, title: str, rows: list[Row], shown: Sequence[str], settings: Mapping[str, Any]) -> None:
    """Write every run's figures and a plot of the first two that are shown, and print their table."""
    frame = pd.DataFrame(rows)
    plots.save(plots.clouds(frame, shown[1], shown[0], "variant"), out / "variants.png")
    recipe.finish(out, title, frame, settings, shown=summarize(frame, shown))
