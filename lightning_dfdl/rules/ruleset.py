"""A set of rules, checked against the labels of one model."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

from lightning_dfdl._files import StrPath
from lightning_dfdl.errors import DFDLWarning, RuleError
from lightning_dfdl.rules._file.reading import read_rules
from lightning_dfdl.rules._file.writing import write_rules
from lightning_dfdl.rules._fingerprint import digest, rule_digests
from lightning_dfdl.rules._lookup import Lookup
from lightning_dfdl.rules._outputs import OutputSpace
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
        self.labels = _label_names(labels)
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
            for problem in self._space.problems_of(part)
        ]
        if problems:
            raise RuleError("\n".join(problems))

    @classmethod
    def from_file(
        cls,
        path: StrPath,
        labels: Iterable[str | int],
        concepts: Mapping[str, Any] | None = None,
        *,
        multilabel: bool = False,
        threshold: float = 0.5,
        outputs: Literal["logits", "probabilities"] = "logits",
        encoding: str | None = None,
    ) -> "RuleSet":
        """Read a CSV, TSV, XLSX, YAML or JSON rule file. It runs no code, and its error lists every problem by cell."""
        labels = _label_names(labels)
        found = read_rules(path, labels, concepts or {}, multilabel=multilabel, encoding=encoding)
        for doubt in found.checked():
            warnings.warn(f"{path}, {doubt}", DFDLWarning, stacklevel=2)
        return cls(found.rules, labels, concepts, multilabel=multilabel, threshold=threshold, outputs=outputs)

    def to_file(self, path: StrPath) -> None:
        """Write the rules in the format that the suffix names. A rule that a file cannot hold is refused by name."""
        write_rules(path, self._rules)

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


def _label_names(labels: Iterable[str | int]) -> tuple[str, ...]:
    if isinstance(labels, str | set | frozenset):
        raise RuleError(f"`labels` is {labels!r}. Give a list, in the order of the model's outputs.")
    return tuple(map(str, listed(labels, "`labels`")))


def _check_members(rules: Sequence[Rule]) -> None:
    if not rules:
        raise RuleError("There are no rules. Give at least one Rule.")
    for rule in rules:
        if not isinstance(rule, Rule):
            raise RuleError(
                f"`rules` holds {rule!r}. Give Rule objects, unpack a RuleSet with *, or read a file with from_file."
            )
    for name, count in Counter(rule.name for rule in rules).items():
        if count > 1:
            raise RuleError(f"{count} rules are named {name!r}. Give each its own name.")
