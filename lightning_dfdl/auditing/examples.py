"""The rows and pairs that break each rule most, in words."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_dfdl.auditing.subjects import Answers
from lightning_dfdl.frames.cells import plain
from lightning_dfdl.frames.records import same
from lightning_dfdl.measuring import least_of_each
from lightning_dfdl.rules.adherence import measurable
from lightning_dfdl.rules.predictions import Bools, Ints, Predictions
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.rules.terms import Term, margins

_LENGTH, _RUNS_SHOWN = 500, 12
_ALWAYS = ["rule", "row", "record", "predicted"]
_WITH_DATA = ["positions", "score_of", "score", "edit", "edited_predicted", "edited_score"]


class Judged(NamedTuple):
    """Some lines that one rule speaks of: those of real rows, or of each row's worst counterfactual.

    Attributes:
        rows: The number of each line's real row.
        answers: The predictions that hold them.
        lines: Their places there.
        before: For counterfactuals, the predictions that they are compared with, where anything needs those.
        records: From a line's place in ``lines`` to its record, and to the edited one if there is any.
    """

    rows: Ints
    answers: Answers
    lines: Ints
    before: Predictions | None
    records: Callable[[int], tuple[Any, Any]]


def marked_positions(broken: Bools, covered: int) -> str:
    """Name the positions that break a rule: runs of tokens, or the box around some pixels, all counted from 0.

    >>> marked_positions(np.array([0, 1, 1, 0, 1], dtype=bool), covered=4)
    '3 of 4: 1-2, 4'
    """
    places = np.nonzero(broken)
    if broken.ndim == 1:
        runs = np.split(places[0], np.flatnonzero(np.diff(places[0]) > 1) + 1)
        named = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs]
        words = ", ".join(named[:_RUNS_SHOWN]) + ", ..." * (len(runs) > _RUNS_SHOWN)
    else:
        words = f"within [{', '.join(f'{axis.min()}:{axis.max() + 1}' for axis in places)}]"
    return f"{len(places[0]):,} of {covered:,}: {words}"


def score_name(space: OutputSpace, atoms: tuple[int, ...]) -> str:
    """Name what ``Predictions.mass`` gives for these atoms."""
    return (
        space.labels[atoms[0] if space.width > 1 else 0]
        if space.regression
        else " or ".join(space.atoms[atom] for atom in atoms)
    )


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_text(member)}" for key, member in value.items()) + "}"
    value = plain(value)
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value[:_LENGTH]))}]"
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def edit_between(old: Any, new: Any) -> str:
    """Return the fields in which two records differ, or the new one where they have no fields."""
    if getattr(old, "ndim", 0) == getattr(new, "ndim", 0) == 1 and not hasattr(old, "keys"):
        old, new = dict(enumerate(plain(old))), dict(enumerate(plain(new)))
    if not (hasattr(old, "keys") and hasattr(new, "keys") and set(old.keys()) == set(new.keys())):
        return _text(new)
    changed = (key for key, value in old.items() if not same(value, new[key]))
    return "; ".join(f"{key}: {_text(old[key])} → {_text(new[key])}" for key in changed)


class WorstCases:
    """For each rule, the real rows and the pairs that break it most, ``count`` of each."""

    def __init__(self, rules: RuleSet, count: int) -> None:
        self.count, self._rules, self._space = count, rules, rules.compiled.space
        self._kept: defaultdict[tuple[int, bool], list[tuple[float, dict[str, Any]]]] = defaultdict(list)

    def add(self, rule_index: int, judged: Judged) -> None:
        """Consider real rows, or with ``before`` pairs. A row counts by its worst line."""
        rows, answers, lines, before, records = judged
        after, kept = answers.said.take(lines), self._kept[rule_index, before is None]
        terms = measurable(self._rules.compiled.terms[rule_index], scored=after.scored, paired=before is not None)
        if not terms:
            return
        margin = margins(terms, after, before)
        worst, most = least_of_each(rows, margin), kept[-1][0] if len(kept) == self.count else 0
        for place in worst[np.argsort(margin[worst], kind="stable")[: self.count]].tolist():
            if margin[place] < most:
                sides = [side.take([place]) for side in (before, after) if side is not None]
                words = self._described(terms, sides, *records(place))
                if answers.marks is not None:
                    broken, own = np.zeros_like(answers.marks[answers.owners[lines[place]]].live), rows == rows[place]
                    broken.flat[answers.positions[lines[own & (margin < 0)]]] = True
                    words["positions"] = marked_positions(broken, int(own.sum()))
                kept.append((margin[place], {"rule": self._rules[rule_index].name, "row": int(rows[place]), **words}))
        kept[:] = sorted(kept, key=lambda case: case[0])[: self.count]

    def _described(self, terms: tuple[Term, ...], sides: list[Predictions], record: Any, new: Any) -> dict[str, Any]:
        space, before, after = self._space, sides[0], sides[-1]
        term = min(terms, key=lambda term: margins([term], after, before)[0])
        atoms = getattr(term, "atoms", ()) or getattr(term, "given", ())[-1:]
        if not atoms and space.width > 1:  # the label that moves most
            atoms = (1 if space.binary else int(np.abs(after.scores - before.scores).argmax()),)
        words: dict[str, Any] = {"record": str(record)[:_LENGTH]}
        for prefix, side in zip(("", "edited_"), sides, strict=False):
            labels = ", ".join(space.atoms[atom] for atom in np.flatnonzero(side.on[0]))
            words[f"{prefix}predicted"] = labels if side.valid[0] else "(junk)"
            if math.isfinite(score := float(side.mass(atoms)[0])):
                words |= {f"{prefix}score": score, "score_of": score_name(space, atoms)}
        return words | ({"edit": edit_between(record, new)[:_LENGTH]} if len(sides) > 1 else {})

    def frame(self) -> pd.DataFrame:
        """Return them rule by rule, the pairs first, and without the columns that have no data."""
        cases = [words for key in sorted(self._kept) for _, words in self._kept[key]]
        present = set().union(*cases)
        return pd.DataFrame(cases, columns=_ALWAYS + [name for name in _WITH_DATA if name in present])
