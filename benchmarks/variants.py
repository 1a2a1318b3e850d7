"""Tuning and testing variants through a ledger, so that a long comparison resumes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

from benchmarks.ledger import Ledger
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.variants import Learner, Problem, Variant, fit, tuned
from lightning_dfdl.tasks.variants.comparison import Row, result_of

TUNING_SEED = 100


def tuned_once(ledger: Ledger, problem_of: Callable[[int], Problem], name: str, trials: int) -> Variant:
    """Return a variant's settings, tuned with a seed that no test run uses."""
    options = recipe.trainer_options("cpu", 1)
    rows = ledger.once(lambda: [asdict(tuned(problem_of(TUNING_SEED), name, trials, TUNING_SEED, **options))], of=name)
    return Variant(**rows[0])


def test_once(
    ledger: Ledger,
    problem_of: Callable[[int], Problem],
    examine: Callable[[Learner], Mapping[str, Any]],
    variants: Iterable[Variant],
    seed: int,
) -> None:
    """Train and test each variant with this seed."""

    def job(variant: Variant) -> list[Row]:
        model = fit(problem_of(seed), variant, seed, **recipe.trainer_options("cpu", 1))
        return [result_of(variant, seed, examine(model))]

    for variant in variants:
        ledger.once(partial(job, variant), variant=variant.name, seed=seed)
