"""Recommend drug classes with G-BERT and a table of indications. Research software, and no medical advice."""

import math
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import lightning as L
import typer

from lightning_dfdl import DomainFaithfulCallback, RuleAugmentDataModule, RuleSet, audit, cluster_trainer
from lightning_dfdl.errors import SetupError
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.medication import gbert, scoring
from lightning_dfdl.tasks.medication.indications import read_indications, rules_of
from lightning_dfdl.tasks.medication.made_up import made_up
from lightning_dfdl.tasks.medication.mimic import read_mimic
from lightning_dfdl.tasks.medication.plain import read_visits
from lightning_dfdl.tasks.medication.visits import DrugMap, Omissions, Visit, as_samples, cleaned, split_by_patient
from lightning_dfdl.tasks.progress import StepBar
from lightning_dfdl.tasks.variants import NAMES, Learner, Problem, Variant, compare, conclude, result_of
from lightning_dfdl.tasks.variants.learner import loader

WHERE = """This recipe needs --data and --rules. --quick runs on a made-up sample instead.
  --data      a folder with MIMIC-III's ADMISSIONS, PATIENTS, DIAGNOSES_ICD and PRESCRIPTIONS (.csv or .csv.gz), from
              https://physionet.org/content/mimiciii/ or its open demo, https://physionet.org/content/mimiciii-demo/
              or a table with one visit a row: icd9, drugs, and optionally patient, date, age and sex
  --drug-map  a table from drug, ndc or drug_id to atc, unless the drugs are ATC codes already
  --rules     a table of indications: icd9, atc, and optionally weight, sex, min_age and max_age"""
SHOWN = ("PR-AUC", "adherence", "Jaccard", "F1", "swapped PR-AUC", "rare PR-AUC")
ALPHA, BETA = 0.7, 0.0


@dataclass(frozen=True)
class Size:
    """The published network and its training."""

    width: int = 300
    dropout: float = 0.4
    lr: float = 5e-4
    epochs: int = 30
    pretraining_epochs: int = 10
    batch_size: int = 64


def load(data: Path, drug_map: Path | None, omitted: Omissions) -> list[Visit]:
    """Read MIMIC-III's folder, or a plain table."""
    drugs = None if drug_map is None else DrugMap.read(drug_map)
    if not data.is_dir():
        return cleaned(read_visits(data, drugs_are_names=drugs is not None and drugs.key == "drug"), drugs, omitted)
    if drugs is None or drugs.key == "drug_id":
        raise SetupError("MIMIC-III has no ATC codes. Give --drug-map, a table with the columns atc and drug or ndc.")
    return cleaned(read_mimic(data, drugs.key, omitted), drugs, omitted)


def pretrained(
    train: list[Visit],
    validation: list[Visit],
    rules: RuleSet,
    vocabulary: gbert.Vocabulary,
    size: Size,
    seed: int,
    **options: Any,
) -> Problem:
    """Pre-train G-BERT's encoder, and return what ``Learner``, an ordinary LightningModule, needs to fine-tune it."""
    L.seed_everything(seed, verbose=False)
    encoder = gbert.VisitEncoder(vocabulary, size.width, size.dropout)
    epoch = math.ceil(len(train) / (size.batch_size * options.get("devices", 1)))
    gbert.pretrain(encoder, train, size.pretraining_epochs * epoch, size.batch_size, size.lr, **options)
    return Problem(
        rules=rules,
        train=as_samples(train, vocabulary.drugs.codes),
        validation=as_samples(validation, vocabulary.drugs.codes),
        encode=vocabulary.encode,
        network=partial(gbert.GBert, encoder),
        score=scoring.validation_score,
        steps=size.epochs * epoch,
        batch_size=size.batch_size,
        lr=size.lr,
        validations=min(size.epochs, 10),
        alpha=ALPHA,
        beta=BETA,
    )


def main(
    data: Annotated[Path | None, typer.Option(help="MIMIC-III's folder, or a table of visits.")] = None,
    table: Annotated[Path | None, typer.Option("--rules", help="A table of indications, from ICD-9 to ATC.")] = None,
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
    """Train G-BERT without and with the rules, and audit both on held-out patients."""
    names, omitted = recipe.choose("--variants", variants, NAMES), Omissions()
    options = recipe.trainer_options(accelerator, devices, spare_parameters=True)
    size = Size(16, 0.1, 0.01, 6, 1) if quick else Size(width, dropout, lr, epochs, pretraining_epochs)

    # 1. The data: visits, split by patient. The labels are drug classes.
    if data is not None and table is not None:
        recipe.prepare(out)
        indications, visits = read_indications(table), load(data, drug_map, omitted)
    elif quick and data is None and table is None:
        visits, indications = made_up(seed)
    else:
        raise SetupError(WHERE)
    train, validation, test = split_by_patient(visits, seed)
    labels = sorted({drug for visit in visits for drug in visit.drugs})
    seen = [code for visit in train for code in visit.diagnoses]
    codes, known = [*seen, *(group.diagnosis for group in indications)], set(seen)
    for code in (code for visit in test for code in visit.diagnoses if code not in known):
        omitted.add("test diagnoses are not in training, and are read as their nearest known ancestor", code)

    # 2. The rules, one for each diagnosis in the table. That for diabetes, ICD-9 250, might be
    #    Rule("250", Prefix("250", "diagnoses"), [{"A10A": 0.25, "A10B": 0.75}, Unchanged()], swap_a_diagnosis).
    rules = rules_of(indications, labels, codes, omitted, exact=exact)
    recipe.say(omitted)

    # 3. The module's network, and how it is scored.
    vocabulary = gbert.Vocabulary.of(codes, labels, personal=any(group.personal for group in indications))
    problem_of = partial(pretrained, train, validation, rules, vocabulary, size, **options)
    tested = as_samples(test, labels)
    exam = scoring.Exam(tested, seen, indications, rules)
    title = f"{len(test):,} test visits of {data or 'a made-up sample'}{', quick run' * quick}. No medical advice."
    settings = asdict(size) | {"seed": seed, "exact": exact, "left out": omitted.totals()}
    if names != ["baseline", "dfdl"] or search or seeds > 1:  # a comparison, in place of the steps below
        rows = compare(problem_of, exam, names, range(seed, seed + seeds), search, **options)
        conclude(out, title, rows, SHOWN, settings)
        return
    problem = problem_of(seed=seed)
    options |= problem.schedule()

    # 4. An ordinary model. cluster_trainer is L.Trainer, safe for several fits in a SLURM job.
    L.seed_everything(seed, verbose=False)
    plain = Learner(problem)
    cluster_trainer(callbacks=[StepBar("without rules")], **options).fit(plain)

    # 5. The same module with the plugin. The data module wraps the module's own loaders.
    L.seed_everything(seed, verbose=False)
    model, callback = Learner(problem), DomainFaithfulCallback(rules, alpha=ALPHA, beta=BETA)
    trainer = cluster_trainer(callbacks=[callback, StepBar("with rules")], **options)
    trainer.fit(model, datamodule=RuleAugmentDataModule(model, rules, seed=seed))
    if not trainer.is_global_zero:
        return

    # 6. The audit of both, rule by rule, and the task's own figures.
    plain, model = (one.to(trainer.strategy.root_device) for one in (plain, model))
    test_loader = loader(tested, size.batch_size, model.collate)
    before = audit(plain, test_loader, rules, forward=Learner.__call__, counterfactuals=50)
    after = audit(model, test_loader, rules, forward=Learner.__call__, counterfactuals=50)
    after.to_html(out / "report.html", before=before, title=title)
    runs = {Variant("baseline"): plain, Variant("dfdl", ALPHA, BETA): model}
    conclude(out, title, [result_of(variant, seed, exam(one)) for variant, one in runs.items()], SHOWN, settings)


if __name__ == "__main__":
    recipe.run(main)
