"""fused=True gives the weights of two passes, in one pass where that is exact and in two elsewhere."""

import pytest
import torch
from torch.nn import functional as F

from tests.training.world import Net, Plain, assert_same, fit


class Counting(Net):
    def forward(self, x):
        SIZES.append(len(x))
        return super().forward(x)


class Keyed(Plain):
    def forward(self, *, x, scale):
        return {"logits": self.net(x) * scale, "hidden": x, "past": None}

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(x=batch[0], scale=2.0)["logits"], batch[1])


class Direct(Plain):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.forward(batch[0]), batch[1])


class OwnLoss(Plain):
    def forward(self, x, y):
        return {"logits": (logits := self.net(x)), "loss": F.cross_entropy(logits, y)}

    def training_step(self, batch, batch_idx):
        return self(*batch)["loss"]


class Remembers(Plain):
    def forward(self, x):
        self.latest = self.net(x)
        return self.latest

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + self.latest.square().mean()


class Centres(Plain):
    def forward(self, x):
        return (logits := self.net(x)) - logits.mean(dim=0)


SIZES = []


@pytest.mark.filterwarnings("ignore::lightning_dfdl.DFDLWarning")
@pytest.mark.parametrize(
    ("module", "noisy", "last"),
    [
        (Plain, False, 16),
        (Keyed, False, 16),
        (Direct, False, 16),
        (Plain, True, 8),
        (OwnLoss, False, 8),
        (Remembers, False, 8),
        (Centres, False, 8),
    ],
)
def test_the_weights_are_those_of_two_passes(module, noisy, last):
    found = []
    for fused in (False, True):
        torch.manual_seed(0)
        found.append(trained := module(Counting(noisy)))
        found.append(fit(trained, callback={"fused": fused}).head)
    assert SIZES[-1] == last
    assert_same(found[0], found[2])
    assert_same(found[1], found[3])
