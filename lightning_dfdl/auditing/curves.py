"""The score along each direction's sweep, for the report."""

from collections import defaultdict

import numpy as np
import pandas as pd

from lightning_dfdl.auditing.examples import score_name
from lightning_dfdl.drawing.maker import Tries
from lightning_dfdl.drawing.sweeps import Sweep
from lightning_dfdl.rules.predictions import Floats, Ints, Predictions
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.rules.terms import Trend


class Curves:
    """Keeps the mean score at each point that all sweeps share, and the sweep of the row that falls most."""

    def __init__(self, rules: RuleSet) -> None:
        self._rules, self._sweeps = rules, dict[int, Sweep]()
        self._shared = defaultdict[int, list["pd.Series[float]"]](list)
        self._worst: dict[int, tuple[float, pd.Series[float]]] = {}

    def _trend(self, rule_index: int) -> Trend:
        return next(term for term in self._rules.compiled.terms[rule_index] if isinstance(term, Trend))

    def add(
        self, rule_index: int, sweep: Sweep, points: Floats, tries: Tries, said: Predictions, first: Ints, second: Ints
    ) -> None:
        """Note some rows' sweeps, given the two tries of each one's worst pair."""
        trend, values = self._trend(rule_index), points[tries.rows, tries.attempts]
        scores = pd.Series(np.where(said.valid, said.mass(trend.atoms), np.nan), values)
        self._sweeps[rule_index] = sweep
        self._shared[rule_index].append(scores[np.isin(values, sweep.grid(tries.frame))])
        falls = np.nan_to_num(trend.sign * (scores.to_numpy()[first] - scores.to_numpy()[second]), nan=np.inf)
        if len(falls) and falls.max() > self._worst.get(rule_index, (-np.inf,))[0]:
            row = scores[tries.rows == tries.rows[first[falls.argmax()]]]
            self._worst[rule_index] = falls.max(), row[~row.index.duplicated()]

    def frame(self) -> pd.DataFrame | None:
        """Return ``rule, field, score_of, line, value, score``."""
        found = []
        for rule_index, (_, worst) in self._worst.items():
            lines = {"mean": pd.concat(self._shared[rule_index]).groupby(level=0).mean(), "worst row": worst}
            curve = pd.concat(lines, names=["line", "value"]).reset_index(name="score")
            field, curve["value"] = self._sweeps[rule_index].axis(curve["value"].to_numpy())
            score_of = score_name(self._rules.compiled.space, self._trend(rule_index).atoms)
            curve = curve.assign(rule=self._rules[rule_index].name, field=field, score_of=score_of)
            found.append(curve[["rule", "field", "score_of", "line", "value", "score"]])
        return pd.concat(found, ignore_index=True) if found else None
