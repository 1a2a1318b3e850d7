"""G-BERT on NAMCS: trained on 2006 and 2007, validated on 2008, and tested on 2009."""

from dataclasses import replace
from functools import cache, partial
from typing import Annotated

import numpy as np
import typer

from benchmarks.data import data_folder
from benchmarks.ledger import Ledger
from benchmarks.variants import test_once, tuned_once
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.medication.indications import read_indications
from lightning_dfdl.tasks.medication.visits import Omissions, Visit
from lightning_dfdl.tasks.variants import NAMES, summarize
from recipes.medication import Size, Task, load

NARROW = Size(width=64, dropout=0.1, lr=0.0015, epochs=30, pretraining_epochs=2)
FEW, VALIDATED, TRIALS = 2000, 3000, 5
TABLES = (
    ["Jaccard", "F1", "PR-AUC", "swapped Jaccard", "swapped F1", "swapped PR-AUC", "adherence"],
    ["rare PR-AUC", "unseen", "seen 1-4", "seen 5-19", "seen 20+", "no rule", "rare share"],
)


def some(visits: list[Visit], count: int | None) -> list[Visit]:
    return [visits[place] for place in np.random.default_rng(0).permutation(len(visits))[:count]]


def namcs(training_visits: int | None) -> Task:
    folder, omitted = data_folder("namcs", "atc", "indications"), Omissions()
    visits = load(folder / "namcs" / "visits.csv.gz", folder / "atc" / "namcs_drug_to_atc.csv", omitted)
    train, validation, test = (
        [v for v in visits if v.time in years] for years in (("2006", "2007"), ("2008",), ("2009",))
    )
    indications = read_indications(folder / "indications" / "rules_icd9_to_atc3.csv")
    return Task(some(train, training_visits), some(validation, VALIDATED), test, indications, omitted)


def main(part: Annotated[str, typer.Argument(help="few, or all of the training visits.")] = "few") -> None:
    few = recipe.choose("PART", part, ["few", "all"])[0] == "few"
    task, ledger = namcs(FEW if few else None), Ledger(f"medication_{part}")
    size = NARROW if few else replace(NARROW, epochs=8, pretraining_epochs=1, batch_size=128)
    print(task.omitted)
    options = recipe.trainer_options("cpu", 1)
    problem_of = cache(partial(task.problem, size, **options))
    tuning = Ledger("medication_few_tuning")
    tuned_on = problem_of if few else cache(lambda seed: namcs(FEW).problem(NARROW, seed, **options))
    variants = [tuned_once(tuning, tuned_on, name, TRIALS) for name in (NAMES if few else ("baseline", "dfdl"))]
    if not few:  # a rate that was halved against overfitting 2,000 visits would hold the baseline back here
        variants = [replace(variant, lr_factor=1.0) for variant in variants]
    exam = task.exam(task.test)
    for seed in range(3):
        test_once(ledger, problem_of, exam, variants, seed)
    print(*variants, sep="\n")
    for columns in TABLES:
        print_table(
            summarize(ledger.frame(), columns), f"{len(task.train):,} training and {len(task.test):,} test visits"
        )


if __name__ == "__main__":
    recipe.run(main)
