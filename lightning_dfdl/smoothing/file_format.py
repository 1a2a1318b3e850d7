"""The certificate file: one line of settings, Cohen's columns and two more, and a row per example."""

import csv
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import quote, unquote

from lightning_dfdl._files import check_version
from lightning_dfdl.errors import DataError
from lightning_dfdl.migrations.certificates import upgraded_header
from lightning_dfdl.smoothing.procedure import ABSTAINED, CERTIFIED, STATUSES, Row
from lightning_dfdl.smoothing.statistics import ABSTAIN

VERSION = 3
MARK = "# lightning-dfdl certificates"
_NEEDED = ("idx", "label", "predict", "radius", "correct")


@dataclass(frozen=True)
class Contents:
    """What a file holds. ``header`` is empty for another program's log."""

    header: dict[str, str]
    rows: list[Row]
    cut_short: bool = False  # a half-written last row was left out


def format_header(header: Mapping[str, str]) -> str:
    """Return the two lines above the rows."""
    fields = " ".join(f"{key}={quote(value, safe='/+')}" for key, value in {"format": str(VERSION), **header}.items())
    return f"{MARK} {fields}\n" + "\t".join(Row._fields) + "\n"


def format_row(row: Row) -> str:
    """Return one line. ``status`` comes last, so a row that was cut anywhere is recognised."""
    return "\t".join(map(str, row)) + "\n"


def parse(text: str, source: str) -> Contents:
    """Read one of our files or a log in Cohen's columns, also after a spreadsheet has saved it."""
    lines = re.split(r"\r\n|\r|\n", text)
    header: dict[str, str] = {}
    for start, line in enumerate(lines, 1):
        if MARK in line:
            header = _parse_header(line, source)
        for delimiter in "\t,;| ":
            columns = [cell.casefold() for cell in _cells(line, delimiter)]
            if set(_NEEDED) <= set(columns):
                return _parse_rows(lines[start:], start + 1, delimiter, columns, header, source)
    raise DataError(f"{source} is no certificate file: no line names the columns {', '.join(_NEEDED)}.")


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return [line]


def _parse_header(line: str, source: str) -> dict[str, str]:
    header = {key: unquote(value) for key, value in re.findall(r'(\w+)=([^\s,;"|]*)', line)}
    version = header.get("format", "")
    check_version(int(version) if version.isdecimal() else version, VERSION, source)
    return upgraded_header(header, int(version))


def _parse_rows(
    lines: list[str], first: int, delimiter: str, columns: list[str], header: dict[str, str], source: str
) -> Contents:
    if repeated := [name for name in Row._fields if columns.count(name) > 1]:
        raise DataError(f"{source} has two columns named {repeated[0]!r}. Remove one.")
    rows: dict[int, Row] = {}
    for number, line in enumerate(lines, first):
        cells = _cells(line, delimiter)
        if not any(cells) or cells[0].startswith("#") or [cell.casefold() for cell in cells] == columns:
            continue
        try:
            if any(cells[len(columns) :]):
                raise ValueError("it has more cells than there are columns")
            if any(name in (*_NEEDED, "status") for name in columns[len(cells) :]):
                raise ValueError("it has fewer cells than there are columns")
            row = _parse_row(dict(zip(columns, cells, strict=False)))
        except ValueError as error:
            if number == first + len(lines) - 1:  # no line break follows: the writer was killed
                return Contents(header, list(rows.values()), cut_short=True)
            raise DataError(f"{source}, line {number}: {error}. Mend or delete that line.") from None
        if row.idx in rows:
            raise DataError(f"{source}, line {number}: example {row.idx} appears twice. Keep one run in each file.")
        rows[row.idx] = row
    return Contents(header, list(rows.values()))


def _parse_row(cells: Mapping[str, str]) -> Row:
    idx, label, predict, correct = (_whole(cells, name) for name in ("idx", "label", "predict", "correct"))
    radius = _number(cells, "radius")
    status = cells.get("status", ABSTAINED if predict == ABSTAIN else CERTIFIED).casefold()
    if status not in STATUSES or (status == CERTIFIED) != (predict != ABSTAIN):
        raise ValueError(f"status is {status!r} where predict is {predict}")
    if not 0 <= radius < math.inf:
        raise ValueError(f"radius is {cells['radius']!r}, not a finite number of at least 0")
    if correct != int(status == CERTIFIED and predict == label):
        raise ValueError(f"correct is {correct} where label is {label} and predict is {predict}")
    samples = _whole(cells, "samples") if "samples" in cells else -1
    return Row(idx, label, predict, radius, correct, _seconds(cells.get("time", "")), samples, status)


def _number(cells: Mapping[str, str], name: str) -> float:
    text = cells[name].casefold().replace("\N{MINUS SIGN}", "-")
    if name in ("idx", "samples"):  # a point separates thousands only where the radius has no decimal point
        text = re.sub(rf"[,\s'{'' if '.' in cells['radius'] else '.'}](?=\d{{3}}\b)", "", text)
    text = text.replace(",", ".")
    try:
        return float({"true": "1", "false": "0"}.get(text, text) if name == "correct" else text)
    except ValueError:
        raise ValueError(f"{name} is {cells[name]!r}, not a number") from None


def _whole(cells: Mapping[str, str], name: str) -> int:
    number = _number(cells, name)
    if not number.is_integer():
        raise ValueError(f"{name} is {cells[name]!r}, not a whole number")
    return int(number)


def _seconds(text: str) -> float:
    """Read seconds or ``h:mm:ss.f``, as later versions of Cohen's script write. No certificate depends on them."""
    try:
        parts = reversed(text.replace(",", ".").split(":"))
        return sum((float(part) * 60.0**place for place, part in enumerate(parts)), 0.0)
    except ValueError:
        return math.nan
