"""A table on disk as a frame: as pandas would read it, but for the columns in which the rules need more care."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from lightning_dfdl._files import StrPath
from lightning_dfdl.errors import DataError
from lightning_dfdl.frames import CellError, Column, Door, Field, Frame, Use, frame_of
from lightning_dfdl.frames.cells import date_in
from lightning_dfdl.frames.column import Cells, cells_of, objects
from lightning_dfdl.frames.frame import Table as TableFrame
from lightning_dfdl.frames.records import TEXT
from lightning_dfdl.frames.tables import columnar
from lightning_dfdl.rules.binding import door_of
from lightning_dfdl.rules.consequences import Direction
from lightning_dfdl.rules.generators import BuiltIn, Perturb
from lightning_dfdl.rules.matchers import Between, CodeRange, Contains, Equals, Missing, OneOf, Prefix, Regex, leaves
from lightning_dfdl.rules.matchers.comparisons import Relation
from lightning_dfdl.rules.rule import Rule, swept
from lightning_dfdl.rules.satisfying import Satisfy
from lightning_dfdl.tables import Table
from lightning_dfdl.tables.cells import as_text, printed_list
from lightning_dfdl.tables.numbers import is_padded, with_point

_SEVERAL_VALUES = re.compile(r".*[,;|].*|\S*\d\S*(?:\s+\S*\d\S*)+", re.DOTALL)


def readers_of(rule: Rule) -> Iterator[tuple[Field, object]]:
    """Yield each field that a rule reads, with the condition, generator or direction that reads it."""
    generator = rule.counterfactual
    own = leaves(generator.when) if isinstance(generator, Satisfy) else [generator] * isinstance(generator, BuiltIn)
    for piece in (*leaves(rule.when), *own):
        yield from ((field, piece) for field in getattr(piece, "fields", ()))
    if direction := swept(rule):
        yield direction.field, direction


class DataFile:
    """A CSV, TSV, XLSX or Parquet file that some rules are to read.

    Args:
        path: The file.
        rules: The rules.
        required: Further columns that it must have.
        lists: The columns whose cells list several codes.
        text: The column for rules that read the input itself.
        inputs: The fields that mean the input itself.
        encoding: That of a text file, if it is not Unicode.

    Attributes:
        table: Its cells as text.
    """

    def __init__(
        self,
        path: StrPath,
        rules: Iterable[Rule],
        required: Sequence[object] = (),
        *,
        lists: Sequence[str] = (),
        text: str | None = None,
        inputs: Collection[Field] = (None, TEXT),
        encoding: str | None = None,
    ) -> None:
        self._rules, self._text, self._inputs = list(rules), text, inputs
        self._readers: dict[Field, list[object]] = defaultdict(list)
        for rule in self._rules:
            for field, reader in readers_of(rule):
                self._readers[field].append(reader)
        named = (*(field for field in self._readers if field not in inputs), text, *required, *lists)
        names = list(dict.fromkeys(name for name in named if isinstance(name, str)))
        self.table = table = Table(path, names, expected=[TEXT, "label"], encoding=encoding)
        self._listing = {*map(table.place, lists), *table.sheet.lists}
        for reader in [reader for readers in self._readers.values() for reader in readers]:
            if isinstance(reader, Equals) and reader.other and table.name(reader.other):
                self._readers[reader.other].append(reader)

    def _input(self, taken: Collection[int]) -> int:
        table = self.table
        if (place := table.sheet.find(self._text or TEXT)) is not None:
            return place
        free = [place for place in range(len(table.columns)) if place not in taken and any(table.texts(place))]
        if len(free) != 1:
            raise DataError(
                f"Some rules read the input itself, and {table.path} has the columns {table.columns[:12]}. "
                "Name the one that they read with --input, or call it 'text'."
            )
        return free[0]

    def frame(
        self,
        missing: Iterable[object] = (),
        hidden: Collection[int] = (),
        aside: Collection[int] = (),
        *,
        bare: bool = False,
    ) -> Frame:
        """Return its rows, with every bad cell reported at once.

        Args:
            missing: As in ``RuleSet``.
            hidden: Columns that a model must not get, unless a rule reads them.
            aside: Further columns that cannot be the input.
            bare: Whether a row is its text alone, where the rules read nothing else.
        """
        table, door = self.table, door_of(self._rules, missing)
        places = {
            field: self._input({*hidden, *aside}) if field in self._inputs else table.place(field)  # type: ignore[arg-type]
            for field in self._readers
        }
        data, for_rules = table.as_pandas(), dict[Field, Cells]()
        for place in dict.fromkeys(places.values()):
            fields, name = [field for field in places if places[field] == place], data.columns[place]
            readers = [reader for field in fields for reader in self._readers[field]]
            column = _FileColumn(table, place, readers, door.uses.get(fields[0], door.otherwise))
            for_rules[name], for_model = column.read(data[name].dtype.kind, listed=place in self._listing)
            if for_model:
                data[name] = for_rules[name]
        table.check()
        aliases = {field: data.columns[place] for field, place in places.items()}
        if bare and places and places.keys() <= set(self._inputs):
            return frame_of(next(iter(for_rules.values())).tolist())
        source = columnar(data.drop(columns=[data.columns[place] for place in set(hidden) - set(places.values())]))
        for name, cells in for_rules.items():
            if len(cells):
                source.read_as(name, cells)
        return TableFrame(source, Door(aliases=aliases))


def _lost_in_a_number(value: str) -> bool:
    """Return whether a code would change as a number, as 003.0 becomes 3."""
    with suppress(ValueError):
        return f"{float(value):.15g}" != value.removesuffix(".0")
    return False


def _items(text: str) -> list[str]:
    printed = printed_list(text) if re.search("['\"]", text) else None
    return re.findall(r"""[^\s,;|\[\]'"]+""", text) if printed is None else printed


class _FileColumn:
    """One column that rules read. A file has no types, so what they ask of it tells numbers from dates and codes."""

    def __init__(self, table: Table, place: int, readers: Sequence[object], use: Use) -> None:
        self._table, self._place, self._readers, self._use = table, place, readers, use
        self._texts = list(dict.fromkeys(table.texts(place)))
        self._named = [value for reader in readers if isinstance(reader, OneOf) for value in reader.texts]

    def _read_by(self, kinds: Any) -> bool:
        return any(isinstance(reader, kinds) for reader in self._readers)

    def read(self, by_pandas: str, *, listed: bool) -> tuple[Cells, bool]:
        """Return the cells for rules, or none if pandas' kind serves, and whether the model is to get those too."""
        table, place = self._table, self._place
        if (declared := table.declared(place)) is not None and place not in table.sheet.strings:
            return frame_of(declared).cells(declared.column_names[0]), False
        numbers = None if listed or declared is not None else table.as_numbers(place)
        dates = self._dates(numeric=numbers is not None, listed=listed) if by_pandas != "M" else {}
        exact = self._read_by(Prefix | CodeRange) or any(map(_lost_in_a_number, self._named))
        takes_dates = dates or by_pandas == "M" or all(isinstance(reader, Missing) for reader in self._readers)
        cells = partial(table.cells, place, refused=["number"] * exact + ["date"] * (not takes_dates))
        code = partial(with_point, decimal_comma=table.sheet.decimal_comma and (exact or self._use.typed))
        if listed:
            return objects(cells(lambda text: [self._date(dates, code(item)) for item in _items(text)])), True
        if dates:
            return objects(cells(lambda text: self._date(dates, text))), by_pandas != "O" or any(dates.values())
        if not self._holds_codes(numbers):
            if by_pandas != "O":
                cells(str)
                table.check_points([place])
                return np.zeros(0), False
            if declared is None and self._counts(numeric=numbers is not None):
                return cells_of(cells(self._number)), True
        self._refuse_lists()
        return objects(cells(code)), by_pandas != "O"

    def _dates(self, *, numeric: bool, listed: bool) -> dict[str, str]:
        """Return each date's spelling with the year first, or the empty text where it has that already."""
        dated = any(isinstance(own, Between) and own.dated for own in self._readers) or any(map(date_in, self._named))
        compared = self._read_by(Relation | Direction) or any(getattr(own, "other", None) for own in self._readers)
        if not (dated or (compared and not numeric)):
            return {}
        texts = (item for text in self._texts for item in (_items(text) if listed else [text]))
        return {
            text: "" if date_in(text) else as_text(day) for text, day in self._table.dates(texts, self._place).items()
        }

    def _date(self, dates: dict[str, str], text: str) -> str:
        ordered = self._read_by(Between | Relation | Direction)
        if dates and ordered and text not in dates and not self._use.lacks_value(text):
            raise DataError(f"{text!r} is not a date like the others. Write it year first, as in 2024-03-31.")
        return dates.get(text) or text

    def _holds_codes(self, numbers: dict[str, float] | None) -> bool:
        """Return whether cells that look like numbers have to stay text."""
        if self._read_by(Prefix | Contains | Regex | CodeRange) or (self._named and any(map(is_padded, self._texts))):
            return True
        for value in filter(_lost_in_a_number, self._named):
            if value.isdecimal() and not is_padded(value):  # an identifier too long for a fraction
                return True
            others = [text for text, number in (numbers or {}).items() if number == float(value) and text != value]
            if others and value in self._texts:
                if any(value in reader.bare for reader in self._readers if isinstance(reader, OneOf)):
                    raise DataError(
                        f"{self._table.path}, column {self._table.columns[self._place]!r} holds {value} and "
                        f"{others[0]}, "
                        f'which may be different codes. In the rule, write "{value}" for the code, '
                        f"or {float(value):.15g} for the number."
                    )
                return True
        return False

    def _counts(self, *, numeric: bool) -> bool:
        """Return whether every cell has to be a number."""
        if numeric:
            return self._use.typed or self._read_by(Perturb | Direction)
        own = Column(objects(self._texts), self._use).type
        ordered = self._read_by(Between | Perturb) or any(
            isinstance(one, Relation) and one.typed for one in self._readers
        )
        return ordered and own.kind == "number" and not own.codes and not self._named

    def _number(self, text: str) -> float:
        marked = self._use.lacks_value(text) or Use(typed=True).lacks_value(text)
        return np.nan if marked else self._table.number(text)

    def _refuse_lists(self) -> None:
        """Refuse a cell that would meet a rule as a list, and does not as one value."""
        readers, use = [own for own in self._readers if isinstance(own, OneOf | Prefix | CodeRange)], self._use
        several = (text for text in self._texts if _SEVERAL_VALUES.fullmatch(text) and use.key(text) not in use.named)
        texts = list(several if readers else ())
        whole, split = (frame_of(own, Door(otherwise=use)) for own in (texts, list(map(_items, texts))))
        for reader in readers if texts else ():
            try:
                unclear = split.by_item([None], reader.test) & ~whole.by_item([None], reader.test)
            except CellError as error:
                unclear = np.arange(len(texts)) == error.row
            if unclear.any():
                name = self._table.columns[self._place]
                raise DataError(
                    f"{self._table.path}, column {name!r}: {texts[unclear.argmax()][:80]!r} looks like a list. If so, "
                    f"pass --list {name}. If it is one value, let a rule name it, in quotes."
                )
