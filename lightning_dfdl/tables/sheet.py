"""A table of text, and finding its header."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from lightning_dfdl.errors import DataError, MissingColumnError, suggester

_MAX_LETTERED = 18_278  # column ZZZ
HEADER_WITHIN = 50  # rows, which leaves room for a title and some notes


class Limits(NamedTuple):
    """How large a file may be. ``None`` is no limit."""

    megabytes: int | None
    unpacked_megabytes: int
    rows: int | None


DATA_LIMITS = Limits(megabytes=None, unpacked_megabytes=1000, rows=None)


class Problem(NamedTuple):
    """Something wrong in a file. A doubt does not stop it from being used, unless rules may have gone ``unread``."""

    row: int
    where: str
    message: str
    doubt: bool = False
    unread: bool = False

    def __str__(self) -> str:
        return f"{self.where}: {self.message}"


def listing(path: object, problems: Iterable[Problem]) -> str:
    """Return all the problems of a file, in its order."""
    lines = [f"  {problem}" for problem in sorted(problems, key=lambda problem: problem.row)]
    return "\n".join([f"{path} has {len(lines):,} problem{'s' * (len(lines) > 1)}:", *lines])


def short_listing(path: object, problems: Iterable[Problem], most: int) -> str:
    """Return the first problems of a data table, which may have one in every row."""
    heading, *lines = listing(path, problems).split("\n")
    more = [f"  and {len(lines) - most:,} more"] if len(lines) > most else []
    return "\n".join([heading, *lines[:most], *more])


def typed_cell_problem(kind: str, text: str) -> str:
    """Say what a workbook has done to a cell that had to stay text."""
    if kind == "struck":
        return "It is struck out, in whole or in part. Delete what should not count, or write no in a column 'enabled'."
    if kind in ("number", "date"):
        return (
            f"The workbook has turned this into the {kind} {text}, which may not be what was typed. "
            "Format the column as Text, and type it again."
        )
    return f"It holds {f'the error {text}' if kind == 'error' else 'a formula with no result'}. Type it again as text."


@lru_cache(4096)
def key(name: str) -> str:
    """Return a column's name without its letter case, spaces and separators."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", unicodedata.normalize("NFKC", name).casefold())


def composed(text: str) -> str:
    """Return text with its accents in one form. macOS often saves the other, which looks the same."""
    return unicodedata.normalize("NFC", text)


def letters(column: int) -> str:
    """Return a column's name in a spreadsheet: A, B, ... Z, AA."""
    from openpyxl.utils import get_column_letter  # it takes a while to load, and a clean text file needs none

    return str(get_column_letter(column + 1)) if column < _MAX_LETTERED else f"#{column + 1}"


@dataclass
class Sheet:
    """The header and the rows that are not empty. ``typed`` says which cells a workbook did not hold as text."""

    path: object
    columns: list[str]
    rows: list[list[str]] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    typed: dict[tuple[int, int], str] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    decimal_comma: bool = False
    has_cells: bool = True  # YAML, JSON and Parquet have entries and keys instead
    lists: set[int] = field(default_factory=set)  # the columns that the file itself declares to hold lists
    strings: set[int] = field(default_factory=set)  # and those that it declares to hold text
    arrow: Any = None  # a Parquet file's own table

    def find(self, name: str) -> int | None:
        """Return the place of a column. Its exact name wins over another spelling."""
        names, wanted = self.columns, name
        if name not in names:
            names, wanted = [key(column) for column in names], key(name)
        if names.count(wanted) > 1:
            raise DataError(f"{self.path} has two columns named {name!r}. Rename or remove one.")
        return names.index(wanted) if wanted in names else None

    def require(self, names: Iterable[str]) -> None:
        """Refuse a table that lacks some of these columns."""
        nearest = suggester(self.columns)
        missing = [f"no column {name!r}. {nearest(name)}" for name in names if self.find(name) is None]
        if missing:
            error = MissingColumnError(f"{self.path} has {' It has '.join(missing[:20])}")
            error.columns = self.columns
            raise error

    def report(self, row: int, column: int | None, message: str, *, doubt: bool = False, unread: bool = False) -> None:
        """Note a problem of a cell, or of a whole row."""
        number = self.numbers[row]
        where = f"{'row' if self.has_cells else 'entry'} {number}"
        if column is not None:
            name = self.columns[column]
            where = f"{letters(column)}{number} ({name})" if self.has_cells else f"{where} ({name})"
        self.problems.append(Problem(number, where, message, doubt, unread))

    def doubt(self, where: str, message: str, *, unread: bool = False) -> None:
        """Note something of the file as a whole that its reader should know."""
        self.problems.append(Problem(0, where, message, True, unread))

    def note_skipped(self, above: Sequence[Sequence[str]]) -> None:
        """Say so if the rows above the header look like a table, and not like a title."""
        if len(self.columns) > 1 and sum(_extent(row) == len(self.columns) for row in above) > 2:
            self.doubt(
                f"rows 1 to {len(above)}",
                "They stand above the header, and were not read. Move or delete them.",
                unread=True,
            )

    def add(self, number: int, cells: list[str], limit: int | None) -> bool:
        """Add a row unless it is empty, and return whether it was added."""
        joined = "".join(cells)
        if not joined.strip():
            return False
        if len(self.rows) == limit:
            raise DataError(f"{self.path} has more than the limit of {limit:,} rows. Split it.")
        width = len(self.columns)
        kept = cells[:width] if joined.isascii() else [composed(cell) for cell in cells[:width]]
        self.rows.append(kept + [""] * (width - len(cells)))
        self.numbers.append(number)
        if any(map(str.strip, cells[width:])):
            remedy = "Put double quotes around a cell that holds the separator, or name the column."
            self.report(len(self.rows) - 1, None, f"It has more cells than the header. {remedy}")
        return True


class Wanted(NamedTuple):
    """The columns by which a header is known, as keys."""

    required: frozenset[str]
    expected: frozenset[str]

    @classmethod
    def of(cls, required: Iterable[str], expected: Iterable[str]) -> "Wanted":
        """Take the names as they are spelt."""
        return cls(frozenset(map(key, required)), frozenset(map(key, expected)))


class Header(NamedTuple):
    """A row that may be the header, with how many of the wanted columns it has. A greater one serves better."""

    required: int
    expected: int
    width: int
    place: int


def _extent(row: Sequence[str]) -> int:
    return max((place for place, cell in enumerate(row, 1) if cell.strip()), default=0)


def header_of(rows: Sequence[Sequence[str]], wanted: Wanted) -> Header:
    """Return the first row with most of the wanted columns, or else the first that is as wide as the table."""
    extents = [_extent(row) for row in rows[:HEADER_WITHIN]]
    usual = max(Counter(filter(None, extents)).items(), key=lambda pair: (pair[1], pair[0]), default=(0, 0))[0]
    best, table_rows = Header(0, 0, 0, 0), 0
    for place, extent in enumerate(extents):
        names = {key(cell[:200]) for cell in rows[place]}
        # Once the table has begun, a cell that says "text" is a value.
        found = len(wanted.required & names), len(wanted.expected & names) if table_rows < 3 else 0
        if found > best[:2] or (not best.width and extent >= usual):
            best = Header(*found, extent, place)
        table_rows += extent >= max(usual, 2)
    return best


def named_columns(header: Sequence[str]) -> list[str]:
    """Return a header with a name for each column that has none."""
    return [cell.strip() or f"column {letters(place)}" for place, cell in enumerate(header)]
