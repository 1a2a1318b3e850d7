"""Rank 0's record of a run: the rows so far, their files, and the progress display."""

import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

from lightning_dfdl.errors import SetupError
from lightning_dfdl.reporting.terminal import progress_bar
from lightning_dfdl.smoothing.journal import Journal
from lightning_dfdl.smoothing.procedure import Row
from lightning_dfdl.smoothing.scores import Output

LOG_SECONDS = 30.0


class Ledger(ExitStack):
    """Collects rows. Leaving it as a context manager closes the files and the display."""

    def __init__(self, examples: int) -> None:
        super().__init__()
        self.examples = examples
        self.rows: dict[Output, dict[int, Row]] = {}
        self._journals: dict[Output, Journal] = {}

    def open(self, paths: Mapping[Output, Path]) -> dict[Output, Journal]:
        """Lock a file for each output, and take up the rows that it holds."""
        for name, path in paths.items():
            journal = self._journals[name] = Journal(path)
            self.callback(journal.close)
            self.rows[name] = {row.idx: row for row in journal.rows}
        return self._journals

    def start(self, *, progress: bool) -> list[int]:
        """Start the display, and return the examples that some output still lacks."""
        pending = [
            idx for idx in range(self.examples) if not self.rows or any(idx not in rows for rows in self.rows.values())
        ]
        self._resumed = self._done = self.examples - len(pending)
        self._began = self._logged = time.monotonic()
        self._bar = self.enter_context(progress_bar(enabled=progress))
        self._bar.speed_estimate_period = 24 * 3600.0  # one example can outlast the default half minute
        self._task = self._bar.add_task("Certifying", total=self.examples, completed=self._done)
        return pending

    def record(self, result: Mapping[Output, Row]) -> None:
        """Take one example's rows."""
        if self.rows and result.keys() != self.rows.keys():
            raise SetupError(f"The model's outputs changed from {list(self.rows)} to {list(result)}. Keep them fixed.")
        for name, row in result.items():
            rows = self.rows.setdefault(name, {})
            if row.idx not in rows:
                rows[row.idx] = row
                if self._journals:
                    self._journals[name].append(row)
        self._done += 1
        self._bar.advance(self._task)
        # A bar is drawn only on a terminal, and a cluster job's log is none.
        now = time.monotonic()
        if not (self._bar.disable or self._bar.console.is_terminal) and now - self._logged >= LOG_SECONDS:
            left = (now - self._began) / (self._done - self._resumed) * (self.examples - self._done)
            print(f"Certifying: {self._done}/{self.examples}, {timedelta(seconds=round(left))} left", file=sys.stderr)
            self._logged = now
