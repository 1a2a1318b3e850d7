"""``TableModel`` beside monotone XGBoost, monotone LightGBM and a linear model: ``python -m benchmarks.table_model``.

It gets its defaults and 30 epochs. Each peer gets the best of 24 settings on validation rows, and does not see a column
that a rule keeps from mattering. The search for broken directions reads probabilities alone, without the audit.
"""

import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import lightning as L
import numpy as np
import pandas as pd
import torch
import typer
from sklearn import datasets, linear_model, metrics
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks import credit
from benchmarks.ledger import Ledger
from lightning_dfdl import Rule, RuleSet, TableModel
from lightning_dfdl._launching import plain_trainer
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.rules import Always, Decreasing, Increasing
from lightning_dfdl.tasks import recipe
from recipes.credit import LABELS, SHEET

TABLES = ("credit, 1,000 rows", "credit, 23,000 rows", "diabetes", "breast cancer")
TREES = list(product((1, 2, 3, 5), (1, 20), (50, 150, 400)))  # depth, least weight or rows in a leaf, number
GRIDS: dict[str, Sequence[Any]] = {"XGBoost": TREES, "LightGBM": TREES, "linear": np.logspace(-3, 3, 24).tolist()}
PAIRS, STARTS, STEPS = 1_000_000, 2_000, 200
Predict = Callable[[pd.DataFrame], Any]


class Problem(NamedTuple):
    """Tables whose target is ``y``. ``folds`` are pairs of training and validation rows, on which peers are tuned."""

    rules: RuleSet
    signs: dict[str, int]
    train: pd.DataFrame
    test: pd.DataFrame
    folds: list[tuple[pd.DataFrame, pd.DataFrame]]
    measure: str


@cache
def problem(name: str, seed: int) -> Problem:
    if name.startswith("credit"):
        parts = (
            credit.training_rows(1_000 if name == TABLES[0] else credit.POOL, seed),
            credit.part(slice(credit.POOL, credit.POOL + credit.VALIDATED)),
            credit.part(slice(-5000, None)),
        )
        train, val, test = (rows.assign(y=np.asarray(y).astype(int)) for rows, y in parts)
        return Problem(RuleSet.from_file(SHEET, LABELS), credit.SIGNS, train, test, [(train, val)], "AUC")
    if name == "diabetes":
        rows, y = datasets.load_diabetes(return_X_y=True, as_frame=True)
        labels, signs = ["progression"], {"bmi": 1, "bp": 1, "s5": 1, "s3": -1}
    else:
        rows, benign = datasets.load_breast_cancer(return_X_y=True, as_frame=True)
        labels, y = ["benign", "malignant"], 1 - benign
        signs = {f"worst {own}": 1 for own in ("radius", "texture", "area", "concave points")}
    rows = rows.assign(y=y).iloc[np.random.default_rng(0).permutation(len(rows))]
    train, test = rows[: len(rows) * 2 // 3], rows[len(rows) * 2 // 3 :]
    folds = [
        (train.iloc[one], train.iloc[other]) for one, other in KFold(4, shuffle=True, random_state=seed).split(train)
    ]
    stated = [
        Rule(own, Always(), (Increasing if sign > 0 else Decreasing)(labels[-1], own)) for own, sign in signs.items()
    ]
    return Problem(RuleSet(stated, labels), signs, train, test, folds, "RMSE" if len(labels) == 1 else "log-loss")


def network(given: Problem, seed: int) -> TableModel:
    L.seed_everything(seed, verbose=False)
    model = TableModel(given.rules, given.train, target="y")
    plain_trainer(max_epochs=30, accelerator="cpu").fit(model, model.loader(given.train))
    return model


def peer(method: str, given: Problem, train: pd.DataFrame, setting: Any, seed: int) -> Predict:
    import lightgbm
    import xgboost

    columns, regression = [name for name in train if name not in ("y", "SEX")], given.measure == "RMSE"
    signs = tuple(given.signs.get(name, 0) for name in columns)
    shared = {"learning_rate": 0.05, "subsample": 0.8, "monotone_constraints": signs, "random_state": seed, "n_jobs": 1}
    if method == "linear":
        last = (
            linear_model.Ridge(1 / setting) if regression else linear_model.LogisticRegression(C=setting, max_iter=5000)
        )
        model = make_pipeline(StandardScaler(), last)
    elif method == "XGBoost":
        shared |= dict(zip(("max_depth", "min_child_weight", "n_estimators"), setting, strict=True))
        model = (xgboost.XGBRegressor if regression else xgboost.XGBClassifier)(**shared)
    else:
        shared |= dict(zip(("max_depth", "min_child_samples", "n_estimators"), setting, strict=True))
        model = (lightgbm.LGBMRegressor if regression else lightgbm.LGBMClassifier)(
            **shared, subsample_freq=1, verbose=-1
        )
    model.fit(train[columns], train["y"])
    return lambda rows: model.predict(rows[columns]) if regression else model.predict_proba(rows[columns])[:, 1]


def figures(given: Problem, predict: Predict, rows: pd.DataFrame) -> dict[str, float]:
    """The calibration error is the mean gap between risk and rate, over ten bins of equally many rows."""
    scores, y = predict(rows), rows["y"].to_numpy()
    if given.measure == "RMSE":
        return {"RMSE": float(np.sqrt(np.mean((scores - y) ** 2)))}
    gaps = [abs((scores - y)[own].mean()) for own in np.array_split(np.argsort(scores), 10)]
    found = {
        "AUC": metrics.roc_auc_score(y, scores),
        "log-loss": metrics.log_loss(y, scores),
        "calibration": np.mean(gaps),
    }
    return {name: float(value) for name, value in found.items()}


@cache
def tuned(name: str, method: str, seed: int) -> Any:
    given = problem(name, seed)

    def cost(setting: Any) -> float:
        found = [figures(given, peer(method, given, train, setting, seed), val) for train, val in given.folds]
        return float(np.mean([own[given.measure] for own in found])) * (-1 if given.measure == "AUC" else 1)

    return min(GRIDS[method], key=cost)


def compared(name: str, method: str, seed: int) -> list[dict[str, Any]]:
    given = problem(name, seed)
    if method != "TableModel":
        setting = tuned(name, method, 0 if name == TABLES[1] else seed)  # there every seed has the same rows
        return [figures(given, peer(method, given, given.train, setting, seed), given.test)]
    model = network(given, seed)
    found = figures(given, model.predict if given.measure == "RMSE" else partial(risks, model), given.test)
    if name.startswith("credit"):
        found["floor"] = float((risks(model, given.test.assign(PAY_0=3)) >= 0.5).mean())
    return [found]


def risks(model: TableModel, rows: pd.DataFrame) -> Any:
    return model.predict_proba(rows)[:, 1]


def random_pairs(given: Problem, count: int, rng: np.random.Generator) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return rows, and the same with one directed column moved towards more risk.

    A third of the cells are real, a third lie evenly over the range, and the others up to a million ranges away.
    """
    real = given.train.drop(columns="y").astype(float)
    low, width, signs = real.min().to_numpy(), np.ptp(real, axis=0).to_numpy(), real.columns.map(given.signs).fillna(0)

    def cells() -> Any:
        shape = count, real.shape[1]
        far = rng.standard_normal(shape) * 10 ** rng.uniform(0, 6, shape)
        kinds = [
            real.to_numpy()[rng.integers(len(real), size=count)],
            low + width * rng.random(shape),
            low + width * far,
        ]
        return np.choose(rng.integers(3, size=shape), kinds)

    first, other, moved = cells(), cells(), rng.choice(np.flatnonzero(signs), count)[:, None] == np.arange(len(signs))
    least, most = np.minimum(first, other), np.maximum(first, other)
    ends = np.where(signs > 0, least, most), np.where(signs > 0, most, least)
    before, after = (pd.DataFrame(np.where(moved, end, first), columns=real.columns) for end in ends)
    return before, after


def searched_pairs(model: TableModel, given: Problem, rng: np.random.Generator) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Move pairs by Adam, along the network's own gradient, so that the risk falls as far as it can."""
    real = given.train.drop(columns="y").astype(float)
    low, width = torch.tensor(real.min().to_numpy()), torch.tensor(np.ptp(real, axis=0).to_numpy())
    signs = torch.tensor(real.columns.map(given.signs).fillna(0).to_numpy())
    moved = torch.tensor(rng.choice(np.flatnonzero(signs), STARTS))[:, None] == torch.arange(len(signs))
    place = ((torch.tensor(real.to_numpy()[rng.integers(len(real), size=STARTS)]) - low) / width).requires_grad_()
    step, scorer = torch.tensor(rng.normal(-3, 1, (STARTS, 1)), requires_grad=True), model.served.model.eval()
    optimizer, read = torch.optim.Adam([place, step], 0.01), real.columns.get_indexer(scorer.table_columns)
    for _ in range(STEPS):
        pair = low + width * place, low + width * (place + moved * signs * step.exp())
        first, second = (scorer(dict(enumerate(own[:, read].unbind(1))))[:, 1] for own in pair)
        optimizer.zero_grad()
        ((second - first) / step.exp()[:, 0]).sum().backward()
        optimizer.step()
    before, after = (pd.DataFrame(own.detach().numpy(), columns=real.columns) for own in pair)
    return before, after


def breaches() -> list[dict[str, Any]]:
    import onnxruntime

    given, rng = problem(TABLES[1], 0), np.random.default_rng(0)
    model = network(given, 0)
    with tempfile.TemporaryDirectory() as folder:
        model.to_onnx(path := Path(folder, "model.onnx"), given.test.astype(float))
        session = onnxruntime.InferenceSession(path)

    def exported(rows: pd.DataFrame) -> Any:
        return session.run(None, {own.name: rows[own.name].to_numpy() for own in session.get_inputs()})[0][:, 1]

    ways = {
        "random": [random_pairs(given, 10_000, rng) for _ in range(PAIRS // 10_000)],
        "gradient search": [searched_pairs(model, given, rng)],
    }
    found = []
    runs: dict[str, Predict] = {"torch": partial(risks, model), "ONNX": exported}
    for (way, pairs), (runtime, predict) in product(ways.items(), runs.items()):
        falls = np.concatenate([predict(before) - predict(after) for before, after in pairs])
        counts = {"count": len(falls), "rises": int((falls < -1e-12).sum()), "falls": int((falls > 1e-12).sum())}
        found.append({"pairs": way, "in": runtime, **counts, "largest fall": f"{falls.max():.1e}"})
    return found


def timed(seeds: int) -> pd.DataFrame:
    """Return processor seconds, from the table to a trained model, and ``TableModel``'s over each."""
    rows = []
    for seed in range(-1, seeds):  # the first turn loads the libraries
        given = problem(TABLES[1], max(seed, 0))
        built_in = RuleSet([rule for rule in given.rules if rule.name != "long overdue"], LABELS)
        jobs: dict[str, Callable[[], object]] = {
            "TableModel": partial(network, given, max(seed, 0)),
            "TableModel, with no rule to train": partial(network, given._replace(rules=built_in), max(seed, 0)),
            **{
                f"XGBoost, 400 trees of depth {n}": partial(peer, "XGBoost", given, given.train, (n, 1, 400), 0)
                for n in (3, 6)
            },
        }
        times = {}
        for name, job in jobs.items():
            start = time.process_time()
            job()
            times[name] = time.process_time() - start
        rows += [
            {"fit": name, "seconds": own, "ratio": times["TableModel"] / own}
            for name, own in times.items()
            if seed >= 0
        ]
    return pd.DataFrame(rows).groupby("fit", sort=False).agg(recipe.spread).reset_index()


def main(
    seeds: recipe.Seeds = 5, timing: Annotated[bool, typer.Option(help="Only time the training.")] = False
) -> None:
    """Compare on four tables, and look for a broken direction."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    if timing:
        print_table(timed(seeds), "Training on 23,000 rows")
        return
    ledger = Ledger("table_model")
    for name in TABLES:
        rows = [
            {
                "method": method,
                **ledger.once(partial(compared, name, method, seed), table=name, method=method, seed=seed)[0],
            }
            for method, seed in product((*GRIDS, "TableModel"), range(seeds))
        ]
        print_table(pd.DataFrame(rows).groupby("method", sort=False).agg(recipe.spread, 4).reset_index(), name)
    print_table(pd.DataFrame(ledger.once(breaches, pairs=PAIRS)), "Credit: pairs in which the risk should rise")


if __name__ == "__main__":
    recipe.run(main)
