"""What built-in matchers and generators have in common: lists of values, and forms that restate ``__call__``."""

from collections.abc import Iterable
from typing import Any, ClassVar

from lightning_dfdl.errors import RuleError
from lightning_dfdl.rules.records import Field


class Declarative:
    """A callable on records whose other methods say the same in other forms, or return ``None`` where they cannot."""

    _restatements: ClassVar[tuple[str, ...]] = ("of_batch", "fields_read")

    def __init_subclass__(cls, **options: Any) -> None:
        """A subclass with a ``__call__`` of its own means something else, so it inherits none of the other forms."""
        super().__init_subclass__(**options)

        def distance(name: str) -> int:
            return next((n for n, base in enumerate(cls.__mro__) if name in vars(base)), len(cls.__mro__))

        for name in cls._restatements:
            if distance("__call__") < distance(name):
                setattr(cls, name, _unknown)

    def fields_read(self) -> tuple[Field, ...] | None:
        """Return the fields that it reads or edits, each once, or ``None`` if they are not known."""
        return None


def _unknown(*_: Any) -> None:
    return None


def fields_of(piece: object) -> tuple[Field, ...] | None:
    """Return the fields that a matcher reads, or that a generator reads or edits.

    Args:
        piece: A rule's ``when`` or ``counterfactual``.

    Returns:
        Each field once, where the field ``None`` is the record itself. ``None`` if it is, or holds, a plain function.

    >>> from lightning_dfdl.rules import Compare, Missing
    >>> fields_of(Compare("amount", ">", "savings") | Missing("savings")), fields_of(len)
    (('amount', 'savings'), None)
    """
    return piece.fields_read() if isinstance(piece, Declarative) else None


def fields_of_all(pieces: Iterable[object]) -> tuple[Field, ...] | None:
    """Return the fields of several matchers or generators, or ``None`` if those of any are not known."""
    found = [fields_of(piece) for piece in pieces]
    return None if None in found else tuple(dict.fromkeys(field for fields in found for field in fields or ()))


def listed(values: Any, what: str) -> tuple[Any, ...]:
    """Return one value or several as a tuple whose order is the same in every process."""
    if type(values) is list and values:
        return tuple(values)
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
