"""One rule: an input concept, what follows from it, and how to make new inputs that belong to it."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from typing import Any, Literal

from lightning_dfdl.errors import RuleError, suggest
from lightning_dfdl.rules.consequences import Consequence, Direction, Then, parts_of
from lightning_dfdl.rules.matchers.base import cause_of

LEVELS = ("must", "should", "hint")
MUST_TARGET = 0.995


@dataclass(frozen=True, eq=False)
class Rule:
    """Records for which ``when`` holds should be predicted as ``then`` says.

    Args:
        name: Identifies the rule in logs, errors and reports.
        when: A function of a record, or a declarative matcher.
        then: A concept, a mapping of concepts to probabilities, a consequence such as ``Never``, ``AtLeast`` or
            ``Increasing``, or a list of these, whose loss terms are summed.
        counterfactual: ``fn(record, rng)``, which returns a new record or ``None`` to decline, or an
            ``Edited`` to give it a new target. Without one, a training or unlabelled record of the same input concept
            is resampled.
        applies_to: The rows for which the rule can be drawn. Defaults to the generator's own setting, to ``"all"``
            for a plain function, and to ``"matching"`` for resampling.
        source: Where the rule comes from. Reports show it.
        notes: Further columns of a rule file.
        level: ``"must"`` for law, safety or physics, ``"should"`` for what you know, and ``"hint"`` for a rule of thumb
            that may be wrong. Where rules conflict on a row, the higher level stands.
        target: The adherence to train for. The rule's weight then adapts until it is met. A must's defaults to 0.995.
        where: For a model with one answer a token, time step or pixel: a function from one sample's model inputs to a
            Boolean mask of the positions that the rule speaks of. By default, all but padding and ignored targets.

    >>> from lightning_dfdl.rules import Between, Never, SetField
    >>> Rule("minors", Between(high=17, field="age"), Never("approve"), SetField("age", 17), level="must").target
    0.995
    """

    name: str
    when: Callable[[Any], Any]
    then: Then
    counterfactual: Callable[..., Any] | None = None
    _: KW_ONLY
    applies_to: Literal["matching", "all"] | None = None
    source: str = ""
    notes: Mapping[str, str] = field(default_factory=dict)
    level: Literal["must", "should", "hint"] = "should"
    target: float | None = None
    where: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        try:
            self._check()
            vars(self)["_parts"] = parts_of(self.then)
            self._check_pairs()
        except RuleError as error:
            raise RuleError(f"Rule {self.name!r}: {error}") from None
        if self.applies_to is None:
            vars(self)["applies_to"] = default_reach(self.counterfactual)
        if self.target is None and self.level == "must":
            vars(self)["target"] = MUST_TARGET

    def _check(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise RuleError("Its name must be text, and not blank.")
        if not callable(self.when):
            raise RuleError(f"`when` is {self.when!r}. Give a function of a record, or a matcher such as Contains.")
        if self.counterfactual is not None and not callable(self.counterfactual):
            raise RuleError(f"`counterfactual` is {self.counterfactual!r}. Give a function fn(record, rng), or None.")
        if self.where is not None and not callable(self.where):
            raise RuleError("`where` is no function. Give one from a sample's model inputs to a Boolean mask.")
        if self.applies_to not in (None, "matching", "all"):
            raise RuleError(f"`applies_to` is {self.applies_to!r}. Give 'matching' or 'all'.")
        if self.level not in LEVELS:
            raise RuleError(f"`level` is {self.level!r}. {suggest(self.level, LEVELS)}")
        if self.target is not None and not (isinstance(self.target, Real) and 0 < self.target <= 1):
            raise RuleError(f"`target` is {self.target!r}. Give a share above 0 and up to 1, such as 0.99.")
        if self.target is not None and self.level == "hint":
            raise RuleError("A hint may be wrong, so it has no target. Leave `target` out, or use level='should'.")

    def _check_pairs(self) -> None:
        sweeps = {(part.field, part.over) if _sweeps(part) else None for part in parts(self)}  # type: ignore[attr-defined]
        if sweeps != {None} and len(sweeps) > 1:
            raise RuleError("A direction sweeps its own field. Give it a rule of its own.")
        if sweeps != {None} and self.counterfactual is not None:
            raise RuleError("A direction with a field makes its own counterfactuals. Leave out one of the two.")
        if sweeps == {None} and self.counterfactual is None and any(p.paired and p.on_scores for p in parts(self)):
            raise RuleError(
                "It compares a row with its counterfactual, and has none. "
                "Give a counterfactual such as SetField, or give a direction its field."
            )


def _sweeps(part: Consequence) -> bool:
    return isinstance(part, Direction) and part.field is not None


def swept(rule: Rule) -> Direction | None:
    """Return the direction whose field a rule sweeps, if it does."""
    first = parts(rule)[0]
    return first if isinstance(first, Direction) and _sweeps(first) else None


def default_reach(generator: object) -> str:
    """Return the ``applies_to`` of a rule that does not state one."""
    return "matching" if generator is None else getattr(generator, "applies_to", "all")


def reads_target(generator: Any) -> bool:
    """Return whether a generator asks for the row's target, by a third argument that has no default."""
    try:
        arguments = inspect.signature(generator).parameters.values()
    except (TypeError, ValueError):
        return False
    by_place = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return sum(argument.kind in by_place and argument.default is argument.empty for argument in arguments) == 3


def parts(rule: Rule) -> tuple[Consequence, ...]:
    """Return the rule's consequences, checked and in one form."""
    found: tuple[Consequence, ...] = vars(rule)["_parts"]
    return found


def only_paired(rule: Rule) -> bool:
    """Return whether ``when`` speaks of the original row, and not of the counterfactual."""
    return all(part.paired for part in parts(rule))


def failure(rule: Rule, piece: str, where: object, error: Exception) -> RuleError:
    """Return the error for a matcher or generator that raised."""
    return RuleError(f"The {piece} of rule {rule.name!r} failed on {where}. {cause_of(error)}")
