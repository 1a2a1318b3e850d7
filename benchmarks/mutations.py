"""Does the gate tell a model that obeys a random sheet exactly from the same model with one planted breach?

A sheet has a must with a condition, and a direction. Each breach covers at least a tenth of a region, measured on a
population that is wider than the audited table: that has no minors, and few large loans. ``--loader`` audits through a
DataLoader, as releases that take no table need.
"""

import random
import tempfile
import warnings
from collections.abc import Callable
from functools import partial, reduce
from operator import and_, or_
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader

from benchmarks.ledger import Ledger
from lightning_dfdl import RuleSet, audit
from lightning_dfdl.tasks import recipe

KINDS = ("branch", "category", "common value", "far end", "dip", "off by one")
UNSEEN = ("branch", "far end", "off by one")  # no audited row shows these, so only counterfactuals can
HOUSING, ROWS, GATE, LEAST_SHARE, AT_ONCE = ["own", "mortgage", "rent", "free"], 1_000, 0.95, 0.1, 50
Columns = dict[str, Any]
Where = Callable[[Columns], Any]


class Leaf(NamedTuple):
    """A condition, and for each kind of breach that fits it, where a model could get it wrong."""

    text: str
    holds: Where
    breaches: dict[str, Where]


def population(rows: int, rng: np.random.Generator) -> pd.DataFrame:
    columns = {
        "age": rng.integers(12, 81, rows),
        "late": np.minimum(rng.geometric(0.45, rows) - 1, 9),
        "amount": rng.lognormal(8.2, 0.9, rows).round(2),
        "housing": rng.choice(HOUSING, rows, p=[0.45, 0.3, 0.2, 0.05]),
        "debt": rng.gamma(2, 10, rows).round(1),
        "savings": rng.random(rows),
    }
    return pd.DataFrame(columns)


def leaves(draw: random.Random) -> list[Leaf]:
    age, late, amount = draw.choice([16, 18, 21]), draw.choice([1, 2, 3, 4]), draw.choice([5_000, 10_000, 20_000])
    named, far, common = draw.sample(HOUSING, 2), amount * draw.uniform(1.3, 2.5), late + draw.choice([1, 2])
    others, negated = [own for own in HOUSING if own not in named], draw.random() < 0.5
    inside = others if negated else named
    missed = draw.choice(inside)
    return [
        Leaf(f"age < {age}", lambda x: x["age"] < age, {"off by one": lambda x: x["age"] == age - 1}),
        Leaf(
            f"late >= {late}",
            lambda x: x["late"] >= late,
            {
                "off by one": lambda x: x["late"] == late,
                "common value": lambda x: x["late"] == common,
                "far end": lambda x: x["late"] >= late + 3,
            },
        ),
        Leaf(f"amount > {amount}", lambda x: x["amount"] > amount, {"far end": lambda x: x["amount"] > far}),
        Leaf(
            f"housing {'not ' * negated}in {', '.join(named)}",
            lambda x: ~np.isin(x["housing"], named) if negated else np.isin(x["housing"], named),
            {"category": lambda x: np.asarray(x["housing"]) == missed},
        ),
    ]


def all_of(branch: list[Leaf], x: Columns) -> Any:
    return reduce(and_, (leaf.holds(x) for leaf in branch))


def planted(kind: str, branches: list[list[Leaf]], everyone: Columns, draw: random.Random) -> Where | None:
    """Return where the model breaks the sheet, or ``None`` if this sheet has no room for such a breach."""
    if kind == "dip":
        low, high = np.quantile(everyone["debt"], (start := draw.uniform(0.05, 0.85), start + LEAST_SHARE))
        return lambda x: (low <= x["debt"]) & (x["debt"] <= high)
    first, *others = branches
    share = draw.uniform(LEAST_SHARE, 1)
    own = (lambda x: x["savings"] < share) if kind == "branch" else first[0].breaches.get(kind)
    if own is None or (kind == "branch" and not others):
        return None

    def where(x: Columns) -> Any:
        return reduce(and_, (~all_of(branch, x) for branch in others), all_of(first, x) & own(x))

    return where if where(everyone).sum() >= LEAST_SHARE * all_of(first, everyone).sum() > 0 else None


def logit(branches: list[list[Leaf]], kind: str, breach: Where | None, rows: Any) -> torch.Tensor:
    x = {name: np.asarray(rows[name]) for name in rows}
    value = -3 + 2 * np.tanh(x["debt"] / 40) + x["savings"] / 2
    broken = np.zeros(len(value), dtype=bool) if breach is None else breach(x)
    forced = reduce(or_, (all_of(branch, x) for branch in branches)) & (~broken | (kind == "dip"))
    return torch.tensor(value + 5 * forced - (broken & (kind == "dip")))


def trial(seed: int, loader: bool, folder: Path) -> dict[str, Any]:
    draw, rng, kind, breach = random.Random(seed), np.random.default_rng(seed), KINDS[seed % len(KINDS)], None
    everyone = {name: column.to_numpy() for name, column in population(20_000, rng).items()}
    while breach is None:
        pool = leaves(draw)
        draw.shuffle(pool)
        branches = [
            own
            for own in (
                [pool.pop() for _ in range(min(size, len(pool)))]
                for size in draw.choices([1, 1, 2], k=draw.randint(1, 3))
            )
            if own
        ]
        breach = planted(kind, branches, everyone, draw)
    when = " or ".join(" and ".join(leaf.text for leaf in branch) for branch in branches)
    then = draw.choice(["never approve", "decline at least 60%"])
    sheet = {"when": [when, ""], "then": [then, "decline increases with debt"], "level": "must"}
    pd.DataFrame(sheet).to_csv(folder / "rules.csv", index=False)
    rules = RuleSet.from_file(folder / "rules.csv", ["approve", "decline"], outputs="logits")
    table = population(4 * ROWS, rng).query("age >= 18 and (amount < 20000 or savings < 0.3)")
    table = (table[~breach(dict(table))] if kind in UNSEEN else table)[:ROWS]
    samples: Any = [(row, -1) for row in table.to_dict("records")]
    data = DataLoader(samples, 1_000) if loader else table
    failed = [
        bool(audit(partial(logit, branches, kind, own), data, rules, seed=seed).falling_short(GATE))
        for own in (None, breach)
    ]
    return {"kind": kind, "when": when, "seed": seed, "obedient fails": failed[0], "breach caught": failed[1]}


def main(sheets: int = 1_000, loader: bool = False) -> None:
    ledger = Ledger("mutations" + "-loader" * loader)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        for first in range(0, sheets, AT_ONCE):
            seeds = range(first, first + AT_ONCE)
            ledger.once(lambda seeds=seeds: [trial(seed, loader, Path(folder)) for seed in seeds], first=first)  # type: ignore[misc]
    found = ledger.frame().assign(sheets=1)
    found["told apart"] = found["breach caught"] & ~found["obedient fails"]
    counts = found.groupby("kind")[["sheets", "breach caught", "obedient fails", "told apart"]].sum()
    print(pd.concat([counts, counts.sum().to_frame("all").T]).to_string())


if __name__ == "__main__":
    recipe.run(main)
