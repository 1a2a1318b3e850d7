"""Hints against other ways to use rules, with the same network, pool, steps and weight averaging.

Snorkel and LTNtorch are no dependencies of the package: ``pip install snorkel LTNtorch``.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import compress, product
from typing import Annotated, Any

import numpy as np
import torch
import typer
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.data import data_folder
from benchmarks.few_labels import CONDITIONS, CORPORA, Task, corpus
from benchmarks.ledger import Ledger
from lightning_dfdl import DFDLWarning, Rule, RuleLoader, RuleLoss, RuleSet
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.rules.predictions import Ints
from lightning_dfdl.tasks import recipe

STEPS, DRAWN = 100, 40  # pool texts a step, as many as there are labelled ones
TUNING_SEEDS, TEST_SEEDS = (100, 101, 102), range(10)
Losses = Iterator[Tensor]  # a method yields the loss of each step


def no_rules(task: Task, net: nn.Module) -> Losses:
    bags, labels = (part[task.labelled] for part in task.corpus.train)
    while True:
        yield F.cross_entropy(net(bags), labels)


def this_product(task: Task, net: nn.Module, weight: float | None = None) -> Losses:
    """Hints with the default settings or, with a weight, shoulds in the form that suits this network best."""
    data, options = task.corpus, dict[str, Any]({"level": "hint"} if weight is None else {"applies_to": "all"})
    matching = [frozenset(compress(data.texts, column)) for column in data.matches.T]  # no regex runs twice
    members = [Rule(f"r{n}", matching[n].__contains__, data.labels[y], **options) for n, y in enumerate(task.stated)]
    rules = RuleSet(members, data.labels)
    rule_loss = (
        RuleLoss(rules) if weight is None else RuleLoss(rules, weight / (1 + weight), 0.0, on="output", balanced=False)
    )
    loader = RuleLoader(
        DataLoader(TensorDataset(*(part[task.labelled] for part in data.train)), len(task.labelled)),
        rule_loss,
        records=[data.texts[row] for row in task.labelled],
        encode=dict(zip(data.texts, data.train[0], strict=True)).__getitem__,
        unlabelled=[data.texts[row] for row in task.pool],
        seed=task.seed,
    )
    while True:
        for batch, made in loader:
            with rule_loss.watch(net, batch) as step:
                loss = F.cross_entropy(net(batch[0]), batch[1])
            yield step.total(loss, made, lambda batch: net(batch[0])) * (1 + (weight or 0))
            rule_loss.update()


@lru_cache(maxsize=4)
def weak_labels(task: Task, model: str) -> tuple[Ints, Tensor]:
    """Return the pool rows that some rule matches, and Snorkel's probabilities for them."""
    from snorkel.labeling.model import LabelModel, MajorityLabelVoter

    classes, votes = len(task.corpus.labels), np.where(task.corpus.matches[task.pool], task.stated, -1)
    voter = MajorityLabelVoter(classes) if model == "vote" else LabelModel(classes, verbose=False)
    if model != "vote":
        seen = np.bincount(task.corpus.train[1][task.labelled], minlength=classes) + 1
        balance = seen / seen.sum() if model == "labels' shares" else None
        with torch.random.fork_rng():
            voter.fit(votes, class_balance=balance, n_epochs=500, seed=task.seed, progress_bar=False)
    covered = (votes != -1).any(axis=1)
    distinct, places = np.unique(votes[covered], axis=0, return_inverse=True)
    return task.pool[covered], torch.tensor(voter.predict_proba(distinct)[places.ravel()]).float()


def snorkel(task: Task, net: nn.Module, weight: float, model: str) -> Losses:
    (rows, wanted), bags = weak_labels(task, model), task.corpus.train[0]
    for loss in no_rules(task, net):
        drawn = torch.randint(len(rows), (DRAWN,))
        yield loss + weight * F.cross_entropy(net(bags[rows[drawn]]), wanted[drawn])


def ltntorch(task: Task, net: nn.Module, weight: float) -> Losses:
    """One axiom a rule under ``SatAgg`` is one quantifier over pairs drawn evenly by rule, as both use p = 2."""
    import ltn

    rows, numbers = np.nonzero(task.corpus.matches[task.pool])
    odds, bags = torch.tensor(1 / np.bincount(numbers)[numbers]), task.corpus.train[0]
    forall = ltn.Quantifier(ltn.fuzzy_ops.AggregPMeanError(p=2), "f")
    has_label = ltn.Predicate(func=lambda x, y: net(x).softmax(dim=1).gather(1, y.long())[:, 0])
    draws = torch.multinomial(odds, STEPS * DRAWN, replacement=True).view(STEPS, DRAWN).numpy()
    for drawn, loss in zip(draws, no_rules(task, net), strict=False):
        x = ltn.Variable("x", bags[task.pool[rows[drawn]]])
        y = ltn.Variable("y", torch.tensor(task.stated[numbers[drawn]]))
        yield loss + weight * (1 - forall(ltn.diag(x, y), has_label(x, y)).value)


def grid(**values: Any) -> list[dict[str, Any]]:
    values = {"decay": (1e-3, 3e-3), **values}
    return [dict(zip(values, chosen, strict=True)) for chosen in product(*values.values())]


WEIGHTS = (0.25, 1.0, 4.0)
METHODS: dict[str, tuple[Callable[..., Losses], list[dict[str, Any]]]] = {
    "no rules": (no_rules, grid(decay=(1e-4, 1e-3, 3e-3, 1e-2))),
    "hints": (this_product, grid()),
    "fixed weight": (this_product, grid(weight=WEIGHTS)),
    "Snorkel, vote": (snorkel, grid(weight=WEIGHTS, model=["vote"])),
    "Snorkel, label model": (snorkel, grid(weight=WEIGHTS, model=["equal shares", "labels' shares"])),
    "LTNtorch": (ltntorch, grid(weight=WEIGHTS)),
}


def trained(task: Task, method: Callable[..., Losses], decay: float, **setting: Any) -> nn.Module:
    """Return the network with its weights averaged over the second half of training."""
    torch.manual_seed(task.seed)
    net = nn.Sequential(nn.Linear(task.corpus.train[0].shape[1], 32), nn.ReLU(), nn.Linear(32, len(task.corpus.labels)))
    optimizer = torch.optim.Adam(net.parameters(), 0.01, weight_decay=decay, fused=True)
    averaged = torch.optim.swa_utils.AveragedModel(net)
    for step, loss in zip(range(1, STEPS + 1), method(task, net, **setting), strict=False):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step > STEPS // 2 and step % 5 == 0:
            averaged.update_parameters(net)
    return averaged


def tuning_runs(task: Task, names: list[str]) -> list[dict[str, Any]]:
    return [
        {"method": name, "setting": number, **task.scores(trained(task, METHODS[name][0], **setting), task.validation)}
        for name in names
        for number, setting in enumerate(METHODS[name][1])
    ]


def test_runs(task: Task, chosen: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    nets = {name: trained(task, METHODS[name][0], **setting) for name, setting in chosen.items()}
    return [
        {"method": name, **task.scores(net, task.corpus.test), "validation": task.scores(net, task.validation)["score"]}
        for name, net in nets.items()
    ]


def main(
    methods: Annotated[str, typer.Option(help="Some of them, divided by semicolons.")] = ";".join(METHODS),
) -> None:
    names = methods.split(";")
    warnings.simplefilter("ignore", DFDLWarning)
    folder, tuning, testing = data_folder(*CORPORA), Ledger("hints_tuning"), Ledger("hints")
    for seed, name in product(TUNING_SEEDS, CORPORA):
        tuning.once(
            partial(tuning_runs, Task.of(corpus(folder, name), "sound", seed), names),
            data=name,
            seed=seed,
            methods=names,
        )
    best = tuning.frame().pivot_table("score", "setting", "method").idxmax()
    chosen = {name: METHODS[name][1][best[name]] for name in names}
    print(f"Chosen on validation data, with sound rules: {chosen}", flush=True)
    for seed, condition, name in product(TEST_SEEDS, CONDITIONS, CORPORA):
        task = Task.of(corpus(folder, name), condition, seed)
        testing.once(partial(test_runs, task, chosen), data=name, rules=condition, seed=seed, methods=names)
    for figure in ("score", "accuracy", "validation"):
        spread = partial(recipe.spread, digits=1)
        table = testing.frame().pivot_table(figure, ["rules", "method"], "data", spread, sort=False)
        print_table(table.reset_index(), "Validation score" if figure == "validation" else f"Test {figure}")


if __name__ == "__main__":
    recipe.run(main)
