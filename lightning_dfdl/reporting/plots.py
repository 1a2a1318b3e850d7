"""Figures from DataFrames. They use no pyplot state, so they need no display and leave the user's figures alone."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lightning_dfdl._files import StrPath, replacing


def new_axes(xlabel: str, ylabel: str, *, height: float = 4.0) -> tuple[Figure, Axes]:
    """Return a figure with one labelled pair of axes, in the package's style."""
    figure = Figure(figsize=(7.0, height), layout="constrained")
    axes = figure.subplots()
    axes.set_xlabel(literal(xlabel))
    axes.set_ylabel(literal(ylabel))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    return figure, axes


def literal(text: object) -> str:
    """Keep matplotlib from reading users' text as a formula."""
    return str(text).replace("$", r"\$")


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


def save(figure: Figure, path: StrPath) -> None:
    """Write a figure in the format that the suffix names."""
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=120)
