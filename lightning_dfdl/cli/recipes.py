"""``dfdl run`` and ``dfdl recipes``."""

import ast
import runpy
import sys
from pathlib import Path
from typing import Annotated

import typer

from lightning_dfdl.errors import SetupError, suggest


def shipped() -> dict[str, Path]:
    """Return the recipes by name: the wheel's copies, or those of the checkout that holds the package."""
    package = Path(__file__).parent.parent
    folder = package / "_recipes" if (package / "_recipes").is_dir() else package.parent / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def find(recipe: str) -> Path:
    """Resolve a path or a name. ``recipes/NAME.py`` also works outside a checkout."""
    path, known = Path(recipe), shipped()
    if path.is_file():
        return path
    name = path.stem.replace("-", "_")
    if name in known and path.parent in (Path(), Path("recipes")) and path.suffix in ("", ".py"):
        return known[name]
    raise SetupError(f"{recipe} is neither a file nor the name of a recipe. {suggest(name, known)}")


def run(
    context: typer.Context,
    recipe: Annotated[str, typer.Argument(help="A script's path, or a name from `dfdl recipes`.")],
) -> None:
    """Run a recipe. Everything after its name goes to the recipe: try `dfdl run car_racing --help`."""
    path = find(recipe).resolve()
    # As `python path` would have it: Lightning starts the other ranks from sys.argv.
    sys.argv = [str(path), *context.args]
    sys.path.insert(0, str(path.parent))
    runpy.run_path(str(path), run_name="__main__")


def recipes() -> None:
    """List the recipes that run by name."""
    for name, path in shipped().items():
        summary = ast.get_docstring(ast.parse(path.read_text(encoding="utf-8"))) or ""
        print(f"{name:<22}{summary.splitlines()[0]}")
