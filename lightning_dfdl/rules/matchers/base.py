"""What every condition can do, and the ways to combine them."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, product
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from lightning_dfdl.errors import RuleError
from lightning_dfdl.frames import CellError, Column, Door, Field, Frame, Use, frame_of
from lightning_dfdl.frames.column import Array, Bools, Cells, Floats, Indexer
from lightning_dfdl.frames.frame import Records
from lightning_dfdl.rules.columns import Columns

Predicate = Callable[[Any], Any]
Branch = tuple["Condition", ...]  # plain conditions that all hold
Change = Callable[["Condition", bool], "Condition"]  # of a plain condition, and whether it stands under no `not`
MOST_BRANCHES = 32


class Anchor(NamedTuple):
    """A key that can be looked up in one of a field's indices: a word, a whole value or a prefix."""

    field: Field
    indexer: Indexer
    key: Hashable


class Region(NamedTuple):
    """Where a plain condition holds, along one field. It is an interval unless it lists or copies values.

    Attributes:
        field: The field to set.
        low: The lower end, for all rows or for each. Times count microseconds.
        high: The upper end.
        open_ends: Whether each end is left out.
        kind: What the ends measure: ``number``, ``time`` or ``duration``.
        values: The values to draw from, in place of an interval.
        from_data: Whether to draw from the data's values, and from ``values`` only if none of those will do.
        copied: The one value that each row can have.
    """

    field: Field
    low: float | Floats = -math.inf
    high: float | Floats = math.inf
    open_ends: tuple[bool | Bools, bool | Bools] = (False, False)
    kind: str = "number"
    values: tuple[Any, ...] | None = None
    from_data: bool = False
    copied: Cells | None = None


class Style(Protocol):
    """How the pieces of a condition are written: as a cell of a sheet, or ``in_words`` for a person to read."""

    in_words: bool

    def field(self, field: Field) -> str: ...
    def value(self, value: object, *, bare: bool = False, literal: bool = False) -> str: ...
    def words(self, words: Iterable[str]) -> str: ...
    def quoted(self, text: str) -> str: ...
    def bound(self, bound: object) -> str: ...


class Matcher(ABC):
    """Base class of the matchers, which combine with ``&``, ``|`` and ``~``.

    A subclass implements ``__call__``. For speed it may also implement ``of_batch``, with the same meaning.

    >>> class Shouting(Matcher):
    ...     def __call__(self, record):
    ...         return record.isupper()
    >>> (~Shouting())("hello")
    True
    """

    @abstractmethod
    def __call__(self, record: Any) -> bool:
        """Return whether the record belongs to the concept."""

    def of_batch(self, columns: Columns) -> Bools | None:
        """Return a new array of shape (rows,) with each row's answer, or ``None`` if each must be asked in turn."""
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


class Condition(Matcher):
    """A matcher whose meaning is written once, on frames. A plain one needs only ``test`` and ``clause``.

    Attributes:
        settable: Whether it has a ``region``, from which counterfactuals can be drawn.
    """

    settable: ClassVar[bool] = False
    field: Field

    @property
    def fields(self) -> tuple[Field, ...]:
        """The fields that a plain condition reads."""
        return (self.field,)

    @property
    def typed(self) -> bool:
        """Whether it reads them as numbers, times or flags."""
        return False

    @property
    def texts(self) -> tuple[str, ...]:
        """The categories or codes that it names."""
        return ()

    def test(self, *columns: Column) -> Array:
        """Return where a plain condition holds, given a column of single values for each of its fields."""
        raise NotImplementedError

    def clause(self, style: Style) -> tuple[str, str, str]:
        """Return a plain condition's subject, verb and object."""
        raise RuleError("its `when` holds a function, or a matcher of your own")

    def bind(self, frame: Frame) -> "Condition":
        """Return what a plain condition means on columns of this frame's types, or refuse them."""
        return self

    def region(self, frame: Frame) -> Region:
        """Return where a plain condition holds. By default, at those of the data's values that pass."""
        return Region(self.fields[0], values=(), from_data=True)

    def opposites(self) -> "list[Condition]":
        """Return plain conditions of which one holds wherever this one fails on a value."""
        return [Not(self)]

    def anchors(self, uses: Mapping[Field, Use]) -> list[Anchor] | None:
        """Return anchors of which every matching row has one, or ``None`` if every row must be tried."""
        return None

    def truth(self, frame: Frame, asked: Array = None) -> Array:
        """Return where a bound condition holds. Only the answers for the rows that are ``asked`` count."""
        return frame.by_item(self.fields, self.test, asked)

    def mapped(self, change: Change, positive: bool = True) -> "Condition":
        """Return it with each of its plain conditions changed."""
        return change(self, positive)

    def branches(self, wanted: bool = True) -> list[Branch]:
        """Return the different ways in which it can hold, or fail."""
        return [(self,)] if wanted else [(opposite,) for opposite in self.opposites()]

    def bound(self, frame: Frame) -> "Condition":
        """Return it as it reads frames like this one."""

        def bind(leaf: Condition, _: bool) -> Condition:
            for field in leaf.fields:
                frame.type_of(field)  # refuses an unknown column
            return leaf.bind(frame)

        return self.mapped(bind)

    def _as_given(self, state: dict[str, Any]) -> dict[str, Any]:
        """What it has worked out is not stored, and is not trusted where a pickle holds it."""
        return {
            name: own for name, own in state.items() if not isinstance(getattr(type(self), name, 0), cached_property)
        }

    def __getstate__(self) -> dict[str, Any]:
        return self._as_given(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(self._as_given(state))

    def __call__(self, record: Any) -> bool:
        frame = Records([record], Door(uses_of(self.plain_parts())))
        return bool(self.bound(frame).truth(frame)[0])

    def of_batch(self, columns: Columns) -> Bools:
        frame = frame_of(columns.table, Door(uses_of(self.plain_parts())))
        return np.asarray(self.bound(frame).truth(frame))

    def plain_parts(self) -> "Iterator[Condition]":
        """Yield the plain conditions that it combines."""
        yield self


@dataclass(frozen=True)
class Function(Condition):
    """A user's function or matcher, which is run row by row."""

    function: Predicate

    @property
    def fields(self) -> tuple[Field, ...]:
        return ()

    def truth(self, frame: Frame, asked: Array = None) -> Array:
        own = self.function
        batched = isinstance(own, Matcher) and type(own).of_batch not in (Matcher.of_batch, Condition.of_batch)
        if batched and not isinstance(frame, Records):
            found = own.of_batch(Columns(frame.native()))  # type: ignore[attr-defined]
            if found is not None:
                return found
        return frame.only(asked, self._row_by_row)

    def _row_by_row(self, frame: Frame) -> Bools:
        found = np.zeros(len(frame), dtype=bool)
        for row, record in enumerate(frame.records()):
            try:
                found[row] = bool(self.function(record))
            except Exception as error:
                raise CellError(cause_of(error), row) from error
        return found


def cause_of(error: Exception) -> str:
    """Say why a user's function failed on a row."""
    return str(error) if isinstance(error, RuleError) else f"{type(error).__name__}: {error}. Make it accept that row."


def as_condition(when: Predicate) -> Condition:
    """Return any ``when`` as a condition. A built-in's subclass with a ``__call__`` of its own is a function."""
    return when if isinstance(when, Condition) and type(when).__call__ is Condition.__call__ else Function(when)


@dataclass(frozen=True)
class Always(Condition):
    """Every record matches.

    >>> Always()({"age": 40})
    True
    """

    @property
    def fields(self) -> tuple[Field, ...]:
        return ()

    def truth(self, frame: Frame, asked: Array = None) -> Array:
        return frame.everywhere()

    def clause(self, style: Style) -> tuple[str, str, str]:
        return "", "always", ""

    def branches(self, wanted: bool = True) -> list[Branch]:
        return [()] if wanted else []


@dataclass(frozen=True)
class _Joined(Condition):
    parts: tuple[Any, ...]

    def _flat(self) -> Iterator[Condition]:
        """Yield the parts, with those of the same kind opened. A long chain nests too deeply for recursion."""
        waiting = list(self.parts[::-1])
        while waiting:
            if type(part := waiting.pop()) is type(self):
                waiting += part.parts[::-1]
            else:
                yield as_condition(part)

    def plain_parts(self) -> Iterator[Condition]:
        return chain.from_iterable(part.plain_parts() for part in self._flat())

    def mapped(self, change: Change, positive: bool = True) -> Condition:
        return type(self)(tuple(part.mapped(change, positive) for part in self._flat()))

    def branches(self, wanted: bool = True) -> list[Branch]:
        each = [part.branches(wanted) for part in self._flat()]
        if isinstance(self, _And) != wanted:
            return list(chain.from_iterable(each))
        ways: Iterable[tuple[Branch, ...]] = product(*each)
        if math.prod(map(len, each)) > MOST_BRANCHES:  # each alternative then stands in some branch
            count = max(map(len, each))
            ways = (tuple(own[way % len(own)] for own in each) for way in range(count))
        return [tuple(chain.from_iterable(way)) for way in ways]


class _And(_Joined):
    """``a & b``: every one of ``parts`` holds."""

    def truth(self, frame: Frame, asked: Array = None) -> Array:
        for part in self.parts:
            holds = part.truth(frame, asked)
            asked = holds if asked is None else asked & holds
        return frame.everywhere() if asked is None else asked

    def anchors(self, uses: Mapping[Field, Use]) -> list[Anchor] | None:
        return next((found for part in self.parts if (found := part.anchors(uses)) is not None), None)


class _Or(_Joined):
    """``a | b``: at least one of ``parts`` holds."""

    def truth(self, frame: Frame, asked: Array = None) -> Array:
        found = self.parts[0].truth(frame, asked)
        for part in self.parts[1:]:
            found = found | part.truth(frame, ~found if asked is None else asked & ~found)
        return found

    def anchors(self, uses: Mapping[Field, Use]) -> list[Anchor] | None:
        found = [part.anchors(uses) for part in self.parts]
        return None if None in found else [anchor for anchors in found for anchor in anchors]


@dataclass(frozen=True)
class _Not(Condition):
    """``~a``: ``part`` does not hold, as is so where its field has no value."""

    part: Any

    @property
    def fields(self) -> tuple[Field, ...]:
        return as_condition(self.part).fields

    def truth(self, frame: Frame, asked: Array = None) -> Array:
        return ~self.part.truth(frame, asked)

    def plain_parts(self) -> Iterator[Condition]:
        return as_condition(self.part).plain_parts()

    def mapped(self, change: Change, positive: bool = True) -> Condition:
        return Not(as_condition(self.part).mapped(change, not positive))

    def branches(self, wanted: bool = True) -> list[Branch]:
        return as_condition(self.part).branches(not wanted)


# Stored digests hash the classes' own names.
And, Or, Not = _And, _Or, _Not


def leaves(when: Predicate) -> Iterator[Condition]:
    """Yield the plain conditions, and the functions, that a ``when`` combines."""
    return as_condition(when).plain_parts()


def fields_of(when: Predicate) -> tuple[Field, ...] | None:
    """Return each field that a ``when`` reads, or ``None`` if it holds a function. ``None`` is the record itself.

    >>> from lightning_dfdl.rules import Compare, Missing
    >>> fields_of(Compare("amount", ">", "savings") | Missing("savings")), fields_of(len)
    (('amount', 'savings'), None)
    """
    found = list(leaves(when))
    if any(isinstance(leaf, Function) for leaf in found):
        return None
    return tuple(dict.fromkeys(field for leaf in found for field in leaf.fields))


def uses_of(
    plain: Iterable[Condition], typed: Iterable[Field] = (), markers: Iterable[object] = ()
) -> dict[Field, Use]:
    """Return how some plain conditions read each field. ``typed`` are further fields that are read as numbers."""
    texts, numeric = defaultdict[Field, set[str]](set), set(typed)
    for leaf in plain:
        for field in leaf.fields:
            texts[field].update(leaf.texts)
            numeric.update([field] * leaf.typed)
    return {field: Use.of(texts[field], markers, typed=field in numeric) for field in (*texts, *numeric)}
