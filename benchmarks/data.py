"""Where the benchmarks find their data."""

import os
from pathlib import Path

from lightning_dfdl.errors import DataError

DATA = Path(os.environ.get("DFDL_DATA", Path(__file__).parents[2] / "shared" / "data"))


def data_folder(*needed: str) -> Path:
    """Return the folder that DFDL_DATA names, once it is known to hold these."""
    for name in needed:
        if not (DATA / name).is_dir():
            raise DataError(f"{DATA} has no {name} folder. Set DFDL_DATA as docs/benchmarks.md describes.")
    return DATA
