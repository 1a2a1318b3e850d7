"""A data table as records for rules. Cells stay text, except in the columns that rules read as numbers."""

import copy
import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from lightning_dfdl._files import StrPath
from lightning_dfdl.cli.options import note
from lightning_dfdl.cli.outcomes import Outcomes
from lightning_dfdl.errors import DataError
from lightning_dfdl.rules.files import RuleFile
from lightning_dfdl.rules.generators import Perturb
from lightning_dfdl.rules.matchers import (
    Between,
    Compare,
    Contains,
    Missing,
    OneOf,
    Prefix,
    Regex,
    fields_of,
    leaves,
    with_leaves,
)
from lightning_dfdl.rules.rule import Rule, parts
from lightning_dfdl.rules.satisfying import Satisfy
from lightning_dfdl.tables import Table
from lightning_dfdl.tables.cells import NO_NUMBER, NO_VALUE, as_text, printed_list
from lightning_dfdl.tables.numbers import is_padded, with_point

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_CODE = re.compile(r"\d+\.\d+0")  # such as 250.00, which may differ from 250.0


class DataTable:
    """The records, labels, predictions and groups of a table, with every bad cell reported at once.

    Attributes:
        table: The file as it was read.
        stated: The rules as their file states them.
        records: What the rules read of each row.
        numbers: Each row's number in the file.
    """

    def __init__(
        self,
        path: StrPath,
        file: RuleFile,
        *,
        text: str | None = None,
        label: str | None = None,
        predictions: Sequence[str] = (),
        by: str | None = None,
        lists: Sequence[str] = (),
        encoding: str | None = None,
    ) -> None:
        readers: dict[Any, list[Any]] = defaultdict(list)
        for rule in file.rules:
            for field, reader in readers_of(rule):
                readers[field].append(reader)
        # In format 2 `text` is the input, whatever its column is called, and a record with no other field is that text.
        inputs = {None, "text"} if file.version > 1 else {None}
        named = [
            name
            for name in (*(field for field in readers if field not in inputs), text, label, by, *predictions, *lists)
            if isinstance(name, str)
        ]
        self.table = table = Table(path, list(dict.fromkeys(named)), expected=["text", "label"], encoding=encoding)
        self.stated = file.rules
        self.numbers, self.has_predictions = table.numbers, len(predictions) == 1
        self._outcomes = Outcomes(table, label, predictions, by)
        self.outcomes, self.label_names = self._outcomes.read, self._outcomes.label_names
        listing = {*map(table.place, lists), *table.sheet.lists}
        places = {field: self._input(text) if field in inputs else table.place(field) for field in readers}
        self._columns = {
            field: _Column(table, place, readers[field], listed=place in listing) for field, place in places.items()
        }
        table.check()
        # Where records have several fields, rules with none must be pointed at this one.
        self._input_name = table.columns[places[None]] if None in places and not inputs.issuperset(places) else None
        self.records: list[Any] = (
            next(iter(self._columns.values())).values if places and inputs.issuperset(places) else self._records(places)
        )

    def _records(self, places: dict[Any, int]) -> list[dict[Any, Any]]:
        hidden = {*self._outcomes.places, *places.values()}
        columns: dict[Any, list[Any]] = {
            name: self.table.texts(place) for place, name in enumerate(self.table.columns) if place not in hidden
        }
        columns |= {self._input_name if field is None else field: read.values for field, read in self._columns.items()}
        return [{name: values[row] for name, values in columns.items()} for row in range(len(self.numbers))]

    def _input(self, text: str | None) -> int:
        table, taken = self.table, {*self._outcomes.places, self._outcomes.by}
        if (place := table.sheet.find(text or "text")) is not None:
            return place
        free = [place for place in range(len(table.columns)) if place not in taken and any(table.texts(place))]
        if len(free) != 1:
            raise DataError(
                f"Some rules read the input itself, and {table.path} has the columns {table.columns[:12]}. "
                "Name the one that they read with --input."
            )
        return free[0]

    def fitted(self, rule: Rule) -> Rule:
        """Return the rule as it reads these records: with the table's own spellings of its values, and a field."""
        when = with_leaves(rule.when, lambda leaf: self._pointed(self._widened(leaf)))
        generator = self._pointed(rule.counterfactual)
        if when is not rule.when and isinstance(generator, Satisfy):
            generator = Satisfy(with_leaves(generator.when, self._widened))
        if when is rule.when and generator is rule.counterfactual:
            return rule
        return dataclasses.replace(rule, when=when, counterfactual=generator)

    def _widened(self, leaf: Any) -> Any:
        if isinstance(leaf, OneOf) and (more := self._columns[leaf.field].other_spellings(leaf)):
            return OneOf([*leaf.values, *more], leaf.field)
        if isinstance(leaf, Missing) and (marks := self._columns[leaf.field].marks_of_no_value()):
            return leaf | OneOf(marks, leaf.field)
        return leaf

    def _pointed(self, piece: Any) -> Any:
        if self._input_name is None or getattr(piece, "field", "") is not None:
            return piece
        twin = copy.copy(piece)
        vars(twin)["field"] = self._input_name
        return twin

    def absent_values(self, rule: Rule) -> Iterator[tuple[str, str, list[str]]]:
        """Yield each word that a rule compares a column with and no cell holds, with the column and its values."""
        for leaf in (leaf for leaf in leaves(rule.when) if isinstance(leaf, OneOf)):
            column = self._columns[leaf.field]
            for value in leaf.values:
                if value not in column.read and not column.equal_to(value) and not _is_number(value):
                    yield value, column.name, column.texts


def readers_of(rule: Rule) -> Iterator[tuple[Any, Any]]:
    """Yield each field that a rule reads, with the matcher, generator or direction that reads it."""
    generator = rule.counterfactual
    for piece in (*leaves(rule.when), *(leaves(generator.when) if isinstance(generator, Satisfy) else [generator])):
        yield from ((field, piece) for field in fields_of(piece) or ())
    yield from ((field, part) for part in parts(rule) if (field := getattr(part, "field", None)) is not None)


def _lost_in_a_number(value: str) -> bool:
    """Return whether a workbook would change a code that is typed into a cell, as it makes 3 of 003.0."""
    try:
        return f"{float(value):.15g}" != value.removesuffix(".0")
    except ValueError:
        return False


class _Column:
    """One column that rules read. Which cells equal a value depends on the column alone, and not on other rules.

    Attributes:
        values: Each row's value.
        read: What each different text became.
    """

    def __init__(self, table: Table, place: int, readers: Sequence[Any], *, listed: bool) -> None:
        self._table, self.name = table, table.columns[place]
        cells = table.texts(place)
        self.texts = list(dict.fromkeys(item for cell in cells for item in (_items(cell) if listed else [cell])))
        self._numbers = None if listed else table.as_numbers(place)
        codes = [value for reader in readers if isinstance(reader, OneOf) for value in reader.values]
        dated = any(isinstance(reader, Between) and reader.dated for reader in readers)
        compared = any(isinstance(reader, Compare) for reader in readers)
        some_dates = dated or any(map(_ISO_DATE.match, codes)) or (compared and self._numbers is None)
        self._dates = table.dates(self.texts, place) if some_dates else {}
        exact = any(isinstance(reader, Prefix) for reader in readers) or any(map(_lost_in_a_number, codes))
        counted = any(isinstance(reader, Between | Perturb) or hasattr(reader, "over") for reader in readers)
        ordered = any(isinstance(reader, Compare) and reader.op not in ("==", "!=") for reader in readers)
        counted = counted or ordered or (compared and self._numbers is not None)
        worded = exact or any(isinstance(reader, Contains | Regex) for reader in readers)
        worded = worded or not all(map(_is_number, codes)) or (bool(codes) and any(map(is_padded, self.texts)))
        parse: Callable[[str], Any]
        if dated or (compared and self._dates):
            parse = self._date
        elif counted and not worded:
            parse = self._number
        else:
            parse = partial(with_point, decimal_comma=table.sheet.decimal_comma and (exact or counted or bool(codes)))
        self.read: dict[str, Any] = {}

        def item(text: str) -> Any:
            if text not in self.read:
                self.read[text] = parse(text)
            return self.read[text]

        emptiness = all(isinstance(reader, Missing) for reader in readers)
        refused = [*(["number"] if exact else []), *([] if some_dates or emptiness else ["date"])]
        self.values = table.cells(place, (lambda text: list(map(item, _items(text)))) if listed else item, refused)
        self._alike: dict[Hashable, list[str]] = defaultdict(list)
        for text in self.read if codes else ():
            self._alike[self._meaning(text)].append(text)

    def _number(self, text: str) -> float | None:
        return None if text.casefold() in NO_NUMBER else self._table.number(text)

    def _date(self, text: str) -> str:
        if text not in self._dates and text.casefold() not in NO_VALUE:
            raise DataError(f"{text!r} is not a date like the others. Write it year first, as in 2024-03-31.")
        return as_text(self._dates.get(text))

    def _meaning(self, text: str) -> Hashable:
        """Return what equal cells share. Among words and codes, only the ``.0`` that a program adds does not count."""
        if text in self._dates:
            return as_text(self._dates[text])
        if text.casefold() in ("true", "false"):
            return int(text.casefold() == "true")
        if self._numbers is not None and text in self._numbers:
            return self._numbers[text]
        pointed = with_point(text, decimal_comma=self._table.sheet.decimal_comma)
        whole = re.fullmatch(r"(-?(?:0|[1-9]\d{0,14}))(?:\.0)?", pointed)
        return int(whole[1]) if whole else pointed

    def equal_to(self, value: str) -> list[str]:
        """Return the texts of the cells that equal a rule's value."""
        meaning = self._meaning(value)
        with suppress(ValueError):
            meaning = float(value) if self._numbers is not None and not is_padded(value) else meaning
        found = self._alike.get(meaning, [])
        if isinstance(meaning, float) and abs(meaning) >= 2**53:  # long identifiers, which a float cannot tell apart
            return [text for text in found if text == value]
        exact = [text for text in found if self.read[text] == value] if _CODE.fullmatch(value) else []
        if exact and len(exact) < len(found):
            other = next(text for text in found if text not in exact)
            note(f"Warning: column {self.name!r} holds {value} and {other}, which were taken for different codes.")
        return exact or found

    def other_spellings(self, matcher: OneOf) -> list[Any]:
        """Return the values in this column that equal one of a matcher's, and that it would not know."""
        found = (self.read[text] for value in matcher.values for text in self.equal_to(value))
        return [value for value in dict.fromkeys(found) if isinstance(value, str) and value not in matcher.values]

    def marks_of_no_value(self) -> list[str]:
        """Return the cells, such as ``NA``, that stand for no value."""
        marks = NO_VALUE if self._numbers is None else NO_NUMBER
        return [value for value in self.read.values() if value and isinstance(value, str) and value.casefold() in marks]


def _items(text: str) -> list[str]:
    printed = printed_list(text) if re.search("['\"]", text) else None
    return re.findall(r"""[^\s,;|\[\]'"]+""", text) if printed is None else printed


def _is_number(text: str) -> bool:
    return re.fullmatch(r"[+-]?\d{1,15}([.,]\d+)?", text) is not None
