"""The five-door test on many random sheets and tables. One in ``export_every`` also goes through an ONNX file."""

import contextlib
import os
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.ledger import Ledger
from lightning_dfdl.tasks import recipe
from tests.doors.doors import disagreements

AT_ONCE = 250


@contextlib.contextmanager
def elsewhere() -> Iterator[None]:
    before = Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir(before)


def tried(first: int, export_every: int) -> list[dict[str, object]]:
    with elsewhere():
        each = ((seed, disagreements(seed, seed % export_every == 0)) for seed in range(first, first + AT_ONCE))  # type: ignore[no-untyped-call]
        return [{"seed": seed, "door": door, "words": words} for seed, found in each for door, words in found.items()]


def main(sheets: int = 10_000, export_every: int = 250) -> None:
    warnings.simplefilter("ignore")
    ledger = Ledger("five_doors")
    found = [
        row
        for first in range(0, sheets, AT_ONCE)
        for row in ledger.once(partial(tried, first, export_every), first=first)
    ]
    print(*(row["words"] for row in found[:5]), f"{len(found)} disagreements in {sheets:,} sheets", sep="\n\n")
    raise SystemExit(bool(found))


if __name__ == "__main__":
    recipe.run(main)
