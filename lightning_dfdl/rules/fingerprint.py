"""Digests of rules that are the same in every process, so that a checkpoint or a study can tell an edit."""

import ast
import dataclasses
import functools
import hashlib
import inspect
import linecache
from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_dfdl.rules.generators import DrawFrom
from lightning_dfdl.rules.rule import Rule, parts

_PLAIN = (str, int, float, bool, bytes, type(None))
_CONTAINERS = (list, tuple, set, frozenset, Mapping)


def digest(value: Any) -> str:
    """Return 16 hexadecimal digits that stand for a value."""
    return hashlib.sha256(_spelled(value, 6).encode("utf-8", "backslashreplace")).hexdigest()[:16]


def rule_digests(rule: Rule) -> dict[str, str]:
    """Return a digest of each piece of a rule that bears on training. Its source and notes do not."""
    level = {} if rule.level == "should" and rule.target is None else {"level": digest((rule.level, rule.target))}
    return {
        "when": digest(rule.when),
        "then": digest(frozenset(parts(rule))),
        "counterfactual": digest((rule.counterfactual, rule.applies_to)),
        **level,
        **({} if rule.where is None else {"where": digest(rule.where)}),
    }


def _spelled(value: Any, depth: int) -> str:
    if isinstance(value, _PLAIN):
        return repr(value.item() if isinstance(value, np.generic) else value)
    name = type(value).__name__
    if depth == 0 or isinstance(value, DrawFrom):  # a pool is data, and may grow
        return name
    if isinstance(value, _CONTAINERS):
        members = [_spelled(item, depth - 1) for item in (value.items() if isinstance(value, Mapping) else value)]
        return f"[{','.join(sorted(members) if isinstance(value, set | frozenset) else members)}]"
    if inspect.isfunction(value):
        return _function(value, depth)
    if inspect.ismethod(value):
        return _spelled((value.__func__, value.__self__), depth)
    if isinstance(value, functools.partial):
        return _spelled((value.func, value.args, value.keywords), depth)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # Combined matchers nest as deep as the user likes, and cannot form a circle.
        fields = [getattr(value, field.name) for field in dataclasses.fields(value) if _counts(value, field)]
        return name + _spelled(fields, depth + 2 if type(value).__module__.startswith("lightning_dfdl") else depth)
    if hasattr(value, "pattern"):
        return _spelled(value.pattern, depth - 1)
    if inspect.isbuiltin(value):
        return value.__name__ + _spelled(getattr(value.__self__, "pattern", None), depth - 1)
    state = getattr(value, "__dict__", {}) if callable(value) and not isinstance(value, type) else {}
    return name + _spelled({key: item for key, item in state.items() if isinstance(item, _PLAIN)}, depth - 1)


def _counts(value: Any, field: dataclasses.Field[Any]) -> bool:
    """A field that was added after its class was released counts only when it is used, so stored digests hold."""
    unused = field.metadata.get("added") and getattr(value, field.name) == field.default
    return field.metadata.get("digest", True) and not unused


def _function(function: Any, depth: int) -> str:
    """Spell a function by its own text and the constants that it reads, not by where it stands."""
    try:
        used = inspect.getclosurevars(function)
        read = {**used.globals, **used.nonlocals}
    except ValueError:  # it reads a variable that is not yet assigned
        read = {}
    constants = {name: read[name] for name in sorted(read) if _is_constant(read[name])}
    return _code(function.__code__) + _spelled((function.__defaults__, constants), depth - 1)


def _is_constant(value: Any) -> bool:
    """Tell thresholds, word lists and helper functions from the data and state that a function may also read."""
    if isinstance(value, _CONTAINERS):
        return bool(value) and all(isinstance(item, _PLAIN) for item in value)
    return isinstance(value, _PLAIN) or inspect.isfunction(value) or hasattr(value, "pattern")


@functools.lru_cache(maxsize=64)
def _functions_in(source: str) -> list[ast.Lambda | ast.FunctionDef]:
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Lambda | ast.FunctionDef)]


def _code(code: Any) -> str:
    """Return the source, which unlike bytecode outlives an upgrade of Python. Bytecode serves where it is lost."""
    try:
        nodes = [
            node
            for node in _functions_in("".join(linecache.getlines(code.co_filename)))
            if getattr(node, "name", "<lambda>") == code.co_name and node.lineno == code.co_firstlineno
        ]
    except SyntaxError:
        nodes = []
    if len(nodes) == 1:
        return ast.unparse(nodes[0])
    constants = [_code(item) if inspect.iscode(item) else _spelled(item, 4) for item in code.co_consts]
    return f"{code.co_code.hex()}{code.co_names}{constants}"
