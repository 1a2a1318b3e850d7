"""What the guard would do to the real rows of an audit."""

import numpy as np

from lightning_dfdl.auditing.task import TaskFigures
from lightning_dfdl.errors import SetupError
from lightning_dfdl.frames import Frame
from lightning_dfdl.rules.predictions import Floats, Predictions
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.rules.targets import Targets
from lightning_dfdl.serving import Guard


class GuardEffect:
    """Counts the rows that the guard changes, and scores its answers. A row on which it abstains counts as junk.

    Musts that compare two inputs are left out, since one row's scores cannot be made to obey them.
    """

    def __init__(self, rules: RuleSet, rows: int) -> None:
        musts = {
            rule.name: terms for rule, terms in zip(rules, rules.compiled.terms, strict=True) if rule.level == "must"
        }
        paired = [name for name, terms in musts.items() if any(term.paired for term in terms)]
        if len(paired) == len(musts):
            raise SetupError(
                "The guard has nothing to enforce: no must speaks of a single row. "
                "Give such a rule the level 'must', or audit without the guard."
            )
        self._guard = Guard(rules, leave_out=paired, on_failure="abstain")
        self._space, self.guaranteed = rules.compiled.space, self._guard.guaranteed(rules)
        self._task, self._rows = TaskFigures(self._space, rows), 0
        self._counts, self._by_rule = np.zeros(3), np.zeros(len(rules))

    def add(self, said: Predictions, targets: Targets, records: Frame) -> None:
        """Guard some rows."""
        if not said.scored:
            raise SetupError("The guard changes scores, and the predictions are only labels. Give probabilities.")
        decided = self._guard.apply(said.scores, records, outputs="probabilities")
        guarded = self._space.predictions(decided.scores, logits=False)
        answered = ~decided.abstained
        other_decision = (guarded.on != said.on).any(axis=1)
        self._counts += [(decided.changed & answered).sum(), (other_decision & answered).sum(), (~answered).sum()]
        self._by_rule += decided.changed_by.sum(axis=0)
        self._rows += len(records)
        self._task.add(guarded, targets)

    def by_rule(self) -> Floats:
        """Return how many rows each rule changed, or NaN for a rule that is not enforced."""
        return np.where(np.isin(np.arange(len(self._by_rule)), self._guard.musts), self._by_rule, np.nan)

    def figures(self) -> dict[str, float]:
        """Return the shares of rows that were changed or abstained on, and the task's figures of the answers."""
        shares = zip(("scores changed", "decisions changed", "abstained"), self._counts / self._rows, strict=True)
        return {name: float(share) for name, share in shares} | self._task.metric() | self._task.of_scores()[0]
