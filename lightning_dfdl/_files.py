"""Reading users' files, replacing them atomically, and refusing those from the future."""

import gzip
import hashlib
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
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


def read_text(path: StrPath, limit_mb: int | None = None, encoding: str | None = None) -> str:
    """Decode a file. Unless ``encoding`` is given it has to be Unicode, since other code pages cannot be told apart."""
    data = read_bytes(path, limit_mb)
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except (LookupError, ValueError) as error:
        raise DataError(
            f"{path} cannot be read as {encoding or 'Unicode'}: {error}. Save it as CSV UTF-8, or name its code page "
            "with encoding= or --encoding, such as cp1252, cp1251 or gb18030."
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(
            f"{path} is not a text file: line {line} holds a zero byte. Remove it, or save it as CSV UTF-8."
        )
    return text.removeprefix("\ufeff")


def is_utf_8(path: StrPath) -> bool:
    """Return whether a file is valid UTF-8."""
    data = read_bytes(path)
    return len(data.decode(errors="ignore").encode()) == len(data)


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
    try:
        with replacing(path) as scratch:
            scratch.write_text(text, encoding="utf-8", newline="")
    except UnicodeEncodeError as error:
        broken = text[max(error.start - 20, 0) : error.end]
        raise DataError(f"Cannot write {path}: the text {broken!a} ends in half a character. Remove that.") from None


def check_version(found: object, supported: int, what: str) -> None:
    """Refuse stored data whose format version this release does not know."""
    if not isinstance(found, int) or isinstance(found, bool) or found < 1:
        raise DataError(f"{what} has format version {found!r}, which no release wrote. Restore it from a copy.")
    if found > supported:
        raise DataError(
            f"{what} has format version {found}, and this release reads up to {supported}. Upgrade lightning-dfdl."
        )


def named_with_digest(what: str, path: StrPath) -> dict[str, str]:
    """Return a file's name, without its folder, and the start of the SHA-256 of its bytes."""
    return {what: Path(path).name, f"{what} digest": hashlib.sha256(read_bytes(path)).hexdigest()[:16]}
