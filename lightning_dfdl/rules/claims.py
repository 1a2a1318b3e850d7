"""What a rule claims of the labels of the rows that it matches, so that labels can speak for it or against it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_dfdl.rules.predictions import Bools, Predictions
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.rules.terms import Forbidden, Range, Shares, Term, Wanted, columns_read, obeyed

_BETTER_THAN_CHANCE = 4.0  # in odds: 80% against a coin's 50%


class Claim(NamedTuple):
    """Terms that one label can agree with, and the ``chance`` level: a rule that does no better says nothing."""

    terms: tuple[Term, ...]
    chance: float


def claim_of(space: OutputSpace, terms: Sequence[Term]) -> Claim | None:
    """Return a rule's claim, or ``None`` if it only compares two inputs, of which a label says nothing.

    A floor, a ceiling and a soft rule's largest share claim their labels as a plain rule does, at a chance level that
    is lower where they promise little.
    """
    hard: list[Term] = []
    promised = 1.0
    for term in (term for term in terms if not term.paired and not columns_read([term])):
        if isinstance(term, Shares):
            share, atoms = max(zip(term.probabilities, term.sets, strict=True))
            hard, promised = [*hard, Wanted(atoms)], min(promised, share)
        elif isinstance(term, Range) and not space.regression:
            floor = term.high == math.inf
            hard.append(Wanted(term.atoms) if floor else Forbidden(term.atoms))
            promised = min(promised, term.low if floor else 1 - term.high)
        else:
            hard.append(term)
    stated = promised / (promised + _BETTER_THAN_CHANCE * (1 - promised))
    chance = min(_share_allowed(space, hard), stated)
    return Claim(tuple(hard), chance) if hard and 0 < chance < 1 else None


def _share_allowed(space: OutputSpace, terms: Sequence[Term]) -> float:
    if not space.single:
        return 0.5
    wanted = [set(term.atoms) for term in terms if isinstance(term, Wanted)]
    forbidden = {atom for term in terms if isinstance(term, Forbidden) for atom in term.atoms}
    allowed = len(set.intersection(*wanted) - forbidden) if wanted else len(space.atoms) - len(forbidden)
    return allowed / len(space.atoms)


def bearing(claim: Claim, labels: Predictions, unknown: Bools | None) -> tuple[Bools, Bools]:
    """Return which rows' labels bear on a claim, and which of those agree with it.

    ``unknown`` marks the (rows, labels) entries that a multi-label target leaves open. A row that meets an implication
    or an exclusion only because it has none of those labels does not count for it.
    """
    bears, touched = labels.valid.copy(), np.zeros(len(labels.valid), dtype=bool)
    for term in claim.terms:
        atoms, given = getattr(term, "atoms", ()), getattr(term, "given", ())
        touched |= labels.on[:, given].sum(axis=1) >= len(given) - (not atoms)
        if unknown is not None:
            bears &= ~unknown[:, (*atoms, *given)].any(axis=1)
    bears &= touched
    return bears, bears & obeyed(claim.terms, labels)
