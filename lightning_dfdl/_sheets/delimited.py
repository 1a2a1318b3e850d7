"""CSV and TSV, with whichever separator the header uses."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from lightning_dfdl._files import StrPath, read_text, write_text
from lightning_dfdl._sheets.sheet import HEADER_WITHIN, Limits, Sheet, header_of, named_columns
from lightning_dfdl.errors import DataError

# A spreadsheet would run such a cell as a formula. An apostrophe in front keeps it text.
_FORMULA = re.compile(r"'*\s*[=+\-@]")


@contextmanager
def _long_cells() -> Iterator[None]:
    before = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _reader(text: str, separator: str, **dialect: Any) -> Any:
    return csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, **dialect)


def read_delimited(path: StrPath, required: Sequence[str], limits: Limits) -> Sheet:
    """Read a file whose cells are separated by commas, semicolons, tabs or bars."""
    text = read_text(path, limits.megabytes)
    text = re.sub(r'\A"?sep=."?[,;\t]*(\r\n|\r|\n)', "", text)  # Excel's hint, which it does not count as a row
    separators = "\t,;|" if Path(path).suffix.lower() == ".tsv" else ",;\t|"
    with _long_cells():
        tops = {
            separator: list(islice(_reader(text[:2_000_000], separator), HEADER_WITHIN)) for separator in separators
        }
        headers = {separator: header_of(top, required) for separator, top in tops.items()}
        separator = max(separators, key=lambda candidate: headers[candidate][0])
        (_, width), place = headers[separator]
        if not width:
            raise DataError(f"{path} is empty. It needs a header row, with rows below it.")
        # Tab-separated files often hold quotation marks that are plain text.
        for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE) if separator == "\t" else (csv.QUOTE_MINIMAL,):
            sheet = Sheet(path, named_columns(tops[separator][place]), decimal_comma=separator == ";")
            number = 0
            try:
                for number, cells in enumerate(_reader(text, separator, strict=True, quoting=quoting), 1):
                    if number > place + 1:
                        sheet.add(number, cells, limits.rows)
                return sheet
            except csv.Error:
                continue
    raise DataError(
        f"{path}, row {number + 1}: a quotation mark is not closed, or text follows it. "
        'Put quotes around the whole cell, and write each one inside it twice ("").'
    )


def unguarded(cell: str) -> str:
    """Undo what ``write_delimited`` does to a cell that looks like a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def write_delimited(path: StrPath, rows: Iterable[Sequence[str]], separator: str) -> None:
    """Write UTF-8 with the byte-order mark that Excel needs, and with no cell that a spreadsheet would run."""
    buffer = io.StringIO(newline="")
    writer = csv.writer(buffer, delimiter=separator, quoting=csv.QUOTE_ALL)
    writer.writerows(["'" + cell if _FORMULA.match(cell) else cell for cell in row] for row in rows)
    write_text(path, "\ufeff" + buffer.getvalue())
