"""The guard: no must is broken in service, and each change has a reason."""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from lightning_dfdl.errors import DataError, RuleError, SetupError, suggest
from lightning_dfdl.frames import Field
from lightning_dfdl.frames.frame import is_table
from lightning_dfdl.migrations.guards import guard_arguments
from lightning_dfdl.rules import Rule, RuleSet, SetField
from lightning_dfdl.rules.predictions import Bools, Floats
from lightning_dfdl.rules.ruleset import check_rules, same_rules
from lightning_dfdl.rules.terms import Linear, SameDecision, Shares, Steady, Term, columns_read
from lightning_dfdl.serving.arrays import NUMPY, ROUNDING, Form
from lightning_dfdl.serving.decided import Decided
from lightning_dfdl.serving.enforcer import Enforced, Enforcer
from lightning_dfdl.serving.matching import Matching, is_unconditional
from lightning_dfdl.serving.multilabel import MultiLabel
from lightning_dfdl.serving.positions import by_position, label_axis_of, padding_of
from lightning_dfdl.serving.projection import Projection
from lightning_dfdl.serving.reasons import IN_DOUBT, Case, listing
from lightning_dfdl.serving.regression import Regression
from lightning_dfdl.serving.scores import GivenScores, are_logits
from lightning_dfdl.serving.single import SingleLabel
from lightning_dfdl.tables.sheet import key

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
        label_axis: In scores per token or pixel, the axis of the labels. Needed only where the shape leaves doubt.

    Attributes:
        musts: The numbers of the rules that it enforces on each row.
        columns: Those that their bounds read.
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
        label_axis: Literal[1, -1] | None = None,
    ) -> None:
        check_rules(rules)
        _check_choice("on_failure", on_failure, ("raise", "abstain"))
        _check_choice("precision", precision, [name for name in ROUNDING if name != "float64"])
        _check_choice("hierarchy", hierarchy, ("lift", "nearest"))
        _check_choice("label_axis", label_axis, (None, 1, -1))
        if not (isinstance(time_limit, int | float) and time_limit > 0):
            raise SetupError(f"time_limit is {time_limit!r}. Give a number of seconds above 0.")
        self.rules, self.on_failure, self.time_limit, self.precision = rules, on_failure, time_limit, precision
        self.leave_out = (leave_out,) if isinstance(leave_out, str) else tuple(leave_out)
        self.hierarchy, self.label_axis = hierarchy, label_axis
        self._sources = {rule.name: rule.source for rule in rules}
        for name in self.leave_out:
            if name not in self._sources:
                raise RuleError(f"leave_out names {name!r}, which is no rule. {suggest(name, self._sources)}")
        self.space, terms, matched = rules.compiled.space, rules.compiled.terms, rules.compiled.rules
        kept = [n for n, rule in enumerate(rules) if rule.level == "must" and rule.name not in self.leave_out]
        if not kept and not self.leave_out:
            raise RuleError("The guard has nothing to enforce, since no rule is a must. Give one the level 'must'.")
        _refuse_unenforceable([(rules[n], terms[n]) for n in kept])
        own = [tuple(t for t in rule_terms if not t.paired and not isinstance(t, Shares)) for rule_terms in terms]
        self.musts = [n for n in kept if own[n]]
        self.averaged = [n for n in kept if any(term.paired for term in terms[n])]
        reported = set(range(len(rules))) - set(kept)
        self._reported = {n: own[n] for n in sorted(reported) if own[n] and rules[n].level != "hint"}
        self._enforced, self._others = ([matched[n] for n in own] for own in (self.musts, self._reported))
        self._placed = [rule for rule in self._enforced if rule.where is not None]
        self.conditions = Matching(self._enforced, rules.compiled.conditions.door, strict=True)
        self.other_conditions = Matching(self._others, rules.compiled.conditions.door, strict=False)
        self.columns = columns_read(term for n in self.musts for term in own[n])
        task = SingleLabel if self.space.single else partial(MultiLabel, lift=hierarchy == "lift")
        sums = self.space.width > 1 or any(isinstance(term, Linear) for n in self.musts for term in own[n])
        self.enforcer: Enforcer = (task if not self.space.regression else Projection if sums else Regression)(
            self.space,
            [own[n] for n in self.musts],
            [is_unconditional(matched[n]) and rules[n].where is None for n in self.musts],
        )

    def __getstate__(self) -> dict[str, Any]:
        settings = ("leave_out", "on_failure", "time_limit", "precision", "hierarchy", "label_axis")
        return {name: getattr(self, name) for name in ("rules", *settings)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Guard.__init__(self, **guard_arguments(state))

    def guaranteed(self, rules: RuleSet) -> dict[str, str]:
        """Return those of some rules that it enforces on every input, each with the reason."""
        enforced = (self.rules[rule_index].name for rule_index in {*self.musts, *self.averaged})
        return dict.fromkeys(same_rules(self.rules, rules, enforced), "the guard enforces it")

    def __repr__(self) -> str:
        return f"Guard({len({*self.musts, *self.averaged})} musts of {len(self.rules)} rules)"

    def apply(
        self,
        scores: Any,
        records: Any = None,
        *,
        inputs: Any = None,
        outputs: Outputs | None = None,
        row_numbers: Sequence[int] | None = None,
    ) -> Decided:
        """Return decisions that obey every must. A row that already obeys keeps its scores bit for bit.

        Args:
            scores: (rows, labels) logits or probabilities, as a tensor, an array, lists, or a table whose columns
                name the labels. A model with one output may
                give (rows,). A tagger or a segmenter gives (rows, *positions, labels) or (rows, labels, *positions).
            records: What the conditions read: a list with a record for each row, a table, a dict of columns, or a
                (rows, fields) array or tensor. Rules without conditions need none.
            inputs: What each ``where`` reads, and whose ``attention_mask`` marks padding. Defaults to the records.
            outputs: The kind of the scores, in place of the rule set's. If neither says, and the scores do not show it,
                an answer that depends on the kind is an error.
            row_numbers: What an error calls each row. By default, its place in the batch.

        Raises:
            DataError: A row has no safe answer, and ``on_failure`` is ``"raise"``.
        """
        self.check_scores_suffice()
        inputs = records if inputs is None and not hasattr(records, "columns") else inputs
        given = self.read(scores, inputs, outputs)
        if (self.conditions.reads_records or self.other_conditions.reads_records) and is_table(records):
            records = self.rules.compiled.conditions.frame(records)  # once, for the musts and the others
        matches, unreadable = self.conditions.match(records, given.rows)
        return self.decide(given, matches, unreadable, records, inputs, outputs, row_numbers)

    def wrap(
        self,
        model: Any,
        fields: Sequence[Any] | None = None,
        *,
        scaler: Any = None,
        categories: Mapping[Any, Sequence[Any]] | None = None,
        decisions: bool = False,
    ) -> Any:
        """Return the model with the guard inside: a ``GuardedModel``, or for an estimator a ``GuardedEstimator``.

        It also enforces an ``Unchanged`` over the values of a ``SetField``, by averaging the model over them.

        Args:
            model: A module or a function from a (rows, fields) tensor, a table or any other inputs to (rows, labels)
                scores. Or a fitted estimator or Pipeline, XGBoost, LightGBM, or the path of an ONNX file.
            fields: The name of each column of the inputs. Defaults to the names that the scaler was fitted on.
            scaler: A fitted transformer, or a module, from raw inputs to the model's. Rules read the raw ones.
            categories: For a field that rules read as text, its values. The inputs hold a value's place in that list.
            decisions: Whether to return the predictions beside the scores, so that no caller has to derive them.

        >>> import torch
        >>> from lightning_dfdl.rules import Between
        >>> rules = RuleSet([Rule("minors", Between(high=17, field="age"), "no", level="must")], labels=["yes", "no"])
        >>> served = Guard(rules).wrap(torch.nn.Linear(2, 2), fields=["age", "income"])
        >>> served(torch.tensor([[16.0, 2.5]])).argmax(dim=1)
        tensor([1])
        """
        from lightning_dfdl.predicting.predictors import is_estimator
        from lightning_dfdl.serving.module import GuardedModel

        if is_estimator(model):
            from lightning_dfdl.serving.estimator import GuardedClassifier, GuardedRegressor

            if categories:
                raise SetupError(
                    "categories= is for tensors. Give an estimator the raw table, and its encoder as scaler=."
                )
            served = (GuardedRegressor if self.space.regression else GuardedClassifier)(self, model, scaler, fields)
            _ = served.served  # which refuses what cannot work
            return served
        return GuardedModel(self, model, fields, scaler, categories, decisions)

    def check_scores_suffice(self) -> None:
        """Refuse the musts that only ``wrap`` can enforce."""
        if self.averaged:
            names = [self.rules[n].name for n in self.averaged]
            raise RuleError(
                f"Scores alone cannot keep {listing(names)} unchanged, since that takes the model's answer for other "
                f"inputs. Use Guard(rules).wrap(model), or Guard(rules, leave_out={names})."
            )

    def read(self, scores: Any, inputs: Any, outputs: Outputs | None = None) -> GivenScores:
        """The first step of ``apply``: read the scores, with one line for each row or position."""
        return GivenScores(
            scores,
            self.space,
            lambda shape: label_axis_of(shape, self.space, self._placed, inputs, self.label_axis),
            outputs,
        )

    def decide(
        self,
        given: GivenScores,
        matches: Bools,
        unreadable: dict[int, str],
        records: Any,
        inputs: Any,
        outputs: Outputs | None,
        row_numbers: Sequence[int] | None = None,
    ) -> Decided:
        """The last step of ``apply``, given the (rows, musts) matches and what is wrong with any row's record."""
        if row_numbers is not None and len(row_numbers) != given.rows:
            raise SetupError(f"There are {len(row_numbers)} row_numbers for {given.rows} rows. Give one for each.")
        self._fail(unreadable, row_numbers)
        padding, size = padding_of(inputs, given.rows, given.grid), math.prod(given.grid)
        failed = np.zeros(given.rows, dtype=bool)
        failed[list(unreadable)] = True
        skipped = failed.repeat(size) if padding is None else failed.repeat(size) | padding
        matches = by_position(self._enforced, matches, inputs, given.grid)
        demands = self.enforcer.demands(NUMPY, matches, self._cells(self.columns, records, unreadable, given))
        forms, (after, changed, failures) = self._enforce(given, demands, skipped, outputs)
        case = Case(self.rules, self.musts, given.grid, forms, given.values, after, matches)
        problems = case.problems(failures, self.time_limit) | unreadable if failures.any() else unreadable
        self._fail(problems, row_numbers)
        with np.errstate(invalid="ignore"):
            predictions = self.enforcer.decisions(NUMPY, after, forms[0])
        predictions = predictions.astype(np.float64 if self.space.regression else np.int64)
        if problems:
            failed[list(problems)] = True
            lost = failed.repeat(size)
            after[lost], changed[lost], predictions[lost] = np.nan, False, np.nan if self.space.regression else -1
            skipped |= lost
        return Decided(
            given.laid_out(predictions),
            given.shaped(after),
            given.like(changed.reshape(-1, size).any(axis=1)),
            given.like(failed),
            problems,
            self._sources,
            blame=partial(case.blame, self.enforcer, changed, demands),
            review=partial(case.review, self._reported, self._match_others(given, records, inputs, problems, skipped)),
        )

    def _cells(
        self, columns: Sequence[Field], records: Any, failed: Iterable[int], given: GivenScores
    ) -> dict[Field, Floats]:
        """Return each line's numbers in some columns, without reading the rows that failed."""
        if not columns:
            return {}
        found, compiled = np.full((len(columns), given.rows), np.nan), self.rules.compiled
        if len(rows := np.setdiff1d(np.arange(given.rows), list(failed))):
            found[:, rows] = list(compiled.cells(compiled.conditions.frame(records).take(rows), columns).values())
        return dict(zip(columns, found.repeat(math.prod(given.grid), axis=1), strict=True))

    def _match_others(
        self, given: GivenScores, records: Any, inputs: Any, failed: Container[int], skipped: Bools
    ) -> tuple[Bools, dict[Field, Floats]] | Exception:
        """Match the rules that are only reported. They never hold up an answer, so an error waits to be asked for."""
        try:
            matched, problems = self.other_conditions.match(records, given.rows)
            if rows := [row for row in problems if row not in failed]:
                raise RuleError(f"Row {min(rows)}: {problems[min(rows)]}")
            if not given.grid and (placed := [rule.name for rule in self._others if rule.where is not None]):
                raise RuleError(f"Rule {placed[0]!r} picks positions, and the scores have none.")
            columns = columns_read(term for terms in self._reported.values() for term in terms)
            cells = self._cells(columns, records, problems, given)
            return by_position(self._others, matched, inputs, given.grid) & ~skipped[:, None], cells
        except (RuleError, SetupError) as error:
            return error

    def _enforce(
        self, given: GivenScores, matches: Bools, skipped: Bools, outputs: Outputs | None
    ) -> tuple[list[Form], Enforced]:
        """Where the kind of the scores is in doubt, both readings have to give the same answer."""
        _check_choice("outputs", outputs, (None, "logits", "probabilities"))
        kind, stop = outputs or (self.space.declared and self.space.outputs), self.on_failure == "raise"
        logits = self.space.regression or (kind == "logits" if kind else are_logits(given.values[~skipped], self.space))
        forms = [Form(own, given.dtype, self.precision) for own in ((True, False) if logits is None else (logits,))]
        results = [self.enforcer.enforce(given.values, matches, skipped, form, self.time_limit, stop) for form in forms]
        if logits is None:
            (first, _, failures), (second, _, others) = results
            answered = ~skipped & (failures == 0)
            decisions = [self.enforcer.decisions(NUMPY, first[answered], form) for form in forms]
            if not (
                np.array_equal(failures, others)
                and np.array_equal(first[answered], second[answered])
                and np.array_equal(*decisions)
            ):
                raise SetupError(IN_DOUBT)
        return forms, results[0]

    def _fail(self, problems: dict[int, str], row_numbers: Sequence[int] | None) -> None:
        if problems and self.on_failure == "raise":
            row = min(problems)
            number = row if row_numbers is None else row_numbers[row]
            raise DataError(
                f"The guard has no answer for row {number}. {problems[row]} "
                "To go on without such rows, pass on_failure='abstain'."
            )


def _check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise SetupError(f"{name} is {value!r}. {suggest(value, filter(None, choices))}")


def _refuse_unenforceable(musts: Sequence[tuple[Rule, Sequence[Term]]]) -> None:
    reasons, bounding = {}, {key(str(name)) for _, terms in musts for name in columns_read(terms)}
    for rule, terms in musts:
        paired = [term for term in terms if term.paired]
        if not all(isinstance(term, SameDecision | Steady) for term in paired):
            reasons[rule.name] = "a direction speaks of every pair of inputs, and the guard sees one"
        elif paired and type(rule.counterfactual) is not SetField:
            reasons[rule.name] = "Unchanged can be enforced only over the listed values of a SetField"
        elif paired and key(str(getattr(rule.counterfactual, "field", ""))) in bounding:
            reasons[rule.name] = "Unchanged cannot be enforced over a column that a must's bound reads"
        elif paired and any(other.where is not None for other, _ in musts):
            reasons[rule.name] = "Unchanged cannot be enforced beside a must that picks positions"
    if reasons:
        lines = "".join(f"The guard cannot enforce the must {name!r}: {why}.\n" for name, why in reasons.items())
        raise RuleError(f"{lines}To serve without that guarantee, pass leave_out={list(reasons)}.")
