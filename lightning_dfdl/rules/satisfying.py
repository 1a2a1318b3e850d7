"""The generator that makes any record satisfy a condition on its fields."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from random import Random
from typing import Any, ClassVar, NamedTuple

import numpy as np

from lightning_dfdl.errors import RuleError
from lightning_dfdl.rules.columns import Column, Columns, Draws
from lightning_dfdl.rules.declarative import Declarative, fields_of
from lightning_dfdl.rules.generators import objects
from lightning_dfdl.rules.matchers import And, Between, Compare, Equals, Missing, Not, OneOf, Or, leaves
from lightning_dfdl.rules.matchers.base import holds_numbers
from lightning_dfdl.rules.records import Field, is_missing, items, plain, read_field, rebuilt, with_field
from lightning_dfdl.rules.values import is_date, like, moment_of, number_of

REACH = 0.2  # how far past a lone bound a number may land, as a share of the bound
REACH_IN_DAYS = 90
_SETTABLE = (Between, Compare, Equals, Missing, OneOf)
_TRIES = 8
_NONE = object()  # no value will do
_OPPOSITES = {"yes": "no", "no": "yes", "y": "n", "n": "y", "true": "false", "false": "true", "0": "1", "1": "0"}
_NEGATED = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}


class _Demand(NamedTuple):
    """One plain condition, and whether it has to hold or to fail."""

    leaf: Any
    wanted: bool


class _Span(NamedTuple):
    """The numbers from ``low`` to ``high``, both included. Dates are numbers of days."""

    low: float
    high: float
    dated: bool = False


def can_satisfy(when: Any) -> bool:
    """Return whether a condition is made of comparisons, lists and ``Missing`` on named fields alone."""
    return all(type(leaf) in _SETTABLE and leaf.field is not None for leaf in leaves(when))


@dataclass(frozen=True)
class Satisfy(Declarative):
    """Set the fields that a condition reads to values that satisfy it. Reaches every row.

    Only the fields that fail the condition change. In a record that satisfies it already, they are drawn again. A
    number lands anywhere between two bounds, or up to a fifth past a lone one, and a whole number stays whole. It
    declines a record for which it would have to invent a value, such as a category other than those listed.

    Args:
        when: ``Between``, ``Compare``, ``Equals``, ``OneOf`` and ``Missing``, combined in any way.

    >>> Satisfy(Between(high=17, field="age"))({"age": 40, "income": 900}, np.random.default_rng(0))
    {'age': 17, 'income': 900}
    """

    when: Any
    applies_to: ClassVar[str] = "all"

    def __post_init__(self) -> None:
        if not can_satisfy(self.when):
            raise RuleError("It can only satisfy comparisons, lists and `is empty`, each on a named field.")

    @cached_property
    def _fields(self) -> tuple[Field, ...]:
        return fields_of(self.when) or ()

    @cached_property
    def _ranges(self) -> list[Between]:
        """The parts of a condition that is one range of numbers on each field, which a batch draws at once."""
        found = list(_alternatives(self.when)) if isinstance(self.when, And) else [self.when]
        if len(found) != len(self._fields) or not all(type(leaf) is Between and not leaf.dated for leaf in found):
            return []
        wide = all(
            low <= high and min(abs(low), abs(high)) < 1e7 for low, high in (leaf.bounds(np.int64) for leaf in found)
        )
        return found if wide else []

    def __call__(self, record: Any, rng: np.random.Generator) -> Any:
        changes = self._changes({field: read_field(record, field) for field in self._fields}, rng.random())
        if changes is None:
            return None
        for field, value in changes.items():
            record = with_field(record, field, value)
        return record

    def of_batch(self, columns: Columns, draws: Draws) -> dict[Any, Column] | None:
        """Return each field's new values, of shape (rows,). A row that it declines stays as it is, and so fails."""
        old: dict[Field, Any] = {field: columns.column(field) for field in self._fields}
        if any(column is None or column.ndim > 1 or column.dtype.kind == "M" for column in old.values()):
            return None
        if self._ranges and all(column.dtype.kind in "if" and column.itemsize > 2 for column in old.values()):
            inside: list[Any] = [leaf.of_batch(columns) for leaf in self._ranges]
            again = np.logical_and.reduce(inside)
            return {
                leaf.field: np.where(
                    again | ~held, _drawn(leaf, old[leaf.field], held, draws.uniform()), old[leaf.field]
                )
                for leaf, held in zip(self._ranges, inside, strict=True)
            }
        typed = isinstance(columns.table, np.ndarray)
        values = [list(column) if typed or column.dtype.kind == "f" else plain(column) for column in old.values()]
        rows = [dict(zip(old, row, strict=True)) for row in zip(*values, strict=True)]
        try:
            for row, seed in zip(rows, draws.uniform().tolist(), strict=True):
                row.update(self._changes(row, seed) or {})
        except RuleError:
            return None
        new = {field: [row[field] for row in rows] for field in old}
        return {f: np.array(new[f]) if holds_numbers(old[f]) else objects(new[f], len(rows)) for f in old}

    def fields_read(self) -> tuple[Field, ...]:
        return self._fields

    def _changes(self, old: dict[Field, Any], seed: float) -> dict[Field, Any] | None:
        random, again = Random(int(seed * 2**53)), self.when(old)
        for attempt in range(_TRIES):
            demands: dict[Field, list[_Demand]] = defaultdict(list)
            for demand in _demands(self.when, True, old if attempt == 0 and not again else None, random):
                demands[demand.leaf.field].append(demand)
            new = dict(old)
            for field in sorted(demands, key=lambda field: any(type(d.leaf) is Compare for d in demands[field])):
                failing = not all(leaf(new) == wanted for leaf, wanted in demands[field])
                if (again or failing) and (value := _value(field, demands[field], new, random)) is not _NONE:
                    new[field] = value
            if self.when(new):
                return {field: value for field, value in new.items() if value is not old[field]}
        return {} if again else None


def _demands(when: Any, wanted: bool, record: dict[Field, Any] | None, random: Random) -> Iterator[_Demand]:
    """Yield one way to make a condition come out as wanted. It keeps a way that ``record`` takes already."""
    if isinstance(when, Not):
        yield from _demands(when.part, not wanted, record, random)
    elif not isinstance(when, And | Or):
        yield _Demand(when, wanted)
    elif isinstance(when, And) == wanted:
        for part in when.parts:
            yield from _demands(part, wanted, record, random)
    else:
        ways = list(_alternatives(when))
        taken = [] if record is None else [way for way in ways if way(record) == wanted]
        yield from _demands(random.choice(taken or ways), wanted, record, random)


def _alternatives(when: Any) -> Iterator[Any]:
    for part in when.parts:
        yield from _alternatives(part) if type(part) is type(when) else (part,)


def _value(field: Field, demands: Sequence[_Demand], record: dict[Field, Any], random: Random) -> Any:
    """Return a value for one field that meets the demands on it."""
    old = record[field]
    if any(wanted and type(leaf) is Missing for leaf, wanted in demands):
        return _emptied(old)
    listed = [value for leaf, wanted in demands if wanted and isinstance(leaf, OneOf) for value in leaf.values]
    listed += [record[leaf.other] for leaf, wanted in demands if _copies(leaf, wanted)]
    spans = [] if listed else [span for demand in demands if (span := _span(demand, record, random)) is not None]
    if spans:
        span = _Span(max(span.low for span in spans), min(span.high for span in spans), spans[0].dated)
        return _within(span, old, random) if span.low <= span.high else _NONE
    for value in random.sample(listed, min(len(listed), _TRIES)) or _opposite(old):
        new = _typed(old, value)
        if new is _NONE or list(items(new)) == list(items(old)):
            continue
        if all(leaf(record | {field: new}) == wanted for leaf, wanted in demands):
            return new
    return _NONE


def _copies(leaf: Any, wanted: bool) -> bool:
    return type(leaf) is Compare and leaf.factor == 1 and (leaf.op if wanted else _NEGATED[leaf.op]) == "=="


def _opposite(old: Any) -> list[str]:
    held = plain(old)
    text = f"{held:g}" if isinstance(held, int | float) else str(held)
    other = _OPPOSITES.get(text.casefold())
    return [] if other is None else [other.upper() if text.isupper() else other.title() if text.istitle() else other]


def _emptied(old: Any) -> Any:
    if isinstance(plain(old), list | tuple | set):
        return rebuilt(old, []) if isinstance(old, list | tuple | set) else _NONE
    return _typed(old, math.nan) if isinstance(plain(old), int | float) else None


def _typed(old: Any, new: Any) -> Any:
    """Return a value in the field's type. A list of codes gains one, and an array of whole numbers takes no other."""
    if isinstance(old, list | tuple | set) and not any(isinstance(item, int | float) for item in old):
        return old if new in old else rebuilt(old, [*old, new])
    new = like(old, new)
    if isinstance(old, str):
        return new if isinstance(new, str) else str(plain(new))
    if isinstance(new, int | float) and isinstance(old, np.number | np.bool_):
        fits = isinstance(old, np.floating) or (new % 1 == 0 and np.array(new).astype(old.dtype) == new)
        return np.array(new, old.dtype)[()] if fits else _NONE
    return float(new) if isinstance(old, float) and isinstance(new, int) else new


def _days(item: Any) -> float:
    moment = moment_of(item)
    return math.nan if moment is None else moment.toordinal()


def _span(demand: _Demand, record: dict[Field, Any], random: Random) -> _Span | None:
    leaf, wanted = demand
    if type(leaf) is Between:
        if leaf.dated:
            low, high = (_days(end) if isinstance(end, date) else end for end in (leaf.low, leaf.high))
            inside = _Span(low, high if leaf.include_high else high - 1, dated=True)
        else:
            inside = _Span(*leaf.bounds(np.float64))
    elif type(leaf) is Compare and len(others := items(record[leaf.other])) == 1:
        dated, op = is_date(others[0]), leaf.op if wanted else _NEGATED[leaf.op]
        if op == "!=" and isinstance(others[0], str) and not dated:
            return None
        bound = _days(others[0]) if dated else leaf.factor * number_of(others[0])
        # A strict comparison is what lies outside the span of its opposite.
        low, high = -math.inf if op in (">", "<=") else bound, math.inf if op in ("<", ">=") else bound
        inside, wanted = _Span(low, high, dated), op in ("<=", ">=", "==")
    else:
        return None
    if wanted:
        return inside
    sides = [inside._replace(low=-math.inf, high=math.nextafter(inside.low, -math.inf))] * (inside.low > -math.inf)
    sides += [inside._replace(low=math.nextafter(inside.high, math.inf), high=math.inf)] * (inside.high < math.inf)
    return random.choice(sides) if sides else None


def _are_round(ends: Sequence[float]) -> bool:
    return all(abs(end - round(end)) < 1e-9 * max(abs(end), 1) for end in ends)


def _drawn(leaf: Between, old: Column, inside: Column, share: Column) -> Column:
    """Draw a column of numbers from a range, as ``_within`` draws one."""
    ends = [end for end in leaf.bounds(np.float64) if math.isfinite(end)]
    now = np.where(np.isfinite(old), old, 0.0)
    whole = old.dtype.kind == "i" or (_are_round(ends) and now % 1 == 0)
    low, high = (np.where(whole, *both) for both in zip(leaf.bounds(np.int64), leaf.bounds(old.dtype), strict=True))
    if len(ends) == 2:
        new = np.where(whole, np.floor(low + share * (high - low + 1)), low + share * (high - low))
    else:
        bound, sign = (low, 1) if leaf.low > -math.inf else (high, -1)
        scale = np.abs(bound if abs(ends[0]) > 1e-300 else np.where(now == 0, 1, now))
        distance = np.where(inside & np.isfinite(old), np.abs(now - bound) * share, REACH * scale * share**2)
        new = bound + sign * np.where(whole, np.rint(distance), distance)
    return np.asarray(new, old.dtype)


def _within(span: _Span, old: Any, random: Random) -> Any:
    """Draw a number or a date from a span."""
    known = [value for item in items(old) if not is_missing(value := _days(item) if span.dated else number_of(item))]
    now = known[0] if known and abs(known[0]) < 1e300 else None
    low, high, _ = span
    ends = [end for end in (low, high) if math.isfinite(end)]
    if not ends or max(map(abs, ends)) > 1e300:
        return _NONE
    counts = isinstance(plain(old), int) or (_are_round(ends) and (now is None or now % 1 == 0))
    whole = (span.dated or counts) and (len(ends) == 1 or math.ceil(low) <= math.floor(high))
    if whole:
        low, high = (math.ceil(low) if low > -math.inf else low), (math.floor(high) if high < math.inf else high)
    if len(ends) == 2:
        number = random.randint(int(low), int(high)) if whole else random.uniform(low, high)
    else:
        bound, sign = (low, 1) if low > -math.inf else (high, -1)
        if now is not None and low <= now <= high:
            distance = abs(now - bound) * random.random()
        else:
            scale = abs(bound) if abs(ends[0]) > 1e-300 else abs(now or 1)
            distance = (REACH_IN_DAYS if span.dated else REACH * scale) * random.random() ** 2
        number = bound + sign * (round(distance) if whole else distance)
    if span.dated:
        return _typed(old, date.fromordinal(min(max(int(number), 1), date.max.toordinal())).isoformat())
    return _typed(old, number)
