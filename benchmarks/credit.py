"""Credit default under the recipe's sheet: adapting weights beside no rules, one fixed weight and monotone XGBoost.

Adapting weights get the recipe's settings and no search. Each peer's settings are chosen on the validation rows, with
the first seed. Adherence is computed here from probabilities, without the package, so that all are judged alike.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Annotated, Any

import lightning as L
import numpy as np
import pandas as pd
import torch
import typer
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.data import data_folder
from benchmarks.ledger import Ledger
from lightning_dfdl import DomainFaithfulCallback, RuleAugmentDataModule, RuleSet
from lightning_dfdl._launching import plain_trainer
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.tasks import recipe
from recipes.credit import LABELS, SHEET, Lender, read_customers

POOL, VALIDATED, SWEPT = 23_000, 2_000, 1_000
SEEDS = {1_000: 5, 23_000: 3}
SIGNS = dict.fromkeys(("PAY_0", "PAY_2", "PAY_3", "PAY_4", "PAY_5", "PAY_6"), 1)
SIGNS |= dict.fromkeys(("LIMIT_BAL", "PAY_AMT1", "PAY_AMT2"), -1)
RULES = ["under 18", "floor", "sex", "directions"]
GRIDS: dict[str, list[dict[str, Any]]] = {
    "adapting weights": [{}],
    "no rules": [{}],
    "no rules, tuned": [{"lr": lr, "weight_decay": decay} for lr, decay in product((0.003, 0.01), (0.3, 1.0, 3.0))],
    "XGBoost, monotone": [{"max_depth": depth, "n_estimators": n} for depth, n in product((2, 3, 5), (50, 150, 400))],
    "one fixed weight": [{"alpha": alpha} for alpha in (0.2, 0.5, 0.8)],
}
Predict = Callable[[pd.DataFrame], Any]


@cache
def table() -> tuple[pd.DataFrame, Any]:
    """Return the customers in a fixed random order: the training pool, then validation, then 5,000 test rows."""
    customers, defaulted = read_customers(data_folder("credit") / "credit" / "UCI_Credit_Card.csv.gz")
    order = torch.randperm(len(customers), generator=torch.Generator().manual_seed(0)).numpy()
    return customers.iloc[order], defaulted[order]


def part(rows: Any) -> tuple[pd.DataFrame, Any]:
    return table()[0].iloc[rows], table()[1][rows]


def loader_of(inputs: Any, defaulted: Any, batch_size: int) -> DataLoader[Any]:
    return DataLoader(TensorDataset(torch.tensor(inputs).float(), torch.tensor(defaulted).float()), batch_size, True)


def network(train: Any, seed: int, rules: RuleSet | None, alpha: float = 0.2, **settings: float) -> Predict:
    rows, defaulted = train
    scaler, (batch_size, epochs) = StandardScaler().fit(rows), (64, 30) if len(rows) < 5000 else (512, 15)
    L.seed_everything(seed, verbose=False)
    model = Lender(rows.shape[1], **settings)
    data: Any = loader_of(scaler.transform(rows), defaulted, batch_size)
    if rules is not None:
        data = RuleAugmentDataModule(data, rules, records={"train": rows}, encode_batch=scaler, seed=seed)
    callbacks = [] if rules is None else [DomainFaithfulCallback(rules, alpha)]
    plain_trainer(max_epochs=epochs, accelerator="cpu", limit_val_batches=0, callbacks=callbacks).fit(model, data)
    return lambda new: model(torch.tensor(scaler.transform(new)).float())[:, 0].sigmoid().detach().numpy()


def boosted(train: Any, seed: int, **settings: int) -> Predict:
    """It gets the directions as constraints, and does not see SEX. It has no way to state the other two rules."""
    import xgboost

    columns = [name for name in train[0] if name != "SEX"]
    model = xgboost.XGBClassifier(
        learning_rate=0.05, subsample=0.8, monotone_constraints=SIGNS, random_state=seed, n_jobs=1, **settings
    ).fit(train[0][columns], train[1])
    return lambda new: model.predict_proba(new[columns])[:, 1]


def trained(method: str, train: Any, seed: int, settings: dict[str, Any]) -> Predict:
    if method.startswith("XGBoost"):
        return boosted(train, seed, **settings)
    rules = RuleSet.from_file(SHEET, LABELS)
    if method == "one fixed weight":
        rules = RuleSet([replace(rule, level="should", target=None) for rule in rules], LABELS)
    return network(train, seed, None if method.startswith("no rules") else rules, **settings)


def scores(predict: Predict, train: pd.DataFrame, held_out: Any, *, sweeps: bool = True) -> dict[str, float]:
    """A sweep has 17 even points and 10 quantiles, and holds if none falls more than 0.01 below an earlier one."""
    (rows, defaulted), directions = held_out, []
    risk = predict(rows)
    for name, sign in SIGNS.items() if sweeps else ():
        even = np.linspace(train[name].min(), train[name].max(), 17)
        values = np.unique(np.append(even, train[name].quantile(np.linspace(0, 1, 10))).round())
        swept = rows.iloc[np.repeat(np.arange(SWEPT), len(values))].assign(**{name: np.tile(values, SWEPT)})
        rising = sign * predict(swept).reshape(SWEPT, -1)
        directions.append(((np.maximum.accumulate(rising, axis=1) - rising).max(axis=1) <= 0.01).mean())
    found = {
        "AUC": roc_auc_score(defaulted, risk),
        "under 18": (predict(rows.assign(AGE=17)) > 0.5).mean(),
        "floor": (predict(rows.assign(PAY_0=3)) >= 0.5).mean(),
        "floor, real rows": (risk[rows["PAY_0"] >= 3] >= 0.5).mean(),
        "sex": (np.abs(predict(rows.assign(SEX=3 - rows["SEX"])) - risk) <= 0.01).mean(),
    }
    found |= {"directions": np.mean(directions), "worst direction": min(directions)} if sweeps else {}
    return {name: float(value) for name, value in found.items()}


def training_rows(count: int, seed: int) -> Any:
    return part(np.random.default_rng(seed).permutation(POOL)[:count])


def run(method: str, count: int, seed: int, settings: dict[str, Any], splits: list[str]) -> list[dict[str, Any]]:
    train, held_out = training_rows(count, seed), {"val": slice(POOL, POOL + VALIDATED), "test": slice(-5000, None)}
    predict = trained(method, train, seed, settings)
    return [
        {
            "split": split,
            **scores(predict, train[0], part(held_out[split]), sweeps=split == "test" or "alpha" in settings),
        }
        for split in splits
    ]


def chosen(ledger: Ledger, method: str, count: int) -> dict[str, Any]:
    """The best AUC. For one fixed weight, the best weakest rule within 0.002 of the AUC without rules."""
    grid = GRIDS[method]
    if len(grid) == 1:
        return grid[0]
    splits = ["val", "test"] if "alpha" in grid[0] else ["val"]
    jobs = [(partial(run, method, count, 0, settings, splits), settings) for settings in grid]
    found = pd.DataFrame(
        ledger.once(job, method=method, rows=count, seed=0, settings=own, splits=splits)[0] for job, own in jobs
    )
    if "alpha" not in grid[0]:
        return grid[int(found["AUC"].idxmax())]
    (plain,) = ledger.once(partial(run, "no rules", count, 0, {}, ["val"]), plain=count)
    accurate = found["AUC"] >= min(plain["AUC"] - 0.002, found["AUC"].max())
    return grid[int(found[accurate][RULES].min(axis=1).idxmax())]


def compared(ledger: Ledger, method: str, count: int) -> dict[str, Any]:
    settings = chosen(ledger, method, count)
    splits = ["val", "test"] if "alpha" in settings else ["test"]
    key = {"method": method, "rows": count, "settings": settings, "splits": splits}
    found = pd.DataFrame(
        ledger.once(partial(run, method, count, seed, settings, splits), seed=seed, **key)[-1]
        for seed in range(SEEDS[count])
    )
    figures = {name: recipe.spread(found[name], 4 if name == "AUC" else 3) for name in found.columns[1:]}
    return {"rows": count, "method": method, **figures, "settings": " ".join(f"{k}={v}" for k, v in settings.items())}


def main(methods: Annotated[str, typer.Option(help=f"Some of {'; '.join(GRIDS)}.")] = ";".join(GRIDS)) -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Some rules did not reach")
    ledger = Ledger("credit")
    found = [compared(ledger, method, count) for method in methods.split(";") for count in SEEDS]
    print_table(
        pd.DataFrame(found).sort_values("rows", kind="stable"), "5,000 test rows: mean and deviation over seeds"
    )


if __name__ == "__main__":
    recipe.run(main)
