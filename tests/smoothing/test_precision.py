"""In another precision a model is another classifier, so certificates and deployment have to name the same one."""

from contextlib import nullcontext

import lightning as L
import pytest
import torch
from torch import nn

from lightning_dfdl.errors import DFDLWarning, SetupError
from lightning_dfdl.smoothing import Certificates, SmoothedClassifier, certify
from tests.smoothing.models import rows

FAR, NEAR = torch.tensor([1100.0]), torch.tensor([1001.0])


def step_at_1000():
    """bfloat16 has nothing between 1000 and 1004, so there it takes ``NEAR`` for class 0."""
    model = nn.Linear(1, 2)
    model.weight.data, model.bias.data = torch.tensor([[0.0], [1.0]]), torch.tensor([0.001, -1000.0])
    return model


def run(model, x, how):
    trainer = None if how in (None, "autocast") else L.Trainer(accelerator="cpu", precision=how, logger=False)
    with torch.autocast("cpu") if how == "autocast" else nullcontext():
        return certify(model, [(x, 1)], 0.25, n=200, trainer=trainer, out="run.tsv")


@pytest.mark.parametrize(
    ("how", "name", "near"),
    [
        (None, "32-true", 1),
        ("64-true", "64-true", 1),
        ("autocast", "bf16-mixed", 0),
        ("bf16-mixed", "bf16-mixed", 0),
        ("bf16-true", "bf16-true", 0),
    ],
)
@pytest.mark.filterwarnings("error::lightning_dfdl.errors.DFDLWarning")
def test_the_file_names_the_precision_and_the_classifier_is_deployed_in_it(how, name, near):
    model = step_at_1000()
    weight = model.weight
    run(model, FAR, how)
    stored = Certificates.read("run.tsv")
    deployed = SmoothedClassifier.from_certificates(model, stored)
    assert (stored.precision, deployed.predict(NEAR)) == (name, near)
    with torch.autocast("cpu"):
        assert deployed.predict(NEAR) == near
    assert model.weight is weight
    assert torch.equal(model.bias, step_at_1000().bias)


def test_a_classifier_in_another_precision_says_so():
    run(model := step_at_1000(), FAR, "autocast")
    with pytest.warns(DFDLWarning, match="certified in the precision bf16-mixed, and now runs in 32-true"):
        SmoothedClassifier(model, 0.25).predict(FAR)


def test_a_file_does_not_resume_under_an_autocast_that_it_did_not_have():
    run(step_at_1000(), FAR, None)
    with pytest.raises(SetupError, match=r"precision=32-true \(now bf16-mixed\)"):
        run(step_at_1000(), FAR, "autocast")


@pytest.mark.parametrize("how", ["autocast", "bf16-mixed", "bf16-true"])
def test_a_class_that_only_rounding_gives_is_not_certified(how):
    with pytest.warns(DFDLWarning, match="reduced precision"):
        assert rows(run(step_at_1000(), NEAR, how))[0]["status"] == "abstained"


def test_certificates_of_other_weights_deploy_nothing():
    certificates, other = run(step_at_1000(), FAR, None), step_at_1000()
    other.bias.data += 1
    with pytest.raises(SetupError, match="other weights"):
        SmoothedClassifier.from_certificates(other, certificates)


def test_training_goes_on_inside_the_same_autocast():
    model = step_at_1000()
    with torch.autocast("cpu"):
        certify(model, [(FAR, 1)], 0.25, n=100)
        model(FAR[None]).sum().backward()
    assert model.weight.grad is not None
