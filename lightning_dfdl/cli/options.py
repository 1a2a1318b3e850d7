"""The options that say what a rule file's labels mean, shared by ``dfdl rules`` and ``dfdl audit``."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from lightning_dfdl.errors import DFDLWarning, SetupError
from lightning_dfdl.reporting.terminal import printable

RuleFile = Annotated[Path, typer.Argument(metavar="FILE", help="The rule file: CSV, TSV, XLSX, YAML or JSON.")]
Labels = Annotated[str | None, typer.Option(help="The model's outputs in order, such as ham,spam.")]
Concepts = Annotated[
    list[str] | None,
    typer.Option("--concept", help="A group of labels, 'name=a,b', or for regression a bin, 'low=0 to 5'. Repeatable."),
]
Multilabel = Annotated[bool, typer.Option("--multilabel", help="Each label is an independent yes or no.")]
Regression = Annotated[bool, typer.Option("--regression", help="The one label is a number, even without bins.")]
Data = Annotated[Path | None, typer.Option(help="A table of rows: CSV, TSV, XLSX or Parquet.")]
Input = Annotated[
    str | None, typer.Option("--input", help="The column for rules with no field. Default: 'text', or the only one.")
]
Label = Annotated[str | None, typer.Option("--label", help="The column of true labels. Default: 'label', if present.")]
Lists = Annotated[
    list[str] | None,
    typer.Option("--list", help="A column whose cells list several codes, with spaces or commas between. Repeatable."),
]
Encoding = Annotated[
    str | None, typer.Option(help="The encoding of the text files that are not Unicode, such as cp1251 or shift_jis.")
]
Seed = Annotated[int, typer.Option(help="Seed of the counterfactuals.", min=0)]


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
