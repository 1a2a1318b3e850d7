"""``ClauseSet``."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from lightning_dfdl._files import StrPath, read_text, write_text
from lightning_dfdl.card import syntax
from lightning_dfdl.card.dense import DenseForm, dense_form
from lightning_dfdl.card.statement import Statement, spell
from lightning_dfdl.errors import ClauseError, suggest

_NAMES_PER_LINE = 8


def checked_names(what: str, names: Iterable[str]) -> tuple[str, ...]:
    """Return names as a tuple, after checking that they are distinct strings in a definite order."""
    if isinstance(names, str | set | frozenset) or not isinstance(names, Iterable):
        raise ClauseError(f"{what} must be a list of names in order, got a {type(names).__name__}.")
    listed = tuple(names)
    for name, count in Counter(listed).items():
        if not isinstance(name, str) or not name:
            raise ClauseError(f"{what} holds {name!r}. Give each a name as text.")
        if count > 1:
            raise ClauseError(f"{what} holds {name!r} {count} times. Give each its own name.")
    return tuple(map(str, listed))


@dataclass(frozen=True, repr=False)
class ClauseSet:
    """Weighted clauses between classes and predicates. Make one with :meth:`parse`, :meth:`from_file` or a builder.

    With t a class's one-hot entry and b a body's truth, ``class => body`` costs max(t - b, 0) and ``body => class``
    costs max(b - t, 0). ``len`` counts ``<=>`` as two clauses, and ``a + b`` joins two sets.

    >>> clauses = ClauseSet.parse("cat <=> furry and not wet", classes=["cat", "whale"], predicates=["furry", "wet"])
    >>> len(clauses), len(clauses.weights)
    (2, 1)

    Attributes:
        classes: The reasoner's outputs, in order.
        predicates: Its inputs, in order.
        conjunction: The truth of ``and``: the ``"mean"``, or ``"lukasiewicz"``'s max(sum - (n - 1), 0).
        cost: ``"linear"``, or ``"log"`` for ``class => body`` to cost -log b.
    """

    statements: tuple[Statement, ...]
    classes: tuple[str, ...]
    predicates: tuple[str, ...]
    conjunction: str = "mean"
    cost: str = "linear"

    def __post_init__(self) -> None:
        object.__setattr__(self, "statements", tuple(self.statements))
        for key in syntax.NAME_LISTS:
            object.__setattr__(self, key, checked_names(key, getattr(self, key)))
        syntax.check_apart(self.classes, self.predicates)
        for key, choices in syntax.CHOICES.items():
            if getattr(self, key) not in choices:
                raise ClauseError(f"{key} cannot be {getattr(self, key)!r}. {suggest(getattr(self, key), choices)}")
        if len(self.classes) < 2:
            raise ClauseError(f"A reasoner chooses among classes, and got {list(self.classes)}. Name at least two.")
        if not self.statements:
            raise ClauseError("There are no clauses. Write at least one, such as 'class => predicate'.")
        tied: dict[str, float] = {}
        for one in self.statements:
            if not 0 < one.weight < math.inf:
                raise ClauseError(f"The weight of '{one.logic()}' is {one.weight}. Give a finite number above 0.")
            if one.tie is not None and tied.setdefault(one.tie, one.weight) != one.weight:
                raise ClauseError(f"The weight {one.tie!r} has two values. Give it one, or rename one of them.")

    @classmethod
    def parse(
        cls,
        text: str,
        classes: Iterable[str] | None = None,
        predicates: Iterable[str] | None = None,
        *,
        conjunction: str | None = None,
        cost: str | None = None,
    ) -> "ClauseSet":
        """Read one statement a line. The text may declare whatever the arguments leave out."""
        if not isinstance(text, str):
            raise ClauseError(f"parse takes text, got a {type(text).__name__}. For a path, use ClauseSet.from_file.")
        return cls._read(text, "", classes=classes, predicates=predicates, conjunction=conjunction, cost=cost)

    @classmethod
    def from_file(
        cls,
        path: StrPath,
        classes: Iterable[str] | None = None,
        predicates: Iterable[str] | None = None,
        *,
        conjunction: str | None = None,
        cost: str | None = None,
        encoding: str | None = None,
    ) -> "ClauseSet":
        """Read a clause file, as :meth:`parse` reads text. ``encoding`` is its code page, if it is not Unicode."""
        text = read_text(path, encoding=encoding)
        return cls._read(text, str(path), classes=classes, predicates=predicates, conjunction=conjunction, cost=cost)

    @classmethod
    def _read(cls, text: str, source: str, **arguments: Any) -> "ClauseSet":
        given = {key: value for key, value in arguments.items() if value is not None}
        given.update({key: checked_names(key, given[key]) for key in syntax.NAME_LISTS if key in given})
        statements, settings = syntax.read(text, given, source)
        return cls(tuple(statements), **settings)

    def to_text(self) -> str:
        """Return text from which :meth:`parse` makes an equal set, with no further arguments."""
        lines = [f"format: {syntax.VERSION}", *(f"{key}: {getattr(self, key)}" for key in syntax.CHOICES)]
        for key in syntax.NAME_LISTS:
            names = [spell(name) for name in getattr(self, key)]
            lines += [
                f"{key}: {', '.join(names[i : i + _NAMES_PER_LINE])}" for i in range(0, len(names), _NAMES_PER_LINE)
            ]
        return "\n".join([*lines, "", *map(str, self.statements), ""])

    def to_file(self, path: StrPath) -> None:
        """Write :meth:`to_text` to a file."""
        write_text(path, self.to_text())

    def __str__(self) -> str:
        return self.to_text()

    def __repr__(self) -> str:
        return f"ClauseSet({len(self)} clauses, {len(self.classes)} classes, {len(self.predicates)} predicates)"

    def __len__(self) -> int:
        return sum(len(one.halves) for one in self.statements)

    def __add__(self, other: "ClauseSet") -> "ClauseSet":
        if not isinstance(other, ClauseSet):
            return NotImplemented
        if strays := sorted(set(self.classes) ^ set(other.classes)):
            raise ClauseError(f"Only one of the two sets has the class {strays[0]!r}. Give both the same classes.")
        if (self.conjunction, self.cost) != (other.conjunction, other.cost):
            raise ClauseError("The two sets differ in conjunction or cost. Join them first, then call replace().")
        predicates = tuple(dict.fromkeys(self.predicates + other.predicates))
        return replace(self, statements=self.statements + other.statements, predicates=predicates)

    def _weight_slots(self) -> list[int]:
        """Return each statement's place among the weights."""
        slots: dict[str | int, int] = {}
        return [
            slots.setdefault(i if one.tie is None else one.tie, len(slots)) for i, one in enumerate(self.statements)
        ]

    @property
    def weights(self) -> list[float]:
        """The free weights in order of first use: one for each statement, or for each group of tied ones."""
        return list(dict(zip(self._weight_slots(), (one.weight for one in self.statements), strict=True)).values())

    def replace(
        self, *, weights: Iterable[float] | None = None, conjunction: str | None = None, cost: str | None = None
    ) -> "ClauseSet":
        """Return the same logic with other :attr:`weights`, another conjunction or another cost."""
        values = self.weights if weights is None else [float(weight) for weight in weights]
        if len(values) != len(self.weights):
            raise ClauseError(f"These clauses have {len(self.weights)} weights, and you gave {len(values)}.")
        statements = tuple(
            replace(one, weight=values[slot]) for one, slot in zip(self.statements, self._weight_slots(), strict=True)
        )
        return replace(self, statements=statements, conjunction=conjunction or self.conjunction, cost=cost or self.cost)

    def to_matrices(self) -> DenseForm:
        """Return the float64 matrices ``W, A, B`` of the paper's Theorem 1: the penalties are W max(A s + B, 0)."""
        if self.cost != "linear":
            raise ClauseError('Theorem 1 covers linear costs only. Export replace(cost="linear"), or the reasoner.')
        return dense_form(self.statements, self.classes, self.predicates, self.conjunction)
