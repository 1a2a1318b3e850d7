"""``dfdl rules init``, ``upgrade``, ``check`` and ``preview``."""

from pathlib import Path
from typing import Annotated, Any

import typer

from lightning_dfdl.cli import options
from lightning_dfdl.errors import DataError, SetupError
from lightning_dfdl.reporting.terminal import print_table, printable

app = typer.Typer(
    help="Start, upgrade, check and preview a rule file.", no_args_is_help=True, rich_markup_mode="markdown"
)


def _refuse_existing(file: Path) -> None:
    if file.expanduser().exists():
        raise DataError(f"{file} exists already. Name another file, so that none of your rules are lost.")


@app.command()
def init(
    file: Annotated[Path, typer.Argument(help="Where to write. The suffix sets the format.")] = Path("rules.xlsx"),
    labels: Annotated[
        str, typer.Option(help="The model's labels, for the examples and a drop-down list.")
    ] = "ham,spam",
) -> None:
    """Write a starter workbook, with an example of each kind of rule, drop-down lists and a sheet of help."""
    from lightning_dfdl.cli.starter import HELP, starter_rules
    from lightning_dfdl.rules.files import split_list, write_rules

    _refuse_existing(file)
    names = list(dict.fromkeys(split_list(labels)))
    if len(names) < 2:
        raise SetupError("--labels needs two or more names, such as approve,decline. For a regression, leave it out.")
    answers = [*names[:500], *(f"never {name}" for name in names[:500]), "unchanged", "unchanged within 1%"]
    write_rules(file, starter_rules(*names[:2]), further_sheets={"help": HELP}, menus={"then": answers})
    print(printable(f"Wrote {file}. Replace its rules with yours, then check it with `dfdl rules check`."))


@app.command()
def upgrade(
    file: options.RuleFile,
    out: Annotated[
        Path | None, typer.Option(help="Where to write. Default: beside FILE, with -2 after its name.")
    ] = None,
    labels: options.Labels = None,
    concept: options.Concepts = None,
    multilabel: options.Multilabel = False,
    tab: options.Tab = None,
    encoding: options.Encoding = None,
) -> None:
    """Convert a rule file of format 1 to format 2. The rules keep their meaning and their fingerprint."""
    from lightning_dfdl.cli.workspace import Sheet
    from lightning_dfdl.rules.files import SUFFIXES, write_upgraded

    found = Sheet(file, labels, concept, encoding, tab, multilabel).opened()
    if found.version != 1:
        raise DataError(f"{file} is in format {found.version} already. Use it as it is.")
    suffix = file.suffix if file.suffix.lower() in SUFFIXES else ".xlsx" if file.suffix.lower() == ".xlsm" else ".csv"
    out = out or file.with_name(f"{file.stem}-2{suffix}")
    _refuse_existing(out)
    for old, new in write_upgraded(out, found.rules).items():
        options.note(f"The notes under {old!r} are now under {new!r}, and still change no rule.")
    print(printable(f"Wrote {out}. {file} is as it was, and keeps any titles, comments and other sheets."))


@app.command()
def check(
    file: options.RuleFile,
    data: options.Data = None,
    labels: options.Labels = None,
    concept: options.Concepts = None,
    multilabel: options.Multilabel = False,
    regression: options.Regression = False,
    tab: options.Tab = None,
    text: options.Input = None,
    label: options.Label = None,
    lists: options.Lists = None,
    missing: options.Missing = None,
    encoding: options.Encoding = None,
    seed: options.Seed = 0,
) -> None:
    """Read each rule back as a sentence, or list every problem by cell, and find rules that contradict each other.

    With --data, also show each rule's coverage, the labels' verdict, and conflicts on rows and on counterfactuals.
    """
    from lightning_dfdl.cli import checking
    from lightning_dfdl.cli.workspace import Columns, Sheet, open_workspace

    sheet = Sheet(file, labels, concept, encoding, tab, multilabel, regression, missing=missing)
    rules, table = open_workspace(sheet, data, Columns(text, lists, label))
    checking.read_back(rules)
    checking.refuse_the_impossible(rules)
    warnings, refuted = (
        (checking.check_alone(rules), 0) if table is None else checking.check_against(rules, table, seed)
    )
    ending = f" in their cells, and {warnings:,} warning{'s' * (warnings > 1)}" if warnings else ""
    found = f"of which the labels refute {refuted:,}" if refuted else f"no problems{ending}"
    print(f"{len(rules):,} rule{'s' * (len(rules) > 1)}, {found}.")


def _shown(record: Any, other: Any, fields: Any) -> str:
    """Return a record, or of a row of several fields those that differ from the other, and else the rule's own."""
    if not isinstance(record, dict):
        return str(record)
    differing = [name for name, value in record.items() if _value(value) != _value(other[name])]
    names = differing if differing and fields >= set(differing) else [name for name in record if name in fields]
    return "; ".join(f"{name}: {_value(record[name])}" for name in names or record)


def _value(value: Any) -> str:
    if value is None or value == "" or value != value:
        return "(empty)"
    return f"{value:.10g}" if isinstance(value, float) else str(value)


@app.command()
def preview(
    file: options.RuleFile,
    data: Annotated[Path, typer.Option(help="A table of rows: CSV, TSV, XLSX or Parquet.")],
    count: Annotated[int, typer.Option(help="Examples per rule.", min=1)] = 3,
    labels: options.Labels = None,
    concept: options.Concepts = None,
    multilabel: options.Multilabel = False,
    regression: options.Regression = False,
    tab: options.Tab = None,
    text: options.Input = None,
    label: options.Label = None,
    lists: options.Lists = None,
    missing: options.Missing = None,
    encoding: options.Encoding = None,
    seed: options.Seed = 0,
) -> None:
    """Show counterfactuals beside the rows that they were made from. A direction shows the two ends of its sweep."""
    import pandas as pd

    from lightning_dfdl.auditing.preview import Sampler
    from lightning_dfdl.cli.workspace import Columns, Sheet, open_workspace
    from lightning_dfdl.rules.consequences import describe_all
    from lightning_dfdl.rules.data_files import readers_of
    from lightning_dfdl.rules.rule import parts

    sheet = Sheet(file, labels, concept, encoding, tab, multilabel, regression, missing=missing)
    rules, table = open_workspace(sheet, data, Columns(text, lists, label))
    assert table is not None
    sampler, shown = Sampler(rules, table.frame, table.table.numbers, seed), []
    for number, rule in enumerate(rules):
        fields, demand = (
            {table.frame.name_of(field) for field, _ in readers_of(rule)},
            describe_all(parts(rule), rules.compiled.space.regression),
        )
        cells = [(_shown(old, new, fields), _shown(new, old, fields)) for old, new in sampler.pairs(number, count)]
        shown += [(rule.name, *pair, demand) for pair in cells or [("", f"(none: {sampler.why_none(number)})")]]
    print_table(pd.DataFrame(shown, columns=["rule", "original", "counterfactual", "should be"]))
