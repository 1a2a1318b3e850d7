"""Multi-label musts as clauses, and the groups of labels that they tie together."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from lightning_dfdl.rules.predictions import Bools, Floats, Ints
from lightning_dfdl.rules.terms import Atoms, Forbidden, Range, Term, Wanted

MAX_ANSWERS = 4096


class Clause(NamedTuple):
    """Where ``must`` matches and all of ``given`` are on, one of ``then`` is."""

    must: int
    given: Atoms
    then: Atoms

    @property
    def labels(self) -> Atoms:
        """All that it names."""
        return self.given + self.then

    @property
    def simple(self) -> bool:
        """Whether it fixes one label, or is an implication between two."""
        return len(self.given) <= 1 and len(self.then) <= 1


class Listed(NamedTuple):
    """Every answer for a few labels that obeys the clauses which always apply.

    Attributes:
        labels: The labels.
        answers: (answers, labels) ones and zeros.
        musts: The must behind each clause that has a condition.
        breaks: (those clauses, answers) ones where the answer breaks the clause.
    """

    labels: Ints
    answers: Floats
    musts: Ints
    breaks: Floats


def clauses_of(must: int, term: Term, threshold: float) -> Iterator[Clause]:
    """Yield what a term asks of the decisions. A floor above the threshold turns its label on."""
    if isinstance(term, Wanted) and set(term.given).isdisjoint(term.atoms):
        yield Clause(must, term.given, term.atoms)
    if isinstance(term, Forbidden) or (isinstance(term, Range) and term.high <= threshold):
        yield from (Clause(must, (atom,), ()) for atom in term.atoms)
    if isinstance(term, Range) and len(term.atoms) == 1 and term.low > threshold:
        yield Clause(must, (), term.atoms)


def groups_of(count: int, ties: Iterable[Atoms]) -> Ints:
    """Return a number for each label, which it shares with all that are tied to it, however remotely."""
    pairs = np.array([(tie[0], label) for tie in ties for label in tie], dtype=np.int32).reshape(-1, 2)
    graph = sparse.csr_matrix((np.ones(len(pairs)), (pairs[:, 0], pairs[:, 1])), shape=(count, count))
    return np.asarray(connected_components(graph, directed=False)[1], dtype=np.int64)


def in_layers(edges: Sequence[Clause]) -> list[Ints]:
    """Return (musts, children, parents) arrays such that one pass over them follows every chain of implications."""
    layers, left = [], list(edges)
    while left:
        parents = {edge.then[0] for edge in left}
        ready = [edge for edge in left if edge.given[0] not in parents]
        if not ready:  # a cycle, in which no path is longer than this
            layers += [left] * len(parents)
            break
        layers.append(ready)
        left = [edge for edge in left if edge.given[0] in parents]
    return [np.array([(edge.must, *edge.labels) for edge in layer], dtype=np.int64).T.copy() for layer in layers]


def list_answers(clauses: Sequence[Clause], always: Bools) -> Listed | None:
    """List the answers one label at a time. Return ``None`` if there are none, or more than ``MAX_ANSWERS``."""
    labels = sorted({label for clause in clauses for label in clause.labels})
    place, ending = {label: n for n, label in enumerate(labels)}, defaultdict[int, list[Clause]](list)
    for clause in clauses:
        ending[max(clause.labels)] += [clause] if always[clause.must] else []

    def breaks(answers: Bools, clause: Clause) -> Bools:
        given, then = (answers[:, [place[label] for label in side]] for side in (clause.given, clause.then))
        return np.asarray(given.all(axis=1) & ~then.any(axis=1))

    answers = np.zeros((1, 0), dtype=bool)
    for label in labels:
        answers = np.vstack([np.column_stack([answers, np.full(len(answers), on)]) for on in (False, True)])
        for clause in ending[label]:
            answers = answers[~breaks(answers, clause)]
        if not 0 < len(answers) <= MAX_ANSWERS:
            return None
    rest = [clause for clause in clauses if not always[clause.must]]
    table = np.array([breaks(answers, clause) for clause in rest], dtype=float).reshape(len(rest), len(answers))
    return Listed(np.array(labels), answers.astype(float), np.array([c.must for c in rest], dtype=np.int64), table)
