"""Conditions on single values: which one a cell holds, and whether it holds any."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lightning_dfdl.errors import RuleError
from lightning_dfdl.frames import Column, Field, Frame, Use
from lightning_dfdl.frames.cells import FLAGS, kind_of, plain
from lightning_dfdl.frames.column import Array
from lightning_dfdl.rules.arguments import listed
from lightning_dfdl.rules.matchers.base import Anchor, Condition, Region, Style
from lightning_dfdl.rules.matchers.comparisons import Compare
from lightning_dfdl.rules.matchers.ranges import Band, Between, CodeRange, either, range_spelt

_HELD = {"number": "numbers", "flag": "truth values", "time": "dates", "duration": "durations"}


@dataclass(frozen=True)
class Missing(Condition):
    """The field has no value: it is ``None``, NaN, blank text or an empty list.

    Where a rule reads the field as numbers, dates or flags, so are the usual words, such as ``NA``.

    Args:
        field: The field.

    >>> Missing("savings")({"savings": float("nan")}), Missing("savings")({"savings": 0})
    (True, False)
    """

    field: Field
    settable = True

    def truth(self, frame: Frame, asked: Array = None) -> Array:
        return ~frame.by_item(self.fields, lambda column: ~column.missing)

    def region(self, frame: Frame) -> Region:
        return Region(self.field, values=(None,))

    def clause(self, style: Style) -> tuple[str, str, str]:
        return style.field(self.field), "is empty", ""


@dataclass(frozen=True, init=False)
class OneOf(Condition):
    """The field equals one of these values.

    Letter case and the spaces around a text do not matter, unless the rules name two values of the field that differ
    only so. The text ``"250.00"`` equals the number 250, but not the text ``"250"``, which may be another code.

    Args:
        values: Texts, numbers, truth values or dates.
        field: The field. Without one, the record is the value.

    >>> OneOf(["own", "mortgage"], "housing")({"housing": "Own "})
    True
    """

    values: tuple[Any, ...]
    field: Field
    settable = True

    def __init__(self, values: Iterable[Any], field: Field = None) -> None:
        vars(self).update(values=listed(values, "The list of values"), field=field)

    @property
    def bare(self) -> frozenset[str]:
        """The values that a sheet gave without quotes. Such a value may spell a range, or name a column."""
        return frozenset(vars(self).get("_bare", ()))

    def with_bare(self, values: Iterable[str]) -> "OneOf":
        """Note which values a sheet gave without quotes, and return the condition."""
        vars(self)["_bare"] = frozenset(values) & set(self.texts)
        return self

    @cached_property
    def _kinds(self) -> set[str]:
        return {kind_of(plain(value)) for value in self.values}

    @cached_property
    def _ranges(self) -> dict[str, Between | CodeRange]:
        found = {
            value: range_spelt(value, self.field) for value in self.values if self.bare and str(value) in self.bare
        }
        return {value: own for value, own in found.items() if own is not None}

    @property
    def typed(self) -> bool:
        return bool(self._kinds & _HELD.keys()) or any(own.typed for own in self._ranges.values())

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(value for value in self.values if isinstance(value, str))

    @cached_property
    def _keys(self) -> dict[object, set[Hashable]]:
        return {}

    def keys(self, use: Use) -> set[Hashable]:
        """Return the keys of the cells that match."""
        if (strictness := (use.cased, use.spaced)) not in self._keys:
            self._keys[strictness] = set[Hashable]().union(*map(use.keys_of_literal, self.values))
        return self._keys[strictness]

    @cached_property
    def numbers(self) -> tuple[float, ...]:
        """The numbers that match, in order. A fraction is there in both single and double precision."""
        return tuple(sorted(key for key in self.keys(Use()) if isinstance(key, int | float) and key == key))

    def bind(self, frame: Frame) -> Condition:
        own = frame.type_of(self.field)
        if self._ranges:
            ranges = [found.bind(frame) for found in self._ranges.values()]
            if own.text:  # the cells may be bands themselves
                ranges = [Band(found) if isinstance(found, Between) else found for found in ranges]
                return _Banded(OneOf(self.values, self.field), either(ranges))
            rest = [value for value in self.values if value not in self._ranges]
            return either([*ranges, *([OneOf(rest, self.field)] if rest else [])])
        if own.text and {own.kind, *self._kinds} in ({"flag"}, {"flag", "number"}):
            words = (word for word, flag in {**FLAGS, "1": 1, "0": 0}.items() if flag in self.numbers)
            return OneOf(dict.fromkeys([*self.values, *words]), self.field)
        fitting = {"number", "flag"} if own.kind in ("number", "flag") else {own.kind}
        never = not (self._kinds & fitting) or (own.kind == "flag" and not {0, 1} & set(self.numbers))
        # Beside a rule on its numbers, a word such as "unknown" may only be absent from these rows.
        mixed = own.kind == "number" and self._kinds == {"category"} and frame.door.uses.get(self.field, Use()).typed
        if never and own.kind in _HELD and not (own.text or mixed):
            raise RuleError(
                f"It looks for {self.values[0]!r} in {self.field!r}, which holds {_HELD[own.kind]}. "
                "Pass the raw records, or write the rule with the column's own values."
            )
        return self

    def test(self, *columns: Column) -> Array:
        (column,) = columns
        if column.numeric:
            return column.among(self.numbers)
        self._refuse_other_flags(column)
        return column.holding(column.places_of(Use.keys_of_cell, self.keys(column.use)))

    def _refuse_other_flags(self, column: Column) -> None:
        """Y and N may be categories, so they are no flags. But a rule on yes would quietly miss a column of them."""
        use, keys = column.use, self.keys(column.use)
        if keys <= {True, False, "true", "false"}:
            others = {"y", "n"} - use.named
        elif keys <= {"y", "n"}:
            others = {"true", "false"} - use.named
        else:
            return
        values = [value for value in column.categories[0] if value is not None]
        if values and all(use.key(str(value)) in others for value in values):
            raise RuleError(
                f"It looks for {self.values[0]!r} in {self.field!r}, which holds {values[0]!r}. "
                "Write the rule with the column's own values."
            )

    def anchors(self, uses: Mapping[Field, Use]) -> list[Anchor]:
        return [Anchor(self.field, Use.keys_of_cell, key) for key in self.keys(uses[self.field])]

    def region(self, frame: Frame) -> Region:
        return Region(self.field, values=self.values)

    def clause(self, style: Style) -> tuple[str, str, str]:
        texts = (
            style.value(value, bare=str(value) in self.bare, literal=self._literal(value)) for value in self.values
        )
        return style.field(self.field), "in", ", ".join(texts)

    def _literal(self, value: object) -> bool:
        """Return whether a value would mean something else without quotes."""
        return range_spelt(str(value), self.field) is not None


class Equals(OneOf):
    """The field equals this value, in the sense of ``OneOf``.

    Args:
        value: A text, a number, a truth value or a date.
        field: The field. Without one, the record is the value.

    >>> Equals(4, "stage")({"stage": 4.0})
    True
    """

    def __init__(self, value: Any, field: Field = None) -> None:
        if isinstance(value, list | tuple | set | dict):
            raise RuleError(f"Equals takes one value and got {value!r}. Use OneOf for several.")
        super().__init__([value], field)

    @property
    def other(self) -> str | None:
        """The column that it means where the table has one of that name."""
        return self.values[0] if self.bare and self._kinds == {"category"} and not self._ranges else None

    def bind(self, frame: Frame) -> Condition:
        if (other := self.other) is None or (name := frame.name_of(other)) not in frame.names:
            return super().bind(frame)
        kinds = [frame.type_of(field).kind for field in (self.field, other)]
        if name == frame.name_of(self.field) or (kinds[0] == "category" and kinds[1] in _HELD):
            return super().bind(frame)  # as in housing = rent, beside a column of rents
        return _SameAs(self.field, "==", other)

    def clause(self, style: Style) -> tuple[str, str, str]:
        name, _, value = super().clause(style)
        return name, "=", value

    def _literal(self, value: object) -> bool:
        return self._kinds == {"category"}


class _SameAs(Compare):
    """``a = b``, where ``b`` is a column and could have been a word."""

    def test(self, *columns: Column) -> Array:
        if not columns[0].numeric:
            columns[0].passes(lambda value: self._refuse(value, columns[0].use))
        return super().test(*columns)

    def _refuse(self, value: object, use: Use) -> bool:
        if isinstance(value, str) and use.key(value) == use.key(str(self.other)):
            raise RuleError(
                f"{self.other!r} is both a value of {self.field!r} and a column. "
                f'Write "{self.other}" in quotes for the value, or 1 * {self.other} for the column.'
            )
        return False


@dataclass(frozen=True)
class _Banded(Condition):
    """In a column of text, ``18-25`` is that very text, or anything in that range."""

    as_typed: OneOf
    ranges: Condition
    settable = True

    @property
    def fields(self) -> tuple[Field, ...]:
        return self.as_typed.fields

    def truth(self, frame: Frame, asked: Array = None) -> Array:
        return self.as_typed.truth(frame, asked) | self.ranges.truth(frame, asked)

    def region(self, frame: Frame) -> Region:
        ends = (end for text in self.as_typed.texts for end in text.rstrip("+").replace("..", "-").split("-") if end)
        return Region(self.as_typed.field, values=tuple(ends), from_data=True)

    def clause(self, style: Style) -> tuple[str, str, str]:
        return self.as_typed.clause(style)
