"""What rules cost with a scikit-learn transformer, and with very many labels. Run it on a quiet machine."""

import time
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.compose import ColumnTransformer
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.relay import median_and_interval, step_times
from benchmarks.step_time import CLASSES, Plain, fit, mlp
from lightning_dfdl import DomainFaithfulCallback, Never, Rule, RuleAugmentDataModule, RuleSet
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.rules import Between, Equals, SetField
from lightning_dfdl.tasks import recipe

BATCH = 32


def with_a_transformer(rows: int = 8192, runs: int = 3) -> list[float]:
    """Return an epoch's time, indexing included, over that of a plain one whose collate function transforms."""
    rng, y = np.random.default_rng(0), torch.randint(CLASSES, (rows,))
    table = pd.DataFrame(rng.normal(size=(rows, 13))).add_prefix("x").assign(home=rng.choice(list("abc"), rows))
    steps = [("numbers", StandardScaler(), list(table)[:-1]), ("kinds", OneHotEncoder(), ["home"])]
    transformer = ColumnTransformer(steps, sparse_threshold=0).fit(table)
    rules = RuleSet(
        [
            Rule("high", Between(low=2, field="x0"), "1", SetField("x0", 3.0)),
            Rule("home", Equals("a", "home"), Never("2"), SetField("home", "a")),
        ],
        range(CLASSES),
    )

    def encoded(numbers: Any) -> Any:
        return torch.tensor(transformer.transform(table.iloc[numbers]), dtype=torch.float32), y[numbers]

    def seconds(*arguments: Any) -> float:
        began = time.process_time()
        fit(Plain(mlp(), 32), *arguments)
        return time.process_time() - began

    numbers: Any = range(rows)
    plain, ours = DataLoader(numbers, BATCH, collate_fn=encoded), DataLoader(TensorDataset(*encoded(numbers)), BATCH)
    seconds(plain)  # the first fit imports much of torch
    wrap = partial(RuleAugmentDataModule, ours, rules, records={"train": table}, encode_batch=transformer)
    return [seconds(wrap(), DomainFaithfulCallback(rules)) / seconds(plain) for _ in range(runs)]


def with_labels(labels: int, plugin: bool, steps: int = 100, **options: Any) -> Any:
    """Return a fit of the tiny MLP, on two rules if ``plugin``."""
    loader = DataLoader(TensorDataset(torch.randn(BATCH * steps, 16), torch.randint(labels, (BATCH * steps,))), BATCH)
    if not plugin:
        return partial(fit, Plain(mlp(), 32, labels), loader)
    listed = [Rule("is", Equals(7, 0), "1", SetField(0, 7)), Rule("is not", Equals(7, 1), Never("2"), SetField(1, 7))]
    rules = RuleSet(listed, range(labels))
    callback = DomainFaithfulCallback(rules, **options)
    return partial(fit, Plain(mlp(), 32, labels), RuleAugmentDataModule(loader, rules), callback)


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    ratios, table = with_a_transformer(), []
    for labels in (3_000, 30_000):
        headless = with_labels(labels, True, on="output", beta=0)
        times = step_times(
            {"plain": with_labels(labels, False), "rules": with_labels(labels, True), "no head": headless}
        )
        figures = {name: median_and_interval(times[name] / times["plain"]) for name in ("rules", "no head")}
        table.append({"labels": labels, **figures})
    print_table(pd.DataFrame(table), "A step over a plain one: median of the pairs (95% interval)")
    print("An epoch with a ColumnTransformer, over a plain one:", np.round(ratios, 2))


if __name__ == "__main__":
    recipe.run(main)
