"""Columns that no rule reads. One that was meant to be read would silently change or drop a rule, so it is an error."""

import difflib
import re
from collections.abc import Sequence

from lightning_dfdl.rules.files.cells import SWITCHES, Cells, looks_like_a_condition
from lightning_dfdl.rules.files.decision_tables import INPUT_HEADER
from lightning_dfdl.rules.rule import LEVELS
from lightning_dfdl.tables.sheet import key

_OF_FORMAT_1 = ("field", "value", "probability")
_HARMLESS = ("name", "source")
_SWITCH_NAMES = ("active", "inactive", "disabled", "inuse", "on", "off", "status", "switchedoff", "switchedon")
_COMPARISON = re.compile(r"(?:[<>\u2264\u2265]=?|!=)\s*[-$\d.]|[\[(]\s*-?\d[^\])]*(?:\.\.|,)[^\])]*\d\s*[\])]\Z")


def slip_of(header: str, columns: Sequence[str]) -> str | None:
    """Return the column that a header is one slip from, if there is one."""
    for name in columns:
        if difflib.SequenceMatcher(None, key(header), key(name)).ratio() >= (
            0.75 if name in ("when", "unless") else 0.8
        ):
            return name
    return None


def is_reserved(note: str, columns: Sequence[str]) -> bool:
    """Return whether a note of this name would be read as a column of the rule, or be refused as a slip for one."""
    slip = slip_of(note, [name for name in columns if name not in _HARMLESS])
    return bool(slip or key(note) in ("match", *_HARMLESS) or looks_like_a_condition(note) or INPUT_HEADER.match(note))


def question_notes(cells: Cells) -> None:
    """Note the problems of the columns that are kept as notes."""
    sheet = cells.sheet
    for name, place in cells.notes.items():
        texts = {row: own[place].strip() for row, own in enumerate(sheet.rows) if own[place].strip()}
        words, near = {text.casefold() for text in texts.values()}, slip_of(name, ("when", "unless", *cells.unused))
        compared = [row for row, text in texts.items() if _COMPARISON.match(text)]
        if near and near not in _HARMLESS and (rows := [row for row in texts if not cells.text(row, near)]):
            sheet.report(rows[0], place, f"No rule reads this column. Did you mean {near!r}? If not, rename it.")
        elif near in cells.unused:
            sheet.doubt("header", f"{name!r} is kept as a note. Did you mean {near!r}?")
        elif not texts:
            continue
        elif key(name) == "match":
            sheet.report(min(texts), place, "It belongs to format 1. State the condition under 'when'.")
        elif looks_like_a_condition(name):
            sheet.report(
                min(texts),
                place,
                "No rule reads this column. State conditions under 'when' and 'unless', or rename it.",
            )
        elif compared:
            sheet.report(
                compared[0], place, f"It reads like a condition, and no rule reads this column. Head it 'when {name}'."
            )
        elif "level" in cells.unused and "must" in words and words <= set(LEVELS):
            sheet.report(min(texts), place, "It holds levels, and no rule reads this column. Head it 'level'.")
        elif key(name) in _SWITCH_NAMES and words & {*SWITCHES, "disabled", "inactive"}:
            sheet.report(
                min(texts), place, "It reads like a switch, and switches nothing. Head it 'enabled', or rename it."
            )
        elif key(name) in _OF_FORMAT_1:
            sheet.doubt("header", f"{name!r} is kept as a note, and changes no rule. Use when, unless and then.")
