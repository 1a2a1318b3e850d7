"""A rule file and a data table, opened together: each helps to read the other."""

import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lightning_dfdl._files import is_utf_8
from lightning_dfdl.cli.data import DataTable
from lightning_dfdl.cli.options import note, warnings_as_notes
from lightning_dfdl.errors import MissingColumnError, RuleError, SetupError
from lightning_dfdl.rules import AtLeast, AtMost, Implies, Never, NotTogether
from lightning_dfdl.rules.files import RuleFile, parse_range, read_rules, split_list
from lightning_dfdl.rules.rule import Rule, parts
from lightning_dfdl.rules.ruleset import RuleSet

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


@warnings_as_notes()
def open_rules(
    file: Path, labels: str | None, concepts: Sequence[str] | None, *, multilabel: bool, encoding: str | None
) -> RuleFile:
    """Read a rule file that has no problems, and print the doubts about it."""
    names = None if labels is None else split_list(labels)
    found = read_rules(file, names, _concepts(concepts or (), names), multilabel=multilabel, encoding=encoding)
    for doubt in found.checked():
        note(f"Warning: {file}, {doubt}")
    return found


def open_workspace(
    file: Path,
    labels: str | None,
    concepts: Sequence[str] | None,
    data: Path | None,
    *,
    columns: dict[str, Any],
    encoding: str | None = None,
    **space: Any,
) -> tuple[RuleSet, DataTable | None]:
    """Read the rules and the table. Without ``--labels``, those that the table and the rules name are the labels.

    The rules that it returns are fitted to the table's spellings. ``space`` holds further arguments of ``RuleSet``.
    """
    of_rules, of_data = _encodings(encoding, file, data)
    found = open_rules(file, labels, concepts, multilabel=space["multilabel"], encoding=of_rules)
    names = None if labels is None else split_list(labels)
    groups = _concepts(concepts or (), names)
    if names is None and any(isinstance(part, Implies | NotTogether) for rule in found.rules for part in parts(rule)):
        space["multilabel"] = True

    def read_again(names: Sequence[str] | None, header: Sequence[str] | None = None) -> RuleFile:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they were printed the first time
            again = read_rules(file, names, groups, multilabel=space["multilabel"], encoding=of_rules, columns=header)
        again.checked()
        return again

    try:
        with warnings_as_notes():
            table = None if data is None else DataTable(data, found, encoding=of_data, **columns)
    except MissingColumnError as error:
        read_again(names, error.columns)  # which points at the word, if a rule names the column
        raise
    if names is None:
        names = _inferred(found.rules, table, space["multilabel"])
        found = read_again(names)
    with warnings_as_notes():
        rules = RuleSet(found.rules, names, groups, **space)
        if table is not None and (fitted := [table.fitted(rule) for rule in rules]) != found.rules:
            fingerprint, rules = rules.fingerprint, RuleSet(fitted, names, groups, **space)
            vars(rules)["fingerprint"] = fingerprint  # they are still the file's rules
    return rules, table


def _inferred(rules: Sequence[Rule], table: DataTable | None, multilabel: bool) -> list[str]:
    columns = [] if table is None else table.label_names(multilabel, set(_named(rules)))
    seen = sorted(set().union(*columns))
    bounds = [part.p for rule in rules for part in parts(rule) if isinstance(part, AtLeast | AtMost)]
    if len(set(_named(rules))) == 1 and not all(0 <= bound <= 1 for bound in bounds):
        note(f"{next(_named(rules))!r} was taken for a predicted number, since a bound on it is no probability.")
        return [next(_named(rules))]
    by_folded = {name.casefold(): name for name in [*_named(rules), *seen][::-1]}
    absent = sorted(
        {by_folded[name.casefold()] for name in _named(rules)} - {by_folded[name.casefold()] for name in seen}
    )
    numbers = [names for names in columns if names and all(_NUMBER.fullmatch(name) for name in names)]
    if numbers and not all(name.lstrip("-").isdecimal() for name in [*seen, *_named(rules)]):
        raise RuleError(
            f"A column of the table holds numbers, such as {min(numbers[0])}, where the rules name labels. "
            "Say which is which with --labels, in order from 0, such as --labels ham,spam."
        )
    if seen and absent:
        note(f"Warning: the rules name {absent[:10]}, which the table never holds. Pass --labels to check for typos.")
    elif not seen:
        note("The names in `then` were not checked. Pass --labels to check them against the model's.")
    known = {name.casefold() for name in [*_named(rules), *(columns[0] if len(columns) > 1 else ())]}
    if table is not None and table.has_predictions and (new := sorted(n for n in seen if n.casefold() not in known)):
        note(f"The predictions {new[:10]} were taken for labels. Pass --labels, so that junk cannot pass for one.")
    names = sorted(by_folded.values())
    forbids = any(isinstance(part, Never) for rule in rules for part in parts(rule))
    return [*names, OTHER] if not multilabel and (len(names) < 2 or (forbids and not seen)) else names or [OTHER]
