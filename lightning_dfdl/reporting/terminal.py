"""Tables, messages and progress bars in the terminal. Users' text is never read as markup or escape codes."""

import io
import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from lightning_dfdl.errors import DFDLError

if TYPE_CHECKING:
    import pandas as pd

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: object) -> str:
    """Spell out the characters that a terminal would obey instead of showing."""
    return _CONTROL.sub(lambda found: found.group().encode("unicode_escape").decode(), str(text))


def cell(value: object, missing: str = "-") -> str:
    """Format one value of a table."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return missing
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.2g}" if 0 < abs(value) < 0.001 else f"{value:.3f}"
    return printable(value)


def print_table(frame: "pd.DataFrame", title: str = "", *, missing: str = "-") -> None:
    """Print a DataFrame's columns, without its index."""
    table = Table(box=box.SIMPLE_HEAD)
    for column, dtype in frame.dtypes.items():
        table.add_column(Text(printable(column)), justify="right" if dtype.kind in "iuf" else "left", overflow="fold")
    for row in frame.itertuples(index=False):
        table.add_row(*(Text(cell(value, missing)) for value in row))
    if title:
        print(printable(title))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def progress_bar(*, enabled: bool = True) -> Progress:
    """Return a progress display on standard error, with the time left."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        disable=not enabled,
        refresh_per_second=2,
        redirect_stdout=False,
    )


@contextmanager
def mistakes_as_messages() -> Iterator[None]:
    """End the program with status 2 and no traceback when the user has made a mistake."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that cannot show a character must not end the run
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except DFDLError as error:
        print(f"Error: {printable(error)}", file=sys.stderr)
        raise SystemExit(2) from None
