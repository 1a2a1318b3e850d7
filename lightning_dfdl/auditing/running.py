"""The one loop of an audit: real rows, then counterfactuals, then the result with a record of what was audited."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from typing import Any

import numpy as np

from lightning_dfdl._version import __version__
from lightning_dfdl.auditing.branches import Branches
from lightning_dfdl.auditing.coverage import aligned
from lightning_dfdl.auditing.evidence import Doubt, Evidence
from lightning_dfdl.auditing.hunting import ROWS_WORTH_A_BAR, Hunt
from lightning_dfdl.auditing.result import Audit
from lightning_dfdl.auditing.subjects import Rows, Subject
from lightning_dfdl.errors import DataError, SetupError
from lightning_dfdl.frames.cells import plain
from lightning_dfdl.frames.column import objects
from lightning_dfdl.frames.records import checksum
from lightning_dfdl.reporting.terminal import progress_bar

Grouping = Callable[[Rows], Sequence[str]]


@dataclass(frozen=True)
class Options:
    """The arguments that ``audit`` and ``audit_predictions`` share, and what the model says of itself."""

    confidence: float
    examples: int
    guard: bool
    counterfactuals: int = 0
    hardest: int = 1
    seed: int = 0
    guaranteed: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not 0 < self.confidence < 1:
            raise SetupError(f"confidence is {self.confidence}. Give a level between 0 and 1, such as 0.95.")
        if self.counterfactuals < 0 or self.examples < 0 or self.seed < 0:
            raise SetupError("counterfactuals, examples and seed must be 0 or more. Correct the negative one.")


def names_fields(by: object, rows: int, names: Sequence[object]) -> bool:
    """Return whether ``by`` is a list of fields, and not of one value a row."""
    texts = isinstance(by, list | tuple) and bool(by) and all(isinstance(own, str) for own in by)
    return texts and len(set(by)) == len(by) and (set(by) <= set(names) or (len(by) != rows and len(by) < 6))  # type: ignore[arg-type, call-overload]


def grouping(by: Any, rows: int, names: Sequence[object], what: str = "values of by=") -> Grouping | None:
    """Return what names each row's group, given a field, several, a function of a record, or one value a row."""
    if by is None:
        return None
    if callable(by):
        return lambda part: [str(plain(by(record))) for record in part.frame.records()]
    if isinstance(by, str | int) or names_fields(by, rows, names):
        fields = [by] if isinstance(by, str | int) else by
        return lambda part: [
            ", ".join(str(plain(cell)) for cell in row) for row in zip(*map(part.frame.cells, fields), strict=True)
        ]
    values = objects(str(plain(value)) for value in aligned(what, by, rows))
    return lambda part: values[part.numbers].tolist()


def run(subject: Subject, options: Options, groups: Grouping | None, doubt: Doubt = lambda terms: None) -> Audit:
    """Audit a subject."""
    rules, count, evidence = subject.maker.chooser.rules, len(subject.index), None
    present, digest = np.zeros(count, dtype=bool), hashlib.sha256()
    with progress_bar(enabled=count >= ROWS_WORTH_A_BAR and count > subject.size) as bar:
        task = bar.add_task("Predicting real rows", total=count)
        for rows in subject.real_rows():
            evidence = evidence or Evidence(
                rules, Branches(rules, rows.frame), count, options.examples, options.guard, options.guaranteed
            )
            labels = np.fromiter((checksum(plain(label)) for label in rows.labels), np.int64)
            digest.update(np.column_stack([rows.frame.checksums(), labels]).tobytes())
            answers = subject.answers(rows).beside(rules.compiled.cells(rows.frame))
            evidence.add_real(rows, answers, subject.targets(rows, answers), groups and groups(rows))
            present[rows.numbers] = True
            bar.advance(task, len(rows.numbers))
    if evidence is None:
        raise DataError("Every sample of the loader is None. Give it at least one row.")
    curves = Hunt(subject, evidence, options.hardest, options.seed).run(present, options.counterfactuals)
    record = {
        "data digest": digest.hexdigest()[:16],
        **rules.origin,
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "version": __version__,
        "seed": str(options.seed),
    }
    result = evidence.audit(options.confidence, subject.index.overruled, doubt)
    return replace(result, curves=curves, hardest=options.hardest, record=record)
