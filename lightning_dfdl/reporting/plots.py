"""Figures from DataFrames. They use no pyplot state, so they need no display and leave the user's figures alone."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lightning_dfdl._files import StrPath, replacing
from lightning_dfdl.reporting.terminal import printable

_MOST_INTERVALS = 30


def new_axes(xlabel: str, ylabel: str, *, height: float = 4.0, width: float = 7.0) -> tuple[Figure, Axes]:
    """Return a figure with one labelled pair of axes, in the package's style."""
    figure = Figure(figsize=(width, height), layout="constrained")
    axes = figure.subplots()
    axes.set_xlabel(literal(xlabel))
    axes.set_ylabel(literal(ylabel))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    return figure, axes


def literal(text: object) -> str:
    """Keep matplotlib from reading users' text as a formula, or leaving one that starts with _ out of a legend."""
    shown = printable(text).replace("$", r"\$")
    return f" {shown}" if shown.startswith("_") else shown


def curves(frame: pd.DataFrame, x: str, y: str, by: str) -> Figure:
    """Draw one line per value of ``by``: the mean of ``y``, in a band of one standard deviation over repeats."""
    figure, axes = new_axes(x, y)
    for name, rows in frame.groupby(by, sort=False):
        summary = rows.groupby(x)[y].agg(["mean", "std"]).fillna(0.0)
        (line,) = axes.plot(summary.index, summary["mean"], label=literal(name))
        low, high = summary["mean"] - summary["std"], summary["mean"] + summary["std"]
        axes.fill_between(summary.index, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.legend(frameon=False)
    return figure


def clouds(frame: pd.DataFrame, x: str, y: str, by: str) -> Figure:
    """Draw each row as a dot, in one colour per value of ``by``."""
    figure, axes = new_axes(x, y)
    for name, rows in frame.groupby(by, sort=False):
        axes.plot(rows[x], rows[y], "o", alpha=0.8, label=literal(name))
    figure.legend(frameon=False, loc="outside right upper")
    return figure


def intervals(frame: pd.DataFrame, item: str, by: str, xlabel: str) -> Figure:
    """Draw shares with their intervals (``value``, ``low``, ``high``), one line per item. Of many, the lowest show."""
    lowest = set(frame.groupby(item)["value"].min().nsmallest(_MOST_INTERVALS).index)
    items = [name for name in frame[item].unique() if name in lowest]
    more = f" (the lowest {len(items)})" if len(items) < frame[item].nunique() else ""
    figure, axes = new_axes(xlabel + more, "", height=1.3 + 0.36 * len(items))
    series = frame[frame[item].isin(lowest)].groupby(by, sort=False)
    for number, (name, rows) in enumerate(series):
        places = rows[item].map(items.index) + 0.25 * (number - (len(series) - 1) / 2)
        (dots,) = axes.plot(rows["value"], places, "o", label=literal(name), color=f"C{len(series) - 1 - number}")
        axes.hlines(places, rows["low"], rows["high"], color=dots.get_color())
    axes.set_yticks(range(len(items)), [literal(" ".join(name.split())[:32]) for name in items])
    axes.set(xlim=(-0.02, 1.02), ylim=(len(items) - 0.5, -0.5))
    if len(series) > 1:
        figure.legend(frameon=False, loc="outside upper right", ncols=len(series))
    return figure


def direction(lines: pd.DataFrame, models: list[str]) -> Figure:
    """Draw one direction rule's ``score`` against its field's ``value``, for each ``model`` and ``line``."""
    first = lines.iloc[0]
    field = f"field {first['field']}" if first["field"].isdecimal() else first["field"]
    figure, axes = new_axes(field[:40], first["score_of"][:30], height=3.3, width=4.4)
    for (model, line), rows in lines.groupby(["model", "line"], sort=False):
        style = {"linewidth": 2.2} if line == "mean" else {"linewidth": 1.1, "linestyle": "--"}
        label = f"{model}: {line}" if len(models) > 1 else line
        axes.plot(rows["value"], rows["score"], color=f"C{models[::-1].index(model)}", label=literal(label), **style)
    axes.locator_params(nbins=5)
    figure.legend(frameon=False, loc="outside upper center", ncols=2, fontsize="small")
    return figure


def calibration(bins: pd.DataFrame, models: list[str]) -> Figure:
    """Draw how often a label was true against the probability that each ``model`` gave it."""
    figure, axes = new_axes("predicted probability", "share that is true", height=3.3, width=4.4)
    axes.plot([0, 1], [0, 1], color="grey", linewidth=0.8)
    for model, rows in bins.groupby("model", sort=False):
        colour, sizes = f"C{models[::-1].index(model)}", 8 + 90 * (rows["count"] / rows["count"].max()) ** 0.5
        axes.plot(rows["predicted"], rows["observed"], color=colour, label=literal(model))
        axes.scatter(rows["predicted"], rows["observed"], sizes, color=colour)
    if len(models) > 1:
        axes.legend(frameon=False)
    return figure


def trade_off(trials: pd.DataFrame) -> Figure:
    """Draw each finished trial's ``metric`` against its ``adherence``, coloured by ``alpha``."""
    figure, axes = new_axes("validation adherence: the mean of real rows and counterfactuals", "monitored metric")
    done = trials.dropna(subset="metric").fillna({"adherence": 0.0})
    dots = axes.scatter(done["adherence"], done["metric"], c=done["alpha"], vmin=0, zorder=3)
    figure.colorbar(dots, label="alpha")
    for name, marker, rows in (
        ("baseline", "s", done[done["role"] == "baseline"]),
        ("winner", "o", done[done["winner"]]),
    ):
        axes.scatter(
            rows["adherence"], rows["metric"], s=190, marker=marker, facecolors="none", edgecolors="black", label=name
        )
    figure.legend(frameon=False, loc="outside upper left", ncols=2)
    return figure


def save(figure: Figure, path: StrPath) -> None:
    """Write a figure in the format that the suffix names."""
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=120)
