"""How badly a prediction breaks a rule, and the worst rows and pairs in words."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from lightning_dfdl.rules.predictions import Floats, Predictions
from lightning_dfdl.rules.records import plain, same
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.rules.terms import Forbidden, Range, Steady, Term, Trend, Wanted

_LENGTH = 500
_ALWAYS = ["rule", "row", "record", "predicted"]
_WITH_DATA = ["positions", "score_of", "score", "edit", "edited_predicted", "edited_score"]


def _excess(space: OutputSpace, term: Term, after: Predictions, before: Predictions) -> Any:
    if isinstance(term, Trend | Steady):
        return term.shift(after, before) - term.within
    if isinstance(term, Range):
        return np.maximum(term.low - after.mass(term.atoms), after.mass(term.atoms) - term.high)
    if not isinstance(term, Wanted | Forbidden):
        return np.abs(after.scores - before.scores).max(axis=1)
    if space.regression:
        return np.abs(after.scores - space.edges[term.atoms, :].ravel()).min(axis=1)
    if isinstance(term, Forbidden):
        return after.mass(term.atoms)
    return after.scores[:, term.given].min(axis=1, initial=1) - after.mass(term.atoms)


def severity(space: OutputSpace, terms: tuple[Term, ...], after: Predictions, before: Predictions | None) -> Floats:
    """Return how far each row is from obeying: minus infinity where it obeys, and infinity for junk."""
    found, junk = np.full(len(after.on), -np.inf), ~after.valid
    for term in terms:
        other = before if term.paired and before is not None else after
        junk = junk | ~other.valid
        with np.errstate(invalid="ignore"):
            if (broken := ~term.holds(after, other)).any():
                found = np.maximum(found, np.where(broken, np.nan_to_num(_excess(space, term, after, other)), -np.inf))
    return np.where(junk, np.inf, found)


def score_name(space: OutputSpace, atoms: tuple[int, ...]) -> str:
    """Name what ``Predictions.mass`` gives for these atoms."""
    return space.labels[0] if space.regression else " or ".join(space.atoms[atom] for atom in atoms)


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

    def add(
        self,
        number: int,
        terms: tuple[Term, ...],
        rows: Any,
        after: Predictions,
        before: Predictions | None,
        records: Callable[[int], tuple[Any, Any]],
        more: Mapping[str, str] | None = None,
    ) -> None:
        """Consider real rows, or with ``before`` pairs. ``records`` gives a place's record and its edited form."""
        kept, found = self._kept[number, before is None], severity(self._space, terms, after, before)
        least = kept[-1][0] if len(kept) == self.count else -np.inf
        for place in np.argsort(-found, kind="stable")[: self.count].tolist():
            if found[place] > least:
                sides = [side.take([place]) for side in (before, after) if side is not None]
                words = self._described(terms, sides, *records(place)) | dict(more or {})
                kept.append((found[place], {"rule": self._rules[number].name, "row": int(rows[place]), **words}))
        kept[:] = sorted(kept, key=lambda case: -case[0])[: self.count]

    def _described(self, terms: tuple[Term, ...], sides: list[Predictions], record: Any, new: Any) -> dict[str, Any]:
        space, before, after = self._space, sides[0], sides[-1]
        term = max(terms, key=lambda term: severity(space, (term,), after, before)[0])
        atoms = getattr(term, "atoms", ()) or getattr(term, "given", ())[-1:]
        if not atoms and not space.regression:  # the label that moves most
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
