"""Running one search on several ranks: each runs the loop, and rank 0 decides."""

from collections.abc import Callable
from typing import Any, TypeVar

from lightning_dfdl.errors import SetupError

T = TypeVar("T")


class Ranks:
    """Starts the other ranks before the first trial, since they must already agree on its values."""

    def __init__(self, trainer: Any) -> None:
        self._strategy = strategy = trainer.strategy
        launcher = strategy.launcher
        if launcher is not None and hasattr(launcher, "_start_method"):
            raise SetupError(
                "A search cannot prune or read trials that train in spawned processes. "
                "Use strategy='ddp' from a script, or one device."
            )
        if launcher is not None:
            launcher.launch(strategy.setup_environment, trainer=trainer)
        self.first: bool = trainer.is_global_zero

    def agreed(self, decide: Callable[[], T]) -> T:
        """Return on every rank what ``decide`` returns on rank 0. If it raises, every rank does."""
        try:
            answer = decide() if self.first else None
        except Exception as error:
            self._strategy.broadcast((None, f"{type(error).__name__}: {error}"))
            raise
        shared: T
        shared, failure = self._strategy.broadcast((answer, None))
        if failure is not None:
            raise SetupError(f"The search stopped on rank 0. {failure}")
        return shared
