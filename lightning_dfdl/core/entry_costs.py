"""From a batch's (row, rule, weight) entries and its logits to the cost of each entry."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import logit
from torch import Tensor

from lightning_dfdl.core.batch import RuleBatch
from lightning_dfdl.core.containers import to_device
from lightning_dfdl.core.costs import Literals, OneLabel, SeveralLabels, Value
from lightning_dfdl.core.pieces import Form, PieceTable, tables_of
from lightning_dfdl.errors import SetupError
from lightning_dfdl.rules.predictions import Bools, Ints
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.rules.targets import Targets, concept_weights, dense
from lightning_dfdl.rules.terms import SHARE_OF_SMALL, SLACK, Linear, Shares, Term, factors_of

DECISION_MARGIN, BOUND_MARGIN, PAIR_MARGIN = 1.0, 0.2, 0.03  # in logits
SPREADS_IN_A_LOGIT = 0.5  # a regression has no logits, so its margins go by how much its values vary
PAIRED = (Form.TREND, Form.STEADY, Form.SAME)


class Costed(NamedTuple):
    """Pieces of some entries: which entry each belongs to, its cost, and for a hinge whether its row breaks it."""

    entries: Ints
    costs: Tensor
    broken: Tensor | None = None


def picked(log_p: Tensor, rows: Ints, columns: Ints) -> Tensor:
    """Return single cross-entropies, ``-log_p[rows, columns]``. A label that the model masks costs much, not NaN."""
    return -log_p.reshape(-1).index_select(0, to_device(rows * log_p.shape[1] + columns, log_p.device)).clamp(min=-1e30)


def doubting(cross_entropy: Tensor) -> Tensor:
    """Return a hint's cost, 1 - p - 0.1 log p. It pulls less where the model is sure that the hint is wrong."""
    return 0.1 * cross_entropy - torch.expm1(-cross_entropy)


class EntryCosts:
    """The costs of some rules' terms on the model's own output or, with ``of_head``, on the concept head's.

    Attributes:
        spread: How much a regression's values vary, once that is known. Until then its hinges have no margin.
    """

    def __init__(
        self,
        space: OutputSpace,
        terms: Sequence[Sequence[Term]],
        hinged: Sequence[bool],
        *,
        of_head: bool = False,
        hints: Bools | None = None,
    ) -> None:
        self._doubted = None
        if hints is not None and hints.any() and space.single:  # only a cross-entropy learns a soft rule's shares
            self._doubted = hints & [not any(isinstance(term, Shares) for term in own) for own in terms]
        self._space, self._of_head = space, of_head
        self._kind = kind = "single" if of_head else space.kind
        self.spread: Tensor | float = 0.0
        self.tables = tables_of(terms, kind, hinged)
        self.geometry: OneLabel | SeveralLabels | Value
        if kind == "regression":
            self.geometry = Value(torch.from_numpy(space.edges))
        else:
            threshold = space.threshold if space.binary or space.multilabel else 0.5
            self.geometry = OneLabel(threshold) if kind == "single" else SeveralLabels(threshold)

    @property
    def _unit(self) -> Tensor | float:
        return SPREADS_IN_A_LOGIT * self.spread if self._kind == "regression" else 1.0

    def __call__(self, logits: Tensor, made: RuleBatch, before: Tensor | None = None) -> Iterator[Costed]:
        """Yield the weighted costs of the entries' pieces, from (rows, width) logits."""
        after = self.geometry.prepared(logits)
        before = None if before is None else self.geometry.prepared(before)
        for form, table in self.tables.items():
            entries, pieces = table.select(made.rules)
            if not len(entries):
                continue
            rows, weights, broken = made.rows[entries], made.weights[entries], None
            if form is Form.PICK:
                costs, weights = picked(after, rows, table.first_atoms[pieces]), weights * table.factors[pieces]
            elif form is Form.LIKELIHOOD:
                costs = self.geometry.likelihood(*self._on_sets(after, rows, table, pieces))
                weights = weights * table.factors[pieces]
            elif form is Form.LABEL:
                costs = self.against_labels(after, rows, made.targets)
                costs = costs if made.used is None else costs * made.used[to_device(rows, costs.device)]
            elif form is Form.SUM:
                costs, broken = self._sums(after, made, rows, table.bounds, pieces)
            elif form not in PAIRED:
                costs, broken = self._hinge(form, after, rows, table, pieces)
            elif before is None:
                raise SetupError("A rule compares two inputs. Pass before=, the model's outputs for `made.before`.")
            else:
                costs, broken = self._compare(form, after, before, rows, table, pieces)
            if self._doubted is not None and form in (Form.PICK, Form.LIKELIHOOD):
                costs = torch.where(to_device(self._doubted[made.rules[entries]], costs.device), doubting(costs), costs)
            yield Costed(entries, costs * to_device(weights, costs.device, costs.dtype), broken)

    def _on_sets(self, scores: Tensor, rows: Ints, table: PieceTable, pieces: Ints) -> tuple[Tensor, Literals]:
        atoms, signs = table.literals(pieces)
        sets = Literals(to_device(atoms, scores.device), to_device(signs, scores.device, scores.dtype))
        places = to_device(rows, scores.device)
        if self._kind == "multilabel":
            return scores[places[:, None], sets.atoms], sets
        return scores.index_select(0, places), sets

    def scores(self, prepared: Tensor, rows: Ints, table: PieceTable, pieces: Ints) -> Tensor:
        """Return the log-odds of each piece's set, or a regression's values."""
        return self.geometry.score(*self._on_sets(prepared, rows, table, pieces))

    def against_labels(self, after: Tensor, rows: Ints, targets: Targets | None) -> Tensor:
        """Return the task's usual loss for some rows of what the geometry has ``prepared``."""
        if targets is None:
            raise SetupError("Unchanged() trains on each row's label. Give the RuleBatch its `targets`.")
        if self._of_head:
            places, concepts, shares = concept_weights(self._space, targets[rows])
            costs = picked(after, rows[places], concepts) * to_device(shares, after.device, after.dtype)
            return after.new_zeros(len(rows)).index_add(0, to_device(places, after.device), costs)
        if targets.ndim == 1:
            known = to_device(targets[rows] >= 0, after.device)
            return picked(after, rows, np.maximum(targets[rows], 0)) * known
        given = dense(self._space, targets[rows])
        values, known = (to_device(a, after.device, after.dtype) for a in (np.nan_to_num(given), ~np.isnan(given)))
        return self.geometry.against(after[to_device(rows, after.device)], values, known)

    def _hinge(self, form: Form, after: Tensor, rows: Ints, table: PieceTable, pieces: Ints) -> tuple[Tensor, Tensor]:
        """Each hinge aims a little past its rule."""
        regression = self._kind == "regression"
        if form is Form.DECISION:
            scores, sets = self._on_sets(after, rows, table, pieces)
            margin = self.geometry.margin(scores, sets)
            if isinstance(self.geometry, Value):
                return (BOUND_MARGIN * self._unit - margin).relu(), ~self.geometry.holds(scores, sets)
            return (DECISION_MARGIN - margin).relu(), ~(margin > 0)
        signs, limits = table.factors[pieces], table.limits[pieces]
        loosened = limits - signs * SLACK * (np.abs(limits) if regression else 1)
        edges = [limits, loosened] if regression else logit(np.clip([limits, loosened], [[SLACK], [0.0]], 1 - SLACK))
        sign, edge, loose = self._beside(after, signs, *edges)
        scores = self.scores(after, rows, table, pieces)
        return (BOUND_MARGIN * self._unit - sign * (scores - edge)).relu(), ~(sign * (scores - loose) >= 0)

    def _sums(
        self, after: Tensor, made: RuleBatch, rows: Ints, bounds: Sequence[Linear], pieces: Ints
    ) -> tuple[Tensor, Tensor]:
        """Outputs that bound each other may well lie close, so they get the narrow margin."""
        factors, places = factors_of(bounds, after.shape[1])[pieces], to_device(rows, after.device)
        cells = {name: to_device(own[:, 0], after.device, after.dtype) for name, own in made.cells.items()}
        least = torch.stack([after.new_zeros(len(after)) + term.least(cells) for term in bounds])
        margins = np.where(np.count_nonzero(factors, axis=1) > 1, PAIR_MARGIN, BOUND_MARGIN)
        size, margin = self._beside(after, np.abs(factors).max(axis=1), margins)
        parts = after.index_select(0, places) * to_device(factors, after.device, after.dtype)
        room = parts.sum(dim=1) - least[to_device(pieces, after.device), places]
        return (margin * self._unit - room / size).relu(), ~(room >= -SLACK * parts.abs().sum(dim=1))

    def _compare(
        self, form: Form, after: Tensor, before: Tensor, rows: Ints, table: PieceTable, pieces: Ints
    ) -> tuple[Tensor, Tensor]:
        """Half the tolerance is free, less a margin. A probability moves by at most a quarter of what its logit does.

        So a tight invariance is trained to no move at all, which carries over to new rows.
        """
        geometry, regression = self.geometry, self._kind == "regression"
        sign, stated = self._beside(after, table.factors[pieces], table.limits[pieces])
        margin = PAIR_MARGIN * self._unit
        if form is Form.TREND:
            end, start = (self.scores(side, rows, table, pieces) for side in (after, before))
            earlier, later = geometry.natural(start.detach()), geometry.natural(end.detach())
            within = self.tolerance(table, pieces, earlier)
            costs = (sign * (start - end) - (0.5 * within if regression else 2 * stated) + margin).relu()
            return costs, ~(sign * (earlier - later) <= within + SLACK)
        places = to_device(rows, after.device)
        after, before = after.index_select(0, places), before.index_select(0, places)
        within = self.tolerance(table, pieces, before.detach().abs().amin(dim=1)) if regression else stated
        same = form is Form.SAME
        broken = geometry.differs(after, before) if same else ~(geometry.shift(after, before) <= within + SLACK)
        return geometry.apart(after, before, (within * (0.5 if regression else 2.0) - margin).relu()), broken

    def tolerance(self, table: PieceTable, pieces: Ints, start: Tensor) -> Tensor:
        """Return how far each piece's probability or value may move from ``start``."""
        within, relative, fitted = self._beside(
            start, table.limits[pieces], table.relative[pieces], table.fitted[pieces]
        )
        size = start.abs() if self._kind == "regression" else torch.minimum(start, 1 - start)
        within = torch.where(fitted > 0, torch.minimum(within, SHARE_OF_SMALL * size), within)
        return torch.where(relative > 0, within * size, within)

    @staticmethod
    def _beside(scores: Tensor, *arrays: Any) -> tuple[Tensor, ...]:
        return to_device(np.stack(arrays), scores.device, scores.dtype).unbind()


def summed(like: Tensor, parts: Sequence[tuple[Ints, Tensor]], count: int) -> Tensor:
    """Return (count,) sums of values by their owners. With no values it still depends on ``like``, as DDP needs."""
    if not parts:
        return like[:0].sum().expand(count)
    owners, values = zip(*parts, strict=True)
    return like.new_zeros(count).index_add_(0, to_device(np.concatenate(owners), like.device), torch.cat(values))


def by_rules(like: Tensor, made: RuleBatch, found: Sequence[Costed], rules: int) -> Tensor:
    """Return each rule's summed cost."""
    return summed(like, [(made.rules[part.entries], part.costs) for part in found], rules)


def counted(costs: Tensor, made: RuleBatch, found: Sequence[Costed]) -> Tensor:
    """Return (2, rules) summed weights, beside the (rules,) costs: of the entries that break each rule, and of all."""
    device, counts = costs.device, np.zeros((2, len(costs)))
    counts[1] = np.bincount(made.rules, made.weights, len(costs))
    total = to_device(counts, device, costs.dtype)
    if hinges := [(part.entries, part.broken) for part in found if part.broken is not None]:
        entries, broken = np.concatenate([own for own, _ in hinges]), torch.cat([own for _, own in hinges])
        if np.bincount(entries).max() > 1:  # an entry counts once, however many of its pieces are broken
            broken = summed(total, [(entries, broken.to(total.dtype))], len(made.rules)) > 0
            entries = np.arange(len(made.rules))
        weights = to_device(made.weights[entries], device, costs.dtype)
        total[0].index_add_(0, to_device(made.rules[entries], device), weights * broken)
    return total
