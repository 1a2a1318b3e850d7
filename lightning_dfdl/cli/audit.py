"""``dfdl audit``."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lightning_dfdl._files import named_with_digest
from lightning_dfdl.cli import options
from lightning_dfdl.cli.factories import load_factory
from lightning_dfdl.errors import SetupError
from lightning_dfdl.reporting.terminal import cell, print_table, printable

if TYPE_CHECKING:
    from lightning_dfdl.auditing import Audit
    from lightning_dfdl.auditing.running import Options
    from lightning_dfdl.cli.workspace import Data
    from lightning_dfdl.rules import RuleSet

_Measuring = partial(options.grouped, options.MEASURING)
_Loader = partial(options.grouped, "With a DataLoader")


def audit(
    file: options.RuleFile,
    data: options.Data = None,
    labels: options.Labels = None,
    model: Annotated[
        str | None,
        typer.Option(
            help="An ONNX file, or module:factory of an estimator, a module, or a function of a list of records."
        ),
    ] = None,
    prediction: options.Predictions = None,
    min_adherence: Annotated[
        float | None,
        typer.Option(
            help="Exit 1 if a rule's lower bound is under this, it misses its target, or it is not measured.",
            min=0,
            max=1,
        ),
    ] = None,
    html: Annotated[Path | None, typer.Option(help="Write the report.")] = None,
    save: Annotated[Path | None, typer.Option(help="Write the result as JSON, for `dfdl report`.")] = None,
    by: Annotated[list[str] | None, _Measuring("A column or field whose values are subgroups. Repeatable.")] = None,
    examples: Annotated[int, _Measuring("The worst raw rows, and pairs, to keep for each rule.", min=0)] = 0,
    guard: Annotated[bool, _Measuring("Show how often the guard steps in, and its cost.", "--guard")] = False,
    hardest: Annotated[
        int, _Measuring("With --model, the counterfactuals to try for each row. All have to obey.", min=1)
    ] = 1,
    confidence: Annotated[float, _Measuring("The level of each rule's two-sided bounds.")] = 0.95,
    seed: options.Seed = 0,
    concept: options.Concepts = None,
    multilabel: options.Multilabel = False,
    regression: options.Regression = False,
    threshold: options.Threshold = 0.5,
    outputs: Annotated[
        str | None,
        options.grouped(options.SHEET, "What the model returns, 'logits' or 'probabilities', if it does not show."),
    ] = None,
    tab: options.Tab = None,
    label: options.Label = None,
    text: options.Input = None,
    lists: options.Lists = None,
    missing: options.Missing = None,
    encoding: options.Encoding = None,
    loader: Annotated[
        str | None, _Loader("module:factory of a DataLoader, or of a dict of `audit` arguments with one as 'loader'.")
    ] = None,
    sigma: Annotated[float | None, _Loader("Also certify adherence under this noise.")] = None,
    n: Annotated[int, _Loader("Noisy copies per row for --sigma.")] = 10_000,
) -> None:
    """Measure how well a model, or a table of its predictions, follows each rule."""
    from lightning_dfdl import auditing
    from lightning_dfdl.auditing.running import Options
    from lightning_dfdl.cli.workspace import Columns, Sheet, open_workspace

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
    onnx = Path(model) if model and model.lower().endswith(".onnx") else None
    options.refuse_overwriting([file, data, onnx], [save, html])
    sheet = Sheet(file, labels, concept, encoding, tab, multilabel, regression, threshold, outputs, missing)
    columns = Columns(text, lists, label, () if model else prediction or ["prediction"], by or ())
    subject = onnx or (model and load_factory(model))
    reads_tables = isinstance(subject, str | Path) or any(
        hasattr(subject, own) for own in ("feature_names_in_", "table_columns")
    )
    rules, table = open_workspace(sheet, data, columns, bare=not reads_tables)
    with options.warnings_as_notes():
        if table is not None:
            result = _of_table(
                subject, table, rules, Options(confidence, examples, guard, 1000 * bool(model), hardest, seed)
            )
        else:
            given = load_factory(str(loader))
            arguments: dict[str, Any] = {
                "by": by and (by if by[1:] else by[0]),
                "sigma": sigma,
                "certify_kwargs": {"n": n},
                "seed": seed,
            }
            arguments |= {"confidence": confidence, "examples": examples, "guard": guard, "hardest": hardest}
            arguments |= given if isinstance(given, dict) else {"loader": given}
            if "loader" not in arguments:
                raise SetupError(f"{loader} returned a dict without 'loader'. Put the DataLoader under that key.")
            result = auditing.audit(subject, rules=rules, **arguments)
    named = {"model": model} if model and not onnx else {}
    result = replace(result, record={**result.record, **named, **(named_with_digest("data", data) if data else {})})
    print_result(result)
    if result.table["unmeasured"].str.contains("outputs=").any():
        options.note("On the command line, that is --outputs probabilities or --outputs logits.")
    if save:
        result.save(save)
    if html:
        result.to_html(html, min_adherence=min_adherence)
    if min_adherence is None:
        print_verdicts(result)
    elif short := result.falling_short(min_adherence):
        against = f", against a minimum of {min_adherence:g}"
        for name, reason in short.items():
            print(printable(f"FAIL {name}: {reason}{against if reason.startswith('lower bound') else ''}"))
        raise typer.Exit(1)


def _of_table(model: Any, data: "Data", rules: "RuleSet", settings: "Options") -> "Audit":
    from lightning_dfdl.auditing import audit_predictions

    found, numbers = data.outcomes.read(rules.compiled.space), data.table.numbers
    if model is None:
        shared = {name: getattr(settings, name) for name in ("confidence", "examples", "guard")}
        return audit_predictions(records=data.frame, rules=rules, row_numbers=numbers, **found, **shared)
    from lightning_dfdl.auditing.model import audit_table
    from lightning_dfdl.predicting.predictors import predictor_of

    predictor = predictor_of(model, rules.compiled.space, of_records=True)
    return audit_table(predictor, data.frame, rules, found["targets"], numbers, None, found["groups"], settings, {})


def print_verdicts(result: "Audit") -> None:
    """Print each verdict that has a reason."""
    for rule, _, _, verdict, reason in result.verdicts().itertuples(index=False):
        if reason:
            print(printable(f"{rule}: {verdict} ({reason})"))


def print_result(result: "Audit") -> None:
    """Print an audit's tables and figures."""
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
