"""A rule file and a data table, opened together: each helps to read the other."""

import copy
import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lightning_dfdl.auditing._table import DataTable
from lightning_dfdl.cli._options import note
from lightning_dfdl.errors import RuleError, SetupError
from lightning_dfdl.rules._file import words
from lightning_dfdl.rules._file.reading import read_rules
from lightning_dfdl.rules._file.when import parse_matcher
from lightning_dfdl.rules.consequences import Never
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
        concepts[name] = words.items(members)
        if len(labels) == 1 and concepts[name] != list(labels):
            edges: Any = parse_matcher("between", members, None, decimal_comma=False)
            concepts[name] = (edges.low, edges.high)
    return concepts


def _named(rules: Sequence[Rule]) -> Iterator[str]:
    return (name for rule in rules for part in parts(rule) for name in getattr(part, "concepts", ()))


def open_workspace(
    file: Path,
    labels: str | None,
    concepts: Sequence[str] | None,
    data: Path | None,
    *,
    columns: dict[str, Any],
    **space: Any,
) -> tuple[RuleSet, DataTable | None]:
    """Read the rules and the table. Without ``--labels``, those that the table and the rules name are the labels."""
    names = None if labels is None else words.items(labels)
    groups = _concepts(concepts or (), names)
    found = read_rules(file, names, groups, multilabel=space["multilabel"])
    doubts = found.checked()
    table = None if data is None else DataTable(data, found.rules, **columns)
    if names is None:
        names = _inferred(found.rules, table, space["multilabel"])
        found = read_rules(file, names, {}, multilabel=space["multilabel"])
        found.checked()
    for doubt in doubts:
        note(f"Warning: {file}, {doubt}")
    rules = RuleSet(found.rules, names, groups, **space)
    if table is not None and table.input_name is not None:
        pointed = RuleSet([_pointed(rule, table.input_name) for rule in rules], names, groups, **space)
        vars(pointed)["fingerprint"] = rules.fingerprint  # they are still the file's rules
        rules = pointed
    return rules, table


def _pointed(rule: Rule, column: str) -> Rule:
    """Return the rule with ``column`` wherever it has no field."""

    def point(piece: Any) -> Any:
        if piece is None or piece.field is not None:
            return piece
        twin = copy.copy(piece)
        vars(twin)["field"] = column
        return twin

    return dataclasses.replace(rule, when=point(rule.when), counterfactual=point(rule.counterfactual))


def _inferred(rules: Sequence[Rule], table: DataTable | None, multilabel: bool) -> list[str]:
    columns = [] if table is None else table.label_names(multilabel)
    seen = sorted(set().union(*columns))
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
    names = sorted(by_folded.values())
    forbids = any(isinstance(part, Never) for rule in rules for part in parts(rule))
    return [*names, OTHER] if not multilabel and (len(names) < 2 or (forbids and not seen)) else names or [OTHER]
