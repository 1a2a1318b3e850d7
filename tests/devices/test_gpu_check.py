import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from benchmarks import gpu_check
from tests.devices.stand_in import on_stand_in

ROOT = Path(__file__).parents[2]
EXTRAS = "gymnasium stable_baselines3 torchvision transformers onnx onnxruntime onnxscript datasets hypothesis peft"


def test_it_finds_every_gpu_test_and_needs_no_extra():
    arguments = shlex.split(re.search(r"-m pytest (.*) --junitxml", (ROOT / "Makefile").read_text())[1])
    program = (
        "import torchmetrics\n"  # it imports any torchvision that is installed
        f"import sys; sys.modules.update(dict.fromkeys({EXTRAS.split()}))\n"
        "import pytest, torch; from benchmarks import gpu_check\n"
        "assert gpu_check.conv_net()(torch.ones(2, 3072)).shape == (2, 10)\n"
        f"sys.exit(pytest.main({[*arguments, '--collect-only', '-p', 'no:cacheprovider']}))"
    )
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1"}
    run = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, env=os.environ | env, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    marked = [path for path in ROOT.glob("tests/**/*.py") if re.search(r"pytest\.mark\.gpu", path.read_text())]
    assert marked and all(f"{path.relative_to(ROOT).as_posix()}::" in run.stdout for path in marked)


@on_stand_in
def test_the_gpu_benchmarks_run_and_write_their_figures(device):
    gpu_check.main(networks="MLP", repeats=1, quick=True, out=Path("figures.json"))
    written = json.loads(Path("figures.json").read_text())
    assert written["device"] == device.type
    assert [row["way"] for row in written["results"] if row["median"] > 0] == [
        *("no rules", "by hand", "plugin"),
        *("plain loop", "certify"),
    ]
