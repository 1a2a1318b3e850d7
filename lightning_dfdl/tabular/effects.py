"""Each column's effect on the scores: their mean over some rows, as that column alone is changed in all of them."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lightning_dfdl.frames import Frame
from lightning_dfdl.frames.cells import plain
from lightning_dfdl.frames.column import Cells, Floats
from lightning_dfdl.reporting.plots import literal
from lightning_dfdl.tabular.columns import Reading

_ROWS, _POINTS, _CATEGORIES, _PANELS_A_ROW = 200, 21, 12, 4


def _grid(frame: Frame, reading: Reading) -> Cells:
    domain = frame.domain(reading.name)
    if reading.kind == "category":
        return domain.cells_for(reading.categories[: max(reading.ordered, _CATEGORIES)])
    levels = np.linspace(0, 1, _POINTS if len(domain.points) else 0)
    points = np.unique(domain.points)
    return domain.cells_at(
        points if len(points) <= _POINTS else np.unique(np.quantile(domain.points, levels, method="nearest"))
    )


def effects_of(
    frame: Frame, readings: Sequence[Reading], scores: Callable[[Frame], Floats], labels: Sequence[str]
) -> pd.DataFrame:
    """Return a line for each ``column``, ``value`` and ``label``. ``scores`` end with a column for each label."""
    rows, lines = np.unique(np.linspace(0, len(frame) - 1, _ROWS).astype(np.int64)), []
    for reading in readings:
        if len(grid := _grid(frame, reading)):
            swept = frame.take(np.tile(rows, len(grid))).edited({reading.name: grid.repeat(len(rows))})
            answers = np.ma.masked_invalid(scores(swept)[:, -len(labels) :])
            means = answers.reshape(len(grid), len(rows), -1).mean(axis=1).filled(np.nan)
            for value, own in zip(map(plain, grid), means.tolist(), strict=True):
                lines += [(reading.name, value, *pair) for pair in zip(labels, own, strict=True)]
    return pd.DataFrame(lines, columns=["column", "value", "label", "score"], dtype=object).astype({"score": float})


def drawn(effects: pd.DataFrame, readings: Sequence[Reading], ylabel: str) -> Figure:
    """Draw a panel for each column on one scale, the strongest first."""
    spans = effects.groupby(["column", "label"], sort=False)["score"].agg(np.ptp).groupby("column", sort=False).max()
    kinds, across = {own.name: own.kind for own in readings}, min(len(spans), _PANELS_A_ROW)
    down = math.ceil(len(spans) / across)
    figure = Figure(figsize=(0.6 + 2.8 * across, 0.4 + 2.2 * down), layout="constrained")
    for place, name in enumerate(spans.sort_values(ascending=False, kind="stable").index):
        axes = figure.add_subplot(down, across, place + 1, sharey=figure.axes[0] if place else None)
        for label, lines in effects[effects["column"] == name].groupby("label", sort=False):
            values, style = lines["value"], "o" if kinds[name] == "category" else ".-"
            if kinds[name] == "duration":
                values = pd.to_timedelta(values) / pd.Timedelta(days=1)
            elif kinds[name] == "time":
                values = pd.to_datetime(values, utc=True, format="mixed")
            else:
                values = [literal(own)[:16] for own in values] if style == "o" else pd.to_numeric(values)
            axes.plot(values, lines["score"], style, label=literal(label))
        axes.set_title(literal(name)[:30] + " (days)" * (kinds[name] == "duration"), fontsize="medium")
        axes.tick_params(axis="x", labelrotation=30, labelsize="small")
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.supylabel(ylabel, fontsize="medium")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), frameon=False, loc="outside upper right", ncols=6)
    return figure
