"""The musts as the guard inside a ``TableModel`` gets them, so that it undoes no direction.

A guard that only holds scores between floors and ceilings keeps their order. So each decision becomes such a bound, and
a bound whose condition reads a directed column has to start, and never end, as that column moves the way it pushes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lightning_dfdl.errors import RuleError
from lightning_dfdl.frames import Field, Frame
from lightning_dfdl.frames.cells import SECOND
from lightning_dfdl.rules import AtLeast, AtMost, Rule, RuleSet
from lightning_dfdl.rules.consequences import Consequence
from lightning_dfdl.rules.matchers import Between, Condition, Equals, Function, Missing, OneOf, Or, as_condition, leaves
from lightning_dfdl.rules.matchers.arithmetic import Cell, Constant, Expression, Operation
from lightning_dfdl.rules.matchers.comparisons import Relation
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.rules.terms import SLACK, Atoms, Forbidden, Linear, Range, Term, Wanted
from lightning_dfdl.tabular.columns import Reading

_LEAD = 2e-3  # of a decision over its threshold, as a share of the room beside that. Half precision keeps it
_BAND = 4 * SLACK


class Slope(NamedTuple):
    """A direction that is built in: the score of ``atoms`` moves with ``sign`` as a column goes through ``span``."""

    rule: Rule
    column: Reading
    atoms: Atoms
    sign: int
    span: tuple[float, float]


def as_bounds(part: Consequence, space: OutputSpace) -> Iterator[Consequence]:
    """Yield a consequence with its decisions as floors and ceilings.

    The guard masks a forbidden label only in rows where it wins. A risk of 40% would become 100%, and one of 60% stay.
    """
    for term in space.terms_of(part):
        if space.regression or not isinstance(term, Wanted | Forbidden):
            yield part
            continue
        banned = [atom for atom in range(len(space.atoms)) if (atom in term.atoms) == isinstance(term, Forbidden)]
        if not banned:
            yield part
        elif space.binary:
            label, lead = space.atoms[1], _LEAD * min(space.threshold, 1 - space.threshold)
            yield AtLeast(label, space.threshold + lead) if banned == [0] else AtMost(label, space.threshold - lead)
        else:
            yield from (AtMost(space.atoms[atom], 0.0) for atom in banned)


def bands_around(terms: Sequence[Term], space: OutputSpace) -> list[tuple[float, float]]:
    """Return narrow intervals around the bounds on a lone score.

    The guard leaves a score that is a hair under its floor, and lifts a lower one to a hair above. Scores that stay
    out of these intervals keep their order.
    """
    if not (space.binary or space.regression):
        return []
    edges = space.edges.ravel().tolist() if space.regression else []
    for term in (term for term in terms if isinstance(term, Range)):
        edges += [1 - end if term.atoms == (0,) else end for end in (term.low, term.high)]
    edges += [term.low / term.factors[0] for term in terms if isinstance(term, Linear) and not term.columns]
    bands: list[tuple[float, float]] = []
    for edge in sorted(filter(math.isfinite, edges)):
        room = _BAND * (max(abs(edge), 0.1) if space.regression else 1)
        start = bands.pop()[0] if bands and bands[-1][1] >= edge - room else edge - room
        bands.append((start, edge + room))
    return bands


def reads(when: Condition, name: Field, example: Frame) -> bool:
    """Return whether a condition may read a column. A function may read any."""
    for leaf in leaves(when):
        fields = [*leaf.fields, *([leaf.other] if isinstance(leaf, Equals) and leaf.other else [])]
        if isinstance(leaf, Function) or None in fields or name in map(example.name_of, fields):
            return True
    return False


def _push(term: Term, atoms: Atoms, space: OutputSpace) -> int:
    """Return 1 if a bound can only raise the score of some atoms, -1 if it can only lower it, and otherwise 0."""
    if isinstance(term, Linear):
        return int(np.sign(term.factors[0]))
    if not isinstance(term, Range):
        return 0
    side, bounded, own = 1 if term.high == math.inf else -1, set(term.atoms), set(atoms)
    if bounded <= own or own <= bounded:
        return side
    return -side if bounded.isdisjoint(own) or len(bounded | own) == len(space.atoms) else 0


class Alignment:
    """Makes one must's condition agree with one direction.

    Args:
        example: A row with the training table's names and kinds.
    """

    def __init__(self, must: Rule, terms: Sequence[Term], slope: Slope, rules: RuleSet, example: Frame) -> None:
        self._must, self._slope, self._rules, self._example = must, slope, rules, example
        pushes = {_push(term, slope.atoms, rules.compiled.space) for term in terms}
        self._side = slope.sign * pushes.pop() if len(pushes) == 1 else 0  # towards which it has to go on holding
        self.extended = False
        for term in (term for term in terms if isinstance(term, Linear)):
            rate = sum(factor for name, factor in term.columns if example.name_of(name) == slope.column.name)
            if rate and (rate * term.factors[0] * slope.sign < 0 or slope.column.kind == "category"):
                raise self._refusal(
                    f"its bound can move against it as {slope.column.name!r} grows", "Correct the bound"
                )

    def of(self, when: Condition) -> Condition:
        """Return the condition, extended where it ends too soon, or refuse the pair."""

        def bound(leaf: Condition, positive: bool) -> Condition:
            return leaf.bind(self._example).mapped(self._aligned, positive) if self._reads(leaf) else leaf

        return as_condition(when).mapped(bound)

    def _reads(self, leaf: Condition) -> bool:
        return not isinstance(leaf, Missing) and reads(leaf, self._slope.column.name, self._example)

    def _refusal(self, why: str, remedy: str) -> RuleError:
        return RuleError(
            f"The must {self._must.name!r} could undo the direction {self._slope.rule.name!r}: {why}. {remedy}, make "
            "the must a should, or have the direction trained by giving it a `when`."
        )

    def _aligned(self, leaf: Condition, positive: bool) -> Condition:
        name, side = self._slope.column.name, self._side if positive else -self._side
        if isinstance(leaf, Function) or None in leaf.fields:
            raise self._refusal(f"its condition is code, which may read {name!r}", "Write that with matchers")
        if name not in map(self._example.name_of, leaf.fields):
            return leaf
        if isinstance(leaf, Relation):
            rate = _rate(Operation(leaf.sides[0], "-", leaf.sides[1]), name, self._example)
            if math.isnan(rate) or leaf.op in ("==", "!=") or self._slope.column.kind == "category":
                remedy = "Compare sums of columns times fixed numbers, as in debt > 0.4 * income"
                raise self._refusal(f"its condition may both start and end as {name!r} grows", remedy)
            if not rate or np.sign(rate) * side == (1 if leaf.op[0] == ">" else -1):
                return leaf
            further = None
        else:
            further = (self._categories if self._slope.column.kind == "category" else self._numbers)(leaf, side)
        if further is leaf:
            return leaf
        if further is None or not positive:
            why = f"the guard's step at the edge of its condition on {name!r} can go against it"
            raise self._refusal(why, "Let it set one bound that goes on holding in the direction's way")
        self.extended = True
        return Or((leaf, further))

    def _categories(self, leaf: Condition, side: int) -> Condition | None:
        """Return the leaf if it agrees, else what it lacks, or ``None`` if that would be the whole column."""
        (low, high), (field,), rules = map(int, self._slope.span), leaf.fields, self._rules
        order = self._slope.column.categories[low : high + 1][:: side or 1]
        frame = rules.compiled.conditions.frame([{field: category} for category in order])
        holds = as_condition(leaf).bound(frame).truth(frame)
        if holds.all() or not holds.any() or (side and holds[holds.argmax() :].all()):
            return leaf
        key = frame.column(field).use.key  # a second spelling of a value would make letter case count
        spelt = {key(text): text for rule in rules for own in leaves(rule.when) for text in own.texts}
        further = [spelt.get(key(str(category)), category) for category in order[holds.argmax() :]]
        return OneOf(further, field) if side and not holds[0] else None

    def _numbers(self, leaf: Condition, side: int) -> Condition | None:
        """As ``_categories``."""
        (start, end), (least, most) = self._slope.span, self._slope.column.span
        if isinstance(leaf, OneOf) and leaf.numbers and self._slope.column.kind == "number":
            if not (inside := [number for number in leaf.numbers if start <= number <= end]):
                return leaf
            hull, whole = Between(inside[0], inside[-1], leaf.field), False
        elif isinstance(leaf, Between):
            hull, whole = leaf, True
        else:
            return None
        region = hull.region(self._example)
        low, high = (float(own) / SECOND if hull.dated else own for own in (region.low, region.high))
        low = low if hull.dated else hull.low
        from_start, to_end = low <= start, high > end or (high == end and hull.include_high)
        outside = low > end or high < start or (high == start and not hull.include_high)
        if outside or (whole and (from_start or side > 0) and (to_end or side < 0)):
            return leaf
        if side > 0 and low > max(least, start):
            return replace(hull, high=end, include_high=True)
        return replace(hull, low=start) if side < 0 and high < min(most, end) else None


def _rate(expression: Expression, name: Field, example: Frame) -> float:
    """Return how fast an expression grows with a column, or NaN unless that is the same for all rows."""
    if not isinstance(expression, Operation):
        return float(isinstance(expression, Cell) and example.name_of(expression.field) == name)
    left, right = (_rate(side, name, example) for side in (expression.left, expression.right))
    if expression.op in "+-":
        return left + right if expression.op == "+" else left - right
    if left == right == 0:
        return 0.0
    first, second = (
        float(side.value) if isinstance(side, Constant) and isinstance(side.value, int | float) else math.nan
        for side in (expression.left, expression.right)
    )
    return left / (second or math.nan) if expression.op == "/" else first * right if left == 0 else left * second
