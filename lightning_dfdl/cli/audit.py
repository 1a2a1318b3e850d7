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
    regression: options.Regression = False,
    outputs: Annotated[
        str | None, typer.Option(help="What the model returns, 'logits' or 'probabilities', if it does not show.")
    ] = None,
    probabilities: Annotated[bool, typer.Option("--probabilities", help="Short for --outputs probabilities.")] = False,
    text: options.Input = None,
    label: options.Label = None,
    lists: options.Lists = None,
    encoding: options.Encoding = None,
    by: Annotated[str | None, typer.Option(help="A column or field whose values are subgroups.")] = None,
    confidence: Annotated[float, typer.Option(help="The level of each rule's two-sided bounds.")] = 0.95,
    min_adherence: Annotated[
        float | None,
        typer.Option(
            help="Exit 1 if a rule's lower bound is under this, it misses its target, or it is not measured.",
            min=0,
            max=1,
        ),
    ] = None,
    sigma: Annotated[float | None, typer.Option(help="With --loader, also certify adherence under this noise.")] = None,
    n: Annotated[int, typer.Option(help="Noisy copies per row for --sigma.")] = 10_000,
    hardest: Annotated[
        int, typer.Option(help="With --model, the counterfactuals to try for each row. All have to obey.", min=1)
    ] = 1,
    examples: Annotated[int, typer.Option(help="The worst raw rows, and pairs, to keep for each rule.", min=0)] = 0,
    guard: Annotated[bool, typer.Option("--guard", help="Show how often the guard steps in, and its cost.")] = False,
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
    if hardest > 1 and not model:
        raise SetupError("--hardest makes counterfactuals, which a table of predictions cannot answer. Give --model.")
    if probabilities and outputs not in (None, "probabilities"):
        raise SetupError(f"--probabilities contradicts --outputs {outputs}. Give one of them.")
    options.refuse_overwriting([file, data], [save, html])
    predictions = () if model else prediction or ["prediction"]
    columns = {"text": text, "label": label, "lists": lists or (), "by": by, "predictions": predictions}
    space = {
        "multilabel": multilabel,
        "threshold": threshold,
        "outputs": "probabilities" if probabilities else outputs,
        "regression": regression or None,
    }
    rules, table = open_workspace(file, labels, concept, data, columns=columns, encoding=encoding, **space)
    shared: dict[str, Any] = {"confidence": confidence, "examples": examples, "guard": guard}
    shared |= {"seed": seed, "hardest": hardest} if model else {}
    subject, given = (None if factory is None else load_factory(factory) for factory in (model, loader))
    with options.warnings_as_notes():
        if table is None:
            arguments = {"by": by, "sigma": sigma, "certify_kwargs": {"n": n}, **shared}
            arguments |= given if isinstance(given, dict) else {"loader": given}
            if "loader" not in arguments:
                raise SetupError(f"{loader} returned a dict without 'loader'. Put the DataLoader under that key.")
            result = auditing.audit(subject, rules=rules, **arguments)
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
            shared |= {"forward": lambda call, records: call(records), "by": found["groups"]}
            result = auditing.audit(subject, batches, rules, **shared)
    _print(result)
    if result.table["unmeasured"].str.contains("outputs=").any():
        options.note("On the command line, that is --outputs probabilities or --outputs logits.")
    if save:
        result.save(save)
    if html:
        result.to_html(html, min_adherence=min_adherence)
    if min_adherence is None:
        for rule, _, _, verdict, reason in result.verdicts().itertuples(index=False):
            if reason:
                print(printable(f"{rule}: {verdict} ({reason})"))
    elif short := result.falling_short(min_adherence):
        against = f", against a minimum of {min_adherence:g}"
        for name, reason in short.items():
            print(printable(f"FAIL {name}: {reason}{against if reason.startswith('lower bound') else ''}"))
        raise typer.Exit(1)


def _print(result: "Audit") -> None:
    from lightning_dfdl.reporting.tables import guard_summary, readable

    print_table(
        readable(result.table), f"{result.rows:,} rows; bounds at {100 * result.confidence:g}%", missing="no data"
    )
    if result.by_group is not None:
        print_table(readable(result.by_group), "By subgroup", missing="no data")
    if result.certified is not None:
        print_table(result.certified, "Certified adherence of the smoothed model, by radius", missing="no data")
    if result.examples is not None:
        print_table(result.examples, "The worst counterexamples", missing="")
    if result.guarded:
        print(printable(guard_summary(result.guarded, result.table)))
    if result.guarded and result.metrics:
        print_table(result.guard_cost(), missing="no data")
    print("; ".join(f"{name}: {cell(value, 'no data')}" for name, value in result.figures.items()))
