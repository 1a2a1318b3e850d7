"""A set of rules, checked against the labels of one model."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

from lightning_dfdl.errors import RuleError, suggest
from lightning_dfdl.rules._fingerprint import digest, rule_digests
from lightning_dfdl.rules._lookup import Lookup
from lightning_dfdl.rules._outputs import OutputSpace
from lightning_dfdl.rules.consequences import Distribution, Never, Part, Unchanged
from lightning_dfdl.rules.matchers import listed
from lightning_dfdl.rules.rule import Rule, parts


class RuleSet:
    """Rules together with the output space that they speak of.

    Args:
        rules: The rules. Their names must differ.
        labels: The model's outputs, in order. A binary model with one logit lists the negative label first.
        concepts: Groups of labels, ``{"steer left": ["left 1", "left 2"]}``. A label in no group is its own concept.
            For regression, give one label and half-open bins, ``{"low": (0.0, 0.5)}``.
        multilabel: Whether each output is an independent yes or no.
        threshold: The probability over which a multi-label output, or a single logit, counts as on.
        outputs: Whether the model returns ``"logits"`` or ``"probabilities"``.
    """

    def __init__(
        self,
        rules: Iterable[Rule],
        labels: Iterable[str | int],
        concepts: Mapping[str, Any] | None = None,
        *,
        multilabel: bool = False,
        threshold: float = 0.5,
        outputs: Literal["logits", "probabilities"] = "logits",
    ) -> None:
        self._rules = (rules,) if isinstance(rules, Rule) else tuple(rules)
        _check_members(self._rules)
        if isinstance(labels, str | set | frozenset):
            raise RuleError(f"`labels` is {labels!r}. Give a list, in the order of the model's outputs.")
        self.labels = tuple(map(str, listed(labels, "`labels`")))
        self.concepts = {str(name): members for name, members in (concepts or {}).items()}
        self.multilabel, self.threshold, self.outputs = multilabel, threshold, outputs
        named = (name for rule in self._rules for part in parts(rule) for name in getattr(part, "concepts", ()))
        self._space = OutputSpace(
            self.labels, self.concepts, named, multilabel=multilabel, threshold=threshold, outputs=outputs
        )
        problems = [
            f"Rule {rule.name!r}: {problem}"
            for rule in self._rules
            for part in parts(rule)
            for problem in problems_of(part, self._space)
        ]
        if problems:
            raise RuleError("\n".join(problems))

    def __len__(self) -> int:
        return len(self._rules)

    def __iter__(self) -> Iterator[Rule]:
        return iter(self._rules)

    def __getitem__(self, position: int) -> Rule:
        return self._rules[position]

    def __repr__(self) -> str:
        return f"RuleSet({len(self)} rules, {len(self.labels)} labels)"

    @cached_property
    def _lookup(self) -> Lookup:
        return Lookup(self._rules)

    @cached_property
    def _digests(self) -> dict[str, dict[str, str]]:
        return {rule.name: rule_digests(rule) for rule in self._rules}

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that bears on training: the rules without their sources and notes, and the output space."""
        return digest([self._digests, self.labels, self.concepts, self.multilabel, self.threshold, self.outputs])

    def match(self, record: Any) -> list[bool]:
        """Return, for each rule in order, whether the record belongs to its input concept."""
        found = set(self._lookup.matches(record, "the record"))
        return [number in found for number in range(len(self))]


def _check_members(rules: Sequence[Rule]) -> None:
    if not rules:
        raise RuleError("There are no rules. Give at least one Rule.")
    for rule in rules:
        if not isinstance(rule, Rule):
            raise RuleError(f"`rules` holds {rule!r}. Give Rule objects, or read a file with RuleSet.from_file.")
    for name, count in Counter(rule.name for rule in rules).items():
        if count > 1:
            raise RuleError(f"{count} rules are named {name!r}. Give each its own name.")


def problems_of(part: Part, space: OutputSpace) -> list[str]:
    """Return what keeps a consequence from making sense in an output space."""
    if isinstance(part, Unchanged):
        return []
    if unknown := [name for name in part.concepts if name not in space.concepts]:
        known = dict.fromkeys([*space.concepts, *space.atoms])
        return [f"{name!r} is not a label or concept. {suggest(name, known)}" for name in unknown]
    if space.multilabel:
        return []
    if isinstance(part, Never) and space.atoms_of(part.concepts).all():
        return ["It forbids every output. Leave at least one label or bin allowed."]
    if isinstance(part, Distribution):
        separately = sum(space.atoms_of([name]).sum() for name in part.concepts)
        if separately > space.atoms_of(part.concepts).sum():
            return ["Its concepts share a label, so their probabilities cannot add up. Use concepts that do not."]
    return []
