"""YouTube spam with the same rules, network, pool, steps and tuning budget, through four ways to use rules.

Snorkel and LTNtorch are no dependencies of the package: ``pip install snorkel LTNtorch``.
"""

import inspect
import re
import time
from functools import partial
from typing import Any

import lightning as L
import ltn
import torch
from snorkel.labeling import LabelingFunction, LFApplier
from snorkel.labeling.model import LabelModel, MajorityLabelVoter
from torch import Tensor
from torch.nn import functional as F

from benchmarks.data import data_folder
from benchmarks.ledger import Ledger
from benchmarks.youtube import GRID, LABELS, OUT, STEPS, BagOfWords, Task, trainer_options, write_rule_file
from lightning_dfdl import DomainFaithfulCallback, Rule, RuleAugmentDataModule, RuleSet, audit
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.rules import Regex
from lightning_dfdl.tasks import recipe

Patterns = list[tuple[str, int]]  # a regular expression, and the label that follows
DRAWN = 40  # pool comments a step, as many as there are labelled ones
OPTIMIZERS = [{"decay": decay, "dropout": dropout} for decay in (1e-3, 1e-2) for dropout in (0.0, 0.3)]
WITH_RULES = [{"alpha": alpha, **optimizer} for alpha in (0.2, 0.5, 0.8) for optimizer in OPTIMIZERS]
WITHOUT = [{"alpha": 0.0, **optimizer} for optimizer in (*GRID, {"lr": 0.03}, {"lr": 0.03, "dropout": 0.3})]


def bags(task: Task, texts: list[str]) -> Tensor:
    return task.collate([(text, 0) for text in texts])[0]


def no_rules(task: Task, patterns: Patterns, alpha: float, **optimizer: float) -> BagOfWords:
    model = BagOfWords(len(task.vocabulary), **optimizer)
    L.Trainer(**trainer_options(STEPS)).fit(model, task.loader(task.labelled), task.loader(task.validation))
    return model


def this_product(task: Task, patterns: Patterns, alpha: float, terms: Any, **optimizer: float) -> BagOfWords:
    rules = RuleSet([Rule(text, Regex(text), LABELS[label], applies_to="all") for text, label in patterns], LABELS)
    model, train, val = BagOfWords(len(task.vocabulary), **optimizer), task.loader(task.labelled), task.validation
    data = RuleAugmentDataModule(train, rules, val=task.loader(val), unlabelled=task.pool, seed=torch.initial_seed())
    callback = DomainFaithfulCallback(rules, alpha, **terms)
    L.Trainer(callbacks=[callback], **trainer_options(STEPS)).fit(model, datamodule=data)
    return model


def voting_rules(task: Task, patterns: Patterns, alpha: float, **optimizer: float) -> BagOfWords:
    def lead(text: str) -> int:
        return sum(2 * label - 1 for pattern, label in patterns if re.search(pattern, text))

    votes = {"ham": lambda text: lead(text) < 0, "spam": lambda text: lead(text) > 0}
    rules = RuleSet([Rule(f"most say {name}", when, name, applies_to="all") for name, when in votes.items()], LABELS)
    model, train, val = BagOfWords(len(task.vocabulary), **optimizer), task.loader(task.labelled), task.validation
    data = RuleAugmentDataModule(train, rules, val=task.loader(val), unlabelled=task.pool, seed=torch.initial_seed())
    callback = DomainFaithfulCallback(rules, alpha, beta=0.0, on="output")
    L.Trainer(callbacks=[callback], **trainer_options(STEPS)).fit(model, datamodule=data)
    return model


def by_hand(task: Task, patterns: Patterns, alpha: float, **optimizer: float) -> BagOfWords:
    pairs = [(text, label) for pattern, label in patterns for text in task.pool if re.search(pattern, text)]
    pool, wanted = task.collate(pairs)

    class Guided(BagOfWords):
        def training_step(self, batch: Any, batch_idx: int) -> Tensor:
            rows = torch.randint(len(pool), (DRAWN,))
            rule_loss = F.cross_entropy(self(pool[rows]), wanted[rows])
            return (1 - alpha) * super().training_step(batch, batch_idx) + alpha * rule_loss

    model = Guided(len(task.vocabulary), **optimizer)
    L.Trainer(**trainer_options(STEPS)).fit(model, task.loader(task.labelled), task.loader(task.validation))
    return model


def snorkel(task: Task, patterns: Patterns, alpha: float, majority: bool, **optimizer: float) -> BagOfWords:
    def vote(text: str, pattern: str, label: int) -> int:
        return label if re.search(pattern, text) else -1

    functions = [LabelingFunction(text, partial(vote, pattern=text, label=label)) for text, label in patterns]
    votes = LFApplier(functions).apply(task.pool, progress_bar=False)
    label_model = MajorityLabelVoter() if majority else LabelModel(2, verbose=False)
    if not majority:
        label_model.fit(votes, n_epochs=500, seed=torch.initial_seed(), progress_bar=False)
    covered = (votes != -1).any(axis=1)
    pool, wanted = bags(task, task.pool)[covered], torch.tensor(label_model.predict_proba(votes)[covered]).float()

    class Guided(BagOfWords):
        def training_step(self, batch: Any, batch_idx: int) -> Tensor:
            rows = torch.randint(len(pool), (DRAWN,))
            weak_loss = F.cross_entropy(self(pool[rows]), wanted[rows])
            return (1 - alpha) * super().training_step(batch, batch_idx) + alpha * weak_loss

    model = Guided(len(task.vocabulary), **optimizer)
    L.Trainer(**trainer_options(STEPS)).fit(model, task.loader(task.labelled), task.loader(task.validation))
    return model


def ltntorch(task: Task, patterns: Patterns, alpha: float, **optimizer: float) -> BagOfWords:
    pools = [bags(task, [text for text in task.pool if re.search(pattern, text)]) for pattern, _ in patterns]
    forall, satisfaction = ltn.Quantifier(ltn.fuzzy_ops.AggregPMeanError(p=2), "f"), ltn.fuzzy_ops.SatAgg()

    class Guided(BagOfWords):
        def training_step(self, batch: Any, batch_idx: int) -> Tensor:
            axioms = []
            for pool, (_, label) in zip(pools, patterns, strict=True):
                x = ltn.Variable("x", pool[torch.randint(len(pool), (-(-DRAWN // len(pools)),))])
                axioms.append(forall(x, ltn.Predicate(func=lambda bags, n=label: self(bags).softmax(dim=1)[:, n])(x)))
            rule_loss: Tensor = 1 - satisfaction(*axioms)
            return (1 - alpha) * super().training_step(batch, batch_idx) + alpha * rule_loss

    model = Guided(len(task.vocabulary), **optimizer)
    L.Trainer(**trainer_options(STEPS)).fit(model, task.loader(task.labelled), task.loader(task.validation))
    return model


METHODS: dict[str, partial[BagOfWords]] = {
    "no rules": partial(no_rules),
    "lightning-dfdl": partial(this_product, terms={}),
    "lightning-dfdl, output term alone": partial(this_product, terms={"on": "output", "beta": 0.0}),
    "lightning-dfdl, output term and a vote": partial(voting_rules),
    "by hand": partial(by_hand),
    "Snorkel, label model": partial(snorkel, majority=False),
    "Snorkel, majority vote": partial(snorkel, majority=True),
    "LTNtorch": partial(ltntorch),
}


def run(name: str, task: Task, rules: RuleSet, setting: int, seed: int, *, testing: bool) -> list[dict[str, Any]]:
    patterns = [(rule.when.pattern, LABELS.index(str(rule.then))) for rule in rules]  # type: ignore[attr-defined]
    L.seed_everything(seed, verbose=False)
    start = time.process_time()
    model = METHODS[name](task, patterns, **(WITHOUT if name == "no rules" else WITH_RULES)[setting])
    seconds = time.process_time() - start
    if not testing:
        return [{"validation": task.accuracy(model, task.validation)}]
    found = audit(model, task.loader(task.test), rules)
    return [{"accuracy": found.metrics["accuracy"], "adherence": found.adherence, "seconds": seconds}]


def lines_of(name: str) -> int:
    return sum(bool(line.strip()) for line in inspect.getsource(METHODS[name].func).splitlines()[1:])


def main() -> None:
    folder, tuning, testing = data_folder("youtube"), Ledger("peers_tuning"), Ledger("peers")
    rules = RuleSet.from_file(write_rule_file(folder, OUT / "youtube.csv"), LABELS)
    for seed in (100, 101, 102):
        task = Task.of(folder, seed)
        for name, setting in ((name, setting) for name in METHODS for setting in range(len(WITH_RULES))):
            job = partial(run, name, task, rules, setting, seed, testing=False)
            tuning.once(job, method=name, setting=setting, seed=seed)
    validation = tuning.frame().pivot_table("validation", "setting", "method")
    for seed in range(10):
        task = Task.of(folder, seed)
        for name in METHODS:
            job = partial(run, name, task, rules, int(validation[name].idxmax()), seed, testing=True)
            testing.once(job, method=name, seed=seed)
    frame = testing.frame().set_index(["seed", "method"])
    plain = frame.xs("no rules", level="method")
    frame["gain"] = frame["accuracy"] - plain["accuracy"]
    frame["time ratio"] = frame.pop("seconds") / plain["seconds"]
    table = frame.groupby("method", sort=False).agg(recipe.spread)
    print_table(
        table.assign(lines=table.index.map(lines_of), validation=validation.max()).reset_index(),
        "The fifth video, over 10 seeds",
    )


if __name__ == "__main__":
    recipe.run(main)
