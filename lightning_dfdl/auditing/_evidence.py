"""From predictions on real rows and on counterfactuals to the tables of an audit."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_dfdl.auditing._bounds import interval
from lightning_dfdl.auditing.coverage import label_counts
from lightning_dfdl.auditing.result import Audit
from lightning_dfdl.rules.adherence import LABELS_ON, ROWS, Tally
from lightning_dfdl.rules.consequences import describe_all
from lightning_dfdl.rules.predictions import Predictions
from lightning_dfdl.rules.rule import parts
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.rules.space import Bools, Floats, Ints, OutputSpace
from lightning_dfdl.rules.targets import as_predictions, by_name, read_targets
from lightning_dfdl.rules.terms import obeyed

_EXAMPLE_LENGTH = 500


def of_labels(labels: Sequence[Any], space: OutputSpace) -> Predictions:
    """Read predictions that are given as targets are."""
    read = read_targets(space, by_name(space, labels))
    return as_predictions(space, read) if read.ndim == 1 else space.predictions(read, logits=False)


def joined(batches: Sequence[Predictions]) -> Predictions:
    """Put batches end to end."""
    return Predictions(*map(np.concatenate, list(zip(*batches, strict=True))[:3]), batches[0].kind)  # type: ignore[call-arg, arg-type]


class Made(NamedTuple):
    """Predictions on counterfactuals, each with the row that it was made from and its rule."""

    predictions: Predictions
    rows: Ints
    numbers: Ints
    dropped: Ints


@dataclass
class Evidence:
    """All that was seen. ``rows`` and ``numbers`` pair each real row with each rule that it matches."""

    rules: RuleSet
    real: Predictions
    rows: Ints
    numbers: Ints
    targets: Floats | None = None
    made: Made | None = None
    groups: Sequence[Any] | None = None

    def audit(self, confidence: float, examples: int, record: Callable[[int], Any]) -> Audit:
        """Return the result. It holds raw rows only if ``examples`` asks for some."""
        tally, everyone = Tally(self.rules), np.ones(len(self.real.on), dtype=bool)
        by_group = None
        if self.groups is not None:
            names = np.array(
                [str(group.item() if hasattr(group, "item") else group) for group in self.groups], dtype=object
            )
            tables = {name: self._table(tally, names == name, confidence) for name in sorted(set(names))}
            by_group = pd.concat(tables, names=["group"]).reset_index(0).reset_index(drop=True)
        return Audit(
            table=self._table(tally, everyone, confidence),
            by_group=by_group,
            examples=self._examples(tally, examples, record) if examples else None,
            certified=None,
            metrics=self._task_metrics(),
            rows=len(everyone),
            confidence=confidence,
            rules_hash=self.rules.fingerprint,
        )

    def _counterfactual_counts(self, tally: Tally, chosen: Bools) -> Ints:
        if self.made is None:
            return tally.zeros()
        made, original = self.made.predictions, self.real.take(self.made.rows)
        places = np.flatnonzero(chosen[self.made.rows])
        return tally.count(made, places, self.made.numbers[places], original)

    def _table(self, tally: Tally, chosen: Bools, confidence: float) -> pd.DataFrame:
        rules, each = self.rules, range(len(self.rules))
        rows, numbers = self.rows[chosen[self.rows]], self.numbers[chosen[self.rows]]
        real = tally.count(self.real, rows, numbers)
        made = self._counterfactual_counts(tally, chosen)
        labels = tally.zeros() if self.targets is None else label_counts(rules, tally, self.targets, rows, numbers)
        table = {
            "rule": [rule.name for rule in rules],
            "then": [describe_all(parts(rule)) for rule in rules],
            "support": np.bincount(numbers, minlength=len(rules)),
            "label_agreement": tally.scores(labels),
        }
        for prefix, counts in (("", real), ("counterfactual_", made)):
            if prefix:
                table["counterfactuals"] = counts[tally.starts[:-1] + ROWS]
            table[f"{prefix}adherence"] = tally.scores(counts)
            table[f"{prefix}lower"], table[f"{prefix}upper"] = zip(
                *(interval(tally, counts, number, confidence) for number in each), strict=True
            )
        table["dropped"] = self.made.dropped if self.made is not None and chosen.all() else [0] * len(rules)
        table["observed"] = [
            self._observed(self.real.on[rows[numbers == number]], tally, real, number) for number in each
        ]
        if rules.multilabel:  # switching every label on would score 100%
            both = real + made
            table["labels_per_row"] = [
                own[LABELS_ON] / own[ROWS] if (own := tally.of_rule(both, number))[ROWS] else math.nan
                for number in each
            ]
        return pd.DataFrame({**table, "source": [rule.source for rule in rules]})

    def _observed(self, on: Bools, tally: Tally, counts: Ints, number: int) -> str:
        """Return the frequencies of the predictions on a rule's rows: of its own concepts, or of the commonest."""
        if not len(on):
            return ""
        soft = tally.soft[number]
        if soft:
            names, shares = [*soft[0].names, "other"], next(tally.distributions(counts, number))[1] / len(on)
            shown = [place for place, share in enumerate(shares) if share or place < len(names) - 1]
        else:
            names, shares = list(self.rules.compiled.space.atoms), on.mean(axis=0)
            shown = [int(place) for place in np.argsort(-shares, kind="stable")[:4] if shares[place]]
        return ", ".join(f"{names[place]} {100 * shares[place]:.3g}%" for place in shown) or "none"

    def _task_metrics(self) -> dict[str, float]:
        space = self.rules.compiled.space
        if self.targets is None or np.isnan(self.targets).all():
            return {}
        known = ~np.isnan(self.targets).all(axis=1)
        targets, on = self.targets[known], self.real.on[known]
        if space.regression:
            return {"RMSE": float(np.sqrt(np.mean(np.square(self.real.scores[known, 0] - targets[:, 0]))))}
        truth = as_predictions(space, targets).on
        if space.single:
            return {"accuracy": float((on & truth).any(axis=1).mean())}
        on = on & ~np.isnan(targets)
        return {"micro F1": float(2 * (on & truth).sum() / max(on.sum() + truth.sum(), 1))}

    def _examples(self, tally: Tally, count: int, record: Callable[[int], Any]) -> pd.DataFrame:
        found, atoms = [], np.array(self.rules.compiled.space.atoms, dtype=object)
        for number, rule in enumerate(self.rules):
            rows = self.rows[self.numbers == number]
            for row in rows[~obeyed(tally.terms[number], self.real.take(rows))][:count]:
                found.append(
                    (rule.name, int(row), str(record(int(row)))[:_EXAMPLE_LENGTH], ", ".join(atoms[self.real.on[row]]))
                )
        return pd.DataFrame(found, columns=["rule", "row", "record", "predicted"])
