"""Declarative input concepts. Each is a callable on a record, and they combine with ``&``, ``|`` and ``~``.

``field`` names a key, index or attribute of the record; ``None`` means the record itself. A field that holds a list
matches when any item does, and a missing value (``None`` or NaN) never matches.
"""

import math
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
import regex

from lightning_dfdl.errors import RuleError
from lightning_dfdl.rules._patterns import compile_pattern, search_in_time
from lightning_dfdl.rules._records import Field, items, read_field

Predicate = Callable[[Any], Any]
WORD = regex.compile(r"\w+")
MISSING_NUMBERS = {"", "na", "n/a", "nan", "null", "none"}


class Anchor(NamedTuple):
    """Something that can be looked up in a hash table: a word, a whole value or a prefix, in one field."""

    field: Field
    kind: Literal["word", "value", "prefix"]
    key: Hashable


class Matcher(ABC):
    """Base class of the declarative matchers. A subclass implements ``__call__``."""

    @abstractmethod
    def __call__(self, record: Any) -> bool:
        """Return whether the record belongs to the concept."""

    def _anchors(self) -> list[Anchor] | None:
        """Return anchors of which every matching record has one, or ``None`` if every record must be tried."""
        return None

    def __and__(self, other: Predicate) -> "Matcher":
        return _And((self, other))

    def __rand__(self, other: Predicate) -> "Matcher":
        return _And((other, self))

    def __or__(self, other: Predicate) -> "Matcher":
        return _Or((self, other))

    def __ror__(self, other: Predicate) -> "Matcher":
        return _Or((other, self))

    def __invert__(self) -> "Matcher":
        return _Not(self)

    def __bool__(self) -> bool:
        raise RuleError("Combine matchers with &, | and ~. Python's `and`, `or` and `not` would drop one of them.")


def anchors_of(when: Predicate) -> list[Anchor] | None:
    """Return a predicate's anchors. A user's subclass may match otherwise than its base, so it has none."""
    return when._anchors() if isinstance(when, Matcher) and type(when).__module__ == __name__ else None


@dataclass(frozen=True)
class _And(Matcher):
    parts: tuple[Predicate, ...]

    def __call__(self, record: Any) -> bool:
        return all(part(record) for part in self.parts)

    def _anchors(self) -> list[Anchor] | None:
        return next((found for found in map(anchors_of, self.parts) if found is not None), None)


@dataclass(frozen=True)
class _Or(Matcher):
    parts: tuple[Predicate, ...]

    def __call__(self, record: Any) -> bool:
        return any(part(record) for part in self.parts)

    def _anchors(self) -> list[Anchor] | None:
        found = [anchors_of(part) for part in self.parts]
        return None if None in found else [anchor for anchors in found for anchor in anchors or ()]


@dataclass(frozen=True)
class _Not(Matcher):
    part: Predicate

    def __call__(self, record: Any) -> bool:
        return not self.part(record)


def listed(values: Any, what: str) -> tuple[Any, ...]:
    """Return one value or several as a tuple whose order is the same in every process."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    if isinstance(values, set | frozenset):
        values = sorted(values, key=repr)
    result = tuple(values) if isinstance(values, Iterable) and not isinstance(values, str) else (values,)
    if not result:
        raise RuleError(f"{what} is empty. Give at least one value.")
    return result


def listed_texts(values: Any, what: str) -> tuple[str, ...]:
    """Like ``listed``, for values that must be text and not blank."""
    result = listed(values, what)
    for value in result:
        if not isinstance(value, str) or not value.strip():
            raise RuleError(f"{what} holds {value!r}. Each entry must be text, and not blank.")
    return result


def text_of(item: Any) -> str:
    """Return an item as text. A whole number is a code; any other value means that the wrong field is read."""
    if isinstance(item, str):
        return item
    if isinstance(item, int):
        return str(item)
    raise RuleError(f"Expected text and got {item!r}. Read codes as text, or pass the raw rows as records=.")


@lru_cache(maxsize=16)
def folded_words(text: str) -> tuple[str, frozenset[str]]:
    """Return a text without its letter case, and its words. Cached, since many rules read one text in turn."""
    folded = unicodedata.normalize("NFC", text.casefold())
    return folded, frozenset(WORD.findall(folded))


@dataclass(frozen=True, init=False)
class Contains(Matcher):
    """The text holds one of these words or phrases, whole and in any letter case.

    >>> Contains(["prize", "free gift"])("A FREE  gift!"), Contains("prize")("surprized")
    (True, False)
    """

    words: tuple[str, ...]
    field: Field

    def __init__(self, words: str | Iterable[str], field: Field = None) -> None:
        vars(self).update(words=listed_texts(words, "The word list"), field=field)

    @cached_property
    def _terms(self) -> tuple[frozenset[str], dict[str, Any]]:
        """Single words, and the phrases by their longest word. Searching a text for every phrase is far slower."""
        terms = {folded_words(word.strip())[0] for word in self.words}
        simple = frozenset(term for term in terms if WORD.fullmatch(term))
        phrases: dict[str, list[str]] = {}
        for term in sorted(terms - simple):
            phrases.setdefault(max(WORD.findall(term), key=len, default=""), []).append(
                (r"(?<!\w)" if WORD.match(term[0]) else "")
                + r"\s+".join(map(regex.escape, term.split()))
                + (r"(?!\w)" if WORD.match(term[-1]) else "")
            )
        return simple, {word: regex.compile("|".join(patterns)) for word, patterns in phrases.items()}

    def __call__(self, record: Any) -> bool:
        simple, phrases = self._terms
        for item in items(read_field(record, self.field)):
            text, words = folded_words(text_of(item))
            if not simple.isdisjoint(words):
                return True
            if phrases and any(phrases[word].search(text) for word in phrases.keys() & {"", *words}):
                return True
        return False

    def _anchors(self) -> list[Anchor] | None:
        words = [folded_words(word)[1] for word in self.words]
        return [Anchor(self.field, "word", max(found, key=len)) for found in words] if all(words) else None


@dataclass(frozen=True)
class Regex(Matcher):
    """The pattern is found somewhere in the text. Start it with ``(?i)`` to ignore letter case.

    A search that takes over a second raises, so a pattern that backtracks without end cannot hang a run.
    """

    pattern: str
    field: Field = None

    def __post_init__(self) -> None:
        vars(self)["_compiled"] = compile_pattern(self.pattern)

    def __call__(self, record: Any) -> bool:
        compiled = vars(self)["_compiled"]
        return any(search_in_time(compiled, text_of(item)) for item in items(read_field(record, self.field)))


def _spellings(value: Any) -> set[Hashable]:
    """Return what a record may hold for ``value``. Text equals text exactly, and a number by its value."""
    spellings = {value, str(value), *(unicodedata.normalize(form, str(value)) for form in ("NFC", "NFD"))}
    if str(value).casefold() in ("true", "false"):
        return spellings | {str(value).casefold() == "true"}
    try:
        number = int(value) if str(value).lstrip("+-").isdecimal() else float(value)
    except (TypeError, ValueError):
        return spellings
    if isinstance(number, float) and abs(number) < 1e30 and not number.is_integer():
        spellings.add(float(np.float32(number)))
    return spellings | {number}


@dataclass(frozen=True, init=False)
class OneOf(Matcher):
    """The field equals one of these values. The text ``"250.00"`` equals the number 250, but not the text ``"250"``."""

    values: tuple[Any, ...]
    field: Field

    def __init__(self, values: Iterable[Any], field: Field = None) -> None:
        vars(self).update(values=listed(values, "The list of values"), field=field)

    @cached_property
    def _keys(self) -> frozenset[Hashable]:
        return frozenset().union(*map(_spellings, self.values))

    def __call__(self, record: Any) -> bool:
        return not self._keys.isdisjoint(items(read_field(record, self.field)))

    def _anchors(self) -> list[Anchor]:
        return [Anchor(self.field, "value", key) for key in self._keys]


class Equals(OneOf):
    """The field equals this value, in the sense of ``OneOf``."""

    def __init__(self, value: Any, field: Field = None) -> None:
        if isinstance(value, list | tuple | set | dict):
            raise RuleError(f"Equals takes one value and got {value!r}. Use OneOf for several.")
        super().__init__([value], field)


@dataclass(frozen=True, init=False)
class Prefix(Matcher):
    """The text starts with one of these prefixes, as a code starts with its category."""

    prefixes: tuple[str, ...]
    field: Field

    def __init__(self, prefixes: str | Iterable[str], field: Field = None) -> None:
        vars(self).update(prefixes=listed_texts(prefixes, "The list of prefixes"), field=field)

    def __call__(self, record: Any) -> bool:
        return any(text_of(item).startswith(self.prefixes) for item in items(read_field(record, self.field)))

    def _anchors(self) -> list[Anchor]:
        return [Anchor(self.field, "prefix", prefix) for prefix in self.prefixes]


@dataclass(frozen=True)
class Between(Matcher):
    """The number lies from ``low`` to ``high``, both included. ``include_high=False`` lets ranges tile a line."""

    low: float = -math.inf
    high: float = math.inf
    field: Field = None
    include_high: bool = True

    def __post_init__(self) -> None:
        if not self.low <= self.high:
            raise RuleError(f"The range from {self.low} to {self.high} is empty. Put the lower bound first.")

    @cached_property
    def _in_float32(self) -> list[float]:
        """The bounds as single precision holds them, so that a reading of 37.8 is not under 37.8."""
        return [float(np.float32(end)) if abs(end) < 1e38 else end for end in (self.low, self.high)]

    def __call__(self, record: Any) -> bool:
        value = read_field(record, self.field)
        single = hasattr(value, "dtype") and str(value.dtype).endswith("float32")
        low, high = self._in_float32 if single else (self.low, self.high)
        for item in items(value):
            number = _number(item) if isinstance(item, str) else item
            if low <= number < high or (self.include_high and number == high):
                return True
        return False


def _number(text: str) -> float:
    try:
        return math.nan if text.strip().casefold() in MISSING_NUMBERS else float(text)
    except ValueError:
        raise RuleError(f"Expected a number and got {text!r}. Correct the value, or leave it empty.") from None
