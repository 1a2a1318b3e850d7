"""YouTube spam with 40 labels and the rest as an unlabelled pool: check, audit, train and report."""

import csv
import re
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.data import data_folder
from benchmarks.ledger import Ledger
from lightning_dfdl import DomainFaithfulCallback, RuleAugmentDataModule, RuleSet, audit
from lightning_dfdl.auditing import coverage
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.recipe import spread

LABELS, LABELLED, VALIDATION = ["ham", "spam"], 40, 200
OUT = Path("runs/benchmarks")
SIDES: dict[str, dict[str, Any]] = {
    "plain": {"alpha": 0.0},
    "rules": {"alpha": 0.2},
    "headless": {"alpha": 0.2, "on": "output", "beta": 0.0},
}
Comments = list[tuple[str, int]]


def comments(folder: Path, split: str) -> Comments:
    """Return (text, label) of the first four videos, or for ``test`` of the fifth."""
    files = sorted((folder / "youtube").glob("Youtube0*.csv"))
    frame = pd.concat(
        pd.read_csv(file, keep_default_na=False) for file in (files[4:] if split == "test" else files[:4])
    )
    return list(zip(frame["text"], frame["label"].tolist(), strict=True))


def write_rule_file(folder: Path, path: Path, flipped: frozenset[int] = frozenset()) -> Path:
    """Restate the data's label and regex pairs as a rule file, with some of the labels turned round."""
    stated = pd.read_csv(folder / "youtube" / "rules.tsv", sep="\t", quoting=csv.QUOTE_NONE)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["name", "match", "value", "then", "applies_to", "source"])
        for number, (label, pattern) in enumerate(stated.itertuples(index=False)):
            then = LABELS[LABELS.index(label) ^ (number in flipped)]
            name = "four words or fewer" if pattern.startswith("^") else pattern
            writer.writerow([name, "regex", f"(?i){pattern}", then, "all", "Snorkel's spam tutorial"])
    return path


@lru_cache(maxsize=4096)
def words_of(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", text.lower()))


@dataclass
class Task:
    """One seed's split: 40 labelled comments, 200 for validation, and the rest without their labels."""

    labelled: Comments
    validation: Comments
    pool: list[str]
    test: Comments
    vocabulary: dict[str, int]

    @classmethod
    def of(cls, folder: Path, seed: int, validation: int = VALIDATION) -> "Task":
        train = comments(folder, "train")
        rows = [train[place] for place in np.random.default_rng(seed).permutation(len(train))]
        counts = pd.Series([word for text, _ in train for word in words_of(text)]).value_counts()
        vocabulary = {word: place for place, word in enumerate(sorted(counts.index[counts >= 3]))}
        pool = [text for text, _ in rows[LABELLED + validation :]]
        return cls(rows[:LABELLED], rows[LABELLED : LABELLED + validation], pool, comments(folder, "test"), vocabulary)

    def collate(self, samples: Comments) -> tuple[Tensor, Tensor]:
        bags = np.zeros((len(samples), len(self.vocabulary)), dtype=np.float32)
        for bag, (text, _) in zip(bags, samples, strict=True):
            bag[[self.vocabulary[word] for word in words_of(text) if word in self.vocabulary]] = 1
        return torch.from_numpy(bags), torch.tensor([label for _, label in samples])

    def loader(self, rows: Any, *, shuffle: bool = False) -> DataLoader[Any]:
        return DataLoader(rows, len(rows), shuffle=shuffle, collate_fn=self.collate)

    def data(self, rules: RuleSet, seed: int) -> RuleAugmentDataModule:
        train, val = self.loader(self.labelled), self.loader(self.validation)
        return RuleAugmentDataModule(train, rules, val=val, unlabelled=self.pool, seed=seed)

    def accuracy(self, model: nn.Module, rows: Comments) -> float:
        bags, labels = self.collate(rows)
        return float((model.eval()(bags).argmax(dim=1) == labels).float().mean())


class BagOfWords(L.LightningModule):
    def __init__(self, words: int, lr: float = 0.01, decay: float = 1e-3, dropout: float = 0.0) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(words, 32), nn.ReLU(), nn.Linear(32, 2))

    def forward(self, bags: Tensor) -> Any:
        return self.net(nn.functional.dropout(bags, self.hparams["dropout"], self.training))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.log("val_acc", (self(batch[0]).argmax(dim=1) == batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.hparams["lr"], weight_decay=self.hparams["decay"], fused=True)


def trainer_options(steps: int) -> dict[str, Any]:
    """An epoch is one step on all 40 labels. Validation runs once, at the end."""
    schedule = {"max_epochs": steps, "check_val_every_n_epoch": steps, "num_sanity_val_steps": 0}
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,
    }
    return {"accelerator": "cpu", **schedule, **quiet}


def trained(task: Task, rules: RuleSet, seed: int, side: str, steps: int, **optimizer: float) -> BagOfWords:
    L.seed_everything(seed, verbose=False)
    model = BagOfWords(len(task.vocabulary), **optimizer)
    L.Trainer(callbacks=[DomainFaithfulCallback(rules, **SIDES[side])], **trainer_options(steps)).fit(
        model, datamodule=task.data(rules, seed)
    )
    return model


GRID = [{"lr": lr, "decay": decay} for lr in (0.003, 0.01) for decay in (1e-4, 1e-3, 1e-2)]
GRID += [{"lr": 0.01, "decay": decay, "dropout": dropout} for decay in (1e-3, 1e-2) for dropout in (0.3, 0.6)]
STEPS = 80


def tuning_run(task: Task, rules: RuleSet, seed: int, side: str, setting: int) -> list[dict[str, Any]]:
    return [{"validation": task.accuracy(trained(task, rules, seed, side, STEPS, **GRID[setting]), task.validation)}]


def test_run(task: Task, rules: RuleSet, seed: int, side: str, setting: int) -> list[dict[str, Any]]:
    result = audit(trained(task, rules, seed, side, STEPS, **GRID[setting]), task.loader(task.test), rules)
    result.save(OUT / f"youtube-{side}-seed{seed}.json")
    return [{"accuracy": result.metrics["accuracy"], "adherence": result.adherence}]


def main() -> None:
    folder = data_folder("youtube")
    rules = RuleSet.from_file(write_rule_file(folder, OUT / "youtube.csv"), LABELS)
    print_table(coverage(rules, *zip(*comments(folder, "train"), strict=True)), "The rules on the first four videos")
    tuning, testing = Ledger("youtube_sides_tuning"), Ledger("youtube_sides")
    for seed in (100, 101, 102):
        task = Task.of(folder, seed)
        for side, setting in product(SIDES, range(len(GRID))):
            tuning.once(partial(tuning_run, task, rules, seed, side, setting), seed=seed, side=side, setting=setting)
    best = tuning.frame().pivot_table("validation", "setting", "side").idxmax()
    for seed in range(10):
        task = Task.of(folder, seed)
        for side in SIDES:
            setting = int(best[side])
            testing.once(partial(test_run, task, rules, seed, side, setting), seed=seed, side=side, setting=setting)
    frame = testing.frame()
    frame = frame[frame["setting"] == frame["side"].map(best)]
    table = frame.groupby("side")[["accuracy", "adherence"]].agg(spread).reset_index()
    print_table(
        table.assign(settings=[str(GRID[best[side]]) for side in table["side"]]), "The fifth video, over 10 seeds"
    )
    paired = frame.pivot_table("accuracy", "seed", "side")
    for side, other in (("rules", "plain"), ("headless", "rules")):
        print(f"Points of {side} over {other}: {spread(100 * (paired[side] - paired[other]), 1)}")


if __name__ == "__main__":
    recipe.run(main)
