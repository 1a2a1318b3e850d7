"""From the rules drawn for a batch to the costs of the head's and the model's scores."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_dfdl.rules._outputs import Bools, Floats, Ints, OutputSpace
from lightning_dfdl.rules.consequences import Distribution, Never, Unchanged
from lightning_dfdl.rules.rule import Rule, parts
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.training.loss import Goal, bin_cost, sigmoid_cost, softmax_cost

Term = tuple[float, Bools]  # a weight, and the set of outputs that it is for


def _head_terms(rule: Rule, space: OutputSpace) -> Iterator[Term]:
    def units(names: Sequence[str]) -> Bools:
        mask = np.zeros(len(space.concepts), dtype=bool)
        mask[[space.concepts[name] for name in names]] = True
        return mask

    for part in parts(rule):
        if isinstance(part, Distribution):
            yield from ((p, units([name])) for name, p in zip(part.concepts, part.probabilities, strict=True))
        elif isinstance(part, Never):
            yield 1.0, np.asarray((space.members & ~space.atoms_of(part.concepts)).any(axis=1))
        elif not isinstance(part, Unchanged):
            yield 1.0, units(part.concepts)


def _output_terms(rule: Rule, space: OutputSpace) -> Iterator[Term]:
    for part in parts(rule):
        if isinstance(part, Distribution):
            stated = [(p, name) for name, p in zip(part.concepts, part.probabilities, strict=True) if p]
            if space.single:
                yield from ((p, space.atoms_of([name])) for p, name in stated)
            else:
                yield 1.0, space.atoms_of(name for _, name in stated)
        elif isinstance(part, Never) and not space.multilabel:
            yield 1.0, ~space.atoms_of(part.concepts)
        elif not isinstance(part, Never | Unchanged):
            yield 1.0, space.atoms_of(part.concepts)


def _forbidden(rule: Rule, space: OutputSpace) -> Iterator[tuple[float, int]]:
    for part in parts(rule):
        if isinstance(part, Never) and space.multilabel:
            yield from ((1.0, int(atom)) for atom in np.flatnonzero(space.atoms_of(part.concepts)))


class _Table:
    """Each rule's (weight, number) pairs, padded with zero weights. NO_RULE indexes a last row that has none."""

    def __init__(self, rows: Sequence[Sequence[tuple[float, int]]]) -> None:
        shape = (len(rows) + 1, max(map(len, rows)))
        self.weights, self.numbers = np.zeros(shape), np.zeros(shape, dtype=np.int64)
        for rule, pairs in enumerate(rows):
            if pairs:
                self.weights[rule, : len(pairs)], self.numbers[rule, : len(pairs)] = zip(*pairs, strict=True)

    def dense(self, rules: Ints, width: int) -> Floats | None:
        if not self.weights.size:
            return None
        places = self.numbers[rules] + width * np.arange(len(rules))[:, None]
        sums = np.bincount(places.ravel(), self.weights[rules].ravel(), len(rules) * width)
        return np.asarray(sums, dtype=np.float64).reshape(-1, width)


class _Terms:
    """Terms on one output are a dense soft target, which is cheap; only the others need a set each."""

    def __init__(self, terms: Sequence[Sequence[Term]], width: int, *, dense: bool = True) -> None:
        self._width = width
        singles: list[list[tuple[float, int]]] = [[] for _ in terms]
        several: list[list[tuple[float, int]]] = [[] for _ in terms]
        numbers = {np.ones(width, dtype=bool).tobytes(): 0}  # the padding's set must not be empty
        for rule, own in enumerate(terms):
            for weight, mask in own:
                if dense and mask.sum() == 1:
                    singles[rule].append((weight, int(mask.argmax())))
                elif mask.any():
                    several[rule].append((weight, numbers.setdefault(mask.tobytes(), len(numbers))))
        self._singles, self._several = _Table(singles), _Table(several)
        self._sets = np.stack([np.frombuffer(key, dtype=bool) for key in numbers])

    def on(self, rules: Ints) -> Floats | None:
        return self._singles.dense(rules, self._width)

    def sets(self, rules: Ints) -> tuple[Floats | None, Bools | None]:
        table = self._several
        return (table.weights[rules], self._sets[table.numbers[rules]]) if table.weights.size else (None, None)


def _plus(first: Floats | None, second: Floats) -> Floats:
    return second if first is None else first + second


def _beside(scores: Tensor, array: Any) -> Any:
    if array is None:
        return None
    dtype = torch.bool if array.dtype == bool else scores.dtype
    return torch.as_tensor(array, dtype=dtype).to(scores.device, non_blocking=True)


def _goal(scores: Tensor, *arrays: Any) -> Goal:
    return Goal(*(_beside(scores, array) for array in arrays))


class RuleCosts:
    """The three added terms of the loss, each a mean over the whole batch."""

    def __init__(self, rules: RuleSet) -> None:
        self._space = space = rules._space
        self._head = _Terms([list(_head_terms(rule, space)) for rule in rules], len(space.concepts))
        outputs = [list(_output_terms(rule, space)) for rule in rules]
        self._output = _Terms(outputs, len(space.atoms), dense=not space.regression)
        self._off = _Table([list(_forbidden(rule, space)) for rule in rules])
        self._keeps = np.array([*(parts(rule).count(Unchanged()) for rule in rules), 0.0])[:, None]
        self._any_keeps = bool(self._keeps.any())
        # A mean binary cross-entropy divides by the labels too. Unscaled, these terms would swamp it.
        self._labels = len(space.labels) if space.multilabel else 1

    def concept(self, logits: Tensor, targets: Floats) -> Tensor:
        """Return the head's cross-entropy against the concepts of the real rows' labels."""
        goal = _goal(logits, self._space.concept_targets(targets))
        return softmax_cost(logits, goal) / (len(targets) * self._labels)

    def head(self, logits: Tensor, rules: Ints, targets: Floats) -> Tensor:
        """Return the head's cost on counterfactuals."""
        on = self._head.on(rules)
        if self._any_keeps:
            on = _plus(on, self._keeps[rules] * self._space.concept_targets(targets))
        return softmax_cost(logits, _goal(logits, on, None, *self._head.sets(rules))) / (len(rules) * self._labels)

    def output(self, scores: Tensor, rules: Ints, targets: Floats) -> Tensor:
        """Return the model's own cost on counterfactuals."""
        space, sets = self._space, self._output.sets(rules)
        on, off = self._output.on(rules), self._off.dense(rules, len(space.atoms))
        if self._any_keeps:
            keeps, known = self._keeps[rules] * ~np.isnan(targets), np.nan_to_num(targets)
            on = known if space.regression else _plus(on, keeps * known)
            off = keeps if space.regression else _plus(off, keeps * (1 - known))
        goal = _goal(scores, on, off, *sets)
        if space.regression:
            cost = bin_cost(scores, goal, _beside(scores, space.edges))
        elif space.multilabel:
            cost = sigmoid_cost(scores, goal)
        else:
            cost = softmax_cost(F.pad(scores, (1, 0)) if scores.shape[1] == 1 else scores, goal)
        return cost / (len(rules) * self._labels)
