"""The report: one page that holds its own styles and plots, and loads nothing."""

import base64
import io
import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jinja2
import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from lightning_dfdl._files import StrPath, write_text
from lightning_dfdl.reporting import plots
from lightning_dfdl.reporting.terminal import cell, printable


class Measured(NamedTuple):
    """One model's audit: a row per rule, and the overall figures."""

    table: pd.DataFrame
    figures: Mapping[str, float]
    rows: int
    confidence: float
    rules_hash: str


def _percent(value: Any) -> str:
    if value is None or isinstance(value, jinja2.Undefined) or math.isnan(value):
        return "no data"
    shown = min(value, 0.999) if value < 1 else value  # 99.96% must not read as all
    return f"{100 * shown:.1f}%"


def _image(figure: Figure) -> str:
    """Return an SVG as a data address. In an <img> it can run no script, and the reader's fonts draw its text."""
    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "dfdl"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing")
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def write_report(
    path: StrPath,
    title: str,
    audits: Mapping[str, Measured],
    tables: Mapping[str, pd.DataFrame],
    figures: Mapping[str, Figure],
) -> None:
    """Write the page. The last audit is the subject, and any earlier one stands beside it."""
    rules = {name: {row["rule"]: row for row in audit.table.to_dict("records")} for name, audit in audits.items()}
    described = {name: row for rows in rules.values() for name, row in rows.items()}
    together = pd.concat({name: audit.table for name, audit in audits.items()}, names=["model"]).reset_index(0)
    figures = dict(figures)
    for prefix, where in (("", "real rows"), ("counterfactual_", "counterfactuals")):
        columns = {f"{prefix}adherence": "value", f"{prefix}lower": "low", f"{prefix}upper": "high"}
        points = together[["model", "rule", *columns]].rename(columns=columns).dropna()
        if len(points):
            figures[where] = plots.intervals(points, "rule", "model", f"adherence on {where}")
    if "search" in tables:
        figures["search"] = plots.trade_off(tables["search"])
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lightning_dfdl.reporting"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"percent": _percent, "cell": lambda value: cell(value, "no data"), "text": printable}
    page = environment.get_template("report.html").render(
        title=title,
        audits=audits,
        last=list(audits)[-1],
        rules=rules,
        described=described,
        figure_names=list(dict.fromkeys(name for audit in audits.values() for name in audit.figures)),
        same_rules=len({audit.rules_hash for audit in audits.values()}) == 1,
        tables=tables,
        images={name: _image(figure) for name, figure in figures.items()},
    )
    write_text(path, page)
