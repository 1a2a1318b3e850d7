"""Drawing a rule for each row of a batch and making its counterfactuals, record by record."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lightning_dfdl.data.sources import Source
from lightning_dfdl.rules.counterfactuals import NO_RULE, Counterfactual, RowRandom
from lightning_dfdl.rules.predictions import Bools, Floats, Ints

SWEEP_POINTS = 9


class Row(NamedTuple):
    """A sample with its place. ``origin`` tells the ranks and workers of a stream apart."""

    number: int
    sample: Any
    origin: int = 0


@dataclass
class Drawn:
    """What was drawn for each row of a batch.

    Attributes:
        rules: (rows,) the rule drawn, or ``NO_RULE``.
        stretches: (rows, tries) as in ``RuleBatch``.
        dropped: (rows,) where no try was usable, for another reason than a rule of a higher level.
        matches: The (row, rule) pairs of the real rows, when measuring.
        riding: (rows, riders) where each rule that rides along stands, if any of them can be overruled.
        weights: (rows,) how much each row's counterfactual counts, if not 1.
    """

    rules: Ints
    stretches: Ints
    dropped: Bools
    matches: tuple[Ints, Ints] | None = None
    riding: Bools | None = None
    weights: Floats | None = None

    @property
    def kept(self) -> Ints:
        """The rows that have a counterfactual."""
        return np.flatnonzero((self.stretches >= 0).any(axis=1))


def tries_for(source: Source, hardest: int) -> tuple[int, int]:
    """Return the number of points in a sweep, and of counterfactual batches."""
    points = max(SWEEP_POINTS, hardest)
    return points, points if source.counterfactuals.sweeps else hardest


def without_lone_points(stretches: Ints) -> Ints:
    """Return the (rows, points) stretches of sweeps with -1 for each point that has no other to be compared with."""
    return np.where((stretches[:, :, None] == stretches[:, None, :]).sum(axis=2) > 1, stretches, -1)


class RowDrawer:
    """Each row's draws depend only on the seed, the epoch and the row."""

    def __init__(self, source: Source, seed: int, hardest: int) -> None:
        self._source, self._hardest, self._measuring = source, hardest, source.measuring
        self._random = RowRandom(seed, 2 - source.measuring)

    def __call__(self, rows: Sequence[Row], epoch: int, odds: Floats | None) -> tuple[Drawn, list[list[Any]]]:
        """Return what was drawn, and for each try each row's ``Counterfactual`` or ``None``."""
        source, maker = self._source, self._source.counterfactuals
        points, tries = tries_for(source, self._hardest)
        made: list[list[Counterfactual | None]] = [[None] * len(rows) for _ in range(tries)]
        stretches, dropped = np.full((len(rows), tries), -1), np.zeros(len(rows), dtype=bool)
        riding = np.ones((len(rows), len(maker.riders)), dtype=bool) if maker.riders_may_yield else None
        weights = np.ones(len(rows)) if maker.draws_hints else None
        drawn: list[int] = []
        matches: list[tuple[int, int]] = []
        for place, (row, sample, origin) in enumerate(rows):
            rng, record, where = (
                self._random.at(epoch, row, origin),
                source.record(row, sample),
                f"{source.split} row {row}",
            )
            matched = source.matches(row, record)
            drawn.append(rule := maker.draw(matched, rng, odds))
            if weights is not None:
                weights[place] = maker.weight(matched)
            matches += [(place, number) for number in matched] if self._measuring else ()
            own: list[Counterfactual | None] = []
            if rule in maker.sweeps:
                values = maker.sweeps[rule].drawn(points, rng.random(1), rng.random(1))[0]
                records, found = maker.sweep(rule, record, values.tolist(), where)
                own, stretches[place] = list(map(Counterfactual, records)), without_lone_points(np.array([found]))
                dropped[place] = found.count(-1) >= points - 1
            elif rule != NO_RULE:
                target = source.samples.target(sample) if maker.reads_target[rule] else None
                own = [maker.make(rule, record, rng, where, target) for _ in range(self._hardest)]
                stretches[place, : len(own)] = [-1 if new is None or new.overruled else 0 for new in own]
                dropped[place] = not any(own)
            for attempt, new in enumerate(own):
                made[attempt][place] = new if stretches[place, attempt] >= 0 else None
            if riding is not None:
                for seen in [record, *(new.record for new in own if new is not None)]:
                    riding[place] &= np.isin(maker.riders, maker.standing(seen, where))
        pairs = np.array(matches, dtype=np.int64).reshape(-1, 2).T
        return Drawn(np.array(drawn), stretches, dropped, (pairs[0], pairs[1]), riding, weights), made
