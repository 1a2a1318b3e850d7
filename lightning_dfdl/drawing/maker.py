"""Making the counterfactuals of many rows at once, and finding which of them count."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lightning_dfdl.drawing.choosing import NO_RULE, Chooser
from lightning_dfdl.drawing.sweeps import Sweep, without_lone_points
from lightning_dfdl.frames import CellError, Domain, Field, Frame, stacked
from lightning_dfdl.frames.frame import Records
from lightning_dfdl.frames.records import copied, same
from lightning_dfdl.rules.binding import Where, among
from lightning_dfdl.rules.compiled import MUST
from lightning_dfdl.rules.draws import Draws
from lightning_dfdl.rules.generators import CellEdit, Edit, Editor, is_built_in
from lightning_dfdl.rules.matchers import Always, leaves
from lightning_dfdl.rules.positions import Edited
from lightning_dfdl.rules.predictions import Bools, Floats, Ints
from lightning_dfdl.rules.rule import failure, reads_target, swept
from lightning_dfdl.rules.satisfying import Satisfy

SWEEP_POINTS = 9
_MANY_RULES = 8  # with more, a batch has so few rows for each that texts are edited more quickly one by one


class Counterfactual(NamedTuple):
    """A new record, with all that its generator or its data set said of it.

    Attributes:
        record: The record.
        inputs: Its model inputs, where they are ready.
        target: Its own target, if it has one.
        positions: As in ``Edited``.
        resampled: Whether it is another row, and no edit of this one.
    """

    record: Any
    inputs: Any = None
    target: Any = None
    positions: Any = None
    resampled: bool = False


@dataclass
class Tries:
    """The counterfactuals of some rows. Each row may have several tries, or the points of a sweep.

    Attributes:
        frame: Those that count.
        rows: The row that each was made from.
        attempts: Which of its row's tries each is.
        given: Each as it was made, if they were made one by one.
        segments: (rows, tries) -1 where a row has no such try. Points of a sweep pair up within a segment.
        overruled: (rows,) where a higher level stood against some try.
        standing: (counterfactuals, rules) which rules stand on each, where precedence can matter.
    """

    frame: Frame
    rows: Ints
    attempts: Ints
    given: list[Counterfactual | None]
    segments: Ints
    overruled: Bools
    standing: Bools | None = None

    def keep(self, kept: Bools) -> None:
        """Take out the others."""
        if not kept.all():
            self.segments[self.rows[~kept], self.attempts[~kept]] = -1
            self.frame, self.rows, self.attempts = (
                self.frame.take(np.flatnonzero(kept)),
                self.rows[kept],
                self.attempts[kept],
            )
            self.given = [own for own, keeps in zip(self.given, kept, strict=False) if keeps]
            self.standing = None if self.standing is None else self.standing[kept]

    @property
    def places(self) -> Ints:
        """Where each stands, when all first tries come before all second ones."""
        return self.attempts * len(self.segments) + self.rows


class Request(NamedTuple):
    """What to make of some rows.

    Attributes:
        frame: The rows.
        rules: The rule for each, or ``NO_RULE``.
        draws: Their random numbers.
        where: What errors call each.
        tries: How many counterfactuals each gets. A sweep has its own points.
        standing: (rows, rules) the rules that stand on each. Needed only where precedence can matter.
        target_of: Returns a row's target, for generators that ask for it.
        points: (rows, points) of a sweep, in place of random ones.
        editor: In place of the generator's own: a function from rows, their draws and their attempts to an edit.
    """

    frame: Frame
    rules: Ints
    draws: Draws
    where: Where
    tries: int = 1
    standing: Bools | None = None
    target_of: Callable[[int], Any] | None = None
    points: Floats | None = None
    editor: Callable[[Frame, Draws, Ints], Edit] | None = None


class Maker:
    """Steps 4 and 5 of the paper's Algorithm 1, with generators and sweeps beside resampling.

    Attributes:
        chooser: What draws the rules, and holds the pools.
        sweeping: Whether each rule is a direction that sweeps a field.
    """

    def __init__(self, chooser: Chooser) -> None:
        self.chooser, self._rules, self._compiled = chooser, chooser.rules, chooser.rules.compiled
        rules = self._rules
        self.sweeping = np.array([swept(rule) is not None for rule in rules])
        self._built_in = np.array([is_built_in(rule.counterfactual) for rule in rules])
        self._by_cell = self._built_in & [isinstance(rule.counterfactual, CellEdit) for rule in rules]
        self._reads_target = [reads_target(rule.counterfactual) for rule in rules]
        satisfies = self._built_in & [
            isinstance(own.counterfactual, Satisfy) and own.counterfactual.when == own.when for own in rules
        ]
        fixed = chooser.resamples & all(pool.fixed for pool in chooser.pools)
        always = np.array([type(rule.when) is Always for rule in rules])
        self.satisfies = satisfies & ~chooser.tests_original
        self._tested = ~(always | fixed | satisfies | (chooser.tests_original & ~self.sweeping))
        self._tested |= self._compiled.reads_cells
        self._editors: dict[int, Editor] = {}
        self._sweeps: dict[int, Sweep] = {}
        self._domains: dict[Field, Domain] = {}

    @property
    def edits_columns(self) -> bool:
        """Whether every counterfactual is its row with some cells changed."""
        chooser = self.chooser
        return not chooser.draws_hints and bool((self._built_in | self.sweeping | ~chooser.drawable).all())

    def domain(self, field: Field, frame: Frame) -> Domain:
        """Return a field's values in the pools or, as for a stream, in the first rows that came."""
        if field not in self._domains:
            parts = [part for pool in self.chooser.pools for part in pool.index.domains.get(field, ())]
            self._domains[field] = Domain.joined(parts) if parts else frame.domain(field).detached()
        return self._domains[field]

    def editor(self, rule_index: int, frame: Frame) -> Editor:
        """Return a built-in generator, ready for rows like these."""
        if rule_index not in self._editors:
            generator: Any = self._rules[rule_index].counterfactual
            self._editors[rule_index] = generator.editor(frame, lambda field: self.domain(field, frame))
        return self._editors[rule_index]

    def sweep(self, rule_index: int, frame: Frame) -> Sweep:
        """Return a direction's sweep."""
        if rule_index not in self._sweeps:
            rule, whens = self._rules[rule_index], self._compiled.conditions.binding(frame).whens
            field = getattr(swept(rule), "field", None)
            domain = self.domain(field, frame if self.chooser.pools else frame.take(np.arange(0)))
            self._sweeps[rule_index] = Sweep(rule, domain, [leaf for when in whens for leaf in leaves(when)])
        return self._sweeps[rule_index]

    def standing(self, frame: Frame, where: Where, wanted: Bools | None = None) -> Bools:
        """Return (rows, rules): the rules that each row matches, but for those that yield on it."""
        return self._compiled.standing_in_rows(self._compiled.conditions.matches(frame, where, wanted), where)

    def make(self, request: Request, *, precedence: bool = True) -> Tries:
        """Return the counterfactuals that their generators made, that stay in their rules' concepts, and that stand."""
        frame, drawn = request.frame, request.rules
        points = max(SWEEP_POINTS, request.tries) if request.points is None else request.points.shape[1]
        width = (
            points if request.points is not None or (self.sweeping.any() and request.editor is None) else request.tries
        )
        plain_records = isinstance(frame, Records) and all(name == own for name, own in frame.door.aliases.items())
        singly = ~(self._built_in | self.sweeping) | (self._by_cell & plain_records & (len(self._rules) > _MANY_RULES))
        singly = singly[drawn] & (drawn != NO_RULE)
        parts = [self._one_by_one(request, np.flatnonzero(singly))] if singly.any() else []
        for rule_index in sorted(set(drawn[~singly].tolist()) - {NO_RULE}):
            parts.append(self._at_once(request, rule_index, points if self.sweeping[rule_index] else request.tries))
        none = np.arange(0)
        frames, rows, attempts, made, given = zip(*parts or [(frame.take(none), none, none, none > 0, [])], strict=True)
        rows_made, padding = np.concatenate(rows), [None] * (sum(map(len, rows[1:])) if given[0] else 0)
        segments = np.full((len(frame), width), -1)
        tries = Tries(
            stacked(frames),
            rows_made,
            np.concatenate(attempts),
            [*given[0], *padding],
            segments,
            np.zeros(len(frame), bool),
        )
        segments[tries.rows, tries.attempts] = 0
        tries.keep(np.concatenate(made).astype(bool))
        tries.keep(self._in_concept(request, tries))
        if precedence and (self._compiled.ranked or self.chooser.draws_hints):
            self._give_way(request, tries)
        if self.sweeping[drawn].any() and (tries.overruled.any() or self._tested[drawn].any()):
            swept_rows = self.sweeping[drawn] & (drawn != NO_RULE)
            segments[swept_rows] = without_lone_points(segments[swept_rows])
            tries.keep(segments[tries.rows, tries.attempts] >= 0)
        return tries

    def _at_once(self, request: Request, rule_index: int, count: int) -> tuple[Frame, Ints, Ints, Bools, list[Any]]:
        own = np.flatnonzero(request.rules == rule_index)
        rows, attempts = (
            (own, np.zeros(len(own), np.int64))
            if count == 1
            else (own.repeat(count), np.arange(len(own) * count) % count)
        )
        old, rule = request.frame.take(rows), self._rules[rule_index]
        sweep = self.sweep(rule_index, request.frame) if self.sweeping[rule_index] else None
        try:
            if sweep is not None:
                draws = request.draws.take(own)
                points = (
                    sweep.drawn(count, draws.uniform(), draws.uniform())
                    if request.points is None
                    else request.points[own]
                )
                return (
                    old.edited({sweep.field: sweep.cells_at(points.ravel())}),
                    rows,
                    attempts,
                    np.ones(len(rows), bool),
                    [],
                )
            draws = request.draws.fork(rows, attempts)
            new, made = (
                self.editor(rule_index, request.frame)(old, draws)
                if request.editor is None
                else request.editor(old, draws, attempts)
            )
        except (ValueError, TypeError, LookupError) as error:
            where = request.where(rows[error.row if isinstance(error, CellError) else 0])
            raise failure(rule, "counterfactual generator" if sweep is None else "direction", where, error) from error
        if self.chooser.measuring and self._compiled.paired[rule_index]:  # any model predicts a row as that very row
            fields = getattr(rule.counterfactual, "fields", ())
            made = made & ~np.all([old.column(field).equals(new.cells(field)) for field in fields], axis=0)
        return new, rows, attempts, made, []

    def _one_by_one(self, request: Request, own: Ints) -> tuple[Frame, Ints, Ints, Bools, list[Any]]:
        rows, attempts = own.repeat(request.tries), np.arange(len(own) * request.tries) % request.tries
        draws, drawn, given = request.draws.fork(rows, attempts), request.rules[rows].tolist(), []
        shares, needed = draws.uniform().tolist(), self.chooser.measuring or not self.chooser.resamples[drawn].all()
        records = request.frame.take(rows).records() if needed else [None] * len(rows)
        for place, (row, rule_index, record) in enumerate(zip(rows.tolist(), drawn, records, strict=True)):
            if self.chooser.resamples[rule_index]:
                new = Counterfactual(*self.chooser.resampled(rule_index, shares[place]))._replace(resampled=True)
            else:
                new = self._generated(request, rule_index, row, record, draws.generator(place))
            unchanged = self.chooser.measuring and self._compiled.paired[rule_index] and same(new.record, record)
            given.append(None if new.record is None or unchanged else new)
        kept = np.array([new is not None for new in given], dtype=bool)
        made = [new for new in given if new is not None]
        return request.frame.with_records([new.record for new in made]), rows[kept], attempts[kept], kept[kept], made

    def _generated(
        self, request: Request, rule_index: int, row: int, record: Any, rng: np.random.Generator
    ) -> Counterfactual:
        rule = self._rules[rule_index]
        generator: Any = rule.counterfactual
        try:
            target = [copied(request.target_of and request.target_of(row))] if self._reads_target[rule_index] else []
            trusted = type(generator).__module__.startswith("lightning_dfdl.rules.")  # not to write into the record
            new = generator(record if trusted else copied(record), rng, *target)
        except Exception as error:
            raise failure(rule, "counterfactual generator", request.where(row), error) from error
        return (
            Counterfactual(new.record, None, new.target, new.positions) if type(new) is Edited else Counterfactual(new)
        )

    def _named(self, request: Request, tries: Tries) -> Where:
        def where(place: int) -> str:
            row = tries.rows[place]
            return f"the counterfactual that rule {self._rules[request.rules[row]].name!r} made of {request.where(row)}"

        return where

    def _in_concept(self, request: Request, tries: Tries) -> Bools:
        """Return which meet their rule's ``when``, or that of a rule with the very same generator."""
        owners, conditions = request.rules[tries.rows], self._compiled.conditions
        inside: Bools = ~self._tested[owners]
        if not inside.all():
            whens, where = conditions.binding(request.frame).whens, self._named(request, tries)
            for rule_index in np.unique(owners[~inside]).tolist():
                for own in (rule_index, *self._compiled.companions.get(rule_index, ())):
                    inside |= conditions.truth(own, whens[own], tries.frame, where, (owners == rule_index) & ~inside)
        return inside

    def _give_way(self, request: Request, tries: Tries) -> None:
        """Take out the tries on which a higher level overrules the rule, and cut sweeps where it does."""
        compiled, chooser, where = self._compiled, self.chooser, self._named(request, tries)
        owners, ranks = request.rules[tries.rows], np.array(compiled.ranks)
        present = np.unique(owners).tolist()
        wanted = ranks < max(MUST + 1, ranks[present + chooser.riders].max(initial=MUST) + chooser.draws_hints)
        wanted[present + chooser.riders] = True
        standing = tries.standing = self.standing(tries.frame, where, wanted)
        stands = (
            standing[np.arange(len(owners)), owners] | chooser.tests_original[owners] | ~compiled.whole_rows[owners]
        )
        for rule_index in present:
            if not (compiled.paired[rule_index] or chooser.draws_hints):
                continue
            own = np.flatnonzero((owners == rule_index) & stands)
            if self.sweeping[rule_index]:  # its points are in order, row by row
                own = own[1:][tries.rows[own[1:]] == tries.rows[own[:-1]]]
                cut = own[~compiled.pairs_stand(rule_index, standing[own - 1], standing[own], among(where, own))]
                if len(cut):
                    cuts = np.zeros_like(tries.segments)
                    cuts[tries.rows[cut], tries.attempts[cut]], tries.overruled[tries.rows[cut]] = 1, True
                    tries.segments += cuts.cumsum(axis=1) * (tries.segments >= 0)
                continue
            stands[own] &= ~chooser.outvoted(rule_index, standing[own])
            if compiled.paired[rule_index] and compiled.ranked:
                assert request.standing is not None
                before = request.standing[tries.rows[own]]
                stands[own] &= compiled.pairs_stand(rule_index, before, standing[own], among(where, own))
        tries.overruled[tries.rows[~stands]] = True
        tries.keep(stands)
