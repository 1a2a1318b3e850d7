"""``dfdl guard``."""

from pathlib import Path
from typing import Annotated

import typer

from lightning_dfdl.cli import options


def guard(
    file: options.RuleFile,
    data: Annotated[Path, typer.Option(help="A table of predictions: CSV, TSV, XLSX or Parquet.")],
    out: Annotated[Path, typer.Option(help="Where to write it with each row's decision and reason.")],
    prediction: Annotated[
        list[str] | None,
        typer.Option(
            help="The column of predictions, or repeated, one of probabilities per label. Default: 'prediction'."
        ),
    ] = None,
    labels: options.Labels = None,
    concept: options.Concepts = None,
    multilabel: options.Multilabel = False,
    regression: options.Regression = False,
    threshold: Annotated[float, typer.Option(help="The probability over which a label counts as on.")] = 0.5,
    text: options.Input = None,
    lists: options.Lists = None,
    encoding: options.Encoding = None,
    leave_out: Annotated[list[str] | None, typer.Option(help="A must not to enforce. Repeatable.")] = None,
    abstain: Annotated[
        bool, typer.Option("--abstain", help="Give a row that has no safe answer an empty decision, and go on.")
    ] = False,
    time_limit: Annotated[float, typer.Option(help="The most seconds to search for one row's labels.")] = 5.0,
) -> None:
    """Add to a table of predictions the decision that obeys every must, and the reason for each change."""
    from lightning_dfdl.cli.guarded_table import GuardedTable
    from lightning_dfdl.cli.workspace import open_workspace

    options.refuse_overwriting([file, data], [out])
    columns = {"text": text, "lists": lists or (), "predictions": prediction or ["prediction"]}
    space = {"multilabel": multilabel, "threshold": threshold, "regression": regression or None}
    rules, table = open_workspace(file, labels, concept, data, columns=columns, encoding=encoding, **space)
    assert table is not None
    guarded = GuardedTable(rules, table, leave_out or [], time_limit)
    if not abstain:
        guarded.check()
    table.table.write(out, guarded.columns())
    print(guarded.summary(out))
