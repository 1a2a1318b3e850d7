"""A table with every kind of column, and sheets about it."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch

from lightning_dfdl import RuleSet, TableModel
from lightning_dfdl._launching import plain_trainer

TWO, THREE, VALUE = ["approve", "decline"], ["approve", "review", "decline"], ["price"]
GRADES = ["low", "mid", "high"]


def table(rows=300, seed=0, labels=TWO):
    rng = np.random.default_rng(seed)
    found = pd.DataFrame(
        {
            "age": rng.integers(16, 80, rows),
            "debt": rng.gamma(2, 20, rows),
            "income": rng.gamma(9, 10, rows),
            "savings": np.where(rng.random(rows) < 0.2, np.nan, rng.gamma(2, 5, rows)),
            "grade": rng.choice([*GRADES, "unrated"], rows),
            "sex": rng.choice(["F", "M"], rows),
            "housing": rng.choice(["own", "rent", None], rows),
            "guarantor": rng.random(rows) < 0.3,
            "opened": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 1500, rows), "D"),
        }
    )
    risk = found["debt"] / 20 - found["income"] / 45 + (found["housing"] == "rent") + (found["sex"] == "M") - 1
    noisy = risk + rng.logistic(size=rows) / 2
    if labels == VALUE:
        return found.assign(y=500_000 + 50_000 * noisy)
    return found.assign(y=np.array(labels)[np.digitize(noisy, [0] if len(labels) == 2 else [-0.7, 0.7])])


def sheet(*lines, labels=TWO, **settings):
    """Each line is ``name;when;then;level;counterfactual``, as far as it goes."""
    rows = ["name;when;then;level;counterfactual", *(line + ";" * (4 - line.count(";")) for line in lines)]
    Path("rules.tsv").write_text("\n".join(rows).replace(";", "\t"))
    return RuleSet.from_file("rules.tsv", labels, regression=labels == VALUE or None, **settings)


def built(*lines, labels=TWO, **options):
    torch.manual_seed(0)
    return TableModel(sheet(*lines, labels=labels), table(labels=labels), target="y", **options)


def scrambled(model, seed, size=0.3):
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        weight.data = size * torch.randn(weight.shape, generator=generator).to(weight.dtype)
    return model


def fitted(model, train, *loaders, epochs=10, **options):
    trainer = plain_trainer(max_epochs=epochs, accelerator="cpu", **options)
    trainer.fit(model, model.loader(train), *loaders)
    return trainer
