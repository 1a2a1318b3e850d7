"""``dfdl guard``."""

from pathlib import Path
from typing import Annotated

import typer

from lightning_dfdl.cli import options


def guard(
    file: options.RuleFile,
    data: Annotated[Path, typer.Option(help="A table of predictions: CSV, TSV, XLSX or Parquet.")],
    out: Annotated[Path, typer.Option(help="Where to write it with each row's decision and reason.")],
    prediction: options.Predictions = None,
    labels: options.Labels = None,
    leave_out: Annotated[list[str] | None, typer.Option(help="A must not to enforce. Repeatable.")] = None,
    abstain: Annotated[
        bool, typer.Option("--abstain", help="Give a row that has no safe answer an empty decision, and go on.")
    ] = False,
    time_limit: Annotated[float, typer.Option(help="The most seconds to search for one row's labels.")] = 5.0,
    concept: options.Concepts = None,
    multilabel: options.Multilabel = False,
    regression: options.Regression = False,
    threshold: options.Threshold = 0.5,
    tab: options.Tab = None,
    text: options.Input = None,
    lists: options.Lists = None,
    missing: options.Missing = None,
    encoding: options.Encoding = None,
) -> None:
    """Add to a table of predictions the decision that obeys every must, and the reason for each change."""
    from lightning_dfdl.cli.guarded_table import GuardedTable
    from lightning_dfdl.cli.workspace import Columns, Sheet, open_workspace

    options.refuse_overwriting([file, data], [out])
    sheet = Sheet(file, labels, concept, encoding, tab, multilabel, regression, threshold, missing=missing)
    rules, table = open_workspace(sheet, data, Columns(text, lists, predictions=prediction or ["prediction"]))
    assert table is not None
    guarded = GuardedTable(rules, table, leave_out or [], time_limit)
    if not abstain:
        guarded.check()
    table.table.write(out, guarded.columns())
    print(guarded.summary(out))
