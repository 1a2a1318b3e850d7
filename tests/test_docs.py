"""Runs each page's Python blocks, and its ``dfdl`` commands that need no files of the reader's, from top to bottom."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from lightning_dfdl.auditing import Audit
from lightning_dfdl.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES_WITH_RUNNABLE_COMMANDS = ("rule-files.md", "auditing.md", "path-table.md")
# These pages go on from the first Python block of another.
CONTINUES = dict.fromkeys(("README.md", "training.md", "searching.md"), "path-module.md")
CONTINUES["robust-training.md"] = "path-certificates.md"
BLOCK = re.compile(r"^```(python|bash)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_code_runs(page, monkeypatch):
    shutil.copytree(ROOT / "examples", "examples")
    monkeypatch.setattr(sys, "path", list(sys.path))
    names = {"__name__": "page"}
    if page.name in CONTINUES:
        earlier = BLOCK.findall((ROOT / "docs" / CONTINUES[page.name]).read_text())
        exec(next(code for language, code in earlier if language == "python"), names)
    if page.name == "README.md":  # its lines go into a trainer that the reader already has
        names |= {"model": names["Lender"](), "table": names["tables"]["train"]}
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
        elif page.name in PAGES_WITH_RUNNABLE_COMMANDS:
            for line in code.replace("\\\n", " ").splitlines():
                assert not app(shlex.split(line)[1:], standalone_mode=False)
    if page.name == "path-module.md":
        assert names["before"].counterfactual_adherence < 0.7 and names["after"].counterfactual_adherence > 0.98
    if page.name == "path-table.md":
        assert names["result"].verdicts()["verdict"][0] == "fails"
    if page.name == "path-certificates.md":
        assert names["certs"].certified_accuracy(0.25) > 0.6 and (names["answers"] == names["y"][-30:]).sum() > 24
    if page.name == "positions.md":
        assert names["before"].adherence < 0.95 and names["after"].adherence >= 0.99
        assert names["decided"].changed.any() and not names["road_above"].any()
    if page.name == "auditing.md":
        before, after = (Audit.read(f"{name}.json") for name in ("before", "after"))
        assert before.counterfactual_adherence < 0.8 < after.counterfactual_adherence
        assert before.metrics["accuracy"] < after.metrics["accuracy"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], anchor
