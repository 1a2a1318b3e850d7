"""A data table, read column by column, with every bad cell reported at once."""

import csv
import io
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from lightning_dfdl._files import StrPath
from lightning_dfdl.errors import DataError, DFDLWarning, suggest
from lightning_dfdl.tables.cells import NO_NUMBER, NO_VALUE, as_text, printed_list, read_dates
from lightning_dfdl.tables.delimited import write_delimited
from lightning_dfdl.tables.numbers import is_padded, parse_number, with_point
from lightning_dfdl.tables.reading import PARQUET, WORKBOOKS, read_sheet
from lightning_dfdl.tables.sheet import short_listing, typed_cell_problem

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")
Names = str | tuple[str, ...]  # a column, or the names that it goes by
PROBLEMS_SHOWN = 50


def _each(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names


class Table:
    """A CSV, TSV, XLSX or Parquet file. Call ``check`` once the columns have been read.

    Args:
        path: The file.
        required: The columns that it must have, each a name or a tuple of the names that it goes by. Letter case,
            spaces and underscores do not count.
        expected: Columns that it may have, which help to find the header below a title.
        encoding: That of a text file, if it is not Unicode.
    """

    def __init__(
        self,
        path: StrPath,
        required: Sequence[Names] = (),
        *,
        expected: Sequence[str] = (),
        encoding: str | None = None,
    ) -> None:
        named = [name for names in required for name in _each(names)]
        self.path, self.sheet = path, read_sheet(path, named, expected=expected, encoding=encoding)
        self.sheet.require(self.name(names) or _each(names)[0] for names in required)
        if not self.sheet.rows:
            raise DataError(f"{path} has a header and no rows. Add some below it.")
        self.columns, self.numbers = self.sheet.columns, self.sheet.numbers
        for doubt in self.sheet.problems:
            if doubt.doubt:
                warnings.warn(f"{path}, {doubt}", DFDLWarning, stacklevel=2)

    def name(self, names: Names) -> str | None:
        """Return the first of these names that is a column."""
        return next((name for name in _each(names) if self.sheet.find(name) is not None), None)

    def place(self, name: str | int) -> int:
        """Return where a column is, given its name or, failing that, its place from 0."""
        place = self.sheet.find(str(name))
        if place is None and not (isinstance(name, int) and name < len(self.columns)):
            raise DataError(f"{self.path} has no column {name!r}. {suggest(name, self.columns)}")
        return int(name) if place is None else place

    def texts(self, place: int) -> list[str]:
        """Return a column's cells, without the spaces around them."""
        return [row[place].strip() for row in self.sheet.rows]

    def number(self, text: str) -> float:
        """Read a number as this file writes them."""
        return parse_number(text, decimal_comma=self.sheet.decimal_comma)

    def cells(self, place: int | None, parse: Callable[[str], T], refused: Collection[str] = ()) -> list[T]:
        """Return a parsed column. A ValueError marks a cell as bad, as does a workbook's type in ``refused``."""
        sheet, values = self.sheet, list[Any]()
        for row, text in enumerate([""] * len(sheet.rows) if place is None else self.texts(place)):
            kind, value = None if place is None else sheet.typed.get((row, place)), None
            try:
                if kind is not None and kind in ("error", "formula", *refused):
                    raise DataError(typed_cell_problem(kind, text))
                value = parse(text)
            except ValueError as error:
                sheet.report(row, place, str(error))
            values.append(value)
        return values

    def column(self, names: Names, parse: Callable[[str], T], *, codes: bool = False) -> list[T]:
        """Return a parsed column, in which a missing one is all empty cells. A ValueError marks a cell as bad.

        With ``codes``, so does a workbook's number or date, which has lost its leading zeros.
        """
        name = self.name(names)
        return self.cells(None if name is None else self.place(name), parse, ("number", "date") if codes else ())

    def dates(self, texts: Iterable[str], place: int) -> dict[str, date]:
        """Return the date of each of a column's texts that holds one."""
        try:
            return read_dates(texts)
        except DataError as error:
            raise DataError(f"{self.path}, column {self.columns[place]!r}: {error}") from None

    def as_numbers(self, place: int) -> dict[str, float] | None:
        """Return each text's number if the column holds numbers alone. A leading zero makes it one of codes."""
        texts = [text for text in dict.fromkeys(self.texts(place)) if text.casefold() not in NO_NUMBER]
        with suppress(DataError):
            return None if not texts or any(map(is_padded, texts)) else {text: self.number(text) for text in texts}
        return None

    def check_points(self, places: Iterable[int]) -> None:
        """Mark as bad the cells that pandas reads as fractions, where each point of their column could group digits."""
        for place in places if self.sheet.decimal_comma else ():
            texts = {text for text in self.texts(place) if text.casefold() not in NO_NUMBER}
            if all(re.fullmatch(r"[+-]?(0|[1-9]\d{0,2}(\.\d{3})?)", text) for text in texts):
                self.cells(place, lambda text: "." in text and self.number(text))

    def values(self, place: int) -> list[Any]:
        """Return a column as numbers, truth values, lists or text, whichever it holds. An empty cell is ``None``."""
        if place in self.sheet.lists:
            return self.cells(place, printed_list)
        if (numbers := self.as_numbers(place)) is not None:
            whole = all(re.fullmatch(r"[+-]?\d+", text) for text in numbers)
            return self.cells(place, {text: int(text) for text in numbers}.get if whole else numbers.get)
        if {text.casefold() for text in self.texts(place)} <= {"true", "false", ""}:
            return self.cells(place, lambda text: text.casefold() == "true" if text else None)
        return self.cells(place, lambda text: text or None)

    def check(self) -> None:
        """Refuse a table with bad cells."""
        if problems := [problem for problem in dict.fromkeys(self.sheet.problems) if not problem.doubt]:
            raise DataError(short_listing(self.path, problems, PROBLEMS_SHOWN))

    def write(self, path: StrPath, added: Mapping[str, Sequence[Any]]) -> None:
        """Write the table with further columns, one value a row, in the format that the suffix names."""
        for name in added:
            if self.sheet.find(name) is not None:
                raise DataError(f"{self.path} has a column {name!r} already. Rename it, so that it is not lost.")
        suffix, places = Path(path).suffix.lower(), range(len(self.columns))
        if suffix not in (".csv", ".tsv", ".xlsx", *PARQUET):
            raise DataError(f"{path} names no format of table. End it with .csv, .tsv, .xlsx or .parquet.")
        if suffix in PARQUET:
            from lightning_dfdl.tables.parquet import write_parquet

            if self.sheet.arrow is not None:
                return write_parquet(path, list(added.items()), after=self.path)
            return write_parquet(path, [*zip(self.columns, map(self._as_it_was, places), strict=True), *added.items()])
        if suffix == ".xlsx":
            from lightning_dfdl.tables.workbook import write_data_workbook

            return write_data_workbook(path, [*self.columns, *added], [*map(self._as_it_was, places), *added.values()])
        comma = self._shows_a_decimal_comma()

        def written(value: Any) -> str:
            return as_text(value).replace(".", ",") if comma and isinstance(value, float) else as_text(value)

        rows = [[*row, *map(written, more)] for row, *more in zip(self.sheet.rows, *added.values(), strict=True)]
        separator = "\t" if suffix == ".tsv" else ";" if self.sheet.decimal_comma else ","
        return write_delimited(path, [[*self.columns, *added], *rows], separator, data=True)

    def _shows_a_decimal_comma(self) -> bool:
        cells = (cell for row in self.sheet.rows for cell in row)
        return self.sheet.decimal_comma and any(with_point(cell, decimal_comma=True) != cell for cell in cells)

    def _workbook_kinds(self, place: int) -> set[str | None]:
        sheet = self.sheet
        return {sheet.typed.get((row, place)) for row, cells in enumerate(sheet.rows) if cells[place]}

    def _as_it_was(self, place: int) -> list[Any]:
        """Return a column as numbers or a workbook's dates if that changes none of its cells, and otherwise as text."""
        texts = [row[place] for row in self.sheet.rows]
        kinds = self._workbook_kinds(place) if Path(self.path).suffix.lower() in WORKBOOKS else {"number"}
        pointed = {text: with_point(text, decimal_comma=self.sheet.decimal_comma) for text in set(texts) - {""}}
        for read in {"date": [datetime.fromisoformat], "number": [int, float]}.get(
            str(*kinds) if len(kinds) == 1 else "", ()
        ):  # type: ignore[attr-defined]
            with suppress(ValueError):
                values = {text: read(own) for text, own in pointed.items()}
                if place not in self.sheet.strings and all(
                    _reads_back(values[text], own) for text, own in pointed.items()
                ):
                    return list(map(values.get, texts))
        return [text or None for text in texts]

    def declared(self, place: int) -> Any:
        """Return a Parquet file's column as a table in its own type, and ``None`` for any other file."""
        return None if self.sheet.arrow is None else self.sheet.arrow.select([place])

    def as_pandas(self) -> "pd.DataFrame":
        """Return the table with the types that pandas gives its columns."""
        import pandas as pd

        if self.sheet.arrow is not None:
            return self.sheet.arrow.to_pandas(ignore_metadata=True) if self._indexed else self.sheet.arrow.to_pandas()
        rows, text = self.sheet.rows, io.StringIO()
        if self.sheet.decimal_comma:
            counted = [self.as_numbers(place) is not None for place in range(len(self.columns))]
            rows = [
                [with_point(cell, decimal_comma=own) for cell, own in zip(row, counted, strict=True)] for row in rows
            ]
        csv.writer(text).writerows([self.columns, *rows])
        text.seek(0)
        data = pd.read_csv(text, skip_blank_lines=False, low_memory=False, index_col=False)
        for place in {place for (_, place), kind in self.sheet.typed.items() if kind == "date"}:
            if self._workbook_kinds(place) == {"date"}:
                with suppress(ValueError):
                    data.isetitem(place, pd.to_datetime(data.iloc[:, place], format="ISO8601"))
        return data

    @property
    def _indexed(self) -> bool:
        """Whether pandas would take some of a Parquet file's columns for its index."""
        return any(
            isinstance(own, str) for own in (self.sheet.arrow.schema.pandas_metadata or {}).get("index_columns", ())
        )


def _reads_back(value: Any, text: str) -> bool:
    if isinstance(value, datetime):
        return True
    return bool(abs(value) < 1e15 and text in (f"{value:.15g}", repr(value)))


def read_frame(
    path: StrPath, required: Sequence[Names] = (), *, numbers: Sequence[str] = (), encoding: str | None = None
) -> "pd.DataFrame":
    """Read a table into a DataFrame, in which each column holds numbers, truth values or text.

    Args:
        path: A CSV, TSV, XLSX or Parquet file.
        required: The columns that it must have. Each takes the name given here, or the first of a tuple of names.
        numbers: Further required columns, in which a cell that is neither a number nor empty is an error.
        encoding: That of a text file, if it is not Unicode.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = Path(folder, "loans.csv").write_text("Rate;Code\\n1,5;007\\n")
    ...     read_frame(Path(folder, "loans.csv"), numbers=["rate"]).to_dict("records")
    [{'rate': 1.5, 'Code': '007'}]
    """
    import pandas as pd

    table = Table(path, [*required, *numbers], encoding=encoding)
    columns = {name: table.values(table.place(name)) for name in table.columns}
    for place in map(table.place, numbers):
        if table.as_numbers(place) is None:
            columns[table.columns[place]] = table.cells(
                place, lambda text: float("nan") if text.casefold() in NO_VALUE else table.number(text)
            )
    table.check()
    given = {table.columns[table.place(str(table.name(names)))]: _each(names)[0] for names in (*numbers, *required)}
    return pd.DataFrame(columns).rename(columns=given)
