import os
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import typer
from typer.testing import CliRunner

from lightning_dfdl.cli.certify import certify as command
from lightning_dfdl.errors import DFDLError
from lightning_dfdl.smoothing import Certificates, certify
from tests.ranks import free_port
from tests.smoothing.models import rows, seven_examples, small_mlp

BASE = ["--model", "tests.smoothing.models:small_mlp", "--data", "tests.smoothing.models:seven_examples"]
BASE += ["--sigma", "0.5", "--samples", "500", "--out", "run.tsv", "--accelerator", "cpu"]


def dfdl_certify(*arguments):
    app = typer.Typer()
    app.command()(command)
    return CliRunner().invoke(app, [*BASE, *arguments], catch_exceptions=False).stdout


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def expected(**options):
    trainer = L.Trainer(accelerator="cpu", logger=False)
    return certify(small_mlp(), seven_examples(), 0.5, n=500, trainer=trainer, **options)


def test_the_command_gives_the_functions_rows_a_table_and_a_plot():
    shown = dfdl_certify("--seed", "3", "--n0", "20", "--failure-prob", "0.01", "--plot", "curve.svg")
    found = expected(seed=3, n0=20, failure_prob=0.01)
    assert rows(Certificates.read("run.tsv")) == rows(found)
    assert f"{found.certified_accuracy(0.25):.3f}" in shown
    assert f"{found.acr:.3f}" in shown
    assert "<svg" in Path("curve.svg").read_text()


def test_radii_stop_early_and_show_no_average():
    shown = dfdl_certify("--radii", "0, 0.25", "--radii", "0.5")
    assert rows(Certificates.read("run.tsv")) == rows(expected(radii=[0, 0.25, 0.5]))
    assert ("r = 0.25" in shown, "average" in shown) == (True, False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--sigma", "0"], "sigma must be above 0"),
        (["--deletion", "0.5"], "Name one noise"),
        (["--radii", "half"], "--radii takes numbers"),
        (["--radii", "2"], "It needs n="),
        (["--plot", "curve.doc"], "no image format"),
        (["--devices", "0"], "Cannot use.*--devices 0"),
        (["--precision", "8"], "Cannot use.*--precision 8"),
        (["--data", "builtins:list"], "empty"),
    ],
)
def test_a_mistake_is_named_before_any_work(arguments, message):
    with pytest.raises(DFDLError, match=message):
        dfdl_certify(*arguments)
    assert not Path("run.tsv").exists()


def test_under_torchrun_two_ranks_write_one_file_and_one_table():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    done = subprocess.run(
        [*launcher, "-m", "lightning_dfdl.cli", "certify", *BASE],
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Certified accuracy of 7 examples") == 1
    assert rows(Certificates.read("run.tsv")) == rows(expected())


def as_dicts():
    return [{"id": "a", "image": x, "kind": y} for x, y in seven_examples()]


def test_the_bound_the_tolerance_and_the_keys_reach_the_function():
    keys = ["--data", f"{__name__}:as_dicts", "--inputs", "image", "--target", "kind"]
    dfdl_certify("--bound", "runner-up", "--tolerance", "0.1", *keys)
    assert rows(Certificates.read("run.tsv")) == rows(expected(bound="runner-up", tolerance=0.1))
