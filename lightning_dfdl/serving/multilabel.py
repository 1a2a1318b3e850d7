"""Enforcing musts where each label is its own yes or no."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from lightning_dfdl.rules.predictions import Bools, Floats, Ints
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.rules.terms import SLACK, Range, Term
from lightning_dfdl.serving.arrays import NUMPY, Array, Form, Ops
from lightning_dfdl.serving.clauses import Clause, clauses_of, groups_of, in_layers
from lightning_dfdl.serving.diagram import Diagram, diagram_of
from lightning_dfdl.serving.enforcer import Enforcer
from lightning_dfdl.serving.programme import Programme

_GRID, _DEAREST = 2.0**30, 1e4  # costs on this grid add up exactly, so that every runtime breaks a tie alike


def _shape(clause: Clause) -> tuple[int, int]:
    return len(clause.given), len(clause.then)


def _numbers(values: Iterator[object] | Sequence[object]) -> Ints:
    return np.array(list(values), dtype=np.int64)


class MultiLabel(Enforcer):
    """Each group of labels that the musts tie together is mended on its own.

    In a hierarchy, a label that has to be on gets the largest score among those that imply it. Any other group gets
    the consistent set of labels that costs the least change in logits: from a diagram of all answers if that is small,
    and else from an integer programme. Without ``lift`` a hierarchy is such a group too.
    """

    def __init__(
        self, space: OutputSpace, terms: Sequence[Sequence[Term]], always: Sequence[bool], *, lift: bool
    ) -> None:
        super().__init__(space, terms, always)
        owned = [(must, term) for must, own in enumerate(terms) for term in own]
        clauses = sorted((c for must, term in owned for c in clauses_of(must, term, space.threshold)), key=_shape)
        ranges = [(must, term) for must, term in owned if isinstance(term, Range)]
        self._boxes = [(must, term) for must, term in ranges if len(term.atoms) == 1]
        self._sums = [(must, term) for must, term in ranges if len(term.atoms) > 1]
        self.owners = _numbers([clause.must for clause in clauses] + [must for must, _ in self._boxes + self._sums])
        self._box_owners, self._boxed = (
            _numbers(m for m, _ in self._boxes),
            _numbers(t.atoms[0] for _, t in self._boxes),
        )
        self._alike = [
            (_numbers(c.given for c in alike), _numbers(c.then for c in alike))
            for alike in (list(same) for _, same in groupby(clauses, _shape))
        ]
        ties = [clause.labels for clause in clauses] + [term.atoms for _, term in self._sums]
        self._tied = np.isin(np.arange(len(space.atoms)), [label for tie in ties for label in tie])
        self._group = groups_of(len(space.atoms), ties)
        self._clause_groups = self._group[_numbers(clause.labels[0] for clause in clauses)]
        self._divide(clauses, lift)

    def _divide(self, clauses: list[Clause], lift: bool) -> None:
        """Choose each group's method."""
        by_group, hard = defaultdict(list), {int(self._group[term.atoms[0]]) for _, term in self._sums}
        for clause, group in zip(clauses, self._clause_groups.tolist(), strict=True):
            by_group[group].append(clause)
        self._diagrams: dict[int, Diagram] = {}
        simple: list[Clause] = []
        for group, own in by_group.items():
            if group in hard:
                continue
            if all(clause.simple and (lift or len(clause.labels) == 1) for clause in own):
                simple += own
            elif diagram := diagram_of(own, self.always):
                self._diagrams[group] = diagram
            else:
                hard.add(group)
        self._layers = in_layers([clause for clause in simple if len(clause.labels) == 2])
        self._on, self._off = (
            _numbers((c.must, *c.labels) for c in simple if _shape(c) == shape).reshape(-1, 2).T
            for shape in ((0, 1), (1, 0))
        )
        searched = [clause for group in sorted(hard) for clause in by_group[group]]
        self._programme = Programme(searched, np.flatnonzero(np.isin(self._group, list(hard))))
        self.searched = sorted({clause.must for clause in searched} | {must for must, _ in self._sums})

    def decisions(self, ops: Ops, scores: Array, form: Form) -> Array:
        return scores > ops.constant(form.score(self.space.threshold))

    def _probabilities(self, ops: Ops, scores: Array, form: Form) -> Array:
        return 1 / (1 + ops.xp.exp(-scores)) if form.logits else scores

    def _unmet(self, ops: Ops, given_on: Array, then_on: Array) -> list[Array]:
        found = []
        for given, then in self._alike:
            sides = [(given_on, given), (~then_on, then)]
            held = [
                ops.take(on, side[:, 0]) if side.shape[1] == 1 else ops.take(on, side).all(axis=2)
                for on, side in sides
                if side.shape[1]
            ]
            found.append(held[0] if len(held) == 1 else held[0] & held[1])
        return found

    def _out_of_range(self, ops: Ops, scores: Array, form: Form) -> list[Array]:
        if not self._boxes and not self._sums:
            return []
        masses = [self._probabilities(ops, ops.take(scores, self._boxed), form)]
        for _, term in self._sums:
            own = self._probabilities(ops, ops.take(scores, np.array(term.atoms)), form)
            masses.append(1 - (1 - own).prod(axis=1, keepdims=True))
        low, high = np.array([(term.low - SLACK, term.high + SLACK) for _, term in self._boxes + self._sums]).T
        mass = ops.xp.concatenate(masses, axis=1)
        return [(mass < ops.constant(low)) | (mass > ops.constant(high))]

    def _matching(self, ops: Ops, found: list[Array], matches: Array) -> Array:
        if not found:
            return matches[:, :0]
        table = ops.xp.concatenate(found, axis=1)
        return table if self.always.all() else table & ops.take(matches, self.owners)

    def broken(self, ops: Ops, scores: Array, matches: Array, form: Form) -> Array:
        on = self.decisions(ops, scores, form)
        return self._matching(ops, self._unmet(ops, on, on) + self._out_of_range(ops, scores, form), matches)

    def blamed(self, ops: Ops, before: Array, after: Array, matches: Array, form: Form) -> Array:
        """A clause had a part if no label that stayed as it was satisfies it."""
        first, last = (self.decisions(ops, scores, form) for scores in (before, after))
        return self._matching(
            ops, self._unmet(ops, first | last, first & last) + self._out_of_range(ops, before, form), matches
        )

    def _cuts(self, form: Form) -> tuple[float, float]:
        """Return the greatest probability that is clearly off, and the least that is clearly on."""
        cut = self.space.threshold
        on, off = zip(*(form._replace(logits=logits).inside(cut, cut, 1) for logits in (True, False)), strict=True)
        return min(off), max(on)

    def _clipped(self, ops: Ops, scores: Array, matches: Array, form: Form, *, margin: bool) -> Array:
        if not self._boxes:
            return scores
        limits = [form.inside(t.low, t.high, 1) if margin else (t.low, t.high) for _, t in self._boxes]
        low, high = map(ops.constant, np.array([[form.score(p) for p in pair] for pair in limits]).T)
        live = ops.take(matches, self._box_owners)
        scores = ops.lift(scores, self._boxed, ops.xp.where(live, low, -np.inf))
        return -ops.lift(-scores, self._boxed, ops.xp.where(live, -high, -np.inf))

    def _in_boxes(self, ops: Ops, scores: Array, matches: Array, form: Form) -> Array:
        """Keep single labels' floors and ceilings, with a margin for rounding where they leave room for one."""
        if not self._boxes:
            return scores
        exact = self._clipped(ops, scores, matches, form, margin=False)
        inside = self._clipped(ops, scores, matches, form, margin=True)
        fits = self._clipped(ops, inside, matches, form, margin=False) == inside
        same = ~(self.decisions(ops, inside, form) ^ self.decisions(ops, exact, form))
        return ops.xp.where(fits & same, inside, exact)

    def _pinned(self, ops: Ops, like: Array, matches: Array, units: Ints) -> Array:
        return ops.lift(ops.xp.zeros_like(like), units[1], ops.floats(ops.take(matches, units[0])))

    def _passed_on(self, ops: Ops, values: Array, matches: Array, *, upward: bool) -> Array:
        """Pass each value along the implications, keeping the largest."""
        for musts, children, parents in self._layers if upward else self._layers[::-1]:
            passed = ops.take(values, children if upward else parents)
            if not self.always[musts].all():
                passed = ops.xp.where(ops.take(matches, musts), passed, -np.inf)
            values = ops.lift(values, parents if upward else children, passed)
        return values

    def _lifted(self, ops: Ops, scores: Array, matches: Array, form: Form) -> Array:
        xp, (off, on) = ops.xp, (ops.constant(form.score(cut)) for cut in self._cuts(form))
        if self._off.size:
            barred = self._passed_on(ops, self._pinned(ops, scores, matches, self._off), matches, upward=False)
            scores = xp.where(barred > 0, xp.minimum(scores, off), scores)
        if self._on.size:
            scores = xp.where(self._pinned(ops, scores, matches, self._on) > 0, xp.maximum(scores, on), scores)
        if not self._layers:
            return scores
        largest = self._passed_on(ops, scores, matches, upward=True)
        return xp.where(self.decisions(ops, scores, form) ^ self.decisions(ops, largest, form), largest, scores)

    def _costs(self, ops: Ops, scores: Array, form: Form) -> Array:
        """Return what it costs to have each label on rather than off: its logit's distance below the threshold."""
        xp = ops.xp
        logits = scores if form.logits else xp.log(scores.clip(min=1e-37)) - xp.log((1 - scores).clip(min=1e-37))
        distance = abs(logits - ops.constant(form._replace(logits=True).score(self.space.threshold)))
        cost = xp.round(distance.clip(max=_DEAREST) * _GRID) + 1
        return xp.where(self.decisions(ops, scores, form), -cost, cost)

    def _flips(self, ops: Ops, scores: Array, matches: Array, form: Form) -> Array:
        """Return which labels change in the groups that have a diagram."""
        flips = ops.xp.zeros_like(scores)
        broken = ops.possible(self.broken(ops, scores, matches, form))[: len(self._clause_groups)]
        for group in sorted(self._diagrams.keys() & set(self._clause_groups[broken].tolist())):
            labels = self._diagrams[group].labels
            own = ops.take(scores, labels)
            chosen = self._diagrams[group].cheapest(ops, self._costs(ops, own, form), matches)
            flips = ops.lift(flips, labels, ops.floats(chosen ^ self.decisions(ops, own, form)))
        return flips > 0

    def _choose(self, ops: Ops, scores: Array, matches: Array, form: Form) -> tuple[Array, Array]:
        scores = self._lifted(ops, self._in_boxes(ops, scores, matches, form), matches, form)
        on = self.decisions(ops, scores, form)
        return scores, on ^ self._flips(ops, scores, matches, form) if self._diagrams else on

    def _settled(self, ops: Ops, scores: Array, on: Array, matches: Array, form: Form) -> Array:
        """Move each tied label clear of the threshold, to its chosen side."""
        xp, (most, least) = ops.xp, (ops.constant(form.score(cut)) for cut in self._cuts(form))
        tied = ops.constant(self._tied)
        clear = xp.where(on & (scores < least) & tied, least, xp.where(~on & (scores > most) & tied, most, scores))
        return self._in_boxes(ops, clear, matches, form)

    def nearest(self, ops: Ops, scores: Array, matches: Array, form: Form) -> Array:
        return self._settled(ops, *self._choose(ops, scores, matches, form), matches, form)

    def search(self, scores: Floats, matches: Bools, form: Form, deadline: float) -> Iterator[Floats]:
        labels = self._programme.labels
        if not len(labels):
            return
        scores, on = self._choose(NUMPY, scores[None], matches[None], form)
        costs = self._costs(NUMPY, scores[0, labels], form) / _GRID
        costs += np.sign(costs) * 2e-6  # above the solver's tolerance, so that it flips no label for nothing
        if not any(matches[must] for must, _ in self._sums):
            if (chosen := self._programme.cheapest(costs, matches, deadline)) is not None:
                on[0, labels] = chosen
                yield self._settled(NUMPY, scores, on, matches[None], form)[0]
            return
        start = self._probabilities(NUMPY, scores[0, labels], form)
        live = [term for must, term in self._boxes + self._sums if matches[must] and term.atoms[0] in labels]
        for own in (form, Form(form.logits, "float32", "float32")):
            ranges = [Range(t.atoms, *form.inside(t.low, t.high, len(t.atoms))) for t in live] if own is form else live
            found = self._programme.cheapest_in_range(costs, matches, deadline, start, ranges, self._cuts(own))
            if found is not None:
                answer, moved = scores.copy(), found[1] != start
                on[0, labels], answer[0, labels[moved]] = found[0], [form.score(p) for p in found[1][moved]]
                yield self._settled(NUMPY, answer, on, matches[None], own)[0]
