"""Predicting y from x with the paper's small network, and scoring the result."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from lightning_dfdl.tasks.predicates.geometry import PREDICATES, Floats, Predicate, distance, solvable
from lightning_dfdl.tasks.predicates.grid import Grid
from lightning_dfdl.tasks.variants import Batch, Learner, joined
from lightning_dfdl.training import RuleAdherence

TEST_X = np.linspace(-1, 1, 1001)[:-1] + 0.001


class SmallNetwork(nn.Module):
    """Two hidden layers of 10 ReLUs."""

    def __init__(self, hints: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1 + hints, 10), nn.ReLU(), nn.Linear(10, 10), nn.ReLU(), nn.Linear(10, 1))

    def forward(self, batch: Batch) -> Tensor:
        outputs: Tensor = self.layers(torch.cat([batch[key] for key in ("x", "hints") if key in batch], dim=1))
        return outputs


def encode(records: list[float]) -> Batch:
    """Return the batch of some x."""
    return {"x": torch.tensor(records, dtype=torch.float32)[:, None]}


def as_samples(points: Floats) -> list[tuple[float, list[float]]]:
    """Return (x, y) points as ``(record, target)`` pairs."""
    return [(x, [y]) for x, y in points.tolist()]


def rmse(predicate: Predicate, x: Floats, y: Floats) -> float:
    """Return the root mean square distance to the nearest allowed y, over the x that have one."""
    errors = distance(predicate(x), y)
    return float(np.sqrt(np.mean(errors[np.isfinite(errors)] ** 2)))


def _closeness(grid: Grid, outputs: Tensor, batches: list[Batch]) -> float:
    return -rmse(grid.allowed, joined(batches, "x").numpy()[:, 0], outputs.numpy()[:, 0])


def validation_of(grid: Grid, count: int, rng: np.random.Generator) -> dict[str, object]:
    """Return a ``Problem``'s validation rows and score. No label exists out there, so it is closeness to the rules."""
    x = solvable(grid.allowed, rng.uniform(-1, 1, count))
    return {"validation": [(value, [np.nan]) for value in x.tolist()], "score": partial(_closeness, grid)}


def examine(predicate: Predicate, model: Learner) -> dict[str, object]:
    """Return the RMSE over [-1, 1], the adherence, and the curve that the model draws."""
    outputs, rules = model.outputs(TEST_X.tolist()), model.problem.rules
    matches = torch.tensor([rules.match(x) for x in TEST_X.tolist()])
    return {
        "RMSE": rmse(predicate, TEST_X, outputs.numpy()[:, 0]),
        "adherence": float(RuleAdherence(rules)(outputs, matches)),
        "curve": outputs[::5, 0].double().round(decimals=3).tolist(),
    }


def picture(curves: Mapping[tuple[str, str], list[float]]) -> Figure:
    """Draw each (predicate, variant) curve over the predicate's solutions. A square marks the labelled region."""
    names, variants = (list(dict.fromkeys(keys)) for keys in zip(*curves, strict=True))
    figure = Figure(figsize=(0.6 + 1.5 * len(variants), 0.4 + 1.5 * len(names)), layout="constrained")
    panels = figure.subplots(len(names), len(variants), sharex=True, sharey=True, squeeze=False)
    for (name, variant), curve in curves.items():
        axes = panels[names.index(name), variants.index(variant)]
        for low, high in PREDICATES[name](TEST_X).transpose(1, 2, 0):
            axes.fill_between(TEST_X, low - 0.03, high + 0.03, color="0.82", linewidth=0)
        axes.plot(TEST_X[::5], curve, color="C0")
        axes.plot([-0.1, 0.1, 0.1, -0.1, -0.1], [-0.1, -0.1, 0.1, 0.1, -0.1], color="C3", linewidth=0.8)
        axes.set(xlim=(-1, 1), ylim=(-1.1, 1.1), xticks=(-1, 0, 1), yticks=(-1, 0, 1), ylabel=name)
        axes.set_title(variant if name == names[0] else "", fontsize=10)
        axes.label_outer()
    return figure
