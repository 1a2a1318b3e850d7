import numpy as np
import pytest
from scipy import stats

from lightning_dfdl.card import ensemble_accuracy, ideal_reasoner_bound
from lightning_dfdl.errors import SetupError

DRAWS = 200_000


@pytest.mark.parametrize(("p", "rho", "weights"), [(0.7, 0.0, [1] * 5), (0.8, 0.6, [5, 1, 2]), (0.6, 1.0, [1, 2])])
def test_ensemble_accuracy_matches_a_simulation(p, rho, weights):
    rng = np.random.default_rng(0)
    shared, own = rng.normal(size=(DRAWS, 1)), rng.normal(size=(DRAWS, len(weights)))
    margins = stats.norm.ppf(p) + rho**0.5 * shared + (1 - rho) ** 0.5 * own
    assert ensemble_accuracy(p, rho, weights) == pytest.approx((margins @ weights > 0).mean(), abs=0.004)


@pytest.mark.parametrize(("p", "q", "n"), [(0.6, 0.6, 5), (0.7, 0.75, 11), (0.5, 0.9, 3), (0.8, 0.55, 135)])
def test_the_bound_lies_between_the_main_predictor_and_a_simulated_oracle(p, q, n):
    rng = np.random.default_rng(0)
    oracle = ((rng.random(DRAWS) < p) | (rng.binomial(n, q, DRAWS) >= n / 2)).mean()
    assert p < ideal_reasoner_bound(p, q, n) < oracle


def test_the_bound_by_hand():
    assert ideal_reasoner_bound(0.6, 0.75, 8) == pytest.approx(1 - 0.4 / np.e)


def test_assumptions_are_checked():
    with pytest.raises(SetupError, match="q in"):
        ideal_reasoner_bound(0.8, 0.4, 10)
    with pytest.raises(SetupError, match="weights above 0"):
        ensemble_accuracy(0.8, 0.5, [1, -1])
