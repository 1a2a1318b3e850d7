"""The few kinds of term that every consequence is lowered to.

Adherence, the loss, ``mix``, conflicts and the guard read these, and never a consequence. A term lists the atoms
(labels, or a regression's bins) that it speaks of, so its size does not grow with the number of labels.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from lightning_dfdl.rules.predictions import Bools, Floats, Predictions

Atoms = tuple[int, ...]
SLACK = 1e-6  # single precision cannot hold a probability of 0.3 any closer


@dataclass(frozen=True)
class Term:
    """Base class. A ``paired`` term compares the prediction for an input with that for another, ``before``.

    One that is ``on_scores`` reads probabilities or values, and the others only decisions.
    """

    paired: ClassVar[bool] = False
    on_scores: ClassVar[bool] = False

    def holds(self, after: Predictions, before: Predictions) -> Bools:
        """Return which rows obey. A term that is not paired ignores ``before``."""
        raise NotImplementedError


@dataclass(frozen=True)
class Wanted(Term):
    """One of ``atoms`` is predicted, wherever all of ``given`` are. With no ``atoms``, not all of ``given`` are."""

    atoms: Atoms
    given: Atoms = ()

    def holds(self, after: Predictions, before: Predictions) -> Bools:
        return np.asarray(after.on[:, self.atoms].any(axis=1) | ~after.on[:, self.given].all(axis=1))


@dataclass(frozen=True)
class Forbidden(Term):
    """None of ``atoms`` is predicted."""

    atoms: Atoms

    def holds(self, after: Predictions, before: Predictions) -> Bools:
        return np.asarray(~after.on[:, self.atoms].any(axis=1))


@dataclass(frozen=True)
class Range(Term):
    """The probability of ``atoms`` lies from ``low`` to ``high``. In regression the value does, and there are none."""

    atoms: Atoms
    low: float
    high: float
    on_scores = True

    def holds(self, after: Predictions, before: Predictions) -> Bools:
        mass = after.mass(self.atoms)
        slack = SLACK if self.atoms else SLACK * np.abs(mass)
        return np.asarray((mass >= self.low - slack) & (mass <= self.high + slack))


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

    def holds(self, after: Predictions, before: Predictions) -> Bools:
        return np.ones(len(after.on), dtype=bool)


@dataclass(frozen=True)
class SameDecision(Term):
    """Both inputs get the same decision. Two values that lie in no bin have to be equal."""

    paired = True

    def holds(self, after: Predictions, before: Predictions) -> Bools:
        same = (after.on == before.on).all(axis=1)
        if after.kind == "regression":
            same &= after.on.any(axis=1) | np.isclose(after.mass(()), before.mass(()), rtol=SLACK, atol=0)
        return np.asarray(same)


@dataclass(frozen=True)
class Steady(Term):
    """No label's probability, or a regression's value, differs by more than ``within`` between the two inputs."""

    within: float
    paired = on_scores = True

    def shift(self, after: Predictions, before: Predictions) -> Floats:
        """Return each row's largest move."""
        return np.asarray(np.abs(after.scores - before.scores).max(axis=1))

    def holds(self, after: Predictions, before: Predictions) -> Bools:
        return self.shift(after, before) <= self.within + SLACK


@dataclass(frozen=True)
class Trend(Term):
    """The probability of ``atoms``, or the value, moves against ``sign`` (1 is up) by no more than ``within``."""

    atoms: Atoms
    sign: int
    within: float
    paired = on_scores = True

    def shift(self, after: Predictions, before: Predictions) -> Floats:
        """Return how far each row moves the wrong way."""
        return self.sign * (before.mass(self.atoms) - after.mass(self.atoms))

    def holds(self, after: Predictions, before: Predictions) -> Bools:
        return self.shift(after, before) <= self.within + SLACK


def obeyed(terms: tuple[Term, ...], after: Predictions, before: Predictions | None = None) -> Bools:
    """Return which rows obey all the terms. Junk obeys nothing. Without ``before``, paired terms are left out."""
    obeys = after.valid.copy()
    for term in terms:
        if not term.paired:
            obeys &= term.holds(after, after)
        elif before is not None:
            obeys &= term.holds(after, before) & before.valid
    return obeys
