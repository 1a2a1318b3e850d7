import json
from pathlib import Path

from benchmarks import gpu_check
from tests.devices.stand_in import on_stand_in


@on_stand_in
def test_the_gpu_benchmarks_run_and_write_their_figures(device):
    gpu_check.main(networks="MLP", repeats=1, quick=True, out=Path("figures.json"))
    written = json.loads(Path("figures.json").read_text())
    assert written["device"] == device.type
    assert [row["way"] for row in written["results"] if row["median"] > 0] == [
        *("no rules", "by hand", "plugin"),
        *("plain loop", "certify"),
    ]
