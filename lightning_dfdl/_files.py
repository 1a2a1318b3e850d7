"""Writing users' files so that a crash never leaves half of one, and refusing files from the future."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning_dfdl.errors import DataError

StrPath = str | os.PathLike[str]


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path with the same suffix, which replaces ``path`` once the block succeeds."""
    final = Path(path)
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
