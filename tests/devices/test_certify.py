"""Certification on the stand-in accelerator."""

import lightning as L
import numpy as np
import pytest
import pytorch_lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_dfdl.smoothing import Certificates, Deletion, SmoothedClassifier, certify
from tests.devices.stand_in import on_stand_in
from tests.smoothing.models import HalfPlane, Recorder, at_margins, rows
from tests.training.world import QUIET

DATA = at_margins([0.6, -1.0], torch.float32)


def run(model, data=DATA, **options):
    return certify(model, data, 0.5, n=500, progress=False, **options)


def reads_its_device(package):
    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Recorder(HalfPlane(torch.float32))

        def forward(self, x):
            return self.net(x + torch.zeros(2, device=self.device))

        def training_step(self, batch):
            return self(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.0)

    return Model()


@pytest.mark.parametrize("package", [L, pytorch_lightning])
@on_stand_in
def test_it_runs_where_the_model_is_and_never_moves_it(device, package):
    model = reads_its_device(package)
    run(model)
    assert model.net.counted[-1].device.type == "cpu"
    wrapped = nn.Sequential(model).to(device)  # which leaves self.device behind
    model._apply = None  # any move would fail
    for trainer in (None, L.Trainer(**QUIET)):
        assert run(wrapped, trainer=trainer).certified_accuracy(0.25) == 1
        assert model.net.counted[-1].device == device
    assert SmoothedClassifier(wrapped, 0.5).predict(DATA[0][0]) == 1


@pytest.mark.parametrize("package", [L, pytorch_lightning])
@on_stand_in
def test_a_trainer_or_the_last_fit_lends_its_device_and_the_model_stays_home(device, package):
    model = reads_its_device(package)
    weight = model.net.inner.w
    run(model, trainer=L.Trainer(**QUIET))
    assert (model.net.counted[-1].device, model.device.type) == (device, "cpu")
    assert model.net.inner.w is weight
    package.Trainer(max_steps=1, **QUIET).fit(model, DataLoader(torch.ones(1, 2)))
    model.net.counted.clear()
    run(model)
    assert (model.net.counted[-1].device, model.device.type, model.net.inner.w.device.type) == (device, "cpu", "cpu")


@on_stand_in
def test_data_may_be_on_the_device_or_in_float64(device):
    model = HalfPlane(torch.float32).to(device)
    there = [(x.to(device), torch.tensor(y).to(device)) for x, y in DATA]
    assert rows(run(model, there, out="run.tsv")) == rows(run(model, out="run.tsv")) == rows(run(model))
    assert run(model, [(np.array([1.2, 1.6]), 1)]).certified_accuracy(0.5) == 1
    assert run(HalfPlane(torch.float32), there).certified_accuracy(0.25) == 1
    assert run(nn.Identity(), there).header["device"] == device.type
    found = SmoothedClassifier(model, 0.5).certify(torch.stack([x for x, _ in there]), n=500)
    assert (found.radii.device, found.predictions.tolist()) == (device, [1, 0])


@on_stand_in
def test_the_probe_does_not_depend_on_the_devices_generator(device):
    run(HalfPlane(torch.float32), out="cpu.tsv")
    run(HalfPlane(torch.float32).to(device), out="device.tsv")
    on_cpu, on_device = (Certificates.read(name).header for name in ("cpu.tsv", "device.tsv"))
    assert [key for key in on_cpu if on_cpu[key] != on_device[key]] == ["device"]


@on_stand_in
def test_the_checks_leave_the_devices_random_state_and_see_its_autocast(device):
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten()).to(device)
    state = torch.get_device_module(device.type).get_rng_state()
    with torch.autocast(device.type, torch.bfloat16):
        found = certify(model, [(torch.ones(1, 3, 3), 0)], 0.5, n=10_000, out="run.tsv", progress=False)
    assert found.precision == "bf16-mixed"
    assert torch.equal(state, torch.get_device_module(device.type).get_rng_state())


@on_stand_in
def test_ids_are_deleted_on_the_device(device):
    torch.manual_seed(0)
    model, data = nn.Sequential(nn.EmbeddingBag(5, 2, mode="sum", padding_idx=0)), [(torch.tensor([1, 2, 4, 1, 0]), 0)]
    on_cpu = rows(certify(model, data, noise=Deletion(0.6), n=500))
    assert rows(certify(model.to(device), data, noise=Deletion(0.6), n=500)) == on_cpu
