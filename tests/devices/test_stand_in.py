"""The stand-in refuses what an accelerator refuses. Otherwise the tests on it could not fail."""

import copy

import lightning.pytorch as L
import pytest
import pytorch_lightning as PL
import torch

from tests.devices import backend
from tests.devices.stand_in import on_stand_in
from tests.training.world import QUIET, Net, Plain, PlainStandalone, assert_same, loader


@on_stand_in
def test_it_refuses_mixed_devices(device):
    here, host = torch.ones(3, device=device), torch.ones(3)
    for mistake in (
        lambda: here + host,
        lambda: host.add_(here[0]),
        lambda: torch.stack([here[0], host[0]]),
        lambda: host[here.long()],
        lambda: torch.nn.Linear(3, 1)(here),
        lambda: here.normal_(generator=torch.Generator()),
        here.numpy,
    ):
        with pytest.raises((RuntimeError, TypeError), match="device"):
            mistake()
    assert (here[host.long()] + host[0]).tolist() == [2, 2, 2]
    if backend.state.float64:
        assert here.double().dtype == torch.float64
    else:
        with pytest.raises(TypeError, match="float64"):
            here.double()


@on_stand_in
def test_it_has_its_own_random_stream_and_autocast(device):
    torch.manual_seed(0)
    cpu, first = torch.get_rng_state(), torch.rand(3, device=device)
    assert torch.equal(torch.get_rng_state(), cpu) and not torch.equal(torch.rand(3, device=device), first)
    with torch.autocast(device.type, torch.bfloat16):
        assert copy.deepcopy(Net().to(device))(torch.ones(1, 4, device=device)).dtype == torch.bfloat16


@pytest.mark.parametrize(("package", "kind"), [(L, Plain), (PL, PlainStandalone)])
@on_stand_in
def test_a_trainer_takes_it_and_learns_what_it_learns_on_the_cpu(device, package, kind):
    here, host = kind(), kind()
    trainer = package.Trainer(max_epochs=2, **QUIET)
    trainer.fit(here, loader())
    package.Trainer(max_epochs=2, accelerator="cpu", **QUIET).fit(host, loader())
    assert trainer.strategy.root_device == device
    assert_same(here, host, 1e-6)
    trainer.save_checkpoint("model.ckpt")
    assert_same(kind.load_from_checkpoint("model.ckpt", map_location=device).cpu(), host, 1e-6)


def test_a_failure_in_the_forked_process_fails_the_test():
    @on_stand_in
    def broken(device):
        return 1 / 0

    with pytest.raises(pytest.fail.Exception, match="ZeroDivisionError"):
        broken(device="float64")
