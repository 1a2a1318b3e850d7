"""The ``lightning`` command. Lightning installs none, but ``lightning-sdk`` does, and the two share the name."""

import importlib
import importlib.util
import sys

from lightning_dfdl.cli import main as dfdl
from lightning_dfdl.cli.recipes import find
from lightning_dfdl.errors import SetupError


def _runs_a_recipe(arguments: list[str]) -> bool:
    """Tell ``lightning run X`` from the SDK's own ``lightning run job`` and the like."""
    if len(arguments) < 2 or arguments[0] != "run":
        return False
    try:
        find(arguments[1])
    except SetupError:
        return arguments[1].endswith(".py")
    return True


def main() -> None:
    """Run a recipe, and hand every other call to ``lightning-sdk`` where that is installed."""
    if _runs_a_recipe(sys.argv[1:]) or importlib.util.find_spec("lightning_sdk") is None:
        dfdl.main()
    else:
        sys.exit(importlib.import_module("lightning_sdk.cli.entrypoint").main_cli())
