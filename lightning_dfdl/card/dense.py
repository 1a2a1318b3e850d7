"""The paper's Theorem 1: a reasoner as one hidden layer. It is for export; ``folded.py`` is what runs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_dfdl.card.statement import Direction, Statement


class DenseForm(NamedTuple):
    """For C classes, P predicates and R rows a class: ``W`` is (C, C R), ``A`` is (C R, P), and ``B`` is (C R,)."""

    W: Tensor
    A: Tensor
    B: Tensor

    def penalties(self, s: Tensor) -> Tensor:
        """Return W max(A s + B, 0) for each row of ``s``."""
        return torch.addmm(self.B, s, self.A.T).relu_() @ self.W.T


def dense_form(
    statements: Sequence[Statement], classes: Sequence[str], predicates: Sequence[str], conjunction: str
) -> DenseForm:
    """Write each clause as a row w max(c s + e t + beta, 0), and repeat the rows for each one-hot t.

    ``or => class`` and ``class => Lukasiewicz and`` saturate at both ends, and take a second row with weight -w.
    """
    column = {name: index for index, name in enumerate(predicates)}
    rows, second_rows = [], []
    for one in statements:
        label = np.array([name == one.label for name in classes], dtype=float)
        c, size = np.zeros(len(predicates)), len(one.body)
        for literal in one.body:
            c[column[literal.predicate]] += -1 if literal.negated else 1
        beta = float(sum(literal.negated for literal in one.body))
        lukasiewicz = size > 1 and not one.disjunction and conjunction == "lukasiewicz"
        if lukasiewicz:
            beta -= size - 1
        elif not one.disjunction:
            c, beta = c / size, beta / size
        for half in one.halves:
            if half is Direction.NECESSARY:
                rows.append((one.weight, -c, label, -beta))
                if lukasiewicz:
                    second_rows.append((-one.weight, -c, 0 * label, -beta))
            else:
                rows.append((one.weight, c, -label, beta))
                if one.disjunction:
                    second_rows.append((-one.weight, c, 0 * label, beta - 1))
    w, C, E, bias = (torch.from_numpy(np.array(part, dtype=float)) for part in zip(*rows, *second_rows, strict=True))
    return DenseForm(torch.block_diag(*[w] * len(classes)), C.repeat(len(classes), 1), (E.T + bias).flatten())
