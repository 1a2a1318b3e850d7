"""A rule set as the rest of the package reads it: terms, matching, and which rule stands where several conflict."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from lightning_dfdl.errors import RuleError
from lightning_dfdl.frames import Field, Frame
from lightning_dfdl.frames.column import Array
from lightning_dfdl.rules.binding import Conditions, Where, door_of
from lightning_dfdl.rules.conflicts import bounds_on, box_of, have_a_winner, interval_of, pair_satisfiable, satisfiable
from lightning_dfdl.rules.fingerprint import rule_digests
from lightning_dfdl.rules.matchers import And, Between, as_condition
from lightning_dfdl.rules.predictions import Bools, Floats, Ints
from lightning_dfdl.rules.rule import LEVELS, Rule, parts
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.rules.terms import Atoms, Shares, Term, Trend, Wanted, columns_read

MUST = 0
_REMEMBERED, _MOST_LABELS_IN_A_BOX = 100_000, 16


class CompiledRules:
    """Rules by number, lowered to terms in one output space.

    Attributes:
        terms: Each rule's terms.
        columns: Those that bounds read.
        rules: The rules as they are matched. One whose bound reads a column applies where that holds a number.
        reads_cells: Which rules those are.
        ranks: Each rule's level, where 0 is a must.
        ranked: Whether precedence can matter: there is a must, or there are two levels.
        paired: Which rules compare a row with its counterfactual.
        hints: Which rules are hints.
        compares: Which rules train on the outputs for two inputs. ``Unchanged()`` without a target trains on the label.
        placed: The rules that have a ``where``. They meet others position by position, and never row by row.
        companions: For each of those, the others that have the very same generator. One counterfactual serves them all.
    """

    def __init__(self, rules: Sequence[Rule], space: OutputSpace, missing: Iterable[object] = ()) -> None:
        problems = [f"Rule {rule.name!r}: {problem}" for rule in rules for problem in _problems(rule, space)]
        if problems:
            raise RuleError("\n".join(problems))
        self._rules, self.space, self.missing = rules, space, tuple(missing)
        self.terms = [tuple(term for part in parts(rule) for term in space.terms_of(part)) for rule in rules]
        self.columns = columns_read(term for terms in self.terms for term in terms)
        self.rules = list(map(_where_bounded, rules, self.terms))
        self.reads_cells = np.array([own is not rule for own, rule in zip(self.rules, rules, strict=True)])
        self.ranks = [LEVELS.index(rule.level) for rule in rules]
        self.ranked = MUST in self.ranks or len(set(self.ranks)) > 1
        self.paired = [any(term.paired for term in terms) for terms in self.terms]
        self.hints = np.array([rule.level == "hint" for rule in rules])
        self.compares = np.array(
            [
                any(term.paired and (term.on_scores or rule.target is not None) for term in terms)
                for rule, terms in zip(rules, self.terms, strict=True)
            ]
        )
        self.placed = frozenset(number for number, rule in enumerate(rules) if rule.where is not None)
        self.companions = _companions(rules, self.paired)
        self._standing: dict[tuple[int, ...], list[int]] = {}
        self._pairs: dict[tuple[int, tuple[int, ...], tuple[int, ...]], bool] = {}
        self._bounds: dict[Atoms, Floats] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledRules, (self._rules, self.space, self.missing)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(CompiledRules(state["_rules"], state["space"])))  # release 0.2.0 pickled all of it

    @cached_property
    def conditions(self) -> Conditions:
        """Every rule's ``when``, which also makes the frames that they read."""
        return Conditions(self.rules, door_of(self.rules, self.missing))

    def cells(self, frame: Frame, columns: Iterable[Field] | None = None) -> dict[Field, Array]:
        """Return the numbers in the columns that bounds read, or in some of them."""
        return {name: frame.column(name).numbers for name in (self.columns if columns is None else columns)}

    @cached_property
    def digests(self) -> dict[str, dict[str, str]]:
        """For each rule by name, a digest of each of its pieces."""
        return {rule.name: rule_digests(rule) for rule in self._rules}

    def matches(self, record: Any, where: object = "the record") -> list[int]:
        """Return the numbers of the rules whose ``when`` holds, in order. ``where`` names the row in errors."""
        found = self.conditions.matches(self.conditions.frame([record]), lambda _: str(where))
        return list(np.flatnonzero(found[0]).tolist())

    def agree(self, numbers: Sequence[int], *more: Term) -> bool:
        """Return whether one prediction can obey all these rules, and any further terms."""
        return satisfiable(self.space, [*(term for number in numbers for term in self.terms[number]), *more])

    def standing(self, matched: Sequence[int], where: object) -> list[int]:
        """Return the matched rules without those that yield to a higher level. Musts that conflict are an error."""
        if self.placed and self.ranked:
            whole = self.standing_at([number for number in matched if number not in self.placed], where)
            return sorted([*whole, *self.placed.intersection(matched)])
        return self.standing_at(matched, where)

    def standing_at(self, matched: Sequence[int], where: object) -> list[int]:
        """As ``standing``, for the rules that cover one position."""
        if not self.ranked or not matched:
            return list(matched)
        key = tuple(matched)
        if key not in self._standing:
            if len(self._standing) > _REMEMBERED:
                self._standing.clear()
            stronger = [number for number in matched if self.ranks[number] == MUST]
            self._check_musts(stronger, where)
            for rank in range(1, len(LEVELS)):
                level = [number for number in matched if self.ranks[number] == rank]
                stronger = stronger + [number for number in level if not self._yields(number, stronger)]
            self._standing[key] = sorted(stronger)
        return self._standing[key]

    def standing_in_rows(self, matches: Bools, where: Where) -> Bools:
        """Apply ``standing`` to each row of (rows, rules) matches. ``where`` names a row by its place."""
        if not self.ranked or not matches.any():
            return matches
        if self._intervals is not None:
            return self._standing_on_a_line(matches, where)
        firsts, kinds = distinct_rows(matches)
        found, unsettled = self._standing_in_boxes(matches[firsts])
        for kind in np.flatnonzero(unsettled).tolist():
            found[kind] = False
            found[kind, self.standing(np.flatnonzero(matches[firsts[kind]]).tolist(), where(firsts[kind]))] = True
        return found[kinds]

    @cached_property
    def _boxes(self) -> list[Floats | None]:
        few = self.space.single and len(self.space.atoms) <= _MOST_LABELS_IN_A_BOX and not self.placed
        return [box_of(self.space, terms) if few else None for terms in self.terms]

    def _standing_in_boxes(self, standing: Bools) -> tuple[Bools, Bools]:
        """Take out the rules that yield, a rule at a time. Return also the rows that have to be settled one by one."""
        unsettled = standing[:, [box is None for box in self._boxes]].any(axis=1)
        if unsettled.all() or len(standing) < standing.any(axis=0).sum():  # so few rows are quicker one by one
            return standing, np.ones(len(standing), dtype=bool)
        held = np.repeat([box_of(self.space, ())], len(standing), axis=0)
        for rank in sorted(set(self.ranks)):
            stronger = held.copy()
            for number in np.flatnonzero(standing.any(axis=0) & (np.array(self.ranks) == rank)).tolist():
                if (box := self._boxes[number]) is not None:
                    rows = np.flatnonzero(standing[:, number])
                    if rank > min(self.ranks):
                        standing[rows, number] = stands = have_a_winner(np.maximum(stronger[rows], box))
                        rows = rows[stands]
                    held[rows] = np.maximum(held[rows], box)
            if rank == MUST or rank < max(self.ranks):  # musts that conflict, or shoulds that do so above a hint
                unsettled |= ~have_a_winner(held)
        return standing, np.asarray(unsettled)

    @cached_property
    def _intervals(self) -> Floats | None:
        """Where an output is one number: (rules, 4), the ends of what each allows, and of what each has to reach."""
        if self.placed or interval_of(self.space, ()) is None:
            return None
        allowed = [interval_of(self.space, terms) for terms in self.terms]
        return np.hstack([allowed, [interval_of(self.space, [*terms, *_shares(terms)]) for terms in self.terms]])

    def _standing_on_a_line(self, matches: Bools, where: Where) -> Bools:
        """Intervals share a point if each two do, so a rule yields where it misses the tightest stronger bound."""
        assert self._intervals is not None
        standing, present, ranks = matches.copy(order="K"), matches.any(axis=0), np.array(self.ranks)
        low, high = np.full(len(matches), -np.inf), np.full(len(matches), np.inf)
        for rank in np.unique(ranks[present]).tolist():
            own = np.flatnonzero(present & (ranks == rank))
            if rank != MUST:
                standing[:, own] &= (self._intervals[own, 2] <= high[:, None]) & (
                    self._intervals[own, 3] >= low[:, None]
                )
            least, most = tightest(standing[:, own], self._intervals[own])
            low, high = np.maximum(low, least), np.minimum(high, most)
            if rank == MUST and (low > high).any():
                row = int((low > high).argmax())
                self._check_musts(own[matches[row, own]].tolist(), where(row))
        return standing

    def _yields(self, number: int, stronger: list[int]) -> bool:
        if not stronger:
            return False
        if not self.agree(stronger):  # shoulds that contradict each other overrule only one by one
            return any(self._yields(number, [other]) for other in stronger if self.agree([other]))
        shares = _shares(self.terms[number])
        return not (self.agree([*stronger, number]) and all(self.agree(stronger, share) for share in shares))

    def _check_musts(self, musts: list[int], where: object, agree: Callable[[list[int]], bool] | None = None) -> None:
        agree = agree or self.agree
        if agree(musts):
            return
        for number in list(musts):  # keep only those that the conflict needs
            others = [other for other in musts if other != number]
            musts = musts if agree(others) else others
        *first, last = (repr(self._rules[number].name) for number in musts)
        names = f"musts {', '.join(first)} and {last}" if first else f"must {last}"
        raise RuleError(
            f"No prediction can obey the {names} on {where}. "
            "Narrow a `when` so that they never meet, or lower one to level='should'."
        )

    def pairs_stand(self, number: int, before: Bools, after: Bools, where: Where) -> Bools:
        """Return in which rows a paired rule stands, given the (rows, rules) that stand on each of its two inputs.

        It yields where rules of a higher level push the two predictions apart, or against its direction. A must never
        yields, and it is an error if other musts leave it no way to hold.
        """
        stands, rank = np.ones(len(before), dtype=bool), self.ranks[number]
        if number in self.placed:
            return stands
        stronger = np.flatnonzero(self.whole_rows & (np.array(self.ranks) < max(rank, 1)))
        rows = np.flatnonzero((before[:, stronger] != after[:, stronger]).any(axis=1))
        first, second = before[rows][:, stronger], after[rows][:, stronger]
        paired = [term for term in self.terms[number] if term.paired]
        if all(isinstance(term, Trend) for term in paired):
            against = np.zeros(len(rows), dtype=bool)
            for term in (term for term in paired if isinstance(term, Trend)):
                start, end = (
                    tightest(side, self.bounds_on(term.atoms)[stronger]) for side in (first, second)[:: term.sign]
                )
                against |= start[0] > end[1] if rank == MUST else (start[0] > end[0]) | (start[1] > end[1])
            if rank != MUST:
                stands[rows] = ~against
                return stands
            rows, first, second = rows[against], first[against], second[against]
        if len(rows):
            firsts, kinds = distinct_rows(np.hstack([first, second]))
            sides = ((stronger[first[n]].tolist(), stronger[second[n]].tolist(), where(rows[n])) for n in firsts)
            stands[rows] = np.array([self.pair_stands_at(number, *side) for side in sides])[kinds]
        return stands

    @cached_property
    def whole_rows(self) -> Bools:
        """Which rules have no ``where``."""
        return np.array([rule.where is None for rule in self._rules])

    def bounds_on(self, atoms: Atoms) -> Floats:
        """Return (rules, 2): the floor and the ceiling that each rule puts on a probability, or on the value."""
        if atoms not in self._bounds:
            self._bounds[atoms] = np.array([bounds_on(self.space, atoms, terms) for terms in self.terms])
        return self._bounds[atoms]

    def pair_stands_at(self, number: int, before: Sequence[int], after: Sequence[int], where: object) -> bool:
        """As ``pairs_stand``, for the rules that stand on one row, or at one position, of each input."""
        key = number, tuple(before), tuple(after)
        if key not in self._pairs:
            if len(self._pairs) > _REMEMBERED:
                self._pairs.clear()
            if self.ranks[number] == MUST:
                self._check_pair(number, before, after, where)
            self._pairs[key] = not self._pair_yields(number, before, after)
        return self._pairs[key]

    def _check_pair(self, number: int, before: Sequence[int], after: Sequence[int], where: object) -> None:
        def agree(musts: list[int]) -> bool:
            first, second = ([t for n in side if n in musts for t in self.terms[n]] for side in (before, after))
            pairs = [term for term in self.terms[number] if term.paired and number in musts]
            return all(pair_satisfiable(self.space, pair, first, second) for pair in pairs)

        self._check_musts(sorted({n for n in (number, *before, *after) if self.ranks[n] == MUST}), where, agree)

    def _pair_yields(self, number: int, before: Sequence[int], after: Sequence[int]) -> bool:
        first, second = (
            {term for n in side if self.ranks[n] < self.ranks[number] for term in self.terms[n] if not term.paired}
            for side in (before, after)
        )
        for term in self.terms[number] if first != second else ():
            if isinstance(term, Trend):
                start, end = (bounds_on(self.space, term.atoms, side) for side in (first, second)[:: term.sign])
                if start[0] > end[0] or start[1] > end[1]:
                    return True
            elif term.paired:
                return True
        return False


def _where_bounded(rule: Rule, terms: Sequence[Term]) -> Rule:
    known = tuple(Between(field=name) for name in columns_read(terms))
    return replace(rule, when=And((as_condition(rule.when), *known))) if known else rule


def _shares(terms: Sequence[Term]) -> list[Term]:
    """A soft rule needs each of the labels that it supports to be possible."""
    soft = [term for term in terms if isinstance(term, Shares)]
    return [Wanted(atoms) for term in soft for atoms, p in zip(term.sets, term.probabilities, strict=True) if p]


def tightest(matches: Bools, bounds: Floats) -> tuple[Floats, Floats]:
    """Return each row's highest floor and lowest ceiling, among the rules that it matches."""
    low, high = (np.broadcast_to(bounds[:, end], matches.shape) for end in (0, 1))
    return low.max(axis=1, where=matches, initial=-np.inf), high.min(axis=1, where=matches, initial=np.inf)


def distinct_rows(matches: Bools) -> tuple[Ints, Ints]:
    """Return the place of the first row of each kind, and each row's kind."""
    packed = np.packbits(
        np.ascontiguousarray(matches[:, matches.any(axis=0) | (np.arange(matches.shape[1]) == 0)]), axis=1
    )
    _, firsts, kinds = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_index=True, return_inverse=True)
    return firsts, kinds


def _companions(rules: Sequence[Rule], paired: Sequence[bool]) -> dict[int, list[int]]:
    groups: dict[int, list[int]] = {}
    for number, rule in enumerate(rules):
        if rule.where is not None and rule.counterfactual is not None and not paired[number]:
            groups.setdefault(id(rule.counterfactual), []).append(number)
    return {n: [other for other in group if other != n] for group in groups.values() if len(group) > 1 for n in group}


def _problems(rule: Rule, space: OutputSpace) -> list[str]:
    problems = [problem for part in parts(rule) for problem in space.problems_of(part)]
    if not problems and rule.target is not None:
        terms = (term for part in parts(rule) for term in space.terms_of(part))
        if any(isinstance(term, Shares) for term in terms):
            return ["No single row can break a soft rule, so it cannot be a must or have a target. Use AtLeast."]
    return problems
