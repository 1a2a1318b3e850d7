"""Generated clause sets, and the score written straight from its definition."""

import math

import torch
from hypothesis import strategies as st

from lightning_dfdl.card import ClauseSet
from lightning_dfdl.card.statement import Direction, Literal, Statement

EXAMPLE = ClauseSet.parse(
    """
    cat <=> looks_like_cat
    whale <=> looks_like_whale
    cat => furry and not flippers
    persian or siamese => cat
    """,
    classes=["cat", "whale"],
    predicates=["looks_like_cat", "looks_like_whale", "furry", "flippers", "persian", "siamese"],
)

AWKWARD_NAMES = st.sampled_from(["and", "NOT", "a b", "1", "-", "format", "x#y", '"', "\\", "é", "a\nb", "=>", "[1]"])
ANY_NAMES = AWKWARD_NAMES | st.text(st.characters(codec="utf-8"), min_size=1, max_size=6)
EIGHTHS = st.integers(1, 40).map(lambda w: w / 8)  # exact in any precision
PLAIN_NAMES = st.text("abcdefgh", min_size=1, max_size=2)


@st.composite
def clause_sets(draw, names=PLAIN_NAMES, costs=("linear", "log"), weights=EIGHTHS):
    pool = draw(st.lists(names, min_size=4, max_size=9, unique=True))
    classes, predicates = pool[: draw(st.integers(2, 3))], pool[3:]
    ties = draw(st.dictionaries(names, weights, max_size=2))
    literals = st.builds(Literal, st.sampled_from(predicates), st.booleans())
    statements = []
    for _ in range(draw(st.integers(1, 8))):
        body, tie = tuple(draw(st.lists(literals, min_size=1, max_size=4))), draw(st.sampled_from([None, *ties]))
        label, direction = draw(st.sampled_from(classes)), draw(st.sampled_from(Direction))
        disjunction = len(body) > 1 and draw(st.booleans())
        statements.append(Statement(label, direction, body, disjunction, ties.get(tie) or draw(weights), tie))
    conjunction, cost = draw(st.sampled_from(["mean", "lukasiewicz"])), draw(st.sampled_from(costs))
    return ClauseSet(tuple(statements), classes, predicates, conjunction, cost)


def confidences(clauses, rows=6):
    """Random values, and the exact zeros and ones at which clamps act."""
    s = torch.rand(rows, len(clauses.predicates), dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return torch.cat([s, s.round(), s**0.1])


def penalties_by_definition(clauses, s):
    def score(row, candidate):
        value, total = dict(zip(clauses.predicates, row, strict=True)), 0.0
        for one in clauses.statements:
            t = float(one.label == candidate)
            parts = [1 - value[name] if negated else value[name] for name, negated in one.body]
            if one.disjunction:
                b = min(sum(parts), 1)
            elif clauses.conjunction == "lukasiewicz":
                b = max(sum(parts) - (len(parts) - 1), 0)
            else:
                b = sum(parts) / len(parts)
            if one.direction is not Direction.NECESSARY:
                total += one.weight * max(b - t, 0)
            if one.direction is not Direction.SUFFICIENT and clauses.cost == "linear":
                total += one.weight * max(t - b, 0)
            elif one.direction is not Direction.SUFFICIENT:
                logged = parts if clauses.conjunction == "mean" and not one.disjunction else [b]
                total -= t * one.weight * sum(math.log(max(part, 1e-6)) for part in logged) / len(logged)
        return total

    return torch.tensor([[score(row, name) for name in clauses.classes] for row in s.tolist()], dtype=torch.float64)
