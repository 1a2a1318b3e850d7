"""Certifying one example: select a class, count it on fresh copies, and bound its probability."""

import bisect
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from lightning_dfdl.errors import DataError, DFDLWarning, SetupError, suggest
from lightning_dfdl.smoothing import statistics
from lightning_dfdl.smoothing.noise import BLOCK, Phase
from lightning_dfdl.smoothing.scores import LOGITS, Output, Votes, describe
from lightning_dfdl.smoothing.settings import Settings

CERTIFIED, ABSTAINED, SKIPPED = STATUSES = ("certified", "abstained", "skipped")
UNLABELLED = -1
PILOT = 1000  # copies from which a run with a tolerance chooses its n
HOPE = 0.02  # at one look, the chance of giving up on a radius that the full count would just reach

Label = int | Mapping[str, int | None] | None
Count = Callable[[Phase, int, int], Votes]


class Row(NamedTuple):
    """One example's result. The first six fields are Cohen's columns."""

    idx: int
    label: int
    predict: int
    radius: float
    correct: int
    time: float
    samples: int
    status: str


def hoped_for(hits: int, rival: int, size: int, settings: Settings) -> float:
    """Return the radius that the full count gives if the true rates are the best that these votes leave likely."""
    n, failure_prob = settings.looks()[-1]
    best, fewest = statistics.upper_bound(hits, size, HOPE), statistics.lower_bound(rival, size, HOPE)
    return settings.radius(n * best, n * fewest, n, failure_prob)


def samples_for_tolerance(hits: int, rival: int, size: int, settings: Settings) -> int:
    """Return the least count that, at a pilot's rates, loses at most the tolerance against the full one."""
    sizes = [*range(BLOCK, settings.n, BLOCK), settings.n]
    if hoped_for(hits, rival, size, settings) <= 0:
        return sizes[0]

    def projected(n: int) -> float:
        return settings.radius(n * hits / size, n * rival / size, n, settings.failure_prob)

    enough = projected(settings.n) - (settings.tolerance or 0.0)
    return sizes[bisect.bisect_left(sizes, enough, hi=len(sizes) - 1, key=projected)]


class _Counter:
    """One output's count, from its selection to its last look."""

    def __init__(self, selection: Sequence[int], settings: Settings) -> None:
        self.settings, self.chosen = settings, selection.index(max(selection))
        self.looks = settings.looks()
        if settings.tolerance is not None:
            n = samples_for_tolerance(*self._lead(selection), sum(selection), settings)
            self.looks = [(n, settings.failure_prob)]
        self.votes, self.radius, self._open = [0] * len(selection), 0.0, list(settings.radii or ())

    def _lead(self, votes: Sequence[int]) -> tuple[int, int]:
        return votes[self.chosen], max([*votes[: self.chosen], *votes[self.chosen + 1 :]])

    def look(self) -> bool:
        """Read the count at its next look, and tell whether that was its last."""
        (size, failure_prob), (hits, rival), settings = self.looks.pop(0), self._lead(self.votes), self.settings
        self.radius = max(self.radius, settings.radius(hits, rival, size, failure_prob))  # all looks hold together
        high = hoped_for(hits, rival, size, settings)
        self._open = [r for r in self._open if statistics.reaches(high, r) and not statistics.reaches(self.radius, r)]
        return not (self.looks and self._open)


def certify_example(
    idx: int, label: Label, count: Count, settings: Settings, in_own_precision: Count | None = None
) -> dict[Output, Row]:
    """Return a row for each of the model's outputs. ``count(phase, start, stop)`` gives the votes of those copies.

    Each row's claim is false with probability at most ``failure_prob``, wherever the count stops:

    - The class, and under a tolerance the size of the count, depend on the copies of ``Phase.SELECT`` alone. Given
      those, the count's votes are a fresh sample of a fixed size.
    - The sizes of the looks are fixed beforehand, and their shares sum to ``failure_prob``. So all their bounds hold
      together, and any rule may pick among them. Giving up only decides which are read.

    An output stops on its own votes alone, so its row is the one that it would get in a run of its own.
    ``in_own_precision`` counts without a coarser precision. Where that clearly has another class, the row abstains.
    """
    began = time.perf_counter()
    selecting = settings.n0 if settings.tolerance is None else max(settings.n0, min(PILOT, settings.n // 10))
    selection = count(Phase.SELECT, 0, selecting)
    labels = {name: _label_for(name, label, len(votes), idx) for name, votes in selection.items()}
    counters = {name: _Counter(votes, settings) for name, votes in selection.items()}
    rows: dict[Output, Row] = {}

    def close(name: Output, status: str) -> None:
        counter, seconds = counters.pop(name), round(time.perf_counter() - began, 4)
        predict = counter.chosen if status == CERTIFIED else statistics.ABSTAIN
        correct, radius = int(status == CERTIFIED and predict == labels[name]), settings.noise.stated(counter.radius)
        rows[name] = Row(idx, labels[name], predict, radius, correct, seconds, sum(counter.votes), status)

    own = in_own_precision(Phase.SELECT, 0, settings.n0) if in_own_precision else {}
    for name, counter in list(counters.items()):
        if name in own and statistics.winner(own[name], 0.001) not in (counter.chosen, statistics.ABSTAIN):
            warnings.warn(
                "The reduced precision gives some examples another class than the model's own precision does, and "
                "those abstain. Certify in full precision, or bring the inputs to about 1 before the first layer.",
                DFDLWarning,
                stacklevel=2,
            )
            close(name, ABSTAINED)
        elif settings.radii is not None and labels[name] not in (counter.chosen, UNLABELLED):
            close(name, SKIPPED)

    drawn = 0
    while counters:
        size = min(counter.looks[0][0] for counter in counters.values())
        votes = count(Phase.COUNT, drawn, size)
        for name, counter in list(counters.items()):
            if sum(votes.get(name, ())) != size - drawn or len(votes[name]) != len(counter.votes):
                raise SetupError(f"On example {idx}, {describe(name)} changes between batches. Keep its shape fixed.")
            counter.votes = [old + new for old, new in zip(counter.votes, votes[name], strict=True)]
            if counter.looks[0][0] == size and counter.look():
                close(name, CERTIFIED if counter.radius > 0 else ABSTAINED)
        drawn = size
    return {name: rows[name] for name in selection}


def _label_for(name: Output, label: Label, classes: int, idx: int) -> int:
    if isinstance(label, Mapping):
        if (key := LOGITS if name is None else name) not in label:
            raise DataError(
                f"Example {idx} has a dict of labels with none for {describe(name)}. {suggest(name, label)}"
            )
        label = label[key]
    if label is None:
        return UNLABELLED
    if not 0 <= label < classes:
        raise DataError(
            f"Example {idx} has the label {label}, but {describe(name)} has {classes} classes. "
            f"Number the labels from 0 to {classes - 1}, and give None where there is none."
        )
    return label
