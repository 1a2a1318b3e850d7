"""Which rules each row of a data set matches, found once and kept in flat arrays."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from lightning_dfdl.errors import DataError, RuleError
from lightning_dfdl.frames import Domain, Field, Frame
from lightning_dfdl.rules.binding import named_rows
from lightning_dfdl.rules.generators import CellEdit, is_built_in
from lightning_dfdl.rules.predictions import Bools, Ints
from lightning_dfdl.rules.rule import Rule, failure, swept
from lightning_dfdl.rules.ruleset import RuleSet

_MATCHES_AT_ONCE = 2**23


def fields_drawn(rule: Rule) -> tuple[Field, ...]:
    """Return the fields whose values in the data a rule's counterfactuals go by."""
    if direction := swept(rule):
        return (direction.field,)
    generator = rule.counterfactual
    return generator.fields if is_built_in(generator) and not isinstance(generator, CellEdit) else ()  # type: ignore[union-attr]


def parts_of(rules: RuleSet, frame: Frame, most: int = 2**15) -> Iterator[tuple[Ints, Frame]]:
    """Yield a frame's rows, with their numbers, as many at a time as can be matched in a few megabytes."""
    rules.compiled.conditions.binding(frame)  # on all rows, since a part may not show a column's type
    size = min(max(_MATCHES_AT_ONCE // len(rules), 1), most)
    for start in range(0, len(frame), size):
        rows = np.arange(start, min(start + size, len(frame)))
        yield rows, frame if len(rows) == len(frame) else frame.take(rows)


class RowIndex:
    """A sparse rows-by-rules table. Flat arrays, unlike lists, are not copied page by page into forked workers.

    With ``precedence``, a rule that yields to a higher level on a row does not match it, and musts that conflict are
    an error. A row that is in none of the ``parts`` matches nothing.

    Attributes:
        support: How many rows each rule matches.
        overruled: On how many more it yields.
        domains: For each field that counterfactuals set, its values in each part.
    """

    def __init__(
        self,
        rules: RuleSet,
        parts: Iterable[tuple[Ints, Frame]],
        count: int,
        name: str,
        numbers: Sequence[int] | None = None,
        *,
        precedence: bool = True,
    ) -> None:
        compiled, sizes, found = rules.compiled, np.zeros(count + 1, dtype=np.int64), [np.zeros(0, dtype=np.int32)]
        self.overruled: Ints = np.zeros(len(rules), dtype=np.int64)
        self.domains: dict[Field, list[Domain]] = defaultdict(list)
        drawn = {field: rule for rule in rules for field in fields_drawn(rule)}
        swept_fields = {direction.field for rule in rules if (direction := swept(rule))}
        for rows, frame in parts:
            named = named_rows(name, rows if numbers is None else np.asarray(numbers)[rows])
            matches = compiled.conditions.matches(frame, named)
            standing = compiled.standing_in_rows(matches, named) if precedence else matches
            self.overruled += 0 if standing is matches else matches.sum(axis=0) - standing.sum(axis=0)
            matched, places = np.nonzero(standing.T)
            sizes[rows + 1] = np.bincount(places, minlength=len(rows))
            found.append(matched[np.argsort(places, kind="stable")].astype(np.int32))
            for field, rule in drawn.items():
                try:  # of long series, the first part shows enough
                    if field in swept_fields or not (self.domains[field] and frame.type_of(field).listed):
                        self.domains[field].append(frame.domain(field).detached())
                except RuleError as error:
                    raise failure(
                        rule, "direction" if swept(rule) else "counterfactual generator", named(0), error
                    ) from None
        self._starts, self._matched = sizes.cumsum(), np.concatenate(found)
        self.support: Ints = np.bincount(self._matched, minlength=len(rules))

    @classmethod
    def of_frame(
        cls, rules: RuleSet, frame: Frame, numbers: Sequence[int] | None = None, *, precedence: bool = True
    ) -> "RowIndex":
        """Match every row of a frame. ``numbers`` are their rows in a file, for errors."""
        if len(frame) == 0:
            raise DataError("There are no rows. Give at least one.")
        return cls(rules, parts_of(rules, frame), len(frame), "data", numbers, precedence=precedence)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def rules_of(self, row: int) -> list[int]:
        """Return the rules that a row matches."""
        return list(self._matched[self._starts[row] : self._starts[row + 1]].tolist())

    def of_rows(self, rows: Ints) -> Bools:
        """Return the (rows, rules) matches of some rows."""
        sizes = self._starts[rows + 1] - self._starts[rows]
        places = np.arange(len(rows)).repeat(sizes)
        entries = np.arange(len(places)) + (self._starts[rows] - sizes.cumsum() + sizes)[places]
        found = np.zeros((len(rows), len(self.support)), dtype=bool)
        found[places, self._matched[entries]] = True
        return found

    def pairs(self) -> tuple[Ints, Ints]:
        """Return the row and the rule of every match."""
        return np.repeat(np.arange(len(self)), np.diff(self._starts)), self._matched.astype(np.int64)

    @cached_property
    def rows_by_rule(self) -> list[Ints]:
        """The rows that each rule matches."""
        rows, matched = self.pairs()
        return np.split(rows[np.argsort(matched, kind="stable")], np.cumsum(self.support)[:-1])
