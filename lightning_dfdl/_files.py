"""Reading users' files in any common encoding, replacing them atomically, and refusing those from the future."""

import codecs
import gzip
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lightning_dfdl.errors import DataError

StrPath = str | os.PathLike[str]


def read_bytes(path: StrPath, limit_mb: int | None = None) -> bytes:
    """Return a file's content, unpacked if its name ends in .gz, or say why it cannot be had."""
    place = Path(path).expanduser()
    try:
        with gzip.open(place) if place.suffix.lower() == ".gz" else place.open("rb") as file:
            data = file.read(-1 if limit_mb is None else limit_mb * 10**6 + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(f"{path} is not a whole gzip file: {error}. Fetch it again, or rename it.") from error
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    if limit_mb is not None and len(data) > limit_mb * 10**6:
        raise DataError(f"{path} is larger than the limit of {limit_mb} MB. Split it, or remove what is not needed.")
    return data


def _encodings(data: bytes) -> list[str]:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return ["utf-32"]
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return ["utf-16"]
    if b"\0" in data[:2]:
        return ["utf-16-be" if data[0] == 0 else "utf-16-le"]
    return ["utf-8-sig"] if data.startswith(codecs.BOM_UTF8) else ["utf-8", "cp1252"]


def read_text(path: StrPath, limit_mb: int | None = None) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, or else Windows' Western encoding."""
    data = read_bytes(path, limit_mb)
    for encoding in _encodings(data):
        with suppress(UnicodeDecodeError):
            if "\0" not in (text := data.decode(encoding)):
                return text
    raise DataError(f"{path} is not a text file. Save it as UTF-8 text.")


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path with the same suffix, which replaces ``path`` once the block succeeds."""
    final = Path(path).expanduser()
    scratch = final.with_name(f".{final.stem}.{os.getpid()}.partial{final.suffix}")
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        scratch.replace(final)
    except OSError as error:
        raise DataError(f"Cannot write {final}: {error.strerror or error}. Choose another path.") from error
    finally:
        if scratch.exists():
            scratch.unlink()


def write_text(path: StrPath, text: str) -> None:
    """Replace ``path`` atomically with UTF-8 text."""
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def check_version(found: object, supported: int, what: str) -> None:
    """Refuse stored data whose format version this release does not know."""
    if not isinstance(found, int) or isinstance(found, bool) or found < 1:
        raise DataError(f"{what} has format version {found!r}, which no release wrote. Restore it from a copy.")
    if found > supported:
        raise DataError(
            f"{what} has format version {found}, and this release reads up to {supported}. Upgrade lightning-dfdl."
        )
