import math
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from lightning_dfdl.smoothing import statistics
from lightning_dfdl.smoothing.noise import Gaussian, Phase
from lightning_dfdl.smoothing.procedure import certify_example
from lightning_dfdl.smoothing.settings import Settings


@given(st.integers(1, 5000), st.floats(0, 1), st.sampled_from([0.001, 0.01, 0.2]))
def test_bounds_are_clopper_pearson(n, share, failure_prob):
    hits = round(share * n)
    low = stats.binomtest(hits, n, alternative="greater").proportion_ci(1 - failure_prob).low
    high = stats.binomtest(hits, n, alternative="less").proportion_ci(1 - failure_prob).high
    assert statistics.lower_bound(hits, n, failure_prob) == pytest.approx(low, abs=1e-9)
    assert statistics.upper_bound(hits, n, failure_prob) == pytest.approx(high, abs=1e-9)


def largest_radius(n, radii=None):
    settings = Settings(1.0, n, radii=radii)
    return settings.radius(n, 0, *settings.looks()[-1])


@pytest.mark.parametrize(("n", "largest"), [(1000, 2.46), (10_000, 3.20), (100_000, 3.81)])
def test_largest_radius(n, largest):
    assert largest_radius(n) == pytest.approx(largest, abs=0.005)


@given(st.floats(0.5001, 0.999999), st.floats(1e-6, 100))
def test_radii_are_rounded_down(p, sigma):
    exact = sigma * stats.norm.ppf(p)
    assert exact * (1 - 1e-10) <= statistics.radius(p, sigma) <= exact


@given(st.integers(1, 10**7))
def test_looks_spend_failure_prob_once_and_end_at_n(n):
    sizes, shares = zip(*statistics.looks(n, 0.001, early=True), strict=True)
    assert math.fsum(shares) == pytest.approx(0.001, rel=1e-12)
    assert list(sizes) == sorted(set(sizes))
    assert sizes[-1] == n


@given(st.floats(0, 4.5))
def test_samples_needed_is_the_least_that_reaches(target):
    n = statistics.unanimous_votes_needed(Gaussian(1.0).log_probability(target), 0.001)
    assert statistics.reaches(largest_radius(n, (target,)), target)
    assert not statistics.reaches(largest_radius(n - 1, (target,)), target)


@given(st.lists(st.integers(0, 60), min_size=2, max_size=5).filter(any))
def test_winner_is_a_two_sided_binomial_test(counts):
    second, first = sorted(counts)[-2:]
    clear = stats.binomtest(first, first + second).pvalue <= 0.01
    assert statistics.winner(counts, 0.01) == (counts.index(first) if clear else -1)


def coin(rng, p, phase, start, stop):
    hits = int(rng.binomial(stop - start, p))
    return {None: [hits, stop - start - hits]}


@pytest.mark.parametrize("p", [0.5, 0.6, 0.8413, 0.97])
def test_early_stopping_is_false_less_often_than_failure_prob(p):
    """The worst case: a radius to decide lies a hair above the true one, so every look may overshoot."""
    rng, true_radius = np.random.default_rng(0), stats.norm.ppf(p)
    settings = Settings(sigma=1.0, n=51_200, failure_prob=0.05, radii=(true_radius + 1e-9,))
    results = [certify_example(0, 0, partial(coin, rng, p), settings)[None] for _ in range(2500)]
    false = np.mean([row.radius > true_radius for row in results])
    assert 0.01 < false < 0.05


def test_the_same_looks_at_full_failure_prob_would_fail_that_simulation(monkeypatch):
    honest = statistics.looks
    monkeypatch.setattr(statistics, "looks", lambda n, p, **how: [(size, p) for size, _ in honest(n, p, **how)])
    rng, settings = np.random.default_rng(0), Settings(sigma=1.0, n=51_200, failure_prob=0.05, radii=(1.0,))
    results = [certify_example(0, 0, partial(coin, rng, 0.8413), settings)[None] for _ in range(500)]
    assert np.mean([row.radius > 1.0 for row in results]) > 0.1


def test_selection_votes_are_not_counted():
    def count(phase, start, stop):
        size = stop - start
        return {None: [size, 0] if phase is Phase.SELECT else [size // 2, size // 2]}

    row = certify_example(0, 0, count, Settings(sigma=1.0, n=100, n0=10_000))[None]
    assert (row.status, row.predict, row.radius) == ("abstained", -1, 0.0)


def test_the_count_cannot_change_the_selected_class():
    def count(phase, start, stop):
        return {None: [stop - start, 0] if phase is Phase.SELECT else [0, stop - start]}

    assert certify_example(0, 1, count, Settings(sigma=1.0, n=1000))[None].status == "abstained"
