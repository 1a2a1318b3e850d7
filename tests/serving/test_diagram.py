"""Groups of labels whose diagram has several stages, against brute force and an integer programme."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import optimize

from lightning_dfdl import Guard
from lightning_dfdl.rules import Always, AnyOf, Between, Implies, NotTogether, Rule, RuleSet


def rules_of(signs, conditional=()):
    """Each row of ``signs`` is a clause, which a label satisfies by being on (1) or off (-1)."""
    rules = []
    for index, clause in enumerate(signs):
        on, off = ([f"y{label}" for label in np.flatnonzero(clause == sign)] for sign in (1, -1))
        then = Implies(off, on) if on and off else AnyOf(on) if on else NotTogether(off)
        when = Between(low=0, field=f"x{index % 3}") if index in conditional else Always()
        rules.append(Rule(f"clause {index}", when, then, level="must"))
    return RuleSet(rules, [f"y{label}" for label in range(signs.shape[1])], multilabel=True, outputs="logits")


def random_signs(rng, labels, count, span):
    """Two or three labels a clause, from a window of ``span`` in a shuffled order."""
    signs = np.zeros((count, labels), dtype=int)
    for index, clause in enumerate(signs):
        start, size = index % (labels - span + 1), rng.integers(2, 4)
        signs_of = [-1, -1] if size == 2 else rng.permutation([1, *rng.choice([-1, 1], 2)])
        clause[start + rng.choice(span, size, replace=False)] = signs_of
    return signs[:, rng.permutation(labels)]


def least_by_programme(signs, logits):
    clauses = optimize.LinearConstraint(signs, 1 - (signs < 0).sum(axis=1))
    options = {"mip_rel_gap": 0}
    found = optimize.milp(-logits, constraints=clauses, bounds=optimize.Bounds(0, 1), integrality=1, options=options)
    return found.fun + logits.clip(min=0).sum()


def paid(decided, logits):
    return (abs(logits) * (decided.predictions != (logits > 0))).sum(axis=1)


@pytest.mark.parametrize("seed", range(8))
def test_each_row_gets_the_cheapest_answer_to_the_clauses_that_it_matches(seed):
    rng = np.random.default_rng(seed)
    signs, every = random_signs(rng, 13, 30, span=6), np.array(list(product([0, 1], repeat=13)))
    guard = Guard(rules_of(signs, conditional=range(10)), hierarchy="nearest", on_failure="abstain")
    logits, fields = rng.normal(size=(60, 13)).round(1 + seed % 2 * 5), rng.normal(size=(60, 3))
    decided = guard.apply(logits, pd.DataFrame(fields, columns=["x0", "x1", "x2"]))
    satisfied = every @ signs.T >= 1 - (signs < 0).sum(axis=1)
    for row, price in enumerate(paid(decided, logits)):
        live = (np.arange(30) >= 10) | (fields[row, np.arange(30) % 3] >= 0)
        allowed = every[satisfied[:, live].all(axis=1)]
        assert (allowed == decided.predictions[row]).all(axis=1).any()
        assert price == pytest.approx(((allowed != (logits[row] > 0)) @ abs(logits[row])).min(), abs=1e-6)
    assert decided.changed.sum() > 50 and not guard.enforcer.searched


def test_sixty_tied_labels_need_no_solver_and_export(tmp_path):
    rng = np.random.default_rng(0)
    signs, logits = random_signs(rng, 60, 112, span=5), rng.normal(size=(20, 60)).astype(np.float32)
    guard = Guard(rules_of(signs), hierarchy="nearest")
    decided = guard.apply(logits)
    assert paid(decided, logits) == pytest.approx([least_by_programme(signs, row) for row in logits], abs=1e-4)
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("torch", minversion="2.9")  # as the extra `onnx` asks
    guard.wrap(torch.nn.Identity()).to_onnx(tmp_path / "model.onnx", torch.tensor(logits[:1]))
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    for rows in (1, 20):
        np.testing.assert_allclose(session.run(None, {"inputs": logits[:rows]})[0], decided.scores[:rows], atol=1e-6)


@pytest.mark.realdata
def test_road_r(real_data):
    lines = (real_data / "road_r" / "requirements.txt").read_text().splitlines()
    signs = np.zeros((len(lines), 41), dtype=int)
    for clause, line in zip(signs, lines, strict=True):
        for literal in line.split(" or "):
            clause[int(literal.split("_")[1])] = -1 if literal.startswith("not") else 1
    guard, logits = Guard(rules_of(signs)), np.random.default_rng(0).normal(size=(40, 41))
    least = [least_by_programme(signs, row) for row in logits]
    assert paid(guard.apply(logits), logits) == pytest.approx(least, abs=1e-5)
    assert not guard.enforcer.searched
