"""What a rule says of the output: the values of ``Rule(then=...)``."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_dfdl.errors import RuleError
from lightning_dfdl.rules.matchers import listed

SUM_TOLERANCE = 1.001e-3  # so that three times 0.333 passes


@dataclass(frozen=True, init=False)
class _Concepts:
    concepts: tuple[str, ...]

    def __init__(self, *concepts: str | int | Iterable[str | int]) -> None:
        names = listed(concepts[0] if len(concepts) == 1 else concepts, f"{type(self).__name__}()")
        vars(self)["concepts"] = tuple(dict.fromkeys(map(str, names)))


class AnyOf(_Concepts):
    """The prediction is one of these concepts, no matter which."""


class Never(_Concepts):
    """The prediction is none of these concepts."""


@dataclass(frozen=True)
class Unchanged:
    """The counterfactual keeps its row's label: an invariance or fairness rule."""


@dataclass(frozen=True)
class Distribution:
    """A soft rule's concepts with their probabilities. Users write it as a mapping."""

    concepts: tuple[str, ...]
    probabilities: tuple[float, ...]


Part = AnyOf | Never | Unchanged | Distribution
_One = str | int | Mapping[str, float] | AnyOf | Never | Unchanged
Then = _One | Sequence[_One]


def parts_of(then: Any) -> tuple[Part, ...]:
    """Check a ``then``, and return it in one form: an exact rule is ``AnyOf`` a single concept."""
    if isinstance(then, AnyOf | Never | Unchanged):
        return (then,)
    if isinstance(then, str | int):
        return (AnyOf(then),)
    if isinstance(then, Mapping):
        return (_distribution(then),)
    if isinstance(then, list | tuple) and then:
        return tuple(part for member in then for part in parts_of(member))
    raise RuleError(
        f"`then` is {then!r}. Give a concept, a mapping of concepts to probabilities, AnyOf(...), Never(...), "
        "Unchanged(), or a list of these."
    )


def _distribution(stated: Mapping[Any, Any]) -> Distribution:
    for concept, probability in stated.items():
        if isinstance(probability, str) or not hasattr(probability, "__float__") or not 0 <= probability <= 1:
            raise RuleError(f"The probability of {concept!r} is {probability!r}. Give a number from 0 to 1.")
    total = math.fsum(stated.values())
    if abs(total - 1) > SUM_TOLERANCE:
        raise RuleError(f"The probabilities sum to {total:g}, not to 1. Correct them, or add the missing concepts.")
    return Distribution(
        tuple(map(str, stated)),
        tuple(float(value) / (1 if abs(total - 1) < 1e-9 else total) for value in stated.values()),
    )


def describe_all(parts: Sequence[Part]) -> str:
    """Return consequences in words."""
    return " and ".join(map(_describe, parts))


def _describe(part: Part) -> str:
    if isinstance(part, Unchanged):
        return "unchanged"
    if isinstance(part, Distribution):
        return ", ".join(f"{name} {100 * p:.4g}%" for name, p in zip(part.concepts, part.probabilities, strict=True))
    return ("never " if isinstance(part, Never) else "") + " or ".join(part.concepts)
