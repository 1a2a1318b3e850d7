"""Built-in counterfactual generators.

A generator is ``fn(record, rng)``, and returns a new record or ``None`` to decline. Its ``applies_to`` attribute is the
default of the rules that use it. The built-in ones leave the record that they are given as it is.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import regex

from lightning_dfdl.errors import RuleError
from lightning_dfdl.frames import CellError, Domain, Door, Field, Frame, Use
from lightning_dfdl.frames.cells import is_null, like, number_of, plain, text_of
from lightning_dfdl.frames.column import Bools, Cells, objects
from lightning_dfdl.frames.frame import Records, as_rows
from lightning_dfdl.frames.records import read_field, rebuilt, with_field
from lightning_dfdl.rules.arguments import listed, listed_texts
from lightning_dfdl.rules.draws import Draws
from lightning_dfdl.rules.matchers.base import cause_of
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


class Edit(NamedTuple):
    """Edited rows, and which of them were made and not declined."""

    frame: Frame
    made: Bools


Editor = Callable[[Frame, Draws], Edit]
Domains = Callable[[Field], Domain]


class BuiltIn(ABC):
    """A generator that edits the fields of many rows at once."""

    @property
    @abstractmethod
    def fields(self) -> tuple[Field, ...]:
        """The fields that it reads or edits."""

    @abstractmethod
    def editor(self, frame: Frame, domains: Domains) -> Editor:
        """Return the function that edits rows like this frame's, given the values that the data takes."""

    def _door(self) -> Door:
        return Door()

    def __call__(self, record: Any, rng: np.random.Generator) -> Any:
        """Return an edited copy of the record, or ``None`` to decline."""
        frame = Records([record], self._door())
        edited, made = self.editor(frame, frame.domain)(frame, Draws(rng.integers(2**63, size=1)))
        return edited.record(0) if made[0] else None


def is_built_in(generator: object) -> bool:
    """Return whether a generator edits frames. A subclass with a ``__call__`` of its own is a function."""
    return isinstance(generator, BuiltIn) and type(generator).__call__ in (BuiltIn.__call__, CellEdit.__call__)


class CellEdit(BuiltIn):
    """A generator that edits one field, cell by cell."""

    field: Field

    @property
    def fields(self) -> tuple[Field, ...]:
        return (self.field,)

    @abstractmethod
    def _edited(self, value: Any, rng: np.random.Generator) -> Any:
        """Return the field's new value, or ``_DECLINED``."""

    def __call__(self, record: Any, rng: np.random.Generator) -> Any:
        new = self._edited(read_field(record, self.field), rng)
        return None if new is _DECLINED else with_field(record, self.field, new)

    def editor(self, frame: Frame, domains: Domains) -> Editor:
        return self._edit

    def _edit(self, frame: Frame, draws: Draws) -> Edit:
        cells, made = list(frame.cells(self.field)), np.ones(len(frame), dtype=bool)
        for row, old in enumerate(cells):
            try:
                new = self._edited(old, draws.generator(row))
            except Exception as error:
                raise CellError(cause_of(error), row) from error
            cells[row], made[row] = (old, False) if new is _DECLINED else (new, True)
        return Edit(frame.edited({self.field: objects(cells)}), made)


@dataclass(frozen=True, init=False)
class InsertWord(CellEdit):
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
        text = "" if is_null(value) else text_of(plain(value))
        gap = pick([0, *(token.end() for token in _TOKEN.finditer(text))][:last], rng)
        return f"{text[:gap]} {word}{text[gap:]}" if gap else f"{word} {text}" if text else word


@dataclass(frozen=True, init=False)
class SetField(BuiltIn):
    """Set a field to ``value``, or to one of ``choices`` other than its own. Reaches every row.

    Text becomes a number, a truth value, a date or a list where the field holds one, since rule files hold only text.
    Where the field is empty, ``"70"`` becomes a number and a code such as ``"070"`` stays text. One number fills a
    series of numbers, which keeps its shape. A category takes the data's own spelling.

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

    @property
    def fields(self) -> tuple[Field, ...]:
        return (self.field,)

    def editor(self, frame: Frame, domains: Domains) -> Editor:
        return partial(self._edit, domains(self.field).cells_for(self.choices))

    def _edit(self, choices: Cells, frame: Frame, draws: Draws) -> Edit:
        new = other_than(frame, self.field, choices, draws)
        return Edit(frame.edited({self.field: new}), np.ones(len(frame), dtype=bool))


def other_than(frame: Frame, field: Field, choices: Cells, draws: Draws) -> Cells:
    """Draw one of the choices for each row: another than its own, where there are several."""
    if (count := len(choices)) == 1:
        return choices.repeat(len(frame))
    places, column = (draws.uniform() * count).astype(np.intp), frame.column(field)
    steps = 1 + (draws.uniform() * (count - 1)).astype(np.intp) if count > 2 else 1
    return choices[places - steps * column.equals(choices[places])]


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


@dataclass(frozen=True, init=False)
class SwapWithin(CellEdit):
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
        loosely = {_caseless(key): home for member, home in members for key in Use().keys_of_literal(member)}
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
class Perturb(CellEdit):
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

    def _edit(self, frame: Frame, draws: Draws) -> Edit:
        old = frame.cells(self.field)
        if old.dtype.kind not in "fiu":
            return super()._edit(frame, draws)
        noise = self.scale * draws.normal(old[0].size).reshape(old.shape)
        return Edit(frame.edited({self.field: _moved(old, noise)}), np.ones(len(frame), dtype=bool))


def _moved(old: Cells, noise: Cells) -> Cells:
    new = old + noise
    if old.dtype.kind in "iu":
        new = np.clip(np.rint(new), np.iinfo(old.dtype).min, np.iinfo(old.dtype).max)
    return np.asarray(new, dtype=old.dtype)
