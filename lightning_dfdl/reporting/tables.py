"""An audit's table as people read it, in the terminal and in a notebook."""

import html
from collections.abc import Mapping

import pandas as pd

from lightning_dfdl.reporting.terminal import cell, printable

_MOST_ROWS = 60


def readable(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the table with each figure and its bounds in one cell, and without columns that have nothing to say."""

    def bounded(prefix: str) -> list[str]:
        figures = frame[[f"{prefix}adherence", f"{prefix}lower", f"{prefix}upper"]].itertuples(index=False)
        return [f"{value:.3f} [{low:.3f}, {high:.3f}]" if value == value else "no data" for value, low, high in figures]

    shown = frame[[name for name in ("group", "rule", "then", "observed", "support") if name in frame]].copy()
    if "group" not in frame and ((frame["level"] != "should") | frame["target"].notna()).any():
        levels = zip(frame["level"], frame["target"], strict=True)
        shown.insert(2, "level", [f"{level} {target:g}" if target == target else level for level, target in levels])
    if frame["label_agreement"].notna().any():
        shown["labels agree"] = frame["label_agreement"]
    shown["adherence"] = bounded("")
    if frame["counterfactuals"].any():
        shown["on counterfactuals"] = bounded("counterfactual_")
    if "overruled" in frame and (frame["overruled"] + frame["counterfactual_overruled"]).any():
        counts = zip(frame["overruled"], frame["counterfactual_overruled"], strict=True)
        shown["overruled"] = [f"{real:,} real, {made:,} edited" if real or made else "" for real, made in counts]
    if "guard_changed" in frame:
        shown["guard changed"] = [f"{rows:,.0f}" if rows == rows else "" for rows in frame["guard_changed"]]
    if "labels_per_row" in frame:
        shown["labels per row"] = frame["labels_per_row"]
    if "group" not in frame and any(frame["source"]):
        shown["source"] = frame["source"]
    return shown


def guard_summary(guarded: Mapping[str, float], table: pd.DataFrame) -> str:
    """Say how often the guard stepped in, and which musts it left out. Empty for an audit without the guard."""
    if not guarded:
        return ""
    scores, decisions, abstained = (
        f"{100 * guarded[name]:.3g}%" for name in ("scores changed", "decisions changed", "abstained")
    )
    words = f"The guard changes the scores of {scores} of the rows, and the decision of {decisions}."
    if guarded["abstained"]:
        words += f" It has no safe answer for {abstained}, which count as wrong."
    if left_out := list(table["rule"][(table["level"] == "must") & table["guard_changed"].isna()]):
        words += f" Musts that compare two inputs are left out: {', '.join(left_out)}."
    return words


def notebook_html(caption: str, frame: pd.DataFrame) -> str:
    """Return a table under a caption, for ``_repr_html_``. Users' text is read neither as markup nor as a formula."""
    cells = frame.head(_MOST_ROWS).map(lambda value: cell(value, "no data")).rename(columns=printable)
    more = f"<p>The first {_MOST_ROWS} of {len(frame):,} rows.</p>" if len(frame) > _MOST_ROWS else ""
    table = cells.to_html(index=False, border=0)
    return f'<div class="tex2jax_ignore mathjax_ignore"><p>{html.escape(printable(caption))}</p>{table}{more}</div>'
