"""Finished results of a long benchmark, one JSON line each under ``runs/``, so that it can be stopped and resumed."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd


class Ledger:
    """Runs each job once, and remembers the rows that it returned."""

    def __init__(self, name: str) -> None:
        self._path = Path("runs") / "benchmarks" / f"{name}.jsonl"
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.touch()

    def _entries(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._path.read_text().splitlines()]

    def once(self, job: Callable[[], list[dict[str, Any]]], **key: Any) -> list[dict[str, Any]]:
        """Return a job's rows, and run it only if none with this key has finished."""
        if all(entry["key"] != key for entry in self._entries()):
            line = json.dumps({"key": key, "rows": job()})
            with self._path.open("a") as file:
                file.write(line + "\n")
        return list(next(entry["rows"] for entry in self._entries() if entry["key"] == key))

    def frame(self) -> pd.DataFrame:
        """Return every row, with its job's key."""
        return pd.DataFrame([{**row, **entry["key"]} for entry in self._entries() for row in entry["rows"]])
