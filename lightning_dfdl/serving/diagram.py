"""Every consistent answer for a group of labels as a path through a decision diagram, and the cheapest of them.

Answers that leave the same choices for the remaining labels share a node, so millions can fit in a few hundred edges.
The cheapest answer is a shortest path, which is found for a whole batch at once and with no branch on any value.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import pairwise
from operator import or_
from typing import NamedTuple

import numpy as np

from lightning_dfdl.rules.predictions import Bools, Floats, Ints
from lightning_dfdl.serving.arrays import Array, Ops
from lightning_dfdl.serving.clauses import Clause

MAX_EDGES = 2**14  # each takes a number for every row of a batch
_MAX_WIDTH, _MAX_NODES = 2**12, 2**16  # while it is built, before equal nodes are joined
_STAGE_COST = 16  # one more stage takes about as long as this many edges


class _Edge(NamedTuple):
    answer: tuple[int, ...]  # 1 or 0 for each of its stage's labels
    broken: int  # a bit for each clause with a condition that every path through it breaks
    target: int


_Nodes = list[list[_Edge]]


class Stage(NamedTuple):
    """The edges that decide a few labels. Each node has equally many, and edge ``k * nodes + n`` leaves node ``n``.

    Attributes:
        labels: The labels.
        answers: (edges, labels) ones and zeros.
        targets: (edges of a node, nodes) the next stage's node that each edge leads to.
        musts: The must behind each clause that has a condition, and that one of these edges breaks.
        breaks: (those clauses, edges) ones where the edge breaks the clause.
    """

    labels: Ints
    answers: Floats
    targets: Ints
    musts: Ints
    breaks: Floats


class Diagram:
    """The stages of one group.

    Attributes:
        labels: Its labels, in the order in which they are decided.
    """

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages, self.labels = stages, np.concatenate([stage.labels for stage in stages])
        self._starts = np.cumsum([0, *(len(stage.labels) for stage in stages)]).tolist()

    def cheapest(self, ops: Ops, costs: Array, matches: Array) -> Array:
        """Return which labels to have on, given (rows, labels) what each costs when on."""
        xp, totals = ops.xp, list[Array]()  # for each stage, the cost of the cheapest path from each edge to the end
        for stage, start in reversed(list(zip(self.stages, self._starts, strict=False))):
            total = costs[:, start : start + len(stage.labels)] @ ops.constant(stage.answers.T)
            if totals:
                total = total + xp.amin(totals[0], 1)[:, ops.constant(stage.targets.ravel())]
            if len(stage.musts):
                barred = ops.floats(ops.take(matches, stage.musts)) @ ops.constant(stage.breaks) > 0
                total = xp.where(barred, np.inf, total)
            totals.insert(0, total.reshape(-1, *stage.targets.shape))
        edge = total.argmin(1)  # the first stage has one node
        chosen = [ops.constant(self.stages[0].answers)[edge]]
        for (before, stage), total in zip(pairwise(self.stages), totals[1:], strict=True):
            rows, node = xp.ones_like(edge).cumsum(0) - 1, ops.constant(before.targets.ravel())[edge]
            edge = total[rows, :, node].argmin(1) * stage.targets.shape[1] + node
            chosen.append(ops.constant(stage.answers)[edge])
        return xp.concatenate(chosen, axis=1) > 0


def diagram_of(clauses: Sequence[Clause], always: Bools) -> Diagram | None:
    """Return the diagram of one group's clauses. ``None`` if no answer obeys them, or if it would be too large."""
    for order in _orders(clauses):
        levels = _levels(clauses, always, order)
        stages = [] if levels is None else list(_joined(_reduced(levels)))
        if 0 < sum(map(_size, stages)) <= MAX_EDGES:
            labels = iter(order)
            return Diagram([_as_arrays(nodes, labels, clauses) for nodes in stages])
    return None


def _orders(clauses: Sequence[Clause]) -> Iterator[list[int]]:
    """Yield the labels with each next the one most tied to those before, and then as they are listed."""
    named = defaultdict[int, list[Clause]](list)
    for clause in clauses:
        for label in clause.labels:
            named[label].append(clause)
    labels = sorted(named)
    if len(labels) > MAX_EDGES // 2:
        return
    ties, order = np.full(labels[-1] + 1, -np.inf), list[int]()
    ties[labels] = [1e-9 * len(named[label]) for label in labels]
    for step in range(len(labels)):
        order.append(label := len(ties) - 1 - int(ties[::-1].argmax()))
        ties[label] = -np.inf
        for clause in named[label]:  # a later tie counts for more, so that a tree is taken branch by branch
            ties[list(clause.labels)] += (1 + step / len(labels)) / len(clause.labels)
    yield order
    yield labels


def _levels(clauses: Sequence[Clause], always: Bools, order: list[int]) -> list[_Nodes] | None:
    """Decide one label at a time. A node stands for the clauses that are not yet satisfied, with a bit for each."""
    place = {label: index for index, label in enumerate(order)}
    satisfied, ending, binding = [[0, 0] for _ in order], [0] * len(order), 0
    for index, clause in enumerate(clauses):
        for on, side in enumerate((clause.given, clause.then)):
            for label in side:
                satisfied[place[label]][on] |= 1 << index
        ending[max(place[label] for label in clause.labels)] |= 1 << index
        binding |= int(always[clause.must]) << index
    levels, states, count = [], {(1 << len(clauses)) - 1: 0}, 0
    for by_answer, ended in zip(satisfied, ending, strict=True):
        following: dict[int, int] = {}
        nodes: _Nodes = [[] for _ in states]
        for edges, state in zip(nodes, states, strict=True):
            for on, unmet in enumerate(state & ~bits for bits in by_answer):
                if not unmet & ended & binding:
                    edges.append(_Edge((on,), unmet & ended, following.setdefault(unmet & ~ended, len(following))))
        levels.append(nodes)
        states, count = following, count + len(following)
        if not 0 < len(states) <= _MAX_WIDTH or count > _MAX_NODES:
            return None
    return levels


def _reduced(levels: list[_Nodes]) -> list[_Nodes]:
    """From the last level back, drop the nodes that lead to no answer, and join those that have the same edges."""
    reduced, renamed = [], {0: 0}
    for nodes in reversed(levels):
        distinct: dict[tuple[_Edge, ...], int] = {}
        kept = (
            tuple(_Edge(answer, broken, renamed[target]) for answer, broken, target in edges if target in renamed)
            for edges in nodes
        )
        renamed = {node: distinct.setdefault(edges, len(distinct)) for node, edges in enumerate(kept) if edges}
        reduced.append([list(edges) for edges in distinct])
    return reduced[::-1]


def _size(nodes: _Nodes) -> int:
    return len(nodes) * max(map(len, nodes))


def _joined(levels: list[_Nodes]) -> Iterator[_Nodes]:
    """Let one stage decide several labels where that is no more work. A small group becomes a plain list of answers."""
    stage = levels[0]
    for level in levels[1:]:
        longer = [
            [_Edge(a.answer + b.answer, a.broken | b.broken, b.target) for a in edges for b in level[a.target]]
            for edges in stage
        ]
        if _size(longer) <= _size(stage) + _size(level) + _STAGE_COST:
            stage = longer
        else:
            yield stage
            stage = level
    yield stage


def _as_arrays(nodes: _Nodes, labels: Iterator[int], clauses: Sequence[Clause]) -> Stage:
    """A node with fewer edges than the others repeats its last."""
    edges = [own[min(k, len(own) - 1)] for k in range(max(map(len, nodes))) for own in nodes]
    anywhere = reduce(or_, (edge.broken for edge in edges))
    broken = [index for index in range(anywhere.bit_length()) if anywhere >> index & 1]
    return Stage(
        np.array([next(labels) for _ in edges[0].answer]),
        np.array([edge.answer for edge in edges], dtype=float),
        np.array([edge.target for edge in edges]).reshape(-1, len(nodes)),
        np.array([clauses[index].must for index in broken], dtype=np.int64),
        np.array([[edge.broken >> index & 1 for edge in edges] for index in broken], dtype=float),
    )
