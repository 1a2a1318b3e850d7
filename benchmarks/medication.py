"""G-BERT on NAMCS: trained on 2006 and 2007, validated on 2008, and tested on 2009."""

from collections.abc import Callable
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
from lightning_dfdl.tasks.medication.gbert import Vocabulary
from lightning_dfdl.tasks.medication.indications import read_indications, rules_of
from lightning_dfdl.tasks.medication.scoring import Exam
from lightning_dfdl.tasks.medication.visits import Omissions, Visit, as_samples
from lightning_dfdl.tasks.variants import NAMES, Problem, summarize
from recipes.medication import Size, load, pretrained

NARROW = Size(width=64, dropout=0.1, lr=0.0015, epochs=30, pretraining_epochs=2)
FEW, VALIDATED, TRIALS = 2000, 3000, 5
VARIANTS, BOTH = (*NAMES[:3], "exchange", *NAMES[3:]), ("baseline", "dfdl")
TABLES = (
    ["Jaccard", "F1", "PR-AUC", "swapped Jaccard", "swapped F1", "swapped PR-AUC", "adherence"],
    ["rare PR-AUC", "unseen", "seen 1-4", "seen 5-19", "seen 20+", "no rule", "rare share"],
)


def some(visits: list[Visit], count: int | None) -> list[Visit]:
    return [visits[place] for place in np.random.default_rng(0).permutation(len(visits))[:count]]


def namcs(training_visits: int | None, size: Size) -> tuple[Callable[[int], Problem], Exam]:
    """Return each seed's problem, and the test."""
    folder, omitted = data_folder("namcs", "atc", "indications"), Omissions()
    visits = load(folder / "namcs" / "visits.csv.gz", folder / "atc" / "namcs_drug_to_atc.csv", omitted)
    train, validation, test = (
        [v for v in visits if v.time in years] for years in (("2006", "2007"), ("2008",), ("2009",))
    )
    train, validation = some(train, training_visits), some(validation, VALIDATED)
    indications = read_indications(folder / "indications" / "rules_icd9_to_atc3.csv")
    labels = sorted({drug for visit in (*train, *validation, *test) for drug in visit.drugs})
    seen = [code for visit in train for code in visit.diagnoses]
    codes = [*seen, *(group.diagnosis for group in indications)]
    rules, options = rules_of(indications, labels, codes, omitted), recipe.trainer_options("cpu", 1)
    print(f"{omitted}\n{len(train):,} training and {len(test):,} test visits")
    problem_of = partial(pretrained, train, validation, rules, Vocabulary.of(codes, labels), size, **options)
    return cache(problem_of), Exam(as_samples(test, labels), seen, indications, rules)


def main(
    part: Annotated[str, typer.Argument(help="few, or all of the training visits.")] = "few",
    variants: Annotated[str, typer.Option(help=f"Only these of {', '.join(VARIANTS)}.")] = "",
) -> None:
    part = recipe.choose("PART", part, ["few", "all"])[0]
    names = recipe.choose("--variants", variants or ",".join(VARIANTS if part == "few" else BOTH), VARIANTS)
    problem_of, exam = namcs(FEW, NARROW)
    chosen = tuned_once(Ledger("medication_few_tuning"), problem_of, names, TRIALS, {})
    if part == "all":  # a rate that was halved against overfitting 2,000 visits would hold the baseline back here
        chosen = [replace(variant, lr_factor=1.0) for variant in chosen]
        problem_of, exam = namcs(None, replace(NARROW, epochs=8, pretraining_epochs=1, batch_size=128))
    ledger = Ledger(f"medication_{part}")
    for seed in range(3):
        test_once(ledger, problem_of, exam, chosen, seed)
    print(*chosen, sep="\n")
    for columns in TABLES:
        print_table(summarize(ledger.frame(), columns))


if __name__ == "__main__":
    recipe.run(main)
