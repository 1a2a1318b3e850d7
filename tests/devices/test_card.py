import copy

import lightning.pytorch as L
import numpy as np
import pytest
import pytorch_lightning as PL
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_dfdl import certify
from lightning_dfdl.card import SWEEN, CARDPipeline, CARDReasoner, ConfidenceModel, Predictor, PseudoDataModule
from tests.card.strategies import EXAMPLE
from tests.devices.stand_in import on_stand_in
from tests.training.world import QUIET

pytestmark = pytest.mark.filterwarnings("ignore:.*no `val_dataloader`")


def reads_its_device(package, outputs):
    class Network(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, outputs)

        def forward(self, x):
            return self.layer(x + torch.zeros(3, device=self.device, dtype=self.dtype))

    return Network()


@on_stand_in
def test_a_reasoner_learns_and_explains_what_it_does_on_the_cpu(device):
    s = np.random.default_rng(0).random((4, 6))
    for clauses, relax in [(EXAMPLE.replace(cost="log", conjunction="lukasiewicz"), None), (EXAMPLE, "logic")]:
        there, here = CARDReasoner(clauses, relax=relax), CARDReasoner(clauses, relax=relax)
        for reasoner, accelerator in ((there, "gpu"), (here, "cpu")):
            data = PseudoDataModule(clauses, rows_per_class=40, batch_size=40)
            PL.Trainer(max_epochs=1, accelerator=accelerator, **QUIET).fit(reasoner, data)
        assert there.log_gain.abs().max() > 0.01
        torch.testing.assert_close(there.to(device).penalties(s).cpu(), here.penalties(s))
        assert there.explain(s[0]).margin == pytest.approx(here.explain(s[0]).margin, abs=1e-5)


@on_stand_in
def test_a_pipeline_runs_where_it_is_put_and_its_parts_know_where_that_is(device):
    predictors = [
        Predictor(reads_its_device(L, 2), EXAMPLE.predicates[:2], "softmax"),
        Predictor(reads_its_device(PL, 4), EXAMPLE.predicates[:1:-1], "sigmoid"),
    ]
    here, x = CARDPipeline(predictors, CARDReasoner(EXAMPLE)), torch.randn(8, 3)
    there = copy.deepcopy(here).to(device)
    assert {part.device for part in there.modules() if hasattr(part, "log")} == {device}
    torch.testing.assert_close(there(x.to(device)).cpu(), here(x))
    batches = [(x.to(device), torch.arange(8, device=device) % 2), (x.double().numpy(), [0, 1] * 4)]
    s, y = there.noisy_confidences(batches, 0.5, EXAMPLE.predicates).tensors
    ConfidenceModel.fit(EXAMPLE.predicates, s.to(device), y[:, None].expand(-1, 6).to(device))
    assert len(certify(there, [(x[0], 0)], 0.01, n=200, progress=False)) == 1
    assert there.cpu().half()(x.half()).device.type == "cpu"


@pytest.mark.parametrize("package", [L, PL])
@on_stand_in
def test_sween_fits_members_of_both_packages(device, package):
    ensemble = SWEEN([reads_its_device(L, 2), reads_its_device(PL, 2)])
    package.Trainer(max_epochs=1, **QUIET).fit(ensemble, DataLoader([(x, 0) for x in torch.randn(8, 3)], 4))
    assert ensemble.weights.std() > 0
    assert {ensemble.device.type, *(member.device.type for member in ensemble.members)} == {"cpu"}
    assert ensemble(torch.randn(2, 3)).shape == (2, 2)
