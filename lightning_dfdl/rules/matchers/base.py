"""The base class of matchers, and their combinations."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from lightning_dfdl.errors import RuleError
from lightning_dfdl.rules.columns import Column, Columns
from lightning_dfdl.rules.declarative import Declarative, fields_of, fields_of_all
from lightning_dfdl.rules.predictions import Bools
from lightning_dfdl.rules.records import Field, plain, read_field

Predicate = Callable[[Any], Any]


class Anchor(NamedTuple):
    """Something that can be looked up in a hash table: a word, a whole value or a prefix, in one field."""

    field: Field
    kind: Literal["word", "value", "prefix"]
    key: Hashable


class Matcher(Declarative, ABC):
    """Base class of the declarative matchers, which combine with ``&``, ``|`` and ``~``.

    A subclass implements ``__call__``. For speed it may also implement ``of_batch``, with the same meaning.

    >>> class Shouting(Matcher):
    ...     def __call__(self, record):
    ...         return record.isupper()
    >>> (~Shouting())("hello")
    True
    """

    _restatements: ClassVar[tuple[str, ...]] = (*Declarative._restatements, "_anchors")

    @abstractmethod
    def __call__(self, record: Any) -> bool:
        """Return whether the record belongs to the concept."""

    def of_batch(self, columns: Columns) -> Bools | None:
        """Return a new array of shape (rows,) with each row's answer, or ``None`` if each must be asked in turn."""
        return None

    def _anchors(self) -> list[Anchor] | None:
        """Return anchors of which every matching record has one, or ``None`` if every record must be tried."""
        return None

    def __and__(self, other: Predicate) -> "Matcher":
        return And((self, other))

    def __rand__(self, other: Predicate) -> "Matcher":
        return And((other, self))

    def __or__(self, other: Predicate) -> "Matcher":
        return Or((self, other))

    def __ror__(self, other: Predicate) -> "Matcher":
        return Or((other, self))

    def __invert__(self) -> "Matcher":
        return Not(self)

    def __bool__(self) -> bool:
        raise RuleError("Combine matchers with &, | and ~. Python's `and`, `or` and `not` would drop one of them.")


def anchors_of(when: Predicate) -> list[Anchor] | None:
    """Return a predicate's anchors. A plain function has none."""
    return when._anchors() if isinstance(when, Matcher) else None


class FieldMatcher(Matcher):
    """A matcher that tests the value of one field."""

    field: Field

    @abstractmethod
    def _holds(self, value: Any) -> bool:
        """Return whether one record's value passes."""

    def _of_numbers(self, column: Column) -> Bools | None:
        """Test a column of numbers or truth values at once, if that can be done."""
        return None

    def __call__(self, record: Any) -> bool:
        return self._holds(read_field(record, self.field))

    def of_batch(self, columns: Columns) -> Bools | None:
        column = columns.column(self.field)
        if column is None:
            return None
        if holds_numbers(column):
            return self._of_numbers(column)
        return each(self._holds, column)

    def fields_read(self) -> tuple[Field, ...]:
        return (self.field,)


def holds_numbers(column: Column) -> bool:
    """Return whether a column has one number or truth value a row."""
    return column.dtype.kind in "fiub" and column.ndim == 1


def each(test: Callable[..., bool], *columns: Column) -> Bools | None:
    """Test columns value by value. A bad value gives ``None``, so that the error comes later, with its row's number."""
    values = [list(column) if column.dtype.kind == "f" else plain(column) for column in columns]
    try:
        return np.fromiter(map(test, *values), bool, len(values[0]))
    except (RuleError, TypeError):
        return None


@dataclass(frozen=True)
class Always(Matcher):
    """Every record matches.

    >>> Always()({"age": 40})
    True
    """

    def __call__(self, record: Any) -> bool:
        return True

    def of_batch(self, columns: Columns) -> Bools:
        return np.ones(len(columns), bool)

    def fields_read(self) -> tuple[Field, ...]:
        return ()


def _combined(parts: tuple[Predicate, ...], columns: Columns, operation: np.ufunc) -> Bools | None:
    found = None
    for part in parts:
        mask = part.of_batch(columns) if isinstance(part, Matcher) else None
        if mask is None:
            return None
        found = mask if found is None else operation(found, mask)
    return found


@dataclass(frozen=True)
class _And(Matcher):
    """``a & b``: every one of ``parts`` holds."""

    parts: tuple[Predicate, ...]

    def __call__(self, record: Any) -> bool:
        return all(part(record) for part in self.parts)

    def of_batch(self, columns: Columns) -> Bools | None:
        return _combined(self.parts, columns, np.logical_and)

    def fields_read(self) -> tuple[Field, ...] | None:
        return fields_of_all(self.parts)

    def _anchors(self) -> list[Anchor] | None:
        return next((found for found in map(anchors_of, self.parts) if found is not None), None)


@dataclass(frozen=True)
class _Or(Matcher):
    """``a | b``: at least one of ``parts`` holds."""

    parts: tuple[Predicate, ...]

    def __call__(self, record: Any) -> bool:
        return any(part(record) for part in self.parts)

    def of_batch(self, columns: Columns) -> Bools | None:
        return _combined(self.parts, columns, np.logical_or)

    def fields_read(self) -> tuple[Field, ...] | None:
        return fields_of_all(self.parts)

    def _anchors(self) -> list[Anchor] | None:
        found = [anchors_of(part) for part in self.parts]
        return None if None in found else [anchor for anchors in found for anchor in anchors or ()]


@dataclass(frozen=True)
class _Not(Matcher):
    """``~a``: ``part`` does not hold, as is so where its field has no value."""

    part: Predicate

    def __call__(self, record: Any) -> bool:
        return not self.part(record)

    def of_batch(self, columns: Columns) -> Bools | None:
        mask = self.part.of_batch(columns) if isinstance(self.part, Matcher) else None
        return None if mask is None else ~mask

    def fields_read(self) -> tuple[Field, ...] | None:
        return fields_of(self.part)


# Stored digests hash the classes' own names.
And, Or, Not = _And, _Or, _Not


def leaves(when: Predicate) -> Iterator[Any]:
    """Yield the matchers and functions that a condition combines."""
    waiting: list[Any] = [when]
    while waiting:
        part = waiting.pop()
        if type(part) in (And, Or):
            waiting += part.parts[::-1]
        elif type(part) is Not:
            waiting.append(part.part)
        else:
            yield part


def with_leaves(when: Predicate, change: Callable[[Any], Predicate]) -> Predicate:
    """Return a condition with each of its leaves replaced, or the very same one if none changes."""
    if isinstance(when, And | Or):
        changed = tuple(with_leaves(part, change) for part in when.parts)
        return when if all(map(operator.is_, changed, when.parts)) else type(when)(changed)
    if isinstance(when, Not):
        return when if (part := with_leaves(when.part, change)) is when.part else Not(part)
    return change(when)
