import itertools
import math
import re

import numpy as np
import pytest
import torch
from torch import nn

from lightning_dfdl import AnyOf, Rule, RuleSet
from lightning_dfdl.rules import Between, SetField
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.variants import Problem, Variant, compare, fit, joined, training, tuned
from lightning_dfdl.tasks.variants.distillation import STRENGTH, projected_labels, projected_values
from lightning_dfdl.tasks.variants.knowledge import Knowledge

OPTIONS = recipe.trainer_options("cpu", 1)
RULES = RuleSet([Rule("high", Between(2, field=1), "b", SetField(1, 3.0))], ["a", "b"], multilabel=True)


class Network(nn.Sequential):
    def __init__(self, hints):
        super().__init__(nn.Linear(2 + hints, 8), nn.ReLU(), nn.Linear(8, 2))

    def forward(self, batch):
        return super().forward(torch.cat([batch[key] for key in ("x", "hints") if key in batch], dim=1))


def problem(**changes):
    """Label a follows the first feature. Label b is never on, since no row reaches the rule."""
    rows = [([x, y], [float(x > 0), 0.0]) for x, y in np.random.default_rng(0).uniform(-1, 1, (96, 2)).tolist()]
    settings = {
        "rules": RULES,
        "train": rows[:64],
        "validation": rows[64:],
        "encode": lambda records: {"x": torch.tensor(records)},
        "network": Network,
        "score": lambda outputs, batches: float(((outputs > 0) == joined(batches, "labels")).float().mean()),
        "steps": 120,
        "batch_size": 16,
        "lr": 0.1,
    }
    return Problem(**settings | changes)


def test_the_teacher_is_the_projection_written_out():
    logits, members = torch.tensor([[-1.0, -2.0, 0.5]]), [True, True, False]
    chances, total, marginals = logits[0].sigmoid().tolist(), 0.0, np.zeros(3)
    for outcome in itertools.product((0, 1), repeat=3):
        weight = math.prod(p if on else 1 - p for p, on in zip(chances, outcome, strict=True))
        weight *= 1 if outcome[0] or outcome[1] else math.exp(-STRENGTH)
        total, marginals = total + weight, marginals + weight * np.array(outcome)
    padded = torch.tensor([[members, [False] * 3]])
    assert projected_labels(logits, padded)[0].tolist() == pytest.approx(marginals / total, abs=1e-6)


def test_in_regression_the_teacher_and_the_hints_speak_of_the_wanted_bins():
    bins = {"low": (0.0, 1.0), "middle": (1.0, 2.0), "high": (2.0, 3.0)}
    knowledge = Knowledge(RuleSet([Rule("ends", Between(0, 5), AnyOf("low", "high"))], ["y"], bins))
    records, values = [1.0, 1.0, 1.0, 9.0], torch.tensor([[1.25], [1.75], [0.5], [1.5]])
    assert projected_values(values, knowledge.wanted(records), knowledge.edges)[:, 0].tolist() == [1, 2, 0.5, 1.5]
    assert knowledge.output_concepts(records[2:]).tolist() == [[0, 3], [0, 0]]
    assert knowledge.input_concepts(records[2:]).tolist() == [[1], [0]]


@pytest.mark.parametrize(
    ("name", "learns"),
    [("baseline", False), ("cat", False), ("mapped", False), ("distillation", True), ("ra", True), ("dfdl", True)],
)
def test_only_the_variants_that_make_new_inputs_learn_a_rule_that_no_row_shows(name, learns):
    model = fit(problem(), Variant.guessed(name, problem()), 0, **OPTIONS)
    assert model.global_step == 120 and model.best_score > 0.9
    assert (model.outputs([[-0.5, 3.0], [0.5, 3.0]])[:, 1] > 0).tolist() == [learns] * 2


def test_training_ends_on_the_best_validated_weights():
    scores, seen = iter([0.1, 0.9, 0.5]), []
    task = problem(steps=6, validations=3, score=lambda outputs, batches: seen.append(outputs) or next(scores))
    outputs = fit(task, Variant("baseline"), 0, **OPTIONS).outputs([record for record, _ in task.validation])
    assert torch.allclose(outputs, seen[1], atol=1e-6) and not torch.allclose(outputs, seen[2], atol=1e-3)


@pytest.mark.parametrize("name", ["baseline", "ra", "dfdl"])
def test_every_variant_gets_as_many_tuning_runs(name):
    built = []
    tuned(problem(steps=2, network=lambda hints: built.append(1) or Network(hints)), name, 3, 0, **OPTIONS)
    assert len(built) == 3


def test_with_a_tolerance_a_weight_is_tuned_for_adherence():
    assert tuned(problem(tolerance=0.1), "ra", 2, 0, **OPTIONS).weight == pytest.approx(0.2)
    model = fit(problem(tolerance=0.1, steps=2), Variant("ra", 0.2), 0, **OPTIONS)
    assert training._merit(model, baseline_score=model.best_score + 0.2) == -math.inf


def test_a_comparison_trains_no_baseline_twice_and_finds_what_separate_runs_find():
    built, names = [], ["baseline", "distillation", "ra", "dfdl"]
    task = problem(steps=8, validations=2, network=lambda hints: built.append(1) or Network(hints))

    def examine(model):
        return {"outputs": model.outputs([[0.5, 3.0]]).tolist()}

    rows = compare(lambda _: task, examine, names, [0], 2, **OPTIONS)
    with_rules = sum(row["weight"] > 0 for row in rows)
    assert len(built) == 1 + len(names) + with_rules  # the first trial is shared, and each has a second of its own
    for row, name in zip(rows, names, strict=True):
        assert row["outputs"] == examine(fit(task, tuned(task, name, 2, 0, **OPTIONS), 0, **OPTIONS))["outputs"]


def test_a_search_scores_a_given_baseline_without_training_it_again(monkeypatch):
    task, found, steps = problem(steps=8, validations=2), [], []
    baselines = {training.BASELINE: fit(task, training.BASELINE, 0, **OPTIONS)}
    search = training.search
    monkeypatch.setattr(training, "search", lambda *args, **kwargs: found.append(search(*args, **kwargs)) or found[-1])
    monkeypatch.setattr(training.Learner, "on_train_batch_start", lambda *_: steps.append(1))
    with_given = tuned(task, "dfdl", 2, 0, baselines, **OPTIONS)
    assert len(steps) == 1 + 8
    assert with_given == tuned(task, "dfdl", 2, 0, **OPTIONS)
    assert found[0].baseline.metric == found[1].baseline.metric == baselines[training.BASELINE].best_score


def test_a_fit_shows_its_steps(capsys):
    fit(problem(steps=9), Variant("baseline"), 3, **OPTIONS)
    assert re.search(r"baseline, seed 3 \S+ 9/9", capsys.readouterr().err)
