"""Tuning and testing variants through a ledger, so that a long comparison resumes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from benchmarks.ledger import Ledger
from benchmarks.predicate_exchange import with_samples
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.variants import Learner, Problem, Variant, fit, result_of, tuned
from lightning_dfdl.tasks.variants.comparison import Row
from lightning_dfdl.tasks.variants.training import BASELINE, Baselines, fit_or_reuse

TUNING_SEED = 100
SHARES = (0.0, 0.2, 0.5, 1 / 17, 0.8)  # of sampled rows in predicate exchange: the values that RA tries for its mix


def trained(problem: Problem, variant: Variant, seed: int, baselines: Baselines) -> Learner:
    """Train one of the recipes' variants, or predicate exchange."""
    options = recipe.trainer_options("cpu", 1)
    if variant.name == "exchange" and variant.weight:
        return fit(with_samples(problem, variant.weight, seed), variant, seed, **options)
    return fit_or_reuse(problem, BASELINE if variant.name == "exchange" else variant, seed, baselines, **options)


def tuned_once(
    ledger: Ledger, problem_of: Callable[[int], Problem], names: Sequence[str], trials: int, baselines: Baselines
) -> list[Variant]:
    """Return each variant's settings, tuned with a seed that no test run uses."""

    def job(name: str) -> list[Row]:
        problem = problem_of(TUNING_SEED)
        if name != "exchange":
            return [asdict(tuned(problem, name, trials, TUNING_SEED, baselines, **recipe.trainer_options("cpu", 1)))]
        tried = [Variant(name, share) for share in SHARES[:trials]]
        scores = {variant: trained(problem, variant, TUNING_SEED, baselines).best_score for variant in tried}
        print("Validation scores by share:", {round(one.weight, 2): round(score, 4) for one, score in scores.items()})
        return [asdict(max(scores, key=scores.__getitem__))]

    order = sorted(names, key=lambda name: name != "dfdl")  # its search goes first, and leaves a baseline
    found = {name: Variant(**ledger.once(partial(job, name), of=name)[0]) for name in order}
    return [found[name] for name in names]


def test_once(
    ledger: Ledger,
    problem_of: Callable[[int], Problem],
    examine: Callable[[Learner], Mapping[str, Any]],
    variants: Iterable[Variant],
    seed: int,
) -> None:
    """Train and test each variant with this seed."""
    baselines: Baselines = {}

    def job(variant: Variant) -> list[Row]:
        return [result_of(variant, seed, examine(trained(problem_of(seed), variant, seed, baselines)))]

    for variant in variants:
        ledger.once(partial(job, variant), variant=variant.name, seed=seed)
