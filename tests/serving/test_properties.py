"""The guard against brute force, judged by the audit's own definition of obeying."""

from functools import partial
from itertools import product

import numpy as np
import pytest
from scipy import optimize, special

from lightning_dfdl import Guard
from lightning_dfdl.rules.terms import Range, obeyed
from lightning_dfdl.serving import diagram, flips
from tests.serving import worlds
from tests.serving.worlds import batch, obeys, predicted, terms_on

WORLDS = {
    "labels": partial(worlds.single, bounds=False),
    "floors": worlds.single,
    "overlapping floors": partial(worlds.single, groups=True),
    "hierarchy": partial(worlds.multi, hierarchy=True, bounds=True),
    "clauses": partial(worlds.multi, bounds=True),
    "floors on groups": partial(worlds.multi, bounds=True, groups=True),
    "regression": worlds.regression,
}
SEEDS = range(12)


def guarded(make, seed, dtype=np.float32, **options):
    rng = np.random.default_rng(seed)
    rules = make(rng, outputs=["logits", "probabilities"][seed % 2])
    scores, records = batch(rules, rng, dtype=dtype)
    guard = Guard(rules, on_failure="abstain", **options)
    return rules, guard, scores, records, guard.apply(scores, records)


@pytest.mark.parametrize("world", WORLDS)
def test_the_result_obeys_survives_rounding_and_is_final(world):
    changes = 0
    for seed in SEEDS:
        dtype = [np.float16, np.float32, np.float64][seed % 3]
        rules, guard, scores, records, decided = guarded(WORLDS[world], seed, dtype)
        fine, answered = obeys(rules, scores, records), ~decided.abstained
        assert decided.scores.dtype == dtype
        assert obeys(rules, decided.scores, records)[answered].all(), seed
        assert obeys(rules, decided.scores.astype(np.float16), records)[decided.changed].all(), seed
        assert decided.scores[fine].tobytes() == scores[fine].tobytes()
        assert (decided.changed == ~fine & answered).all()
        assert [bool(names) for names in decided.reasons] == decided.changed.tolist()
        again = guard.apply(decided.scores[answered], records[answered])
        assert again.scores.tobytes() == decided.scores[answered].tobytes()
        found, space = predicted(rules, decided.scores), rules.compiled.space
        expected = found.scores[:, 0] if space.regression else found.on.argmax(1) if space.single else found.on
        assert (decided.predictions == expected)[answered].all()
        assert not space.single or np.allclose(found.scores[decided.changed].sum(1), 1, atol=2e-3)
        changes += decided.changed.sum()
    assert changes > 30


@pytest.mark.parametrize("world", WORLDS)
def test_it_abstains_only_where_no_answer_exists(world):
    for seed in SEEDS:
        rules, _, scores, records, decided = guarded(WORLDS[world], seed)
        rng = np.random.default_rng(0)
        tries = predicted(rules, batch_like(rules, rng, scores.shape[1]))
        for row in np.flatnonzero(decided.abstained):
            assert not obeyed(terms_on(rules, records[row]), tries).any(), (seed, row)


def batch_like(rules, rng, width):
    logits = rng.normal(size=(3000, width)) * rng.choice([0.5, 2, 5], size=(3000, 1))
    if rules.outputs == "logits":
        return logits
    return special.softmax(logits, axis=1) if rules.compiled.space.single and width > 1 else special.expit(logits)


def test_one_label_goes_to_the_best_allowed_and_keeps_the_odds_of_the_rest():
    for seed in SEEDS:
        rules, _, scores, records, decided = guarded(WORLDS["labels"], seed, np.float64)
        before, after = predicted(rules, scores).scores, predicted(rules, decided.scores).scores
        each = rules.compiled.space.decisions(np.eye(before.shape[1], dtype=bool))
        for row in np.flatnonzero(decided.changed):
            kept = before[row] * obeyed(terms_on(rules, records[row]), each)
            assert decided.predictions[row] == kept.argmax()
            assert after[row] == pytest.approx(kept / kept.sum(), abs=2e-3)


@pytest.mark.parametrize("world", ["floors", "overlapping floors"])
def test_floors_and_ceilings_move_the_least_probability(world):
    checked = 0
    for seed in SEEDS:
        rules, _, scores, records, decided = guarded(WORLDS[world], seed, np.float64)
        before, after = predicted(rules, scores).scores, predicted(rules, decided.scores).scores
        count = before.shape[1]
        for row in np.flatnonzero(decided.changed):
            terms = terms_on(rules, records[row])
            if all(isinstance(term, Range) for term in terms):
                sets = np.array([np.isin(range(count), t.atoms) for t in terms] + [[True] * count], dtype=float)
                low, high = np.array([(t.low, t.high) for t in terms] + [(1, 1)]).T - sets @ before[row]
                least = optimize.milp(
                    np.ones(2 * count),
                    constraints=optimize.LinearConstraint(np.hstack([sets, -sets]), low, high),
                    bounds=optimize.Bounds(0, np.r_[np.ones(count), before[row]]),
                )
                assert np.abs(after[row] - before[row]).sum() == pytest.approx(least.fun, abs=4e-3)
                checked += 1
    assert checked > 10


@pytest.mark.parametrize(("edges", "steps"), [(999, 0), (0, 200), (0, 0)], ids=["diagram", "searched", "solved"])
def test_several_labels_go_to_the_cheapest_consistent_set(edges, steps, monkeypatch):
    monkeypatch.setattr(diagram, "MAX_EDGES", edges)
    monkeypatch.setattr(flips, "MAX_STEPS", steps)
    every = np.array(list(product([False, True], repeat=6)))
    for seed in SEEDS:
        rules, _, scores, records, decided = guarded(worlds.multi, seed, np.float64, hierarchy="nearest")
        before = predicted(rules, scores)
        costs = np.abs(special.logit(before.scores) - special.logit(rules.threshold))
        for row, record in enumerate(records):
            allowed = every[obeyed(terms_on(rules, record), rules.compiled.space.decisions(every))]
            assert decided.abstained[row] == (not len(allowed))
            if len(allowed):
                paid = costs[row] @ (decided.predictions[row] != before.on[row])
                assert paid == pytest.approx(((allowed != before.on[row]) @ costs[row]).min(), abs=1e-5)


def test_a_hierarchy_turns_on_no_more_than_it_must():
    every = np.array(list(product([False, True], repeat=6)))
    for seed in SEEDS:
        rules, _, scores, records, decided = guarded(partial(worlds.multi, hierarchy=True), seed)
        before = predicted(rules, scores).on
        for row in np.flatnonzero(decided.changed):
            allowed = every[obeyed(terms_on(rules, records[row]), rules.compiled.space.decisions(every))]
            lost, gained = (before[row] & ~allowed).sum(1), (~before[row] & allowed).sum(1)
            assert (decided.predictions[row] == allowed[np.lexsort([gained, lost])[0]]).all()


def test_a_value_goes_to_the_nearest_allowed():
    grid = np.linspace(-15, 15, 30_001)
    for seed in SEEDS:
        rules, _, scores, records, decided = guarded(worlds.regression, seed)
        points = predicted(rules, grid)
        for row in np.flatnonzero(decided.changed):
            least = np.abs(grid[obeyed(terms_on(rules, records[row]), points)] - scores[row]).min()
            assert abs(decided.predictions[row] - scores[row, 0]) == pytest.approx(least, abs=6e-3)
