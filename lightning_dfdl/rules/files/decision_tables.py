"""Decision tables: a column for each input, whose cells are tests such as ``< 18`` or ``rent, other``."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from lightning_dfdl.errors import RuleError
from lightning_dfdl.rules.files import words
from lightning_dfdl.rules.files.when import NO_VALUE
from lightning_dfdl.rules.files.when_text import field_text
from lightning_dfdl.tables.sheet import Sheet, key

INPUT_HEADER = re.compile(r"(when|unless)[\s:_]+(?!\d+\Z)(\S.*)", re.IGNORECASE | re.DOTALL)
_ANY = ("", "-", "\u2013", "\u2014", "*")
_UNCLEAR = ("any", "any value", "all", "n/a", "else", "otherwise", "ditto", "same")
_UNNAMED = re.compile(r"column [A-Z]+")
_NAME = re.compile(r"[^\W\d][\w .]*")
_SIGN = re.compile(r"[<>=!\u2260\u2264\u2265]")
_VERB = re.compile(r"(?:is|does|in|between|contains?|starts? with|match(?:es)?)\s", re.IGNORECASE)


class ConditionColumn(NamedTuple):
    """A column that narrows its rules. Without a ``field``, its cells are whole conditions."""

    name: str
    exception: bool
    field: str | None

    def condition(self, cell: str) -> str:
        """Return a cell as a condition, which is empty for any value."""
        if cell in _ANY:
            return ""
        return cell if self.field is None else _test(field_text(self.field), cell)

    def checked(self, cell: str) -> str:
        """As ``condition``, but refuse a word that could be a value, and more likely is none."""
        if self.field is not None and cell.casefold() in _UNCLEAR:
            raise RuleError(
                f"{cell!r} could be a value of {self.field!r}. Write - for any value, or else the test itself. "
                f'For that very word, write "{cell}" in quotes.'
            )
        return self.condition(cell)


def _test(field: str, cell: str) -> str:
    if found := re.fullmatch(r"not\s*\((.*)\)|not\s+(.*)", cell, re.IGNORECASE | re.DOTALL):
        return f"not ({_test(field, (found[1] or found[2] or '').strip())})"
    if cell.casefold() in NO_VALUE:
        return f"{field} is empty"
    if _VERB.match(cell):
        return f"{field} {cell}"
    if cell[:1] in "[(]":
        return f"{field} in {cell}"
    items = [item for item in words.split(cell, r"[;|\n]|,\s|,(?!\d)|\sor\s") if item]
    if any(map(_SIGN.match, items)):
        return " or ".join(
            " and ".join(
                f"{field} {'' if _SIGN.match(part) else 'in '}{part}" for part in words.split(item, r"\sand\s")
            )
            for item in items
        )
    spaced = (
        words.in_quotes(item) if " " in item and not re.match(r'["\u201c]|[\w.]+ (?:-|to) [\w.]*\d\Z', item) else item
        for item in items
    )
    return f"{field} in {', '.join(spaced)}"


def _spans(sheet: Sheet) -> dict[int, str]:
    """Return ``when`` or ``unless`` for the column of that name, and for those without a name that follow it."""
    found: dict[int, str] = {}
    for place, name in enumerate(sheet.columns):
        if key(name) in ("when", "unless"):
            found[place] = key(name)
        elif place - 1 in found and _UNNAMED.fullmatch(name) and any(row[place].strip() for row in sheet.rows):
            found[place] = found[place - 1]
    return found


def join_headers(sheet: Sheet, columns: Sequence[str]) -> None:
    """Where the inputs are named in a second row, under a merged ``when``, make one header of the two."""
    spans = _spans(sheet)
    if not spans or not sheet.rows:
        return
    second, then = [cell.strip() for cell in sheet.rows[0]], sheet.find("then")
    inputs = {place: second[place] for place in spans if key(second[place]) not in map(key, columns)}
    names = all(
        _NAME.fullmatch(name) and not re.search(r"\b(is|in|always|between|contains|with)\b", name)
        for name in inputs.values()
    )
    if not (inputs and names and (len(inputs) > 1 or then is None or key(second[then]) in ("", "then"))):
        return
    for place, name in enumerate(second):
        if place in inputs:
            sheet.columns[place] = f"{spans[place]} {name}"
        elif name and _UNNAMED.fullmatch(sheet.columns[place]):
            sheet.columns[place] = name
    del sheet.rows[0], sheet.numbers[0]
    sheet.typed = {(row - 1, place): kind for (row, place), kind in sheet.typed.items() if row}


def condition_columns(sheet: Sheet) -> list[ConditionColumn]:
    """Return the columns that hold conditions, in order."""
    found, spans = [], _spans(sheet)
    for place, name in enumerate(sheet.columns):
        if place in spans:
            found.append(
                ConditionColumn(spans[place] if key(name) == spans[place] else name, spans[place] == "unless", None)
            )
        elif header := INPUT_HEADER.match(name):
            found.append(ConditionColumn(name, header[1].casefold() == "unless", words.unquoted(header[2].strip())))
    return found
