"""The files of a run in progress: appended row by row, and taken up again only by the same run."""

import codecs
import errno
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from lightning_dfdl.errors import DataError
from lightning_dfdl.smoothing import file_format
from lightning_dfdl.smoothing.procedure import Row
from lightning_dfdl.smoothing.scores import Output

REMEDY = "Choose another path for out, or delete the file to start again."


def path_for(out: Path, name: Output) -> Path:
    """Return ``out``, or ``run.NAME.tsv`` for one of a dict of outputs."""
    return out if name is None else out.with_name(f"{out.stem}.{quote(name, safe='+,=')}{out.suffix}")


class Journal:
    """One output's file, locked against other runs. Opening it changes no row; :meth:`begin` does the mending.

    Attributes:
        header: What the file says of its run. It is empty where the file holds no row.
        rows: The finished rows.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.header: dict[str, str] = {}
        self.rows: list[Row] = []
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b", buffering=0)
        except OSError as error:
            raise DataError(f"Cannot write {path}: {error.strerror or error}. Choose another path.") from error
        try:
            _lock(self._file, path)
            self._file.seek(0)
            self._read(self._file.read())
        except BaseException:
            self.close()
            raise

    def _read(self, data: bytes) -> None:
        self._intact, mark = data[: data.rfind(b"\n") + 1], file_format.MARK.encode()
        if not mark.startswith(data.removeprefix(codecs.BOM_UTF8)[: len(mark)]):
            raise DataError(f"{self.path} exists, and is not a file as certify writes them. {REMEDY}")
        if len(data.splitlines()) <= 2:  # empty, or killed before the first row
            return
        stored = file_format.parse(
            self._intact.decode(errors="replace") or data.decode(errors="replace"), str(self.path)
        )
        if stored.rows and self._intact.splitlines()[1:2] != ["\t".join(Row._fields).encode()]:
            raise DataError(f"Cannot resume {self.path}: its columns were edited. {REMEDY}")
        self.header, self.rows = stored.header if stored.rows else {}, stored.rows

    def begin(self, header: Mapping[str, str]) -> None:
        """Drop a half-written last row, or start a new file."""
        self._file.truncate(len(self._intact) if self.rows else 0)
        if not self.rows:
            self._write(file_format.format_header(header))

    def append(self, row: Row) -> None:
        """Add one row. It survives the death of the process."""
        self._write(file_format.format_row(row))

    def _write(self, text: str) -> None:
        try:
            data = text.encode()
            while data:
                data = data[os.write(self._file.fileno(), data) :]
        except OSError as error:
            raise DataError(
                f"Cannot write {self.path}: {error.strerror}. Mend that, and run again to resume."
            ) from error

    def close(self) -> None:
        """Release the file."""
        self._file.close()


def _lock(file: BinaryIO, path: Path) -> None:
    if sys.platform == "win32":
        return
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):  # other errors mean a file system without locks
            raise DataError(f"Another run is writing {path}. Wait for it, or choose another path.") from error
