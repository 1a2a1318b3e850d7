"""One test for each way in which a certificate could come out false. Repeated looks are in test_statistics.py."""

import lightning as L
import pytest
import torch
from scipy import stats
from torch import nn

from lightning_dfdl.errors import SetupError
from lightning_dfdl.smoothing import Certificates, SmoothedClassifier, certify
from lightning_dfdl.smoothing.noise import NoisyCopies, Phase
from tests.smoothing.models import Function, HalfPlane, Recorder, at_margins, rows, seven_examples, small_mlp


@pytest.mark.parametrize("radii", [None, [0.4]])
def test_false_certificates_are_rarer_than_failure_prob(radii):
    frame = certify(HalfPlane(), at_margins([0.4] * 600), 1.0, n=800, failure_prob=0.1, radii=radii).to_frame()
    false = int((frame["radius"] > 0.4).sum())
    assert 10 < false <= stats.binom.ppf(0.999, 600, 0.1)


@pytest.mark.parametrize("radii", [None, [0.5]])
def test_no_copy_is_used_twice_across_phases_looks_or_examples(radii):
    model = Recorder()
    frame = certify(model, at_margins([0.5, 0.5, 0.5]), 1.0, n=3000, n0=150, radii=radii).to_frame()
    assert len(model.seen().unique(dim=0)) == len(model.seen()) == 3 * 150 + frame["samples"].sum() > 5000


def test_block_seeds_differ_in_the_32_bits_that_torch_keeps():
    """Among this many random 32-bit seeds, about 18 pairs would collide."""
    copies = NoisyCopies(torch.zeros(1), 1.0, seed=0, example=0)
    assert len({copies.block_seed(phase, block) % 2**32 for phase in Phase for block in range(100_000)}) == 400_000


def test_the_noise_is_gaussian_with_independent_blocks():
    model = Recorder(Function(lambda x: x))
    certify(model, [(torch.full((20,), 3.0), 0)], sigma=0.25, n=20_000)
    noise = (model.seen() - 3.0) / 0.25
    assert stats.kstest(noise.flatten(), "norm").pvalue > 0.01
    between_blocks = torch.corrcoef(noise.view(201, -1)) - torch.eye(201)
    assert between_blocks.abs().max() < 5.5 / 2000**0.5


def test_dropout_and_batch_norm_run_in_evaluation_mode_and_get_their_modes_back():
    def build():
        return nn.Sequential(nn.BatchNorm1d(6).double(), nn.Dropout(0.5), small_mlp())

    model = build()
    model[2].eval()
    assert rows(certify(model, seven_examples(), 0.5, n=300)) == rows(
        certify(build().eval(), seven_examples(), 0.5, n=300)
    )
    assert SmoothedClassifier(model, 0.5).predict(seven_examples()[0][0]) >= 0
    assert (model.training, model[0].training, model[2].training, model[0].num_batches_tracked) == (
        True,
        True,
        False,
        0,
    )


def test_layers_that_eval_would_miss_are_in_evaluation_mode_too():
    class Stubborn(nn.Module):
        def __init__(self):
            super().__init__()
            self.dropout, self.hidden, self.modes = nn.Dropout(), [nn.Sequential(nn.BatchNorm1d(2))], set()

        def train(self, mode=True):
            return self

        def forward(self, x):
            self.modes |= {self.dropout.training, self.hidden[0][0].training}
            return x

    model = Stubborn()
    certify(model, at_margins([1]), 1.0, n=100)
    assert model.modes == {False}
    assert model.hidden[0][0].training


def test_batch_norm_without_running_statistics_is_refused():
    with pytest.raises(SetupError, match="track_running_stats"):
        certify(nn.BatchNorm1d(2, track_running_stats=False), at_margins([1]), 1.0)


def test_noise_is_added_before_the_models_normalisation():
    """Noise added after dividing by 0.1 would certify ten times the margin."""
    model = nn.Sequential(Function(lambda x: x / 0.1), HalfPlane())
    (row,) = rows(certify(model, at_margins([0.3]), 0.5, n=20_000))
    assert 0.27 < row["radius"] < 0.3


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_noise_is_drawn_and_added_in_full_precision(precision):
    data, exact, coarse = at_margins([0.3], torch.float32), *(Recorder(HalfPlane(torch.float32)) for _ in range(2))
    certify(exact, data, 0.5, n=500)
    certify(coarse, data, 0.5, n=500, trainer=L.Trainer(accelerator="cpu", precision=precision, logger=False))
    assert coarse.counted[-1].dtype == (torch.bfloat16 if precision == "bf16-true" else torch.float32)
    assert torch.equal(coarse.counted[-1], exact.counted[-1].to(coarse.counted[-1].dtype))
    reduced = [batch for batch in coarse.counted if batch.dtype == coarse.counted[-1].dtype]
    assert all(any(torch.equal(batch, own.to(batch.dtype)) for batch in reduced) for own in exact.counted)


def test_half_precision_examples_get_full_precision_noise():
    model = Recorder(Function(lambda x: x))
    certify(model, [(torch.zeros(2, dtype=torch.bfloat16), 0)], 1.0, n=10_000)
    assert len(model.seen().unique()) > 20_000


@pytest.mark.parametrize("column", [0, 2])
def test_one_nan_logit_is_an_error_and_no_vote(column):
    def forward(x):
        logits = torch.tensor([5.0, 0.0, 0.0]).repeat(len(x), 1)
        logits[x[:, 0] > 3.3, column] = torch.nan
        return logits

    with pytest.raises(SetupError, match=r"example 0.*NaN logits for \d noisy"):
        certify(Function(forward), at_margins([0]), 1.0, n=10_000)
    with pytest.raises(SetupError, match="NaN logits"):
        SmoothedClassifier(Function(forward), 1.0).predict(torch.tensor([4.0, 0.0]))


def test_written_radii_are_never_rounded_up():
    found = certify(HalfPlane(), at_margins([50.0]), 0.37, n=777, out="run.tsv")
    exact = 0.37 * stats.norm.ppf(0.001 ** (1 / 777))
    assert exact - 1e-9 < rows(Certificates.read("run.tsv"))[0]["radius"] == rows(found)[0]["radius"] <= exact


def test_a_model_that_edits_its_input_spoils_neither_the_data_nor_other_copies():
    data = at_margins([0.3])
    found = certify(Function(lambda x: HalfPlane()(x.mul_(100))), data, 0.5, n=500, batch_size=30)
    assert rows(found) == rows(certify(HalfPlane(), at_margins([0.3]), 0.5, n=500))
    assert torch.equal(data[0][0], at_margins([0.3])[0][0])
