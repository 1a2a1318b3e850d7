"""XLSX workbooks. They are streamed, since a small file can declare a huge sheet or merged range."""

import datetime
import difflib
import io
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.packaging.custom import IntProperty
from openpyxl.styles import Alignment, Font
from openpyxl.utils.cell import range_boundaries
from openpyxl.worksheet.datavalidation import DataValidation

from lightning_dfdl._files import StrPath, check_version, replacing
from lightning_dfdl.errors import DataError, DFDLError, suggest
from lightning_dfdl.tables.sheet import (
    HEADER_WITHIN,
    Header,
    Limits,
    Problem,
    Sheet,
    Wanted,
    header_of,
    key,
    letters,
    named_columns,
)

VERSION = 2
OWN_SHEETS = ("help", "lists")  # those beside the rules in the starter workbook
_VERSION_PROPERTY = "lightning-dfdl format"
_MAX_COLUMNS, _MAX_ROWS, _MAX_CELL = 2_000, 1_048_576, 32_767
_KINDS = {"n": "number", "d": "date", "e": "error"}
_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")
_UNCALCULATED = re.compile(
    rb"""<c r="([A-Z]+\d+)"(?![^>]*t="str")[^>]*><f[^>]*>(?:[^<]*</f>)?(?:<v\s*/>|<v></v>)?</c>"""
)
_HIDDEN_ROW = re.compile(rb"""<(?:\w+:)?row (?=[^>]*\bhidden=["'](?:1|true))[^>]*?\br=["'](\d+)""")
_STRIKE = re.compile(rb"""<(?:\w+:)?strike\b(?![^>]*val=["'](?:0|false))""")
_CELL = re.compile(rb"""<(?:\w+:)?c\s([^>]*)(?<!/)>(.*?)</(?:\w+:)?c>""", re.DOTALL)
_LIKE_A_RULE = re.compile(r"must|then|when|never \S+|\S+ at (?:least|most) \S+|\w+ ?(?:[<>]=?|!?=) ?\S+", re.IGNORECASE)
_ESCAPE = re.compile(r"_x([0-9A-Fa-f]{4})_")
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def _text(value: Any) -> str:
    if isinstance(value, str):
        return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), value) if "_x" in value else value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return "" if value is None else f"{value:.15g}" if isinstance(value, float) else str(value)


def _rows(worksheet: Any, path: StrPath) -> Iterator[Any]:
    worksheet.reset_dimensions()
    for number, row in enumerate(worksheet.iter_rows()):
        if len(row) > _MAX_COLUMNS or number >= _MAX_ROWS:
            raise DataError(f"{path} has cells beyond the limit of {_MAX_COLUMNS:,} columns. Delete those columns.")
        yield row


def read_workbook(path: StrPath, data: bytes, wanted: Wanted, limits: Limits, tab: str | None = None) -> Sheet:
    """Read the sheet named ``tab``, or else the one visible sheet that has the required columns."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive, warnings.catch_warnings():
            if sum(member.file_size for member in archive.infolist()) > limits.unpacked_megabytes * 10**6:
                raise DataError(f"{path} unpacks to over the limit of {limits.unpacked_megabytes} MB. Save it as CSV.")
            warnings.simplefilter("ignore")  # of styles and extensions that openpyxl would lose on saving
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True, keep_links=False)
            if _VERSION_PROPERTY in book.custom_doc_props.names:
                check_version(book.custom_doc_props[_VERSION_PROPERTY].value, VERSION, str(path))
            chosen, others = _choose(book, path, wanted, tab)
            sheet = Sheet(path, named_columns(chosen.top[chosen.header.place]))
            sheet.note_skipped(chosen.top[: chosen.header.place])
            for other in others:
                _note_unread(sheet, chosen, other, wanted)
            xml = archive.read(chosen.worksheet._worksheet_path)
            _read(sheet, chosen.worksheet, xml, chosen.header.place, limits)
            if "then" in wanted.required:
                _mark_struck(sheet, book, archive, xml)
            return sheet
    except DFDLError:
        raise
    except Exception as error:  # a damaged file fails in many ways inside zipfile, the XML parser and openpyxl
        raise DataError(
            f"{path} is not a readable workbook ({type(error).__name__}). Save it again as .xlsx, with no password."
        ) from error


class _Tab(NamedTuple):
    worksheet: Any
    top: list[list[str]]
    header: Header

    @property
    def names(self) -> set[str]:
        return {key(cell) for cell in self.top[self.header.place] if cell.strip()}


def _choose(book: Any, path: StrPath, wanted: Wanted, title: str | None) -> tuple[_Tab, list[_Tab]]:
    """Return the sheet to read, and the others that hold something."""
    tabs = []
    for worksheet in book.worksheets:
        top = [[_text(cell.value) for cell in row] for row in islice(_rows(worksheet, path), HEADER_WITHIN)]
        if (header := header_of(top, wanted)).width:
            tabs.append(_Tab(worksheet, top, header))
    if title is not None:
        named = {tab.worksheet.title: tab for tab in tabs}
        if title not in named:
            raise DataError(f"{path} has no sheet {title!r} that holds anything. {suggest(title, named)}")
        return named[title], []
    visible = [tab for tab in tabs if tab.worksheet.sheet_state == "visible"]
    if not visible:
        raise DataError(f"{path} is empty. It needs a header row, with rows below it.")
    chosen = max(visible, key=lambda tab: tab.header[:2])
    return chosen, [tab for tab in tabs if tab is not chosen]


def _note_unread(sheet: Sheet, chosen: _Tab, other: _Tab, wanted: Wanted) -> None:
    title, needed = other.worksheet.title, wanted.required & chosen.names
    if title in OWN_SHEETS and chosen.worksheet.title == "rules":
        return
    same = bool(needed) and all(difflib.get_close_matches(name, other.names, 1, 0.85) for name in needed)
    visible, cells = other.worksheet.sheet_state == "visible", (cell.strip() for row in other.top for cell in row)
    if "then" in needed and (same or any(map(_LIKE_A_RULE.fullmatch, cells))):
        raise DataError(
            f"{sheet.path} has rules on the sheets "
            f"{[chosen.worksheet.title, title]}{'' if visible else ', the second hidden'}. "
            "Put them on one, or name the one that is meant with sheet= or --sheet."
        )
    if same and visible:
        titles = [chosen.worksheet.title, title]
        raise DataError(
            f"{sheet.path} has the same columns on the sheets {titles}. Keep one of them, or hide the others."
        )
    if same or visible:
        sheet.doubt(f"sheet {title!r}", f"It was not read, only {chosen.worksheet.title!r}.")


def _mark_struck(sheet: Sheet, book: Any, archive: zipfile.ZipFile, xml: bytes) -> None:
    """Find the cells whose font is struck out, or that of some of their letters. Streaming shows neither."""
    styles = {b"%d" % place for place, style in enumerate(book._cell_styles) if book._fonts[style.fontId].strike}
    shared = b"".join(archive.read(name) for name in archive.namelist() if name.endswith("sharedStrings.xml"))
    strings = {
        b"%d" % place for place, text in enumerate(re.split(rb"</(?:\w+:)?si>|<si/>", shared)) if _STRIKE.search(text)
    }
    rows = {number: row for row, number in enumerate(sheet.numbers)}
    for attributes, content in _CELL.findall(xml) if styles or strings or _STRIKE.search(xml) else ():
        own = dict(re.findall(rb"""(\w+)=["']([^"']*)""", attributes))
        index = re.sub(rb"<[^>]*>", b"", content)
        if own.get(b"s") in styles or _STRIKE.search(content) or (own.get(b"t") == b"s" and index in strings):
            column, number, _, _ = range_boundaries(own[b"r"].decode())
            if number in rows and index:
                sheet.typed[rows[number], column - 1] = "struck"


def _read(sheet: Sheet, worksheet: Any, xml: bytes, place: int, limits: Limits) -> None:
    path = str(sheet.path)
    if limits.rows is not None and xml.count(b"</row>") > limits.rows:
        _refuse_many_rows(path, xml, limits.rows)
    merged: dict[int, list[tuple[int, int]]] = {}
    for reference in _MERGED.findall(xml):
        left, top, _, bottom = range_boundaries(reference.decode())
        merged.setdefault(top, []).append((left - 1, bottom))
    uncalculated: dict[int, set[int]] = {}
    for reference in _UNCALCULATED.findall(xml) if b"<f" in xml else ():
        left, top, _, _ = range_boundaries(reference.decode())
        uncalculated.setdefault(top, set()).add(left - 1)
    spanning: dict[int, tuple[int, Any]] = {}
    for number, row in islice(enumerate(_rows(worksheet, path), 1), place + 1, None):
        cells = {column: cell for column, cell in enumerate(row) if cell.value is not None}
        if merged:
            spanning = {column: span for column, span in spanning.items() if span[0] >= number}
            spanning |= {left: (bottom, cells[left]) for left, bottom in merged.get(number, ()) if left in cells}
        if not cells:
            if number in uncalculated:
                message = "It holds formulas with no results. Open the workbook in a spreadsheet, and save it again."
                sheet.problems.append(Problem(number, f"row {number}", message))
            continue
        cells |= {column: cell for column, (_, cell) in spanning.items()}
        texts, kinds = [""] * (max(cells) + 1), dict.fromkeys(uncalculated.get(number, ()), "formula")
        for column, cell in cells.items():
            texts[column] = _text(cell.value)
            if cell.data_type in _KINDS:
                kinds[column] = _KINDS[cell.data_type]
        if len(texts) > len(sheet.columns):
            sheet.columns += named_columns([""] * len(texts))[len(sheet.columns) :]
        if sheet.add(number, texts, limits.rows) and kinds:
            sheet.typed.update(((len(sheet.rows) - 1, column), kind) for column, kind in kinds.items())
    for texts in sheet.rows:
        texts.extend([""] * (len(sheet.columns) - len(texts)))
    if b"hidden=" in xml and (hidden := sorted(set(map(int, _HIDDEN_ROW.findall(xml))) & set(sheet.numbers))):
        shown = ", ".join(map(str, hidden[:20])) + (f" and {len(hidden) - 20:,} more" if len(hidden) > 20 else "")
        sheet.doubt(
            f"row{'s' * (len(hidden) > 1)} {shown}", "Hidden or filtered, yet read. Delete what should not count."
        )


def _refuse_many_rows(path: StrPath, xml: bytes, limit: int) -> None:
    """Count the rows that hold a value in the raw XML, which takes a moment where parsing would take a minute."""
    if sum(b"</v>" in row or b"</is>" in row for row in xml.split(b"</row>")) > limit + HEADER_WITHIN:
        raise DataError(f"{path} has more than the limit of {limit:,} rows. Split it.")


def _text_cell(worksheet: Any, text: str, number: int) -> Any:
    if not text:
        return None
    escaped = _NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
    if len(escaped) > _MAX_CELL:
        raise DataError(f"Row {number} has a cell of over {_MAX_CELL:,} characters. Write a CSV file.")
    cell = WriteOnlyCell(worksheet, escaped)
    cell.data_type, cell.number_format = "s", "@"
    return cell


def _save(book: Any, path: StrPath) -> None:
    with replacing(path) as scratch:
        book.save(scratch)


def write_workbook(
    path: StrPath, sheets: Mapping[str, Sequence[Sequence[str]]], choices: Mapping[str, Sequence[str]], version: int
) -> None:
    """Write sheets of text, whose columns stay text for what is typed later.

    ``choices`` gives columns of the first sheet a drop-down list, beside which anything else may still be typed.
    """
    book = openpyxl.Workbook()
    book.remove(book.active)
    book.custom_doc_props.append(IntProperty(name=_VERSION_PROPERTY, value=version))
    for title, rows in sheets.items():
        worksheet = book.create_sheet(title)
        for number, row in enumerate(rows, 1):
            worksheet.append([_text_cell(worksheet, text, number) for text in row])
        for column in range(len(rows[0])):
            worksheet.cell(1, column + 1).font = Font(bold=True)
            layout = worksheet.column_dimensions[letters(column)]
            layout.width = min(90, max(12, *(len(row[column]) + 2 for row in rows[:100])))
            layout.number_format, layout.alignment = "@", Alignment(vertical="top")
        worksheet.freeze_panes = "A2"
    header = next(iter(sheets.values()))[0]
    menus = {header.index(name): items for name, items in choices.items() if name in header}
    if menus:  # on a sheet of their own, since a list inside a cell's settings holds no comma and little text
        lists = book.create_sheet("lists")
        lists.sheet_state = "hidden"
        for number, (column, items) in enumerate(menus.items(), 1):
            lists.append([_text_cell(lists, item, number) for item in items])
            source = f"lists!$A${number}:${letters(len(items) - 1)}${number}"
            menu = DataValidation(type="list", formula1=source, allow_blank=True, showErrorMessage=False)
            menu.add(f"{letters(column)}2:{letters(column)}{_MAX_ROWS}")
            book.worksheets[0].add_data_validation(menu)
    _save(book, path)


def write_data_workbook(path: StrPath, header: Sequence[str], columns: Sequence[Sequence[Any]]) -> None:
    """Write a data table, whose columns hold numbers, dates or text."""
    if len(columns[0]) >= _MAX_ROWS:
        raise DataError(f"A workbook holds {_MAX_ROWS - 1:,} rows, and the table has more. Write CSV or Parquet.")
    book = openpyxl.Workbook(write_only=True)
    worksheet = book.create_sheet("data")
    for number, row in enumerate([header, *zip(*columns, strict=True)], 1):
        worksheet.append([_text_cell(worksheet, own, number) if isinstance(own, str) else own for own in row])
    _save(book, path)
