"""Where the benchmarks find their data."""

import os
from pathlib import Path

from lightning_dfdl.errors import DataError


def data_folder(*needed: str) -> Path:
    """Return the folder that DFDL_DATA names, once it is known to hold these."""
    folder = Path(os.environ.get("DFDL_DATA", "../shared/data"))
    for name in needed:
        if not (folder / name).is_dir():
            raise DataError(f"{folder} has no {name} folder. Set DFDL_DATA as docs/benchmarks.md describes.")
    return folder
