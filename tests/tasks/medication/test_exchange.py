import itertools

import numpy as np
import pytest

from benchmarks.predicate_exchange import exchanged_labels, with_samples
from lightning_dfdl.tasks.medication.indications import Group, rules_of
from lightning_dfdl.tasks.medication.visits import Omissions, Visit, as_samples
from lightning_dfdl.tasks.variants import Problem


def test_the_samples_follow_the_posterior_found_by_enumeration():
    sets, prior = np.array([[1, 1, 0, 0, 0], [0, 1, 1, 1, 0], [0] * 5], dtype=bool), np.array([0.1, 0.002, 0.03, 0.01])
    states = np.array(list(itertools.product((False, True), repeat=4)))
    weights = np.where(states, prior, 1 - prior).prod(axis=1) * (states @ sets[:2, :4].T).all(axis=1)
    wanted = np.concatenate([np.tile(sets, (2000, 1, 1)), np.zeros((1, 3, 5), dtype=bool)])
    on, obeys = exchanged_labels(wanted, np.append(prior, 0.5), np.random.default_rng(0))
    assert obeys.mean() > 0.99 and obeys[-1] and not on[-1].any()
    assert on[obeys].mean(axis=0) == pytest.approx([*(weights @ states / weights.sum()), 0], abs=0.03)


def test_a_sampled_visit_keeps_its_drugs_and_gains_one_for_each_unmet_rule():
    labels = ["A10A", "A10B", "C09A", "N02B"]
    table = {Group("250"): {"A10A": 1, "A10B": 1}, Group("401"): {"C09A": 1}}
    rules = rules_of(table, labels, ["25001", "25002", "4019"], Omissions())
    train = as_samples([Visit("p", "2001", ("25001",), ("A10B", "N02B"))], labels)
    unused = dict.fromkeys(("validation", "encode", "network", "score", "lr"))
    rows = with_samples(Problem(rules=rules, train=train, steps=10, batch_size=4, **unused), 0.75, 0).train
    assert len(rows) == 40 and sum(row is train[0] for row in rows) == 10
    sampled = {(*sorted(record["diagnoses"]), *target.tolist()) for record, target in rows[10:]}
    assert sampled == {("25002", 0, 1, 0, 1), ("25002", "4019", 0, 1, 1, 1)}
