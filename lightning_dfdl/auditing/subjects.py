"""What an audit questions: some rows, and a model that answers for them and for their counterfactuals."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lightning_dfdl.drawing.choosing import Chooser, Pool
from lightning_dfdl.drawing.index import RowIndex
from lightning_dfdl.drawing.maker import Maker, Tries
from lightning_dfdl.drawing.probing import Encoder
from lightning_dfdl.frames import Field, Frame
from lightning_dfdl.frames.column import objects
from lightning_dfdl.predicting.given import Given
from lightning_dfdl.rules.binding import Where, named_rows
from lightning_dfdl.rules.predictions import Bools, Floats, Ints, Predictions
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.rules.targets import Targets, by_name, read_targets

if TYPE_CHECKING:
    from lightning_dfdl.core.positions import Marks
    from lightning_dfdl.predicting.predictors import Predictor


def rows_at_once(rules: RuleSet) -> int:
    """Return how many rows to count together: enough to be quick, and few enough for a few megabytes."""
    return max(min(2**19 // len(rules.labels), 2**23 // len(rules), 2**15), 1)


class Rows(NamedTuple):
    """Some real rows: their numbers, their records, the (rows, rules) that stand on them, and their labels."""

    numbers: Ints
    frame: Frame
    standing: Bools
    labels: Sequence[Any]
    samples: Sequence[Any] = ()


@dataclass
class Answers:
    """The predictions for some rows. Each row owns one line, or with ``marks`` one for each of its positions."""

    said: Predictions
    marks: "Sequence[Marks] | None" = None

    @cached_property
    def owners(self) -> Ints:
        """The row of each line."""
        if self.marks is None:
            return np.arange(len(self.said.on))
        return np.arange(len(self.marks)).repeat([own.live.size for own in self.marks])

    @cached_property
    def positions(self) -> Ints:
        """Each line's place in its row."""
        return np.arange(len(self.owners)) - self.first_lines(self.owners)

    def first_lines(self, rows: Ints) -> Ints:
        """Return where some rows' lines start."""
        return np.searchsorted(self.owners, rows)

    def beside(self, cells: Mapping[Field, Floats]) -> "Answers":
        """Return them with each row's numbers in the columns that bounds read."""
        self.said = self.said._replace(cells={name: values[self.owners] for name, values in cells.items()})
        return self

    def covered(self, rule_index: int) -> Ints:
        """Return the lines that a rule speaks of, given that it stands on their rows."""
        if self.marks is None:
            return self.owners
        return np.flatnonzero(np.concatenate([own.of_rule(rule_index).ravel() for own in self.marks]))

    def origins(self, lines: Ints) -> Ints:
        """Return, for lines of counterfactuals, the positions of the real rows that they came from."""
        if self.marks is None:
            return self.positions[lines]
        each = (np.arange(own.live.size) if own.came_from is None else own.came_from.ravel() for own in self.marks)
        return np.concatenate(list(each))[lines]


class Subject(ABC):
    """A model with its data.

    Attributes:
        index: The rules that each row matches.
        maker: What makes counterfactuals of the rows.
        size: About how many rows, real or made, to hold at once.
        where: What errors call each row.
        encode: Returns what of each row reaches the model, where that is not simply the row.
    """

    index: RowIndex
    maker: Maker
    size: int
    where: Where
    encode: Encoder | None = None

    @abstractmethod
    def rows(self, numbers: Ints) -> Rows:
        """Return some real rows."""

    def real_rows(self) -> Iterator[Rows]:
        """Yield all real rows, some at a time."""
        for start in range(0, len(self.index), self.size):
            yield self.rows(np.arange(start, min(start + self.size, len(self.index))))

    @abstractmethod
    def answers(self, rows: Rows) -> Answers:
        """Predict real rows."""

    @abstractmethod
    def answers_to(self, tries: Tries, rows: Rows, rule_index: int) -> Answers:
        """Predict one rule's counterfactuals of some rows."""

    @abstractmethod
    def targets(self, rows: Rows, answers: Answers) -> Targets:
        """Return the true label of each line of some real rows."""


class TableSubject(Subject):
    """A table, with a model or with its predictions. ``numbers`` are the rows' own in a file."""

    def __init__(
        self, rules: RuleSet, frame: Frame, model: "Predictor | Given", labels: Any, numbers: Sequence[int] | None
    ) -> None:
        self._space, self._frame, self._model = rules.compiled.space, frame, model
        self._labels = (
            np.full(len(frame), None)
            if labels is None
            else labels
            if isinstance(labels, np.ndarray)
            else objects(labels)
        )
        self.index = RowIndex.of_frame(rules, frame, numbers)
        self.maker = Maker(Chooser(rules, [Pool(self.index, lambda row: (frame.record(row),))], measuring=True))
        self.size, self.where = rows_at_once(rules), named_rows("data", numbers)
        self.encode = None if isinstance(model, Given) else model.seen

    def rows(self, numbers: Ints) -> Rows:
        return Rows(numbers, self._frame.take(numbers), self.index.of_rows(numbers), self._labels[numbers])  # type: ignore[arg-type]

    def answers(self, rows: Rows) -> Answers:
        model = self._model
        return Answers(model.of_rows(rows.numbers) if isinstance(model, Given) else model(rows.frame))

    def answers_to(self, tries: Tries, rows: Rows, rule_index: int) -> Answers:
        assert not isinstance(self._model, Given)
        return Answers(self._model(tries.frame))

    def targets(self, rows: Rows, answers: Answers) -> Targets:
        return read_targets(self._space, by_name(self._space, rows.labels))
