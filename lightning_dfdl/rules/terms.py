"""The few kinds of term that every consequence is lowered to.

Adherence, the loss, ``mix``, conflicts and the guard read these, and never a consequence. A term lists the atoms
(labels, or a regression's bins) that it speaks of, so its size does not grow with the number of labels. In a
regression with several outputs, a term on scores lists outputs instead.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from lightning_dfdl.errors import SetupError
from lightning_dfdl.frames import Field
from lightning_dfdl.rules.predictions import Bools, Floats, Predictions

Atoms = tuple[int, ...]
SLACK = 1e-6  # single precision cannot hold a probability of 0.3 any closer
SHARE_OF_SMALL = 0.25  # of a small score, by which it may fall where a direction states no tolerance
_BARELY = 1e-12


@dataclass(frozen=True)
class Term:
    """Base class. A ``paired`` term compares the prediction for an input with that for another, ``before``.

    One that is ``on_scores`` reads probabilities or values, and the others only decisions.
    """

    paired: ClassVar[bool] = False
    on_scores: ClassVar[bool] = False

    def margin(self, after: Predictions, before: Predictions) -> Floats:
        """Return 0 or more where a row obeys, and less the worse it does. One that is not paired ignores ``before``."""
        raise NotImplementedError


def _decided(obeys: Bools | np.bool_, distance: Callable[[], Floats]) -> Floats:
    """The margin of a term on decisions. Scores, where there are any, tell the worse breach from the better."""
    if obeys.all():
        return np.zeros(obeys.shape)
    return np.where(obeys, 0.0, -np.fmax(distance(), _BARELY))


def _to_an_edge(said: Predictions, atoms: Atoms) -> Floats:
    assert said.edges is not None
    return np.asarray(np.abs(said.scores - said.edges[atoms, :].ravel()).min(axis=1))


@dataclass(frozen=True)
class Wanted(Term):
    """One of ``atoms`` is predicted, wherever all of ``given`` are. With no ``atoms``, not all of ``given`` are."""

    atoms: Atoms
    given: Atoms = ()

    def margin(self, after: Predictions, before: Predictions) -> Floats:
        def distance() -> Floats:
            if after.edges is not None:
                return _to_an_edge(after, self.atoms)
            return np.asarray(after.scores[:, self.given].min(axis=1, initial=1) - after.mass(self.atoms))

        return _decided(after.on[:, self.atoms].any(axis=1) | ~after.on[:, self.given].all(axis=1), distance)


@dataclass(frozen=True)
class Forbidden(Term):
    """None of ``atoms`` is predicted."""

    atoms: Atoms

    def margin(self, after: Predictions, before: Predictions) -> Floats:
        return _decided(
            ~after.on[:, self.atoms].any(axis=1),
            lambda: after.mass(self.atoms) if after.edges is None else _to_an_edge(after, self.atoms),
        )


@dataclass(frozen=True)
class Range(Term):
    """The probability of ``atoms`` lies from ``low`` to ``high``. In regression the value does."""

    atoms: Atoms
    low: float
    high: float
    on_scores = True

    def margin(self, after: Predictions, before: Predictions) -> Floats:
        mass = after.mass(self.atoms)
        size = np.abs(mass) if after.kind == "regression" else 1
        return np.asarray(np.minimum(mass - self.low, self.high - mass) + SLACK * size)


@dataclass(frozen=True)
class Linear(Term):
    """In a regression: the outputs ``atoms``, each times its factor, add up to ``low`` or more.

    Each of the ``columns`` comes with a factor too, and adds to ``low`` row by row.
    """

    atoms: Atoms
    factors: tuple[float, ...]
    low: float = 0.0
    columns: tuple[tuple[Field, float], ...] = ()
    on_scores = True

    @property
    def slack(self) -> float:
        """The share by which rounding may break it. Rounding never swaps two values, so an order gets none."""
        return 0.0 if len(self.factors) == 2 and not (sum(self.factors) or self.low or self.columns) else SLACK

    def least(self, cells: Mapping[Field, Any], constant: Callable[[float], Any] = float) -> Any:
        """Return the least that each row's sum may be, given its numbers in some columns, as arrays or as tensors."""
        if absent := [name for name, _ in self.columns if name not in cells]:
            raise SetupError(
                f"A bound reads the column {absent[0]!r}, which takes the rows' records, and in training one answer a "
                "row. Measure it with audit."
            )
        return sum((cells[name] * constant(factor) for name, factor in self.columns), constant(self.low))

    def margin(self, after: Predictions, before: Predictions) -> Floats:
        parts = after.scores[:, self.atoms] * self.factors
        return np.asarray(parts.sum(axis=1) - self.least(after.cells) + self.slack * np.abs(parts).sum(axis=1))


def linear(terms: Iterable[Term]) -> list[Linear]:
    """Return a regression's floors, ceilings and other bounds in one form."""
    found = []
    for term in terms:
        if isinstance(term, Range):
            ends = ((1.0, term.low), (-1.0, -term.high))
            found += [Linear(term.atoms or (0,), (sign,), low) for sign, low in ends if low > -np.inf]
        elif isinstance(term, Linear):
            found.append(term)
    return found


def factors_of(bounds: Sequence[Linear], outputs: int) -> Floats:
    """Return the (bounds, outputs) matrix of some bounds."""
    matrix = np.zeros((len(bounds), outputs))
    for row, term in zip(matrix, bounds, strict=True):
        row[list(term.atoms)] = term.factors
    return matrix


def columns_read(terms: Iterable[Term]) -> list[Field]:
    """Return the columns that some terms' bounds read."""
    return list(dict.fromkeys(name for term in terms if isinstance(term, Linear) for name, _ in term.columns))


@dataclass(frozen=True)
class Shares(Term):
    """Each of the disjoint ``sets`` is predicted with its probability. No single row can break it."""

    names: tuple[str, ...]
    sets: tuple[Atoms, ...]
    probabilities: tuple[float, ...]

    @property
    def support(self) -> Atoms:
        """The atoms that may be predicted at all."""
        return tuple(sorted(a for atoms, p in zip(self.sets, self.probabilities, strict=True) if p for a in atoms))

    def margin(self, after: Predictions, before: Predictions) -> Floats:
        return np.zeros(len(after.on))


@dataclass(frozen=True)
class SameDecision(Term):
    """Both inputs get the same decision. Two values that lie in no bin have to be equal."""

    paired = True

    def margin(self, after: Predictions, before: Predictions) -> Floats:
        same = (after.on == before.on).all(axis=1)
        if after.kind == "regression":
            same &= after.on.any(axis=1) | np.isclose(after.mass(()), before.mass(()), rtol=SLACK, atol=0)
        return _decided(same, lambda: np.abs(after.scores - before.scores).max(axis=1))


@dataclass(frozen=True)
class Steady(Term):
    """No label's probability, or a regression's value, differs by more than ``within`` between the two inputs.

    A ``relative`` tolerance is a share of the value.
    """

    within: float
    relative: bool = False
    paired = on_scores = True

    def margin(self, after: Predictions, before: Predictions) -> Floats:
        room = self.within * (np.abs(before.scores) if self.relative else 1)
        return np.asarray((room + SLACK - np.abs(after.scores - before.scores)).min(axis=1))


@dataclass(frozen=True)
class Trend(Term):
    """The probability of ``atoms``, or the value, moves against ``sign`` (1 is up) by no more than ``within``.

    A ``relative`` tolerance is a share of the value. A ``fitted`` one shrinks with a small score, so that a risk
    cannot fall from 1.0% to 0.1%.
    """

    atoms: Atoms
    sign: int
    within: float
    relative: bool = False
    fitted: bool = False
    paired = on_scores = True

    def margin(self, after: Predictions, before: Predictions) -> Floats:
        start = before.mass(self.atoms)
        size = np.abs(start) if after.kind == "regression" else np.minimum(start, 1 - start)
        room = np.minimum(self.within, SHARE_OF_SMALL * size) if self.fitted else self.within
        return np.asarray(self.sign * (after.mass(self.atoms) - start) + room * (size if self.relative else 1) + SLACK)


def margins(terms: Iterable[Term], after: Predictions, before: Predictions | None = None) -> Floats:
    """Return each row's least margin, with minus infinity for junk. Without ``before``, paired terms are left out."""
    least, valid = np.full(len(after.on), np.inf), after.valid
    with np.errstate(invalid="ignore"):
        for term in terms:
            if not term.paired:
                least = np.minimum(least, term.margin(after, after))
            elif before is not None:
                least, valid = np.minimum(least, term.margin(after, before)), valid & before.valid
    return np.where(valid & ~np.isnan(least), least, -np.inf)


def obeyed(terms: Iterable[Term], after: Predictions, before: Predictions | None = None) -> Bools:
    """Return which rows obey all the terms. Junk obeys nothing."""
    return margins(terms, after, before) >= 0
