"""CSV files as a database exports them, which may be too large to hold whole."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from lightning_dfdl._files import StrPath
from lightning_dfdl.errors import DataError, suggest


def read_chunks(path: StrPath, columns: Sequence[str], rows: int) -> Iterator[pd.DataFrame]:
    """Yield some columns, named in lower case, as text, so many rows at a time. The index counts rows from 0."""
    text: dict[str, Any] = {"dtype": str, "keep_default_na": False, "encoding_errors": "replace", "index_col": False}
    try:
        spelt = {name.strip().lower(): name for name in pd.read_csv(path, nrows=0, **text).columns}
        if missing := [name for name in columns if name not in spelt]:
            raise DataError(f"{path} has no column {missing[0]!r}. {suggest(missing[0], spelt)}")
        with pd.read_csv(path, usecols=[spelt[name] for name in columns], chunksize=rows, **text) as chunks:
            for chunk in chunks:
                yield chunk.rename(columns={spelt[name]: name for name in columns})
    except (OSError, EOFError, zlib.error, pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        raise DataError(f"Cannot read {path} as a table: {error}. Fetch it again.") from error
