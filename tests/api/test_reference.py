"""docs/api.md is made from the docstrings. ``python -m tests.api.test_reference`` rewrites it."""

import importlib
import inspect
import re
from pathlib import Path

from tests.api.test_signatures import MODULES, members

PAGE = Path(__file__).parents[2] / "docs" / "api.md"
OPENING = """# API

Every public name, from its docstring. These keep working in later releases, and `lightning_dfdl.tasks` need not.
"""


def call(name, value):
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return name
    signature = inspect.signature(value)
    shown = [p.replace(annotation=p.empty) for n, p in signature.parameters.items() if n != "self" and n[0] != "_"]
    return name + re.sub(r"<[^>]*>", "...", str(signature.replace(parameters=shown, return_annotation=signature.empty)))


def prose(value):
    text = re.sub(r"\n*>>> .*", "", inspect.getdoc(value) or "", flags=re.DOTALL).replace("``", "`")
    text = re.sub(r"\n {8}(?=\S)", " ", re.sub(r"\n(Args|Attributes):", "", text))
    return re.sub(r"^ {4}(\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)


def entry(name, value):
    if not callable(value):
        yield f"\n### `{name}`\n\nThe constant `{value!r}`."
        return
    yield f"\n### `{name}`\n\n`{call(name, value)}`\n\n{prose(value)}"
    inner = [path.rpartition(".")[2] for path, _ in list(members(name, value))[1:]]
    described = [
        (n, getattr(value, n))
        for n in inner
        if hasattr(getattr(value, n), "__get__") or inspect.ismethod(getattr(value, n))
    ]
    lines = [f"- `.{call(n, member)}`: {' '.join(prose(member).split())}" for n, member in described if member.__doc__]
    if lines:
        yield "\n" + "\n".join(lines)


def rendered():
    top, lines, seen = importlib.import_module("lightning_dfdl"), [OPENING], set()
    lines.append(f"`lightning_dfdl` itself offers {', '.join(f'`{name}`' for name in top.__all__)}.")
    for suffix in (*MODULES[1:], ""):
        module = importlib.import_module(f"lightning_dfdl{suffix}")
        lines.append(f"\n## `{module.__name__}`")
        for name in (name for name in module.__all__ if name not in seen):
            lines += entry(name, getattr(module, name))
        seen.update(module.__all__)
    return "\n".join(lines) + "\n"


def test_the_page_names_everything_as_it_is_today():
    headings = re.compile(r"^#.*", re.MULTILINE)  # Python's versions print signatures and docstrings differently
    assert headings.findall(PAGE.read_text(encoding="utf-8")) == headings.findall(rendered())


if __name__ == "__main__":
    PAGE.write_text(rendered(), encoding="utf-8")
