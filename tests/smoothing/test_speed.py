"""The trial that chooses the batch size and the memory format. Its clock is the model's, so nothing here is timed."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from lightning_dfdl.smoothing import SmoothedClassifier, certify, speed
from tests.smoothing.models import Function, HalfPlane, at_margins, rows

IMAGES = [(torch.rand(2, 6, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0)), 0)]


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, last=None)
    monkeypatch.setattr(speed, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


@pytest.mark.parametrize("best", [100, 500, 1000])
def test_the_fastest_batch_size_is_chosen(clock, best):
    def timed(x):
        clock.now, clock.last = clock.now + len(x) * max(len(x) / best, best / len(x)), len(x)
        return x

    found = certify(Function(timed), at_margins([0.1, 0.2]), 0.5, n=100_000)
    assert clock.last == best
    assert rows(found) == rows(certify(nn.Identity(), at_margins([0.1, 0.2]), 0.5, n=100_000, batch_size=7000))


class Convolution(nn.Module):
    def __init__(self, flatten):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.head, self.flatten = nn.Conv2d(2, 4, 3).double(), nn.Linear(64, 3).double(), flatten

    def forward(self, x):
        return self.head(self.flatten(self.conv(x)))


@pytest.mark.parametrize(
    ("flatten", "faster", "chosen"),
    [
        (lambda x: x.flatten(1), True, True),
        (lambda x: x.flatten(1), False, False),
        (lambda x: x.view(-1, 64), True, True),
        (lambda x: x.as_strided((len(x), 64), (64, 1)), True, False),  # it reads memory in order
    ],
)
def test_channels_last_is_used_where_it_is_faster_and_the_same_model(clock, flatten, faster, chosen):
    def timed(x):
        clock.last = not x.is_contiguous()
        clock.now += len(x) * (1 if clock.last == faster else 2)
        return flatten(x)

    model = Convolution(timed)
    weight, strides = model.conv.weight, model.conv.weight.stride()
    found = certify(model, IMAGES, 0.5, n=10_000)
    assert (clock.last, model.conv.weight is weight, weight.stride()) == (chosen, True, strides)
    assert rows(found) == rows(certify(Function(Convolution(nn.Flatten()).forward), IMAGES, 0.5, n=10_000))


@pytest.mark.parametrize("batch_size", [None, 1000])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA"), RuntimeError("MPS backend out of memory")])
@pytest.mark.parametrize("fits", [3, 300])
def test_the_batch_halves_when_memory_runs_out_and_the_rows_stay(fits, error, batch_size):
    def limited(x):
        if len(x) > fits:
            raise error
        return x

    model, data = nn.Sequential(Function(limited), HalfPlane()), at_margins([0.3])
    assert rows(certify(model, data, 0.5, n=1000, batch_size=batch_size)) == rows(
        certify(HalfPlane(), data, 0.5, n=1000)
    )
    assert SmoothedClassifier(model, 0.1).predict(data[0][0], n=400, batch_size=batch_size) == 1


def test_a_model_that_never_fits_gets_its_own_error():
    def greedy(x):
        raise torch.OutOfMemoryError("too large")

    with pytest.raises(torch.OutOfMemoryError, match="too large"):
        certify(Function(greedy), at_margins([1]), 0.5)
