"""The result of an audit, and its file."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from lightning_dfdl._files import StrPath, check_version, read_text, write_text
from lightning_dfdl.auditing.verdicts import DEFAULT_BAR, FAILS, UNMEASURED, Bar, verdict_of
from lightning_dfdl.errors import DataError, SetupError
from lightning_dfdl.migrations import audits
from lightning_dfdl.reporting.tables import guard_summary, notebook_html, readable
from lightning_dfdl.rules.adherence import overall

if TYPE_CHECKING:
    from lightning_dfdl.smoothing import Certificates

FORMAT, VERSION = "lightning-dfdl audit", 3
_FRAMES = ("table", "by_group", "examples", "certified", "curves", "calibration", "branches")
_FIGURES = ("metrics", "score_metrics", "guarded")
_MEASURES = [f"{prefix}{name}" for prefix in ("", "counterfactual_") for name in ("adherence", "lower", "upper")]
_NEEDED = ["rule", "then", "source", "observed", "support", "counterfactuals", "label_agreement", "dropped", *_MEASURES]


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """How well one model follows each rule. NaN means no data.

    Attributes:
        table: One row per rule. ``to_frame`` returns a copy.
        by_group: The same table for each subgroup, if ``by`` was given.
        examples: The raw rows, and the pairs of a row and its edit, that break each rule most, if any were asked for.
        certified: Certified adherence per rule, if ``sigma`` was given.
        metrics: The task's own metric, where there are labels: accuracy, micro F1 or RMSE.
        rows: How many real rows were seen.
        confidence: The level of each rule's two-sided bounds.
        rules_hash: The rules' ``fingerprint``.
        curves: For each direction with a field, the mean score along its sweep, and that of the row that falls most.
        score_metrics: AUC and the calibration error, where there are labels and probabilities.
        calibration: For each tenth of the predicted probability, how often the label was true.
        hardest: How many counterfactuals each row was tried with.
        guarded: With ``guard=True``, the shares of real rows whose scores or decisions the guard changed, or on which
            it abstained, and the task's figures of its answers.
        branches: The same table for each branch of the rules whose ``when`` has an ``or``.
        record: What was audited: the model, the data and the sheet with their digests, the date, the version and seed.

    >>> from lightning_dfdl.auditing import audit_predictions
    >>> from lightning_dfdl.rules import Contains, Rule, RuleSet
    >>> rules = RuleSet([Rule("prize", Contains("prize"), "spam", level="must")], labels=["ham", "spam"])
    >>> result = audit_predictions(["spam"] * 99 + ["ham"], ["a prize"] * 100, rules)
    >>> result.falling_short(0.9)
    {'prize': 'adherence 0.990 on real rows, under its target of 0.995'}
    """

    table: pd.DataFrame
    by_group: pd.DataFrame | None
    examples: pd.DataFrame | None
    certified: pd.DataFrame | None
    metrics: Mapping[str, float]
    rows: int
    confidence: float
    rules_hash: str
    curves: pd.DataFrame | None = None
    score_metrics: Mapping[str, float] = field(default_factory=dict)
    calibration: pd.DataFrame | None = None
    hardest: int = 1
    guarded: Mapping[str, float] = field(default_factory=dict)
    branches: pd.DataFrame | None = None
    record: Mapping[str, str] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(audits.ATTRIBUTES_ADDED | state)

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
            f"{name} {'no data' if math.isnan(value) else f'{value:.3f}'}" for name, value in self.figures.items()
        )
        return f"Audit({len(self.table)} rules on {self.rows:,} rows: {figures})"

    def _repr_html_(self) -> str:
        shown = readable(audits.complete(self.table))
        shown.insert(1, "verdict", self.verdicts()["verdict"].to_numpy())
        return notebook_html(f"{self!r} {guard_summary(self.guarded, self.table)}", shown)

    @property
    def figures(self) -> dict[str, float]:
        """``metrics``, ``score_metrics`` and the two overall figures of adherence, by name."""
        adherence = {"adherence": self.adherence, "counterfactual adherence": self.counterfactual_adherence}
        return {**self.metrics, **self.score_metrics, **adherence}

    def guard_cost(self) -> pd.DataFrame:
        """Return ``figure, model, guarded, difference`` for each of the task's figures. Needs ``guard=True``."""
        if not self.guarded:
            raise SetupError("This audit was made without the guard. Pass guard=True to audit.")
        own = {**self.metrics, **self.score_metrics}
        rows = [(name, value, self.guarded.get(name, math.nan)) for name, value in own.items()]
        frame = pd.DataFrame(rows, columns=["figure", "model", "guarded"])
        return frame.assign(difference=frame["guarded"] - frame["model"])

    def to_frame(self) -> pd.DataFrame:
        """Return one row per rule."""
        return self.table.copy()

    def verdicts(self, min_adherence: float | None = None) -> pd.DataFrame:
        """Return ``rule, level, target, verdict, reason`` for each rule.

        A rule "fails" if, on real rows or on counterfactuals, its adherence is under its target, or it has none and
        even its upper bound is under 0.9. It "holds" if its lower bounds reach that bar, and between the two it has
        "too few rows". It is "not measured" if any part of it was not, and a hint is "only a hint". A rule with an
        ``or`` has the verdict of its worst branch. One that the model proves for all inputs is "guaranteed".

        Args:
            min_adherence: Replaces the 0.9. Any rule with a lower bound under it then fails, hints too.
        """
        if min_adherence is not None and not 0 <= min_adherence <= 1:
            raise SetupError(f"The minimum adherence is {min_adherence}. Give a share from 0 to 1, such as 0.9.")
        table, branches = audits.complete(self.table), defaultdict(list)
        for branch in () if self.branches is None else self.branches.to_dict("records"):
            branches[branch["rule"]].append(branch)
        bar = Bar(min_adherence, self.confidence)
        found = [verdict_of(rule, branches[rule["rule"]], bar) for rule in table.to_dict("records")]
        return table[["rule", "level", "target"]].assign(verdict=[v for v, _ in found], reason=[r for _, r in found])

    def falling_short(self, min_adherence: float) -> dict[str, str]:
        """Return, with the reason, each rule that does not pass.

        That is one with a lower bound under ``min_adherence``, with an adherence under its own target, or with a part
        that was not measured. So is one whose every counterfactual was dropped, or whose outputs' kind is in doubt.
        """
        verdicts = self.verdicts(min_adherence)
        short = verdicts[verdicts["verdict"].isin([FAILS, UNMEASURED])]
        return dict(zip(short["rule"], short["reason"], strict=True))

    def save(self, path: StrPath) -> None:
        """Write the result as JSON, from which ``dfdl report`` can rebuild the report."""
        stored: dict[str, Any] = {own.name: getattr(self, own.name) for own in fields(self)}
        for name in _FRAMES:
            frame = stored[name]
            stored[name] = None if frame is None else frame.astype(object).where(frame.notna(), None).to_dict("list")
        for name in _FIGURES:
            stored[name] = {key: value if math.isfinite(value) else None for key, value in stored[name].items()}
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
            frames: dict[str, Any] = {
                name: None if stored.get(name) is None else _frame(stored[name]) for name in _FRAMES
            }
            figures: dict[str, Any] = {
                name: {key: math.nan if value is None else float(value) for key, value in stored.get(name, {}).items()}
                for name in _FIGURES
            }
            result = cls(
                **frames,
                **figures,
                rows=int(stored["rows"]),
                confidence=float(stored["confidence"]),
                rules_hash=str(stored["rules_hash"]),
                hardest=int(stored.get("hardest", 1)),
                record={str(key): str(value) for key, value in stored.get("record", {}).items()},
            )
            result.table[_NEEDED]  # raises for a missing column
            result.verdicts()  # and this for one of the wrong type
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
        min_adherence: float | None = None,
    ) -> None:
        """Write one self-contained page, beside an earlier audit, certificates and a search where they are given.

        ``search`` is what ``search`` returned, or its ``to_frame()``. ``min_adherence`` is as for ``verdicts``.
        """
        from lightning_dfdl.reporting.html import Measured, write_report

        shown = {"model": self} if before is None else {"before": before, "after": self}
        measured = {name: Measured(a, audits.complete(a.table), a.verdicts(min_adherence)) for name, a in shown.items()}
        tables = {
            "by_group": self.by_group,
            "examples": self.examples,
            "certified": self.certified,
            "branches": self.branches,
        }
        tables = {name: table for name, table in tables.items() if table is not None and len(table)}
        figures = {}
        if self.guarded and self.metrics:
            tables["guard"] = self.guard_cost()
        if certificates is not None:
            from lightning_dfdl.smoothing import plot_certificates, summarize

            runs = certificates if isinstance(certificates, Mapping) else {"model": certificates}
            tables["certificates"], figures["certificates"] = summarize(runs), plot_certificates(runs)
        if search is not None:
            tables["search"] = search if isinstance(search, pd.DataFrame) else search.to_frame()
        write_report(path, title, measured, tables, figures, min_adherence, DEFAULT_BAR)


def _frame(columns: Mapping[str, list[Any]]) -> pd.DataFrame:
    def column(name: str, values: list[Any]) -> Any:
        if name not in _NEEDED[4:] and any(isinstance(value, str) for value in values):
            return values
        return np.array(values, dtype=np.int64 if values and all(isinstance(v, int) for v in values) else np.float64)

    return pd.DataFrame({name: column(name, values) for name, values in columns.items()})
