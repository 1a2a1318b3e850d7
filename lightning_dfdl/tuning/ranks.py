"""Running one search on several ranks: each runs the loop, and rank 0 decides."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

from lightning_dfdl._launching import group_exists
from lightning_dfdl._waiting import WaitingRoom
from lightning_dfdl.errors import SetupError

T = TypeVar("T")


class RankGroup:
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
        self._several = trainer.world_size > 1 and group_exists()
        self._room: WaitingRoom | None = None

    @contextmanager
    def waiting_freely(self) -> Iterator[None]:
        """Within this block rank 0 may take any time to decide, as it does while another worker's trial runs."""
        with WaitingRoom() if self._several else nullcontext() as self._room:
            yield

    def _share(self, value: Any) -> Any:
        if self._room is not None:
            self._room.wait()
        return self._strategy.broadcast(value)

    def agreed(self, decide: Callable[[], T]) -> T:
        """Return on every rank what ``decide`` returns on rank 0. If it raises, every rank does."""
        try:
            answer = decide() if self.first else None
        except Exception as error:
            self._share((None, f"{type(error).__name__}: {error}"))
            raise
        shared: T
        shared, failure = self._share((answer, None))
        if failure is not None:
            raise SetupError(f"The search stopped on rank 0. {failure}")
        return shared
