import pytest
import torch

from tests.devices.stand_in import on_stand_in
from tests.training.world import Validated
from tests.tuning.test_search import CPU, run

pytestmark = pytest.mark.filterwarnings("ignore:The rules did not help")


@on_stand_in
def test_the_search_finds_what_it_finds_on_the_cpu_and_restores_the_devices_random_state(device):
    class Placed(Validated):
        def on_train_start(self):
            places.append((self.device.type, torch.rand((), device=device).item()))

    places, backend = [], torch.get_device_module(device)
    torch.manual_seed(7)
    before = backend.get_rng_state()
    there, here = (
        run(Placed, 2, monitor="val_loss", mode="min", trainer_kwargs=CPU | {"accelerator": accelerator})
        for accelerator in ("gpu", "cpu")
    )
    assert [place for place, _ in places] == [device.type] * 2 + ["cpu"] * 2
    assert len({draw for _, draw in places}) == 1  # each trial starts from its seed
    assert torch.equal(backend.get_rng_state(), before)
    assert there.to_frame().metric.tolist() == pytest.approx(here.to_frame().metric.tolist(), abs=1e-5)
    assert there.to_frame().adherence.tolist() == pytest.approx(here.to_frame().adherence.tolist())
