"""Where hints lose to a fixed weight on TREC's test set: on questions like "what is an atom ?", or on the others?"""

import warnings
from typing import Any

import pandas as pd
import torch

from benchmarks.data import data_folder
from benchmarks.few_labels import Task, corpus
from benchmarks.peers import TEST_SEEDS, this_product, trained
from lightning_dfdl import DFDLWarning
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.tasks import recipe

DEFINITION = r"what (?:is|are|'s) (?:an? |the )?\S+(?: \S+)? \?$"
SETTINGS: dict[str, dict[str, Any]] = {"hints": {"decay": 3e-3}, "fixed weight": {"decay": 3e-3, "weight": 1.0}}


def main() -> None:
    folder, rows = data_folder("trec"), []
    asks = {
        split: pd.read_csv(folder / "trec" / f"{split}.csv")["text"].str.match(DEFINITION)
        for split in ("valid", "test")
    }
    print(f"Definitions are {asks['valid'].mean():.0%} of validation, and {asks['test'].mean():.0%} of the test set.")
    data, defining = corpus(folder, "trec"), torch.tensor(asks["test"].to_numpy())
    fallback = f"'r{data.matches.sum(axis=0).argmax()}':"  # what, explain or describe means a description
    for seed in TEST_SEEDS:
        task = Task.of(data, "sound", seed)
        for name, setting in SETTINGS.items():
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", DFDLWarning)
                net = trained(task, this_product, **setting)
            silenced = any(fallback in str(warning.message) for warning in caught)
            right = 100.0 * (net(data.test[0]).argmax(dim=1) == data.test[1])
            parts = {"all": right, "definitions": right[defining], "others": right[~defining]}
            rows.append(
                {"method": name, "fallback silenced": silenced} | {n: float(x.mean()) for n, x in parts.items()}
            )
    groups = pd.DataFrame(rows).groupby(["method", "fallback silenced"])
    print_table(groups.agg(recipe.spread, digits=1).assign(seeds=groups.size()).reset_index(), "Test accuracy")


if __name__ == "__main__":
    recipe.run(main)
