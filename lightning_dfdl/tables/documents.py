"""YAML and JSON lists of entries. Every scalar stays the text that was written, so ``003.0`` and ``no`` survive."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from lightning_dfdl._files import StrPath, read_text, write_text
from lightning_dfdl.errors import DataError

MAX_DEPTH = 10
MAX_ALIASED = 1_000_000  # values, and 50 times as many characters, that aliases may stand for in all
_PLAIN_TAGS = {None, "!", *(f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "seq", "map"))}


def _mapping(pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if not isinstance(name, str) or name in found:
            raise ValueError(f"the key {str(name)[:40]!r} is repeated, or is not text")
        found[name] = value
    return found


class _Yaml:
    """Builds values from the parser's events, so that no tag makes an object and the limits apply as it reads."""

    def __init__(self, text: str, max_entries: int) -> None:
        self._events: Iterator[Any] = yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        self._anchors: dict[str, tuple[Any, float]] = {}
        self._size = self._aliased = 0.0
        self._max_entries = max_entries

    def document(self) -> Any:
        found = [self._value(next(self._events), 0) for e in self._events if isinstance(e, yaml.DocumentStartEvent)]
        if len(found) > 1:
            raise ValueError("it holds several documents")
        return found[0] if found else []

    def _value(self, event: Any, depth: int) -> Any:
        line, before = event.start_mark.line + 1, self._size
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise ValueError(f"line {line}: the alias *{event.anchor} has no anchor before it")
            value, size = self._anchors[event.anchor]
            self._size, self._aliased = self._size + size, self._aliased + size
            if self._aliased > MAX_ALIASED:
                raise ValueError(f"line {line}: its aliases stand for over the limit of {MAX_ALIASED:,} values")
            return value
        if event.tag not in _PLAIN_TAGS:
            raise ValueError(f"line {line}: the tag {event.tag} is not allowed, since the file holds only text")
        if depth > MAX_DEPTH:
            raise ValueError(f"line {line}: it nests deeper than the limit of {MAX_DEPTH} levels")
        self._size += 1 + len(getattr(event, "value", "")) / 50
        value = self._scalar(event) if isinstance(event, yaml.ScalarEvent) else self._collection(event, depth)
        if event.anchor:
            self._anchors[event.anchor] = value, self._size - before
        return value

    @staticmethod
    def _scalar(event: Any) -> str:
        return "" if not event.style and event.value in ("~", "null") else str(event.value)

    def _collection(self, event: Any, depth: int) -> Any:
        members = []
        while not isinstance(inner := next(self._events), yaml.CollectionEndEvent):
            members.append(self._value(inner, depth + 1))
            if depth < 2 and len(members) > self._max_entries:
                raise ValueError(f"it has more than the limit of {self._max_entries:,} entries")
        if isinstance(event, yaml.SequenceStartEvent):
            return members
        own = _mapping(list(zip(members[::2], members[1::2], strict=True)))
        merged = own.pop("<<", [])
        for base in merged if isinstance(merged, list) else [merged]:
            if not isinstance(base, dict):
                raise ValueError(f"line {event.start_mark.line + 1}: << needs a mapping")
            own = base | own
        return own


def read_document(path: StrPath, limit_mb: int | None, max_entries: int, encoding: str | None = None) -> Any:
    """Return a file's lists, mappings and texts."""
    text, is_json = read_text(path, limit_mb, encoding), Path(path).suffix.lower() == ".json"
    try:
        if is_json:
            return json.loads(text, parse_int=str, parse_float=str, parse_constant=str, object_pairs_hook=_mapping)
        return _Yaml(text, max_entries).document()
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        cause = "it nests too deeply" if isinstance(error, RecursionError) else " ".join(str(error).split())
        raise DataError(f"{path} cannot be read as {'JSON' if is_json else 'YAML'}: {cause}. Correct that.") from None


def write_document(path: StrPath, document: Any) -> None:
    """Write JSON or YAML, by the suffix."""
    if Path(path).suffix.lower() == ".json":
        write_text(path, json.dumps(document, indent=2, ensure_ascii=False) + "\n")
    else:
        dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
        write_text(path, yaml.dump(document, Dumper=dumper, sort_keys=False, allow_unicode=True, width=10_000))
