"""Which rules each record matches, and on which records that cannot be known."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_dfdl.errors import RuleError, SetupError, suggest
from lightning_dfdl.rules.columns import Column, Columns
from lightning_dfdl.rules.matchers import (
    Always,
    Between,
    Compare,
    Matcher,
    Missing,
    OneOf,
    fields_of,
    leaves,
)
from lightning_dfdl.rules.matchers.base import FieldMatcher, holds_numbers
from lightning_dfdl.rules.predictions import Bools
from lightning_dfdl.rules.rule import Rule
from lightning_dfdl.rules.values import MISSING_DATES


def as_array(values: Any) -> Any:
    """Return a tensor as a NumPy array, without importing torch, and anything else as it is."""
    if not hasattr(values, "detach"):
        return values
    values = values.detach().cpu()
    return (values.float() if str(values.dtype).endswith("bfloat16") else values).numpy()


def lacks_value(value: Any, *, numeric: bool = False) -> bool:
    """Return whether a field's value is unknown. An empty list is known: the patient takes no drugs."""
    if isinstance(value, str):
        return value.strip().casefold() in MISSING_DATES if numeric else not value.strip()
    if getattr(value, "ndim", 0) and any(kind in str(value.dtype) for kind in ("float", "int", "bool")):
        return bool((value != value).any())
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping | list | tuple | set | frozenset):
        return any(lacks_value(v, numeric=numeric) for v in (value.values() if isinstance(value, Mapping) else value))
    return value is None or type(value).__name__ == "NAType" or (value != value) is True


@dataclass(frozen=True)
class Unknown(FieldMatcher):
    """The field has no value. Where it is read as a number or a date, text such as ``NA`` is none."""

    field: Any
    numeric: bool

    def _holds(self, value: Any) -> bool:
        return lacks_value(value, numeric=self.numeric)

    def _of_numbers(self, column: Column) -> Bools:
        return np.asarray(column != column)


def _provided_for(rule: Rule) -> set[Any]:
    return {leaf.field for leaf in leaves(rule.when) if isinstance(leaf, Missing)}


def _lists_numbers(leaf: Any) -> bool:
    return isinstance(leaf, OneOf) and bool(leaf.numbers) and not any(lacks_value(v, numeric=True) for v in leaf.values)


def needed_by(rule: Rule) -> list[Unknown]:
    """Return a test for each field that a rule reads, but for those of which it asks whether they are missing."""
    provided = _provided_for(rule)
    return [
        Unknown(field, isinstance(leaf, Between | Compare) or _lists_numbers(leaf))
        for leaf in leaves(rule.when)
        for field in fields_of(leaf) or ()
        if field not in provided
    ]


def is_unconditional(rule: Rule) -> bool:
    """Return whether a rule speaks of every row."""
    return type(rule.when) is Always


class _Watched(dict[Any, Any]):
    """A record that notes which fields a function reads."""

    def __init__(self, record: Mapping[Any, Any]) -> None:
        super().__init__(record)
        self.read: list[Any] = []

    def __getitem__(self, field: Any) -> Any:
        self.read.append(field)
        return super().__getitem__(field)

    def get(self, field: Any, default: Any = None) -> Any:
        self.read.append(field)
        return super().get(field, default)


def _missing_for(function: Any, record: Any) -> list[Any]:
    """Return the fields without a value that a function reads. Where its reading cannot be seen, it reads them all."""
    if type(record) is dict:
        function(watched := _Watched(record))
        return [field for field in watched.read or record if lacks_value(record.get(field))]
    if hasattr(record, "_asdict") or hasattr(record, "keys"):
        fields: Iterable[tuple[Any, Any]] = dict(record._asdict() if hasattr(record, "_asdict") else record).items()
    elif isinstance(record, list | tuple) or getattr(record, "ndim", 0) > 0:
        fields = enumerate(record)
    elif names := [*getattr(record, "__dict__", ()), *getattr(record, "__slots__", ())]:
        fields = ((name, getattr(record, name, None)) for name in names)
    else:
        fields = [(None, record)]
    return [field for field, value in fields if lacks_value(value)]


class Batch:
    """A list of records, an array, a tensor, a DataFrame or a dict of columns, by row and by column."""

    def __init__(self, records: Any, fields: Sequence[Any]) -> None:
        records = records.with_format(None) if hasattr(records, "with_format") else records
        self._rows: Any = None
        if isinstance(records, np.ndarray) and records.dtype.names:
            records = {name: records[name] for name in records.dtype.names}
        if isinstance(records, Mapping) or hasattr(records, "columns"):
            self._table = records
            names = list(records if isinstance(records, Mapping) else records.columns)
            sizes = {_size(records[name]) for name in (names if isinstance(records, Mapping) else names[:1])}
            if len(sizes) != 1 or None in sizes:
                raise SetupError(
                    "`records` is a dict, and not one of equally long columns. For one row, give [record]."
                )
            self.count: int = sizes.pop() or 0
            if absent := [field for field in fields if field not in names and field is not None]:
                raise RuleError(f"The records have no field {absent[0]!r}. {suggest(absent[0], names)}")
            self._names = names
            self.columns = Columns({f: _column(records[f]) for f in fields if f is not None} | self._length())
        elif _size(records) is None:
            raise SetupError(f"`records` is a {type(records).__name__}. Give a list with one record a row, or a table.")
        elif getattr(records, "ndim", 0) == 2:
            self._rows, self.count, self.columns = records, len(records), Columns(np.asarray(as_array(records)))
        else:
            self._rows, self.count = list(records), len(records)
            plain = all(type(record) is dict for record in self._rows)
            found = {f: _column([r.get(f) for r in self._rows]) for f in fields if plain and f is not None}
            self.columns = Columns(found | self._length())

    def _length(self) -> dict[Any, Column]:
        return {...: np.empty(self.count, dtype=bool)}

    def rows_that_may_lack_values(self) -> Iterable[int]:
        """Return the rows of an array of numbers that hold a NaN, and every row of other records."""
        table = self.columns.table
        if isinstance(table, np.ndarray) and table.dtype.kind in "fiub":
            return map(int, np.flatnonzero((table != table).any(axis=1)))
        return range(self.count)

    def record(self, row: int) -> Any:
        """Return one row."""
        if self._rows is None:
            given = (self._table[name] for name in self._names)
            columns = [own if hasattr(own, "detach") else _column(own) for own in given]
            self._rows = [dict(zip(self._names, values, strict=True)) for values in zip(*columns, strict=True)]
        return self._rows[row]


def _size(values: Any) -> int | None:
    sized = hasattr(values, "__len__") and not isinstance(values, str | bytes) and getattr(values, "ndim", 1) > 0
    return len(values) if sized else None


def _column(values: Any) -> Column:
    if not isinstance(values, list | tuple):
        return np.asarray(as_array(values))
    kinds = set(map(type, values))
    if kinds <= {int, float} and (len(kinds) == 1 or max(map(abs, values), default=0) < 2**53):
        return np.array(values)
    return np.fromiter(values, object, len(values))


class Conditions:
    """The ``when`` of some rules. With ``strict``, a missing value in a field that one reads makes a row unreadable."""

    def __init__(self, rules: Sequence[Rule], *, strict: bool) -> None:
        self._count = len(rules)
        self._rules = [(place, rule) for place, rule in enumerate(rules) if not is_unconditional(rule)]
        self._needed: dict[Unknown, Rule] = {}
        self._functions: list[tuple[Rule, Any]] = []
        self._texts: dict[Any, tuple[Rule, OneOf]] = {}
        for _, rule in self._rules if strict else ():
            self._needed = dict.fromkeys(needed_by(rule), rule) | self._needed
            for leaf in leaves(rule.when):
                self._functions += [(rule, leaf)] if fields_of(leaf) is None else []
                if isinstance(leaf, OneOf) and not leaf.numbers:
                    self._texts[leaf.field] = rule, leaf
        read = (field for _, rule in self._rules for leaf in leaves(rule.when) for field in fields_of(leaf) or ())
        self.fields, self.reads_records = list(dict.fromkeys(read)), bool(self._rules)

    def match(self, records: Any, count: int | None = None) -> tuple[Bools, dict[int, str]]:
        """Return the (rows, rules) matches, and what is wrong with each row that cannot be read."""
        if not self._rules or count == 0:
            return np.ones((count or 0, self._count), dtype=bool), {}
        if records is None:
            raise SetupError(f"Rule {self._rules[0][1].name!r} reads the input. Pass records=, one for each row.")
        batch = Batch(records, self.fields)
        matches, problems = np.ones((batch.count, self._count), dtype=bool), dict[int, str]()
        if count not in (None, batch.count):
            raise SetupError(f"There are {batch.count} records for {count} rows of scores. Give one for each row.")
        self._refuse_codes(batch)
        for unknown, rule in self._needed.items():
            for row in np.flatnonzero(_evaluate(unknown, rule, batch, problems)).tolist():
                problems.setdefault(row, no_value(rule, unknown.field))
        for rule, function in self._functions:
            provided = _provided_for(rule)
            for row in batch.rows_that_may_lack_values():
                try:
                    missing = [field for field in _missing_for(function, batch.record(row)) if field not in provided]
                except Exception:  # the rule itself meets the record below, and names the error if it gets this far
                    continue
                if missing:
                    problems.setdefault(row, no_value(rule, missing[0]))
        for place, rule in self._rules:
            matches[:, place] = _evaluate(rule.when, rule, batch, problems)
        return matches, problems

    def _refuse_codes(self, batch: Batch) -> None:
        """Text never equals a number, so on encoded records such a must would quietly match nothing."""
        for field, (rule, leaf) in self._texts.items():
            column = batch.columns.column(field)
            if column is not None and holds_numbers(column) and (column == column).any():
                raise RuleError(
                    f"The must {rule.name!r} looks for {leaf.values[0]!r} in {field!r}, which holds numbers. "
                    "Pass the raw records, or write the rule with the number."
                )


def no_value(rule: Rule, field: Any) -> str:
    """Say that a must reads a field which has no value."""
    return (
        f"The must {rule.name!r} reads {'the record' if field is None else repr(field)}, which has no value. "
        "Fill it in, or let the rule say what holds then, with `is empty` or Missing."
    )


def _evaluate(test: Any, rule: Rule, batch: Batch, problems: dict[int, str]) -> Bools:
    found = test.of_batch(batch.columns) if isinstance(test, Matcher) else None
    if found is None:
        found = np.zeros(batch.count, dtype=bool)
        for row in range(batch.count):
            try:
                found[row] = bool(test(batch.record(row)))
            except Exception as error:
                cause = error if isinstance(error, RuleError) else f"{type(error).__name__}: {error}."
                problems.setdefault(row, f"The condition of rule {rule.name!r} failed. {cause}")
    return found
