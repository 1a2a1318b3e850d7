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
from lightning_dfdl.errors import DataError
from lightning_dfdl.tables.sheet import HEADER_WITHIN, Header, Limits, Sheet, Wanted, header_of, named_columns

# A spreadsheet would run such a cell as a formula. An apostrophe in front keeps it text.
_FORMULA = re.compile(r"'*\s*[=+\-@]")
_SIGNED = re.compile(r"\s*[+-](?:[\d., ]*(?:e[+-]?\d+)?%?|inf)\s*", re.IGNORECASE)


@contextmanager
def _long_cells() -> Iterator[None]:
    before = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _reader(text: str, separator: str, **dialect: Any) -> Any:
    return csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, **dialect)


def read_delimited(path: StrPath, wanted: Wanted, limits: Limits, encoding: str | None) -> Sheet:
    """Read a file whose cells are separated by commas, semicolons, tabs or bars."""
    text = read_text(path, limits.megabytes, encoding)
    text = re.sub(r'\A"?sep=."?[,;\t]*(\r\n|\r|\n)', "", text)  # Excel's hint, which it does not count as a row
    separators = "\t,;|" if ".tsv" in Path(str(path).lower()).suffixes else ",;\t|"
    with _long_cells():
        tops = {mark: list(islice(_reader(text[:2_000_000], mark), HEADER_WITHIN)) for mark in separators}
        headers = {mark: header_of(top, wanted) for mark, top in tops.items()}
        separator = max(separators, key=lambda mark: (*headers[mark][:2], _rows_that_fit(tops[mark], headers[mark])))
        *_, width, place = headers[separator]
        if not width:
            raise DataError(f"{path} is empty. It needs a header row, with rows below it.")
        # Tab-separated files often hold quotation marks that are plain text.
        for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE) if separator == "\t" else (csv.QUOTE_MINIMAL,):
            sheet = Sheet(path, named_columns(tops[separator][place]), decimal_comma=separator == ";")
            sheet.note_skipped(tops[separator][:place])
            number, reader = 0, _reader(text, separator, strict=True, quoting=quoting)
            try:
                for number, cells in enumerate(reader, 1):
                    if number > place + 1:
                        sheet.add(number, cells, limits.rows)
            except csv.Error:
                continue
            swallowing = _swallowing(sheet, separator) if reader.line_num > number else []
            if swallowing and separator == "\t" and not text.startswith('"'):
                continue
            for row, column, lines in swallowing[:5]:
                message = f"Its quotation marks enclose {lines} lines that look like rows. They were read as one cell."
                sheet.report(row, column, message, doubt=True, unread=True)
            return sheet
    raise DataError(
        f"{path}, row {number + 1}: a quotation mark is not closed, or text follows it. "
        'Put quotes around the whole cell, and write each one inside it twice ("").'
    )


def _rows_that_fit(top: Sequence[Sequence[str]], header: Header) -> int:
    return sum(len(row) == len(top[header.place]) for row in top) if header.width > 1 else 0


def _swallowing(sheet: Sheet, separator: str) -> list[tuple[int, int, int]]:
    """Return the cells whose further lines would each be a row, had two stray quotation marks not joined them."""
    found, width = [], len(sheet.columns)
    for row, cells in enumerate(sheet.rows if width > 1 else ()):
        for column, cell in enumerate(cells):
            if separator in cell and len(lines := cell.splitlines()) > (1 if separator == "\t" else 2):
                counts = [line.count(separator) for line in lines if line]
                if counts == [width - 1 - column, *[width - 1] * (len(counts) - 2), column]:
                    found.append((row, column, len(lines)))
    return found


def unguarded(cell: str) -> str:
    """Undo what ``write_delimited`` does to a cell that looks like a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def write_delimited(path: StrPath, rows: Iterable[Sequence[str]], separator: str, *, data: bool = False) -> None:
    """Write UTF-8 with the byte-order mark that Excel needs, and with no cell that a spreadsheet would run.

    In ``data``, which programs read as well, a number keeps its sign and quotation marks are used only where needed.
    """

    def guarded(cell: str) -> str:
        return "'" + cell if _FORMULA.match(cell) and not (data and _SIGNED.fullmatch(cell)) else cell

    buffer = io.StringIO(newline="")
    writer = csv.writer(buffer, delimiter=separator, quoting=csv.QUOTE_MINIMAL if data else csv.QUOTE_ALL)
    writer.writerows(map(guarded, row) for row in rows)
    write_text(path, "\ufeff" + buffer.getvalue())
