"""What the knowledge adds to the main predictor under noise, and which predicates it comes from."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from lightning_dfdl.card.clause_set import ClauseSet
from lightning_dfdl.card.reasoner import CARDReasoner
from lightning_dfdl.card.statement import Direction
from lightning_dfdl.errors import SetupError
from lightning_dfdl.reporting.terminal import printable

_ROWS_AT_ONCE = 2048
_WORTHWHILE = 0.05  # the share of the main predictor's errors that must go for a gain to count
_EASY = 0.99


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """Accuracies on noisy copies. Certified radii grow with them.

    Attributes:
        accuracy: The reasoner's.
        main_accuracy: The main predictor's alone.
        knowledge_accuracy: That of all the other clauses, without the main predictor.
        rescued: The share of the main predictor's errors on which those other clauses are right.
        predicates: A row for each knowledge predicate, the most needed first. ``accuracy`` is the mean of that where
            it is true and where it is false, over the classes for which the clauses tell. ``where main errs`` is
            the same on the main predictor's errors. ``cost of dropping`` is the accuracy that the reasoner loses
            without the clauses that name it, the other weights staying as they are.
    """

    accuracy: float
    main_accuracy: float
    knowledge_accuracy: float
    rescued: float
    predicates: pd.DataFrame

    @property
    def helped(self) -> bool:
        """Whether the reasoner makes at least 5% fewer errors than the main predictor."""
        return 1 - self.accuracy < (1 - _WORTHWHILE) * (1 - self.main_accuracy)

    @property
    def verdict(self) -> str:
        """The gain in words, and the likely reason if it is small."""
        found = (
            f"Under noise the reasoner is right on {self.accuracy:.1%} of copies, the main predictor on "
            f"{self.main_accuracy:.1%}, and the knowledge alone on {self.knowledge_accuracy:.1%}."
        )
        if self.helped:
            return found
        if self.main_accuracy >= _EASY:
            return f"{found} The main predictor leaves almost nothing to mend. Try a larger sigma."
        if 1 - self.knowledge_accuracy > 1.5 * (1 - self.main_accuracy):
            remedy = "Add attributes that tell the classes apart, or train their predictors longer."
            return f"{found} The knowledge is too weak to add much. {remedy}"
        return (
            f"{found} The predictors are fooled together: the knowledge is right on {self.rescued:.0%} of the main "
            "predictor's errors. Give the knowledge networks of their own, that look at parts of the input."
        )

    def __repr__(self) -> str:
        table = self.predicates.to_string(float_format="{:.3f}".format, na_rep="no data", max_rows=40)
        return printable(f"{self.verdict}\n{table}")


def _stated_truth(clauses: ClauseSet) -> Tensor:
    """Return (classes, predicates): the values that the clauses state for each class, and NaN for the others."""
    row, column = ({name: i for i, name in enumerate(names)} for names in (clauses.classes, clauses.predicates))
    may_be = torch.zeros(2, len(row), len(column), dtype=torch.bool)  # false, true
    for one in clauses.statements:
        for name, negated in one.body:
            if one.direction is not Direction.SUFFICIENT and not (one.disjunction and len(one.body) > 1):
                may_be[int(not negated), row[one.label], column[name]] = True
            if one.direction is not Direction.NECESSARY and (one.disjunction or len(one.body) == 1):
                may_be[int(negated), :, column[name]] |= torch.arange(len(row)) != row[one.label]
    return torch.where(may_be[0] != may_be[1], may_be[1].float(), math.nan)


def _balanced_accuracy(s: Tensor, truth: Tensor) -> Tensor:
    shares = [(((s > 0.5) == bool(value)) & (truth == value)).sum(0) / (truth == value).sum(0) for value in (0, 1)]
    return torch.stack(shares).nanmean(dim=0)


@torch.no_grad()
def diagnose(reasoner: CARDReasoner, confidences: Any, labels: Any, truth: Any = None) -> Diagnosis:
    """Tell what a reasoner gains over its main predictor, each predicate's accuracy, and what dropping it costs.

    Args:
        reasoner: Its clauses ``class <=> predicate`` are the main predictor's.
        confidences: (rows, predicates), as ``CARDPipeline.noisy_confidences`` gives for examples it was not fitted on.
        labels: Each row's class index.
        truth: (rows, predicates) of 1, 0 or NaN. By default, what the clauses state for each row's class.

    Example:
        >>> text = "cat <=> looks_cat\\nwhale <=> looks_whale\\ncat => furry\\nwhale => not furry"
        >>> clauses = ClauseSet.parse(text, ["cat", "whale"], ["looks_cat", "looks_whale", "furry"])
        >>> found = diagnose(CARDReasoner(clauses), [[0.45, 0.55, 0.9], [0.1, 0.9, 0.2]], [0, 1])
        >>> found.accuracy, found.main_accuracy, found.predicates["cost of dropping"].to_dict()
        (1.0, 0.5, {'furry': 0.5})
    """
    clauses, device = reasoner.clauses, reasoner.start.device
    s, y = torch.as_tensor(confidences).cpu().to(reasoner.start.dtype), torch.as_tensor(labels).cpu()
    if not len(s) or y.shape != s.shape[:1] or not set(y.tolist()) <= set(range(len(clauses.classes))):
        raise SetupError(f"labels needs a class index below {len(clauses.classes)} for each row of confidences.")
    known = _stated_truth(clauses)[y.long()] if truth is None else torch.as_tensor(truth).cpu().float()
    if truth is not None and known.shape != s.shape:
        raise SetupError(f"truth needs the confidences' shape {tuple(s.shape)}, and has {tuple(known.shape)}.")
    statements = [one for one in clauses.statements for _ in one.halves]
    is_main = [one.direction is Direction.BOTH and len(one.body) == 1 for one in statements]
    if not any(is_main):
        raise SetupError("The clauses have no main predictor to compare with. Add main_clauses(classes).")
    main = torch.tensor(is_main, device=device)
    naming: dict[str, list[int]] = {}
    for index, one in enumerate(statements):
        for name in () if is_main[index] else dict.fromkeys(literal.predicate for literal in one.body):
            naming.setdefault(name, []).append(index)

    def right(rows: Tensor, labels: Tensor) -> Tensor:
        """Return (rows, 3 + predicates): whether the whole, the main predictor, the rest and each drop are right."""
        logits, score = reasoner(rows), reasoner.score
        plain = score.terms(rows)
        terms = plain * reasoner.weights[score.slot]

        def share(values: Tensor, chosen: Any) -> Tensor:
            return torch.zeros_like(logits).index_add(1, score.label[chosen], values[:, chosen])

        dropped = (logits - share(terms, chosen) for chosen in naming.values())
        choices = [one.argmax(dim=1) for one in (logits, share(plain, main), share(terms, ~main), *dropped)]
        return torch.stack(choices, dim=1).cpu() == labels[:, None]

    parts = zip(s.split(_ROWS_AT_ONCE), y.split(_ROWS_AT_ONCE), strict=True)
    hits = torch.cat([right(rows.to(device), part) for rows, part in parts])
    (whole, alone, rest, *without), errs = hits.double().mean(dim=0).tolist(), ~hits[:, 1]
    columns = [clauses.predicates.index(name) for name in naming]
    figures = {
        "accuracy": _balanced_accuracy(s, known)[columns].tolist(),
        "where main errs": _balanced_accuracy(s[errs], known[errs])[columns].tolist(),
        "cost of dropping": [whole - value for value in without],
    }
    table = pd.DataFrame(figures, index=list(naming)).sort_values("cost of dropping", ascending=False, kind="stable")
    return Diagnosis(whole, alone, rest, float(hits[errs, 2].double().mean()), table)
