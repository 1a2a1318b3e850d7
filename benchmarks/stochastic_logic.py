"""DeepStochLog, the paper's own baseline, on the synthetic predicates.

It needs SWI-Prolog and ``pip install --no-deps deepstochlog``, whose pinned torch 1.5 has no wheel for today's Python.
Its wheel also lacks ``deepstochlog/_meta_program_suffix.pl``: copy that in from its repository.
It has no regression, so the same small network gives a distribution over the bins, and predicts the likeliest's middle.
"""

import collections
import collections.abc
import time
from functools import partial
from typing import Any

import lightning as L
import numpy as np
import torch
from torch import nn

from benchmarks.ledger import Ledger
from benchmarks.variants import TUNING_SEED
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.predicates.geometry import PREDICATES
from lightning_dfdl.tasks.predicates.grid import Grid
from lightning_dfdl.tasks.predicates.regression import TEST_X, rmse
from recipes.synthetic_predicates import overview, problem_of

BINS, RATES = 20, (0.03, 0.06, 0.015, 0.12, 0.0075)
PROGRAM = f"""
bins(Y) :- member(Y, {list(range(BINS))}).
nn(net, [X], Y, bins) :: bin(Y) --> [X].
1 :: obeys(Cell) --> bin(Y), {{allowed(Cell, Y)}}.
"""


def run(predicate: str, lr: float, seed: int) -> list[dict[str, Any]]:
    vars(collections)["Sized"] = collections.abc.Sized  # it imports this from where Python 3.10 removed it
    from deepstochlog.context import Context, ContextualizedTerm
    from deepstochlog.model import DeepStochLogModel
    from deepstochlog.network import Network, NetworkStore
    from deepstochlog.term import List, Term

    L.seed_everything(seed, verbose=False)
    rng, start = np.random.default_rng(seed), time.process_time()
    problem = problem_of(predicate, seed, grid=BINS, noise=0.0, epochs=100)
    grid, token = Grid.of(PREDICATES[predicate], BINS, 0.0, rng), Term("x")
    net = nn.Sequential(nn.Linear(1, 10), nn.ReLU(), nn.Linear(10, 10), nn.ReLU(), nn.Linear(10, BINS), nn.Softmax(-1))
    facts = "\n".join(f"allowed({cell}, {place})." for cell, place in np.argwhere(grid.table))
    model = DeepStochLogModel.from_string(
        PROGRAM,
        NetworkStore(Network("net", net, [Term(str(place)) for place in range(BINS)])),
        [Term(name, Term("_"), List(token)) for name in ("bin", "obeys")],
        prolog_facts=facts,
    )

    def query(name: str, number: int, x: float) -> Any:
        return ContextualizedTerm(Context({token: torch.tensor([x])}), Term(name, Term(str(number)), List(token)))

    labelled = [query("bin", np.digitize(y, grid.edges[1:-1]), x) for x, (y,) in problem.train]
    optimizer, stated = torch.optim.Adam(net.parameters(), lr), np.flatnonzero(grid.table.any(axis=1))
    rate = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, problem.steps)
    for _ in range(problem.steps):
        cells = rng.choice(stated, problem.batch_size)
        batch = [labelled[row] for row in rng.integers(len(labelled), size=problem.batch_size)]
        batch += [query("obeys", cell, rng.uniform(*grid.edges[cell : cell + 2])) for cell in cells]
        optimizer.zero_grad()
        (-model.predict_sum_product(batch).clamp(min=1e-12).log().mean()).backward()
        optimizer.step()
        rate.step()

    def predict(x: Any) -> Any:
        return (grid.edges[:-1] + 1 / BINS)[net(torch.tensor(x).float()[:, None]).argmax(dim=1)]

    x, y = np.array([record for record, _ in problem.validation]), predict(TEST_X)
    obeys = grid.table[np.digitize(TEST_X, grid.edges[1:-1]), np.digitize(y, grid.edges[1:-1])]
    figures = {"RMSE": rmse(PREDICATES[predicate], TEST_X, y), "validation": rmse(grid.allowed, x, predict(x))}
    adherence = obeys.reshape(BINS, -1).mean(axis=1)[stated].mean()
    return [figures | {"adherence": adherence, "seconds": time.process_time() - start}]


def main() -> None:
    tuning, testing = Ledger("deepstochlog_tuning"), Ledger("deepstochlog")
    for name in PREDICATES:
        tried = {lr: tuning.once(partial(run, name, lr, TUNING_SEED), predicate=name, lr=lr)[0] for lr in RATES}
        best = min(RATES, key=lambda lr: tried[lr]["validation"])
        for seed in range(3):
            testing.once(partial(run, name, best, seed), predicate=name, seed=seed, variant="DeepStochLog")
    print_table(overview(testing.frame(), "variant"), f"{testing.frame()['seconds'].mean():.0f} s a run")


if __name__ == "__main__":
    recipe.run(main)
