"""What decides a model's outputs beside parameters and buffers: packed weights, and attributes that forward reads."""

import dis
import enum
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dfdl._namespaces import MODULES
from lightning_dfdl.smoothing.modules import all_modules

_DEPTH = 4
_DEVICE = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")
_FRAMEWORK = {base for module in MODULES for base in module.__mro__}
_BOOKKEEPING = {*vars(nn.Module()), "inplace", "_device", "_dtype", "_trainer", "trainer", "_flat_weights"}


def packed_state(model: nn.Module) -> Iterator[Any]:
    """Yield what a checkpoint holds beside parameters and buffers, such as quantised weights."""
    for module in all_modules(model):
        if isinstance(module, torch.jit.ScriptModule):
            continue
        state: dict[str, Any] = {}
        module._save_to_state_dict(state, "", True)
        for key, value in state.items():
            if key not in module._parameters and key not in module._buffers:
                yield from _plain(value, set())


def read_attributes(model: nn.Module) -> dict[tuple[int, str], list[Any]]:
    """Return the plain values that the model's forward pass may read, by module and name.

    The names come from the code that ``forward`` can reach, so a best score or a checkpoint's path plays no part.
    Names to which that code assigns are caches or counters, and play none either.
    """
    modules = [module for module in all_modules(model) if not type(module).__module__.startswith("torch._dynamo")]
    scripts = {module: _script_code(module) for module in modules if isinstance(module, torch.jit.ScriptModule)}
    eager = [module for module in modules if module not in scripts]
    held = [
        value
        for module in eager
        for value in (*vars(module).values(), *module._forward_hooks.values(), *module._forward_pre_hooks.values())
    ]
    names = _names_read({type(module) for module in eager}, {"forward"}, held)
    names |= {"_hparams"} if "hparams" in names else set()
    script_names = {name for code in scripts.values() for name in re.findall(r"\.(\w+)", code)} - _BOOKKEEPING
    found: dict[tuple[int, str], list[Any]] = {}
    for place, module in enumerate(modules):
        if module in scripts:
            values = _script_values(module, scripts[module], script_names)
        else:
            values = {name: value for name, value in vars(module).items() if name in names}
        found |= {(place, name): list(_plain(values[name], names)) for name in sorted(values)}
    return {key: values for key, values in found.items() if values}


def _script_code(module: Any) -> str:
    return "".join(module._c._get_method(name).code for name in sorted(module._c._method_names()))


def _script_values(module: Any, code: str, names: set[str]) -> dict[str, Any]:
    """TorchScript keeps attributes in C++, and writes constants into its code."""
    own = {*dict(module._parameters.items()), *dict(module._buffers.items()), *dict(module._modules.items())}
    values = {name: module._c.getattr(name) for name in names - own if module._c.hasattr(name)}
    values["numbers"] = sorted(set(re.findall(r"(?<![\w.\"])-?\d[\d.e+-]*", code)))
    if "CONSTANTS" in code and "forward" in module._c._method_names():
        values["constants"] = list(module.code_with_constants[1].const_mapping.values())
    return values


@cache
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Return the names and strings that some code uses, and the attributes to which it assigns."""
    used = {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}
    assigned = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"}
    for inner in (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)):
        used, assigned = used | inner[0], assigned | inner[1]
    return frozenset(used), frozenset(assigned)


def _function(member: Any) -> FunctionType | None:
    if isinstance(member, property | cached_property):
        member = member.fget if isinstance(member, property) else member.func
    if inspect.ismethod(member) or isinstance(member, staticmethod | classmethod):
        member = member.__func__
    return inspect.unwrap(member) if isinstance(member, FunctionType) else None


def _names_read(classes: Iterable[type], start: set[str], held: Iterable[Any] = ()) -> set[str]:
    """Follow methods, properties and a file's own functions by name, and return the names that they only read."""
    bases = [vars(base) for base in {base for one in classes for base in one.__mro__} - _FRAMEWORK]
    names, assigned, seen = set(start), set[str](), set[FunctionType]()
    pending = [*held, *(members[name] for members in bases for name in names & members.keys())]
    while pending:
        function = _function(pending.pop())
        if not isinstance(function, FunctionType) or function in seen or function.__name__ == "__init__":
            continue
        seen.add(function)
        used, written = _names_in(function.__code__)
        new, names, assigned = used - names, names | used, assigned | written
        pending += [members[name] for members in bases for name in new & members.keys()]
        helpers = (function.__globals__.get(name) for name in function.__code__.co_names)
        pending += [one for one in helpers if isinstance(one, FunctionType) and one.__module__ == function.__module__]
    return names - assigned - _BOOKKEEPING


def _plain(value: Any, names: set[str], depth: int = _DEPTH) -> Iterator[Any]:
    """Yield the numbers, strings and tensors in a value. Of an object, only the named attributes count."""
    if isinstance(value, str) and _DEVICE.fullmatch(value):
        return
    if isinstance(value, bool | int | float | str | bytes | slice | range | re.Pattern | enum.Enum | Tensor):
        yield value
    elif isinstance(value, np.ndarray | np.generic):
        yield value.tolist() if value.dtype.kind == "O" else (value.shape, value.tobytes())
    elif depth == 0 or value is None or isinstance(value, nn.Module | type | ModuleType) or inspect.isroutine(value):
        return
    elif isinstance(value, torch.ScriptObject):
        if value._has_method("__getstate__"):  # type: ignore[attr-defined]
            yield from _plain(value._get_method("__getstate__")(), names, depth + 2)
    elif isinstance(value, Mapping):
        named = [key for key in value if key in names] if len(value) < 100 else []  # hyperparameters, or a vocabulary
        for key in sorted(named or value, key=repr):
            if inner := list(_plain(value[key], names, depth - 1)):
                yield from (*_plain(key, names, depth - 1), *inner)
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value if isinstance(value, list | tuple) else sorted(value, key=repr):
            yield from _plain(item, names, depth - 1)
    elif hasattr(value, "__dict__"):
        own = _names_read([type(value)], names | {"__call__"})
        yield from _plain({name: field for name, field in vars(value).items() if name in own}, own, depth - 1)
