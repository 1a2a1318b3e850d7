"""Patches that stay for a whole run, and that a pickle or a copy leaves out.

A data module knows its trainer. So the trainer is pickled whenever a spawned worker gets ``collate_fn=self.collate``,
and whenever a checkpoint has the data module among its hyperparameters.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial, update_wrapper
from typing import Any

from lightning_dfdl.core.hooks import patched


class _Shadow(partial[Any]):
    __wrapped__: Callable[..., Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self.__wrapped__,)


def unshadowed(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a method as it was before any such patch."""
    return unshadowed(function.__wrapped__) if isinstance(function, _Shadow) else function


def shadowed(owner: object, name: str, function: Callable[..., Any]) -> AbstractContextManager[None]:
    """Stand in for a method of one instance, with its signature, for the length of a block."""
    return patched(owner, name, update_wrapper(_Shadow(function), getattr(owner, name), updated=()))
