"""The result of an audit, and its file."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from lightning_dfdl._files import StrPath, check_version, read_text, write_text
from lightning_dfdl.errors import DataError, SetupError
from lightning_dfdl.rules.adherence import overall

if TYPE_CHECKING:
    from lightning_dfdl.smoothing import Certificates

FORMAT, VERSION = "lightning-dfdl audit", 1
_FRAMES = ("table", "by_group", "examples", "certified")
_MEASURES = [f"{prefix}{name}" for prefix in ("", "counterfactual_") for name in ("adherence", "lower", "upper")]
_NEEDED = ["rule", "then", "source", "support", "counterfactuals", "label_agreement", "observed", *_MEASURES]
_TEXT_COLUMNS = ("rule", "then", "observed", "source", "group", "record", "predicted")


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """How well one model follows each rule. NaN means no data.

    Attributes:
        table: One row per rule. ``to_frame`` returns a copy.
        by_group: The same table for each subgroup, if ``by`` was given.
        examples: Raw rows that break a rule, if any were asked for.
        certified: Certified adherence per rule, if ``sigma`` was given.
        metrics: The task's own metric, where there are labels.
        rows: How many real rows were seen.
        confidence: The level of each rule's two-sided bounds.
        rules_hash: The rules' ``fingerprint``.
    """

    table: pd.DataFrame
    by_group: pd.DataFrame | None
    examples: pd.DataFrame | None
    certified: pd.DataFrame | None
    metrics: Mapping[str, float]
    rows: int
    confidence: float
    rules_hash: str

    @property
    def adherence(self) -> float:
        """The mean over the rules that have data, on real rows that match them."""
        return overall(self.table["adherence"].to_numpy(dtype=float))

    @property
    def counterfactual_adherence(self) -> float:
        """The same on generated rows."""
        return overall(self.table["counterfactual_adherence"].to_numpy(dtype=float))

    def __repr__(self) -> str:
        figures = ", ".join(
            f"{name} {'no data' if math.isnan(value) else f'{value:.3f}'}" for name, value in self._figures().items()
        )
        return f"Audit({len(self.table)} rules on {self.rows:,} rows: {figures})"

    def _figures(self) -> dict[str, float]:
        return {**self.metrics, "adherence": self.adherence, "counterfactual adherence": self.counterfactual_adherence}

    def to_frame(self) -> pd.DataFrame:
        """Return one row per rule."""
        return self.table.copy()

    def falling_short(self, min_adherence: float) -> dict[str, str]:
        """Return, with the reason, each rule that has a lower bound under ``min_adherence``, or no data at all.

        So does a rule whose every counterfactual was dropped, since nothing then tests the model on new inputs.
        """
        if not 0 <= min_adherence <= 1:
            raise SetupError(f"The minimum adherence is {min_adherence}. Give a share from 0 to 1, such as 0.9.")
        short = {}
        columns = ["rule", "lower", "counterfactual_lower", "dropped"]
        for rule, real, made, dropped in self.table[columns].itertuples(index=False):
            bounds = {"real rows": real, "counterfactuals": made}
            low = [f"{bound:.3f} on {where}" for where, bound in bounds.items() if bound < min_adherence]
            if low or (math.isnan(real) and math.isnan(made)):
                short[rule] = f"lower bound {' and '.join(low)}" if low else "no data"
            elif dropped and math.isnan(made):
                short[rule] = "every counterfactual was dropped"
        return short

    def save(self, path: StrPath) -> None:
        """Write the result as JSON, from which ``dfdl report`` can rebuild the report."""
        stored: dict[str, Any] = {field.name: getattr(self, field.name) for field in fields(self)}
        for name in _FRAMES:
            frame = stored[name]
            stored[name] = None if frame is None else frame.astype(object).where(frame.notna(), None).to_dict("list")
        stored["metrics"] = {name: value if math.isfinite(value) else None for name, value in self.metrics.items()}
        write_text(path, json.dumps({"format": FORMAT, "version": VERSION, **stored}, indent=1))

    @classmethod
    def read(cls, path: StrPath) -> "Audit":
        """Read what ``save`` wrote."""
        text = read_text(path)
        try:
            stored = json.loads(text)
            if stored["format"] != FORMAT:
                raise ValueError(stored["format"])
            check_version(stored["version"], VERSION, str(path))
            frames = {name: None if stored[name] is None else _frame(stored[name]) for name in _FRAMES}
            metrics = {name: math.nan if value is None else float(value) for name, value in stored["metrics"].items()}
            result = cls(
                **frames,
                metrics=metrics,
                rows=int(stored["rows"]),
                confidence=float(stored["confidence"]),
                rules_hash=str(stored["rules_hash"]),
            )
            result.table[_NEEDED]  # raises for a missing column
        except DataError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise DataError(
                f"{path} is not a saved audit. Write one with `dfdl audit --save`, or Audit.save."
            ) from None
        return result

    def to_html(
        self,
        path: StrPath,
        *,
        before: "Audit | None" = None,
        certificates: "Certificates | Mapping[str, Certificates] | None" = None,
        search: Any = None,
        title: str = "Rule audit",
    ) -> None:
        """Write one self-contained page, beside an earlier audit, certificates and a search where they are given.

        ``search`` is what ``search`` returned, or its ``to_frame()``.
        """
        from lightning_dfdl.reporting.html import Measured, write_report

        audits = {"model": self} if before is None else {"before": before, "after": self}
        measured = {
            name: Measured(a.table, a._figures(), a.rows, a.confidence, a.rules_hash) for name, a in audits.items()
        }
        tables = {"by_group": self.by_group, "examples": self.examples, "certified": self.certified}
        tables = {name: table for name, table in tables.items() if table is not None and len(table)}
        figures = {}
        if certificates is not None:
            from lightning_dfdl.smoothing import plot_certificates, summarize

            runs = certificates if isinstance(certificates, Mapping) else {"model": certificates}
            tables["certificates"], figures["certificates"] = summarize(runs), plot_certificates(runs)
        if search is not None:
            tables["search"] = search if isinstance(search, pd.DataFrame) else search.to_frame()
        write_report(
            path, title, measured, {name: table for name, table in tables.items() if table is not None}, figures
        )


def _frame(columns: Mapping[str, list[Any]]) -> pd.DataFrame:
    def numbers(values: list[Any]) -> Any:
        return np.array(values, dtype=np.int64 if values and all(isinstance(v, int) for v in values) else np.float64)

    return pd.DataFrame(
        {name: values if name in _TEXT_COLUMNS else numbers(values) for name, values in columns.items()}
    )
