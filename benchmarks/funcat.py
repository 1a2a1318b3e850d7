"""The guard on FunCat's hierarchies of gene functions: ``python -m benchmarks.funcat``."""

import gzip
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.impute import SimpleImputer
from sklearn.metrics import average_precision_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

from benchmarks.data import data_folder
from lightning_dfdl import Guard
from lightning_dfdl._files import write_text
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.rules import Always, Implies, Rule, RuleSet
from lightning_dfdl.tasks import recipe

PUBLISHED = {"eisen": 0.306, "cellcycle": 0.255}  # C-HMCNN, Giunchiglia and Lukasiewicz (2020)
SETTINGS = (1, 20), (2, 40)  # hidden layers and epochs
BATCH, THRESHOLDS = 64, (0.1, 0.5)
Split = tuple[Any, Any]


def read(name: str, split: str) -> tuple[list[str], Split]:
    """Return the labels, and the features with a (rows, labels) table in which a label implies its ancestors."""
    with gzip.open(data_folder("funcat") / "funcat" / f"{name}_FUN.{split}.arff.gz", "rt") as file:
        header, body = file.read().split("@DATA")
    labels, rows = header.split("hierarchical")[1].strip().split(","), [line.split(",") for line in body.split()]
    features = np.array([[np.nan if cell == "?" else float(cell) for cell in row[:-1]] for row in rows])
    targets = np.array([[f"@{label}/" in f"@{row[-1]}@".replace("@", "/@") for label in labels] for row in rows])
    return labels, (features, targets)


def edges(labels: list[str]) -> list[tuple[int, int]]:
    """Return each (child, parent)."""
    return [(n, labels.index(label.rpartition("/")[0])) for n, label in enumerate(labels) if "/" in label]


def hierarchy(labels: list[str], threshold: float = 0.5, outputs: Any = "logits") -> RuleSet:
    """Return a must for each label that has a parent."""
    rules = [Rule(labels[c], Always(), Implies(labels[c], labels[p]), level="must") for c, p in edges(labels)]
    return RuleSet(rules, labels, multilabel=True, threshold=threshold, outputs=outputs)


def logits_of(train: Split, unseen: Any, depth: int, epochs: int, seed: int) -> Tensor:
    """Train a plain network, and return its logits for some other rows."""
    torch.manual_seed(seed)
    scale = make_pipeline(SimpleImputer(), StandardScaler()).fit(train[0])
    x, y, other = (torch.tensor(a).float() for a in (scale.transform(train[0]), train[1], scale.transform(unseen)))
    last = nn.Linear(500, y.shape[1])
    last.bias.data = y.mean(dim=0).logit(eps=1e-4)
    widths = [x.shape[1], *[500] * (depth - 1)]
    model = nn.Sequential(*(nn.Sequential(nn.Linear(n, 500), nn.ReLU(), nn.Dropout(0.7)) for n in widths), last)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, epochs * -(-len(x) // BATCH))
    for rows in (rows for _ in range(epochs) for rows in torch.randperm(len(x)).split(BATCH)):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(x[rows]), y[rows]).backward()
        optimizer.step()
        schedule.step()
    logits: Tensor = model.eval()(other).detach()
    return logits


def area(targets: Any, logits: Tensor) -> float:
    """Return the area under the micro-averaged precision-recall curve."""
    return float(average_precision_score(targets, logits, average="micro"))


def main(seeds: int = 3, out: Path = Path("runs/funcat")) -> None:
    """Choose the network on the validation file, train on both files as C-HMCNN does, and score the test file."""
    results = []
    for name, published in PUBLISHED.items():
        (labels, train), (_, valid), (_, test) = (read(name, split) for split in ("train", "valid", "test"))
        tried = {own: area(valid[1], logits_of(train, valid[0], *own, 0)) for own in SETTINGS}
        print(f"{name}: {len(labels)} labels, C-HMCNN {published}, validation by layers and epochs {tried}", flush=True)
        both = np.vstack([train[0], valid[0]]), np.vstack([train[1], valid[1]])
        children, parents = np.array(edges(labels)).T
        for seed in range(seeds):
            plain = logits_of(both, test[0], *max(tried, key=tried.__getitem__), seed)
            for cut in THRESHOLDS:
                for way, logits in (("plain", plain), ("guarded", Guard(hierarchy(labels, cut)).apply(plain).scores)):
                    on = logits.double().sigmoid().numpy() > cut
                    incoherent = (on[:, children] & ~on[:, parents]).any(axis=1).mean()
                    results.append((name, cut, way, seed, area(test[1], logits), incoherent))
            frame = pd.DataFrame(results, columns=["data", "threshold", "network", "seed", "area", "incoherent rows"])
            write_text(out / "results.csv", frame.to_csv(index=False))
    summary = frame.drop(columns="seed").groupby(["data", "threshold", "network"], sort=False)
    print_table(summary.agg(lambda values: recipe.spread(values, 4)).reset_index(), f"{seeds} seeds")


if __name__ == "__main__":
    recipe.run(main)
