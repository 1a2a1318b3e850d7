import lightning as L
import pytest
import torch

from lightning_dfdl.errors import SetupError
from lightning_dfdl.smoothing import SmoothedClassifier, certify
from lightning_dfdl.smoothing.noise import NoisyCopies, Phase
from lightning_dfdl.smoothing.voting import Voter
from tests.smoothing.models import Function, HalfPlane, Recorder, at_margins, rows, seven_examples, small_mlp

pytestmark = pytest.mark.gpu


def trainer(**options):
    return L.Trainer(**{"accelerator": "cuda", "devices": 1, "logger": False, **options})


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_linear_classifier_is_certified_to_just_under_its_margin(precision):
    model, data = HalfPlane(torch.float32), at_margins([0.5], torch.float32)
    assert 0.47 < rows(certify(model, data, 0.5, trainer=trainer(precision=precision)))[0]["radius"] < 0.5
    assert model.w.device.type == "cpu"
    assert SmoothedClassifier(model.cuda(), 0.5).predict(data[0][0]) == 1


def test_noise_is_fresh_and_does_not_depend_on_the_batch_size():
    models = Recorder(), Recorder()
    for model, size in zip(models, (1000, 64), strict=True):
        certify(model, at_margins([0.5, 0.5]), 0.5, n=1234, batch_size=size, trainer=trainer())
    assert models[0].seen().is_cuda
    assert torch.equal(models[0].seen(), models[1].seen())
    assert len(models[0].seen().unique(dim=0)) == 2 * 1334


def test_no_batch_waits_for_the_device():
    voter = Voter(HalfPlane().cuda(), torch.device("cuda"))
    copies = NoisyCopies(voter.place(at_margins([0.5])[0][0]), 0.5, seed=0, example=0)

    def guarded():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield from copies.batches(Phase.COUNT, 0, 5000, 500)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    try:
        assert sum(voter.count(guarded(), "x")[None]) == 5000
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_cpu_run_does_not_resume_on_cuda():
    certify(HalfPlane(), at_margins([1]), 0.5, n=100, out="run.tsv", trainer=trainer(accelerator="cpu"))
    with pytest.raises(SetupError, match=r"device=cpu \(now cuda\)"):
        certify(HalfPlane(), at_margins([1]), 0.5, n=100, out="run.tsv", trainer=trainer())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs two CUDA devices")
def test_two_nccl_ranks_give_the_rows_of_one():
    one, two = (
        rows(certify(small_mlp(), seven_examples(), 0.5, n=2000, trainer=trainer(**options)))
        for options in ({}, {"devices": 2, "strategy": "ddp_spawn"})
    )
    assert one == two


def test_a_model_on_the_gpu_stays_there_and_its_file_resumes():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Flatten(), torch.nn.Linear(288, 3)).cuda()
    weight, data = model[0].weight, [(torch.rand(3, 8, 8, device="cuda"), 0)] * 3
    address, state = weight.data_ptr(), torch.cuda.get_rng_state()
    first, again = (certify(model, data, 0.5, out="run.tsv") for _ in range(2))
    assert (first.header["device"], rows(first)) == ("cuda", rows(again))
    assert (model[0].weight is weight, weight.data_ptr()) == (True, address)
    assert torch.equal(state, torch.cuda.get_rng_state())


def test_the_batch_halves_when_the_gpus_memory_runs_out():
    row = torch.cuda.get_device_properties(0).total_memory // 100
    greedy = Function(lambda x: (torch.empty(len(x) * row, dtype=torch.uint8, device=x.device), x)[1])
    model, data = torch.nn.Sequential(greedy, HalfPlane()).cuda(), at_margins([0.5])
    assert rows(certify(model, data, 0.5, n=1000)) == rows(certify(model[1], data, 0.5, n=1000))
    torch.cuda.empty_cache()


def test_dropout_that_stays_on_is_certified_and_a_shared_draw_is_refused():
    data = [(torch.tensor([2.0, 0.0], device="cuda"), 0)]
    assert certify(Function(torch.nn.functional.dropout), data, 0.5, n=1000).certified_accuracy(0) == 1
    with pytest.raises(SetupError, match="once for a whole batch"):
        certify(Function(lambda x: x + torch.randn(2, device=x.device)), data, 0.5, n=1000)
