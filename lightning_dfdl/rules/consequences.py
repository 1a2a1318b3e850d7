"""What a rule says of the output: the values of ``Rule(then=...)``. Each lowers itself to terms, once."""

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import product
from numbers import Real
from typing import Any, ClassVar

from lightning_dfdl.errors import RuleError
from lightning_dfdl.frames import Field
from lightning_dfdl.rules.arguments import listed
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.rules.terms import Forbidden, Linear, Range, SameDecision, Shares, Steady, Term, Trend, Wanted
from lightning_dfdl.tables.numbers import parse_number

USUAL_FALL = 0.01
SUM_TOLERANCE = 1.001e-3  # so that three times 0.333 passes
MAX_COMBINATIONS = 10_000
Names = str | int | Iterable[str | int]
Sum = tuple[tuple[Field, float], ...]  # each name with its factor. A plain number has no name


class Consequence:
    """Base class. A ``paired`` consequence compares two inputs, and one ``on_scores`` reads more than the decision."""

    paired: ClassVar[bool] = False

    @property
    def on_scores(self) -> bool:
        """Whether it reads probabilities or values, and not only decisions."""
        return False

    @property
    def names(self) -> tuple[str, ...]:
        """The labels and concepts that it mentions."""
        return ()

    def lower(self, space: OutputSpace) -> tuple[Term, ...]:
        """Return its terms, or raise ``RuleError`` where it has no meaning."""
        raise NotImplementedError

    def for_head(self, space: OutputSpace) -> tuple[Term, ...]:
        """Return its terms for the concept head, a softmax whose atoms are the concepts. Most have none."""
        return ()

    def describe(self, regression: bool = False) -> str:
        """Return it in words."""
        raise NotImplementedError


def _names(given: Any, what: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(str, listed(given, what))))


def _number(value: Any, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise RuleError(f"{what} is {value!r}. Give a finite number.")
    return float(value)


def _tolerance(within: Any) -> dict[str, Any]:
    """Return the fields for a tolerance, which may be a text such as ``"2%"``."""
    if percent := isinstance(within, str) and re.fullmatch(r"[\d.e+-]+ ?%", within) is not None:
        within = float(f"{parse_number(within):.15g}")
    if _number(within, "within") < 0:
        raise RuleError(f"within is {within}. Give 0 or more.")
    return {"within": float(within), **({"percent": True} if percent else {})}


def _outside_digests(default: bool) -> Any:
    """A field that says how a stored value was typed. Digests of 0.2.0 do not have it."""
    return dataclasses.field(default=default, init=False, repr=False, compare=False, metadata={"digest": False})


def _check_share(value: float, what: str, space: OutputSpace) -> None:
    if not space.regression and not 0 <= value <= 1:
        raise RuleError(
            f"{what} is {value:g}, and a classifier's probabilities go from 0 to 1. Write 30% as 0.3. "
            "For a regression, pass regression=True."
        )


def _amount(value: float, regression: bool) -> str:
    return f"{value:.10g}" if regression or not 0 <= value <= 1 else f"{100 * value:.6g}%"


def _within(part: "Unchanged | Direction", regression: bool) -> str:
    return f"{100 * part.within:.6g}%" if part.percent else _amount(part.within, regression)


@dataclass(frozen=True, init=False)
class _Concepts(Consequence):
    concepts: tuple[str, ...]

    def __init__(self, *concepts: Names) -> None:
        vars(self)["concepts"] = _names(concepts[0] if len(concepts) == 1 else concepts, f"{type(self).__name__}()")

    @property
    def names(self) -> tuple[str, ...]:
        return self.concepts


class AnyOf(_Concepts):
    """The prediction is one of these concepts, no matter which.

    Args:
        concepts: Labels, groups of labels, or a regression's bins.

    >>> AnyOf("review", "decline").describe()
    'review or decline'
    """

    def lower(self, space: OutputSpace) -> tuple[Term, ...]:
        return (Wanted(space.atoms_of(self.concepts)),)

    def for_head(self, space: OutputSpace) -> tuple[Term, ...]:
        return (Wanted(tuple(space.concepts[name] for name in self.concepts)),)

    def describe(self, regression: bool = False) -> str:
        return " or ".join(self.concepts)


class Never(_Concepts):
    """The prediction is none of these concepts.

    Args:
        concepts: Labels, groups of labels, or a regression's bins.

    >>> Never("approve").describe()
    'never approve'
    """

    def lower(self, space: OutputSpace) -> tuple[Term, ...]:
        atoms = space.atoms_of(self.concepts)
        if not space.multilabel and len(atoms) == len(space.atoms):
            raise RuleError("It forbids every output. Leave at least one label or bin allowed.")
        return (Forbidden(atoms),)

    def for_head(self, space: OutputSpace) -> tuple[Term, ...]:
        covered = space.concepts_within(space.atoms_of(self.concepts))
        return (Forbidden(covered),) if len(covered) < len(space.concepts) else ()

    def describe(self, regression: bool = False) -> str:
        return "never " + " or ".join(self.concepts)


@dataclass(frozen=True)
class Distribution(Consequence):
    """A soft rule's concepts with their probabilities. Users write it as a mapping."""

    concepts: tuple[str, ...]
    probabilities: tuple[float, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return self.concepts

    def lower(self, space: OutputSpace) -> tuple[Term, ...]:
        sets = tuple(space.atoms_of([name]) for name in self.concepts)
        shares = Shares(self.concepts, sets, self.probabilities)
        if space.multilabel:  # independent labels have no shares, so one that it supports is on
            return (Wanted(tuple(dict.fromkeys(shares.support))),)
        if sum(map(len, sets)) > len(space.atoms_of(self.concepts)):
            raise RuleError(
                "Its concepts share a label, so their probabilities cannot add up. Use concepts that do not."
            )
        return (shares,)

    def for_head(self, space: OutputSpace) -> tuple[Term, ...]:
        return (Shares(self.concepts, tuple((space.concepts[name],) for name in self.concepts), self.probabilities),)

    def describe(self, regression: bool = False) -> str:
        return ", ".join(f"{name} {100 * p:.4g}%" for name, p in zip(self.concepts, self.probabilities, strict=True))


@dataclass(frozen=True)
class Unchanged(Consequence):
    """The counterfactual is predicted as its row is: an invariance or fairness rule.

    Args:
        within: How far any label's probability, or a regression's value, may move. Without it the decision stays the
            same, and training keeps the row's label. In a regression, ``"2%"`` is 2% of the value.

    >>> Unchanged(within=0.01).describe()
    'unchanged within 1%'
    """

    within: Any = dataclasses.field(default=None, metadata={"added": True})
    percent: bool = _outside_digests(False)
    paired = True

    def __post_init__(self) -> None:
        if self.within is not None:
            vars(self).update(_tolerance(self.within))

    @property
    def on_scores(self) -> bool:
        return self.within is not None

    def lower(self, space: OutputSpace) -> tuple[Term, ...]:
        if self.within is not None:
            _check_share(self.within, "within", space)
            return (Steady(self.within, self.percent and space.regression),)
        if not space.atoms:
            raise RuleError("Unchanged() compares bins, and this regression has none. Give Unchanged(within=...).")
        return (SameDecision(),)

    def for_head(self, space: OutputSpace) -> tuple[Term, ...]:
        return (SameDecision(),) if self.within is None else ()

    def describe(self, regression: bool = False) -> str:
        return "unchanged" if self.within is None else f"unchanged within {_within(self, regression)}"


@dataclass(frozen=True)
class _OnScore(Consequence):
    concept: str

    @property
    def on_scores(self) -> bool:
        return True

    @property
    def names(self) -> tuple[str, ...]:
        return (self.concept,)


def _sum(given: Any, what: str) -> Sum:
    if isinstance(given, str):
        return ((given, 1.0),)
    if isinstance(given, Mapping) and given:
        return tuple((name, _number(factor, f"The factor of {name!r}")) for name, factor in given.items())
    if isinstance(given, list | tuple) and given:
        return tuple(part for own in given for part in _sum(dict([own]) if isinstance(own, tuple) else own, what))
    return ((None, _number(given, what)),)


def sum_text(parts: Sum, name: Callable[[Any], str] = str, number: Callable[[float], str] = "{:.10g}".format) -> str:
    """Return a sum as it is written.

    >>> sum_text((("a", 1.0), ("b", -0.5), (None, 3.0)))
    'a - 0.5 * b + 3'
    """
    words = []
    for place, (own, factor) in enumerate(parts):
        size = abs(factor) if place else factor
        words += ["-" if factor < 0 else "+"] * bool(place)
        words.append(number(size) if own is None else name(own) if size == 1 else f"{number(size)} * {name(own)}")
    return " ".join(words)


@dataclass(frozen=True)
class Bound(_OnScore):
    """What ``AtLeast`` and ``AtMost`` share. Unless it is ``plain``, each of its two sides is a ``Sum``."""

    concept: Any
    p: Any
    _sign: ClassVar[int]

    def __post_init__(self) -> None:
        what = f"The bound of {type(self).__name__}"
        left = _sum(self.concept if isinstance(self.concept, Mapping | list | tuple) else str(self.concept), what)
        (name, factor), (other, limit) = left[0], (right := _sum(self.p, what))[0]
        plain = len(left) == len(right) == 1 and isinstance(name, str) and factor == 1 and other is None
        vars(self).update(concept=name if plain else left, p=limit if plain else right)

    @property
    def plain(self) -> bool:
        """Whether it bounds one score by a number."""
        return isinstance(self.p, float)

    @property
    def names(self) -> tuple[str, ...]:
        return (self.concept,) * self.plain

    def lower(self, space: OutputSpace) -> tuple[Term, ...]:
        if not self.plain:
            return (self._linear(space),)
        atoms = space.scored_atoms(self.concept)
        _check_share(self.p, f"The bound of {type(self).__name__}", space)
        return (Range(atoms, self.p, math.inf) if self._sign > 0 else Range(atoms, -math.inf, self.p),)

    def _linear(self, space: OutputSpace) -> Linear:
        if not space.regression:
            raise RuleError(
                f"In '{self.describe()}', a probability needs a plain number as its bound, such as 30%. Only a "
                "regression's outputs can be bounded by each other or by columns: for one, pass regression=True."
            )
        factors = defaultdict[Field, float](float)
        for sign, side in ((self._sign, self.concept), (-self._sign, self.p)):
            for name, factor in side:
                factors[name] += sign * factor
        outputs = {place: own for place, name in enumerate(space.labels) if (own := factors.pop(name, 0))}
        if not outputs:
            raise RuleError(f"'{self.describe()}' bounds no output. Name one of {list(space.labels[:12])}.")
        columns = tuple((name, -factor) for name, factor in factors.items() if name is not None and factor)
        return Linear(tuple(outputs), tuple(outputs.values()), 0 - factors[None], columns)

    def describe(self, regression: bool = False) -> str:
        sides = (self.concept, _amount(self.p, regression)) if self.plain else map(sum_text, (self.concept, self.p))
        return (" at least " if self._sign > 0 else " at most ").join(sides)


class AtLeast(Bound):
    """A floor on a concept's probability, or on a regression's value.

    Args:
        concept: A label or a group of labels. In regression, an output or a sum, as for ``AtMost``.
        p: The least probability, from 0 to 1. In regression, the least value, or a sum.

    >>> AtLeast("decline", 0.3).describe()
    'decline at least 30%'
    """

    _sign = 1


class AtMost(Bound):
    """A ceiling on a concept's probability, or on a regression's value.

    In a regression either side may be a sum over outputs and columns: a name, a mapping of names to their factors, or
    a list of these and of numbers. A name that is no label is a column, and so is a position in a mapping.

    Args:
        concept: A label or a group of labels. In regression, an output or a sum.
        p: The greatest probability, from 0 to 1. In regression, the greatest value, or a sum.

    >>> AtMost("dose", 40).describe(regression=True), AtMost("dose", {"weight": 0.1}).describe()
    ('dose at most 40', 'dose at most 0.1 * weight')
    >>> AtMost(["a", "b"], "total").describe()
    'a + b at most total'
    """

    _sign = -1


@dataclass(frozen=True)
class Direction(_OnScore):
    """What ``Increasing`` and ``Decreasing`` share."""

    field: Any = None
    _: KW_ONLY
    over: Any = None
    within: Any = None
    percent: bool = _outside_digests(False)
    stated: bool = _outside_digests(False)
    paired = True
    sign: ClassVar[int]

    def __post_init__(self) -> None:
        stated = self.within is not None
        vars(self).update(_tolerance(self.within if stated else USUAL_FALL), concept=str(self.concept), stated=stated)
        if self.over is None:
            return
        if self.field is None:
            raise RuleError("over= is the range of a field, and none is named. Give the field, or leave over= out.")
        ends = vars(self)["over"] = listed(self.over, "over=")
        if self.categories and len({text.strip().casefold() for text in ends}) < max(len(ends), 2):
            raise RuleError(f"The order is {list(ends)}. List two or more categories, each once, from low to high.")
        if not self.categories:
            ends = vars(self)["over"] = tuple(_number(end, "An end of over=") for end in ends)
            if len(ends) != 2 or not ends[0] < ends[1]:
                raise RuleError(f"over is {self.over!r}. Give (low, high) with low < high.")

    @property
    def categories(self) -> tuple[str, ...]:
        """The categories that it lists, in order."""
        return self.over if self.over and all(isinstance(end, str) for end in self.over) else ()

    @property
    def fitted(self) -> bool:
        """Whether it states no tolerance, and so has one that fits small scores."""
        return not self.stated and self.within == USUAL_FALL

    def lower(self, space: OutputSpace) -> tuple[Term, ...]:
        _check_share(self.within, "within", space)
        atoms = space.scored_atoms(self.concept)
        return (Trend(atoms, self.sign, self.within, self.percent and space.regression, self.fitted),)

    def describe(self, regression: bool = False) -> str:
        words = f"{self.concept} {'increases' if self.sign > 0 else 'decreases'}"
        words += "" if self.field is None else f" with {self.field}"
        if self.over is not None:
            words += f": {', '.join(self.over)}" if self.categories else " from {:.10g} to {:.10g}".format(*self.over)
        return words if self.fitted else f"{words} within {_within(self, regression)}"


class Increasing(Direction):
    """A concept's probability, or a regression's value, never falls as a field grows and the rest is held fixed.

    Args:
        concept: A label or a group of labels. In regression, the label.
        field: Numbers, dates or ordered categories. Without one, it never falls from a row to its counterfactual.
        over: The field's ``(low, high)``, or its categories in order. Defaults to what the data shows.
        within: The largest fall that still obeys; in a regression also a share, as ``"2%"``. By default 0.01, or a
            quarter of the score where that is less.

    >>> Increasing("default", "months_late").describe()
    'default increases with months_late'
    """

    sign = 1


class Decreasing(Direction):
    """A concept's probability, or a regression's value, never rises as a field grows and the rest is held fixed.

    Args:
        concept: A label or a group of labels. In regression, the label.
        field: Numbers, dates or ordered categories. Without one, it never rises from a row to its counterfactual.
        over: The field's ``(low, high)``, or its categories in order. Defaults to what the data shows.
        within: The largest rise that still obeys, as for ``Increasing``.

    >>> Decreasing("default", "income", over=(0, 200_000)).describe()
    'default decreases with income from 0 to 200000'
    """

    sign = -1


def _combinations(part: Consequence, labels: Sequence[str], then: Sequence[str], space: OutputSpace) -> Iterable[Term]:
    """A group is on when any of its labels is, so each choice of one label from each group is a term."""
    if not space.multilabel:
        raise RuleError(
            f"{type(part).__name__} relates several labels of one row, and this model predicts only one. "
            "Pass multilabel=True, or use AnyOf or Never."
        )
    groups, wanted = [space.atoms_of([name]) for name in labels], space.atoms_of(then)
    if math.prod(map(len, groups)) > MAX_COMBINATIONS:
        raise RuleError(f"Its groups make over {MAX_COMBINATIONS:,} combinations of labels. Name smaller groups.")
    return dict.fromkeys(Wanted(wanted, tuple(sorted(set(given)))) for given in product(*groups))


@dataclass(frozen=True, init=False)
class Implies(Consequence):
    """In a multi-label task: if all of ``labels`` are on, one of ``then`` is.

    Args:
        labels: One label or group, or several.
        then: One label or group, or several.

    >>> Implies("kinase", "enzyme").describe()
    'kinase implies enzyme'
    """

    labels: tuple[str, ...]
    then: tuple[str, ...]

    def __init__(self, labels: Names, then: Names) -> None:
        vars(self).update(labels=_names(labels, "The `labels` of Implies"), then=_names(then, "The `then` of Implies"))

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.labels, *self.then)

    def lower(self, space: OutputSpace) -> tuple[Term, ...]:
        return tuple(_combinations(self, self.labels, self.then, space))

    def describe(self, regression: bool = False) -> str:
        return f"{' with '.join(self.labels)} implies {' or '.join(self.then)}"


@dataclass(frozen=True, init=False)
class NotTogether(Consequence):
    """In a multi-label task: not all of these are on.

    Args:
        labels: Two or more labels or groups.

    >>> NotTogether("warfarin", "aspirin").describe()
    'never warfarin with aspirin'
    """

    labels: tuple[str, ...]

    def __init__(self, *labels: Names) -> None:
        vars(self)["labels"] = _names(labels[0] if len(labels) == 1 else labels, "NotTogether()")
        if len(self.labels) < 2:
            raise RuleError(f"NotTogether names only {self.labels[0]!r}. Give two or more labels, or use Never.")

    @property
    def names(self) -> tuple[str, ...]:
        return self.labels

    def lower(self, space: OutputSpace) -> tuple[Term, ...]:
        return tuple(_combinations(self, self.labels, (), space))

    def describe(self, regression: bool = False) -> str:
        return "never " + " with ".join(self.labels)


_One = str | int | Mapping[str, float] | Consequence
Then = _One | Sequence[_One]


def parts_of(then: Any) -> tuple[Consequence, ...]:
    """Check a ``then``, and return it in one form: an exact rule is ``AnyOf`` a single concept."""
    if isinstance(then, Consequence):
        return (then,)
    if isinstance(then, str | int):
        return (AnyOf(then),)
    if isinstance(then, Mapping):
        return (_distribution(then),)
    if isinstance(then, list | tuple) and then:
        return tuple(part for member in then for part in parts_of(member))
    raise RuleError(
        f"`then` is {then!r}. Give a concept, a mapping of concepts to probabilities, a consequence such as "
        "AnyOf(...), Never(...) or Unchanged(), or a list of these."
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


def describe_all(parts: Sequence[Consequence], regression: bool = False) -> str:
    """Return consequences in words."""
    return " and ".join(part.describe(regression) for part in parts)
