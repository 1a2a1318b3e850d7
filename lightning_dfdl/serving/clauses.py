"""Multi-label musts as clauses, and the groups of labels that they tie together."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from lightning_dfdl.rules.predictions import Ints
from lightning_dfdl.rules.terms import Atoms, Forbidden, Range, Term, Wanted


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
