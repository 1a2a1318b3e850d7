"""A rule file's cells by column, with every problem noted where it is."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from lightning_dfdl.errors import DataError, DFDLError, RuleError, suggest
from lightning_dfdl.frames.cells import FLAGS
from lightning_dfdl.tables.sheet import Sheet, key, typed_cell_problem

T = TypeVar("T")
MAX_RULES = 100_000
SWITCHES = {**FLAGS, "1": True, "0": False, "on": True, "off": False, "y": True, "n": False}
_CONDITIONS = ("when", "unless", "if", "onlyif", "onlywhen", "except", "exception", "condition", "where", "and", "or")


def looks_like_a_condition(header: str) -> bool:
    """Return whether a column's name suggests that it narrows a rule."""
    name = key(header).rstrip("0123456789")
    return name in _CONDITIONS or name.removesuffix("s") in _CONDITIONS or name.removeprefix("and") in _CONDITIONS


def _switch(text: str) -> bool | None:
    if text and text.casefold() not in SWITCHES:
        raise RuleError(f"{text[:60]!r} is neither on nor off. Write yes or no.")
    return SWITCHES.get(text.casefold())


def read_reach(text: str) -> Any:
    """Return the ``applies_to`` of a cell."""
    if text.casefold() not in ("", "all", "matching"):
        raise RuleError(f"{text!r} is not known. {suggest(text, ['matching', 'all'])}")
    return text.casefold() or None


class Cells:
    """A sheet, of which ``columns`` are read and the others are notes.

    Attributes:
        notes: The place of each other column.
        unused: The ``columns`` that are absent or empty.
    """

    def __init__(self, sheet: Sheet, columns: Sequence[str]) -> None:
        self.sheet = sheet
        self._places = {name: place for name in columns if (place := sheet.find(name)) is not None}
        self.notes = {
            name: place
            for place, name in enumerate(sheet.columns)
            if place not in self._places.values() and (not name.startswith("column ") or self.used(place))
        }
        for name in self.notes:
            sheet.find(name)  # refuses two columns of one name
        self.unused = [name for name in columns if name not in self._places or not self.used(self._places[name])]

    def used(self, place: int) -> bool:
        """Return whether a column holds anything."""
        return any(row[place].strip() for row in self.sheet.rows)

    def rows(self) -> list[int]:
        """Return the rows that are not empty, switched off, or a comment: a lone first cell that starts with #."""
        found = [
            row
            for row, (first, *rest) in enumerate(self.sheet.rows)
            if any(map(str.strip, rest)) or first.strip()[:1] not in ("", "#")
        ]
        found, read = self._switched_on(found) if "enabled" in self._places else found, self._places.values()
        for (row, place), kind in self.sheet.typed.items():
            if kind == "struck" and place in read and row in found:
                self.sheet.report(row, place, typed_cell_problem(kind, ""))
        return found

    def _switched_on(self, rows: list[int]) -> list[int]:
        states = {row: self.attempt(row, "enabled", lambda: _switch(self.text(row, "enabled"))) for row in rows}  # noqa: B023
        blank = [row for row in rows if not self.text(row, "enabled")]
        if blank and True in states.values() and False not in states.values():
            self.report(
                blank[0], "enabled", "It is empty where others are ticked, which may mean off. Write yes or no."
            )
        return [row for row in rows if states[row] is not False]

    def raw(self, row: int, name: str) -> str:
        """Return a cell as it was typed. A column that is not there is empty."""
        return self.sheet.rows[row][self._places[name]] if name in self._places else ""

    def text(self, row: int, name: str) -> str:
        """Return a cell without the spaces around it."""
        return self.sheet.rows[row][self._places[name]].strip() if name in self._places else ""

    def place(self, row: int) -> str:
        """Return what the file's writer calls a row."""
        return f"{'row' if self.sheet.has_cells else 'entry'} {self.sheet.numbers[row]}"

    def remarks(self, row: int) -> dict[str, Any]:
        """Return a row's ``source`` and ``notes``."""
        notes = {name: self.sheet.rows[row][place].strip() for name, place in self.notes.items()}
        return {"source": self.text(row, "source"), "notes": notes}

    def report(self, row: int, name: str, message: str, *, doubt: bool = False) -> None:
        """Note a problem of a cell."""
        self.sheet.report(row, self._places.get(name), message, doubt=doubt)

    def attempt(
        self, row: int, name: str, parse: Callable[[], T], *, textual: bool = False, failed: Any = None
    ) -> T | None:
        """Return what ``parse`` makes of a cell, or note its problem. A ``textual`` one must have stayed text."""
        kind = self.sheet.typed.get((row, self._places.get(name, -1)))
        try:
            if kind is not None and (kind != "number" or textual):
                raise DataError(typed_cell_problem(kind, self.text(row, name)))
            return parse()
        except DFDLError as error:
            self.report(row, name, str(error))
            nothing: T | None = failed
            return nothing
