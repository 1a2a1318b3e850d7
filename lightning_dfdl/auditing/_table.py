"""A data table as the commands read it. Cells stay text, except in the columns that rules read as numbers."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from lightning_dfdl._files import StrPath
from lightning_dfdl._sheets import read_sheet
from lightning_dfdl._sheets.numbers import parse_number, with_point
from lightning_dfdl._sheets.sheet import DATA_LIMITS, short_listing, typed_cell_problem
from lightning_dfdl.errors import DataError, suggest
from lightning_dfdl.rules._file import words
from lightning_dfdl.rules._outputs import OutputSpace
from lightning_dfdl.rules.generators import Perturb
from lightning_dfdl.rules.matchers import MISSING_NUMBERS, Between, Contains, OneOf, Prefix, Regex
from lightning_dfdl.rules.rule import Rule

_PROBLEMS_SHOWN = 50


def _lost_in_a_number(value: str) -> bool:
    """Return whether a workbook would change a code that is typed into a cell, as it makes 3 of 003.0."""
    try:
        return f"{float(value):.15g}" != value
    except ValueError:
        return False


class DataTable:
    """The records, labels, predictions and groups of a table, with every bad cell reported at once."""

    def __init__(
        self,
        path: StrPath,
        rules: Sequence[Rule],
        *,
        text: str | None = None,
        label: str | None = None,
        predictions: Sequence[str] = (),
        by: str | None = None,
        lists: Sequence[str] = (),
    ) -> None:
        readers = [piece for rule in rules for piece in (rule.when, rule.counterfactual) if piece is not None]
        fields = list(dict.fromkeys(getattr(piece, "field", None) for piece in readers))
        named = [name for name in (*fields, text, label, by, *predictions, *lists) if isinstance(name, str)]
        self._sheet = sheet = read_sheet(
            path, [*named, *(["text"] if None in fields and text is None else [])], DATA_LIMITS
        )
        sheet.require(named)
        if not sheet.rows:
            raise DataError(f"{path} has a header and no rows. Add some below it.")
        self.numbers = sheet.numbers
        self._label = sheet.find(label or "label")
        self._predictions = [self._place(name) for name in predictions]
        self._by = None if by is None else self._place(by)
        self._lists = {self._place(name) for name in lists}
        places = {field: self._input(text) if field is None else self._place(field) for field in fields}
        columns = {
            field: self._column(place, [piece for piece in readers if getattr(piece, "field", None) == field])
            for field, place in places.items()
        }
        self._raise_problems()
        # Where records have several fields, rules with none must be pointed at this one.
        self.input_name = sheet.columns[places[None]] if None in places and len(places) > 1 else None
        self.records: list[Any] = (
            columns[None]
            if fields == [None]
            else [self._record(row, columns, places) for row in range(len(sheet.rows))]
        )

    def _record(self, row: int, columns: dict[Any, list[Any]], places: dict[Any, int]) -> dict[Any, Any]:
        sheet, hidden = self._sheet, {self._label, *self._predictions, *places.values()}
        others = {
            name: sheet.rows[row][place].strip() for place, name in enumerate(sheet.columns) if place not in hidden
        }
        return others | {self.input_name if field is None else field: values[row] for field, values in columns.items()}

    def _place(self, name: str | int) -> int:
        place = self._sheet.find(str(name))
        if place is None and not (isinstance(name, int) and name < len(self._sheet.columns)):
            raise DataError(f"{self._sheet.path} has no column {name!r}. {suggest(name, self._sheet.columns)}")
        return int(name) if place is None else place

    def _input(self, text: str | None) -> int:
        sheet = self._sheet
        free = [
            place for place in range(len(sheet.columns)) if place not in (self._label, self._by, *self._predictions)
        ]
        free = [place for place in free if any(row[place].strip() for row in sheet.rows)]
        place = sheet.find(text or "text")
        if place is None and len(free) != 1:
            raise DataError(
                f"Some rules have no field, and {sheet.path} has the columns {sheet.columns[:12]}. "
                "Name the one that they read with --input."
            )
        return free[0] if place is None else place

    def _cells(self, place: int, read: Callable[[str, bool], Any], refused: Sequence[str] = ()) -> list[Any]:
        """Read a column. ``read`` gets each cell's text, and whether its decimal mark is a comma."""
        sheet, values = self._sheet, []
        for row, cells in enumerate(sheet.rows):
            text, kind, value = cells[place].strip(), sheet.typed.get((row, place)), None
            try:
                if kind in ("error", "formula", *refused):
                    raise DataError(typed_cell_problem(str(kind), text))
                value = read(text, sheet.decimal_comma)
            except DataError as error:
                sheet.report(row, place, str(error))
            values.append(value)
        return values

    def _column(self, place: int, readers: Sequence[Any]) -> list[Any]:
        codes = [value for reader in readers if isinstance(reader, OneOf) for value in reader.values]
        as_text = any(isinstance(reader, Prefix | Contains | Regex) for reader in readers) or any(
            map(_lost_in_a_number, codes)
        )
        numeric = not as_text and any(isinstance(reader, Between | Perturb) for reader in readers)
        numeric = numeric and all(_is_number(code) for code in codes)
        exact = any(isinstance(reader, Prefix) for reader in readers) or any(map(_lost_in_a_number, codes))
        dates = any(re.fullmatch(r"\d{4}-\d\d-\d\d", code) for code in codes)
        refused = [*(["number"] if exact else []), *([] if dates else ["date"])]
        item = (
            _number if numeric else lambda text, comma: with_point(text, decimal_comma=comma and (exact or bool(codes)))
        )
        if place in self._lists:
            return self._cells(
                place,
                lambda text, comma: [item(code, comma) for code in re.findall(r"""[^\s,;|\[\]'"]+""", text)],
                refused,
            )
        return self._cells(place, item, refused)

    def _raise_problems(self) -> None:
        problems = list(dict.fromkeys(self._sheet.problems))
        if problems:
            raise DataError(short_listing(self._sheet.path, problems, _PROBLEMS_SHOWN))

    def label_names(self, multilabel: bool) -> list[set[str]]:
        """Return the different labels in the column of labels, and in that of predictions."""
        if len(self._predictions) > 1:
            return [{self._sheet.columns[place] for place in self._predictions}]
        places = [place for place in (self._label, *self._predictions) if place is not None]
        columns = [{row[place].strip() for row in self._sheet.rows} - {""} for place in places]
        return [{name for text in cells for name in words.items(text)} if multilabel else cells for cells in columns]

    def _labels(self, place: int, space: OutputSpace, *, predicted: bool) -> list[Any]:
        by_folded = {name.casefold(): name for name in space.atoms}
        numeric_names = any(map(_is_number, space.atoms))

        def one(text: str, comma: bool) -> Any:
            if text in space.atoms or text.casefold() in by_folded:
                return text if text in space.atoms else by_folded[text.casefold()]
            with suppress(DataError):
                number = parse_number(text, decimal_comma=comma)
                if numeric_names and f"{number:.15g}" in space.atoms:
                    return f"{number:.15g}"
                if not numeric_names and number.is_integer() and 0 <= number < len(space.atoms):
                    return space.atoms[int(number)]
                if predicted and space.single and len(space.atoms) == 2 and 0 <= number <= 1:
                    return space.atoms[number > space.threshold]
            raise DataError(f"{text!r} is not a label. {suggest(text, space.atoms)}")

        def read(text: str, comma: bool) -> Any:
            if space.multilabel and len(space.atoms) == 1 and _is_number(text):
                return [_number(text, comma)]
            if space.multilabel:
                return [one(name, comma) for name in words.items(text)]
            value = _number(text, comma) if space.regression else one(text, comma) if text else None
            if value is None and predicted:
                raise DataError("It is empty. Give every row a prediction, or remove the row.")
            return value

        return self._cells(place, read, ["date"])

    def outcomes(self, space: OutputSpace) -> dict[str, Any]:
        """Return the ``targets``, ``predictions`` and ``groups``, each ``None`` where the table has none."""
        found: dict[str, Any] = dict.fromkeys(("targets", "predictions", "groups"))
        if self._label is not None:
            found["targets"] = self._labels(self._label, space, predicted=False)
        if len(self._predictions) == 1:
            found["predictions"] = self._labels(self._predictions[0], space, predicted=True)
        elif self._predictions:
            found["predictions"] = self._scores(space)
        if self._by is not None:
            found["groups"] = self._cells(self._by, lambda text, comma: text or "(empty)")
        self._raise_problems()
        return found

    def _scores(self, space: OutputSpace) -> list[Any]:
        """Columns that bear the labels' names go by name, and any others by their order."""
        if len(self._predictions) != len(space.labels):
            raise DataError(
                f"There are {len(self._predictions)} columns of predictions for {len(space.labels)} labels. "
                "Give one column, or one per label."
            )
        by_name = [self._sheet.find(label) for label in space.labels]
        places: Any = by_name if set(by_name) == set(self._predictions) else self._predictions

        def probability(text: str, comma: bool) -> float:
            number = parse_number(text, decimal_comma=comma)
            if not 0 <= number <= 1:
                raise DataError(f"{text} is not a probability. Give the model's scores from 0 to 1.")
            return number

        return [list(row) for row in zip(*(self._cells(place, probability) for place in places), strict=True)]


def _number(text: str, comma: bool) -> float | None:
    return None if text.casefold() in MISSING_NUMBERS else parse_number(text, decimal_comma=comma)


def _is_number(text: str) -> bool:
    return re.fullmatch(r"[+-]?\d+([.,]\d+)?", text) is not None
