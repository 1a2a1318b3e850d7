"""A rule file and a data table, opened together: each helps to read the other."""

import difflib
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lightning_dfdl._files import is_utf_8, named_with_digest
from lightning_dfdl.cli.options import note, warnings_as_notes
from lightning_dfdl.cli.outcomes import Outcomes, column_of
from lightning_dfdl.errors import MissingColumnError, RuleError, SetupError
from lightning_dfdl.frames import Frame
from lightning_dfdl.frames.records import TEXT
from lightning_dfdl.rules import Implies, Never, NotTogether
from lightning_dfdl.rules.consequences import Bound
from lightning_dfdl.rules.data_files import DataFile
from lightning_dfdl.rules.files import RuleFile, parse_range, read_rules, split_list
from lightning_dfdl.rules.rule import Rule, parts
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.tables import Table
from lightning_dfdl.tables.sheet import key

OTHER = "(any other)"
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?\s*%?", re.IGNORECASE)


def _concepts(options: Sequence[str], labels: Sequence[str] | None) -> dict[str, Any]:
    concepts: dict[str, Any] = {}
    for option in options:
        name, _, members = (piece.strip() for piece in option.partition("="))
        if not name or not members or labels is None:
            raise SetupError(f"--concept {option!r} needs the form 'name=a,b', and --labels beside it.")
        concepts[name] = split_list(members)
        if len(labels) == 1 and concepts[name] != list(labels):
            edges = parse_range(members)
            concepts[name] = (edges.low, edges.high)
    return concepts


def _named(rules: Sequence[Rule]) -> Iterator[str]:
    return (name for rule in rules for part in parts(rule) for name in part.names)


def _encodings(encoding: str | None, file: Path, data: Path | None) -> tuple[str | None, str | None]:
    """One option serves two files, so it leaves alone the one that is UTF-8 where the other is not."""
    if encoding is None or data is None:
        return encoding, encoding
    first, second = is_utf_8(file), is_utf_8(data)
    return None if first and not second else encoding, None if second and not first else encoding


@dataclass(frozen=True)
class Sheet:
    """A rule file, with the options that say how to read it. Those from ``multilabel`` on are ``RuleSet``'s."""

    file: Path
    labels: str | None
    concepts: Sequence[str] | None
    encoding: str | None = None
    tab: str | None = None
    multilabel: bool = False
    regression: bool = False
    threshold: float = 0.5
    outputs: Any = None
    missing: Sequence[str] | None = None

    @property
    def names(self) -> list[str] | None:
        """The labels, if they were given."""
        return None if self.labels is None else split_list(self.labels)

    def read(self, names: Sequence[str] | None, header: Sequence[str] | None = None) -> RuleFile:
        """Read the file, given the labels and the table's columns as far as they are known."""
        groups = _concepts(self.concepts or (), self.names)
        return read_rules(
            self.file,
            names,
            groups,
            multilabel=self.multilabel,
            regression=self.regression,
            encoding=self.encoding,
            tab=self.tab,
            columns=header,
        )

    @warnings_as_notes()
    def opened(self) -> RuleFile:
        """Read a file that has no problems, and print the doubts about it."""
        found = self.read(self.names)
        for doubt in found.checked():
            note(f"Warning: {self.file}, {doubt}")
        return found

    def read_again(self, names: Sequence[str] | None, header: Sequence[str] | None = None) -> list[Rule]:
        """As ``read``, for a file whose doubts have been printed."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = self.read(names, header)
        found.checked()
        return found.rules


class Columns(NamedTuple):
    """The options that name a table's columns. ``label`` is ``False`` for a command that reads no labels."""

    text: str | None = None
    lists: Sequence[str] | None = None
    label: str | Literal[False] | None = False
    predictions: Sequence[str] = ()
    by: Sequence[str] = ()


class Data(NamedTuple):
    """A table's cells, its rows as the rules read them, and what else it says of each."""

    table: Table
    frame: Frame
    outcomes: Outcomes


@warnings_as_notes()
def open_workspace(
    sheet: Sheet, data: Path | None, columns: Columns, *, bare: bool = True
) -> tuple[RuleSet, Data | None]:
    """Read the rules and the table. Without ``--labels``, those that the table and the rules name are the labels.

    With ``bare``, a row is its text alone where the rules read nothing else.
    """
    of_rules, of_data = _encodings(sheet.encoding, sheet.file, data)
    found = (sheet := replace(sheet, encoding=of_rules)).opened()
    stated, names, opened = found.rules, sheet.names, None
    if names is None and any(isinstance(part, Implies | NotTogether) for rule in stated for part in parts(rule)):
        sheet = replace(sheet, multilabel=True)
    if data is not None:
        inputs = (None, TEXT) if found.version > 1 else (None,)
        required = [columns.label, *columns.by, *(name for name in columns.predictions if column_of(name) == name)]
        try:
            file = DataFile(
                data, stated, required, lists=columns.lists or (), text=columns.text, inputs=inputs, encoding=of_data
            )
        except MissingColumnError as error:
            sheet.read_again(names, error.columns)  # which points at the word, if a rule names the column
            raise
        outcomes = Outcomes(file.table, columns.label, columns.predictions, columns.by)
        aside = [*outcomes.by, *(place for place, name in enumerate(file.table.columns) if key(name) == "label")]
        opened = Data(file.table, file.frame(sheet.missing or (), outcomes.places, aside, bare=bare), outcomes)
    if names is None:
        stated = sheet.read_again(names := _inferred(stated, opened, sheet))
    space = {name: getattr(sheet, name) for name in ("multilabel", "threshold", "outputs")}
    groups = _concepts(sheet.concepts or (), sheet.names)
    rules = RuleSet(stated, names, groups, regression=sheet.regression or None, missing=sheet.missing or (), **space)
    rules.origin = named_with_digest("sheet", sheet.file)
    return rules, opened and opened._replace(frame=rules.compiled.conditions.frame(opened.frame))


def _inferred(rules: Sequence[Rule], data: Data | None, sheet: Sheet) -> list[str]:
    named = list(dict.fromkeys(_named(rules)))
    bounds = [part for rule in rules for part in parts(rule) if isinstance(part, Bound)]
    if (sheet.regression and len(named) > 1) or not all(bound.plain for bound in bounds):
        raise RuleError("The rules name several numbers. Pass --regression, and the model's outputs as --labels.")
    if len(named) == 1 and (sheet.regression or not all(0 <= bound.p <= 1 for bound in bounds)):
        note(
            f"{named[0]!r} was taken for a predicted number."
            + " A bound on it is no probability." * (not sheet.regression)
        )
        return named
    if data is not None and not sheet.multilabel and (own := data.outcomes.labels_by_header(named, sheet.regression)):
        return own
    true, predicted = (set(), set()) if data is None else data.outcomes.label_names(sheet.multilabel, named)
    seen = sorted(true | predicted)
    numbers = [names for names in (true, predicted) if names and all(_NUMBER.fullmatch(name) for name in names)]
    if numbers and not all(name.lstrip("-").isdecimal() for name in [*seen, *named]):
        raise RuleError(
            f"A column of the table holds numbers, such as {min(numbers[0])}, where the rules name labels. "
            "Say which is which with --labels, in order from 0, such as --labels ham,spam."
        )
    known, true, predicted = ({name.casefold() for name in own} for own in (named, true, predicted))
    by_folded, unconfirmed = {name.casefold(): name for name in [*named, *seen][::-1]}, predicted - known - true
    for name in (name.casefold() for name in _restricted(rules)):
        others = sorted(unconfirmed if name in true else predicted - known)
        if rivals := difflib.get_close_matches(name, others, cutoff=0.8 if name in predicted else 0):
            raise RuleError(
                f"The rules speak of {by_folded[name]!r}, and the table predicts {by_folded[rivals[0]]!r}, which may "
                f"mean "
                "the same. Use the table's word in the rules, or list all the labels with --labels."
            )
    if seen and (absent := sorted(by_folded[name] for name in known - true - predicted)):
        note(f"Warning: the rules name {absent[:10]}, which the table never holds. Pass --labels to check for typos.")
    elif not seen:
        note("The names in `then` were not checked. Pass --labels to check them against the model's.")
    if new := sorted(by_folded[name] for name in unconfirmed):
        note(f"The predictions {new[:10]} were taken for labels. Pass --labels, so that junk cannot pass for one.")
    names = sorted(by_folded.values())
    forbids = any(isinstance(part, Never) for rule in rules for part in parts(rule))
    return [*names, OTHER] if not sheet.multilabel and (len(names) < 2 or (forbids and not seen)) else names or [OTHER]


def _restricted(rules: Sequence[Rule]) -> Iterator[str]:
    """Yield the labels that could slip past a rule under another spelling."""
    for part in (part for rule in rules for part in parts(rule)):
        yield from part.labels if isinstance(part, Implies) else part.names * isinstance(part, Never | NotTogether)
