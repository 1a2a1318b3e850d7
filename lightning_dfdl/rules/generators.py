"""Built-in counterfactual generators.

A generator is ``fn(record, rng)``, and returns a new record or ``None`` to decline. Its ``applies_to`` attribute is the
default of the rules that use it. The built-in ones leave the record that they are given as it is.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import numpy as np
import regex

from lightning_dfdl.errors import RuleError
from lightning_dfdl.rules.columns import Column, Columns, Draws
from lightning_dfdl.rules.declarative import Declarative, listed, listed_texts
from lightning_dfdl.rules.matchers.base import holds_numbers
from lightning_dfdl.rules.matchers.values import spellings
from lightning_dfdl.rules.records import Field, is_missing, plain, read_field, rebuilt, same, with_field
from lightning_dfdl.rules.values import like, number_of, text_of
from lightning_dfdl.rules.words import WORD, find_whole

T = TypeVar("T")
_DECLINED = object()
_TOKEN = regex.compile(r"\S+")


def pick(choices: "Sequence[T] | np.ndarray[Any, Any]", rng: np.random.Generator) -> T:
    """Draw one item uniformly, several times faster than ``rng.choice``."""
    return choices[int(rng.random() * len(choices))]


def _members(value: Any) -> list[Any] | None:
    """Return the items of a field that holds a list, in a stable order, and ``None`` for a single value."""
    held = plain(value)
    if isinstance(held, set | frozenset):
        return sorted(held, key=repr)
    return list(held) if isinstance(held, list | tuple) else None


class FieldEdit(Declarative, ABC):
    """A generator that edits one field."""

    field: Field

    @abstractmethod
    def _edited(self, value: Any, rng: np.random.Generator) -> Any:
        """Return the field's new value, or ``_DECLINED``."""

    def __call__(self, record: Any, rng: np.random.Generator) -> Any:
        """Return an edited copy of the record, or ``None`` to decline."""
        new = self._edited(read_field(record, self.field), rng)
        return None if new is _DECLINED else with_field(record, self.field, new)

    def of_batch(self, columns: Columns, draws: Draws) -> dict[Any, Column] | None:
        """Return the field's new values, of shape (rows,), or ``None`` if each record must be edited in turn."""
        return None

    def fields_read(self) -> tuple[Field, ...]:
        return (self.field,)


def objects(values: Iterable[Any], count: int) -> Column:
    """Return a column of any values, even lists."""
    return np.fromiter(values, object, count)


@dataclass(frozen=True, init=False)
class InsertWord(FieldEdit):
    """Insert one of these words at a random gap of a text, or of a list of tokens or codes. Reaches every row.

    Args:
        words: One word or phrase, or several to draw from.
        field: The field that holds the text. Without one, the record is the text.
        within: At most this many words come before it, which keeps it clear of a tokenizer's truncation.

    >>> InsertWord("prize", within=0)("see you soon", np.random.default_rng(0))
    'prize see you soon'
    """

    words: tuple[str, ...]
    field: Field
    within: int | None
    applies_to: ClassVar[str] = "all"

    def __init__(self, words: str | Iterable[str], field: Field = None, *, within: int | None = None) -> None:
        if within is not None and within < 0:
            raise RuleError(f"within is {within}. Give a number of words, 0 or more.")
        vars(self).update(words=listed_texts(words, "The list of words to insert"), field=field, within=within)

    def _edited(self, value: Any, rng: np.random.Generator) -> Any:
        word = pick(self.words, rng)
        last = None if self.within is None else self.within + 1
        if (members := _members(value)) is not None:
            members.insert(pick(range(len(members) + 1)[:last], rng), word)
            return rebuilt(value, members)
        text = "" if is_missing(value) else text_of(plain(value))
        gap = pick([0, *(token.end() for token in _TOKEN.finditer(text))][:last], rng)
        return f"{text[:gap]} {word}{text[gap:]}" if gap else f"{word} {text}" if text else word


@dataclass(frozen=True, init=False)
class SetField(FieldEdit):
    """Set a field to ``value``, or to one of ``choices`` other than its own. Reaches every row.

    Text becomes a number, a truth value, a date or a list where the field holds one, since rule files hold only text.
    Where the field is empty, ``"70"`` becomes a number and a code such as ``"070"`` stays text. One number fills a
    series of numbers, which keeps its shape.

    Args:
        field: The field to set.
        value: Its new value.
        choices: In place of ``value``, several to draw from.

    >>> SetField("sex", choices=["F", "M"])({"sex": "F", "age": 40}, np.random.default_rng(0))
    {'sex': 'M', 'age': 40}
    """

    field: Field
    choices: tuple[Any, ...]
    applies_to: ClassVar[str] = "all"

    def __init__(self, field: Field, value: Any = None, *, choices: Iterable[Any] | None = None) -> None:
        if (value is None) == (choices is None):
            raise RuleError("SetField takes either a value or choices=[...]. Give exactly one of them.")
        vars(self).update(field=field, choices=(value,) if choices is None else listed(choices, "choices"))

    def _chosen(self, old: Any, draw: Callable[[], float]) -> Any:
        count = len(self.choices)
        place = int(draw() * count)
        new = like(old, self.choices[place])
        if count > 1 and same(new, old):
            new = like(old, self.choices[place - 1 - int(draw() * (count - 1))])
        return new

    def _edited(self, value: Any, rng: np.random.Generator) -> Any:
        return self._chosen(value, rng.random)

    @cached_property
    def _by_type(self) -> dict[Any, Column | None]:
        return {}

    def _as_numbers(self, dtype: np.dtype[Any]) -> Column | None:
        """Return the choices for a column of numbers, or ``None`` if they are no numbers."""
        try:
            choices = [like(dtype.type(0), choice) for choice in self.choices]
        except RuleError:
            return None
        if not all(isinstance(choice, int | float) for choice in choices):
            return None
        return np.array(choices, dtype if dtype.kind == "f" else None)

    def of_batch(self, columns: Columns, draws: Draws) -> dict[Any, Column] | None:
        old, count = columns.column(self.field), len(self.choices)
        if old is None or old.ndim > 1:
            return None
        if not holds_numbers(old):
            return self._of_objects(old, draws)
        if old.dtype not in self._by_type:
            self._by_type[old.dtype] = self._as_numbers(old.dtype)
        if (choices := self._by_type[old.dtype]) is None:
            return None
        if count == 1:
            return {self.field: choices.repeat(len(old))}
        places = (draws.uniform() * count).astype(np.intp)
        steps = 1 + (draws.uniform() * (count - 1)).astype(np.intp) if count > 2 else 1
        drawn = choices[places]
        return {self.field: choices[places - steps * ((drawn == old) | ((drawn != drawn) & (old != old)))]}

    def _of_objects(self, old: Column, draws: Draws) -> dict[Any, Column] | None:
        rows = zip(plain(old), zip(draws.uniform().tolist(), draws.uniform().tolist(), strict=True), strict=True)
        try:
            return {self.field: objects((self._chosen(value, iter(two).__next__) for value, two in rows), len(old))}
        except RuleError:
            return None


class DrawFrom:
    """Replace the record with one from a pool, such as states from a simulator. Reaches every row.

    The pool is not copied, so it may be large, and may grow during training.

    Args:
        pool: A list, an array or a DataFrame of records.

    >>> DrawFrom([{"speed": 0}])({"speed": 80}, np.random.default_rng(0))
    {'speed': 0}
    """

    applies_to: ClassVar[str] = "all"

    def __init__(self, pool: Any) -> None:
        if len(pool) == 0:
            raise RuleError("The pool to draw from is empty. Give at least one record.")
        self.pool = as_rows(pool)

    def __call__(self, record: Any, rng: np.random.Generator) -> Any:
        return pick(self.pool, rng)


def as_rows(table: Any) -> Any:
    """Return records that index by position. A DataFrame's rows become dicts, each column keeping its type."""
    if hasattr(table, "iloc"):
        if table.ndim == 1:
            return list(table.to_numpy()) if table.dtype == np.float32 else table.tolist()
        rows = table.to_dict("records")
        for name, values in table.items():  # as a Python number, a single-precision 37.8 would be under 37.8
            for row, value in zip(rows, values.to_numpy(), strict=True) if values.dtype == np.float32 else ():
                row[name] = value
        return rows
    return table if hasattr(table, "__getitem__") else list(table)


@dataclass(frozen=True, init=False)
class SwapWithin(FieldEdit):
    """Swap one code, or one word of a text, for another of its category. Reaches matching rows.

    It declines a record that holds no member of a group of two or more.

    Args:
        categories: A list of groups, a mapping of names to groups, or a mapping of each member to its category.
        field: The field that holds the code, the list of codes or the text.

    >>> SwapWithin([["he", "she"]])("He ran", np.random.default_rng(0))
    'She ran'
    """

    groups: tuple[tuple[Any, ...], ...]
    field: Field
    applies_to: ClassVar[str] = "matching"

    def __init__(self, categories: Mapping[Any, Any] | Iterable[Iterable[Any]], field: Field = None) -> None:
        groups: Iterable[Any] = categories
        if isinstance(categories, Mapping):
            by_name: dict[Any, list[Any]] = {}
            for key, value in categories.items():
                name, members = (value, [key]) if isinstance(value, str | int) else (key, listed(value, repr(key)))
                by_name.setdefault(name, []).extend(members)
            groups = by_name.values()
        distinct = tuple(tuple(dict.fromkeys(listed(group, "A category"))) for group in groups)
        if all(len(group) < 2 for group in distinct):
            raise RuleError('No category has two members to swap. Give groups, such as [["he", "she"]].')
        vars(self).update(groups=distinct, field=field)

    @cached_property
    def _places(self) -> dict[Any, tuple[tuple[Any, ...], int]]:
        """Each member's group and place in it, under every spelling, so that the text "1" finds the number 1."""
        members = [(member, (group, n)) for group in self.groups if len(group) > 1 for n, member in enumerate(group)]
        loosely = {_caseless(key): home for member, home in members for key in spellings(member)}
        return loosely | {_caseless(member): home for member, home in members}

    @cached_property
    def _terms(self) -> list[str]:
        """The members that a text may hold, other than single words."""
        return [key for key in self._places if isinstance(key, str) and key and not WORD.fullmatch(key)]

    def _other(self, member: Any, rng: np.random.Generator) -> Any:
        group, place = self._places[_caseless(member)]
        return group[(place + pick(range(1, len(group)), rng)) % len(group)]

    def _spans(self, text: str) -> list[tuple[int, int]]:
        """Return where the members stand in a text. Of two that overlap, the first and then the longer counts."""
        folded = "".join(letter.casefold()[0] for letter in text) if self._terms else text
        found = [word.span() for word in WORD.finditer(text) if word.group().casefold() in self._places]
        found += [(start, start + len(term)) for term in self._terms for start in find_whole(term, folded)]
        spans: list[tuple[int, int]] = []
        for start, end in sorted(found, key=lambda span: (span[0], -span[1])):
            if (not spans or start >= spans[-1][1]) and text[start:end].casefold() in self._places:
                spans.append((start, end))
        return spans

    def _edited(self, value: Any, rng: np.random.Generator) -> Any:
        if (members := _members(value)) is not None:
            places = [place for place, member in enumerate(members) if _caseless(member) in self._places]
            if not places:
                return _DECLINED
            place = pick(places, rng)
            members[place] = like(members[place], self._other(members[place], rng))
            return rebuilt(value, members)
        if _caseless(single := plain(value)) in self._places:
            return like(value, self._other(single, rng))
        spans = self._spans(value) if isinstance(value, str) else []
        if not spans:
            return _DECLINED
        start, end = pick(spans, rng)
        new = str(self._other(value[start:end], rng))
        new = new.capitalize() if value[start:end].istitle() and new.islower() else new
        return value[:start] + new + value[end:]


def _caseless(member: Any) -> Any:
    return member.casefold() if isinstance(member, str) else member


@dataclass(frozen=True)
class Perturb(FieldEdit):
    """Add Gaussian noise of standard deviation ``scale`` to a number or an array. Reaches matching rows.

    Whole numbers stay whole. A result that leaves the rule's concept is dropped, as any counterfactual is.

    Args:
        scale: The standard deviation, in the field's own units.
        field: The field that holds the number or array. Without one, the whole record gets noise.

    >>> Perturb(5, "age")({"age": 40}, np.random.default_rng(0))
    {'age': 41}
    """

    scale: float
    field: Field = None
    applies_to: ClassVar[str] = "matching"

    def __post_init__(self) -> None:
        if np.ndim(self.scale) or not 0 < self.scale < np.inf:
            raise RuleError(f"The scale of the noise is {self.scale}. Give one positive number.")

    def _edited(self, value: Any, rng: np.random.Generator) -> Any:
        if value is None or type(value).__name__ == "NAType" or (isinstance(value, str) and not value.strip()):
            return _DECLINED
        old = np.asarray(
            number_of(value) if isinstance(value, str) else value.cpu() if hasattr(value, "cpu") else value
        )
        new = _moved(old, rng.normal(0.0, self.scale, old.shape))
        if hasattr(value, "new_tensor"):
            return value.new_tensor(new)
        return new[()] if hasattr(value, "dtype") else new.tolist()

    def of_batch(self, columns: Columns, draws: Draws) -> dict[Any, Column] | None:
        """Return the field's new values. Noise on whole rows of an array has the key ``...``, and their shape."""
        if self.field is None and isinstance(table := columns.table, np.ndarray) and table.dtype.kind in "fiu":
            seeds = (draws.uniform() * 2**53).astype(np.uint64)[:, None]
            noise = Draws.of_rows(seeds + np.arange(table[:1].size, dtype=np.uint64), 0).normal()
            return {...: _moved(table, self.scale * noise.reshape(table.shape))}
        old = columns.column(self.field)
        if old is None or not holds_numbers(old):
            return None
        return {self.field: _moved(old, self.scale * draws.normal())}


def _moved(old: Column, noise: Column) -> Column:
    new = old + noise
    if old.dtype.kind in "iu":
        new = np.clip(np.rint(new), np.iinfo(old.dtype).min, np.iinfo(old.dtype).max)
    return np.asarray(new, dtype=old.dtype)


def is_built_in(generator: object) -> bool:
    """Return whether a generator is known not to write into the record that it is given."""
    return type(generator).__module__.startswith("lightning_dfdl.rules.")
