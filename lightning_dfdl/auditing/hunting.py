"""Making each rule's counterfactuals, branch by branch, and finding each row's worst."""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from lightning_dfdl.auditing.curves import Curves
from lightning_dfdl.auditing.evidence import Evidence, Judged
from lightning_dfdl.auditing.subjects import Answers, Rows, Subject
from lightning_dfdl.drawing.choosing import NO_RULE
from lightning_dfdl.drawing.index import fields_drawn
from lightning_dfdl.drawing.maker import Request, Tries
from lightning_dfdl.drawing.probing import all_dropped, not_encoded, reaches_model, unseen
from lightning_dfdl.errors import DFDLWarning, described
from lightning_dfdl.frames import Frame
from lightning_dfdl.measuring import worst_pairs, worst_tries
from lightning_dfdl.reporting.terminal import progress_bar
from lightning_dfdl.rules.adherence import measurable
from lightning_dfdl.rules.binding import among
from lightning_dfdl.rules.draws import Draws
from lightning_dfdl.rules.generators import Edit
from lightning_dfdl.rules.predictions import Bools, Floats, Ints, Predictions
from lightning_dfdl.rules.regions import ZONES, Plan
from lightning_dfdl.rules.terms import Shares, margins

ROWS_WORTH_A_BAR = 5_000


class _NotMeasured(Exception):
    """A rule's counterfactuals, or those of one branch, can show nothing of the model."""


def _in_each_zone(plan: Plan, frame: Frame, draws: Draws, attempts: Ints) -> Edit:
    return plan(frame, draws, attempts % ZONES)


class Hunt:
    """Hands the evidence the worst counterfactual of each row.

    Args:
        subject: The model and its data.
        evidence: Where the findings go.
        hardest: The tries of each row. A range gets at least one at its edge, one in the data and one past it.
        seed: Fixes the rows and their tries.
    """

    def __init__(self, subject: Subject, evidence: Evidence, hardest: int, seed: int) -> None:
        self._subject, self._maker, self._evidence = subject, subject.maker, evidence
        self._rules, self._hardest, self._seed = subject.maker.chooser.rules, hardest, seed
        self._curves = Curves(self._rules)

    def run(self, present: Bools, limit: int) -> pd.DataFrame | None:
        """Try up to ``limit`` of the rows that are present under each rule. Return the curves of the sweeps."""
        chooser, chosen, lost = self._maker.chooser, {}, []
        for rule_index, paired in enumerate(self._rules.compiled.paired if limit else ()):
            if chooser.resamples[rule_index] and not paired:
                self._evidence.stands_in.add(rule_index)
            elif chooser.possible[rule_index]:
                matching, rng = chooser.needs_match[rule_index], np.random.default_rng([self._seed, rule_index])
                rows = self._subject.index.rows_by_rule[rule_index] if matching else np.arange(len(present))
                if len(rows := rows[present[rows]]):
                    chosen[rule_index] = np.sort(rng.choice(rows, min(limit, len(rows)), replace=False))
        total = sum(map(len, chosen.values()))
        with progress_bar(enabled=total >= ROWS_WORTH_A_BAR) as bar:
            task = bar.add_task("Predicting counterfactuals", total=total)
            for rule_index, rows in chosen.items():
                self._measure(rule_index, rows)
                lost += [self._rules[rule_index].name] * self._evidence.dropped_all(rule_index)
                bar.advance(task, len(rows))
        if lost:
            warnings.warn(all_dropped(lost, "it is not measured"), DFDLWarning, stacklevel=4)
        return self._curves.frame()

    def _measure(self, rule_index: int, numbers: Ints) -> None:
        first, entries = self._subject.rows(numbers[:1]).frame, self._evidence.branches.of_rule(rule_index)
        plans: list[Plan | None] = [None]
        if self._maker.satisfies[rule_index]:
            plans = self._maker.editor(rule_index, first).plans  # type: ignore[attr-defined]
        for plan, entry in zip(plans, entries if len(plans) > 1 else [rule_index], strict=True):
            try:
                if plan is not None and not plan.possible:
                    raise _NotMeasured("no values were found that meet it")
                for part, (rows, request) in enumerate(self._requests(rule_index, numbers, plan, first)):
                    self._judge(rule_index, entry, rows, request, plan, probe=not part)
            except _NotMeasured as cause:
                self._evidence.not_measured[entry] = str(cause)

    def _requests(
        self, rule_index: int, numbers: Ints, plan: Plan | None, first: Frame
    ) -> Iterator[tuple[Rows, Request]]:
        soft = any(isinstance(term, Shares) for term in self._rules.compiled.terms[rule_index])
        tries, editor = self._hardest, None
        if plan is not None:  # no single try can break a soft rule, so it has no worst zone
            tries = tries if soft else max(tries, ZONES)
            editor = (lambda frame, draws, _: plan(frame, draws)) if soft else partial(_in_each_zone, plan)
        grid = self._maker.sweep(rule_index, first).grid(first) if self._maker.sweeping[rule_index] else None
        step = max(self._subject.size // (tries + (0 if grid is None else len(grid))), 1)
        for start in range(0, len(numbers), step):
            rows = self._subject.rows(numbers[start : start + step])
            # A random transform may have taken this reading of a row out of the rule's rows.
            reached = rows.standing[:, rule_index] | ~self._maker.chooser.needs_match[rule_index]
            draws = Draws.of_rows(rows.numbers, self._seed, rule_index)
            points = None if grid is None else self._points(rule_index, grid, rows.frame, draws)
            where = among(self._subject.where, rows.numbers)
            drawn = np.where(reached, rule_index, NO_RULE)
            yield (
                rows,
                Request(rows.frame, drawn, draws, where, tries, rows.standing, rows.labels.__getitem__, points, editor),
            )

    def _points(self, rule_index: int, grid: Floats, frame: Frame, draws: Draws) -> Floats:
        sweep = self._maker.sweep(rule_index, frame)
        found = [np.broadcast_to(grid, (len(frame), len(grid))), sweep.crossings(frame)]
        if self._hardest > 1:  # evenly spaced, and shifted anew for each row, so that no dip can hide from all
            found.append(sweep.drawn(self._hardest + 2, draws.uniform(), np.ones(len(frame)))[:, 1:-1])
        return np.sort(np.hstack(found), axis=1)

    def _predicted(self, rule_index: int, rows: Rows, tries: Tries, plan: Plan | None, probe: bool) -> Answers:
        rule, encode = self._rules[rule_index], self._subject.encode
        edits = not self._maker.chooser.resamples[rule_index] and rule.name not in self._evidence.guaranteed
        try:
            if probe and edits and encode and reaches_model(rows.frame.take(tries.rows), tries.frame, encode) is False:
                raise _NotMeasured(unseen(fields_drawn(rule) if plan is None else plan.fields))
            return self._subject.answers_to(tries, rows, rule_index).beside(self._rules.compiled.cells(tries.frame))
        except _NotMeasured:
            raise
        except Exception as error:
            if rule.name in self._evidence.guaranteed:  # a guard refuses the rows that have no safe answer
                raise _NotMeasured(described(error)) from error
            if plan is None or not plan.invented:
                raise
            raise _NotMeasured(not_encoded(plan, error)) from error

    def _judge(
        self, rule_index: int, entry: int, rows: Rows, request: Request, plan: Plan | None, *, probe: bool
    ) -> None:
        tries = self._maker.make(request)
        made = np.isin(np.arange(len(rows.numbers)), tries.rows)
        dropped = rows.numbers[(request.rules != NO_RULE) & ~made & ~tries.overruled]
        self._evidence.add_unmade(entry, dropped, int(tries.overruled.sum()))
        if not made.any():
            return
        answers = self._predicted(rule_index, rows, tries, plan, probe)
        lines, self._evidence.scored = answers.covered(rule_index), self._evidence.scored and answers.said.scored
        if self._rules[rule_index].name in self._evidence.guaranteed:  # or it abstains on them
            lines = lines[answers.said.valid[lines]]
        terms = measurable(self._rules.compiled.terms[rule_index], scored=answers.said.scored, paired=True)
        if not (terms and len(lines)):
            return
        owners, earlier = answers.owners[lines], None
        if request.points is not None:
            sweeps = tries.rows[owners] * (answers.positions.max() + 1) + answers.positions[lines]
            segments = tries.segments[tries.rows, tries.attempts][owners]
            earlier, lines = (lines[side] for side in worst_pairs(terms, answers.said.take(lines), sweeps, segments))
            before: Predictions | None = answers.said.take(earlier)
            if answers.marks is None:
                sweep = self._maker.sweep(rule_index, rows.frame)
                self._curves.add(rule_index, sweep, request.points, tries, answers.said, earlier, lines)
        else:
            before = self._before(rule_index, rows, answers, lines, tries.rows[owners])
            worst = worst_tries(margins(terms, answers.said.take(lines), before), owners, tries.rows)
            lines, before = lines[worst], None if before is None else before.take(worst)

        def records(line: int) -> tuple[Any, Any]:
            own = answers.owners[lines[line]]
            old = (
                rows.frame.record(tries.rows[own])
                if earlier is None
                else tries.frame.record(answers.owners[earlier[line]])
            )
            return old, tries.frame.record(own)

        judged = Judged(rows.numbers[tries.rows[answers.owners[lines]]], answers, lines, before, records)
        self._evidence.add_counterfactuals(entry, judged, rows, tries)

    def _before(self, rule_index: int, rows: Rows, answers: Answers, lines: Ints, owners: Ints) -> Any:
        """Return the real row's prediction for each line, where the rule or the examples need it."""
        paired = self._rules.compiled.paired[rule_index]
        if not (paired or self._evidence.worst.count):
            return None
        if not paired and answers.marks is not None:  # its positions need not be the row's
            return answers.said.take(lines)
        real = self._subject.answers(rows)
        return real.said.take(real.first_lines(owners) + answers.origins(lines))
