"""Predicate exchange (Tavares et al., 2019): sampling solutions by parallel tempering on a softened predicate."""

import numpy as np

from lightning_dfdl.tasks.predicates.geometry import Floats, Predicate, distance

TEMPERATURES = np.geomspace(1e-4, 1.0, 6)[:, None]
_SWEEPS = 300


def exchanged_samples(predicate: Predicate, count: int, rng: np.random.Generator) -> Floats:
    """Return up to ``count`` points (x, y) that satisfy the predicate, which must have area, from a uniform prior.

    Each of ``count`` ladders has a chain at every temperature T, with density exp(-distance^2 / T). A sample is the
    coldest chain's last state, if that satisfies the hard predicate.
    """

    def energy(points: Floats) -> Floats:
        x, y = points.reshape(-1, 2).T
        squared = np.minimum(distance(predicate(x), y), 2.0).reshape(points.shape[:2]) ** 2
        return np.where((np.abs(points) <= 1).all(axis=2), squared, np.inf)

    points = rng.uniform(-1, 1, (len(TEMPERATURES), count, 2))
    energies = energy(points)
    for sweep in range(_SWEEPS):
        proposed = points + rng.normal(size=points.shape) * np.sqrt(TEMPERATURES).clip(0.05)[..., None]
        new = energy(proposed)
        moves = np.log(rng.random(new.shape)) < (energies - new) / TEMPERATURES
        points[moves], energies[moves] = proposed[moves], new[moves]
        for cold in range(sweep % 2, len(TEMPERATURES) - 1, 2):
            gain = (energies[cold] - energies[cold + 1]) * (1 / TEMPERATURES[cold] - 1 / TEMPERATURES[cold + 1])
            swaps = np.log(rng.random(count)) < gain
            for state in (points, energies):
                state[cold, swaps], state[cold + 1, swaps] = state[cold + 1, swaps], state[cold, swaps]
    return np.asarray(points[0, energies[0] == 0])
