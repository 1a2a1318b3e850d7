"""From lists of names to rules for a Hugging Face token classifier."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from lightning_dfdl.errors import DFDLWarning, RuleError, suggest
from lightning_dfdl.rules.fingerprint import digest
from lightning_dfdl.rules.positions import Edited, as_array
from lightning_dfdl.rules.predictions import Bools
from lightning_dfdl.rules.rule import Rule

IGNORED = -100
_NOT_A_NAME = "O"
Ids = tuple[int, ...]


class Name(NamedTuple):
    """A listed name as the tokenizer cuts it. ``firsts`` says which of its pieces start a word."""

    kind: str
    ids: Ids
    firsts: tuple[bool, ...]


def _ids_in(inputs: Any) -> list[int]:
    ids = as_array(inputs["input_ids"] if hasattr(inputs, "keys") and "input_ids" in inputs else inputs)
    if ids.dtype.kind not in "iu" or ids.ndim != 1:
        raise RuleError(
            "A word list reads a tokenised sample's `input_ids`. Tokenise in the data set, and leave records= out."
        )
    return list(ids.tolist())


class Gazetteer:
    """Listed names, and where they stand in tokenised text. Of names that overlap, the first and longest counts."""

    def __init__(self, lists: Mapping[str, Sequence[str]], tokenizer: Any) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise RuleError("A word list needs a fast Hugging Face tokenizer, as AutoTokenizer.from_pretrained gives.")
        self.special = frozenset(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
        self.padding = tokenizer.pad_token_id
        self._tokenizer, self._continuing = tokenizer, dict[int, bool]()
        self.names = self._unambiguous([found for kind, texts in lists.items() for found in self._cut(kind, texts)])
        self._by_first: dict[int, list[Name]] = defaultdict(list)
        for name in sorted(self.names, key=lambda name: -len(name.ids)):
            self._by_first[name.ids[0]].append(name)
        self.digest = digest(frozenset(f"{name.kind} {name.ids}" for name in self.names))
        self._latest: tuple[list[int], list[tuple[int, Name]]] = [], []

    def _cut(self, kind: str, texts: Sequence[str]) -> Iterator[tuple[str, Name]]:
        encoded = self._tokenizer([text.split() for text in texts], is_split_into_words=True, add_special_tokens=False)
        for row, text in enumerate(texts):
            words = encoded.word_ids(row)
            firsts = tuple(place == 0 or word != words[place - 1] for place, word in enumerate(words))
            yield text, Name(kind, tuple(encoded["input_ids"][row]), firsts)

    def _unambiguous(self, found: list[tuple[str, Name]]) -> list[Name]:
        kinds = defaultdict(set)
        for _, name in found:
            kinds[name.ids].add(name.kind)
        unknown = [text for text, name in found if not name.ids or self._tokenizer.unk_token_id in name.ids]
        torn = [text for text, name in found if len(kinds[name.ids]) > 1]
        for texts, cause in ((unknown, "the tokenizer cannot spell them"), (torn, "they are in two lists")):
            if texts := list(dict.fromkeys(texts)):
                shown = ", ".join(map(repr, texts[:5])) + f" and {len(texts) - 5:,} more" * (len(texts) > 5)
                warnings.warn(f"Some names are left out, since {cause}: {shown}.", DFDLWarning, stacklevel=4)
        left_out = {*unknown, *torn}
        return list({name.ids: name for text, name in found if text not in left_out}.values())

    def continues_a_word(self, token: int) -> bool:
        """Return whether a piece joins the letters before it, as ``##ian`` does in ``Paris ##ian``."""
        if token not in self._continuing:
            first = self.names[0].ids[:1]
            rest = self._tokenizer.decode([*first, token]).removeprefix(self._tokenizer.decode(list(first)))
            self._continuing[token] = token not in self.special and (rest[:1].isalnum() or rest[:1] == "\ufffd")
        return self._continuing[token]

    def found_in(self, ids: list[int]) -> list[tuple[int, Name]]:
        """Return each name among some tokens, with its first position."""
        if ids == (latest := self._latest)[0]:  # every rule asks of the same row in turn
            return latest[1]
        found, end = [], 0
        for start, token in enumerate(ids):
            for name in self._by_first.get(token, ()) if start >= end else ():
                stop = start + len(name.ids)
                if tuple(ids[start:stop]) == name.ids and not (stop < len(ids) and self.continues_a_word(ids[stop])):
                    found.append((start, name))
                    end = stop
                    break
        self._latest = ids, found
        return found


class _Listed:
    """Its plain attributes are what a checkpoint's digest reads of it."""

    def __init__(self, gazetteer: Gazetteer, kind: str, part: Literal["first", "later", "all"]) -> None:
        self._gazetteer, self.names, self.kind, self.part = gazetteer, gazetteer.digest, kind, part

    def mask(self, inputs: Any) -> Bools:
        ids = _ids_in(inputs)
        mask = np.zeros(len(ids), dtype=bool)
        for start, name in self._gazetteer.found_in(ids):
            if name.kind == self.kind:
                mask[start : start + len(name.ids)] = _words_of(name, self.part)
        return mask


def _words_of(name: Name, part: str) -> list[bool]:
    return [first and part in ("all", "later" if place else "first") for place, first in enumerate(name.firsts)]


class AtListedNames(_Listed):
    """A ``where``: the first piece of the first word, of the later words or of all words of one list's names."""

    def __call__(self, inputs: Any) -> Bools:
        return self.mask(inputs)


class HasListedName(_Listed):
    """A ``when``: the same mask has some position."""

    def __call__(self, inputs: Any) -> bool:
        return bool(self.mask(inputs).any())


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
        ids, names = _ids_in(record), self._gazetteer.names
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
        if padding not in old:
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


def word_list_rules(
    lists: Mapping[str, Iterable[str]],
    tokenizer: Any,
    labels: Sequence[str] | Mapping[int, str],
    *,
    level: Literal["must", "should", "hint"] = "should",
    target: float | None = None,
    source: str = "",
) -> list[Rule]:
    """Return rules that give listed names their tags, for samples that a Hugging Face tokenizer has cut.

    Each list gives a rule for its names' first words, named after the ``B-`` tag, and one for their later words. They
    speak of a word's first piece. All share one generator, which puts listed names in place of a sentence's own.

    Args:
        lists: The names of each kind, such as ``{"location": ["Paris", "New York"]}`` for ``B-location``.
        tokenizer: The fast tokenizer that cut the samples, with ``is_split_into_words=True``.
        labels: The model's tags in order, or its ``config.id2label``. ``"O"`` is no name.
        level: As in ``Rule``.
        target: As in ``Rule``.
        source: As in ``Rule``.

    >>> from transformers import BertTokenizer
    >>> words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "in", "new", "york", "##shire"]
    >>> tokenizer = BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    >>> begins, continues = word_list_rules({"place": ["New York"]}, tokenizer, ["O", "B-place", "I-place"])
    >>> continues.where(tokenizer("in New York")).tolist(), begins.when(tokenizer("in New Yorkshire"))
    ([False, False, False, True, False], False)
    """
    tags = Tags([labels[n] for n in sorted(labels)] if isinstance(labels, Mapping) else labels)
    texts = {kind: _texts(kind, names) for kind, names in lists.items()}
    gazetteer = Gazetteer(texts, tokenizer)
    if not gazetteer.names:
        raise RuleError("No name is left in the lists. Give some that the tokenizer can spell, each in one list.")
    generator, rules = SwapNames(gazetteer, tags, int(min(tokenizer.model_max_length, 1 << 30))), []
    for kind in texts:
        first, later = tags.of_kind(kind)
        pieces: dict[Any, str] = {"all": first} if first == later else {"first": first, "later": later}
        for part, tag in pieces.items():
            if any(any(_words_of(name, part)) for name in gazetteer.names if name.kind == kind):
                when, where = HasListedName(gazetteer, kind, part), AtListedNames(gazetteer, kind, part)
                rules.append(Rule(tag, when, tag, generator, level=level, target=target, source=source, where=where))
    return rules


def _texts(kind: str, names: Iterable[str]) -> list[str]:
    texts = (
        [names]
        if isinstance(names, str)
        else sorted(names, key=str)
        if isinstance(names, set | frozenset)
        else list(names)
    )
    if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise RuleError(
            f"The list of {kind!r} is empty, or holds a blank or something that is no text. List its names."
        )
    return texts
