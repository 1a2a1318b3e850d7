"""Which rules each record matches, and on which records that cannot be known."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from lightning_dfdl.errors import SetupError
from lightning_dfdl.frames import Column, Door, Field, Frame
from lightning_dfdl.frames.column import Array, Bools, objects
from lightning_dfdl.frames.frame import Matrix, Records
from lightning_dfdl.rules.binding import Binding, Conditions
from lightning_dfdl.rules.matchers import Always, Condition, Function, Missing, Not, Or, leaves
from lightning_dfdl.rules.matchers.arithmetic import Cell, Constant
from lightning_dfdl.rules.matchers.comparisons import Formula, Relation
from lightning_dfdl.rules.rule import Rule


@dataclass(frozen=True)
class Unknown(Condition):
    """The field, or one of its items, has no value. An empty list is known: the patient takes no drugs."""

    field: Field

    def test(self, *columns: Column) -> Array:
        return columns[0].missing


def _hangs_on_zero(when: Condition) -> Condition | None:
    """Return where a condition's outcome depends on a division by zero, if it divides."""

    def zeros(leaf: Condition) -> list[Formula]:
        divisors = leaf.divisors if isinstance(leaf, Relation) else ()
        return [
            Formula(own, "==", Constant(0)) for own in divisors if any(isinstance(part, Cell) for part in own.parts())
        ]

    def taken(outcome: bool) -> Condition:
        return when.mapped(lambda leaf, positive: Or((leaf, *zeros(leaf))) if positive == outcome else leaf)

    return (taken(True) & Not(taken(False))) if any(map(zeros, leaves(when))) else None  # type: ignore[return-value]


def no_value(rule: Rule, field: Field) -> str:
    """Say that a must reads a field which has no value."""
    return (
        f"The must {rule.name!r} reads {'the record' if field is None else repr(field)}, which has no value. "
        "Fill it in, or let the rule say what holds then, with `is empty` or Missing."
    )


def _provided_for(when: Any) -> set[Field]:
    return {leaf.field for leaf in leaves(when) if isinstance(leaf, Missing)}


def is_unconditional(rule: Rule) -> bool:
    """Return whether a rule speaks of every row."""
    return type(rule.when) is Always


class _Watched(dict[Any, Any]):
    """A record that notes which fields a function reads."""

    def __init__(self, record: Mapping[Any, Any]) -> None:
        super().__init__(record)
        self.read: list[Any] = []

    def __getitem__(self, field: Any) -> Any:
        self.read.append(field)
        return super().__getitem__(field)

    def get(self, field: Any, default: Any = None) -> Any:
        self.read.append(field)
        return super().get(field, default)


def _read_by(function: Any, record: Any) -> Iterable[tuple[Field, Any]]:
    """Return the fields that a function reads, with their values. Where that cannot be seen, it reads them all."""
    if type(record) is dict:
        function(watched := _Watched(record))
        return [(field, record.get(field)) for field in watched.read or record]
    if hasattr(record, "_asdict") or hasattr(record, "keys"):
        return dict(record._asdict() if hasattr(record, "_asdict") else record).items()
    if isinstance(record, list | tuple) or getattr(record, "ndim", 0) > 0:
        return enumerate(record)
    names = [*getattr(record, "__dict__", ()), *getattr(record, "__slots__", ())]
    return [(name, getattr(record, name, None)) for name in names] or [(None, record)]


def _unknown_to(function: Any, frame: Frame, provided: set[Field]) -> dict[int, Field]:
    """Return, by row, the first field without a value that a function reads."""
    rows = np.flatnonzero(Unknown(None).truth(frame)) if isinstance(frame, Matrix) else np.arange(len(frame))
    read = []
    for row, record in zip(rows.tolist(), frame.take(rows).records(), strict=True):
        try:
            read += [(row, field, value) for field, value in _read_by(function, record) if field not in provided]
        except Exception:  # the rule itself meets the record later, and names the error
            continue
    cells = objects(list(value.values()) if isinstance(value, Mapping) else value for _, _, value in read)
    values = Records(list(cells), Door(otherwise=frame.door.otherwise))
    unknown = np.flatnonzero(Unknown(None).truth(values))[::-1] if read else ()
    return {read[place][0]: read[place][1] for place in unknown}


class Matching:
    """The ``when`` of some rules. With ``strict``, a missing value in a field that one reads makes a row unreadable.

    Attributes:
        reads_records: Whether any of them has a condition.
    """

    def __init__(self, rules: Sequence[Rule], door: Door, *, strict: bool) -> None:
        self._count, self._strict = len(rules), strict
        self._places = [place for place, rule in enumerate(rules) if not is_unconditional(rule)]
        self.conditions = Conditions([rules[place] for place in self._places], door)
        self.reads_records = bool(self._places)
        self._gaps: tuple[Binding | None, list[tuple[Condition, str]]] = None, []

    def _gaps_of(self, binding: Binding) -> list[tuple[Condition, str]]:
        """Return the conditions under which a row has no answer, each with the words for it."""
        known, gaps = self._gaps
        if known is not binding and self._strict:
            fields, gaps = dict[Field, str](), []
            for rule, when in zip(self.conditions.rules, binding.whens, strict=True):
                needed = [field for leaf in leaves(when) for field in leaf.fields if field not in _provided_for(when)]
                fields |= {field: no_value(rule, field) for field in needed if field not in fields}
                if (zero := _hangs_on_zero(when)) is not None:
                    gaps.append((zero, f"The must {rule.name!r} divides by zero. Let it say what holds then."))
            self._gaps = binding, (gaps := [(Unknown(field), words) for field, words in fields.items()] + gaps)
        return gaps

    def match(self, records: Any, count: int | None = None) -> tuple[Bools, dict[int, str]]:
        """Return the (rows, rules) matches, and what is wrong with each row that cannot be read."""
        if not self._places or count == 0:
            return np.ones((count or 0, self._count), dtype=bool), {}
        conditions = self.conditions
        if records is None:
            raise SetupError(f"Rule {conditions.rules[0].name!r} reads the input. Pass records=, one for each row.")
        frame = (
            records
            if isinstance(records, Frame) and records.door.uses is conditions.door.uses
            else conditions.frame(records)
        )
        if count not in (None, len(frame)):
            raise SetupError(f"There are {len(frame)} records for {count} rows of scores. Give one for each row.")
        matches, problems = np.ones((len(frame), self._count), dtype=bool), dict[int, str]()
        binding = conditions.binding(frame)
        for place, rule_index in enumerate(self._places):
            matches[:, rule_index], unreadable = conditions.readable_truth(place, binding.whens[place], frame)
            problems = unreadable | problems if unreadable else problems
        for rule, when in (
            zip(conditions.rules, binding.whens, strict=True) if self._strict and binding.has_functions else ()
        ):
            for leaf in (leaf for leaf in leaves(when) if isinstance(leaf, Function)):
                problems |= {
                    row: no_value(rule, field)
                    for row, field in _unknown_to(leaf.function, frame, _provided_for(when)).items()
                }
        for gap, words in self._gaps_of(binding)[::-1]:
            problems |= dict.fromkeys(conditions.readable_truth(0, gap, frame)[0].nonzero()[0].tolist(), words)
        return matches, problems

    def in_graph(self, frame: Frame) -> tuple[list[Array], Array]:
        """As ``match``, on a frame of tensors: each rule's truth, and which rows have no answer."""
        binding, everywhere = self.conditions.binding(frame), frame.everywhere()
        truths = {rule_index: when.truth(frame) for rule_index, when in zip(self._places, binding.whens, strict=True)}
        failed = reduce(operator.or_, (gap.truth(frame) for gap, _ in self._gaps_of(binding)), ~everywhere)
        return [truths.get(rule_index, everywhere) for rule_index in range(self._count)], failed
