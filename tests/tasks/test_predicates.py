from pathlib import Path

import numpy as np
import pytest

from lightning_dfdl.tasks.predicates.exchange import exchanged_samples
from lightning_dfdl.tasks.predicates.geometry import PREDICATES, distance, labelled_points
from lightning_dfdl.tasks.predicates.grid import Grid
from tests.tasks.recipes import run_recipe

HOLDS = {
    "equal": lambda x, y: np.isclose(x, y),
    "cone": lambda x, y: np.abs(x) >= np.abs(y) - 1e-9,
    "cross": lambda x, y: np.isclose(x**2, y**2),
    "waves": lambda x, y: np.sin(6 * x) * np.cos(6 * y) >= 0.5 - 1e-9,
}


@pytest.mark.parametrize("name", PREDICATES)
def test_the_error_is_the_distance_to_the_nearest_solution(name):
    rng, fine = np.random.default_rng(0), np.arange(-1000, 1001) / 1000
    x, y = rng.choice(fine, 200), rng.uniform(-1.3, 1.3, 200)
    by_search = np.where(HOLDS[name](x[:, None], fine), np.abs(y[:, None] - fine), np.inf).min(axis=1)
    assert distance(PREDICATES[name](x), y) == pytest.approx(by_search, abs=2e-3)


@pytest.mark.parametrize("name", PREDICATES)
def test_labelled_points_are_solutions_near_zero(name):
    points = labelled_points(PREDICATES[name], 100, 0.1, np.random.default_rng(0))
    assert points.shape == (100, 2) and np.abs(points).max() <= 0.1 and HOLDS[name](*points.T).all()


def test_the_grid_names_every_branch_and_noise_spoils_a_share_of_it():
    rng = np.random.default_rng(0)
    cross = Grid.of(PREDICATES["cross"], 4, 0.0, rng)
    assert cross.table.astype(int).tolist() == [[1, 0, 0, 1], [0, 1, 1, 0], [0, 1, 1, 0], [1, 0, 0, 1]]
    assert cross.rules()[0].then.concepts == ("bin 0", "bin 3") and cross.rules().match(0.7) == [False] * 3 + [True]
    clean, noisy = (Grid.of(PREDICATES["cross"], 20, noise, rng).table for noise in (0.0, 0.3))
    assert (clean != noisy).any(axis=1).sum() == 6


def test_predicate_exchange_samples_solutions_uniformly():
    x, y = exchanged_samples(PREDICATES["cone"], 2000, np.random.default_rng(0)).T
    assert len(x) > 1900 and HOLDS["cone"](x, y).all()
    assert (np.abs(x).mean(), np.abs(y).mean(), np.mean(x > 0)) == pytest.approx((2 / 3, 1 / 3, 1 / 2), abs=0.03)


def test_the_rules_carry_the_model_beyond_its_labels():
    metrics, _ = run_recipe("synthetic_predicates", "--predicates", "cross", "--variants", "baseline,dfdl")
    baseline, guided = metrics["results"]
    assert guided["RMSE"] < baseline["RMSE"] / 3 and guided["adherence"] > baseline["adherence"]


@pytest.mark.parametrize(("options", "rows", "plot"), [((), 8, "learned.png"), (("--sweep", "noise"), 5, "sweep.png")])
def test_a_quick_run(options, rows, plot):
    metrics, shown = run_recipe("synthetic_predicates", "--quick", "--predicates", "waves", *options)
    assert len(metrics["results"]) == rows and "quick run" in shown and Path("out", plot).stat().st_size > 1000
