"""The clause score as it is run.

Each clause names one class. Up to a constant per row, a class's logit is therefore a sum over its own clauses, of
w (b - 1) or w log b for ``class => body``, and of w b for ``body => class``. Bodies that are means of literals fold
into one matrix on [s, log s, log(1 - s)]. The others, ``or`` and Lukasiewicz's ``and``, are clamped sums.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_dfdl.card.clause_set import ClauseSet
from lightning_dfdl.card.statement import Direction

LOG_FLOOR = 1e-6


def safe_log(truth: Tensor) -> Tensor:
    """Return log b, with b no lower than ``LOG_FLOOR``."""
    return truth.clamp(min=LOG_FLOOR).log()


class ClauseTable(nn.Module):
    """The clauses as integer tensors, one entry a clause or a literal. They follow from the text, so none is saved."""

    label: Tensor
    slot: Tensor
    necessary: Tensor
    logged: Tensor
    divisor: Tensor
    shift: Tensor
    clamped: Tensor
    owner: Tensor
    predicate: Tensor
    sign: Tensor

    def __init__(self, clauses: ClauseSet) -> None:
        super().__init__()
        self.n_classes, self.n_predicates = len(clauses.classes), len(clauses.predicates)
        row, column = ({name: i for i, name in enumerate(names)} for names in (clauses.classes, clauses.predicates))
        halves = [
            (one, slot, half)
            for one, slot in zip(clauses.statements, clauses._weight_slots(), strict=True)
            for half in one.halves
        ]
        self.texts = [one.logic(half) for one, _, half in halves]
        per_clause, per_literal = [], []
        for index, (one, slot, half) in enumerate(halves):
            size, necessary = len(one.body), half is Direction.NECESSARY
            lukasiewicz = not one.disjunction and clauses.conjunction == "lukasiewicz"
            clamped = size > 1 and (one.disjunction or lukasiewicz)
            # A body's truth is clamp((sum of sign * s + shift) / divisor, 0, 1).
            shift = sum(literal.negated for literal in one.body) - (size - 1 if lukasiewicz else 0)
            logged = necessary and clauses.cost == "log"
            per_clause.append((row[one.label], slot, necessary, logged, 1 if clamped else size, shift, clamped))
            per_literal += [(index, column[name], -1 if negated else 1) for name, negated in one.body]
        names = ("label", "slot", "necessary", "logged", "divisor", "shift", "clamped", "owner", "predicate", "sign")
        for name, values in zip(names, [*zip(*per_clause, strict=True), *zip(*per_literal, strict=True)], strict=True):
            self.keep(name, torch.tensor(values))

    def keep(self, name: str, values: Tensor) -> None:
        """Hold a tensor that moves with the module and stays out of checkpoints."""
        self.register_buffer(name, values, persistent=False)

    def affine_bodies(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return ``A`` (clauses, predicates) and ``B`` (clauses,) for which the truths are clamp(A s + B, 0, 1)."""
        A = self.sign.new_zeros((len(self.label), self.n_predicates), dtype=dtype)
        A.index_put_((self.owner, self.predicate), self.sign.to(dtype), accumulate=True)
        return A / self.divisor[:, None], self.shift.to(dtype) / self.divisor

    def terms(self, s: Tensor) -> Tensor:
        """Return each clause's unweighted share of its class's logit, one clause at a time: (batch, clauses)."""
        signed, sums = s[:, self.predicate] * self.sign, s.new_zeros(s.shape[0], len(self.label))
        truth = ((sums.index_add(1, self.owner, signed) + self.shift) / self.divisor).clamp(0, 1)
        mean_log = sums.index_add(1, self.owner, safe_log(signed + (self.sign < 0))) / self.divisor
        logs = torch.where(self.clamped, safe_log(truth), mean_log)
        return torch.where(self.logged, logs, truth - self.necessary.to(s.dtype))


class FoldedScore(ClauseTable):
    """The logic as written. Folding takes microseconds, so it is done on each call and can never be stale."""

    term_clause: Tensor
    term_cell: Tensor
    term_sign: Tensor
    bias_numerator: Tensor
    bag_clause: Tensor
    bag_predicate: Tensor
    bag_sign: Tensor
    bag_start: Tensor

    def __init__(self, clauses: ClauseSet) -> None:
        super().__init__(clauses)
        linear = ~self.clamped[self.owner]
        owner, sign = self.owner[linear], self.sign[linear]
        # Which of [s, log s, log(1 - s)] each literal reads; blocks that no literal needs are never computed.
        block = torch.where(self.logged[owner], 1 + (sign < 0), 0)
        self.blocks = int(block.max()) + 1 if len(block) else 1
        self.keep("term_clause", owner)
        self.keep(
            "term_cell", (block * self.n_predicates + self.predicate[linear]) * self.n_classes + self.label[owner]
        )
        self.keep("term_sign", torch.where(block > 0, 1, sign))
        self.keep("bias_numerator", (self.shift * ~self.clamped - self.necessary * self.divisor) * ~self.logged)

        sizes = torch.bincount(self.owner)[self.clamped]
        self.keep("bag_clause", self.clamped.nonzero()[:, 0])
        self.keep("bag_predicate", self.predicate[~linear])
        self.keep("bag_sign", self.sign[~linear])
        self.keep("bag_start", sizes.cumsum(0) - sizes)
        self.logs_in_bags = bool(self.logged[self.clamped].any())

    def forward(self, s: Tensor, w: Tensor) -> Tensor:
        """Return each class's sum of weighted terms. ``w`` has one weight a clause."""
        share = w / self.divisor
        cells = w.new_zeros(self.blocks * self.n_predicates * self.n_classes)
        matrices = cells.index_add(0, self.term_cell, share[self.term_clause] * self.term_sign)
        matrices = matrices.view(self.blocks, self.n_predicates, self.n_classes)
        bias = w.new_zeros(self.n_classes).index_add(0, self.label, share * self.bias_numerator)
        logits = torch.addmm(bias, s, matrices[0])
        for block in range(1, self.blocks):
            logits = logits.addmm(safe_log(s if block == 1 else 1 - s), matrices[block])
        return logits + self._clamped_terms(s, w) if len(self.bag_clause) else logits

    def _clamped_terms(self, s: Tensor, w: Tensor) -> Tensor:
        clause = self.bag_clause
        sums = F.embedding_bag(
            self.bag_predicate, s.T.contiguous(), self.bag_start, mode="sum", per_sample_weights=self.bag_sign.to(s)
        )
        terms = (sums + self.shift[clause, None]).clamp(0, 1)
        if self.logs_in_bags:
            terms = torch.where(self.logged[clause, None], safe_log(terms), terms)
        return s.new_zeros(self.n_classes, s.shape[0]).index_add(0, self.label[clause], terms * w[clause, None]).T


class RelaxedScore(ClauseTable):
    """The paper's appendix B.5: each clause's truth is clamp(A s + B, 0, 1), and ``A`` and ``B`` are trained too."""

    def __init__(self, clauses: ClauseSet, start: str) -> None:
        super().__init__(clauses)
        A, B = self.affine_bodies(torch.get_default_dtype())
        if start == "random":
            A, B = torch.randn_like(A) * 0.1 / self.n_predicates**0.5, torch.full_like(B, 0.5)
        self.A, self.B = nn.Parameter(A), nn.Parameter(B)

    def _truths(self, s: Tensor) -> Tensor:
        return F.hardtanh(F.linear(s, self.A, self.B), 0.0, 1.0)

    def terms(self, s: Tensor) -> Tensor:
        return self._truths(s) - self.necessary.to(s.dtype)

    def forward(self, s: Tensor, w: Tensor) -> Tensor:
        """Return each class's sum of weighted terms. ``w`` has one weight a clause."""
        spread = w.new_zeros(len(w), self.n_classes).scatter(1, self.label[:, None], w[:, None])
        return torch.addmm(-self.necessary.to(w) @ spread, self._truths(s), spread)
