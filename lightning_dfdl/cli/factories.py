"""Loading what a command line names as ``module:factory``."""

import importlib
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from lightning_dfdl.errors import SetupError, suggest


def load_factory(spec: str) -> Any:
    """Import ``package.module:factory`` or ``path/to/file.py:factory``, call it with no arguments, and return that.

    The current folder is importable. An error inside the user's own code keeps its traceback.
    """
    where, _, name = spec.strip().removesuffix("()").rpartition(":")
    if not where or not all(part.isidentifier() for part in name.split(".")):
        raise SetupError(f"{spec!r} is not of the form module:factory. For make() in models.py, write models:make.")
    factory: Any = _import(where)
    for part in name.split("."):
        if not hasattr(factory, part):
            public = [known for known in dir(factory) if not known.startswith("_")]
            raise SetupError(f"{where} has no {name!r}. {suggest(part, public)}")
        factory = getattr(factory, part)
    # A model is callable too, but calling it runs forward().
    if not callable(factory) or (not inspect.isclass(factory) and hasattr(factory, "forward")):
        raise SetupError(f"{spec} is a {type(factory).__name__}. Name a function that returns it.")
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        raise SetupError(f"{spec} needs arguments ({error}). Name a function that takes none.") from None
    except ValueError:
        pass  # a compiled callable shows no signature
    made = factory()
    if made is None:
        raise SetupError(f"{spec} returned None. End it with a return statement.")
    return made


def _import(where: str) -> ModuleType:
    folders, module, path = [Path.cwd()], where, None
    if where.endswith(".py"):
        path = Path(where).expanduser().resolve()
        if not path.is_file():
            raise SetupError(f"There is no file {where}. Check the path.")
        folders, module = [*folders, path.parent], path.stem
    if not all(module.split(".")):
        raise SetupError(f"{where!r} is not a module's name. Write package.module, or a path that ends in .py.")
    # These stay on the path: spawned ranks and loader workers import the module again.
    for folder in map(str, folders):
        if folder not in sys.path:
            sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        loaded = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if f"{module}.".startswith(f"{error.name}."):
            raise SetupError(f"There is no module {module!r} here or installed. Run from its folder.") from error
        raise SetupError(f"{where} imports {error.name}, which is not installed. Install it.") from error
    if path is not None and Path(getattr(loaded, "__file__", None) or "").resolve() != path:
        raise SetupError(f"Another module is already named {module!r}. Rename {where}.")
    return loaded
