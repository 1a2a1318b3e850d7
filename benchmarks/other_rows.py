"""What rules cost the rows that they do not speak of: tables, a regression and a small tagger, with default settings.

Each model is set beside the same one without rules, and that one behind the guard. Which rows a rule matches, and
whether it holds, is worked out here without the package.
"""

import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import lightning as L
import numpy as np
import pandas as pd
import torch
import typer
from sklearn.compose import make_column_transformer
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import credit
from benchmarks.ledger import Ledger
from lightning_dfdl import DomainFaithfulCallback, Guard, Rule, RuleAugmentDataModule, RuleSet
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.tasks import recipe
from recipes.credit import LABELS, Lender

TUNING_SEEDS = 100  # settings were chosen on seeds from here on, and on credit's validation rows
HELD_OUT = 5_000
Table: TypeAlias = pd.DataFrame
Figures = dict[str, Any]


@dataclass(frozen=True)
class Bound:
    """A must as a sheet says it, and by hand: where it applies, an edit to there, and the least and most allowed."""

    when: str
    then: str
    edit: Callable[[Table, Any], Table]  # from rows, and a number in [0, 1) for each
    low: float = -np.inf
    high: float = np.inf

    def matches(self, rows: Table) -> Any:
        return rows.eval(self.when.replace("checking = a", "checking == 'a'")).to_numpy()


MADE_UP = [
    Bound("age < 18", "default", lambda t, u: t.assign(age=17 - (3 * u).astype(int)), 0.5),
    Bound("amount > 10000", "default at least 30%", lambda t, u: t.assign(amount=10_001 + 8_000 * u), 0.3),
    Bound(
        "checking = a and duration >= 36",
        "default at least 50%",
        lambda t, u: t.assign(checking="a", duration=36 + (12 * u).astype(int)),
        0.5,
    ),
    Bound(
        "amount > 500 * duration",
        "default at least 40%",
        lambda t, u: t.assign(amount=t.duration * (501 + 250 * u)),
        0.4,
    ),
]
CREDIT = [
    Bound("AGE < 18", "default", lambda t, u: t.assign(AGE=17), 0.5),
    Bound("BILL_AMT1 > 400000", "default at least 30%", lambda t, u: t.assign(BILL_AMT1=400_001 + 200_000 * u), 0.3),
    Bound(
        "PAY_2 >= 2 and LIMIT_BAL <= 30000",
        "default at least 50%",
        lambda t, u: t.assign(PAY_2=2 + (2 * u).astype(int), LIMIT_BAL=20_000),
        0.5,
    ),
    Bound("AGE >= 65", "default at least 40%", lambda t, u: t.assign(AGE=65 + (10 * u).astype(int)), 0.4),
]
CEILINGS = [
    Bound("x5 > 2.2", "y at most -1", lambda t, u: t.assign(x5=2.21 + u), high=-1),
    Bound("x6 < -2.2", "y at most 0", lambda t, u: t.assign(x6=-2.21 - u), high=0),
    Bound("x0 > 1.2 and x7 > 1.2", "y at most 0.5", lambda t, u: t.assign(x0=1.21 + u, x7=2.21 - u), high=0.5),
]


class Small(L.LightningModule):
    def __init__(self, net: nn.Module, loss: Callable[[Tensor, Tensor], Tensor], lr: float, decay: float = 0) -> None:
        super().__init__()
        self.net, self.loss, self.lr, self.decay = net, loss, lr, decay

    def forward(self, inputs: Tensor) -> Any:
        return self.net(inputs)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self.loss(self(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), self.lr, weight_decay=self.decay)


def sheet_of(bounds: list[Bound], labels: list[str], **options: Any) -> RuleSet:
    lines = [f"rule {n},{bound.when},{bound.then},must" for n, bound in enumerate(bounds)]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "rules.csv")).write_text("\n".join(["name,when,then,level", *lines]))
        return RuleSet.from_file(path, labels, **options)


def fit(make: Callable[[], Any], data: Any, epochs: int, seed: int, rules: RuleSet | None, **wrapping: Any) -> Any:
    L.seed_everything(seed, verbose=False)
    model, callbacks = make(), [] if rules is None else [DomainFaithfulCallback(rules)]
    data = data if rules is None else RuleAugmentDataModule(data, rules, seed=seed, **wrapping)
    L.Trainer(max_epochs=epochs, accelerator="cpu", barebones=True, callbacks=[*callbacks], limit_val_batches=0).fit(
        model, data
    )
    return model.eval().requires_grad_(False)


@dataclass
class Task:
    train: Table
    labels: Tensor
    test: Table
    truth: Any
    encoder: Any
    make: Callable[[], Any]
    batch_size: int
    bounds: list[Bound]
    rules: RuleSet

    def encoded(self, rows: Table) -> Tensor:
        return torch.tensor(self.encoder.transform(rows)).float()

    def scores(self, model: Any, rows: Table) -> Any:
        outputs = model(self.encoded(rows))
        if not self.rules.compiled.space.regression:
            outputs = outputs.sigmoid() if outputs.shape[1] == 1 else outputs.softmax(dim=1)
        return outputs[:, -1].double().numpy()


def made_up(seed: int) -> Task:
    """700 loans whose true risk obeys four musts, which few rows match."""
    rng, count, kinds = np.random.default_rng(seed), 700 + HELD_OUT, ["checking", *(f"c{n}" for n in range(9))]
    rows = Table({"age": rng.integers(19, 70, count), "duration": rng.integers(6, 48, count)})
    rows["amount"] = rng.lognormal(7.8, 0.75, count).round()
    rows = rows.assign(**{kind: rng.choice(list("abcd"), count, p=[0.1, 0.3, 0.3, 0.3]) for kind in kinds})
    risk = np.clip(0.1 + 0.004 * rows.duration + 0.25 * (rows.c0 == "b") - 0.15 * (rows.c1 == "b"), 0.02, 1)
    for bound in MADE_UP:
        risk = np.where(bound.matches(rows), np.maximum(risk, bound.low), risk)
    truth, train = rng.random(count) < risk, rows[:700]
    encoder = make_column_transformer((StandardScaler(), list(rows)[:3]), (OneHotEncoder(), kinds), sparse_threshold=0)

    def make() -> Small:
        return Small(nn.Sequential(nn.Linear(43, 32), nn.ReLU(), nn.Linear(32, 2)), F.cross_entropy, 0.003, 1e-3)

    labels, rules = torch.tensor(truth[:700]).long(), sheet_of(MADE_UP, LABELS, outputs="logits")
    return Task(train, labels, rows[700:], truth[700:], encoder.fit(train), make, 32, MADE_UP, rules)


def card_holders(count: int, seed: int) -> Task:
    """The credit recipe's network, with its must on minors and three floors."""
    train, labels = credit.training_rows(count, seed)
    held_out = slice(credit.POOL, credit.POOL + credit.VALIDATED) if seed >= TUNING_SEEDS else slice(-HELD_OUT, None)
    rules, make = sheet_of(CREDIT, LABELS, outputs="logits"), partial(Lender, train.shape[1])
    known = train, torch.tensor(labels).float(), *credit.part(held_out)
    return Task(*known, StandardScaler().fit(train), make, 64 if count < 5000 else 512, CREDIT, rules)


def values(seed: int) -> Task:
    """2,000 rows of a smooth function with noise, held under three ceilings that few rows match."""
    rng, count = np.random.default_rng(seed), 2000 + HELD_OUT
    rows = Table(rng.normal(size=(count, 8))).add_prefix("x")
    truth = (rows.x0 + np.sin(2 * rows.x1) + 0.5 * rows.x2 * rows.x3 + 0.5 * rng.normal(size=count)).to_numpy()
    for bound in CEILINGS:
        truth = np.where(bound.matches(rows), np.minimum(truth, bound.high), truth)

    def make() -> Small:
        net = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
        return Small(net, F.mse_loss, 0.003)

    train, labels, rules = (
        rows[:2000],
        torch.tensor(truth[:2000, None]).float(),
        sheet_of(CEILINGS, ["y"], regression=True),
    )
    return Task(train, labels, rows[2000:], truth[2000:], StandardScaler().fit(train), make, 64, CEILINGS, rules)


def on_a_table(task_of: Callable[[int], Task], epochs: int, seed: int) -> Iterator[Figures]:
    task = task_of(seed)
    loader = DataLoader(TensorDataset(task.encoded(task.train), task.labels), task.batch_size, shuffle=True)
    others = ~np.any([bound.matches(task.test) for bound in task.bounds], axis=0)
    edited = [bound.edit(task.test, np.random.default_rng(0).random(len(task.test))) for bound in task.bounds]

    def figures(predict: Callable[[Table], Any]) -> Figures:
        scores, truth = predict(task.test), task.truth
        ends = [(bound, predict(rows)) for bound, rows in zip(task.bounds, edited, strict=True)]
        found = {"worst must": min(((bound.low - 1e-6 <= s) & (s <= bound.high + 1e-6)).mean() for bound, s in ends)}
        if task.rules.compiled.space.regression:
            errors = (scores - truth) ** 2
            return {"squared error": errors[others].mean(), **found, "all rows": errors.mean()}
        return {
            "mean score": scores[others].mean(),
            "log-loss": log_loss(truth[others], scores[others]),
            "AUC": roc_auc_score(truth[others], scores[others]),
            **found,
            "AUC, all rows": roc_auc_score(truth, scores),
        }

    def guarded(rows: Table) -> Any:
        return task.scores(lambda inputs: torch.as_tensor(Guard(task.rules).apply(plain(inputs), rows).scores), rows)

    plain = fit(task.make, loader, epochs, seed, None)
    yield {"model": "plain", **figures(partial(task.scores, plain))}
    yield {"model": "plain, guarded", **figures(guarded)}
    ruled = fit(task.make, loader, epochs, seed, task.rules, records={"train": task.train}, encode_batch=task.encoder)
    yield {"model": "with rules", **figures(partial(task.scores, ruled))}


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.mix, self.out = nn.Embedding(50, 16), nn.GRU(16, 16, batch_first=True), nn.Linear(16, 4)

    def forward(self, tokens: Tensor) -> Any:
        return self.out(self.mix(self.embed(tokens))[0]).transpose(1, 2)


def on_tokens(epochs: int, seed: int, level: Any = "should") -> Iterator[Figures]:
    """A word's tag is its number modulo 4. Word 49 is in no training sentence, and a rule gives it tag 3."""
    tokens = torch.randint(49, (1256, 12), generator=torch.Generator().manual_seed(seed))

    def with_the_word(sentence: Tensor, rng: np.random.Generator) -> Tensor:
        sentence[int(rng.integers(12))] = 49
        return sentence

    rule = Rule("word", lambda s: bool((s == 49).any()), "3", with_the_word, where=lambda s: s == 49, level=level)
    rules, test = RuleSet([rule], list("0123")), tokens[256:]
    edited = torch.stack([with_the_word(row.clone(), np.random.default_rng(n)) for n, row in enumerate(test)])
    loader = DataLoader(TensorDataset(tokens[:256], tokens[:256] % 4), 32, shuffle=True)
    for name, own in {"plain": None, "with rules": rules}.items():
        model = fit(lambda: Small(Tagger(), F.cross_entropy, 0.01), loader, epochs, seed, own)
        real, made = (model(batch).argmax(dim=1) for batch in (test, edited))
        found = {"real sentences": real == test % 4, "beside the word": (made == edited % 4)[edited != 49]}
        found["the word"] = made[edited == 49] == 3
        yield {"model": name, **{key: float(right.float().mean()) for key, right in found.items()}}


PARTS: dict[str, Callable[[int, int], Iterator[Figures]]] = {
    "made-up": partial(on_a_table, made_up),
    **{f"credit-{count}": partial(on_a_table, partial(card_holders, count)) for count in (700, 1000, 23000)},
    "regression": partial(on_a_table, values),
    "tagger": on_tokens,
    "tagger-must": partial(on_tokens, level="must"),
}


def rows_of(part: str, epochs: int, seed: int) -> list[Figures]:
    return list(PARTS[part](epochs, seed))


def main(
    parts: Annotated[str, typer.Argument(help=f"Any of {', '.join(PARTS)}.")] = ",".join(PARTS),
    epochs: Annotated[str, typer.Option(help="One run for each.")] = "8,30",
    seeds: int = 3,
    first_seed: Annotated[int, typer.Option(help=f"From {TUNING_SEEDS} on, credit is scored on validation rows.")] = 0,
) -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for name in ("lightning.pytorch.utilities.rank_zero", "lightning.pytorch.dfdl"):
        logging.getLogger(name).setLevel(logging.ERROR)
    ledger = Ledger("other_rows")
    for part in recipe.choose("PARTS", parts, PARTS):
        runs = [(int(count), seed) for count in epochs.split(",") for seed in range(first_seed, first_seed + seeds)]
        found = Table(
            {"epochs": count, **row}
            for count, seed in runs
            for row in ledger.once(partial(rows_of, part, count, seed), part=part, epochs=count, seed=seed)
        )
        table = found.groupby(["epochs", "model"]).agg(partial(recipe.spread, digits=3))
        print_table(table.reset_index(), f"{part}: held-out rows that no rule matches, over {seeds} seeds")


if __name__ == "__main__":
    recipe.run(main)
