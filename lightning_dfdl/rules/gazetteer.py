"""Finding listed names among a Hugging Face tokenizer's pieces."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_dfdl.errors import DFDLWarning, RuleError
from lightning_dfdl.frames.records import as_array
from lightning_dfdl.rules.fingerprint import digest
from lightning_dfdl.rules.predictions import Bools
from lightning_dfdl.rules.rule import LEVELS

Ids = tuple[int, ...]


class WordList(NamedTuple):
    """Names of one kind, with the arguments of their rules. Without a ``title`` those are named after their tags."""

    kind: str
    texts: Sequence[str]
    title: str | None
    arguments: Mapping[str, Any]


class Name(NamedTuple):
    """A listed name as the tokenizer cuts it, with its list's number. ``firsts`` says which pieces start a word."""

    owner: int
    kind: str
    ids: Ids
    firsts: tuple[bool, ...]


def ids_in(inputs: Any) -> list[int]:
    """Return a tokenised sample's pieces."""
    ids = as_array(inputs["input_ids"] if hasattr(inputs, "keys") and "input_ids" in inputs else inputs)
    if ids.dtype.kind not in "iu" or ids.ndim != 1:
        raise RuleError(
            "A word list reads a tokenised sample's `input_ids`. Tokenise in the data set, and leave records= out."
        )
    return list(ids.tolist())


class Gazetteer:
    """Listed names, and where they stand in tokenised text. Of names that overlap, the first and longest counts.

    Attributes:
        padded_lengths: The lengths of the padded samples that it has read. A full one is as long, and may not grow.
    """

    def __init__(self, lists: Sequence[WordList], tokenizer: Any) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise RuleError("A word list needs a fast Hugging Face tokenizer, as AutoTokenizer.from_pretrained gives.")
        self.special = frozenset(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
        self.padding = tokenizer.pad_token_id
        self._tokenizer, self._continuing = tokenizer, dict[int, bool]()
        self._word = tokenizer(["a"], is_split_into_words=True, add_special_tokens=False)["input_ids"]
        self.padded_lengths: set[int] = set()
        self.names = self._unambiguous([found for pair in enumerate(lists) for found in self._cut(*pair)], lists)
        if not self.names:
            raise RuleError("No name is left in the lists. Give some that the tokenizer can spell, each in one list.")
        if self.continues_a_word(self._word[0]):
            raise RuleError("The tokenizer does not mark where words start. Load it with add_prefix_space=True.")
        self._by_first: dict[int, list[Name]] = defaultdict(list)
        for name in sorted(self.names, key=lambda name: -len(name.ids)):
            self._by_first[name.ids[0]].append(name)
        self.digest = digest(frozenset(f"{name.owner} {name.ids}" for name in self.names))
        self._latest: tuple[list[int], list[tuple[int, Name]]] = [], []

    def _cut(self, owner: int, listed: WordList) -> Iterator[tuple[str, Name]]:
        kind, texts = listed.kind, listed.texts
        encoded = self._tokenizer([text.split() for text in texts], is_split_into_words=True, add_special_tokens=False)
        for row, text in enumerate(texts):
            words = encoded.word_ids(row)
            firsts = tuple(place == 0 or word != words[place - 1] for place, word in enumerate(words))
            yield text, Name(owner, kind, tuple(encoded["input_ids"][row]), firsts)

    def _unambiguous(self, found: list[tuple[str, Name]], lists: Sequence[WordList]) -> list[Name]:
        """A name belongs to the list of the highest level that has it."""
        ranks, best = [LEVELS.index(own.arguments["level"]) for own in lists], dict[Ids, int]()
        for _, name in found:
            best[name.ids] = min(ranks[name.owner], best.get(name.ids, len(LEVELS)))
        found = [(text, name) for text, name in found if ranks[name.owner] == best[name.ids]]
        kinds = defaultdict(set)
        for _, name in found:
            kinds[name.ids].add(name.kind)
        unknown = [text for text, name in found if not name.ids or self._tokenizer.unk_token_id in name.ids]
        torn = [text for text, name in found if len(kinds[name.ids]) > 1]
        for texts, cause in ((unknown, "the tokenizer cannot spell them"), (torn, "they are listed under two tags")):
            if texts := list(dict.fromkeys(texts)):
                shown = ", ".join(map(repr, texts[:5])) + f" and {len(texts) - 5:,} more" * (len(texts) > 5)
                warnings.warn(f"Some names are left out, since {cause}: {shown}.", DFDLWarning, stacklevel=5)
        left_out = {*unknown, *torn}
        return list({name.ids: name for text, name in found if text not in left_out}.values())

    def continues_a_word(self, token: int) -> bool:
        """Return whether a piece joins the letters before it, as ``##ian`` does in ``Paris ##ian``."""
        if token not in self._continuing:
            first = self._word
            rest = self._tokenizer.decode([*first, token]).removeprefix(self._tokenizer.decode(list(first)))
            self._continuing[token] = token not in self.special and (rest[:1].isalnum() or rest[:1] == "\ufffd")
        return self._continuing[token]

    def found_in(self, ids: list[int]) -> list[tuple[int, Name]]:
        """Return each name among some tokens, with its first position."""
        if ids == (latest := self._latest)[0]:  # every rule asks of the same row in turn
            return latest[1]
        found, end = [], 0
        self.padded_lengths.update([len(ids)] * (self.padding in ids))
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

    def __init__(self, gazetteer: Gazetteer, owner: int, part: str) -> None:
        self._gazetteer, self.names, self.owner, self.part = gazetteer, gazetteer.digest, owner, part

    def mask(self, inputs: Any) -> Bools:
        ids = ids_in(inputs)
        mask = np.zeros(len(ids), dtype=bool)
        for start, name in self._gazetteer.found_in(ids):
            if name.owner == self.owner:
                mask[start : start + len(name.ids)] = words_of(name, self.part)
        return mask


def words_of(name: Name, part: str) -> list[bool]:
    """Return which of a name's pieces start its ``"first"`` word, a ``"later"`` one, or ``"all"``."""
    return [first and part in ("all", "later" if place else "first") for place, first in enumerate(name.firsts)]


class AtListedNames(_Listed):
    """A ``where``: the first piece of the first word, of the later words or of all words of one list's names."""

    def __call__(self, inputs: Any) -> Bools:
        return self.mask(inputs)


class HasListedName(_Listed):
    """A ``when``: the same mask has some position."""

    def __call__(self, inputs: Any) -> bool:
        return bool(self.mask(inputs).any())
