"""One rule: an input concept, what follows from it, and how to make new inputs that belong to it."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import numpy as np

from lightning_dfdl.errors import RuleError
from lightning_dfdl.rules.consequences import Part, Then, Unchanged, parts_of


@dataclass(frozen=True, eq=False)
class Rule:
    """Records for which ``when`` holds should be predicted as ``then`` says.

    Args:
        name: Identifies the rule in logs, errors and reports.
        when: A function of a record, or a declarative matcher.
        then: A concept, a mapping of concepts to probabilities, ``AnyOf``, ``Never``, ``Unchanged``, or a list of
            these, whose loss terms are summed.
        counterfactual: ``fn(record, rng)``, which returns a new record or ``None`` to decline. Without one, a
            training or unlabelled record of the same input concept is resampled.
        applies_to: The rows for which the rule can be drawn. Defaults to the generator's own setting, to ``"all"``
            for a plain function, and to ``"matching"`` for resampling.
        source: Where the rule comes from. Reports show it.
        notes: Further columns of a rule file.
    """

    name: str
    when: Callable[[Any], Any]
    then: Then
    counterfactual: Callable[[Any, np.random.Generator], Any] | None = None
    _: KW_ONLY
    applies_to: Literal["matching", "all"] | None = None
    source: str = ""
    notes: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        try:
            self._check()
            vars(self)["_parts"] = parts_of(self.then)
        except RuleError as error:
            raise RuleError(f"Rule {self.name!r}: {error}") from None
        if self.applies_to is None:
            vars(self)["applies_to"] = default_reach(self.counterfactual)

    def _check(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise RuleError("Its name must be text, and not blank.")
        if not callable(self.when):
            raise RuleError(f"`when` is {self.when!r}. Give a function of a record, or a matcher such as Contains.")
        if self.counterfactual is not None and not callable(self.counterfactual):
            raise RuleError(f"`counterfactual` is {self.counterfactual!r}. Give a function fn(record, rng), or None.")
        if self.applies_to not in (None, "matching", "all"):
            raise RuleError(f"`applies_to` is {self.applies_to!r}. Give 'matching' or 'all'.")


def default_reach(generator: object) -> str:
    """Return the ``applies_to`` of a rule that does not state one."""
    return "matching" if generator is None else getattr(generator, "applies_to", "all")


def parts(rule: Rule) -> tuple[Part, ...]:
    """Return the rule's consequences, checked and in one form."""
    found: tuple[Part, ...] = vars(rule)["_parts"]
    return found


def only_unchanged(rule: Rule) -> bool:
    """Return whether ``when`` speaks of the original row, and not of the counterfactual."""
    return all(isinstance(part, Unchanged) for part in parts(rule))


def failure(rule: Rule, piece: str, where: object, error: Exception) -> RuleError:
    """Return the error for a matcher or generator that raised."""
    cause = str(error) if isinstance(error, RuleError) else f"{type(error).__name__}: {error}. Make it accept that row."
    return RuleError(f"The {piece} of rule {rule.name!r} failed on {where}. {cause}")


def holds(rule: Rule, record: Any, where: object) -> bool:
    """Evaluate ``when``, naming the rule and the row if it raises."""
    try:
        return bool(rule.when(record))
    except Exception as error:
        raise failure(rule, "matcher", where, error) from error
