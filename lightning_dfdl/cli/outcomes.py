"""The labels, predictions and groups of a data table."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

from lightning_dfdl.cli.options import note
from lightning_dfdl.errors import DataError, suggester
from lightning_dfdl.rules.files import split_list
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.tables import Table
from lightning_dfdl.tables.cells import NO_VALUE, printed_list
from lightning_dfdl.tables.sheet import key

_NOTHING = re.compile(r"(?i:n/?a|-?nan|nat|null|<na>|[+-]?inf(inity)?|#[a-z/0]+[!?]?|undefined)|None|[-?\u2013\u2014]+")
_PRINTED = re.compile(r"[\[{(<].*|[\w.]+\(.*\)|(?i:\w*(error|exception)\b.*)", re.DOTALL)  # an object, or a failure
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?")


class Outcomes:
    """What a table says of each row, beside its record.

    Attributes:
        places: The columns of labels and predictions.
    """

    def __init__(self, table: Table, label: str | None, predictions: Sequence[str], by: str | None) -> None:
        self._table = table
        self._label = table.sheet.find(label or "label")
        self._predictions = [table.place(name) for name in predictions]
        self.by = None if by is None else table.place(by)
        self.places = [place for place in (self._label, *self._predictions) if place is not None]

    def label_names(self, multilabel: bool, named: Collection[str]) -> list[set[str]]:
        """Return the labels in the column of labels and in that of predictions, given those that the rules name."""
        if len(self._predictions) > 1:
            return [set(_without_affixes([self._table.columns[place] for place in self._predictions], named))]
        found, trusted = [], set(named)
        for place in self.places:
            cells = set(self._table.texts(place))
            names = {name for text in cells for name in _names_in(text, multilabel)} - {""}
            if place == self._label:  # among true labels, "None" is a class, as in a grade of severity
                trusted |= {name for name in names if name.casefold() not in NO_VALUE}
            found.append({name for name in names if name in trusted or not _is_junk(name)})
        return found

    def read(self, space: OutputSpace) -> dict[str, Any]:
        """Return the ``targets``, ``predictions`` and ``groups``, each ``None`` where the table has none."""
        table, found = self._table, dict[str, Any].fromkeys(("targets", "predictions", "groups"))
        if self._label is not None:
            found["targets"] = table.cells(self._label, self._reader(space, predicted=False), ["date"])
        if len(self._predictions) == 1 and space.binary and self._holds_scores(self._predictions[0], space):
            found["predictions"] = table.cells(self._predictions[0], partial(self._score, space))
        elif len(self._predictions) == 1:
            found["predictions"] = table.cells(self._predictions[0], self._reader(space, predicted=True), ["date"])
        elif self._predictions:
            found["predictions"] = self._scores(space)
        if self.by is not None:
            found["groups"] = table.cells(self.by, lambda text: text or "(empty)")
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

    def _holds_scores(self, place: int, space: OutputSpace) -> bool:
        """Return whether a column holds the second of two labels' probability, and not labels."""
        try:
            numbers = {text: self._number(text) for text in set(self._table.texts(place))}
        except DataError:
            return False
        return any(number is not None and number % 1 and text not in space.atoms for text, number in numbers.items())

    def _score(self, space: OutputSpace, text: str) -> float | None:
        number = self._number(text)
        if number is not None and not 0 <= number <= 1 and not (space.declared and space.outputs == "logits"):
            raise DataError(f"{text} is not a probability. Give the model's scores from 0 to 1.")
        return number

    def _scores(self, space: OutputSpace) -> list[Any]:
        if len(self._predictions) != len(space.labels):
            raise DataError(
                f"There are {len(self._predictions)} columns of predictions for {len(space.labels)} labels. "
                "Give one column, or one per label."
            )

        order = columns_of_labels([self._table.columns[place] for place in self._predictions], space.labels)
        columns = [self._table.cells(self._predictions[place], partial(self._score, space)) for place in order]
        return [None if None in row else list(row) for row in zip(*columns, strict=True)]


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


def columns_of_labels(columns: Sequence[str], labels: Sequence[str]) -> list[int]:
    """Return the place of each label's column of probabilities: by name, by number, or else in order.

    >>> columns_of_labels(["p_spam", "p_ham"], ["ham", "spam"]), columns_of_labels(["p1", "p0"], ["ham", "spam"])
    ([1, 0], [1, 0])
    """
    if len(set(columns)) < len(columns):
        raise DataError("One column of predictions is named twice. Give one column per label.")
    counted = [[str(number + first) for number in range(len(labels))] for first in (0, 1)]
    for spelt in (str, key):
        places = {spelt(column): place for place, column in enumerate(columns)}
        for names in ([spelt(name) for name in names] for names in (labels, *counted)):
            for found in (found for column in places for found in re.finditer(re.escape(names[0]), column)):
                before, after = found.string[: found.start()], found.string[found.end() :]
                order = [places.get(before + name + after, -1) for name in names]
                if sorted(order) == list(range(len(labels))):
                    return order
    return _by_any_mention(columns, labels)


def _by_any_mention(columns: Sequence[str], labels: Sequence[str]) -> list[int]:
    def spaced(name: str) -> str:
        pieces = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
        return f" {' '.join(pieces)} "

    phrases, claimed = [spaced(label) for label in labels], dict[int, int]()
    for place, column in enumerate(map(spaced, columns)):
        if mentioned := [number for number, phrase in enumerate(phrases) if phrase in column]:
            claimed[place] = max(mentioned, key=lambda number: len(phrases[number]))
    order = {label: place for place, label in claimed.items()}
    left = [place for place in range(len(columns)) if place not in claimed]
    if len(order) < len(claimed) or (len(left) > 1 and any(place != label for place, label in claimed.items())):
        raise DataError(
            f"The columns {list(columns[:12])} cannot each be tied to one of the labels {list(labels[:12])}. "
            f"Name each column after its label, as in p_{labels[0]}."
        )
    found = [order[number] if number in order else left.pop(0) for number in range(len(labels))]
    if len(claimed) < len(columns):
        pairs = ", ".join(f"{columns[place]} for {label}" for place, label in zip(found[:12], labels, strict=False))
        note(f"Warning: not every column of predictions names its label, so they were taken as {pairs}.")
    return found
