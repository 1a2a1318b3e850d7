"""The runner-up bound, giving up and the tolerance, on votes whose true probabilities are known."""

import itertools
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from benchmarks.failure_rates import dice, false_share, true_radius
from lightning_dfdl.errors import SetupError
from lightning_dfdl.smoothing import Deletion, certify
from lightning_dfdl.smoothing.procedure import certify_example
from lightning_dfdl.smoothing.settings import Settings
from tests.smoothing.models import Function, Recorder, rows, seven_examples, small_mlp

SCATTERED = [0.4, 0.1, *[0.05] * 10]


def test_the_runner_up_radius_is_the_theorems_on_the_copies_that_the_model_saw():
    model, x = Recorder(nn.Identity()), torch.tensor([0.5, *[0.0] * 9])
    (row,) = rows(certify(model, [(x, 0)], 0.5, n=2000, failure_prob=0.01, bound="runner-up"))
    top, *others = model.seen()[100:].argmax(dim=1).bincount().tolist()
    low, high = stats.beta.ppf(0.005, top, 2001 - top), stats.beta.isf(0.005, max(others) + 1, 2000 - max(others))
    assert row["radius"] == pytest.approx(0.25 * (stats.norm.ppf(low) - stats.norm.ppf(high)), rel=1e-9)
    assert 0 < row["radius"] < 0.5 / 2**0.5  # the distance to the nearest boundary
    assert rows(certify(model, [(x, 0)], 0.5, n=2000))[0]["status"] == "abstained"


@pytest.mark.parametrize("p", [(0.6, 0.3, 0.1), (0.5, 0.25, 0.25), (0.8, 0.2, 0), (0.4, 0.45, 0.15)])
def test_the_runner_up_bounds_exact_failure_rate_is_below_failure_prob(p):
    """Sum over every count of 40 votes. In the last case the selected class is not the top one."""
    settings, truth = Settings(1.0, bound="runner-up"), (stats.norm.ppf(p[0]) - stats.norm.ppf(max(p[1:]))) / 2
    counts = [(a, b, 40 - a - b) for a, b in itertools.product(range(41), repeat=2) if a + b <= 40]
    false = [count for count in counts if settings.radius(count[0], max(count[1:]), 40, 0.1) > truth]
    assert 0.001 < stats.multinomial.pmf(false, 40, p).sum() <= 0.1


@pytest.mark.parametrize(
    ("p", "options"),
    [
        (SCATTERED, {"bound": "runner-up"}),
        ([0.7, 0.3], {"bound": "runner-up", "radii": "true"}),
        ([0.7, 0.3], {"tolerance": 0.05}),
        ([0.7, 0.3], {"bound": "runner-up", "tolerance": 0.05}),
        ([0.7999, 0.2001], {"sigma": None, "deletion": Deletion(0.7)}),
    ],
)
def test_each_way_to_count_is_false_less_often_than_failure_prob(p, options):
    assert 0 < false_share(p, {"n": 5000, "failure_prob": 0.1, **options}, runs=500) < 0.1 + 2 * 0.3 / 500**0.5


def simulated(p, runs, **options):
    rng, settings = np.random.default_rng(0), Settings(1.0, **options)
    return [certify_example(0, 0, partial(dice, rng, p), settings)[None] for _ in range(runs)]


@pytest.mark.parametrize("bound", ["top", "runner-up"])
def test_a_hopeless_radius_is_given_up_and_one_within_reach_is_not(bound):
    p = [0.8, 0.1, 0.1]
    truth = true_radius(p, Settings(1.0, bound=bound))
    assert np.median([row.samples for row in simulated(p, 50, bound=bound, radii=(truth + 0.1,))]) < 3000
    assert np.mean([row.radius >= truth - 0.05 for row in simulated(p, 100, bound=bound, radii=(truth - 0.05,))]) > 0.93


@pytest.mark.parametrize("bound", ["top", "runner-up"])
@pytest.mark.parametrize("p", [[0.6, 0.2, 0.2], [0.98, 0.01, 0.01]])
def test_a_tolerance_costs_about_that_much_radius_and_saves_copies(p, bound):
    full, cheap = (simulated(p, 200, bound=bound, tolerance=tolerance) for tolerance in (None, 0.03))
    assert 0.02 < np.mean([row.radius for row in full]) - np.mean([row.radius for row in cheap]) < 0.04
    assert np.mean([row.samples for row in cheap]) < 35_000


def test_the_pilots_copies_are_not_counted():
    model = Recorder(small_mlp())
    frame = certify(model, seven_examples(), 0.5, n=20_000, tolerance=0.03).to_frame()
    assert len(model.seen().unique(dim=0)) == len(model.seen()) == 7 * 1000 + frame["samples"].sum() < 7 * 20_000


@pytest.mark.parametrize("options", [{"tolerance": 0.03}, {"radii": [0, 0.5]}])
def test_they_work_together_for_several_outputs_and_on_resuming(options):
    net, options = small_mlp(), {"sigma": 0.5, "n": 5000, "bound": "runner-up", **options}
    heads = {"plain": net, "blurred": Function(lambda x: net(x / 4))}
    both = Function(lambda x: {name: head(x) for name, head in heads.items()})
    certify(both, seven_examples(), out="run.tsv", **options)
    Path("run.plain.tsv").write_bytes(Path("run.plain.tsv").read_bytes()[:-130])
    for name, found in certify(both, seven_examples(), out="run.tsv", **options).items():
        assert rows(found) == rows(certify(heads[name], seven_examples(), **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bound": "runnerup"}, "Did you mean 'runner-up'"),
        ({"tolerance": 0}, "tolerance must be above 0"),
        ({"tolerance": 0.1, "radii": [1]}, "only one of them"),
        ({"noise": Deletion(0.5)}, "Leave one of them out"),
        ({"sigma": None}, "Name the noise"),
        ({"sigma": Deletion(0.5)}, "by name"),
        ({"sigma": None, "noise": 0.5}, "must be a Deletion"),
        ({"sigma": None, "noise": Deletion(0.7), "bound": "runner-up"}, "Deletion has no runner-up bound"),
        ({"sigma": None, "noise": Deletion(0.7), "radii": [0.5]}, "whole numbers"),
        ({"sigma": None, "noise": Deletion(0.7), "radii": [2]}, r"no radius above 1 at Deletion\(0.7\).*No feasible"),
        ({"bound": "runner-up", "n": 10}, "certifies nothing.*n=11 or more"),
    ],
)
def test_bad_input_gets_a_clear_error(options, message):
    with pytest.raises(SetupError, match=message):
        certify(small_mlp(), seven_examples(), **{"sigma": 0.5, **options})
