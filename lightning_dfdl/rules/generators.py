"""Built-in counterfactual generators.

A generator is ``fn(record, rng)``, and returns a new record or ``None`` to decline. Its ``applies_to`` attribute is the
default of the rules that use it. The built-in ones leave the record that they are given as it is.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import numpy as np
import regex

from lightning_dfdl.errors import RuleError
from lightning_dfdl.rules._records import Field, copied, read_field, rebuilt, same, with_field
from lightning_dfdl.rules.matchers import WORD, listed, listed_texts, text_of

T = TypeVar("T")
_TOKEN = regex.compile(r"\S+")


def pick(choices: "Sequence[T] | np.ndarray[Any, Any]", rng: np.random.Generator) -> T:
    """Draw one item uniformly, several times faster than ``rng.choice``."""
    return choices[int(rng.random() * len(choices))]


def _members(value: Any) -> list[Any] | None:
    """Return the items of a field that holds a list, in a stable order, and ``None`` for a single value."""
    plain = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(plain, set | frozenset):
        return sorted(plain, key=repr)
    return list(plain) if isinstance(plain, list | tuple) else None


@dataclass(frozen=True, init=False)
class InsertWord:
    """Insert one of these words at a random gap of a text, or of a list of tokens or codes. Reaches every row.

    With ``within=n`` at most n words come before it, which keeps it clear of a tokenizer's truncation.
    """

    words: tuple[str, ...]
    field: Field
    within: int | None
    applies_to: ClassVar[str] = "all"

    def __init__(self, words: str | Iterable[str], field: Field = None, *, within: int | None = None) -> None:
        if within is not None and within < 0:
            raise RuleError(f"within is {within}. Give a number of words, 0 or more.")
        vars(self).update(words=listed_texts(words, "The list of words to insert"), field=field, within=within)

    def __call__(self, record: Any, rng: np.random.Generator) -> Any:
        value, word = read_field(record, self.field), pick(self.words, rng)
        last = None if self.within is None else self.within + 1
        if (members := _members(value)) is not None:
            members.insert(pick(range(len(members) + 1)[:last], rng), word)
            return with_field(record, self.field, rebuilt(value, members))
        text = "" if value is None or value != value else text_of(value)
        gap = pick([0, *(token.end() for token in _TOKEN.finditer(text))][:last], rng)
        edited = f"{text[:gap]} {word}{text[gap:]}" if gap else f"{word} {text}" if text else word
        return with_field(record, self.field, edited)


@dataclass(frozen=True, init=False)
class SetField:
    """Set a field to ``value``, or to one of ``choices`` other than its own. Reaches every row.

    Text becomes a number, a truth value or a list where the field holds one, since rule files hold only text. One
    number fills a series of numbers, which keeps its shape.
    """

    field: Field
    choices: tuple[Any, ...]
    applies_to: ClassVar[str] = "all"

    def __init__(self, field: Field, value: Any = None, *, choices: Iterable[Any] | None = None) -> None:
        if (value is None) == (choices is None):
            raise RuleError("SetField takes either a value or choices=[...]. Give exactly one of them.")
        vars(self).update(field=field, choices=(value,) if choices is None else listed(choices, "choices"))

    def __call__(self, record: Any, rng: np.random.Generator) -> Any:
        old, place = read_field(record, self.field), pick(range(len(self.choices)), rng)
        new = _like(old, self.choices[place])
        if len(self.choices) > 1 and same(new, old):
            new = _like(old, self.choices[place - pick(range(1, len(self.choices)), rng)])
        return with_field(record, self.field, new)


def _is_series(value: Any) -> bool:
    """Return whether a field holds several numbers."""
    if getattr(value, "ndim", 0):
        return "int" in str(value.dtype) or "float" in str(value.dtype)
    return isinstance(value, list | tuple) and bool(value) and all(type(item) in (int, float) for item in value)


def _like(old: Any, new: Any) -> Any:
    if isinstance(new, str | int | float) and _is_series(old):
        if isinstance(old, list | tuple):
            return rebuilt(old, [_like(item, new) for item in old])
        filled = copied(old)
        filled[...] = float(new)
        return filled
    if isinstance(new, str):
        plain = old.tolist() if hasattr(old, "tolist") else old
        if isinstance(plain, bool):
            new = new.casefold() in ("true", "yes", "1")
        elif isinstance(plain, int | float) and plain == plain:
            new = int(new) if isinstance(plain, int) and new.lstrip("+-").isdecimal() else float(new)
        elif isinstance(plain, list | tuple | set):
            return rebuilt(old, [new])
    return old.new_tensor(new) if hasattr(old, "new_tensor") and not hasattr(new, "new_tensor") else new


class DrawFrom:
    """Replace the record with one from a pool, such as states from a simulator. Reaches every row.

    The pool is not copied, so it may be large, and may grow during training.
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
        return table.to_dict("records") if table.ndim == 2 else table.tolist()
    return table if hasattr(table, "__getitem__") else list(table)


@dataclass(frozen=True, init=False)
class SwapWithin:
    """Swap one code, or one word of a text, for another of its category. Reaches matching rows.

    ``categories`` is a list of groups, a mapping of names to groups, or a mapping of each member to its category.
    It declines a record that holds no member of a group of two or more.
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
    def _homes(self) -> dict[Any, tuple[tuple[Any, ...], int]]:
        return {
            _caseless(member): (group, place)
            for group in self.groups
            if len(group) > 1
            for place, member in enumerate(group)
        }

    @cached_property
    def _phrases(self) -> Any:
        phrases = [key for key in self._homes if isinstance(key, str) and not WORD.fullmatch(key)]
        longest_first = [regex.escape(key) + r"(?!\w)" for key in sorted(phrases, key=len, reverse=True)]
        return regex.compile(r"(?<!\w)(?:" + "|".join([*longest_first, r"\w+"]) + ")", regex.IGNORECASE)

    def _other(self, member: Any, rng: np.random.Generator) -> Any:
        group, place = self._homes[_caseless(member)]
        return group[(place + pick(range(1, len(group)), rng)) % len(group)]

    def __call__(self, record: Any, rng: np.random.Generator) -> Any:
        value = read_field(record, self.field)
        if (members := _members(value)) is not None:
            places = [place for place, member in enumerate(members) if _caseless(member) in self._homes]
            if not places:
                return None
            place = pick(places, rng)
            members[place] = self._other(members[place], rng)
            return with_field(record, self.field, rebuilt(value, members))
        single = value.item() if hasattr(value, "item") else value
        if _caseless(single) in self._homes:
            return with_field(record, self.field, _like(value, self._other(single, rng)))
        words = self._phrases.finditer(value) if isinstance(value, str) else ()
        found = [word for word in words if _caseless(word.group()) in self._homes]
        if not found:
            return None
        word = pick(found, rng)
        new = str(self._other(word.group(), rng))
        new = new.capitalize() if word.group().istitle() and new.islower() else new
        return with_field(record, self.field, value[: word.start()] + new + value[word.end() :])


def _caseless(member: Any) -> Any:
    return member.casefold() if isinstance(member, str) else member


@dataclass(frozen=True)
class Perturb:
    """Add Gaussian noise of standard deviation ``scale`` to a number or an array. Reaches matching rows.

    Whole numbers stay whole. A result that leaves the rule's concept is dropped, as any counterfactual is.
    """

    scale: float
    field: Field = None
    applies_to: ClassVar[str] = "matching"

    def __post_init__(self) -> None:
        if np.ndim(self.scale) or not 0 < self.scale < np.inf:
            raise RuleError(f"The scale of the noise is {self.scale}. Give one positive number.")

    def __call__(self, record: Any, rng: np.random.Generator) -> Any:
        value = read_field(record, self.field)
        if value is None or (isinstance(value, str) and not value.strip()):
            return None
        old = np.asarray(float(value) if isinstance(value, str) else value)
        new = old + rng.normal(0.0, self.scale, old.shape)
        if old.dtype.kind in "iu":
            new = np.clip(np.rint(new), np.iinfo(old.dtype).min, np.iinfo(old.dtype).max)
        new = np.asarray(new, dtype=old.dtype)
        if hasattr(value, "new_tensor"):
            return with_field(record, self.field, value.new_tensor(new))
        return with_field(record, self.field, new[()] if hasattr(value, "dtype") else new.tolist())


def is_built_in(generator: object) -> bool:
    """Return whether a generator is known not to write into the record that it is given."""
    return type(generator).__module__ == __name__
