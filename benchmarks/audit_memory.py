"""The memory and time of an audit of 100,000 rows and 1,000 labels: ``python -m benchmarks.audit_memory``.

Each task runs in a process of its own. "added" is the peak of resident memory less what the loaded libraries, the model
and the data took before the audit began.
"""

import multiprocessing
import resource
import sys
import time
from typing import Any

import pandas as pd
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_dfdl import Never, Rule, RuleSet, audit
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.rules import Between, SetField

ROWS, LABELS, FIELDS, RULES = 100_000, 1_000, 16, 10


class Rows(Dataset[Any]):
    """Random rows. A multi-label target is built when it is asked for."""

    def __init__(self, multilabel: bool) -> None:
        self.x, self.y, self.multilabel = torch.randn(ROWS, FIELDS), torch.randint(LABELS, (ROWS,)), multilabel

    def __len__(self) -> int:
        return ROWS

    def __getitem__(self, row: int) -> Any:
        return self.x[row], (torch.arange(LABELS) == self.y[row]).float() if self.multilabel else self.y[row]


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def measure(multilabel: bool) -> dict[str, Any]:
    torch.manual_seed(0)
    rules = RuleSet(
        [Rule(f"rule {n}", Between(low=0, field=n), Never(f"l{n}"), SetField(n, 2.0)) for n in range(RULES)],
        [f"l{n}" for n in range(LABELS)],
        multilabel=multilabel,
    )
    model, loader = torch.nn.Linear(FIELDS, LABELS), DataLoader(Rows(multilabel), 256)
    before, began = peak_megabytes(), time.process_time()
    assert audit(model, loader, rules).rows == ROWS
    return {
        "task": "multi-label" if multilabel else "single-label",
        "MB before": before,
        "MB added": peak_megabytes() - before,
        "CPU seconds": time.process_time() - began,
    }


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        print_table(pd.DataFrame(pool.map(measure, [False, True], chunksize=1)))
