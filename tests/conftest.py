import gc
import os
import sys
from contextlib import suppress
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the suite runs in several processes

import pytest
import torch

from lightning_dfdl.cli.main import main
from tests.ranks import TwoRanks

with suppress(ImportError):  # `make gpu-check` runs without the development tools
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
    settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that the imports made, which takes a second


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)  # a seed_everything of another test
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def dfdl(monkeypatch, capsys):
    """Run the command, check its status, and return all that it printed, singly spaced."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(*words, status=0):
        monkeypatch.setattr(sys, "argv", ["dfdl", *words])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capsys.readouterr()
        assert ended.value.code == status, printed
        return " ".join((printed.out + printed.err).split())

    return call


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("DFDL_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("no real data: set DFDL_DATA to the folder that docs/benchmarks.md describes")
    return folder.resolve()


@pytest.fixture(scope="session")
def two_ranks():
    pool = TwoRanks()
    yield pool
    pool.close()
