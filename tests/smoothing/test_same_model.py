"""A file resumes for the model that wrote it, wherever that runs, and for no other."""

import copy
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn

from lightning_dfdl.errors import SetupError
from lightning_dfdl.smoothing import certify
from tests.smoothing.models import Function, rows
from tests.test_launching import enter_slurm

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")
DATA = [(torch.tensor([float(idx), 1.0]), 7) for idx in range(12)]


def run(model, **change):
    return certify(**{"model": model, "dataset": DATA, "sigma": 0.1, "n": 200, "out": "run.tsv", **change})


def ten_classes(nudge=0.0):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 10))
    net[0].bias.data[7] = 30 + nudge
    return net


class Gated(L.LightningModule):
    """``limit`` changes nothing on these examples, so only the attribute itself can show it."""

    def __init__(self, limit, lr=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.calls, self.losses, self.checkpoint = ten_classes(), 0, [], None

    def forward(self, x):
        self.calls += 1
        return self.net(x.clamp(max=self.ceiling()))

    def ceiling(self):
        return self.hparams.limit


class Holding(nn.Module):
    def __init__(self, held):
        super().__init__()
        self.net, self.held = ten_classes(), held

    def forward(self, x):
        return self.net(x.clamp(max=float(getattr(self.held, "limit", self.held))))


class Limited(nn.Module):
    def __init__(self, limit):
        super().__init__()
        self.net, self.limit = ten_classes(), limit

    def forward(self, x):
        return self.net(x.clamp(max=self.limit))


def after(function):
    return nn.Sequential(ten_classes(), Function(function))


def quantised(nudge):
    return torch.ao.quantization.quantize_dynamic(ten_classes(nudge))


MASK = torch.tensor([-1e9] * 6 + [0.0] * 4)
CHANGES = {
    "packed weights": (lambda k: quantised(1e-3 * k), "packed weights"),
    "scripted packed weights": (lambda k: torch.jit.script(quantised(1e-3 * k)), "packed weights"),
    "a hyperparameter": (lambda k: Gated(100 + k), "attributes"),
    "a number": (lambda k: Holding(100 + k), "attributes"),
    "a plain tensor": (lambda k: Holding(torch.tensor(100.0 + k)), "attributes"),
    "an array": (lambda k: Holding(np.array(100.0 + k)), "attributes"),
    "a field of an object": (lambda k: Holding(SimpleNamespace(limit=100 + k)), "attributes"),
    "a scripted attribute": (lambda k: torch.jit.script(Limited(100.0 + k)), "attributes"),
    "a traced constant": (lambda k: torch.jit.trace(Limited(100.0 + k), torch.ones(2, 2)), "attributes"),
    "a layer's option": (lambda k: nn.Sequential(nn.Hardtanh(-100, 100 + k), ten_classes()), "attributes"),
    "the last class": (lambda k: after(lambda z: z + k * torch.eye(10)[9]), "logits differ"),
    "beside a masked logit": (lambda k: after(lambda z: z + MASK + k * torch.eye(10)[8]), "logits differ"),
    "one example's class": (
        lambda k: Function(lambda x: torch.eye(10)[7].where((x[:, :1] - 6).abs() > 0.5 * k, torch.eye(10)[2])),
        "does not bear out the row of example 6",
    ),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_model_resumes_its_own_file_and_a_changed_one_does_not(case):
    make, message = CHANGES[case]
    expected, written = rows(run(make(0))), Path("run.tsv").read_bytes()
    assert rows(run(make(0), batch_size=1)) == expected
    with pytest.raises(SetupError, match=message):
        run(make(1))
    assert Path("run.tsv").read_bytes() == written


def test_what_forward_does_not_read_or_only_counts_is_no_change():
    expected, loaded = rows(run(Gated(100))), Gated(100, lr=0.5)
    loaded.calls, loaded.losses, loaded.checkpoint = 99, [0.3, 0.2], "last.ckpt"
    assert rows(run(loaded)) == expected
    assert rows(run(torch.compile(loaded, backend="eager"))) == expected


def test_another_processors_rounding_is_no_change():
    expected = rows(run(after(lambda z: z)))
    assert rows(run(after(lambda z: z * (1 + 3e-4 * z.sin())))) == expected


def test_slurms_checkpoints_play_no_part(monkeypatch):
    enter_slurm(monkeypatch)
    torch.save({"state_dict": {"models.0.0.bias": torch.zeros(10)}}, "hpc_ckpt_1.ckpt")
    model = ten_classes()
    before = copy.deepcopy(model.state_dict())
    for trainer in (None, L.Trainer(accelerator="cpu", logger=False)):
        assert run(model, out=None, trainer=trainer).certified_accuracy(0) == 1
    torch.testing.assert_close(model.state_dict(), before)


def test_sbatch_without_srun_is_one_process(monkeypatch):
    enter_slurm(monkeypatch, SLURM_NTASKS="4", SLURM_NTASKS_PER_NODE="4", SLURM_STEP_ID=None)
    assert len(run(ten_classes())) == 12
    with pytest.raises(SetupError, match="Start the script with srun"):
        run(ten_classes(), trainer=L.Trainer(accelerator="cpu", devices=4, logger=False))
