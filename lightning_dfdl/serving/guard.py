"""The guard: no must is broken in service, and each change has a reason."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from lightning_dfdl.errors import DataError, RuleError, SetupError, suggest
from lightning_dfdl.rules import Rule, RuleSet, SetField
from lightning_dfdl.rules.positions import check_whole_rows
from lightning_dfdl.rules.predictions import Bools, Floats
from lightning_dfdl.rules.ruleset import check_rules
from lightning_dfdl.rules.terms import SameDecision, Shares, Steady, Term, obeyed
from lightning_dfdl.serving.arrays import NUMPY, ROUNDING, Form
from lightning_dfdl.serving.conditions import Conditions, is_unconditional
from lightning_dfdl.serving.decided import Decided
from lightning_dfdl.serving.enforcer import CONFLICT, JUNK, UNREADABLE, Enforced, Enforcer
from lightning_dfdl.serving.multilabel import MultiLabel
from lightning_dfdl.serving.regression import Regression
from lightning_dfdl.serving.scores import GivenScores, are_logits
from lightning_dfdl.serving.single import SingleLabel

if TYPE_CHECKING:
    from lightning_dfdl.serving.module import GuardedModel

Outputs = Literal["logits", "probabilities"]


class Guard:
    """Changes a prediction where a must requires it, and as little as it can. Shoulds are reported, and hints ignored.

    Args:
        rules: The rules.
        leave_out: The names of musts not to enforce. One that cannot be enforced, such as a direction, has to be here.
        on_failure: What happens to a row that has no safe answer: its scores are NaN, a must reads a missing value, or
            its musts conflict. ``"raise"`` gives an error that names the row, and ``"abstain"`` marks the row.
        time_limit: The most seconds that the search for one row's answer may take, after which the row fails.
        precision: A changed row still obeys once it is rounded to this format, for which it moves a little further.
        hierarchy: Where implications between single labels are all that ties some labels together, ``"lift"`` turns on
            what is implied. ``"nearest"`` may turn off what implies it instead, whichever moves the logits less.

    Attributes:
        musts: The numbers of the rules that it enforces on each row.
        averaged: The numbers of the ``Unchanged`` musts, which only ``wrap`` can enforce.

    >>> from lightning_dfdl.rules import Between, Never
    >>> minors = Rule("minors", Between(high=17, field="age"), Never("approve"), level="must")
    >>> guard = Guard(RuleSet([minors], labels=["approve", "review", "decline"]))
    >>> decided = guard.apply([[2.0, 1.0, -1.0], [2.0, 1.0, -1.0]], [{"age": 16}, {"age": 40}])
    >>> decided.predictions.tolist(), decided.reasons
    ([1, 0], [['minors'], []])
    """

    def __init__(
        self,
        rules: RuleSet,
        *,
        leave_out: str | Iterable[str] = (),
        on_failure: Literal["raise", "abstain"] = "raise",
        time_limit: float = 5.0,
        precision: Literal["bfloat16", "float16", "float32"] = "float16",
        hierarchy: Literal["lift", "nearest"] = "lift",
    ) -> None:
        check_rules(rules)
        check_whole_rows(rules, "the guard", "Leave the rule out.")
        _check_choice("on_failure", on_failure, ("raise", "abstain"))
        _check_choice("precision", precision, [name for name in ROUNDING if name != "float64"])
        _check_choice("hierarchy", hierarchy, ("lift", "nearest"))
        if not (isinstance(time_limit, Real) and time_limit > 0):
            raise SetupError(f"time_limit is {time_limit!r}. Give a number of seconds above 0.")
        self.rules, self.on_failure, self.time_limit, self.precision = rules, on_failure, time_limit, precision
        self.leave_out = (leave_out,) if isinstance(leave_out, str) else tuple(leave_out)
        self._sources = {rule.name: rule.source for rule in rules}
        for name in self.leave_out:
            if name not in self._sources:
                raise RuleError(f"leave_out names {name!r}, which is no rule. {suggest(name, self._sources)}")
        self.space, terms = rules.compiled.space, rules.compiled.terms
        kept = [n for n, rule in enumerate(rules) if rule.level == "must" and rule.name not in self.leave_out]
        _refuse_unenforceable([(rules[n], terms[n]) for n in kept])
        own = [tuple(t for t in rule_terms if not t.paired and not isinstance(t, Shares)) for rule_terms in terms]
        self.musts = [n for n in kept if own[n]]
        self.averaged = [n for n in kept if any(term.paired for term in terms[n])]
        reported = set(range(len(rules))) - set(kept)
        self._reported = {n: own[n] for n in sorted(reported) if own[n] and rules[n].level != "hint"}
        self.conditions = Conditions([rules[n] for n in self.musts], strict=True)
        self._other_conditions = Conditions([rules[n] for n in self._reported], strict=False)
        task = SingleLabel if self.space.single else partial(MultiLabel, lift=hierarchy == "lift")
        self.enforcer: Enforcer = (Regression if self.space.regression else task)(
            self.space, [own[n] for n in self.musts], [is_unconditional(rules[n]) for n in self.musts]
        )

    def __repr__(self) -> str:
        return f"Guard({len({*self.musts, *self.averaged})} musts of {len(self.rules)} rules)"

    def apply(self, scores: Any, records: Any = None, *, outputs: Outputs | None = None, first_row: int = 0) -> Decided:
        """Return decisions that obey every must. A row that already obeys keeps its scores bit for bit.

        Args:
            scores: (rows, labels) logits or probabilities, as a tensor, an array or lists. A model with one output may
                give (rows,).
            records: What the conditions read: a list with a record for each row, a DataFrame, a dict of columns, or a
                (rows, fields) array or tensor. Rules without conditions need none.
            outputs: The kind of the scores, in place of the rule set's. If neither says, and the scores do not show it,
                an answer that depends on the kind is an error.
            first_row: The number by which an error calls the first row.

        Raises:
            DataError: A row has no safe answer, and ``on_failure`` is ``"raise"``.
        """
        if self.averaged:
            names = [self.rules[n].name for n in self.averaged]
            raise RuleError(
                f"Scores alone cannot keep {_listing(names)} unchanged, since that takes the model's answer for other "
                f"inputs. Use Guard(rules).wrap(model), or Guard(rules, leave_out={names})."
            )
        given = GivenScores(scores, self.space)
        matches, unreadable = self.conditions.match(records, len(given.values))
        return self.decide(given, matches, unreadable, records, outputs=outputs, first_row=first_row)

    def wrap(
        self,
        model: Callable[..., Any],
        fields: Sequence[Any] | None = None,
        *,
        scaler: Any = None,
        categories: Mapping[Any, Sequence[Any]] | None = None,
        decisions: bool = False,
    ) -> "GuardedModel":
        """Return an ``nn.Module`` from inputs to guarded scores, which exports with ``torch.export`` and to ONNX.

        It also enforces an ``Unchanged`` over the values of a ``SetField``, by averaging the model over them.

        Args:
            model: From a (rows, fields) tensor, or any other inputs, to (rows, labels) scores.
            fields: The name of each column of the inputs. Defaults to the names that the scaler was fitted on.
            scaler: A fitted scikit-learn scaler, or a module, from raw inputs to the model's. Rules read the raw ones.
            categories: For a field that rules read as text, its values. The inputs hold a value's place in that list.
            decisions: Whether to return the predictions beside the scores, so that no caller has to derive them.

        >>> import torch
        >>> from lightning_dfdl.rules import Between
        >>> rules = RuleSet([Rule("minors", Between(high=17, field="age"), "no", level="must")], labels=["yes", "no"])
        >>> served = Guard(rules).wrap(torch.nn.Linear(2, 2), fields=["age", "income"])
        >>> served(torch.tensor([[16.0, 2.5]])).argmax(dim=1)
        tensor([1])
        """
        from lightning_dfdl.serving.module import GuardedModel

        return GuardedModel(self, model, fields, scaler, categories, decisions)

    def decide(
        self,
        given: GivenScores,
        matches: Bools,
        unreadable: dict[int, str],
        records: Any = None,
        *,
        outputs: Outputs | None = None,
        first_row: int = 0,
    ) -> Decided:
        """The second half of ``apply``, given the (rows, musts) matches and what is wrong with any row's record."""
        before = given.values
        if unreadable:
            self._fail(unreadable, first_row)
            before[list(unreadable)] = np.nan
        form, (after, changed, failures) = self._enforce(given, matches, outputs)
        failures[list(unreadable)] = UNREADABLE
        failed = failures > 0
        problems = self._problems(failures, matches, form, unreadable) if failed.any() else {}
        self._fail(problems, first_row)
        with np.errstate(invalid="ignore"):
            predictions = self.enforcer.decisions(NUMPY, after, form)
        predictions = predictions.astype(np.float64 if self.space.regression else np.int64)
        after[failed], predictions[failed] = np.nan, np.nan if self.space.regression else -1
        try:
            others: Any = self._other_conditions.match(records, len(before)) if self._reported else None
        except (RuleError, SetupError) as error:  # a should never holds up an answer
            others = error
        return Decided(
            given.like(predictions),
            given.shaped(after),
            given.like(changed.copy()),
            given.like(failed.copy()),
            problems,
            self._sources,
            blame=partial(self._blame, before, after, matches, changed, form),
            review=partial(self._review, after, matches, others, failed, form),
        )

    def _enforce(self, given: GivenScores, matches: Bools, outputs: Outputs | None) -> tuple[Form, Enforced]:
        """Where the kind of the scores is in doubt, both readings have to give the same answer."""
        _check_choice("outputs", outputs, (None, "logits", "probabilities"))
        kind, space, stop = (
            outputs or (self.space.declared and self.space.outputs),
            self.space,
            self.on_failure == "raise",
        )
        logits = space.regression or (kind == "logits" if kind else are_logits(given.values, space))
        forms = [Form(own, given.dtype, self.precision) for own in ((True, False) if logits is None else (logits,))]
        results = [self.enforcer.enforce(given.values, matches, form, self.time_limit, stop=stop) for form in forms]
        if logits is None:
            answered = (results[0].failures == 0) | (results[1].failures == 0)
            first, second = (
                self.enforcer.decisions(NUMPY, r.scores[answered], f) for r, f in zip(results, forms, strict=True)
            )
            if (first != second).any() or not np.array_equal(results[0].scores, results[1].scores, equal_nan=True):
                raise SetupError(
                    "Every score lies in [0, 1], so they may be probabilities or logits, and the answer depends on "
                    "which. Pass outputs='probabilities' or outputs='logits' to RuleSet."
                )
        return forms[0], results[0]

    def _fail(self, problems: dict[int, str], first_row: int) -> None:
        if problems and self.on_failure == "raise":
            row = min(problems)
            raise DataError(
                f"The guard has no answer for row {first_row + row}. {problems[row]} "
                "To go on without such rows, pass on_failure='abstain'."
            )

    def _problems(self, failures: Any, matches: Bools, form: Form, unreadable: dict[int, str]) -> dict[int, str]:
        found, conflicts, deadline = {}, dict[bytes, str](), time.monotonic() + self.time_limit
        for row in np.flatnonzero(failures).tolist():
            if failures[row] == UNREADABLE:
                found[row] = unreadable[row]
            elif failures[row] == JUNK:
                found[row] = f"Its scores hold NaN or {'infinity' if form.logits else 'a probability outside [0, 1]'}."
            elif failures[row] == CONFLICT:
                if (pattern := matches[row].tobytes()) not in conflicts:
                    conflicts[pattern] = self._conflict([self.musts[n] for n in np.flatnonzero(matches[row])], deadline)
                found[row] = conflicts[pattern]
            else:
                found[row] = (
                    f"The search for labels that obey the musts met its time limit of {self.time_limit:g} s. "
                    "Raise time_limit, or simplify the rules."
                )
        return found

    def _conflict(self, numbers: list[int], deadline: float) -> str:
        """Name the musts that a conflict needs, as far as there is time to find them."""
        for number in list(numbers):
            others = [other for other in numbers if other != number]
            if time.monotonic() < deadline and not self.rules.compiled.agree(others):
                numbers = others
        names = _listing([self.rules[number].name for number in numbers])
        return f"No prediction obeys {names}. Narrow a `when` so that they never meet, or lower one to a should."

    def _blame(self, before: Floats, after: Floats, matches: Bools, changed: Bools, form: Form) -> Bools:
        table, rows = np.zeros((len(before), len(self.rules)), dtype=bool), np.flatnonzero(changed)
        with np.errstate(all="ignore"):
            places, checks = np.nonzero(self.enforcer.blamed(before[rows], after[rows], matches[rows], form))
        table[rows[places], np.array(self.musts, dtype=np.int64)[self.enforcer.owners[checks]]] = True
        return table

    def _review(self, after: Floats, matches: Bools, others: Any, failed: Bools, form: Form) -> Bools:
        """Return which of the rules that are not enforced each answer breaks."""
        if isinstance(others, Exception):
            raise others
        table = np.zeros((len(after), len(self.rules)), dtype=bool)
        if others is None:
            return table
        matched, problems = others
        if rows := [row for row in problems if not failed[row]]:
            raise RuleError(f"The shoulds cannot be checked on row {min(rows)}. {problems[min(rows)]}")
        predicted = self.space.predictions(after, logits=form.logits)
        for place, (number, terms) in enumerate(self._reported.items()):
            table[:, number] = matched[:, place] & ~failed & ~obeyed(terms, predicted)
        agree: dict[tuple[int, bytes], bool] = {}
        for row, number in np.argwhere(table).tolist():
            if self.rules[number].level == "should" and matches[row].any():
                if (key := (number, matches[row].tobytes())) not in agree:
                    agree[key] = self.rules.compiled.agree([number, *np.array(self.musts)[matches[row]]])
                table[row, number] = agree[key]
        return table


def _check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise SetupError(f"{name} is {value!r}. {suggest(value, filter(None, choices))}")


def _listing(names: Sequence[str]) -> str:
    more = f" and {len(names) - 10} more" if len(names) > 10 else ""
    return f"the must{'s' * (len(names) > 1)} {', '.join(map(repr, names[:10]))}{more}"


def _refuse_unenforceable(musts: Sequence[tuple[Rule, Sequence[Term]]]) -> None:
    reasons = {}
    for rule, terms in musts:
        paired = [term for term in terms if term.paired]
        if not all(isinstance(term, SameDecision | Steady) for term in paired):
            reasons[rule.name] = "a direction speaks of every pair of inputs, and the guard sees one"
        elif paired and type(rule.counterfactual) is not SetField:
            reasons[rule.name] = "Unchanged can be enforced only over the listed values of a SetField"
    if reasons:
        lines = "".join(f"The guard cannot enforce the must {name!r}: {why}.\n" for name, why in reasons.items())
        raise RuleError(f"{lines}To serve without that guarantee, pass leave_out={list(reasons)}.")
