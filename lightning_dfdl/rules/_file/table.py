"""A rule file of any format as one table of text."""

from pathlib import Path
from typing import Any

from lightning_dfdl._files import StrPath, check_version
from lightning_dfdl.errors import DataError, suggest
from lightning_dfdl.rules._file import words
from lightning_dfdl.tables import read_sheet
from lightning_dfdl.tables.delimited import unguarded
from lightning_dfdl.tables.documents import read_document
from lightning_dfdl.tables.sheet import Limits, Sheet, composed, key

VERSION = 1
MAX_RULES = 100_000
LIMITS = Limits(megabytes=50, unpacked_megabytes=200, rows=500_000)  # a soft rule takes several rows
COLUMNS = ("name", "field", "match", "value", "then", "probability", "counterfactual", "source", "applies_to")
REQUIRED = ("match", "value", "then")
DOCUMENTS = (".yaml", ".yml", ".json")
SUFFIXES = (".csv", ".tsv", ".xlsx", *DOCUMENTS)


def read_table(path: StrPath, encoding: str | None = None) -> Sheet:
    """Return the file's rows."""
    suffix = Path(path).suffix.lower()
    if suffix in DOCUMENTS:
        return _from_entries(path, _entries(path, encoding))
    if suffix not in (*SUFFIXES, ".txt", ".xlsm"):
        raise DataError(f"{path} is not a rule file. Save it as one of: {', '.join(SUFFIXES)}.")
    sheet = read_sheet(path, REQUIRED, LIMITS, encoding=encoding)
    if suffix not in (".xlsx", ".xlsm"):
        sheet.columns = list(map(unguarded, sheet.columns))
        sheet.rows = [list(map(unguarded, row)) for row in sheet.rows]
    sheet.require(REQUIRED)
    return sheet


def _entries(path: StrPath, encoding: str | None) -> list[Any]:
    document = read_document(path, LIMITS.megabytes, LIMITS.rows or 0, encoding)
    if isinstance(document, dict):
        document = {key(name): value for name, value in document.items()}
        version = document.get("version", str(VERSION))
        whole = isinstance(version, str) and version.removesuffix(".0").isdecimal() and len(version) < 9
        check_version(int(version.removesuffix(".0")) if whole else version, VERSION, str(path))
        if "rules" not in document:
            raise DataError(f"{path} has no key 'rules'. {suggest('rules', document)}")
        document = document["rules"]
    if not isinstance(document, list):
        raise DataError(f"{path} holds no list of rules. Write one entry per rule, each with match, value and then.")
    return document


def _from_entries(path: StrPath, entries: list[Any]) -> Sheet:
    names = {key(name): name for name in COLUMNS}
    for entry in entries:
        for name in entry if isinstance(entry, dict) else ():
            names.setdefault(key(name), name)
    if len(names) > 200:
        raise DataError(f"{path} uses more than the limit of 200 different keys. Keep notes under a few shared ones.")
    sheet, places = Sheet(path, list(names.values()), has_cells=False), {name: n for n, name in enumerate(names)}
    for number, entry in enumerate(entries, 1):
        cells = {key(name): value for name, value in entry.items()} if isinstance(entry, dict) else {}
        then = cells.get("then")
        shares = then.items() if isinstance(then, dict) else ()
        for extra in [{"then": label, "probability": p} for label, p in shares] or [{}]:
            sheet.rows.append([""] * len(places))
            sheet.numbers.append(number)
            for name, value in (cells | extra).items():
                text = _cell(value, name, cells.get("match"))
                if text is None:
                    sheet.report(len(sheet.rows) - 1, places[name], "It must be one piece of text.")
                sheet.rows[-1][places[name]] = composed(text or "")
        if not isinstance(entry, dict) or len(cells) < len(entry):
            sheet.report(len(sheet.rows) - 1, None, "It must be a mapping with match, value and then, once each.")
    return sheet


def _cell(value: Any, column: str, match: Any) -> str | None:
    if isinstance(value, list) and all(isinstance(item, str | bool | None) for item in value):
        items = [_cell(item, column, match) or "" for item in value]
        if column == "value" and str(match).strip().casefold() == "between":
            return " to ".join(items)
        if column == "value" and str(match).strip().casefold() in ("equals", "regex"):
            return items[0] if len(items) == 1 else None
        return " and ".join(items) if column == "then" else words.joined(items)
    if isinstance(value, bool | None):
        return "" if value is None else str(value).lower()
    return value if isinstance(value, str) else None
