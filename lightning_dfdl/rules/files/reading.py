"""Reading a rule file of either format."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lightning_dfdl._files import StrPath
from lightning_dfdl.errors import RuleError
from lightning_dfdl.migrations import sheet_1
from lightning_dfdl.rules.files import rows
from lightning_dfdl.rules.files.labels import Labels
from lightning_dfdl.rules.files.table import VERSION, from_entries, read_table
from lightning_dfdl.rules.rule import Rule
from lightning_dfdl.tables.sheet import Problem, listing


@dataclass
class RuleFile:
    """What could be read of a file, and what could not."""

    path: StrPath
    version: int
    rules: list[Rule]
    problems: list[Problem]

    def checked(self) -> list[Problem]:
        """Raise an error that lists every problem, or else return the mere doubts."""
        if not all(problem.doubt for problem in self.problems):
            raise RuleError(listing(self.path, self.problems))
        if not self.rules:
            raise RuleError(f"{self.path} holds no rules. Add a row below the header, or switch one on.")
        return self.problems


@contextmanager
def _no_collections() -> Iterator[None]:
    """Reading makes millions of objects that all stay alive, and the collector would walk them again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_no_collections()
def read_rules(
    path: StrPath,
    labels: Sequence[str] | None,
    concepts: Mapping[str, Any],
    *,
    multilabel: bool,
    regression: bool | None = None,
    encoding: str | None = None,
    tab: str | None = None,
    columns: Sequence[str] | None = None,
) -> RuleFile:
    """Read a file. Without ``labels`` the names in ``then`` go unchecked, and without ``columns`` the fields do."""
    known = Labels(labels, concepts, multilabel=multilabel, regression=bool(regression))
    sheet, version = read_table(path, encoding, tab)
    rules = sheet_1.read_rows(sheet, known) if version == 1 else rows.read_rows(sheet, known, columns)
    problems = (problem._replace(doubt=problem.doubt and not problem.unread) for problem in sheet.problems)
    return RuleFile(path, version, rules, list(dict.fromkeys(problems)))


def rules_of_rows(
    entries: list[dict[str, str]], labels: Sequence[str], concepts: Mapping[str, Any], *, regression: bool
) -> list[Rule]:
    """Undo ``rows_of_rules``, for rules about one label or one value."""
    sheet = from_entries(name := "The stored sheet", entries, VERSION)
    rules = rows.read_rows(sheet, Labels(labels, concepts, multilabel=False, regression=regression), None)
    RuleFile(name, VERSION, rules, sheet.problems).checked()
    return rules
