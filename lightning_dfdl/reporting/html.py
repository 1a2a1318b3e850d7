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
from lightning_dfdl.reporting.tables import guard_summary
from lightning_dfdl.reporting.terminal import cell, printable

_MOST_CURVES = 24


class Measured(NamedTuple):
    """One model's ``Audit``, with its table in the newest format and its verdicts."""

    audit: Any
    table: pd.DataFrame
    verdicts: pd.DataFrame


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


def _together(frames: Mapping[str, pd.DataFrame | None]) -> pd.DataFrame:
    """Return the models' tables as one, with a column ``model``."""
    given = {name: frame for name, frame in frames.items() if frame is not None}
    return pd.concat(given, names=["model"]).reset_index(0) if given else pd.DataFrame()


def write_report(
    path: StrPath,
    title: str,
    measured: Mapping[str, Measured],
    tables: Mapping[str, pd.DataFrame],
    figures: Mapping[str, Figure],
    minimum: float | None,
    default_bar: float,
) -> None:
    """Write the page. The last audit is the subject, and any earlier one stands beside it."""
    audits, last = {name: own.audit for name, own in measured.items()}, list(measured)[-1]
    judged = {name: own.table.assign(**own.verdicts[["verdict", "reason"]]) for name, own in measured.items()}
    rules = {name: {row["rule"]: row for row in table.to_dict("records")} for name, table in judged.items()}
    described = {name: row for rows in rules.values() for name, row in rows.items()}
    together, figures = _together(judged), dict(figures)
    for prefix, where in (("", "real rows"), ("counterfactual_", "counterfactuals")):
        columns = {f"{prefix}adherence": "value", f"{prefix}lower": "low", f"{prefix}upper": "high"}
        points = together[["model", "rule", *columns]].rename(columns=columns).dropna()
        if len(points):
            figures[where] = plots.intervals(points, "rule", "model", f"adherence on {where}")
    if len(calibration := _together({name: audit.calibration for name, audit in audits.items()})):
        figures["calibration"] = plots.calibration(calibration, list(audits))
    curves = _together({name: audit.curves for name, audit in audits.items()})
    drawn = set(curves["rule"]) if len(curves) else set()
    swept = [name for name in described if name in drawn]
    lowest = judged[last].set_index("rule")["counterfactual_adherence"].reindex(swept).nsmallest(_MOST_CURVES).index
    directions = {
        name: curves[curves["rule"] == name] for name in swept if len(swept) <= _MOST_CURVES or name in lowest
    }
    if "search" in tables:
        figures["search"] = plots.trade_off(tables["search"])
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lightning_dfdl.reporting"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"percent": _percent, "cell": lambda value: cell(value, "no data"), "text": printable}
    page = environment.get_template("report.html").render(
        title=title,
        audits=audits,
        last=last,
        minimum=minimum,
        default_bar=default_bar,
        guard=guard_summary(audits[last].guarded, judged[last]),
        swept=len(swept),
        directions={name: _image(plots.direction(lines, list(audits))) for name, lines in directions.items()},
        rules=rules,
        described=described,
        figure_names=list(dict.fromkeys(name for audit in audits.values() for name in audit.figures)),
        facts=list(dict.fromkeys(name for audit in audits.values() for name in audit.record)),
        same_rules=len({audit.rules_hash for audit in audits.values()}) == 1,
        tables=tables,
        images={name: _image(figure) for name, figure in figures.items()},
    )
    write_text(path, page)
