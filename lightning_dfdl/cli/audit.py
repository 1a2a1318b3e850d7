"""``dfdl audit``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lightning_dfdl.cli import options
from lightning_dfdl.cli.factories import load_factory
from lightning_dfdl.errors import SetupError
from lightning_dfdl.reporting.terminal import cell, print_table, printable

if TYPE_CHECKING:
    from lightning_dfdl.auditing import Audit

_BATCH_SIZE = 64


def audit(
    file: options.RuleFile,
    data: options.Data = None,
    prediction: Annotated[
        list[str] | None,
        typer.Option(
            help="The column of predictions, or repeated, one of probabilities per label. Default: 'prediction'."
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="module:factory of the model. With --data, it is called on lists of records.")
    ] = None,
    loader: Annotated[
        str | None,
        typer.Option(help="module:factory of a DataLoader, or of a dict of `audit` arguments with one as 'loader'."),
    ] = None,
    labels: options.Labels = None,
    concept: options.Concepts = None,
    multilabel: options.Multilabel = False,
    threshold: Annotated[float, typer.Option(help="The probability over which a label counts as on.")] = 0.5,
    probabilities: Annotated[bool, typer.Option("--probabilities", help="The model returns probabilities.")] = False,
    text: options.Input = None,
    label: options.Label = None,
    lists: options.Lists = None,
    encoding: options.Encoding = None,
    by: Annotated[str | None, typer.Option(help="A column or field whose values are subgroups.")] = None,
    confidence: Annotated[float, typer.Option(help="The level of each rule's two-sided bounds.")] = 0.95,
    min_adherence: Annotated[
        float | None,
        typer.Option(help="Exit 1 if a rule's lower bound is under this, or it has no data.", min=0, max=1),
    ] = None,
    sigma: Annotated[float | None, typer.Option(help="With --loader, also certify adherence under this noise.")] = None,
    n: Annotated[int, typer.Option(help="Noisy copies per row for --sigma.")] = 10_000,
    examples: Annotated[int, typer.Option(help="Raw rows that break it to keep for each rule.", min=0)] = 0,
    seed: options.Seed = 0,
    save: Annotated[Path | None, typer.Option(help="Write the result as JSON, for `dfdl report`.")] = None,
    html: Annotated[Path | None, typer.Option(help="Write the report.")] = None,
) -> None:
    """Measure how well a model, or a table of its predictions, follows each rule."""
    from lightning_dfdl import auditing
    from lightning_dfdl.cli.workspace import open_workspace

    if (
        (data is None) == (loader is None)
        or (loader and not model)
        or (model and prediction)
        or (sigma is not None and not loader)
    ):
        raise SetupError(
            "Give --data with its --prediction column, or --model with --data, or --model with --loader. "
            "--sigma needs the last of these."
        )
    if model and not labels:
        raise SetupError("--model needs --labels, the names of its outputs in order, such as --labels ham,spam.")
    options.refuse_overwriting([file, data], [save, html])
    predictions = () if model else prediction or ["prediction"]
    columns = {"text": text, "label": label, "lists": lists or (), "by": by, "predictions": predictions}
    space = {
        "multilabel": multilabel,
        "threshold": threshold,
        "outputs": "probabilities" if probabilities else "logits",
    }
    rules, table = open_workspace(file, labels, concept, data, columns=columns, encoding=encoding, **space)
    shared: dict[str, Any] = {"confidence": confidence, "examples": examples}
    if table is None:
        given = load_factory(str(loader))
        arguments = {"by": by, "sigma": sigma, "certify_kwargs": {"n": n}, "seed": seed, **shared}
        arguments |= given if isinstance(given, dict) else {"loader": given}
        if "loader" not in arguments:
            raise SetupError(f"{loader} returned a dict without 'loader'. Put the DataLoader under that key.")
        result = auditing.audit(load_factory(str(model)), rules=rules, **arguments)
    elif model is None:
        found = table.outcomes(rules.compiled.space)
        result = auditing.audit_predictions(
            records=table.records, rules=rules, row_numbers=table.numbers, **found, **shared
        )
    else:
        from torch.utils.data import DataLoader

        found = table.outcomes(rules.compiled.space)
        rows: Any = list(zip(table.records, found["targets"] or [None] * len(table.records), strict=True))
        batches = DataLoader(rows, _BATCH_SIZE, collate_fn=lambda pairs: [record for record, _ in pairs])
        result = auditing.audit(
            load_factory(model),
            batches,
            rules,
            forward=lambda call, records: call(records),
            by=found["groups"],
            seed=seed,
            **shared,
        )
    _print(result)
    if save:
        result.save(save)
    if html:
        result.to_html(html)
    if min_adherence is not None and (short := result.falling_short(min_adherence)):
        for name, reason in short.items():
            print(printable(f"FAIL {name}: {reason}, against a minimum of {min_adherence:g}"))
        raise typer.Exit(1)


def _readable(frame: Any) -> Any:
    """Return the table with each figure and its bounds in one cell, and without columns that have no data."""

    def bounded(prefix: str) -> list[str]:
        figures = frame[[f"{prefix}adherence", f"{prefix}lower", f"{prefix}upper"]].itertuples(index=False)
        return [f"{value:.3f} [{low:.3f}, {high:.3f}]" if value == value else "no data" for value, low, high in figures]

    shown = frame[[name for name in ("group", "rule", "then", "observed", "support") if name in frame]].copy()
    if frame["label_agreement"].notna().any():
        shown["labels agree"] = frame["label_agreement"]
    shown["adherence"] = bounded("")
    if frame["counterfactuals"].any():
        shown["on counterfactuals"] = bounded("counterfactual_")
    if "labels_per_row" in frame:
        shown["labels per row"] = frame["labels_per_row"]
    if "group" not in frame and any(frame["source"]):
        shown["source"] = frame["source"]
    return shown


def _print(result: "Audit") -> None:
    print_table(
        _readable(result.table), f"{result.rows:,} rows; bounds at {100 * result.confidence:g}%", missing="no data"
    )
    if result.by_group is not None:
        print_table(_readable(result.by_group), "By subgroup", missing="no data")
    if result.certified is not None:
        print_table(result.certified, "Certified adherence of the smoothed model, by radius", missing="no data")
    if result.examples is not None:
        print_table(result.examples, "Rows that break a rule")
    print("; ".join(f"{name}: {cell(value, 'no data')}" for name, value in result._figures().items()))
