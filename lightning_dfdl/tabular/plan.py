"""How a ``TableModel`` keeps each rule: by construction, through its guard, or by training."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from lightning_dfdl.errors import RuleError
from lightning_dfdl.frames import Field, Frame, Use
from lightning_dfdl.frames.column import Bools, Cells, objects
from lightning_dfdl.rules import Always, InsertWord, Rule, RuleSet, SetField, SwapWithin, Unchanged
from lightning_dfdl.rules.generators import is_built_in
from lightning_dfdl.rules.matchers import as_condition
from lightning_dfdl.rules.rule import parts, swept
from lightning_dfdl.rules.ruleset import same_rules
from lightning_dfdl.rules.terms import Trend, columns_read
from lightning_dfdl.serving import Guard
from lightning_dfdl.tabular.columns import Reading
from lightning_dfdl.tabular.musts import Alignment, Slope, as_bounds, bands_around, reads

BUILT_IN, GUARDED, TRAINED = "built in", "guarded", "trained"
_EXAMPLE_TYPES = {"number": "f8", "time": "M8[s]", "duration": "m8[s]"}


def _is_guarded(rule: Rule) -> bool:
    return rule.level == "must" and not all(part.paired for part in parts(rule))


def may_be_trained(rule: Rule) -> bool:
    """Return whether the network may have to learn a rule, which it need not if the guard enforces all of it."""
    return rule.level != "must" or any(part.paired for part in parts(rule))


def left_out_by(rule: Rule, rules: RuleSet, example: Frame) -> Field:
    """Return the column that the network must not read, for a rule that is built in by leaving it out."""
    edit = rule.counterfactual
    if rule.level == "hint" or not all(isinstance(part, Unchanged) for part in parts(rule)):
        return None
    if not (isinstance(edit, SetField | SwapWithin | InsertWord) and is_built_in(edit)) or edit.field is None:
        return None
    name = example.name_of(edit.field)
    readers = (
        must
        for must, terms in zip(rules, rules.compiled.terms, strict=True)
        if _is_guarded(must)
        and (reads(as_condition(must.when), name, example) or name in map(example.name_of, columns_read(terms)))
    )
    reader = next(readers, None)
    if reader is not None and rule.level == "must":
        raise RuleError(
            f"The must {reader.name!r} may read {name!r}, so the guard could undo {rule.name!r}. "
            f"Let it name other columns only, or make one of the two a should."
        )
    return name if reader is None else None


def with_rules(rules: RuleSet, others: Sequence[Rule], *, probabilities: bool = False) -> RuleSet:
    """Return other rules about the same labels and cells."""
    regression = rules.compiled.space.regression
    return RuleSet(
        others,
        rules.labels,
        rules.concepts,
        threshold=rules.threshold,
        outputs=None if regression else "probabilities" if probabilities else "logits",
        regression=regression,
        missing=rules.missing,
    )


class Plan:
    """What follows from some rules and the way in which a table's columns are read.

    Attributes:
        how: For each rule by name, the way in which it is kept, and a remark.
        slopes: The directions that are built in.
        served: The rules as the guard gets them.
    """

    def __init__(self, rules: RuleSet, readings: Sequence[Reading]) -> None:
        self.rules, self._space, self._readings = rules, rules.compiled.space, {own.name: own for own in readings}
        self._example = rules.compiled.conditions.frame({own.name: _example(own) for own in readings})
        self.how: dict[str, tuple[str, str]] = {}
        self.slopes: list[Slope] = []
        for rule, terms in zip(rules, rules.compiled.terms, strict=True):
            if (name := left_out_by(rule, rules, self._example)) is not None and not self._readings[name].ramps:
                self.how[rule.name] = BUILT_IN, f"the network does not read {name}"
            elif slopes := self._slopes(rule, [term for term in terms if isinstance(term, Trend)]):
                self.slopes += slopes
                self.how[rule.name] = BUILT_IN, f"the network is monotone in {slopes[0].column.name}"
            elif not may_be_trained(rule):
                self.how[rule.name] = GUARDED, "the guard enforces it"
            else:
                self.how[rule.name] = TRAINED, _why_trained(rule)
        self.served = with_rules(rules, list(map(self._for_guard, rules)), probabilities=True)

    def _slopes(self, rule: Rule, trends: Sequence[Trend]) -> list[Slope]:
        if (direction := swept(rule)) is None or rule.level == "hint" or type(rule.when) is not Always:
            return []
        column, turn = self._readings[self._example.name_of(direction.field)], 1
        span = direction.over or (-math.inf, math.inf)
        if column.kind == "category":
            order = [Use().key(str(own)) for own in column.categories[: column.ordered]]
            keys = [Use().key(own) for own in direction.categories] or order
            places = [order.index(own) for own in keys if own in order]
            if len(set(places)) < len(keys) or places not in (sorted(places), sorted(places, reverse=True)):
                return []
            span, turn = (min(places), max(places)), 1 if places[0] < places[-1] else -1
        elif direction.categories or (direction.over and column.kind != "number"):
            return []
        return [Slope(rule, column, trend.atoms, turn * trend.sign, span) for trend in trends]

    def _for_guard(self, rule: Rule) -> Rule:
        if not _is_guarded(rule):
            return replace(rule, level="should") if rule.level == "must" else rule
        then, when = [part for part in parts(rule) if not part.paired], rule.when
        if self.slopes:
            then = [bound for part in then for bound in as_bounds(part, self._space)]
        (terms,) = with_rules(self.rules, [replace(rule, then=then)]).compiled.terms
        extended = {}
        for slope in self.slopes:
            alignment = Alignment(rule, terms, slope, self.rules, self._example)
            when = alignment.of(as_condition(when))
            if alignment.extended:
                extended[str(slope.column.name)] = True
        if extended:
            how, remark = self.how[rule.name]
            self.how[rule.name] = how, f"{remark}, and extends it along {' and '.join(extended)}"
        return replace(rule, when=when, then=then)

    def guard(self, on_failure: Literal["raise", "abstain"]) -> Guard:
        """Return the guard. It may have nothing to enforce."""
        spare = () if any(map(_is_guarded, self.rules)) else self.rules[0].name
        guard = Guard(self.served, leave_out=spare, on_failure=on_failure, precision="float32")
        if self.slopes and guard.enforcer.searched:
            raise RuleError(
                f"The must {self.rules[guard.musts[guard.enforcer.searched[0]]].name!r} bounds a group that shares a "
                f"label with another must, so the guard could undo the direction {self.slopes[0].rule.name!r}. "
                "Bound single labels, or make it a should."
            )
        return guard

    def bands(self) -> list[tuple[float, float]]:
        """Return the intervals that scores stay out of, on their way to the guard."""
        musts = zip(self.served, self.served.compiled.terms, strict=True)
        terms = [term for rule, own in musts if rule.level == "must" for term in own]
        return bands_around(terms, self._space) if self.slopes and terms else []

    def freedom(self) -> tuple[Bools, Bools]:
        """Return (inputs, outputs) where an output may rise with an input, and where it may fall.

        A probability rises if its own logits rise and all others fall. Two labels have one logit, the second's.
        """
        ramps = [(own.name, ramp) for own in self._readings.values() for ramp in own.ramps]
        atoms = [1] if self._space.binary else [0] if self._space.regression else range(len(self._space.atoms))
        may_rise, may_fall = np.ones((2, len(ramps), len(atoms)), dtype=bool)
        for _, column, own, sign, (low, high) in self.slopes:
            inputs = [
                name == column.name and ramp.low < ramp.high and ramp.low < high and low < ramp.high
                for name, ramp in ramps
            ]
            rises = (np.isin(atoms, own) | self._space.regression) == (sign > 0)
            may_fall[np.ix_(inputs, rises)] = may_rise[np.ix_(inputs, ~rises)] = False
        return may_rise, may_fall

    def trained(self) -> RuleSet | None:
        """Return the rules that are left to training, if any are."""
        left = [rule for rule in self.rules if self.how[rule.name][0] == TRAINED]
        return with_rules(self.rules, left) if left else None

    def guaranteed(self, rules: RuleSet) -> dict[str, str]:
        """Return those of some rules that hold for all inputs, each with the reason."""
        proven = [name for name, (how, _) in self.how.items() if how != TRAINED]
        return {name: self.how[name][1] for name in same_rules(self.rules, rules, proven)}


def _example(reading: Reading) -> Cells:
    if reading.kind == "category":
        return objects(reading.categories[:1] or [None])
    return np.zeros(1, _EXAMPLE_TYPES[reading.kind])


def _why_trained(rule: Rule) -> str:
    if rule.level == "hint":
        return "a hint may be wrong"
    if not any(part.paired for part in parts(rule)):
        return "it is no must"
    if swept(rule):
        return "it has a `when`" if type(rule.when) is not Always else "its order is not the column's"
    return "no column can be left out for it"
