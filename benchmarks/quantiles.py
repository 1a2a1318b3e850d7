"""Nine quantile regressions, fitted apart, cross. What does mending that cost in pinball loss?

The guard is set beside sorting each row's values, the usual remedy.
"""

from itertools import pairwise

import numpy as np
import pandas as pd
from sklearn.datasets import load_diabetes
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import mean_pinball_loss
from sklearn.model_selection import train_test_split

from lightning_dfdl import Guard, Rule, RuleSet
from lightning_dfdl.rules import Always, AtMost
from lightning_dfdl.tasks import recipe

LEVELS = {f"q{percent}": percent / 100 for percent in range(10, 100, 10)}


def main(seeds: int = 5) -> None:
    order = [Rule(f"{low}, {high}", Always(), AtMost(low, high), level="must") for low, high in pairwise(LEVELS)]
    guard, found = Guard(RuleSet(order, LEVELS, regression=True)), []
    for seed in range(seeds):
        train, test, known, truth = train_test_split(*load_diabetes(return_X_y=True), random_state=seed)
        models = (HistGradientBoostingRegressor(loss="quantile", quantile=q, max_depth=3) for q in LEVELS.values())
        plain = np.column_stack([model.fit(train, known).predict(test) for model in models])
        for way, values in (("plain", plain), ("sorted", np.sort(plain)), ("guarded", guard.apply(plain).scores)):
            losses = [mean_pinball_loss(truth, own, alpha=q) for own, q in zip(values.T, LEVELS.values(), strict=True)]
            found.append({"way": way, "crossed": (np.diff(values) < 0).any(axis=1).mean(), "pinball": np.mean(losses)})
    print(pd.DataFrame(found).groupby("way", sort=False).agg(["mean", "std"]).round(3))


if __name__ == "__main__":
    recipe.run(main)
