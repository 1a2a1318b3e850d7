"""The files of a run in progress: appended row by row, and taken up again only by the same run."""

import codecs
import itertools
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock, Timeout

from lightning_dfdl._files import replacing
from lightning_dfdl.errors import DataError, DFDLWarning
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
        rows: The finished rows, unless the file is :attr:`outdated`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.header: dict[str, str] = {}
        self.rows: list[Row] = []
        with ExitStack() as held:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                self._file = held.enter_context(path.open("a+b", buffering=0))
                with suppress(NotImplementedError):  # a file system without locks
                    held.enter_context(_locked(path))
            except Timeout as error:
                raise DataError(f"Another run is writing {path}. Wait for it, or choose another path.") from error
            except OSError as error:
                raise DataError(f"Cannot write {path}: {error.strerror or error}. Choose another path.") from error
            self._file.seek(0)
            self._read(self._file.read())
            self._held = held.pop_all()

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
        self.header = stored.header if stored.rows else {}
        self.rows = [] if self.outdated else stored.rows

    @property
    def outdated(self) -> bool:
        """Whether its rows were counted under unknown precision switches, and so may be another classifier's."""
        return bool(self.header) and "switches" not in self.header

    def _set_aside(self) -> None:
        names = (self.path.with_name(f"{self.path.name}.old{number or ''}") for number in itertools.count())
        with replacing(kept := next(name for name in names if not name.exists())) as scratch:
            scratch.write_bytes(self.path.read_bytes())
        warnings.warn(
            f"{self.path} does not record torch's precision switches, such as TF32, so its rows may speak of another "
            f"classifier. They are counted again. Certificates.read opens the former ones, in {kept}.",
            DFDLWarning,
            stacklevel=2,
        )

    def begin(self, header: Mapping[str, str]) -> None:
        """Drop a half-written last row, or start a new file."""
        if self.outdated:
            self._set_aside()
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
        self._held.close()


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    real = path.resolve()
    with FileLock(lock_file := real.with_name(f".{real.name}.lock"), timeout=0):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows deletes no open file, and there filelock does it afterwards
                lock_file.unlink()
