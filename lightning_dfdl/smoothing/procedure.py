"""Certifying one example: select a class, count it on fresh copies, and bound its probability."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from lightning_dfdl.errors import DataError, SetupError, suggest
from lightning_dfdl.smoothing import statistics
from lightning_dfdl.smoothing.noise import Phase
from lightning_dfdl.smoothing.settings import Settings
from lightning_dfdl.smoothing.voting import Output, Votes, describe

CERTIFIED, ABSTAINED, SKIPPED = STATUSES = ("certified", "abstained", "skipped")
Label = int | Mapping[str, int]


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


def certify_example(
    idx: int, label: Label, count: Callable[[Phase, int, int], Votes], settings: Settings
) -> dict[Output, Row]:
    """Return a row for each of the model's outputs. ``count(phase, start, stop)`` gives the votes of those copies.

    Each row's claim is false with probability at most ``failure_prob``, wherever the count stops. An output stops
    on its own votes alone, so its row is the one that it would get in a run of its own.
    """
    began = time.perf_counter()
    selection = count(Phase.SELECT, 0, settings.n0)
    labels = {name: _label_for(name, label, len(votes), idx) for name, votes in selection.items()}
    chosen = {name: votes.index(max(votes)) for name, votes in selection.items()}
    rows: dict[Output, Row] = {}

    def close(name: Output, radius: float, samples: int, status: str) -> None:
        predict = chosen[name] if status == CERTIFIED else statistics.ABSTAIN
        seconds = round(time.perf_counter() - began, 4)
        rows[name] = Row(idx, labels[name], predict, radius, int(predict == labels[name]), seconds, samples, status)

    radii, sigma = settings.radii, settings.sigma
    for name in chosen:
        if radii is not None and chosen[name] != labels[name]:
            close(name, 0.0, 0, SKIPPED)

    hits, drawn = dict.fromkeys(chosen, 0), 0
    for size, failure_prob in statistics.looks(settings.n, settings.failure_prob, early=radii is not None):
        if len(rows) == len(chosen):
            break
        votes = count(Phase.COUNT, drawn, size)
        for name in chosen.keys() - rows.keys():
            if sum(votes.get(name, ())) != size - drawn or len(votes[name]) != len(selection[name]):
                raise SetupError(f"On example {idx}, {describe(name)} changes between batches. Keep its shape fixed.")
            hits[name] += votes[name][chosen[name]]
            low = statistics.radius(statistics.lower_bound(hits[name], size, failure_prob), sigma)
            high = statistics.radius(statistics.upper_bound(hits[name], size, failure_prob), sigma)
            if size == settings.n or (radii is not None and statistics.decided(radii, low, high)):
                close(name, max(0.0, low), size, CERTIFIED if low > 0 else ABSTAINED)
        drawn = size
    return {name: rows[name] for name in chosen}


def _label_for(name: Output, label: Label, classes: int, idx: int) -> int:
    if isinstance(label, Mapping):
        if name is None or name not in label:
            raise DataError(
                f"Example {idx} has a dict of labels with none for {describe(name)}. {suggest(name, label)}"
            )
        label = label[name]
    if not 0 <= label < classes:
        raise DataError(
            f"Example {idx} has the label {label}, but {describe(name)} has {classes} classes. "
            f"Number the labels from 0 to {classes - 1}."
        )
    return label
