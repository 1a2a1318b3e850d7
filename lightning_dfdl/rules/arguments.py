"""Arguments that may be one value or several."""

from collections.abc import Iterable
from typing import Any

from lightning_dfdl.errors import RuleError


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
