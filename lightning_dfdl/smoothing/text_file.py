"""Reading a text file in whichever encoding an editor or a spreadsheet saved it."""

import codecs
from pathlib import Path

from lightning_dfdl._files import StrPath
from lightning_dfdl.errors import DataError


def read_text(path: StrPath) -> str:
    """Decode UTF-8, UTF-16 with a byte order mark, or else Windows' Western encoding."""
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if wide else ["utf-8-sig", "cp1252"]:
        try:
            return data.decode(encoding)
        except UnicodeDecodeError:
            continue
    raise DataError(f"{path} is not a text file. Save it as UTF-8 text.")
