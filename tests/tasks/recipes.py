import json
import runpy
from pathlib import Path

import typer
from typer.testing import CliRunner

from lightning_dfdl.cli.recipes import find


def run_recipe(name, *arguments):
    """Run a recipe in this process, and return its metrics and what it printed."""
    app = typer.Typer()
    app.command()(runpy.run_path(str(find(name)))["main"])
    options = [*arguments, "--out", "out", "--accelerator", "cpu"]
    shown = CliRunner().invoke(app, options, env={"DFDL_DATA": None}, catch_exceptions=False).stdout
    return json.loads(Path("out/metrics.json").read_text()), shown
