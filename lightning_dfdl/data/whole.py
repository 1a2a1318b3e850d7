"""Drawing rules and making counterfactuals for a whole batch at once, where the records are numbers or a table."""

from functools import lru_cache
from typing import Any

import numpy as np

from lightning_dfdl.data.drawing import Drawn, tries_for, without_lone_points
from lightning_dfdl.data.sources import Source
from lightning_dfdl.rules.columns import Columns, Draws
from lightning_dfdl.rules.compiled import distinct_rows
from lightning_dfdl.rules.counterfactuals import NO_RULE, UNEDITED_SHARE
from lightning_dfdl.rules.predictions import Bools, Floats, Ints
from lightning_dfdl.rules.rule import only_paired

MOST_RULES = 200  # past that, the hash tables of matching row by row are quicker
_TRY = 1 << 40


class NotWhole(Exception):
    """Some matcher or generator cannot treat these columns as a whole."""


def _given(result: Any) -> Any:
    if result is None:
        raise NotWhole
    return result


@lru_cache(maxsize=4)
def _seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1, np.uint64)[0])


class ColumnDrawer:
    """Does what ``RowDrawer`` does, with other random numbers. They too depend only on the seed, epoch and row."""

    def __init__(self, source: Source, seed: int, hardest: int) -> None:
        self._source, self._seed, self._hardest = source, seed, hardest
        self._rules, self._compiled, maker = tuple(source.rules), source.rules.compiled, source.counterfactuals
        self._drawable = np.array(maker.drawable)
        self._everywhere = self._drawable & ~np.array(maker.needs_match)
        self._reads_rows = source.measuring or self._compiled.ranked or (self._drawable & ~self._everywhere).any()
        self._tests_original = [only_paired(rule) for rule in self._rules]

    @staticmethod
    def serves(source: Source) -> bool:
        """Return whether every rule offers a whole-batch form."""
        maker = source.counterfactuals
        return (
            len(source.rules) <= MOST_RULES
            and not (maker.riders_may_yield or maker.draws_hints)
            and all(
                hasattr(rule.when, "of_batch")
                and (hasattr(rule.counterfactual, "of_batch") or n in maker.sweeps or not maker.drawable[n])
                for n, rule in enumerate(source.rules)
            )
        )

    def _matches(self, columns: Columns) -> Bools:
        return np.stack([_given(rule.when.of_batch(columns)) for rule in self._rules], axis=1)  # type: ignore[attr-defined]

    def _draw(self, matches: Bools | None, draws: Draws, odds: Floats | None, count: int) -> Ints:
        reach = self._everywhere[None] if matches is None else (matches & self._drawable) | self._everywhere
        if self._source.counterfactuals.riders and not self._source.measuring:
            reach = reach & (draws.uniform() >= UNEDITED_SHARE)[:, None]
        if len(self._rules) == 1:
            return np.broadcast_to(np.where(reach[:, 0], 0, NO_RULE), count)
        edges = np.cumsum(reach if odds is None else reach * odds, axis=1)
        drawn = (edges <= draws.uniform()[:, None] * edges[:, -1:]).sum(axis=1)
        return np.where(drawn < len(self._rules), drawn, NO_RULE)

    def __call__(self, columns: Columns, rows: Ints, epoch: int, odds: Floats | None) -> tuple[Drawn, Columns]:
        """Return what was drawn, and the records of all the tries, one batch after another."""
        source, count, seed = self._source, len(rows), _seed(self._seed, 2 - self._source.measuring, epoch)
        points, tries = tries_for(source, self._hardest)
        draws, matches = Draws.of_rows(rows, seed), None
        if self._reads_rows:
            matches = self._compiled.standing_in_rows(self._matches(columns), lambda n: f"{source.split} row {rows[n]}")
        drawn = self._draw(matches, draws, odds, count)
        made = columns.take(np.arange(count * tries) % count)
        stretches = np.full((tries, count), -1)
        for number in np.flatnonzero(np.bincount(drawn + 1)[1:]).tolist():
            own = np.flatnonzero(drawn == number)
            sweep = source.counterfactuals.sweeps.get(number)
            attempts = np.arange(points if sweep else self._hardest)[:, None]
            places = (own + count * attempts).ravel()
            if sweep:
                if _given(columns.column(sweep.field)).dtype.kind not in "iuf":
                    raise NotWhole
                mine = draws.take(own, branch=1)
                values = sweep.drawn(points, mine.uniform(), mine.uniform()).T.ravel()
                changes = {sweep.field: values.astype(np.int64) if sweep.whole else values}
            else:
                mine = Draws.of_rows((rows[own] + _TRY * (attempts + 1)).ravel(), seed)
                changes = _given(self._rules[number].counterfactual.of_batch(made.take(places), mine))  # type: ignore[union-attr]
            made.put(places, changes)
            usable = self._usable(number, made, columns, places, changes, sweeps=sweep is not None)
            stretches.reshape(-1)[places] = usable - 1
        stretches = stretches.T
        swept = np.isin(drawn, list(source.counterfactuals.sweeps)) if source.counterfactuals.sweeps else False
        dropped = (drawn != NO_RULE) & ((stretches >= 0).sum(axis=1) <= swept)
        if self._compiled.ranked:
            assert matches is not None
            self._give_way(drawn, stretches, matches, made, rows)
        if np.any(swept):
            stretches[swept] = without_lone_points(stretches[swept])
        pairs = np.nonzero(matches) if source.measuring and matches is not None else None
        return Drawn(drawn, stretches, dropped, pairs), made  # type: ignore[arg-type]

    def _usable(self, number: int, made: Columns, real: Columns, places: Ints, changes: Any, *, sweeps: bool) -> Bools:
        usable = np.ones(len(places), dtype=bool)
        if sweeps or not self._tests_original[number]:
            usable = _given(self._rules[number].when.of_batch(made))[places]  # type: ignore[attr-defined]
        if self._source.measuring and self._compiled.paired[number] and not sweeps and ... not in changes:
            rows = places % len(real)  # any model predicts a row as it predicts that very row
            usable &= np.any([_given(made.column(f))[places] != _given(real.column(f))[rows] for f in changes], axis=0)
        return usable

    def _give_way(self, drawn: Ints, stretches: Ints, real: Bools, made: Columns, rows: Ints) -> None:
        """Take out the tries on which a higher level overrules the rule, and cut sweeps where it does."""
        count, tries = stretches.shape

        def where(place: int) -> str:
            name = self._rules[drawn[place % count]].name
            return f"the counterfactual that rule {name!r} made of {self._source.split} row {rows[place % count]}"

        usable = (stretches >= 0).T.ravel()
        standing = np.vstack([self._compiled.standing_in_rows(self._matches(made) & usable[:, None], where), real])
        firsts, kinds = distinct_rows(standing)
        kinds, listed = (
            kinds.reshape(tries + 1, count).T,
            [np.flatnonzero(standing[first]).tolist() for first in firsts],
        )

        def stands(number: int, own: Ints, before: Ints, after: Ints, asked: Bools) -> Bools:
            codes, found = (before * len(listed) + after)[asked], np.ones(asked.shape, dtype=bool)
            pairs, seen_at, inverse = np.unique(codes, return_index=True, return_inverse=True)
            answers = [
                self._compiled.pair_stands(number, listed[pair // len(listed)], listed[pair % len(listed)], where(row))
                for pair, row in zip(pairs.tolist(), own[asked.nonzero()[0][seen_at]].tolist(), strict=True)
            ]
            found[asked] = np.array(answers, dtype=bool)[inverse]
            return found

        for number in np.unique(drawn[drawn != NO_RULE]).tolist():
            own = np.flatnonzero(drawn == number)
            after, kept = kinds[own, :-1], stretches[own] >= 0
            if number in self._source.counterfactuals.sweeps:
                last_kept = np.maximum.accumulate(np.where(kept, np.arange(tries), 0), axis=1)
                earlier, asked = np.take_along_axis(after, last_kept, axis=1), kept & (kept.cumsum(axis=1) > 1)
                cuts = ~stands(number, own, earlier[:, :-1], after[:, 1:], asked[:, 1:])
                stretches[own, 1:] += cuts.cumsum(axis=1) * kept[:, 1:]
                continue
            if not self._tests_original[number]:
                kept &= standing[firsts, number][after]
            if self._compiled.paired[number]:
                kept &= stands(number, own, kinds[own, -1:], after, kept)
            stretches[own] = kept - 1
