"""What all recipes have in common."""

import re
from pathlib import Path

import pytest

from lightning_dfdl.cli.recipes import shipped
from tests.tasks.recipes import run_recipe


def test_they_import_no_private_module():
    texts = {name: path.read_text() for name, path in shipped().items()}
    assert len(texts) >= 8
    assert [name for name, text in texts.items() if re.search(r"lightning_dfdl[\w.]*\._", text)] == []


@pytest.mark.parametrize(
    ("name", "options"),
    [("synthetic_predicates", ("--predicates", "cross")), ("medication", ()), ("toxicity", ("--batch-size", "128"))],
)
def test_a_default_run_gives_figures_and_an_audit(name, options):
    assert run_recipe(name, "--quick", *options)[0]["results"]
    assert len(list(Path("out").glob("report*.html"))) == 1
