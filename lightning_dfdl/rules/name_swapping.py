"""The generator of a word list, which puts listed names into tagged sentences."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_dfdl.errors import RuleError, suggest
from lightning_dfdl.frames.records import as_array
from lightning_dfdl.rules.gazetteer import Gazetteer, ids_in
from lightning_dfdl.rules.positions import Edited

IGNORED = -100
_NOT_A_NAME = "O"


class Tags:
    """A model's tags, as ``B-kind`` and ``I-kind``, or as one tag a kind."""

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels = list(labels)
        if odd := [label for label in labels if label[:2] in ("E-", "S-", "L-", "U-")]:
            raise RuleError(f"A word list writes BIO or IO tags, and {odd[0]!r} is neither. Write a Rule with where=.")
        self.kinds = [label[2:] if label[:2] in ("B-", "I-") else label for label in labels]

    def of_kind(self, kind: str) -> tuple[str, str]:
        """Return the tag of a name's first word, and of its later ones."""
        own = sorted(label for label, other in zip(self.labels, self.kinds, strict=True) if other == kind)
        if not own:
            raise RuleError(f"No label is a tag for {kind!r}. {suggest(kind, dict.fromkeys(self.kinds))}")
        return own[0], own[-1]

    def spans(self, target: Sequence[int]) -> list[tuple[int, int]]:
        """Return the (start, stop) of each tagged name. It may end in ignored positions."""
        spans, kind = [], _NOT_A_NAME
        for place, tag in enumerate(target):
            own = self.kinds[tag] if 0 <= tag < len(self.kinds) else None
            if own not in (None, _NOT_A_NAME) and (own != kind or self.labels[tag].startswith("B-")):
                spans.append((place, place))
            kind = kind if own is None else own
            if kind != _NOT_A_NAME:
                spans[-1] = spans[-1][0], place + 1
        return spans


class SwapNames:
    """A generator: listed names take the place of a sentence's tagged ones. One without any gets one between two words.

    A sample that is padded keeps its length, and any other grows or shrinks, up to the tokenizer's limit.
    """

    applies_to = "all"

    def __init__(self, gazetteer: Gazetteer, tags: Tags, longest: int) -> None:
        self._gazetteer, self._tags, self.names, self._longest = gazetteer, tags, gazetteer.digest, longest
        kinds = {name.kind for name in gazetteer.names}
        self._indices = {kind: [tags.labels.index(tag) for tag in tags.of_kind(kind)] for kind in kinds}

    def _places(self, ids: list[int], target: list[int], rng: np.random.Generator) -> list[tuple[int, int]]:
        special, spans = self._gazetteer.special, []
        for start, stop in self._tags.spans(target):
            spans.append((start, next((n for n in range(start + 1, stop) if ids[n] in special), stop)))
        text = [n for n, token in enumerate(ids) if token not in special]
        if spans or not text:
            return spans
        gaps = [n for n in text if target[n] >= 0 and not self._gazetteer.continues_a_word(ids[n])] + [text[-1] + 1]
        return [(gap := gaps[rng.integers(len(gaps))], gap)]

    def __call__(self, record: Any, rng: np.random.Generator, target: Any) -> Edited | None:
        ids, names = ids_in(record), self._gazetteer.names
        tags = [IGNORED] * len(ids) if target is None else as_array(target).tolist()
        if np.shape(tags) != (len(ids),) or isinstance(tags[0], str):
            raise RuleError("A word list needs one tag's index for each token, with -100 for those that have none.")
        new_ids, new_tags, came_from = list(ids), list(tags), list(range(len(ids)))
        for start, stop in reversed(self._places(ids, tags, rng)):
            name = names[rng.integers(len(names))]
            first, later = self._indices[name.kind]
            new_ids[start:stop], came_from[start:stop] = name.ids, [-1] * len(name.ids)
            new_tags[start:stop] = [first, *(later if starts else IGNORED for starts in name.firsts[1:])]
        order = self._fitted(ids, new_ids)
        if order is None:
            return None
        came_from = [-1 if n is None else came_from[n] for n in order]
        new_tags = [IGNORED if n is None else new_tags[n] for n in order]
        new_ids = [self._gazetteer.padding if n is None else new_ids[n] for n in order]
        return Edited(_with_ids(record, new_ids, came_from, order), _like(target, new_tags), positions=came_from)

    def _fitted(self, old: list[int], new: list[int]) -> list[Any] | None:
        """Return the new tokens' places, with ``None`` for padding. A name that does not fit declines the row."""
        padding = self._gazetteer.padding
        if padding not in old and len(old) not in self._gazetteer.padded_lengths:
            return list(range(len(new))) if len(new) <= max(self._longest, len(old)) else None
        kept: list[Any] = [place for place, token in enumerate(new) if token != padding]
        spare = [None] * (len(old) - len(kept))
        return None if len(kept) > len(old) else spare + kept if old[0] == padding else kept + spare


def _like(old: Any, values: list[int]) -> Any:
    if hasattr(old, "new_tensor"):
        return old.new_tensor(values)
    return np.array(values, dtype=old.dtype) if isinstance(old, np.ndarray) else values


def _with_ids(record: Any, ids: list[int], came_from: list[int], order: list[Any]) -> Any:
    """In the tokenizer's other fields, a new piece takes the value of the piece before it."""
    if not hasattr(record, "keys"):
        return _like(record, ids)
    length, new = len(record["input_ids"]), dict(record)
    sources = np.maximum.accumulate(np.maximum(came_from, 0))
    for key, values in record.items():
        if hasattr(values, "__len__") and not isinstance(values, str) and np.shape(values)[:1] == (length,):
            new[key] = _like(values, [values[source] for source in sources.tolist()])
    new["input_ids"] = _like(record["input_ids"], ids)
    if "attention_mask" in record:
        new["attention_mask"] = _like(record["attention_mask"], [int(place is not None) for place in order])
    return new
