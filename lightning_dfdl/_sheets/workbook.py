"""XLSX workbooks. They are streamed, since a small file can declare a huge sheet or merged range."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import openpyxl
from openpyxl.packaging.custom import IntProperty
from openpyxl.styles import Alignment, Font
from openpyxl.utils.cell import range_boundaries
from openpyxl.worksheet.datavalidation import DataValidation

from lightning_dfdl._files import StrPath, check_version, replacing
from lightning_dfdl._sheets.sheet import HEADER_WITHIN, Limits, Sheet, header_of, letters, named_columns
from lightning_dfdl.errors import DataError, DFDLError

VERSION = 1
_VERSION_PROPERTY = "lightning-dfdl format"
_MAX_COLUMNS, _MAX_ROWS, _MAX_CELL = 2_000, 1_048_576, 32_767
_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")
_UNCALCULATED = re.compile(
    rb"""<c r="([A-Z]+\d+)"(?![^>]*t="str")[^>]*><f[^>]*>(?:[^<]*</f>)?(?:<v\s*/>|<v></v>)?</c>"""
)
_ESCAPE = re.compile(r"_x([0-9A-Fa-f]{4})_")
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def _text(value: Any) -> str:
    if isinstance(value, str):
        return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), value) if "_x" in value else value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return "" if value is None else f"{value:.15g}" if isinstance(value, float) else str(value)


def _kind(cell: Any) -> str | None:
    if cell.value is None or isinstance(cell.value, bool):
        return None
    return {"n": "number", "d": "date", "e": "error"}.get(cell.data_type)


def _rows(worksheet: Any, path: StrPath) -> Iterator[Any]:
    worksheet.reset_dimensions()
    for number, row in enumerate(worksheet.iter_rows()):
        if len(row) > _MAX_COLUMNS or number >= _MAX_ROWS:
            raise DataError(f"{path} has cells beyond the limit of {_MAX_COLUMNS:,} columns. Delete those columns.")
        yield row


def read_workbook(path: StrPath, data: bytes, required: Sequence[str], limits: Limits) -> Sheet:
    """Read the one visible sheet that has the required columns."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive, warnings.catch_warnings():
            if sum(member.file_size for member in archive.infolist()) > limits.unpacked_megabytes * 10**6:
                raise DataError(f"{path} unpacks to over the limit of {limits.unpacked_megabytes} MB. Save it as CSV.")
            warnings.simplefilter("ignore")  # of styles and extensions that openpyxl would lose on saving
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True, keep_links=False)
            if _VERSION_PROPERTY in book.custom_doc_props.names:
                check_version(book.custom_doc_props[_VERSION_PROPERTY].value, VERSION, str(path))
            worksheet, header, place = _choose(book, path, required)
            return _read(path, worksheet, archive.read(worksheet._worksheet_path), header, place, limits)
    except DFDLError:
        raise
    except Exception as error:  # a damaged file fails in many ways inside zipfile, the XML parser and openpyxl
        raise DataError(
            f"{path} is not a readable workbook ({type(error).__name__}). Save it again as .xlsx, with no password."
        ) from error


def _choose(book: Any, path: StrPath, required: Sequence[str]) -> tuple[Any, list[str], int]:
    found = []
    for worksheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
        top = [[_text(cell.value) for cell in row] for row in islice(_rows(worksheet, path), HEADER_WITHIN)]
        (named, width), place = header_of(top, required)
        if width:
            found.append((named, worksheet, top[place], place))
    if not found:
        raise DataError(f"{path} is empty. It needs a header row, with rows below it.")
    whole = [worksheet.title for named, worksheet, _, _ in found if required and named == len(set(required))]
    if len(whole) > 1:
        raise DataError(f"{path} has the same columns on the sheets {whole}. Keep one of them, or hide the others.")
    return max(found, key=lambda entry: entry[0])[1:]


def _read(path: StrPath, worksheet: Any, xml: bytes, header: list[str], place: int, limits: Limits) -> Sheet:
    if limits.rows is not None and xml.count(b"</row>") > limits.rows:
        _refuse_many_rows(path, xml, limits.rows)
    sheet = Sheet(path, named_columns(header))
    merged: dict[int, list[tuple[int, int]]] = {}
    for reference in _MERGED.findall(xml):
        left, top, _, bottom = range_boundaries(reference.decode())
        merged.setdefault(top, []).append((left - 1, bottom))
    uncalculated = {reference.decode() for reference in _UNCALCULATED.findall(xml)}
    spanning: dict[int, tuple[int, Any]] = {}
    for number, row in islice(enumerate(_rows(worksheet, path), 1), place + 1, None):
        cells = dict(enumerate(row))
        spanning = {column: span for column, span in spanning.items() if span[0] >= number}
        spanning |= {column: (bottom, cells[column]) for column, bottom in merged.get(number, ()) if column in cells}
        if not any(cell.value is not None for cell in row):
            continue
        cells |= {column: cell for column, (_, cell) in spanning.items()}
        width = max(column for column, cell in cells.items() if cell.value is not None) + 1
        sheet.columns += named_columns([""] * width)[len(sheet.columns) :]
        texts = [_text(cells[column].value) if column in cells else "" for column in range(width)]
        if sheet.add(number, texts, limits.rows):
            for column in range(len(sheet.columns)):
                kind = _kind(cells[column]) if column in cells else None
                if uncalculated and f"{letters(column)}{number}" in uncalculated:
                    kind = "formula"
                if kind:
                    sheet.typed[len(sheet.rows) - 1, column] = kind
    for texts in sheet.rows:
        texts.extend([""] * (len(sheet.columns) - len(texts)))
    return sheet


def _refuse_many_rows(path: StrPath, xml: bytes, limit: int) -> None:
    """Count the rows that hold a value in the raw XML, which takes a moment where parsing would take a minute."""
    if sum(b"</v>" in row or b"</is>" in row for row in xml.split(b"</row>")) > limit + HEADER_WITHIN:
        raise DataError(f"{path} has more than the limit of {limit:,} rows. Split it.")


def write_workbook(
    path: StrPath, sheets: Mapping[str, Sequence[Sequence[str]]], choices: Mapping[str, Sequence[str]]
) -> None:
    """Write sheets of text, whose columns stay text for what is typed later. ``choices`` makes drop-down lists."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    book.custom_doc_props.append(IntProperty(name=_VERSION_PROPERTY, value=VERSION))
    for title, rows in sheets.items():
        worksheet = book.create_sheet(title)
        for number, row in enumerate(rows, 1):
            for column, text in enumerate(row, 1):
                escaped = _NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
                if len(escaped) > _MAX_CELL:
                    raise DataError(f"Row {number} has a cell of over {_MAX_CELL:,} characters. Write a CSV file.")
                cell = worksheet.cell(number, column, escaped or None)
                cell.data_type, cell.number_format = "s" if text else "n", "@"
        for column, name in enumerate(rows[0]):
            letter = letters(column)
            worksheet[f"{letter}1"].font = Font(bold=True)
            layout = worksheet.column_dimensions[letter]
            layout.width = min(90, max(12, *(len(row[column]) + 2 for row in rows[:100])))
            layout.number_format, layout.alignment = "@", Alignment(vertical="top")
            if name in choices:
                menu = DataValidation(type="list", formula1=f'"{",".join(choices[name])}"', allow_blank=True)
                menu.add(f"{letter}2:{letter}{_MAX_ROWS}")
                worksheet.add_data_validation(menu)
        worksheet.freeze_panes = "A2"
    with replacing(path) as scratch:
        book.save(scratch)
