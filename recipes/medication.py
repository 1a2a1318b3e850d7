"""Recommend drug classes with G-BERT and a table of indications. Research software, and no medical advice."""

import math
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import lightning as L
import typer

from lightning_dfdl import RuleSet
from lightning_dfdl.errors import SetupError
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.medication import gbert, scoring
from lightning_dfdl.tasks.medication.indications import Indications, read_indications, rules_of
from lightning_dfdl.tasks.medication.made_up import made_up
from lightning_dfdl.tasks.medication.mimic import read_mimic
from lightning_dfdl.tasks.medication.plain import read_visits
from lightning_dfdl.tasks.medication.visits import DrugMap, Omissions, Visit, as_samples, cleaned, split_by_patient
from lightning_dfdl.tasks.variants import NAMES, Problem, compare, conclude

WHERE = """This recipe needs --data and --rules. --quick runs on a made-up sample instead.
  --data      a folder with MIMIC-III's ADMISSIONS, PATIENTS, DIAGNOSES_ICD and PRESCRIPTIONS (.csv or .csv.gz), from
              https://physionet.org/content/mimiciii/ or its open demo, https://physionet.org/content/mimiciii-demo/
              or a table with one visit a row: icd9, drugs, and optionally patient, date, age and sex
  --drug-map  a table from drug, ndc or drug_id to atc, unless the drugs are ATC codes already
  --rules     a table of indications: icd9, atc, and optionally weight, sex, min_age and max_age"""
SHOWN = ("PR-AUC", "adherence", "Jaccard", "F1", "swapped PR-AUC", "rare PR-AUC")


@dataclass(frozen=True)
class Size:
    """The published network and its training."""

    width: int = 300
    dropout: float = 0.4
    lr: float = 5e-4
    epochs: int = 30
    pretraining_epochs: int = 10
    batch_size: int = 64


@dataclass
class Task:
    """The rules and the model's vocabulary come from the training visits and the indications alone."""

    train: list[Visit]
    validation: list[Visit]
    test: list[Visit]
    indications: Indications
    omitted: Omissions
    exact: bool = False

    def __post_init__(self) -> None:
        self.labels = sorted({drug for visit in (*self.train, *self.validation, *self.test) for drug in visit.drugs})
        self.known = [code for visit in self.train for code in visit.diagnoses]
        self.codes, seen = [*self.known, *(group.diagnosis for group in self.indications)], set(self.known)
        self.rules: RuleSet = rules_of(self.indications, self.labels, self.codes, self.omitted, exact=self.exact)
        for code in (code for visit in self.test for code in visit.diagnoses if code not in seen):
            self.omitted.add("test diagnoses are not in training, and are read as their nearest known ancestor", code)

    def exam(self, visits: list[Visit]) -> scoring.Exam:
        return scoring.Exam(as_samples(visits, self.labels), self.known, self.indications, self.rules)

    def problem(self, size: Size, seed: int, **options: Any) -> Problem:
        """Pre-train one encoder, from which every variant starts."""
        L.seed_everything(seed, verbose=False)
        vocabulary = gbert.Vocabulary.of(
            self.codes, self.labels, personal=any(group.personal for group in self.indications)
        )
        encoder = gbert.VisitEncoder(vocabulary, size.width, size.dropout)
        epoch = math.ceil(len(self.train) / (size.batch_size * options.get("devices", 1)))
        gbert.pretrain(encoder, self.train, size.pretraining_epochs * epoch, size.batch_size, size.lr, **options)
        return Problem(
            rules=self.rules,
            train=as_samples(self.train, self.labels),
            validation=as_samples(self.validation, self.labels),
            encode=vocabulary.encode,
            network=partial(gbert.GBert, encoder),
            score=scoring.validation_score,
            steps=size.epochs * epoch,
            batch_size=size.batch_size,
            lr=size.lr,
            validations=min(size.epochs, 10),
            alpha=0.7,
            beta=0.0,
        )


def load(data: Path, drug_map: Path | None, omitted: Omissions) -> list[Visit]:
    """Read MIMIC-III's folder, or a plain table."""
    drugs = None if drug_map is None else DrugMap.read(drug_map)
    if not data.is_dir():
        return cleaned(read_visits(data, drugs_are_names=drugs is not None and drugs.key == "drug"), drugs, omitted)
    if drugs is None or drugs.key == "drug_id":
        raise SetupError("MIMIC-III has no ATC codes. Give --drug-map, a table with the columns atc and drug or ndc.")
    return cleaned(read_mimic(data, drugs.key, omitted), drugs, omitted)


def main(
    data: Annotated[Path | None, typer.Option(help="MIMIC-III's folder, or a table of visits.")] = None,
    rules: Annotated[Path | None, typer.Option(help="A table of indications, from ICD-9 to ATC.")] = None,
    drug_map: Annotated[Path | None, typer.Option(help="A table from the data's drugs to ATC.")] = None,
    exact: Annotated[bool, typer.Option("--exact", help="Keep only each rule's likeliest class.")] = False,
    variants: Annotated[str, typer.Option(help=f"Any of {', '.join(NAMES)}.")] = "baseline,dfdl",
    width: Annotated[int, typer.Option(help="G-BERT's width, a multiple of 4.", min=4)] = Size.width,
    dropout: Annotated[float, typer.Option(min=0, max=0.9)] = Size.dropout,
    lr: Annotated[float, typer.Option(help="The peak learning rate.", min=0)] = Size.lr,
    epochs: Annotated[int, typer.Option(min=1)] = Size.epochs,
    pretraining_epochs: Annotated[int, typer.Option(min=0)] = Size.pretraining_epochs,
    search: recipe.Search = 0,
    seeds: recipe.Seeds = 1,
    out: recipe.Out = Path("runs/medication"),
    seed: recipe.Seed = 0,
    accelerator: recipe.Accelerator = "auto",
    devices: recipe.Devices = 1,
    quick: recipe.Quick = False,
) -> None:
    """Train G-BERT with and without the rules, and score it on held-out patients."""
    names, omitted = recipe.choose("--variants", variants, NAMES), Omissions()
    options = recipe.trainer_options(accelerator, devices, spare_parameters=True)
    size = Size(16, 0.1, 0.01, 6, 1) if quick else Size(width, dropout, lr, epochs, pretraining_epochs)
    if data is not None and rules is not None:
        recipe.prepare(out)
        indications, visits = read_indications(rules), load(data, drug_map, omitted)
    elif quick and data is None and rules is None:
        visits, indications = made_up(seed)
    else:
        raise SetupError(WHERE)
    task = Task(*split_by_patient(visits, seed), indications, omitted, exact)
    recipe.say(omitted)
    problem_of = partial(task.problem, size, **options)
    rows = compare(problem_of, task.exam(task.test), names, range(seed, seed + seeds), search, **options)
    title = f"{len(task.test):,} test visits of {data or 'a made-up sample'}{', quick run' * quick}. No medical advice."
    conclude(out, title, rows, SHOWN, asdict(size) | {"seed": seed, "exact": exact, "left out": omitted.totals()})


if __name__ == "__main__":
    recipe.run(main)
