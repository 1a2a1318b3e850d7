import copy
import io

import pytest
import torch
from torch import nn

from lightning_dfdl.errors import DataError, SetupError
from lightning_dfdl.smoothing import SmoothedClassifier, certify
from tests.smoothing.models import Function, HalfPlane, Recorder, at_margins

DATA = at_margins([1.0, -0.4, 0.0])
BATCH = torch.stack([x for x, _ in DATA])


def test_it_is_a_module_that_predicts_a_batch():
    smoothed = SmoothedClassifier(HalfPlane(), 0.5)
    assert smoothed(BATCH, seed=0).tolist() == [1, 0, -1]
    assert list(smoothed.state_dict()) == ["model.w"]
    assert smoothed(BATCH[:0]).shape == (0,)
    torch.save(smoothed, file := io.BytesIO())
    for other in (copy.deepcopy(smoothed).float(), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert other(BATCH[:2]).tolist() == [1, 0]


@pytest.mark.parametrize("options", [{}, {"bound": "runner-up", "tolerance": 0.02}, {"radii": [0.25]}])
def test_a_batch_is_certified_as_a_data_set_is(options):
    predictions, radii = SmoothedClassifier(HalfPlane(), 0.5).certify(BATCH, n=3000, seed=4, **options)
    frame = certify(HalfPlane(), BATCH, 0.5, n=3000, seed=4, **options).to_frame()
    assert predictions.tolist() == frame["predict"].tolist()
    assert all(exact - 1e-6 <= found <= exact for found, exact in zip(radii.tolist(), frame["radius"], strict=True))


def test_equal_examples_of_a_batch_get_noise_of_their_own():
    model = Recorder()
    SmoothedClassifier(model, 0.5)(BATCH[[0, 0]], n=100, seed=0)
    assert len(model.seen().unique(dim=0)) == 200


def test_a_dict_of_logits_gives_dicts():
    smoothed = SmoothedClassifier(Function(lambda x: {"a": x, "b": -x}), 0.1)
    batch = torch.tensor([[3.0, 0.0]])
    assert {name: found.tolist() for name, found in smoothed(batch).items()} == {"a": [0], "b": [1]}
    assert smoothed.certify(batch, n=100)["b"].predictions.tolist() == [1]


@pytest.mark.parametrize(("failure_prob", "least"), [(0.001, 11), (0.25, 3), (0.01, 8)])
def test_an_n_that_can_never_decide_is_refused_and_the_next_decides(failure_prob, least):
    smoothed, x = SmoothedClassifier(HalfPlane(), 0.01), BATCH[0]
    with pytest.raises(SetupError, match=f"needs n={least} or more"):
        smoothed.predict(x, n=least - 1, failure_prob=failure_prob)
    assert smoothed.predict(x, n=least, failure_prob=failure_prob) == 1


def test_bad_input_gets_a_clear_error():
    with pytest.raises(SetupError, match="Name the noise"):
        SmoothedClassifier(nn.Identity())
    with pytest.raises(SetupError, match="Did you mean 'bf16-mixed'"):
        SmoothedClassifier(nn.Identity(), 1.0, precision="bf16-mix")
    with pytest.raises(DataError, match="no batch"):
        SmoothedClassifier(nn.Identity(), 1.0)({"x": BATCH})
