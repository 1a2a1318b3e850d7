"""Floors and ceilings that work against a direction. No row breaks both, but a guard's step at their edge does."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import date, timedelta
from typing import Any, NamedTuple

import numpy as np

from lightning_dfdl.auditing.contradictions import at_most, example_of
from lightning_dfdl.drawing.index import RowIndex
from lightning_dfdl.drawing.sweeps import Sweep
from lightning_dfdl.errors import RuleError
from lightning_dfdl.frames import Field, Frame
from lightning_dfdl.frames.cells import plain
from lightning_dfdl.rules import Always, Rule, RuleSet
from lightning_dfdl.rules.compiled import tightest
from lightning_dfdl.rules.matchers import And, fields_of, leaves
from lightning_dfdl.rules.rule import swept
from lightning_dfdl.rules.satisfying import can_satisfy
from lightning_dfdl.rules.terms import Trend
from lightning_dfdl.tables.sheet import key

_ROWS_SWEPT = 10  # for each bound
_STEPS = [sign * 10**power for sign in (-1, 1) for power in (0, 2, 4)]


class Undoing(NamedTuple):
    """A bound that ends or begins the wrong way round, between two values of a direction's field."""

    direction: Rule
    bound: Rule
    field: Field
    start: object
    end: object


class _Direction:
    """One direction, with the rules that read its field and bound its score."""

    def __init__(self, rules: RuleSet, rule_index: int) -> None:
        self._rules, self._index, self.rule = rules, rule_index, rules[rule_index]
        direction, term = swept(self.rule), rules.compiled.terms[rule_index][0]
        assert direction is not None and isinstance(term, Trend)
        self.field, self.categories, self._sign = direction.field, direction.categories, term.sign
        self._bounds = rules.compiled.bounds_on(term.atoms)
        bounded = np.flatnonzero(np.isfinite(self._bounds).any(axis=1) & ~rules.compiled.hints).tolist()
        self.bounding = [n for n in bounded if any(map(self.reads, fields_of(rules[n].when) or ()))]

    def reads(self, field: Field) -> bool:
        """Return whether a field is the one that it sweeps."""
        return key(str(field)) == key(str(self.field))

    def along(self, rows: Frame, data: Frame, bounding: list[int]) -> Iterator[Undoing]:
        """Sweep some rows over the data's range, and yield those of some bounds that step against the direction."""
        conditions = self._rules.compiled.conditions
        whens = [conditions.rules[n].when for n in (self._index, *bounding)]
        bound = [And((when,)).bound(data) for when in whens]
        sweep = Sweep(self.rule, data.domain(self.field), [leaf for when in bound for leaf in leaves(when)])
        points = np.sort(np.hstack([np.tile(sweep.grid(rows), (len(rows), 1)), sweep.crossings(rows)]), axis=1)
        cells = sweep.cells_at(points.ravel())
        frame = rows.take(np.arange(len(rows)).repeat(points.shape[1])).edited({self.field: cells})
        applies, *matches = (when.truth(frame) for when in bound)
        steps = np.flatnonzero(applies[:-1] & applies[1:] & (np.arange(1, len(frame)) % points.shape[1] > 0))
        start, end = (np.transpose(matches)[own] for own in (steps, steps + 1)[:: self._sign])
        bounds = self._bounds[bounding]
        against = start & (bounds[:, 0] > tightest(end, bounds)[0][:, None])
        against |= end & (bounds[:, 1] < tightest(start, bounds)[1][:, None])
        for place in np.flatnonzero(against.any(axis=0)).tolist():
            step = steps[against[:, place].argmax()]
            yield Undoing(
                self.rule, self._rules[bounding[place]], self.field, plain(cells[step]), plain(cells[step + 1])
            )


def _directions(rules: RuleSet) -> list[_Direction]:
    found = (_Direction(rules, rule_index) for rule_index, rule in enumerate(rules) if swept(rule))
    return [direction for direction in found if direction.bounding]


def undoing_on(rules: RuleSet, rows: Frame, data: Frame) -> Iterator[Undoing]:
    """Yield what some rows show, as each direction's field moves over its range in the data."""
    directions = _directions(rules)
    matched = RowIndex.of_frame(rules, rows, precedence=False).rows_by_rule if directions else []
    for direction in directions:
        chosen = np.unique(
            np.concatenate([matched[n][:: len(matched[n]) // _ROWS_SWEPT + 1] for n in direction.bounding])
        )
        yield from direction.along(rows.take(chosen), data, direction.bounding) if len(chosen) else ()


def undoing_foreseen(rules: RuleSet) -> Iterator[Undoing]:
    """The same without data, on made-up rows."""
    directions = _directions(rules)
    for place, other in at_most((place, n) for place, own in enumerate(directions) for n in own.bounding):
        direction = directions[place]
        both = And(tuple(rule.when for rule in (direction.rule, rules[other]) if type(rule.when) is not Always))
        examples = (
            example_of(And(branch), fields_of(both)) for branch in (both.branches() if can_satisfy(both) else ())
        )
        found = (own for example in examples if example for own in _around(rules, direction, other, example))
        yield from filter(None, [next(found, None)])


def _around(rules: RuleSet, direction: _Direction, other: int, example: dict[Any, Any]) -> list[Undoing]:
    field = next(filter(direction.reads, example))
    with suppress(RuleError, TypeError):  # only data can put its categories in order
        unit = timedelta(1) if isinstance(example[field], date | timedelta) else 1
        values = [example[field], *(direction.categories or (example[field] + step * unit for step in _STEPS))]
        if isinstance(values[0], int | float) and values[0] >= 0:  # counts and amounts are never negative
            values = [value for value in values if value >= 0]
        frame = rules.compiled.conditions.frame([example | {field: value} for value in values])
        covering = [n for n in direction.bounding if set(fields_of(rules[n].when) or ()) <= example.keys()]
        return [own for own in direction.along(frame.take(np.arange(1)), frame, covering) if own.bound is rules[other]]
    return []
