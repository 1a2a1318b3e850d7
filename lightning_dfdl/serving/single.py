"""Enforcing musts where a row has one label: mask what they forbid, and move the least probability into range."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import optimize, sparse

from lightning_dfdl.rules.predictions import Bools, Floats
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.rules.terms import SLACK, Atoms, Forbidden, Range, Term, Wanted
from lightning_dfdl.serving.arrays import CERTAIN, NUMPY, Array, Form, Ops
from lightning_dfdl.serving.enforcer import Enforcer, minimise

# Weights that count for nothing until a floor or a ceiling forces probability onto them, masked labels last.
_ZERO, _UNLIKELY, _MASKED = 1e-19, 1e-20, 1e-30


def share_out(ops: Ops, masses: Array, low: Array, high: Array) -> Array:
    """Return ``clip(k * masses, low, high)`` with the ``k`` that makes each row add up to 1.

    This is the nearest distribution within the bounds, both by Kullback-Leibler divergence and by total variation.
    The sum is piecewise linear in ``k``, so it is enough to find the two corners around 1.
    """
    xp = ops.xp
    corners = xp.concatenate([low / masses, high / masses], axis=1)
    totals = xp.minimum(xp.maximum(corners[:, :, None] * masses[:, None], low[:, None]), high[:, None]).sum(axis=2)
    under = xp.amax(xp.where(totals <= 1, corners, 0.0), axis=1, keepdims=True)
    over = xp.amin(xp.where(totals >= 1, corners, 1e37), axis=1, keepdims=True)
    least, most = (xp.minimum(xp.maximum(k * masses, low), high) for k in (under, over))
    missing, room = 1 - least.sum(axis=1, keepdims=True), (most - least).sum(axis=1, keepdims=True)
    return least + (most - least) * (missing / room.clip(min=_MASKED)).clip(0, 1)


class SingleLabel(Enforcer):
    """Floors and ceilings on sets that share no label have a closed form. Others need a linear programme."""

    def __init__(self, space: OutputSpace, terms: Sequence[Sequence[Term]], always: Sequence[bool]) -> None:
        super().__init__(space, terms, always)
        count = len(space.atoms)
        self._labels, self._bans = np.arange(count), np.zeros((len(terms), count))
        self._ranges: list[Range] = []
        owners = []
        for must, own in enumerate(terms):
            for term in own:
                if isinstance(term, Range):
                    self._ranges.append(term)
                    owners.append(must)
                elif isinstance(term, Wanted | Forbidden):
                    self._bans[must, np.isin(self._labels, term.atoms) == isinstance(term, Forbidden)] = 1
        self._range_owners = np.array(owners, dtype=np.int64)
        self.owners = np.concatenate([np.arange(len(terms)), self._range_owners])
        self._members = self._indicator([term.atoms for term in self._ranges])
        self._limits = np.array([(term.low, term.high) for term in self._ranges]).reshape(-1, 2)
        cells: list[Atoms] = []
        for atoms in sorted({term.atoms for term in self._ranges}, key=lambda atoms: (len(atoms), atoms)):
            cells += [atoms] if all(set(atoms).isdisjoint(cell) for cell in cells) else []
        rest = tuple(sorted(set(range(count)).difference(*cells)))
        cells += [rest] if rest else []
        self._cells = self._indicator(cells)
        self._closed = np.array([n for n, term in enumerate(self._ranges) if term.atoms in cells], dtype=np.int64)
        self._cell_of = np.array([cells.index(self._ranges[n].atoms) for n in self._closed], dtype=np.int64)
        self.searched = sorted({owners[n] for n, term in enumerate(self._ranges) if term.atoms not in cells})
        self._bias = np.array([1 - space.threshold, space.threshold]) if space.binary else np.ones(count)

    def _indicator(self, sets: Sequence[Atoms]) -> Floats:
        table = np.zeros((len(self._labels), len(sets)))
        for column, atoms in enumerate(sets):
            table[atoms, column] = 1
        return table

    def decisions(self, ops: Ops, scores: Array, form: Form) -> Array:
        if scores.shape[1] > 1 and not (self.space.binary and self.space.threshold != 0.5):
            return scores.argmax(axis=1)
        second = scores[:, 1] - scores[:, 0] if form.logits and scores.shape[1] > 1 else scores[:, -1]
        return ops.xp.where(second > ops.constant(form.score(self.space.threshold)), 1, 0)

    def _per_label(self, ops: Ops, scores: Array, form: Form) -> Array:
        if scores.shape[1] > 1:
            return scores
        return ops.xp.concatenate([ops.xp.zeros_like(scores) if form.logits else 1 - scores, scores], axis=1)

    def _weights(self, ops: Ops, scores: Array, form: Form, allowed: Array = None) -> Array:
        """Return each label's probability among the allowed ones. None is quite zero."""
        xp, own = ops.xp, self._per_label(ops, scores, form)
        own = own.clip(min=-3e38) if form.logits else xp.log(own.clip(min=1e-37))
        own = own if allowed is None else xp.where(allowed, own, -np.inf)
        weights = xp.exp(own - xp.amax(own, axis=1, keepdims=True))
        weights = (weights / weights.sum(axis=1, keepdims=True)).clip(min=_UNLIKELY)
        return weights if allowed is None else xp.where(allowed, weights, _MASKED)

    def broken(self, ops: Ops, scores: Array, matches: Array, form: Form) -> Array:
        found = ops.constant(self._bans.T)[self.decisions(ops, scores, form)] > 0
        if self._ranges:
            shares = self._weights(ops, scores, form) if form.logits else self._per_label(ops, scores, form)
            masses = shares @ ops.constant(self._members)
            low, high = ops.constant(self._limits[:, 0] - SLACK), ops.constant(self._limits[:, 1] + SLACK)
            found = ops.xp.concatenate([found, (masses < low) | (masses > high)], axis=1)
        return found & ops.take(matches, self.owners)

    def blamed(self, ops: Ops, before: Array, after: Array, matches: Array, form: Form) -> Array:
        """Beside what the row broke: musts that forbid a label which it preferred, and bounds that it now rests on."""
        xp, weights = ops.xp, self._weights(ops, before, form)
        own, chosen = (
            weights / ops.constant(self._bias),
            self.decisions(ops, after, form)[:, None] == ops.constant(self._labels),
        )
        found = ops.floats(own > xp.where(chosen, own, 0.0).sum(axis=1, keepdims=True)) @ ops.constant(self._bans.T) > 0
        if self._ranges:
            first, last = (own @ ops.constant(self._members) for own in (weights, self._weights(ops, after, form)))
            (low, high), rounding = map(ops.constant, self._inside(form).T), ops.constant(form.rounding)
            resting = (xp.minimum(last - low, high - last) < 2 * rounding) & (abs(last - first) > 4 * rounding)
            found = xp.concatenate([found, resting], axis=1)
        return (found & ops.take(matches, self.owners)) | self.broken(ops, before, matches, form)

    def _inside(self, form: Form) -> Floats:
        return np.array([form.inside(t.low, t.high, len(self._labels)) for t in self._ranges]).reshape(-1, 2)

    def _lead(self, form: Form) -> float:
        """Return the factor by which the winner has to lead, so that rounding cannot make it lose or tie."""
        cut = self.space.threshold if self.space.binary else 0.5
        spread = max(1, math.log(len(self._labels))) if cut == 0.5 else (1 + abs(math.log(cut / (1 - cut)))) / (1 - cut)
        return 1 + 2.1 * form.rounding * spread

    def _bounds(self, ops: Ops, matches: Array, masses: Array, form: Form) -> tuple[Array, Array]:
        """Return each cell's floor and ceiling, with a margin for rounding in the rows that have room for one."""
        xp, live, found = ops.xp, ops.take(matches, self._range_owners[self._closed]), []
        for limits in (self._inside(form), self._limits):
            low, high = map(ops.constant, limits[self._closed].T)
            found.append(ops.lift(xp.zeros_like(masses), self._cell_of, xp.where(live, low, 0.0)))
            found.append(-ops.lift(-xp.ones_like(masses), self._cell_of, xp.where(live, -high, -1.0)))
        low, high = found[:2]
        room = ((low <= high).all(axis=1) & (low.sum(axis=1) <= 1) & (high.sum(axis=1) >= 1))[:, None]
        return xp.where(room, low, found[2]), xp.where(room, high, found[3])

    def nearest(self, ops: Ops, scores: Array, matches: Array, form: Form) -> Array:
        xp, (cells, bias, labels) = ops.xp, map(ops.constant, (self._cells, self._bias, self._labels))
        allowed, plain = ops.floats(matches) @ ops.constant(self._bans) == 0, self._weights(ops, scores, form)
        bounds = self._bounds(ops, matches, plain @ cells, form) if self._ranges else None

        def in_range(weights: Array) -> Array:
            if bounds is None:
                return weights
            masses = weights @ cells
            return weights * ((share_out(ops, masses, *bounds) / masses) @ cells.T)

        shares = in_range(plain)
        stands = (allowed & ((shares / bias).argmax(axis=1)[:, None] == labels)).any(axis=1, keepdims=True)
        shares = xp.where(stands, shares, in_range(self._weights(ops, scores, form, allowed)))
        # The best label that can win is given a clear lead. If one of a cell cannot, then none of that cell can.
        for _ in range(self._cells.shape[1] if self._bans.any() else 1):
            winner = allowed & (xp.where(allowed, shares / bias, -1.0).argmax(axis=1)[:, None] == labels)
            ideal = in_range(ops.floats(winner).clip(min=_MASKED))
            wins = (self._gaps(ops, ideal, winner, 1.0) > 0).all(axis=1, keepdims=True)
            now, best = (self._gaps(ops, own, winner, self._lead(form)) for own in (shares, ideal))
            step = xp.amax((-now / (best - now).clip(min=_MASKED)).clip(0, 1), axis=1, keepdims=True)
            shares = xp.where(wins, shares + step * (ideal - shares), shares)
            allowed = allowed & ~wins & (ops.floats(winner) @ cells @ cells.T == 0)
            if not ops.possible(allowed).any():
                break
        return self._written(ops, shares, form, scores.shape[1])

    def _gaps(self, ops: Ops, shares: Array, winner: Array, lead: float) -> Array:
        """Return by how much the winner is ahead of each other label."""
        own = shares / ops.constant(self._bias)
        return ops.xp.where(winner, 1.0, (own * ops.floats(winner)).sum(axis=1, keepdims=True) - lead * own)

    def _written(self, ops: Ops, shares: Array, form: Form, width: int) -> Array:
        shares = shares / shares.sum(axis=1, keepdims=True)  # floors that add up to over 1 must not seem to hold
        if not form.logits:
            return ops.xp.where(shares > _ZERO, shares, 0.0)[:, -width:]
        logits = ops.xp.where(shares > _ZERO, ops.xp.log(shares), -CERTAIN)
        return logits if width > 1 else logits[:, 1:] - logits[:, :1]

    def search(self, scores: Floats, matches: Bools, form: Form, deadline: float) -> Iterator[Floats]:
        """Move the least probability: first with any winner, and then with each allowed one in turn."""
        allowed, live = matches @ self._bans == 0, matches[self._range_owners]
        if not allowed.any() or not live.any():
            return
        stands = allowed[self.decisions(NUMPY, scores[None], form)[0]]
        start = self._weights(NUMPY, scores[None], form, None if stands else allowed[None])[0]
        order = [label for label in np.argsort(-start / self._bias, kind="stable") if allowed[label]]
        costs = np.tile(1 + 1e-3 * (1 - start) + ~allowed, 2)  # of adding to each label, and of taking from it
        bounds = optimize.Bounds(0, np.concatenate([1 - start, start]))

        def within(table: Floats, low: Array, high: Array) -> optimize.LinearConstraint:
            own = sparse.csr_array(table)
            return optimize.LinearConstraint(sparse.hstack([own, -own]), low - table @ start, high - table @ start)

        for limits, lead in ((self._inside(form), self._lead(form)), (self._limits, 1 + 1e-5)):
            fixed = [within(self._members.T[live], *limits[live].T), within(np.ones((1, len(start))), 1, 1)]
            for winner in [None, *order]:
                ahead = []
                if winner is not None:
                    gaps = np.diag(-lead / self._bias)
                    gaps[:, winner] = 1 / self._bias[winner]
                    ahead = [within(gaps, 0, np.inf)]
                if (moves := minimise(costs, fixed + ahead, bounds, deadline)) is not None:
                    shares = (start + moves[: len(start)] - moves[len(start) :]).clip(_MASKED, 1)
                    yield self._written(NUMPY, shares[None], form, len(scores))[0]
                elif winner is None:
                    break
