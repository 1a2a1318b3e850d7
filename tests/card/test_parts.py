import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from lightning_dfdl.card import fit_pipeline
from lightning_dfdl.card.parts import PartsNetwork, find_parts
from tests.devices.stand_in import on_stand_in

TABLE = pd.DataFrame({"left": [0, 0, 1, 1], "right": [0, 1, 0, 1]}, list("abcd"))
BRIEF = {"trainer_kwargs": {"enable_progress_bar": False}, "epochs": 2, "copies": 2}


def planted(part, rows=600):
    """The features of a part share a random factor. The class moves all features together, which ties none."""
    torch.manual_seed(0)
    y = torch.arange(rows) % 4
    return torch.randn(rows, int(part.max()) + 1)[:, part] + 0.5 * torch.randn(rows, len(part)) + 3 * y[:, None], y


def found(x, y):
    return sorted(features.tolist() for features in find_parts([(x, y)], 0.5).features)


@pytest.mark.parametrize("sizes", [(5, 9), (6, 6, 6), (4, 7, 5, 8, 6)])
def test_planted_parts_are_found_wherever_their_features_lie(sizes):
    part = torch.tensor(np.random.default_rng(0).permutation(np.repeat(range(len(sizes)), sizes)))
    assert found(*planted(part)) == sorted((part == one).nonzero()[:, 0].tolist() for one in range(len(sizes)))


def test_a_blank_border_goes_with_its_slice_of_the_image():
    x, y = planted((torch.arange(12) // 4).repeat(5))
    (images := x.view(-1, 1, 5, 12))[:, :, 0] = 0
    assert found(images, y) == [one.flatten().tolist() for one in torch.arange(60).view(5, 12).split(4, dim=1)]


def test_inputs_that_are_large_or_fixed_by_their_class_have_no_parts():
    y = torch.arange(8) % 4
    assert find_parts([(torch.randn(8, 3, 40, 40), y)], 0.5) is None
    assert find_parts([(torch.randn(4, 9)[y], y)], 0.5) is None


@pytest.mark.parametrize(("sizes", "readers"), [((6, 6, 6), 1), ((5, 9), 2)])
def test_each_part_adds_its_own_evidence(sizes, readers):
    x, y = planted(part := torch.tensor(np.repeat(range(len(sizes)), sizes)))
    network, (a, b) = PartsNetwork(find_parts([(x, y)], 0.5), 3), x[:20].split(10)
    swapped = network(a.where(part == 0, b)) + network(b.where(part == 0, a))
    torch.testing.assert_close(swapped, network(a) + network(b))
    assert len(set(network.readers)) == readers


def halves(rows):
    """Each half of the input shows one attribute, by a sign that is drawn afresh for each example."""
    torch.manual_seed(rows)
    y = torch.arange(rows) % 4
    shown = torch.tensor(TABLE.to_numpy().tolist())[y] * torch.randn(rows, 2).sign()
    return TensorDataset((2 * shown + 0.1 * torch.randn(rows, 2)).repeat_interleave(4, dim=1), y)


class Magnitudes(nn.Sequential):
    def forward(self, x):
        return super().forward(x.abs() - 1)


@pytest.mark.filterwarnings("ignore:CARD gains little")
def test_the_default_keeps_whichever_network_does_better(monkeypatch):
    """No linear copy can read these attributes. One that takes magnitudes can, and a mute rival cannot."""
    pipeline = fit_pipeline(nn.Linear(8, 4), TABLE, halves(2048), halves(120), 0.3, **BRIEF)
    assert isinstance(pipeline.predictors[1].network, PartsNetwork) and pipeline.diagnosis.accuracy > 0.95
    exported, x = torch.export.export(pipeline, (halves(4).tensors[0],)).module(), halves(4).tensors[0] + 1
    torch.testing.assert_close(exported(x), pipeline(x))
    monkeypatch.setattr(PartsNetwork, "forward", lambda self, x: self.head.bias.expand(len(x), -1))
    pipeline = fit_pipeline(Magnitudes(nn.Linear(8, 4)), TABLE, halves(2048), halves(120), 0.3, lr=0.1, **BRIEF)
    assert isinstance(pipeline.predictors[1].network, Magnitudes) and pipeline.diagnosis.accuracy > 0.95


@on_stand_in
def test_on_a_device(device, monkeypatch):
    monkeypatch.setattr("lightning_dfdl.card.fitting._STEPS", 10)
    pipeline = fit_pipeline(nn.Linear(8, 4).to(device), TABLE, halves(1024), halves(24), 0.3, **BRIEF)
    assert isinstance(pipeline.predictors[1].network, PartsNetwork)
    assert {tensor.device for tensor in (*pipeline.parameters(), *pipeline.buffers())} == {device}


def fitted_on_this_rank():
    train, val = halves(2048), halves(24)
    torch.manual_seed(torch.distributed.get_rank())
    train.tensors[0].add_(0.01 * torch.randn(2048, 8))  # as a random transform would
    options = BRIEF | {"trainer_kwargs": {"accelerator": "cpu", "devices": 2, "enable_progress_bar": False}}
    network = fit_pipeline(nn.Linear(8, 4), TABLE, train, val, 0.3, **options).predictors[1].network
    return type(network).__name__, [values.tolist() for values in network.state_dict().values()]


def test_two_ranks_keep_the_same_network(two_ranks):
    first, second = two_ranks(fitted_on_this_rank)
    assert first == second and first[0] == "PartsNetwork"
