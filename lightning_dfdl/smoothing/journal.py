"""The files of a run in progress: appended row by row, and taken up again only by the same run."""

import codecs
import errno
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from lightning_dfdl.errors import DataError, SetupError
from lightning_dfdl.smoothing import file_format
from lightning_dfdl.smoothing.fingerprints import same_logits
from lightning_dfdl.smoothing.procedure import Row
from lightning_dfdl.smoothing.voting import Output

_DIFFERENCES = {
    "weights": "another model (its weights differ)",
    "probe": "another model (its logits differ)",
    "data": "another data set (its examples differ, as they do under random transforms)",
}


def path_for(out: Path, name: Output) -> Path:
    """Return ``out``, or ``run.NAME.tsv`` for one of a dict of outputs."""
    return out if name is None else out.with_name(f"{out.stem}.{quote(name, safe='+,=')}{out.suffix}")


class Journal:
    """One output's file, locked against other runs. Opening it changes no row; :meth:`begin` does the mending."""

    def __init__(self, path: Path, header: Mapping[str, str], tolerance: float) -> None:
        self.path, self._header = path, header
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b", buffering=0)
        except OSError as error:
            raise DataError(f"Cannot write {path}: {error.strerror or error}. Choose another path.") from error
        try:
            _lock(self._file, path)
            self._file.seek(0)
            data = self._file.read()
            self._intact = data[: data.rfind(b"\n") + 1]
            unborn = file_format.format_header(header).encode().startswith(data)  # empty, or killed in the header
            self.rows = [] if unborn else self._resume(tolerance)
        except BaseException:
            self.close()
            raise

    def _resume(self, tolerance: float) -> list[Row]:
        remedy = "Choose another path for out, or delete the file to start again."
        if not self._intact.removeprefix(codecs.BOM_UTF8).startswith(file_format.MARK.encode()):
            raise DataError(f"{self.path} exists, and is not a file as certify writes them. {remedy}")
        stored = file_format.parse(self._intact.decode(errors="replace"), str(self.path))
        if not stored.rows:  # nothing to lose: the run before failed on its first example
            return []
        differences = []
        for key, now in self._header.items():
            then = stored.header.get(key, "")
            if then != now and not (key == "probe" and same_logits(_floats(then), _floats(now), tolerance)):
                differences.append(_DIFFERENCES.get(key, f"{key}={then} (now {now})"))
        if differences:
            raise SetupError(f"Cannot resume {self.path}: it was made with {'; '.join(differences)}. {remedy}")
        if self._intact.splitlines()[1:2] != ["\t".join(Row._fields).encode()]:
            raise DataError(f"Cannot resume {self.path}: its columns were edited. {remedy}")
        if strays := [row.idx for row in stored.rows if not 0 <= row.idx < int(self._header["examples"])]:
            raise DataError(f"Cannot resume {self.path}: the data set has no example {strays[0]}. {remedy}")
        return stored.rows

    def begin(self) -> None:
        """Drop a half-written last row, or start a new file."""
        self._file.truncate(len(self._intact) if self.rows else 0)
        if not self.rows:
            self._write(file_format.format_header(self._header))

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


def _floats(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split("/")]
    except ValueError:
        return []


def _lock(file: BinaryIO, path: Path) -> None:
    if sys.platform == "win32":
        return
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):  # other errors mean a file system without locks
            raise DataError(f"Another run is writing {path}. Wait for it, or choose another path.") from error
