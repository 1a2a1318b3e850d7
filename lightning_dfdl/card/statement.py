"""One line of a clause file: a class, a body of literals, and the direction between them."""

import json
import re
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

KEYWORDS = ("and", "or", "not")
BARE_NAME = r"[^\s\"“”#\[\](),;:=<>&|!~\x00-\x1f\x7f\ufeff]+"


def spell(name: str) -> str:
    """Return a name as a clause file writes it.

    >>> print(spell("blue+whale"), spell("polar bear"), spell("or"))
    blue+whale "polar bear" "or"
    """
    bare = re.fullmatch(BARE_NAME, name) and name.casefold() not in KEYWORDS
    return name if bare else json.dumps(name, ensure_ascii=False)


class Literal(NamedTuple):
    """A predicate's confidence s, or 1 - s."""

    predicate: str
    negated: bool = False

    def __str__(self) -> str:
        return f"not {spell(self.predicate)}" if self.negated else spell(self.predicate)


class Direction(Enum):
    """What the body is to the class."""

    NECESSARY = "class => body"
    SUFFICIENT = "body => class"
    BOTH = "class <=> body"


@dataclass(frozen=True)
class Statement:
    """One clause, or the two clauses of ``<=>``. Statements with the same ``tie`` share one weight."""

    label: str
    direction: Direction
    body: tuple[Literal, ...]
    disjunction: bool = False
    weight: float = 1.0
    tie: str | None = None

    @property
    def halves(self) -> tuple[Direction, ...]:
        """The direction of each of its clauses."""
        return (Direction.NECESSARY, Direction.SUFFICIENT) if self.direction is Direction.BOTH else (self.direction,)

    def logic(self, direction: Direction | None = None) -> str:
        """Return the statement, or one of its halves, as text without the weight."""
        label, body = spell(self.label), (" or " if self.disjunction else " and ").join(map(str, self.body))
        direction = direction or self.direction
        if direction is Direction.SUFFICIENT:
            return f"{body} => {label}"
        return f"{label} {'<=>' if direction is Direction.BOTH else '=>'} {body}"

    def __str__(self) -> str:
        if self.tie is not None:
            return f"{self.logic()}  [{spell(self.tie)} = {self.weight!r}]"
        return self.logic() if self.weight == 1 else f"{self.logic()}  [{self.weight!r}]"
