"""Where rules meet rows. Every door matches through here, so a row gets one answer wherever it comes in."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from lightning_dfdl.errors import RuleError
from lightning_dfdl.frames import CellError, Door, Field, Frame, Use, frame_of
from lightning_dfdl.frames.column import Bools, Indexer, Ints
from lightning_dfdl.rules.matchers import Condition, Equals, Function, as_condition, leaves, uses_of
from lightning_dfdl.rules.rule import Rule, failure, swept
from lightning_dfdl.tables.sheet import key

Where = Callable[[int], str]  # names a row of a frame, for an error
_WORTH_AN_INDEX = 16  # rules
_BINDINGS_KEPT = 64


def named_rows(name: str, numbers: Sequence[int] | Ints | None = None) -> Where:
    """Return what errors call each row of a frame: by its place, or by its number in a data set or a file."""
    return lambda row: f"{name} row {row if numbers is None else numbers[row]}"


def among(where: Where, rows: Ints) -> Where:
    """Return what errors call each of some of a frame's rows."""
    return lambda row: where(rows[row])


def door_of(rules: Sequence[Rule], missing: Iterable[object] = ()) -> Door:
    """Return how some rules read each column."""
    numeric = [own.field for rule in rules if (own := swept(rule)) and own.over and not own.categories]
    plain = (leaf for rule in rules for leaf in leaves(rule.when))
    return Door(uses_of(plain, numeric, missing), Use.of((), missing, typed=False))


class Binding:
    """Conditions as they read columns of certain types, with an index from words and values to the conditions."""

    def __init__(self, rules: Sequence[Rule], frame: Frame) -> None:
        self._uses = frame.door.uses
        self.whens: list[Condition] = []
        for rule in rules:
            try:
                self.whens.append(as_condition(rule.when).bound(frame))
            except RuleError as error:
                raise RuleError(f"Rule {rule.name!r} cannot be matched. {error}") from None

    @cached_property
    def has_functions(self) -> bool:
        """Whether some condition runs a user's function."""
        return any(isinstance(leaf, Function) for when in self.whens for leaf in leaves(when))

    @cached_property
    def _index(self) -> tuple[list[int], dict[tuple[Field, Indexer], dict[Hashable, list[int]]]]:
        always, tables = [], defaultdict[tuple[Field, Indexer], dict[Hashable, list[int]]](dict)
        for rule_index, when in enumerate(self.whens):
            if (anchors := when.anchors(self._uses)) is None:
                always.append(rule_index)
            for field, indexer, anchor in anchors or ():
                tables[field, indexer].setdefault(anchor, []).append(rule_index)
        return always, tables

    def candidates(self, frame: Frame) -> Iterable[int]:
        """Return the conditions that some row may meet, without trying each of them."""
        if len(self.whens) < _WORTH_AN_INDEX:
            return range(len(self.whens))
        always, tables = self._index
        found = set(always)
        for (field, indexer), table in tables.items():
            keys: Iterable[Hashable] = table
            with suppress(RuleError):  # the rules themselves then meet the cell, so that the error names one
                column = frame.column(field)
                column = column.items[0] if column.items else column
                keys = table if column.numeric else table.keys() & column.index(indexer).keys()
            found.update(*(table[own] for own in keys))
        return sorted(found)


class Conditions:
    """The ``when`` of some rules. They are bound once for each set of column types that they meet."""

    def __init__(self, rules: Sequence[Rule], door: Door) -> None:
        self.rules, self.door = rules, door
        plain = [leaf for rule in rules for leaf in leaves(rule.when)]
        self.fields = list(dict.fromkeys(field for leaf in plain for field in leaf.fields))
        self._may_be_columns = {key(leaf.other) for leaf in plain if isinstance(leaf, Equals) and leaf.other}
        self._bindings: dict[Hashable, Binding] = {}

    def frame(self, rows: Any) -> Frame:
        """Return any rows as a frame that reads cells as these rules do."""
        return frame_of(rows, replace(self.door, aliases={}, types={}))

    def binding(self, frame: Frame) -> Binding:
        """Return the conditions as they read this frame, or refuse a rule that could never mean what it says."""
        names = frame.names if self._may_be_columns else ()
        others = [name for name in names if isinstance(name, str) and key(name) in self._may_be_columns]
        try:
            types = (*others, *(frame.type_of(field) for field in (*self.fields, *others)))
        except RuleError:
            return Binding(self.rules, frame)  # which names the rule
        if types not in self._bindings:
            if len(self._bindings) > _BINDINGS_KEPT:
                self._bindings.clear()
            self._bindings[types] = Binding(self.rules, frame)
        return self._bindings[types]

    def truth(self, rule_index: int, when: Condition, frame: Frame, where: Where, asked: Bools | None = None) -> Bools:
        """Return where a bound condition of a rule holds, naming the rule and the row if it cannot be read."""
        try:
            found: Bools = when.truth(frame, asked)
        except RuleError as error:
            place = where(error.row if isinstance(error, CellError) else 0)
            raise failure(self.rules[rule_index], "matcher", place, error) from error.__cause__
        return found if asked is None else found & asked

    def readable_truth(self, rule_index: int, when: Condition, frame: Frame) -> tuple[Bools, dict[int, str]]:
        """As ``truth``, but a row that cannot be read fails, and what is wrong with it is returned by its place."""
        with suppress(CellError):
            return when.truth(frame), {}
        found, problems, waiting = np.zeros(len(frame), dtype=bool), {}, [np.arange(len(frame))]
        while waiting:
            rows = waiting.pop()
            try:
                found[rows] = when.truth(frame.take(rows)) if len(rows) else False
            except CellError as error:
                problems[int(rows[error.row])] = (
                    f"The condition of rule {self.rules[rule_index].name!r} failed. {error}"
                )
                waiting += np.array_split(np.delete(rows, error.row), 2)
        return found, problems

    def matches(self, frame: Frame, where: Where, wanted: Bools | None = None) -> Bools:
        """Return (rows, rules): where each ``when`` holds. A rule that is not ``wanted`` matches nothing."""
        found = np.zeros((len(self.rules), len(frame)), dtype=bool)
        if len(frame):
            binding = self.binding(frame)
            for rule_index in binding.candidates(frame):
                if wanted is None or wanted[rule_index]:
                    found[rule_index] = self.truth(rule_index, binding.whens[rule_index], frame, where)
        return found.T
