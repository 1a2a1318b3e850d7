"""Training one variant, and tuning it on validation data."""

import math
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import lightning as L
import numpy as np

from lightning_dfdl._launching import cluster_trainer
from lightning_dfdl.auditing import audit
from lightning_dfdl.tasks.progress import StepBar
from lightning_dfdl.tasks.variants.distillation import Student
from lightning_dfdl.tasks.variants.knowledge import Knowledge
from lightning_dfdl.tasks.variants.learner import SCORE, Learner
from lightning_dfdl.tasks.variants.problem import Problem
from lightning_dfdl.training import DomainFaithfulCallback, RuleAugmentDataModule
from lightning_dfdl.tuning import search

NAMES = ("baseline", "cat", "mapped", "distillation", "ra", "ra-wcr", "dfdl")
_WEIGHED = ("distillation", "ra")


@dataclass(frozen=True)
class Variant:
    """A way to use the rules, with its settings.

    Attributes:
        weight: The teacher's share in distillation, ``mix`` in RA, and alpha in RA-WCR and DFDL.
        lr_factor: Scales the task's learning rate.
    """

    name: str
    weight: float = 0.0
    beta: float = 0.0
    lr_factor: float = 1.0

    @classmethod
    def guessed(cls, name: str, problem: Problem) -> "Variant":
        """Return a variant with its settings before any tuning."""
        settings = {"distillation": (0.5, 0.0), "ra": (0.2, 0.0), "ra-wcr": (0.2, 0.5)}
        return cls(name, *(settings | {"dfdl": (problem.alpha, problem.beta)}).get(name, (0.0, 0.0)))


BASELINE = Variant("baseline")
Baselines = dict[Variant, Learner]  # the models without rules that one problem and seed have trained, by their rate


class _Trained(Learner):
    """A finished model in the place of a new one: it stops after one step at a rate of 0, and is validated."""

    def __init__(self, problem: Problem, finished: Learner) -> None:
        super().__init__(replace(problem, lr=0.0))
        self.load_state_dict(finished.state_dict())

    def on_train_batch_end(self, *_: Any) -> None:
        self.trainer.should_stop = True


def _model(problem: Problem, variant: Variant, seed: int) -> Learner:
    if variant.name == "cat":
        return Learner(problem, Knowledge(problem.rules).input_concepts)
    if variant.name == "mapped":
        return Learner(problem, Knowledge(problem.rules).output_concepts)
    if variant.name == "distillation" and variant.weight:
        return Student(problem, variant.weight, seed)
    return Learner(problem)


def fit(problem: Problem, variant: Variant, seed: int, **options: Any) -> Learner:
    """Return a trained model, on the device that trained it. ``options`` go to the Trainer."""
    L.seed_everything(seed, verbose=False)
    name, problem = variant.name, replace(problem, lr=problem.lr * variant.lr_factor)
    model, data, callbacks = _model(problem, variant, seed), None, []
    if name == "ra" and variant.weight:
        data = RuleAugmentDataModule(model, problem.rules, mix=variant.weight, seed=seed)
    elif name in ("ra-wcr", "dfdl"):
        data = RuleAugmentDataModule(model, problem.rules, seed=seed)
        on: Literal["head", "both"] = "head" if name == "ra-wcr" else "both"
        callbacks = [DomainFaithfulCallback(problem.rules, variant.weight, variant.beta, on=on)]
    trainer = cluster_trainer(callbacks=[*callbacks, StepBar(f"{name}, seed {seed}")], **problem.schedule() | options)
    trainer.fit(model, datamodule=data)
    return model.to(trainer.strategy.root_device)


def fit_or_reuse(problem: Problem, variant: Variant, seed: int, baselines: Baselines, **options: Any) -> Learner:
    """``fit``, except that a model without rules is trained only if ``baselines`` lacks it, and is then added."""
    if variant.name not in ("baseline", "dfdl", *_WEIGHED) or variant.weight:
        return fit(problem, variant, seed, **options)
    if (plain := replace(BASELINE, lr_factor=variant.lr_factor)) not in baselines:
        baselines[plain] = fit(problem, plain, seed, **options)
    return baselines[plain].to(baselines[plain].trainer.strategy.root_device)


def tuned(
    problem: Problem, name: str, trials: int, seed: int, baselines: Baselines | None = None, **options: Any
) -> Variant:
    """Return a variant with the best settings of so many runs on validation data.

    DFDL searches alpha and beta. Distillation and RA try their weight, and 0 as the search does. The others have no
    setting of their own, or keep the published one, and spend their runs on the learning rate.
    """
    guess, baselines = Variant.guessed(name, problem), {} if baselines is None else baselines
    run: Any = partial(fit_or_reuse, problem, seed=seed, baselines=baselines, **options)
    if trials < 2:
        return guess
    if name == "dfdl":
        trained = [_Trained(problem, baselines[BASELINE])] if BASELINE in baselines else []

        def new_model() -> Learner:
            baselines.setdefault(BASELINE, model := trained.pop() if trained else Learner(problem))
            return model  # the search's first trial has no rules

        with tempfile.TemporaryDirectory() as scratch:
            best = search(
                new_model,
                RuleAugmentDataModule(None, problem.rules, seed=seed),
                problem.rules,
                monitor=SCORE,
                n_trials=trials,
                trainer_kwargs={**problem.schedule(), "callbacks": [StepBar("dfdl, searching")], **options},
                guess={"alpha": guess.weight, "beta": guess.beta},
                goal="metric" if problem.tolerance is None else "adherence",
                tolerance=problem.tolerance,
                seeds=[seed],
                seed=seed,
                directory=scratch,
                drop_rules=False,  # every variant gets the same rules
            )
        return replace(guess, weight=best.alpha, beta=best.beta)
    factors = [2.0 ** (math.ceil(trial / 2) * (1 if trial % 2 else -1)) for trial in range(trials)]  # 1, 2, 1/2, 4...
    if name not in _WEIGHED:
        return max((replace(guess, lr_factor=factor) for factor in factors), key=lambda one: run(one).cpu().best_score)
    odds = [0.0, *(guess.weight / (1 - guess.weight) * factor**2 for factor in factors[:-1])]
    tried = [replace(guess, weight=odd / (1 + odd)) for odd in odds]
    return max(tried, key=lambda variant: _merit(run(variant), baselines[BASELINE].best_score))


def _merit(model: Learner, baseline_score: float) -> float:
    """Judge a run as ``search`` would."""
    if (problem := model.problem).tolerance is None:
        return model.best_score
    if model.best_score < baseline_score - problem.tolerance:
        return -math.inf
    found = audit(model, model.val_dataloader(), problem.rules, forward=Learner.__call__)
    return float(np.nanmean([found.adherence, found.counterfactual_adherence]))
