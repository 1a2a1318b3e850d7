"""The bounds need each row to be a vote of its own. Models that break that are refused, and ordinary ones are not."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional as F

from lightning_dfdl.errors import SetupError
from lightning_dfdl.smoothing import SmoothedClassifier, certify, statistics
from tests.smoothing.models import Function

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated", "ignore::lightning_dfdl.errors.DFDLWarning")
DATA = [(torch.tensor([0.3, -0.4, 1.0]), 1), (torch.tensor([-5.0, 2.0, 0.0]), 0)]


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        self.mean.lerp_(x.mean(dim=0), 0.01)
        return x - self.mean


class OwnGenerator(nn.Module):
    def __init__(self, by_row):
        super().__init__()
        self.by_row, self.generator = by_row, torch.Generator().manual_seed(5)

    def forward(self, x):
        return x + torch.randn(x.shape if self.by_row else x.shape[1:], generator=self.generator)


class Faint(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, True) + 0.01 * torch.randn(3)


class Recurrent(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.lstm = nn.LSTM(1, 3, batch_first=batch_first)

    def forward(self, x):
        return self.lstm(x[:, :, None])[0][:, -1]


def mlp(*middle):
    return nn.Sequential(nn.Linear(3, 64), *middle, nn.ReLU(), nn.Linear(64, 3))


def attention(batch_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)
    return nn.Sequential(nn.Unflatten(1, (3, 1)), nn.Linear(1, 8), layer, nn.Flatten(), nn.Linear(24, 3))


def reseeding(x):
    torch.manual_seed(0)
    return x + torch.randn_like(x)


DEPENDENT = {
    "a weight drawn once": (lambda: Function(lambda x: x + torch.randn(3)), "once for a whole batch"),
    "by NumPy": (lambda: Function(lambda x: x * float(np.random.uniform(0.5, 1.5))), "once for a whole batch"),
    "by Python": (lambda: Function(lambda x: x.roll(random.choice([0, 1]), 1)), "once for a whole batch"),
    "by its own generator": (lambda: OwnGenerator(by_row=False), "once for a whole batch"),
    "beside draws by row": (lambda: Function(lambda x: x + torch.randn(3) + torch.randn_like(x)), "once for a whole"),
    "faint beside them": (lambda: Function(lambda x: x + 0.01 * torch.randn(3) + torch.randn_like(x)), "once for a"),
    "faint and scripted": (lambda: torch.jit.script(Faint()), "once for a whole batch"),
    "batch mean": (lambda: Function(lambda x: x - x.mean(dim=0)), "other rows"),
    "batch maximum": (lambda: Function(lambda x: x / x.abs().max()), "other rows"),
    "behind a saturated softmax": (
        lambda: Function(lambda x: (x + 40 * torch.eye(3)[0] - x.mean(0)).softmax(1)),
        "other rows",
    ),
    "with dropout": (lambda: Function(lambda x: F.dropout(x - x.mean(dim=0))), "other rows"),
    "softmax over the batch": (lambda: mlp(nn.Softmax(dim=0)), "other rows"),
    "an LSTM over the batch": (lambda: Recurrent(batch_first=False), "other rows"),
    "attention over the batch": (lambda: attention(batch_first=False), "other rows"),
    "scripted BatchNorm": (lambda: torch.jit.script(mlp(nn.BatchNorm1d(64, track_running_stats=False))), "other rows"),
    "traced in training mode": (lambda: torch.jit.trace(mlp(nn.BatchNorm1d(64)), torch.randn(4, 3)), "other rows"),
    "kept state": (Remembering, "second time"),
    "scripted state": (lambda: torch.jit.script(Remembering()), "second time"),
    "position": (lambda: Function(lambda x: x + torch.arange(len(x))[:, None].sin() * x), "place in the batch"),
    "a seed in forward": (lambda: Function(reseeding), "place in the batch"),
}
INDEPENDENT = {
    "dropout by row": lambda: Function(lambda x: F.dropout(x, 0.3)),
    "noise by row": lambda: Function(lambda x: x + torch.randn_like(x)),
    "hard random votes": lambda: Function(lambda x: F.one_hot((x + torch.randn_like(x)).argmax(1), 3).float()),
    "its own generator": lambda: OwnGenerator(by_row=True),
    "a draw that it does not use": lambda: mlp(Function(lambda x: x if torch.rand(()) < 2 else -x)),
    "such a draw beside dropout": lambda: Function(lambda x: F.dropout(x) if torch.rand(()) < 2 else x),
    "frozen": lambda: torch.jit.freeze(torch.jit.script(mlp(nn.BatchNorm1d(64)).eval())),
    "BatchNorm": lambda: mlp(nn.BatchNorm1d(64), nn.Dropout()),
    "scripted": lambda: torch.jit.script(mlp(nn.BatchNorm1d(64), nn.Dropout())),
    "an LSTM": lambda: Recurrent(batch_first=True),
    "attention": lambda: attention(batch_first=True),
    "bfloat16": lambda: attention(batch_first=True).bfloat16(),
    "quantised": lambda: torch.ao.quantization.quantize_dynamic(mlp()),
    "quantised and scripted": lambda: torch.jit.script(torch.ao.quantization.quantize_dynamic(mlp())),
    "a masked class": lambda: Function(lambda x: x + torch.tensor([0, 0, -torch.inf])),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("case", DEPENDENT)
def test_rows_that_depend_on_each_other_are_refused_before_any_is_written(case):
    make, message = DEPENDENT[case]
    with pytest.raises(SetupError, match=message):
        certify(make(), DATA, 0.5, n=1000, out="run.tsv")
    assert not Path("run.tsv").exists()
    with pytest.raises(SetupError, match="not independent"):
        SmoothedClassifier(make(), 0.5).predict(DATA[0][0])


@pytest.mark.parametrize("case", INDEPENDENT)
def test_independent_rows_are_certified_and_resume(case):
    model = INDEPENDENT[case]()
    first, again = (certify(model, DATA, 0.5, n=1000, out="run.tsv").to_frame() for _ in range(2))
    assert len(first) == 2
    assert first.equals(again)


def test_one_row_at_a_time_is_a_way_out_for_shared_randomness_and_none_for_state():
    bayesian = Function(lambda x: x[:, 0] + torch.randn(()))
    frame = certify(bayesian, [(torch.tensor([1.0]), 1)] * 3, 0.5, n=600, batch_size=1).to_frame()
    true = 0.5 * 1.0 / 1.25**0.5
    assert frame["radius"].between(0.5 * true, true).all()
    with pytest.raises(SetupError, match="second time"):
        certify(Remembering(), DATA, 0.5, n=100, batch_size=1)


def test_what_the_first_checks_miss_shows_in_the_count():
    """Far from the boundary the votes of this model are constant, and only example 1 is near it."""
    model = Function(lambda x: (x[:, 0] + torch.randn(()) > 0).float() * 2 - 1)
    data = [(torch.tensor([margin]), 1) for margin in (50.0, 0.3, 50.0, 50.0, 50.0)]
    with pytest.raises(SetupError, match=r"example 1.*from batch to batch"):
        certify(model, data, 0.5, n=10_000)


def test_the_checks_leave_every_generator_as_it_was():
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = states()
    with pytest.raises(SetupError):
        certify(Function(lambda x: x + torch.randn(3) + np.random.rand() + random.random()), DATA, 0.5)
    assert states() == before


@pytest.mark.parametrize(("p", "size"), [(0.5, 1), (0.5, 1000), (0.999, 100), (0.9, 7)])
def test_independent_votes_seem_uneven_less_often_than_stated(p, size):
    hits = stats.binom.rvs(size, p, size=(1000, 20), random_state=0)
    assert np.mean([statistics.uneven(row, [size] * 20, false_alarm=0.05) for row in hits]) < 0.05
