"""Predicate exchange (Tavares et al., 2019) on visits: sample ones that obey every rule, and train on them.

The paper gives no details for this task, so the prior is ours. A sample's diagnoses are a counterfactual, made as for
DFDL. It keeps the real visit's drugs, and each further class that an unmet rule lists is on as often as in training.
The predicate is that every rule which the diagnoses match has one of its classes on.
"""

from dataclasses import replace
from itertools import cycle, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_dfdl.tasks.variants import Problem
from lightning_dfdl.tasks.variants.knowledge import Knowledge

TEMPERATURES = np.geomspace(1 / 16, 1 / 2, 6)  # at the coldest, a broken rule costs more than the rarest class does
SWEEPS, CHUNK = 400, 2000
Flags = NDArray[np.bool_]


def exchanged_labels(wanted: Flags, prior: NDArray[Any], rng: np.random.Generator) -> tuple[Flags, Flags]:
    """Sample (rows, labels) from the prior, given that each of a row's sets has a label on.

    Each row has a chain at every temperature T, with density prior(y) exp(-broken sets / T). A chain flips one label
    at a time, and neighbours exchange temperatures.

    Args:
        wanted: (rows, sets, labels), padded with empty sets. Labels in none of a row's sets stay off.
        prior: Each label's probability.
        rng: Of every draw.

    Returns:
        The coldest chains' last states, and whether each satisfies the hard predicate.
    """
    rows, rungs = np.arange(len(wanted)), len(TEMPERATURES)
    listed, needed, log_odds = wanted.any(axis=1), wanted.any(axis=2), np.log(prior / (1 - prior))
    free_first, free = np.argsort(~listed, axis=1, kind="stable"), listed.sum(axis=1)
    on = np.zeros((rungs, *listed.shape), dtype=bool)
    counts = np.zeros((rungs, *needed.shape), dtype=np.int64)  # of each set's labels that are on
    chain = np.repeat(np.arange(rungs)[:, None], len(rows), axis=1)  # the one that is at each temperature
    broken = np.tile(needed.sum(axis=1), (rungs, 1))  # by temperature
    for sweep in range(SWEEPS):
        label = free_first[rows, rng.integers(free.clip(1), size=chain.shape)]
        change = 1 - 2 * on[chain, rows, label]
        proposed = counts[chain, rows] + change[..., None] * wanted[rows, :, label]
        new = (needed & (proposed == 0)).sum(axis=2)
        gain = change * log_odds[label] + (broken - new) / TEMPERATURES[:, None]
        rung, row = np.nonzero((np.log(rng.random(gain.shape)) < gain) & (free > 0))
        on[chain[rung, row], row, label[rung, row]] ^= True
        counts[chain[rung, row], row], broken[rung, row] = proposed[rung, row], new[rung, row]
        for cold in range(sweep % 2, rungs - 1, 2):
            gain = (broken[cold] - broken[cold + 1]) * (1 / TEMPERATURES[cold] - 1 / TEMPERATURES[cold + 1])
            swaps = np.log(rng.random(len(rows))) < gain
            for state in (chain, broken):
                state[cold, swaps], state[cold + 1, swaps] = state[cold + 1, swaps], state[cold, swaps]
    return on[chain[0], rows], broken[0] == 0


def sampled_visits(problem: Problem, count: int, rng: np.random.Generator) -> list[tuple[Any, Any]]:
    """Return so many ``(record, target)`` pairs that obey every rule."""
    knowledge, targets = Knowledge(problem.rules), np.array([target for _, target in problem.train], dtype=bool)
    prior, samples = (targets.sum(axis=0) + 1) / (len(targets) + 2), list[tuple[Any, Any]]()
    while len(samples) < count:
        rows, numbers = (rng.integers(size, size=min(count, CHUNK)) for size in (len(targets), len(problem.rules)))
        generators: list[Any] = [problem.rules[number].counterfactual for number in numbers.tolist()]
        records = [make(problem.train[row][0], rng) for make, row in zip(generators, rows, strict=True)]
        wanted = knowledge.wanted(records).numpy()
        unmet = wanted & ~(wanted & targets[rows, None]).any(axis=2, keepdims=True)
        added, obeys = exchanged_labels(unmet, prior, rng)
        samples += [(records[n], (targets[rows[n]] | added[n]).astype(np.float32)) for n in np.flatnonzero(obeys)]
    return samples[:count]


def with_samples(problem: Problem, share: float, seed: int) -> Problem:
    """Return the problem with this share of its training rows sampled. As with ``mix``, none of them comes twice."""
    rows = problem.steps * problem.batch_size
    sampled = sampled_visits(problem, round(share * rows), np.random.default_rng(seed))
    return replace(problem, train=[*islice(cycle(problem.train), rows - len(sampled)), *sampled])
