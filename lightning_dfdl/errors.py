"""The package's exceptions, warnings and logger. Every message names the cause and the remedy."""

import difflib
import importlib
import logging
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType

log = logging.getLogger("lightning.pytorch.dfdl")  # under Lightning's, whose handler prints it


class DFDLError(Exception):
    """A mistake in what the user supplied. Commands print it without a traceback and exit with status 2."""


class RuleError(DFDLError, ValueError):
    """A rule, or a set of rules, cannot be used as written."""


class ClauseError(DFDLError, ValueError):
    """A clause, or a set of clauses, cannot be used as written."""


class SetupError(DFDLError, ValueError):
    """An argument is out of range, or the model, data and trainer do not fit together."""


class DataError(DFDLError, ValueError):
    """A file or a data set is missing, malformed, or from a newer version."""


class MissingColumnError(DataError):
    """A table lacks a column. ``columns`` are those that it has."""

    columns: Sequence[str] = ()


class MissingExtraError(DFDLError, ImportError):
    """An optional dependency is not installed."""


class DFDLWarning(UserWarning):
    """The run goes on, but probably not as the user meant."""


def suggest(name: object, known: Iterable[object]) -> str:
    """Return a sentence that offers the known name nearest to ``name``, or lists some when none is near.

    >>> suggest("spma", ["ham", "spam"])
    "Did you mean 'spam'?"
    """
    names = [str(item) for item in known]
    by_folded = {item.casefold(): item for item in names}
    nearest = difflib.get_close_matches(str(name).casefold(), by_folded, n=1)
    if nearest:
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    shown = ", ".join(map(repr, names[:12])) or "none"
    return f"Choose from: {shown}{', ...' if len(names) > 12 else '.'}"


def suggester(known: Iterable[object], searches: int = 50) -> Callable[[str], str]:
    """Return ``suggest`` for a file that may be wrong in every row: it searches for the first few names alone."""
    names, said = list(known), dict[str, str]()

    def nearest(name: str) -> str:
        if name not in said and len(said) < searches:
            said[name] = suggest(name, names)
        return said.get(name, "Check its spelling.")

    return nearest


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f'{error.name} is not installed. In a clone of lightning-dfdl, run: pip install ".[{extra}]"'
        ) from error


def described(error: Exception) -> str:
    """Return an error's message for a warning, with its kind unless it is one of ours."""
    return str(error) if isinstance(error, DFDLError) else f"{type(error).__name__}: {error}"
