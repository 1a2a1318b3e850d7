"""Indexing time, memory and step time, by the number of rows and of declarative rules. Run it on a quiet machine."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from benchmarks.relay import quartiles, step_times
from benchmarks.step_time import CLASSES, Plain, fit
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


def resident_mb(kind: str) -> float:
    """Return the present (``VmRSS``) or the peak (``VmHWM``) memory of this process, on Linux."""
    return int(Path("/proc/self/status").read_text().split(f"{kind}:")[1].split()[0]) / 1024


def main() -> None:
    torch.set_num_threads(1)
    table: list[dict[str, Any]] = []
    fits = {}
    fit(Plain(nn.Identity(), 16), DataLoader(Visits(32, 1)), steps=1)  # the first fit imports much of torch
    for rows, count in ((100_000, 10), (100_000, 1_000), (1_000_000, 1_000)):
        visits, rules = Visits(rows, count), RuleSet(map(rule, range(count)), range(CLASSES))
        loader = DataLoader(visits, 32, shuffle=True)
        data = RuleAugmentDataModule(loader, rules, records={"train": visits.records})
        module = Plain(nn.Sequential(nn.Linear(16, 32), nn.ReLU()), 32)
        began, before = time.perf_counter(), resident_mb("VmRSS")
        fit(module, data, DomainFaithfulCallback(rules), steps=1)
        seconds, added = time.perf_counter() - began, resident_mb("VmHWM") - before
        table.append({"rows": rows, "rules": count, "to the first step, s": seconds, "peak memory added, MB": added})
        fits[f"{rows} {count}"] = partial(fit, module, data, DomainFaithfulCallback(rules), steps=500)
    times = step_times(fits)
    for row, name in zip(table, times, strict=True):
        row["step, over the first row's"] = quartiles(times[name] / times.iloc[:, 0])
    print_table(pd.DataFrame(table))


if __name__ == "__main__":
    recipe.run(main)
