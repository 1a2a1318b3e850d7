"""Timing several ways to do one thing, in turns, so that a change in the machine's load hits them alike."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path

import pandas as pd

from lightning_dfdl._files import write_text
from lightning_dfdl.reporting.terminal import print_table


def compare(ways: Mapping[str, Callable[[], object]], repeats: int, out: Path, title: str) -> None:
    """Print each way's median seconds, and its time over the first way's: the median and the range over the turns."""
    turns = []
    for _ in range(repeats):
        seconds = {}
        for name, way in ways.items():
            began = time.perf_counter()
            own = way()  # a way that leaves its start-up out returns its own seconds
            seconds[name] = own if isinstance(own, float) else time.perf_counter() - began
        turns.append(seconds)
    times = pd.DataFrame(turns)
    write_text(out, times.to_csv(index=False))
    ratios = times.div(times.iloc[:, 0], axis=0)
    table = {"seconds": times.median(), "times the first": ratios.median(), "least": ratios.min(), "most": ratios.max()}
    print_table(pd.DataFrame(table).reset_index(names="way"), title)
