"""A recipe's data table, read column by column, with every bad cell reported at once."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from lightning_dfdl._files import StrPath
from lightning_dfdl._sheets import read_sheet
from lightning_dfdl._sheets.numbers import parse_number
from lightning_dfdl._sheets.sheet import DATA_LIMITS, short_listing, typed_cell_problem
from lightning_dfdl.errors import DataError

T = TypeVar("T")
Names = str | tuple[str, ...]  # a column, or the names that it goes by
_PROBLEMS_SHOWN = 20


def _each(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names


class Table:
    """CSV, TSV or XLSX. Call ``check`` once the columns have been read."""

    def __init__(self, path: StrPath, required: Sequence[Names]) -> None:
        self._sheet = read_sheet(path, [name for names in required for name in _each(names)], DATA_LIMITS)
        self._sheet.require(self.name(names) or _each(names)[0] for names in required)
        if not self._sheet.rows:
            raise DataError(f"{path} has a header and no rows. Add some below it.")
        self.columns = self._sheet.columns

    def name(self, names: Names) -> str | None:
        """Return the first of these names that is a column."""
        return next((name for name in _each(names) if self._sheet.find(name) is not None), None)

    def number(self, text: str) -> float:
        """Read a number as this file writes them."""
        return parse_number(text, decimal_comma=self._sheet.decimal_comma)

    def column(self, names: Names, parse: Callable[[str], T], *, codes: bool = False) -> list[T]:
        """Return a parsed column, in which a missing one is all empty cells. A ValueError marks a cell as bad.

        With ``codes``, so does a workbook's number or date, which has lost its leading zeros.
        """
        sheet, name, values = self._sheet, self.name(names), []
        place = None if name is None else sheet.find(name)
        for row, cells in enumerate(sheet.rows):
            text = "" if place is None else cells[place].strip()
            kind = None if place is None else sheet.typed.get((row, place))
            try:
                if kind is not None and (codes or kind not in ("number", "date")):
                    raise DataError(typed_cell_problem(kind, text))
                values.append(parse(text))
            except ValueError as error:
                sheet.report(row, place, str(error))
        return values

    def check(self) -> None:
        """Refuse a table with bad cells."""
        if problems := [problem for problem in self._sheet.problems if not problem.doubt]:
            raise DataError(short_listing(self._sheet.path, problems, _PROBLEMS_SHOWN))
