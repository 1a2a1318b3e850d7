"""Comments in the columns of Jigsaw's toxic comment challenge."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from lightning_dfdl.errors import DataError
from lightning_dfdl.tables import Table

LABELS = ("toxic", "obscene", "threat", "insult", "hate")
_COLUMNS = ("toxic", "obscene", "threat", "insult", ("identity_hate", "hate"))
_TEXT = ("comment_text", "text")
_UNSCORED = -1  # the challenge's own mark
Comment = tuple[str, list[float]]


def _label(table: Table, text: str) -> float:
    with suppress(DataError):
        if (value := table.number({"true": "1", "false": "0"}.get(text.casefold(), text))) in (0, 1, _UNSCORED):
            return value
    raise DataError(f"The label is {text!r}. Write 0 or 1.")


def _texts_of_ids(path: Path, ids: Sequence[str]) -> list[str]:
    table = Table(path, ["id", _TEXT])
    texts = dict(zip(table.column("id", str), table.column(_TEXT, str), strict=True))
    table.check()
    if absent := [name for name in ids if name not in texts]:
        raise DataError(f"{path} has no comment with the id {absent[0]!r}, which has labels. Fetch both files again.")
    return [texts[name] for name in ids]


def read_comments(path: Path, *, test: bool = False) -> tuple[list[Comment], dict[str, int]]:
    """Return the usable comments of a table, and how many were left out for each reason.

    Of a folder it reads train.csv or, with ``test``, test.csv with the labels in test_labels.csv.
    """
    apart = test and path.is_dir()
    table = Table(
        path / ("test_labels.csv" if apart else "train.csv") if path.is_dir() else path,
        ["id" if apart else _TEXT, *_COLUMNS],
    )
    texts = _texts_of_ids(path / "test.csv", table.column("id", str)) if apart else table.column(_TEXT, str)
    labels = [table.column(name, partial(_label, table)) for name in _COLUMNS]
    table.check()
    rows = [(text, list(row)) for text, *row in zip(texts, *labels, strict=True) if text]
    comments = [(text, row) for text, row in rows if _UNSCORED not in row]
    if not comments:
        raise DataError(f"{path} has no comment with both text and labels. Check its columns.")
    return comments, {"empty": len(texts) - len(rows), "unscored": len(rows) - len(comments)}


def held_out(comments: Sequence[Comment], share: float, seed: int) -> tuple[list[Comment], list[Comment]]:
    """Return the rest, and a random share."""
    if (count := round(share * len(comments))) < 1:
        raise DataError(f"{len(comments)} comments are too few to hold {share:.0%} of them out. Give more.")
    shuffled = [comments[place] for place in np.random.default_rng(seed).permutation(len(comments))]
    return shuffled[count:], shuffled[:count]
