"""Rules' terms in flat tables, from which a batch's entries select theirs without a loop over rules."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from lightning_dfdl.rules.predictions import Floats, Ints, Kind
from lightning_dfdl.rules.terms import (
    Atoms,
    Forbidden,
    Linear,
    Range,
    SameDecision,
    Shares,
    Steady,
    Term,
    Trend,
    Wanted,
)


class Form(Enum):
    """How a piece is costed."""

    PICK = auto()  # the cross-entropy of one label among several, which needs no mask
    LIKELIHOOD = auto()  # -log P(the set holds)
    LABEL = auto()  # the task's usual loss against the row's own label
    DECISION = auto()  # a hinge on the decision's margin
    BOUND = auto()  # a hinge on a score. Its factor is 1 for a floor, and -1 for a ceiling
    SUM = auto()  # a hinge on a sum of a regression's outputs
    TREND = auto()  # a hinge on a score's move. Its factor is the direction
    STEADY = auto()  # the move of all scores
    SAME = auto()  # the same, judged by the decisions


class Piece(NamedTuple):
    """One summand of a rule's cost. ``limit`` is a bound, or how far a score may move.

    A ``relative`` limit is a share of the score, and a ``fitted`` one shrinks with a small score, as in ``Trend``.
    """

    form: Form
    on: Atoms = ()
    off: Atoms = ()
    factor: float = 1.0
    limit: float = 0.0
    relative: bool = False
    fitted: bool = False
    bound: Linear | None = None


def pieces_of(term: Term, kind: Kind, *, hinged: bool) -> Iterator[Piece]:
    """Yield a term's pieces. ``hinged`` ones stop pulling once a row obeys, as a rule with a target needs."""
    match term:
        case Shares() if kind == "single":
            for atoms, p in zip(term.sets, term.probabilities, strict=True):
                yield from [Piece(Form.PICK if len(atoms) == 1 else Form.LIKELIHOOD, atoms, factor=p)] if p else ()
        case Shares():
            yield Piece(Form.LIKELIHOOD, term.support)
        case Wanted() if kind == "single" and len(term.atoms) == 1 and not hinged:
            yield Piece(Form.PICK, term.atoms)
        case Wanted():
            yield Piece(Form.DECISION if hinged else Form.LIKELIHOOD, term.atoms, term.given)
        case Forbidden():
            for atoms in [(atom,) for atom in term.atoms] if kind == "multilabel" else [term.atoms]:
                yield Piece(Form.DECISION if hinged else Form.LIKELIHOOD, off=atoms)
        case Range():
            floor = term.high == math.inf
            if kind == "regression" or term.low > 0 or term.high < 1:  # every probability is at least 0
                yield Piece(Form.BOUND, term.atoms, factor=1 if floor else -1, limit=term.low if floor else term.high)
        case Linear():
            yield Piece(Form.SUM, bound=term)
        case Trend():
            yield Piece(
                Form.TREND, term.atoms, factor=term.sign, limit=term.within, relative=term.relative, fitted=term.fitted
            )
        case Steady():
            yield Piece(Form.STEADY, limit=term.within, relative=term.relative)
        case SameDecision():
            yield Piece(Form.SAME if hinged else Form.LABEL)
        case _:
            raise NotImplementedError(term)


def _spans(starts: Ints, counts: Ints) -> Ints:
    """Return the numbers of several ranges, end to end."""
    return np.asarray(np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum()))


class PieceTable:
    """The pieces of one form, in the order of their rules."""

    def __init__(self, owned: Sequence[tuple[int, Piece]], rules: int) -> None:
        owners, pieces = zip(*owned, strict=True)
        self._counts = np.bincount(owners, minlength=rules)
        self._starts = np.cumsum(self._counts) - self._counts
        self.bounds = [piece.bound for piece in pieces if piece.bound]
        self._one_each = bool((self._counts == 1).all())
        self.factors, self.limits = np.array([(piece.factor, piece.limit) for piece in pieces], dtype=np.float64).T
        self.relative, self.fitted = np.array([(piece.relative, piece.fitted) for piece in pieces]).T
        sets = {key: place for place, key in enumerate(dict.fromkeys((piece.on, piece.off) for piece in pieces))}
        self._sets = np.array([sets[piece.on, piece.off] for piece in pieces])
        self._lengths = np.array([max(len(on) + len(off), 1) for on, off in sets])
        self._firsts = np.cumsum(self._lengths) - self._lengths
        self._atoms = np.array([atom for on, off in sets for atom in (*on, *off) or (0,)])
        self._signs = np.array([sign for on, off in sets for sign in [1] * len(on) + [-1] * len(off) or [0]])
        self.first_atoms = self._atoms[self._firsts[self._sets]]

    def select(self, rules: Ints) -> tuple[Ints, Ints]:
        """Return, for each piece of each entry's rule, the entry and the piece."""
        if self._one_each:
            return np.arange(len(rules)), rules
        counts = self._counts[rules]
        return np.repeat(np.arange(len(rules)), counts), _spans(self._starts[rules], counts)

    def literals(self, pieces: Ints) -> tuple[Ints, Floats]:
        """Return the (pieces, length) atoms and signs of their sets."""
        sets = self._sets[pieces]
        lengths = self._lengths[sets][:, None]
        inside = np.arange(lengths.max()) < lengths
        places = self._firsts[sets][:, None] + np.arange(lengths.max()) * inside
        return self._atoms[places], self._signs[places] * inside


def tables_of(terms: Sequence[Sequence[Term]], kind: Kind, hinged: Sequence[bool]) -> dict[Form, PieceTable]:
    """Return a table for each form that some rule needs."""
    owned = defaultdict(list)
    for number, own in enumerate(terms):
        for piece in (piece for term in own for piece in pieces_of(term, kind, hinged=hinged[number])):
            owned[piece.form].append((number, piece))
    return {form: PieceTable(pieces, len(terms)) for form, pieces in owned.items()}
