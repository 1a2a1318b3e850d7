"""The labels, predictions and groups of a data table."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, Literal

import numpy as np

from lightning_dfdl.cli.options import note
from lightning_dfdl.errors import DataError, suggester
from lightning_dfdl.frames.cells import FLAGS
from lightning_dfdl.predicting.names import ScoreColumns, names_a_label
from lightning_dfdl.rules.files import split_list
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.tables import Table
from lightning_dfdl.tables.cells import NO_VALUE, printed_list
from lightning_dfdl.tables.sheet import key

_NOTHING = re.compile(r"(?i:n/?a|-?nan|nat|null|<na>|[+-]?inf(inity)?|#[a-z/0]+[!?]?|undefined)|None|[-?\u2013\u2014]+")
_PRINTED = re.compile(r"[\[{(<].*|[\w.]+\(.*\)|(?i:\w*(error|exception)\b.*)", re.DOTALL)  # an object, or a failure
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?")


def column_of(prediction: str) -> str:
    """Return the column in ``--prediction COLUMN`` or ``--prediction LABEL=COLUMN``."""
    return prediction.partition("=")[2].strip() or prediction


class Outcomes:
    """What a table says of each row, beside its record. ``label`` is ``False`` for a command that reads no labels.

    Attributes:
        places: The columns of labels and predictions.
        by: Those of the groups.
    """

    def __init__(
        self, table: Table, label: str | Literal[False] | None, predictions: Sequence[str], by: Sequence[str]
    ) -> None:
        self._table = table
        self._label = None if label is False else table.sheet.find(label or "label")
        whole = [table.name(name) is not None for name in predictions]
        self._predictions = [
            table.place(name if own else column_of(name)) for name, own in zip(predictions, whole, strict=True)
        ]
        self._names = [
            table.columns[place] if own else name.partition("=")[0].strip()
            for name, place, own in zip(predictions, self._predictions, whole, strict=True)
        ]
        self.by = list(map(table.place, by))
        self.places = [place for place in (self._label, *self._predictions) if place is not None]

    def label_names(self, multilabel: bool, named: Collection[str]) -> tuple[set[str], set[str]]:
        """Return the labels in the column of labels and in that of predictions, given those that the rules name."""
        if len(self._predictions) > 1:
            return (names := set(_without_affixes(self._names, named))), names

        def held(place: int | None) -> set[str]:
            cells = () if place is None else set(self._table.texts(place))
            return {name for text in cells for name in _names_in(text, multilabel)} - {""}

        true, predicted = held(self._label), held(next(iter(self._predictions), None))
        trusted = {*named, *(name for name in true if name.casefold() not in NO_VALUE)}  # "None" may be a grade
        true, predicted = ({name for name in own if name in trusted or not _is_junk(name)} for own in (true, predicted))
        return true, predicted

    def labels_by_header(self, named: Sequence[str], regression: bool) -> list[str]:
        """Return the labels where the column of labels is headed by the one that rules name, and otherwise none.

        A column ``default`` of 0 and 1, or of yes and no, says whether it holds. One of other numbers is its value.
        """
        if self._label is None or len(self._predictions) > 1 or len(named) > 1:
            return []
        header = self._table.columns[self._label]
        name, texts = (*named, header)[0], {text.casefold() for text in self._table.texts(self._label)} - {""}
        if key(name) != key(header) or not (named or regression):
            return []
        if not regression and {text.removesuffix(".0") for text in texts} - NO_VALUE <= {"0", "1", *FLAGS}:
            return [f"not {name}", name]
        return [name] if self._table.as_numbers(self._label) is not None else []

    def read(self, space: OutputSpace) -> dict[str, Any]:
        """Return the ``targets``, ``predictions`` and ``groups``, each ``None`` where the table has none."""
        table, found = self._table, dict[str, Any].fromkeys(("targets", "predictions", "groups"))
        if self._label is not None:
            found["targets"] = table.cells(self._label, self._reader(space, predicted=False), ["date"])
        if len(self._predictions) > 1 or (self._predictions and space.binary and self._holds_scores(space)):
            found["predictions"] = self._scores(space)
        elif self._predictions:
            found["predictions"] = table.cells(self._predictions[0], self._reader(space, predicted=True), ["date"])
        if self.by:
            groups = (table.cells(place, lambda text: text or "(empty)") for place in self.by)
            found["groups"] = np.array(list(map(", ".join, zip(*groups, strict=True))), dtype=object)
        table.check()
        if junk := [table.numbers[row] for row, value in enumerate(found["predictions"] or ()) if value is None]:
            note(f"Warning: {len(junk):,} rows, such as row {junk[0]}, have no prediction. They obey no rule.")
        return found

    def _reader(self, space: OutputSpace, *, predicted: bool) -> Callable[[str], Any]:
        atoms, by_folded = set(space.atoms), {name.casefold(): name for name in space.atoms}
        numeric_names, nearest = any(map(_NUMBER.fullmatch, space.atoms)), suggester(space.atoms)

        @cache
        def one(text: str) -> str | None:
            if text in atoms:
                return text
            if not text or _NOTHING.fullmatch(text):
                return None
            if text.casefold() in by_folded:
                return by_folded[text.casefold()]
            if text.casefold() in FLAGS and space.binary and space.atoms[0] == f"not {space.atoms[1]}":
                return space.atoms[FLAGS[text.casefold()]]
            with suppress(DataError):
                number = self._table.number(text)
                if numeric_names and f"{number:.15g}" in atoms:
                    return f"{number:.15g}"
                if not numeric_names and number.is_integer() and 0 <= number < len(atoms):
                    return space.atoms[int(number)]
                if predicted and space.single and len(atoms) == 2 and 0 <= number <= 1:
                    return space.atoms[number > space.threshold]
            raise DataError(f"{text!r} is not a label. {nearest(text)}")

        def read(text: str) -> Any:
            if predicted and not text and not space.multilabel:
                raise DataError("It is empty. Give every row a prediction, or remove the row.")
            if space.regression or (space.multilabel and len(atoms) == 1 and _NUMBER.fullmatch(text)):
                number = self._number(text)
                return [number] if space.multilabel else number
            if text in atoms or not (space.multilabel or printed_list(text) is not None):
                return [text] if space.multilabel else one(text)
            names = _names_in(text, multilabel=True)
            if printed_list(text) and not atoms.issuperset(names) and any(map(_holds_numbers, names)):
                raise DataError("It is a list of numbers. List the labels by name, or give one column per label.")
            if not space.multilabel and len(names) != 1:
                raise DataError(f"It lists {len(names)} labels. Give one, or pass --multilabel.")
            labels = [one(name) for name in names]
            return None if None in labels else labels if space.multilabel else labels[0]

        return read

    def _number(self, text: str) -> float | None:
        number = math.nan if not text or text == "none" or _NOTHING.fullmatch(text) else self._table.number(text)
        return number if math.isfinite(number) else None

    def _holds_scores(self, space: OutputSpace) -> bool:
        """Return whether the one column holds a probability of one of two labels, and not labels."""
        try:
            numbers = {text: self._number(text) for text in set(self._table.texts(self._predictions[0]))}
        except DataError:
            return False
        fractions = (number is not None and number % 1 and text not in space.atoms for text, number in numbers.items())
        return any(fractions) or names_a_label(self._names[0], space)

    def _score(self, space: OutputSpace, text: str) -> float | None:
        number, unbounded = self._number(text), space.regression or (space.declared and space.outputs == "logits")
        if number is not None and not 0 <= number <= 1 and not unbounded:
            raise DataError(f"{text} is not a probability. Give the model's scores from 0 to 1.")
        return number

    def _scores(self, space: OutputSpace) -> list[Any]:
        columns = ScoreColumns(self._names, space)
        values = np.array([self._table.cells(place, partial(self._score, space)) for place in self._predictions], float)
        values = columns.ordered(values.T, logits=space.declared and space.outputs == "logits")
        rows = values.tolist() if values.shape[1] > 1 else values[:, 0].tolist()
        return [None if junk else row for row, junk in zip(rows, np.isnan(values.sum(axis=1)), strict=True)]


def _is_junk(name: str) -> bool:
    return bool(_NOTHING.fullmatch(name) or _PRINTED.fullmatch(name))


def _holds_numbers(text: str) -> bool:
    return re.fullmatch(r"[-+\d.e\s]*\d[-+\d.e\s]*", text) is not None


def _names_in(text: str, multilabel: bool) -> list[str]:
    printed = printed_list(text)
    if printed is not None and (multilabel or re.search("['\"]", text)):
        return printed
    return split_list(text) if multilabel else [text]


def _without_affixes(columns: list[str], named: Collection[str]) -> list[str]:
    """Return ``p_ham`` and ``p_spam`` as ``ham`` and ``spam``, unless the rules name them in full."""
    if any(key(column) in map(key, named) for column in columns):
        return columns
    start = _shared_words(columns)
    end = _shared_words([column[start:][::-1] for column in columns])
    return [column[start : len(column) - end] or column for column in columns]


def _shared_words(names: list[str]) -> int:
    """Return the length of the whole words, with their separators, that all the names start with."""
    ends = (found.end() for found in re.finditer(r"[\W_]", names[0]))
    return max((end for end in ends if all(name.startswith(names[0][:end]) for name in names)), default=0)
