"""Programs written against a release must keep working. ``python -m tests.api.test_signatures`` adds new names."""

import importlib
import inspect
import json
import pkgutil
import runpy
from pathlib import Path

import typer

from lightning_dfdl.cli.main import app
from lightning_dfdl.cli.recipes import shipped

PINNED = Path(__file__).with_name("signatures.json")
MODULES = ["", ".rules", ".training", ".auditing", ".tuning", ".card", ".smoothing", ".serving", ".tabular"]
# What the manual teaches, and no subpackage's `__all__` lists.
ALSO_PUBLIC = [
    *("RuleLoss", "RuleLoss.forward", "RuleLoss.watch", "RuleLoss.update", "RuleLoss.head", "RuleLoss.weights"),
    *("RuleLoader", "RuleLoader.hint_verdicts", "RuleBatch", "RuleBatch.to"),
    *("core.step.RuleStep.total", "rules.hints.verdicts"),
    *(f"serving.module.GuardedModel.{method}" for method in ("forward", "decide", "to_onnx")),
]


def arguments(function):
    """Return the arguments in order, with ``*`` before keyword-only ones and ``=`` after optional ones."""
    found = inspect.signature(function).parameters.values()
    return [
        "*" * (p.kind is p.KEYWORD_ONLY) + p.name + "=" * (p.default is not p.empty or "VAR" in p.kind.name)
        for p in found
        if p.name not in ("self", "cls") and not p.name.startswith("_")
    ]


def is_plumbing(base):
    return "dfdl" not in base.__module__ or base.__name__ in ("Condition", "Relation", "BuiltIn")


def members(name, value):
    yield name, arguments(value) if callable(value) and value.__name__ not in ("DFDLError", "DFDLWarning") else []
    for attribute, member in vars(value).items() if inspect.isclass(value) else ():
        inherited = any(hasattr(base, attribute) for base in value.__mro__[1:] if is_plumbing(base))
        if not attribute.startswith("_") and not inherited:
            is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
            yield f"{name}.{attribute}", arguments(getattr(value, attribute)) if is_method else []


def flags(name, command):
    yield name, ["*" + flag + "=" * (not p.required) for p in command.params for flag in p.opts if flag[0] == "-"]
    for inner, subcommand in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {inner}", subcommand)


def surface():
    found = dict(flags("dfdl", typer.main.get_command(app)))
    for name, path in shipped().items():
        recipe = typer.Typer(add_completion=False)
        recipe.command()(runpy.run_path(str(path))["main"])
        found |= flags(f"dfdl run {name}", typer.main.get_command(recipe))
    for suffix in MODULES:
        module = importlib.import_module(f"lightning_dfdl{suffix}")
        for name in module.__all__:
            pinned = dict(members(f"{module.__name__}.{name}", getattr(module, name)))
            found |= pinned if suffix else {f"{module.__name__}.{name}": []}  # its subpackage pins the rest
    for name in (f"lightning_dfdl.{name}" for name in ALSO_PUBLIC):
        found[name] = arguments(value) if callable(value := pkgutil.resolve_name(name)) else []
    return found


def still_accepts(old, new):
    positional = [name.rstrip("=") for name in old if name[0] != "*"]
    in_place = positional == [name.rstrip("=") for name in new if name[0] != "*"][: len(positional)]
    names, required = {name.strip("*=") for name in new}, {name.strip("*") for name in new if name[-1] != "="}
    return in_place and {name.strip("*=") for name in old} <= names and required <= {name.strip("*") for name in old}


def test_nothing_released_is_gone_or_changed():
    now = surface()
    pinned = json.loads(PINNED.read_text())
    assert [name for name, old in pinned.items() if name not in now or not still_accepts(old.split(), now[name])] == []
    assert [name for name in now if name not in pinned] == [], "pin the new names, or make them private"


def test_every_public_name_documents_its_arguments_and_has_an_example():
    lacking = []
    for suffix in MODULES:
        module = importlib.import_module(f"lightning_dfdl{suffix}")
        for name in module.__all__:
            value = getattr(module, name)
            if callable(value) and name not in ("DFDLError", "DFDLWarning"):
                text = inspect.getdoc(value) or ""
                is_result = "Attributes:" in text and "Args:" not in text  # its example is that of what returns it
                words = [] if is_result else [">>>", *(argument.strip("*=") for argument in arguments(value))]
                lacking += [f"{name}: {word}" for word in words if word not in text]
    assert lacking == []


def test_the_comparison_can_fail():
    old = ["a", "b=", "*c="]
    assert still_accepts(old, ["a=", "b=", "d=", "*c="])
    for new in (["b=", "a", "*c="], ["a", "b", "*c="], ["a", "b="], ["a", "*b=", "*c="], [*old, "*d"]):
        assert not still_accepts(old, new)


if __name__ == "__main__":
    PINNED.write_text(json.dumps({name: " ".join(found) for name, found in surface().items()}, indent=0) + "\n")
