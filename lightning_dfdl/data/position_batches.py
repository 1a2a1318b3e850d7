"""The collate function's extra work for outputs per position: from a batch's samples and tries to ``Positions``."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lightning_dfdl.core.batch import RuleBatch
from lightning_dfdl.core.positions import Positions
from lightning_dfdl.data.drawing import Drawn, Row
from lightning_dfdl.data.marking import Marked, Marker
from lightning_dfdl.data.mixing import drawn_target
from lightning_dfdl.data.sources import Source
from lightning_dfdl.drawing.maker import Counterfactual
from lightning_dfdl.errors import SetupError
from lightning_dfdl.rules.rule import only_paired


class MarkedBatch:
    """One batch's rows and tries, marked.

    Args:
        source: Their split.
        marker: What reads its samples.
        rows: The real rows.
        drawn: What was drawn for them.
        made: For each try, each row's counterfactual or ``None``.
        tries: For each try, the samples with those inputs. Their targets are made to fit, in place.
    """

    def __init__(
        self,
        source: Source,
        marker: Marker,
        rows: Sequence[Row],
        drawn: Drawn,
        made: Sequence[Sequence[Counterfactual | None]],
        tries: list[list[Any]],
    ) -> None:
        self._source, self._marker, self._drawn, self._made = source, marker, drawn, made[0]
        compiled, maker = source.rules.compiled, source.chooser
        self._sees_all = bool(compiled.ranked or maker.riders or compiled.companions or maker.draws_hints)
        marker.standing_at = maker.standing_at if maker.draws_hints else None
        matched = [source.matches(row.number, source.record(row.number, row.sample)) for row in rows]
        places = [f"{source.split} row {row.number}" for row in rows]
        self.rows = marker.of_rows([row.sample for row in rows], matched, places)
        self.tries = [
            [self._of_try(*each) for each in zip(self.rows, samples, own, drawn.rules.tolist(), strict=True)]
            for samples, own in zip(tries, made, strict=True)
        ]
        tries[:] = [[marked.sample for marked in own] for own in self.tries]

    def _of_try(self, row: Marked, sample: Any, made: Counterfactual | None, number: int) -> Marked:
        if made is None:
            return row
        place, compiled = f"the counterfactual of {row.place}", self._source.rules.compiled
        matched = compiled.standing(compiled.matches(made.record, place), place) if self._sees_all else [number]
        return self._marker.of_counterfactual(
            row, self._marker.with_target(row, sample, made, number), made, number, matched
        )

    def _companions(self, number: int) -> list[int]:
        others = self._source.rules.compiled.companions.get(number, ())
        return [other for other in others if not self._source.chooser.excused(other)]

    def mixed(self, place: int, rng: np.random.Generator) -> Any:
        """Return a row's counterfactual as ``mix`` trains on it: with its generator's target, or its rule's label."""
        rules, number, made, marked = (
            self._source.rules,
            self._drawn.rules[place],
            self._made[place],
            self.tries[0][place],
        )
        assert made is not None
        if made.target is not None and not made.resampled:
            return marked.sample
        if made.target is None and not self._marker.keeps_labels(made, number):
            raise SetupError(
                f"mix needs a label for every position, and the counterfactual of rule {rules[number].name!r} has new "
                "ones. Let its generator return Edited(record, target), or use mix=0 with DomainFaithfulCallback."
            )
        for own in [] if only_paired(rules[number]) else [number, *self._companions(number)]:
            label = drawn_target(rules, own, 0, rng, named=False) if rules.compiled.space.single else 0
            marked = marked._replace(sample=self._marker.relabelled(marked, own, label))
        return marked.sample

    def add_to(self, made: RuleBatch, mixed: dict[int, Any], collated: Callable[[list[Any]], Any]) -> None:
        """Give the batch its positions, and an entry for each rule that shares the generator of a row's own."""
        rules, marker = self._source.rules, self._marker
        shared = [(row, other) for row, n in zip(made.rows, made.rules, strict=True) for other in self._companions(n)]
        if shared:
            rows, numbers = np.array(shared).T
            made.rows, made.rules = np.append(made.rows, rows), np.append(made.rules, numbers)
            made.weights = np.append(made.weights, np.ones(len(rows)))
        samples = [row.sample for row in self.rows]
        real = before = marker.layout(collated(samples) if made.before is None else made.before, self.rows)
        if mixed:
            samples = [mixed.get(place, sample) for place, sample in enumerate(samples)]
            marked = marker.of_rows(samples, [()] * len(samples), [row.place for row in self.rows])
            real = marker.layout(collated(samples), marked)
        tries = [marker.layout(*pair) for pair in zip([made.batch, *made.more], self.tries, strict=True)]
        made.positions = Positions(tries, before, real, rules.compiled.hints)
