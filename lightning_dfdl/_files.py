"""Reading users' files in any common encoding, replacing them atomically, and refusing those from the future."""

import gzip
import math
import os
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from charset_normalizer import from_bytes

from lightning_dfdl.errors import DataError, DFDLWarning

StrPath = str | os.PathLike[str]
# Left free, a detector misreads short sheets. Zero bytes are common in the wide forms of Unicode alone.
_NARROW = ["utf_8", "utf_16", "cp1252"]
_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
_UTF_8_AS_WESTERN = re.compile("[\xc2\xc3][\xa0-\xbf]|\xe2\u20ac")
_NAME_IT = (
    "Save it as UTF-8. For rules and their data, encoding= or --encoding can name another, such as cp1251 or gbk."
)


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
    """Decode a file. Unless ``encoding`` is given, it is Unicode, or else Windows-1252 with a warning."""
    data = read_bytes(path, limit_mb)
    if encoding is not None:
        try:
            return data.decode(encoding).removeprefix("\ufeff")
        except (LookupError, ValueError) as error:
            raise DataError(f"{path} cannot be read as {encoding!r}: {error}. {_NAME_IT}") from None
    allowed = _WIDE if 20 * data.count(0) > len(data) else _NARROW
    matches = from_bytes(data, cp_isolation=allowed, threshold=math.inf, preemptive_behaviour=False)
    best = min(matches, key=lambda match: match.encoding != "utf_8", default=None)
    if best is None:
        raise DataError(f"{path} is not a text file in Unicode or Windows-1252. {_NAME_IT}")
    if "\0" in (text := str(best)):
        line = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(f"{path} is not a text file: line {line} holds a zero byte. Remove it, or save it as UTF-8.")
    if best.encoding == "cp1252":
        _tell_of_western(path, text)
    return text.removeprefix("\ufeff")


def is_utf_8(path: StrPath) -> bool:
    """Return whether a file is valid UTF-8."""
    data = read_bytes(path)
    return len(data.decode(errors="ignore").encode()) == len(data)


def _tell_of_western(path: StrPath, text: str) -> None:
    """Any bytes pass for Windows-1252, so a person must see what was made of them."""
    garbled = _UTF_8_AS_WESTERN.search(text)
    found = garbled or re.search(r"[^\0-\x7f]", text)
    assert found is not None
    before = re.split(r"\W", text[max(0, found.start() - 20) : found.start()])[-1]
    word = before + re.split(r"[\s,;\"]", text[found.start() : found.start() + 20])[0]
    if garbled:
        raise DataError(f"{path} is partly UTF-8 and partly not, so a word would read as {word!r}. {_NAME_IT}")
    message = (
        f"{path} is not Unicode, and was read as Windows-1252, in which it holds {word!r}. Is that wrong? {_NAME_IT}"
    )
    warnings.warn(message, DFDLWarning, stacklevel=3)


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
