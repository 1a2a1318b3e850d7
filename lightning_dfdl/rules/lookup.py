"""Finding the rules that match a record without trying each of them."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from lightning_dfdl.rules.matchers import anchors_of
from lightning_dfdl.rules.records import Field, items, read_field
from lightning_dfdl.rules.rule import Rule, holds
from lightning_dfdl.rules.values import text_of
from lightning_dfdl.rules.words import index_words


class Lookup:
    """An inverted index from words, values and prefixes to the rules that they can make true."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._always: list[int] = []
        self._tables: dict[tuple[Field, str], dict[Hashable, list[int]]] = {}
        self._prefix_lengths: set[int] = set()
        for number, rule in enumerate(rules):
            anchors = anchors_of(rule.when)
            if anchors is None:
                self._always.append(number)
            for field, kind, key in anchors or ():
                self._tables.setdefault((field, kind), {}).setdefault(key, []).append(number)
                if kind == "prefix":
                    self._prefix_lengths.add(len(str(key)))

    def _keys(self, kind: str, item: Any) -> Iterable[Hashable]:
        if kind == "value":
            return (item,)
        text = text_of(item)
        return index_words(text) if kind == "word" else [text[:length] for length in self._prefix_lengths]

    def _candidates(self, record: Any) -> Iterable[int]:
        if not self._tables:
            return self._always
        found = set(self._always)
        for (field, kind), table in self._tables.items():
            try:
                for item in items(read_field(record, field)):
                    for key in self._keys(kind, item):
                        found.update(table.get(key, ()))
            except Exception:  # let the rules themselves meet the record, so that the error names one
                found.update(*table.values())
        return sorted(found)

    def matches(self, record: Any, where: object) -> list[int]:
        """Return the numbers of the rules whose ``when`` holds, in order."""
        return [number for number in self._candidates(record) if holds(self._rules[number], record, where)]
