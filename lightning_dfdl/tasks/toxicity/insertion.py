"""Inserting a word into a comment, where a tokenizer's truncation cannot cut it off."""

import re
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from lightning_dfdl.errors import SetupError
from lightning_dfdl.rules import InsertWord


class Insertion:
    """A counterfactual generator. With ``into``, it declines every other comment."""

    def __init__(
        self, words: Sequence[str], tokenizer: Any, max_length: int, into: Container[str] | None = None
    ) -> None:
        self._insert, self._tokenizer, self._into = InsertWord(words), tokenizer, into
        self._max_length, spelt = max_length, [*words, *(f" {word}" for word in words)]
        longest = max(map(len, tokenizer(spelt, add_special_tokens=False)["input_ids"]))
        self._room = max_length - tokenizer.num_special_tokens_to_add() - longest
        if self._room < 0:
            raise SetupError(
                f"A listed term takes {longest} tokens, and does not fit in {max_length}. Raise --max-length."
            )
        self._cuts: dict[str, int] = {}

    def _cut(self, text: str) -> int:
        """Return the end of the last whole word after which the longest term still fits. Words can be many tokens."""
        if text not in self._cuts:
            options = {"add_special_tokens": False, "truncation": True, "max_length": self._max_length}
            spans = self._tokenizer(text, return_offsets_mapping=True, **options)["offset_mapping"]
            limit = spans[self._room][0] if len(spans) > self._room else len(text)
            self._cuts[text] = max((word.end() for word in re.finditer(r"\S+", text) if word.end() <= limit), default=0)
        return self._cuts[text]

    def __call__(self, text: str, rng: np.random.Generator) -> str | None:
        if self._into is not None and text not in self._into:
            return None
        cut = self._cut(text)
        return f"{self._insert(text[:cut], rng)}{'' if cut else ' '}{text[cut:]}"
