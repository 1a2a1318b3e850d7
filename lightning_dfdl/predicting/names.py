"""Which label each column of scores speaks of."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import ArrayLike

from lightning_dfdl.errors import DataError
from lightning_dfdl.frames import Field
from lightning_dfdl.frames.cells import FLAGS, plain
from lightning_dfdl.rules.predictions import Floats, shows_logits
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.tables.sheet import key

UNNAMED = "prediction"  # a lone column of this name goes by position, as a plain array does
_NEUTRAL = {"p", "pr", "prob", "proba", "probability", "chance", "likelihood", "risk", "score", "logit", "of", "is"}
_NEUTRAL |= {"pred", "predicted", "prediction", "class", "label", "y", "model", "guarded"}


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def _label_named(column: str, labels: Sequence[str]) -> int | None:
    """Return the label that a name holds beside words such as ``p``. Any other word could turn its meaning round."""
    if column in labels:
        return labels.index(column)
    words, found = _words(column), {}
    for place, own in enumerate(map(_words, labels)):
        for start in range(len(words) - len(own) + 1 if own else 0):
            if words[start : start + len(own)] == own and {*words[:start], *words[start + len(own) :]} <= _NEUTRAL:
                found[place] = len(own)
    longest = [place for place, length in found.items() if length == max(found.values())]
    return longest[0] if len(longest) == 1 else None


def _by_pattern(columns: Sequence[str], names: Sequence[str]) -> list[int] | None:
    """Return each name's column, where all columns are the names with one prefix and one suffix."""
    for spelt in (str, key):
        places = {spelt(column): place for place, column in enumerate(columns)}
        for found in (found for column in places for found in re.finditer(re.escape(spelt(names[0])), column)):
            before, after = found.string[: found.start()], found.string[found.end() :]
            order = [places.get(before + spelt(name) + after, -1) for name in names]
            if sorted(order) == list(range(len(names))):
                return order
    return None


def columns_of_labels(columns: Sequence[str], labels: Sequence[str]) -> list[int]:
    """Return the place of each label's column, by its name or its number.

    >>> columns_of_labels(["p_spam", "p_ham"], ["ham", "spam"]), columns_of_labels(["p1", "p0"], ["ham", "spam"])
    ([1, 0], [1, 0])
    """
    if len(columns) != len(labels):
        raise DataError(
            f"There are {len(columns)} columns of predictions for {len(labels)} labels. Give one column, or one per "
            f"label."
        )
    if len(set(columns)) < len(columns):
        raise DataError("One column of predictions is named twice. Give one column per label.")
    named = {_label_named(column, labels): place for place, column in enumerate(columns)} if len(labels) < 100 else {}
    if len(named) == len(labels) and None not in named:
        return [named[label] for label in range(len(labels))]
    for names in (labels, *([str(number + first) for number in range(len(labels))] for first in (0, 1))):
        if order := _by_pattern(columns, names):
            return order
    raise DataError(
        f"The columns {list(columns[:12])} cannot each be tied to one of the labels {list(labels[:12])}. Name each "
        f"after its label, as in p_{labels[0]}. On the command line, write --prediction {labels[0]}=COLUMN."
    )


def in_order(columns: Iterable[Field], space: OutputSpace) -> list[Field]:
    """Return the columns of a target in the labels' order if they are named after those, and otherwise as given."""
    given = list(columns)
    with suppress(DataError):
        return [given[place] for place in columns_of_labels(list(map(str, given)), space.labels)]
    return given


def names_a_label(column: str, space: OutputSpace) -> bool:
    """Return whether a column's name says of which label it holds the scores."""
    return _label_named(column, space.atoms) is not None


def speaks_of_first(column: str, space: OutputSpace) -> bool:
    """Return whether a lone column of scores is that of the first of two labels, and not of the second."""
    if not space.binary or key(column) in (UNNAMED, "0", ""):
        return False
    place = _label_named(column, space.atoms)
    if (place := _label_named(column, ["0", "1"]) if place is None else place) is None:
        raise DataError(
            f"The column {column!r} does not say which of {list(space.atoms)} it is the score of. Name it after that "
            f"label, as in p_{space.atoms[1]}. On the command line, write --prediction {space.atoms[1]}={column}."
        )
    return place == 0


class ScoreColumns:
    """Turns named columns of scores into the labels' order, and back.

    Attributes:
        opposite: Whether there is one column, and it speaks of the first of two labels.
    """

    def __init__(self, names: Sequence[object], space: OutputSpace) -> None:
        columns = [str(name) for name in names]
        self.opposite = len(columns) == 1 and speaks_of_first(columns[0], space)
        labels = space.atoms if space.binary else space.labels
        self._order = [0] if len(columns) == 1 else columns_of_labels(columns, labels)

    def _turned(self, values: Floats, logits: bool) -> Floats:
        return (0.0 if logits else 1.0) - values if self.opposite else values

    def ordered(self, values: Floats, *, logits: bool) -> Floats:
        """Return (rows, columns) scores as rules read them."""
        return self._turned(values[:, self._order], logits)

    def restored(self, values: Floats, *, logits: bool) -> Floats:
        """Undo ``ordered``."""
        return self._turned(values[:, np.argsort(self._order)], logits)


def labels_of_classes(classes: Sequence[object], space: OutputSpace) -> list[int]:
    """Return the label of each of an estimator's ``classes_``: by its name, or where it is a number, by position."""
    values = [plain(own) for own in classes]
    names = [f"{own:.0f}" if isinstance(own, float) and own % 1 == 0 else str(own) for own in values]
    for spelt in (str, key):
        places = {spelt(label): place for place, label in enumerate(space.atoms)}
        if len(places) == len(space.atoms) and places.keys() >= set(map(spelt, names)):
            return [places[spelt(name)] for name in names]
    yes_first = isinstance(values[0], bool) and FLAGS.get(key(space.atoms[0]))  # True is 1, but it also means yes
    if all(own in range(len(space.atoms)) for own in values) and not (
        yes_first or any(map(str.isdecimal, space.atoms))
    ):
        return [int(own) for own in values]
    raise DataError(
        f"The model's classes are {values[:12]}, and the labels are {list(space.atoms[:12])}. "
        "Give the classes' own names as the labels, or fit the model on the labels' positions, from 0."
    )


def check_decisions(predicted: ArrayLike, values: Floats, space: OutputSpace) -> None:
    """Refuse a model whose own labels are neither its likeliest ones, nor those at the rules' threshold."""
    own = np.ravel(predicted)
    if not space.single or len(own) != len(values) or (own.dtype.kind == "f" and (own % 1).any()):
        return
    classes, places = np.unique(own, return_inverse=True)
    rows, labels = np.arange(len(own)), np.array(labels_of_classes(list(classes), space), dtype=np.intp)[places]
    said = space.predictions(values.astype(np.float64), logits=shows_logits(values))
    if (wrong := ~said.on[rows, labels] & (said.scores[rows, labels] < said.scores.max(axis=1))).any():
        row = int(wrong.argmax())
        scores = dict(zip(space.atoms, said.scores[row].round(4).tolist(), strict=True))
        raise DataError(
            f"The model predicts {space.atoms[labels[row]]!r} where its scores read {scores}, so the rules would judge "
            "other decisions than it makes. List the labels in the order of its scores. If it has a threshold of its "
            "own, give the RuleSet that threshold=, above which the second label is predicted. To go by the scores "
            "alone, pass a function that returns them."
        )
