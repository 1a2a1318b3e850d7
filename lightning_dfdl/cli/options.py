"""The options that several commands share, and their remarks."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from lightning_dfdl.errors import DFDLWarning, SetupError
from lightning_dfdl.reporting.terminal import printable

SHEET, TABLE, MEASURING = "Reading the rules", "Reading the table", "Measuring"  # the groups of --help

RuleFile = Annotated[Path, typer.Argument(metavar="FILE", help="The rule file: CSV, TSV, XLSX, YAML or JSON.")]
Labels = Annotated[str | None, typer.Option(help="The model's outputs in order, such as ham,spam.")]
Data = Annotated[Path | None, typer.Option(help="A table of rows: CSV, TSV, XLSX or Parquet.")]
Predictions = Annotated[
    list[str] | None,
    typer.Option(
        "--prediction",
        help="The column of predictions, by default 'prediction'. Or one of scores a label: COLUMN or LABEL=COLUMN.",
    ),
]


def grouped(group: str, words: str, *names: str, **limits: Any) -> Any:
    """Return an option that ``--help`` shows under a heading, below the common ones."""
    return typer.Option(*names, help=words, rich_help_panel=group, **limits)


Concepts = Annotated[
    list[str] | None,
    grouped(SHEET, "A group of labels, 'name=a,b', or for regression a bin, 'low=0 to 5'. Repeatable.", "--concept"),
]
Multilabel = Annotated[bool, grouped(SHEET, "Each label is an independent yes or no.", "--multilabel")]
Regression = Annotated[bool, grouped(SHEET, "The labels are numbers, even without bins.", "--regression")]
Threshold = Annotated[float, grouped(SHEET, "The probability over which a label counts as on.")]
Tab = Annotated[str | None, grouped(SHEET, "The sheet of a workbook, where several hold rules.", "--sheet")]
Input = Annotated[
    str | None, grouped(TABLE, "The column for rules with no field. Default: 'text', or the only one.", "--input")
]
Label = Annotated[
    str | None, grouped(TABLE, "The column of true labels. Default: 'label', if present.", "--label", "--target")
]
Lists = Annotated[
    list[str] | None,
    grouped(TABLE, "A column whose cells list several codes, with spaces or commas between. Repeatable.", "--list"),
]
Missing = Annotated[list[str] | None, grouped(TABLE, "A cell that stands for no value, such as -999. Repeatable.")]
Encoding = Annotated[
    str | None, grouped(TABLE, "The encoding of the text files that are not Unicode, such as cp1251 or shift_jis.")
]
Seed = Annotated[int, grouped(MEASURING, "Seed of the counterfactuals.", min=0)]


def note(message: object) -> None:
    """Print a remark that is not the command's result."""
    print(printable(message), file=sys.stderr)


@contextmanager
def warnings_as_notes() -> Iterator[None]:
    """Print warnings as remarks, each once, without the line of code that they came from."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DFDLWarning)
        try:
            yield
        finally:
            for message in dict.fromkeys(str(warning.message) for warning in caught):
                note(f"Warning: {message}")


def refuse_overwriting(inputs: list[Path | None], outputs: list[Path | None]) -> None:
    """Refuse to write a result over a file that the command reads, or two results to one file."""
    taken = {path.resolve() for path in inputs if path is not None}
    for path in (path for path in outputs if path is not None):
        if path.resolve() in taken:
            raise SetupError(f"{path} is named twice, and writing the result would replace it. Name another file.")
        taken.add(path.resolve())
