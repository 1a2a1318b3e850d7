"""A rule file of any format as one table of text."""

from functools import cache
from pathlib import Path
from typing import Any

from lightning_dfdl._files import StrPath, check_version
from lightning_dfdl.errors import DataError, suggest
from lightning_dfdl.migrations import sheet_1
from lightning_dfdl.rules.files import rows, words
from lightning_dfdl.rules.files.decision_tables import condition_columns, join_headers
from lightning_dfdl.rules.files.then import GRAMMAR
from lightning_dfdl.tables import read_sheet
from lightning_dfdl.tables.delimited import unguarded
from lightning_dfdl.tables.documents import read_document
from lightning_dfdl.tables.sheet import Limits, Sheet, composed, key

VERSION = 2
LIMITS = Limits(megabytes=50, unpacked_megabytes=200, rows=500_000)  # in format 1 a soft rule takes several rows
COLUMNS: dict[int, tuple[str, ...]] = {1: sheet_1.COLUMNS, 2: rows.COLUMNS}
DOCUMENTS = (".yaml", ".yml", ".json")
SUFFIXES = (".csv", ".tsv", ".xlsx", *DOCUMENTS)
_REQUIRED = {1: ("match", "value", "then"), 2: ("when", "then")}


def read_table(path: StrPath, encoding: str | None = None, tab: str | None = None) -> tuple[Sheet, int]:
    """Return the file's rows, and its format."""
    suffix = Path(path).suffix.lower()
    if suffix in DOCUMENTS:
        entries, version = _entries(path, encoding)
        return from_entries(path, entries, version), version
    if suffix not in (*SUFFIXES, ".txt", ".xlsm"):
        raise DataError(f"{path} is not a rule file. Save it as one of: {', '.join(SUFFIXES)}.")
    sheet = read_sheet(path, [*_REQUIRED[1], *_REQUIRED[2]], LIMITS, encoding=encoding, tab=tab)
    if suffix not in (".xlsx", ".xlsm"):
        sheet.columns = list(map(unguarded, sheet.columns))
        sheet.rows = [[unguarded(cell) if cell[:1] == "'" else cell for cell in row] for row in sheet.rows]
    names = set(map(key, sheet.columns))
    version = 1 if "match" in names or ("value" in names and "when" not in names) else 2
    if version == VERSION:
        join_headers(sheet, COLUMNS[version])
    sheet.require(["then"] if version == VERSION and condition_columns(sheet) else _REQUIRED[version])
    return sheet, version


def _entries(path: StrPath, encoding: str | None) -> tuple[list[Any], int]:
    document, stated = read_document(path, LIMITS.megabytes, LIMITS.rows or 0, encoding), None
    if isinstance(document, dict):
        document = {key(name): value for name, value in document.items()}
        if "version" in document:
            stated = document["version"]
            whole = isinstance(stated, str) and stated.removesuffix(".0").isdecimal() and len(stated) < 9
            stated = int(stated.removesuffix(".0")) if whole else stated
            check_version(stated, VERSION, str(path))
        if "rules" not in document:
            raise DataError(f"{path} has no key 'rules'. {suggest('rules', document)}")
        document = document["rules"]
    if not isinstance(document, list):
        raise DataError(f"{path} holds no list of rules. Write one entry per rule, each with when and then.")
    names = set(map(key, {name for entry in document if isinstance(entry, dict) for name in entry}))
    unmistakable = any(name.startswith("when") for name in names) and "match" not in names
    if stated == 1 and unmistakable:
        raise DataError(f"{path} says version 1, and its rules have the `when` of format 2. Write version: 2.")
    return document, stated or (2 if unmistakable else 1)


def from_entries(path: StrPath, entries: list[Any], version: int) -> Sheet:
    key_of, names = cache(key), {key(name): name for name in COLUMNS[version]}
    for entry in entries:
        for name in entry if isinstance(entry, dict) else ():
            names.setdefault(key_of(name), name)
    if len(names) > 200:
        raise DataError(f"{path} uses more than the limit of 200 different keys. Keep notes under a few shared ones.")
    sheet, places = Sheet(path, list(names.values()), has_cells=False), {name: n for n, name in enumerate(names)}
    for number, entry in enumerate(entries, 1):
        cells = {key_of(name): value for name, value in entry.items()} if isinstance(entry, dict) else {}
        then = cells.get("then")
        shares = then.items() if isinstance(then, dict) and version == 1 else ()
        for extra in [{"then": label, "probability": p} for label, p in shares] or [{}]:
            sheet.rows.append([""] * len(places))
            sheet.numbers.append(number)
            for name, value in (cells | extra).items():
                text = _cell(value, name, cells.get("match")) if version == 1 else _sentence(value, name)
                if text is None:
                    sheet.report(len(sheet.rows) - 1, places[name], "It must be one piece of text.")
                sheet.rows[-1][places[name]] = composed(text or "")
        if not isinstance(entry, dict) or len(cells) < len(entry):
            sheet.report(
                len(sheet.rows) - 1, None, f"It must be a mapping with {', '.join(_REQUIRED[version])}, once each."
            )
    return sheet


def _sentence(value: Any, column: str) -> str | None:
    """Return a cell of format 2. All the conditions that ``when`` lists hold, and any of those under ``unless``."""
    if column == "then" and isinstance(value, dict) and all(isinstance(share, str) for share in value.values()):
        return ", ".join(f"{GRAMMAR.quoted(label)} {share}" for label, share in value.items())
    if column in ("when", "unless", "then") and isinstance(value, list):
        texts = [_sentence(item, column) or "" for item in value]
        joint = {"when": " and ", "unless": " or ", "then": "; "}[column]
        return joint.join(text if column == "then" else f"({text})" for text in texts) if all(texts) else None
    return _cell(value, "", None)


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
