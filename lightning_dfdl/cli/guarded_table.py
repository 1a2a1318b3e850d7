"""A table of predictions behind the guard."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lightning_dfdl.cli.workspace import OTHER, Data
from lightning_dfdl.errors import DataError, RuleError
from lightning_dfdl.reporting.terminal import printable
from lightning_dfdl.rules import RuleSet
from lightning_dfdl.rules.predictions import Floats
from lightning_dfdl.serving import Guard

_SHOWN = 10
_NO_PREFERENCE = (
    "Its prediction breaks {}, and does not say which of the allowed answers the model prefers. "
    "Give --labels, and a --prediction column of probabilities for each."
)


class GuardedTable:
    """The guard's decisions on a table of probabilities, of values or of labels."""

    def __init__(self, rules: RuleSet, data: Data, leave_out: Sequence[str], time_limit: float) -> None:
        self._data, self._space = data, rules.compiled.space
        predictions = data.outcomes.read(self._space)["predictions"]
        first = next((value for value in predictions if value not in (None, [])), "")
        self._scored = not isinstance(first[0] if isinstance(first, list) else first, str)
        self._on_scores = {
            rule.name
            for rule, terms in zip(rules, rules.compiled.terms, strict=True)
            if any(t.on_scores for t in terms)
        }
        self._refuse_unenforceable(rules, leave_out)
        guard = Guard(rules, leave_out=leave_out, on_failure="abstain", time_limit=time_limit, precision="float32")
        records = data.frame
        if self._scored:
            scores = [np.full(np.size(first), np.nan) if value is None else np.ravel(value) for value in predictions]
            self._decided = guard.apply(np.array(scores), records, outputs="probabilities")
            self._problems = dict(self._decided.problems)
            return
        # Labels rank nothing. An answer counts only if it is the same under two opposite rankings.
        ramp = np.linspace(1, 1.0001, len(self._space.atoms)) ** 2
        logits = self._as_logits(predictions)
        self._decided, other = (guard.apply(logits * own, records, outputs="logits") for own in (ramp, ramp[::-1]))
        chosen = self._decided.predictions
        open_rows = (chosen != other.predictions).reshape(len(chosen), -1).any(axis=1)
        if self._space.single and OTHER in self._space.atoms:
            open_rows |= chosen == self._space.atom_ids[OTHER]
        self._problems = {
            **{row: _NO_PREFERENCE.format(self._decided.explain(row)) for row in np.flatnonzero(open_rows).tolist()},
            **self._decided.problems,
            **{row: "It has no prediction." for row, value in enumerate(predictions) if value is None},
        }

    def _refuse_unenforceable(self, rules: RuleSet, leave_out: Sequence[str]) -> None:
        lines = []
        for rule, terms in zip(rules, rules.compiled.terms, strict=True):
            if rule.level != "must" or rule.name in leave_out:
                continue
            if any(term.paired for term in terms):
                lines.append(f"The must {rule.name!r} compares two inputs, which a table of predictions cannot.")
            elif rule.name in self._on_scores and not self._scored:
                lines.append(f"The must {rule.name!r} bounds a probability, and the predictions are only labels.")
        if lines:
            raise RuleError("\n".join([*lines, "To go on without that guarantee, name each with --leave-out."]))

    def _as_logits(self, predictions: Sequence[Any]) -> Floats:
        logits = np.full((len(predictions), len(self._space.atoms)), -30.0)
        for row, value in enumerate(predictions):
            if value is None:
                logits[row] = np.nan
            else:
                names = [value] if isinstance(value, str) else value
                logits[row, [self._space.atom_ids[name] for name in names]] = 30
        return logits

    def check(self) -> None:
        """Refuse a table in which some row has no safe answer."""
        if rows := sorted(self._problems):
            lines = [f"row {self._data.table.numbers[row]}: {self._problems[row]}" for row in rows[:_SHOWN]]
            head = f"{self._data.table.path}: {len(rows):,} of its rows cannot be decided, so nothing was written."
            raise DataError("\n".join([head, *lines, "To give such rows an empty decision, pass --abstain."]))

    def _decision(self, predicted: Any) -> Any:
        if self._space.regression:
            return float(predicted) if self._space.width == 1 else ", ".join(f"{value:.10g}" for value in predicted)
        if self._space.single:
            return self._space.atoms[predicted]
        return ", ".join(self._space.atoms[label] for label in np.flatnonzero(predicted))

    def columns(self) -> dict[str, list[Any]]:
        """Return the columns to add: the decision, the reason, any guarded probabilities and the broken shoulds."""
        decided, rows = self._decided, range(len(self._decided))

        def answered(values: Any) -> list[Any]:
            return [None if row in self._problems else values[row] for row in rows]

        found = {
            "decision": answered([self._decision(predicted) for predicted in decided.predictions]),
            "reason": [
                f"No decision. {self._problems[row]}" if row in self._problems else decided.explain(row) for row in rows
            ],
        }
        if self._scored and (not self._space.regression or self._space.width > 1):
            names = (self._space.atoms or self._space.labels)[-decided.scores.shape[1] :]
            found |= {
                f"guarded {name}": answered(own.tolist()) for name, own in zip(names, decided.scores.T, strict=True)
            }
        unjudged = set() if self._scored else self._on_scores
        broken = ["; ".join(name for name in names if name not in unjudged) for names in decided.broken]
        return found | {"still breaks": answered(broken)}

    def summary(self, out: Path) -> str:
        """Say what was done."""
        reasons = [names for row, names in enumerate(self._decided.reasons) if names and row not in self._problems]
        counts = Counter(name for names in reasons for name in names).most_common()
        head = f"{len(self._decided):,} rows: {len(reasons):,} changed, {len(self._problems):,} without a decision."
        return "\n".join(map(printable, [head, *(f"  {name}: {count:,}" for name, count in counts), f"Wrote {out}"]))
