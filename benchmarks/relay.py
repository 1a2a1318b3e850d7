"""Timing several trainers step by step in turn, so that a machine's drifting speed hits all of them alike."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import lightning as L
import pandas as pd
from scipy import stats

WARM_UP = 2
_PATIENCE = 600  # seconds, after which another trainer must have failed


class _Leg(L.Callback):
    def __init__(self, own: threading.Semaphore, following: threading.Semaphore) -> None:
        self.own, self.following = own, following
        self.milliseconds: list[float] = []
        self._began = 0.0

    def wait(self) -> None:
        if not self.own.acquire(timeout=_PATIENCE):
            raise TimeoutError("The turn never came.")
        self._began = time.thread_time()

    def on_train_batch_end(self, *args: Any) -> None:
        self.milliseconds.append(1000 * (time.thread_time() - self._began))
        self.following.release()
        self.wait()


def step_times(fits: Mapping[str, Callable[[L.Callback], None]]) -> pd.DataFrame:
    """Return each step's CPU milliseconds, with its loading. Each fit gets a callback, and takes as many steps."""
    turns = [threading.Semaphore(place == 0) for place in range(len(fits))]
    legs = {name: _Leg(turns[place], turns[(place + 1) % len(fits)]) for place, name in enumerate(fits)}

    def run(name: str) -> None:
        legs[name].wait()
        try:
            fits[name](legs[name])
        finally:
            legs[name].following.release()

    with ThreadPoolExecutor(len(fits)) as pool:
        list(pool.map(run, fits))
    return pd.DataFrame({name: leg.milliseconds[WARM_UP:] for name, leg in legs.items()})


def quartiles(values: Any) -> str:
    """Return the median, and the range of the middle half."""
    low, middle, high = values.quantile([0.25, 0.5, 0.75])
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def median_and_interval(values: Any) -> str:
    """Return the median with its 95% confidence interval, from order statistics."""
    low, high = stats.quantile_test(values, q=values.median()).confidence_interval(0.95)
    return f"{values.median():.3f} ({low:.3f} to {high:.3f})"
