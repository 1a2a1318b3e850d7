"""Indexing time, memory and step time, by the number of rows and of declarative rules. Run it on a quiet machine."""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import lightning as L
import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from benchmarks.step_time import CLASSES, Clock, Plain
from lightning_dfdl import DomainFaithfulCallback, Rule, RuleAugmentDataModule, RuleSet
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.rules import Equals, OneOf, Prefix
from lightning_dfdl.tasks import recipe


class Visits(Dataset[Any]):
    """Each row has three codes, of which about one matches a rule whatever the number of rules."""

    def __init__(self, rows: int, rules: int) -> None:
        names = [f"{category:03d}{digit}" for category in range(rules) for digit in range(2)]
        drawn = np.random.default_rng(0).integers(len(names), size=(rows, 3))
        self.records = [{"codes": [names[a], "V" + names[b], "E" + names[c]]} for a, b, c in drawn.tolist()]
        self._x = torch.randn(64, 16)

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, row: int) -> Any:
        return self._x[row % 64], row % CLASSES


def rule(category: int) -> Rule:
    stem = f"{category:03d}"
    when = [Prefix(stem, "codes"), OneOf([stem + "0", stem + "1"], "codes"), Equals(stem + "0", "codes")][category % 3]
    return Rule(stem, when, str(category % CLASSES))


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(rows: int, rule_count: int) -> dict[str, Any]:
    torch.set_num_threads(1)
    recipe.quiet_lightning()
    visits, rules = Visits(rows, rule_count), RuleSet(map(rule, range(rule_count)), range(CLASSES))
    data = RuleAugmentDataModule(DataLoader(visits, 32, shuffle=True), rules, records={"train": visits.records})
    clock, marks = Clock(), []

    class Marks(L.Callback):
        def on_fit_start(self, *args: Any) -> None:
            marks.append((time.perf_counter(), peak_mb()))

        def on_train_start(self, *args: Any) -> None:
            self.on_fit_start()

    callbacks = [DomainFaithfulCallback(rules), clock, Marks()]
    trainer = L.Trainer(
        max_steps=600, callbacks=callbacks, enable_progress_bar=False, **recipe.trainer_options("cpu", 1)
    )
    trainer.fit(Plain(nn.Sequential(nn.Linear(16, 32), nn.ReLU()), 32), datamodule=data)
    seconds, memory = np.diff(marks, axis=0)[0]
    return {
        "rows": rows,
        "rules": rule_count,
        "indexing, s": seconds,
        "peak memory added, MB": memory,
        "step, ms": clock.median_ms(),
    }


def main() -> None:
    sizes = [(100_000, 10), (100_000, 1_000), (1_000_000, 1_000)]
    table = []
    for size in sizes:  # a process each, so that each has its own peak
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            table.append(pool.submit(measure, *size).result())
    print_table(pd.DataFrame(table))


if __name__ == "__main__":
    recipe.run(main)
