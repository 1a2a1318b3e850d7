import lightning as L
import pytest
import pytorch_lightning
import torch
from torch.utils.data import DataLoader

from lightning_dfdl import DomainFaithfulCallback, Rule, RuleAugmentDataModule, RuleSet
from lightning_dfdl.errors import SetupError
from lightning_dfdl.smoothing import GaussianNoiseCallback
from tests.training.world import QUIET


def fit(callback, batches, package=L, pick=lambda batch: batch[0], devices=1):
    """Return what the training steps and the validation steps saw."""
    seen = {"train": [], "val": []}

    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            seen["train"].append(pick(batch).clone())
            return (self.scale * pick(batch)).sum()

        def validation_step(self, batch):
            seen["val"].append(pick(batch).clone())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    loader = DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)
    package.Trainer(
        max_epochs=2, callbacks=[callback], accelerator="cpu", devices=devices, num_sanity_val_steps=0, **QUIET
    ).fit(Model(), loader, loader)
    return torch.stack(seen["train"]), torch.stack(seen["val"])


@pytest.mark.parametrize("package", [L, pytorch_lightning])
def test_every_step_gets_fresh_noise_and_the_data_stays_clean(package):
    x = torch.full((2, 5000), 3.0)
    train, val = fit(GaussianNoiseCallback(0.5), [(x[0], 0), (x[1], 1)], package)
    assert train.mean(dim=1).tolist() == pytest.approx([3.0] * 4, abs=0.03)
    assert train.std(dim=1).tolist() == pytest.approx([0.5] * 4, abs=0.02)
    assert (torch.corrcoef(train) - torch.eye(4)).abs().max() < 0.06
    assert (x == 3).all()
    assert (val == 3).all()


def test_validation_noise_is_the_same_in_each_epoch():
    train, val = fit(GaussianNoiseCallback(0.5, validation=True, seed=1), [(torch.zeros(5000), 0)])
    assert val[0].std() == pytest.approx(0.5, abs=0.02)
    assert torch.equal(val[0], val[1])
    assert not torch.equal(val[0], train[0])


def test_inputs_are_picked_by_key_or_function_or_are_the_batch():
    x = torch.zeros(50)
    by_key, _ = fit(GaussianNoiseCallback(1, inputs="image", seed=0), [{"image": x}], pick=lambda b: b["image"])
    by_call, _ = fit(GaussianNoiseCallback(1, inputs=lambda b: b[1][0], seed=0), [(0, [x])], pick=lambda b: b[1][0])
    bare, _ = fit(GaussianNoiseCallback(1, seed=0), [x], pick=lambda batch: batch)
    assert by_key.std() > 0.5
    assert by_key.tolist() == by_call.tolist() == bare.tolist()


def noise_of_this_rank():
    torch.manual_seed(0)
    return fit(GaussianNoiseCallback(1.0), [(torch.zeros(2000), 0)] * 2, devices=2)[0]


def test_ranks_with_one_seed_draw_their_own_noise(two_ranks):
    assert (torch.corrcoef(torch.cat(two_ranks(noise_of_this_rank))) - torch.eye(4)).abs().max() < 0.1


@pytest.mark.parametrize(
    ("batch", "message"), [({"image": torch.zeros(2)}, "finds nothing"), ((torch.zeros(2).long(), 0), "floating-point")]
)
def test_unfit_batches_get_a_clear_error(batch, message):
    with pytest.raises(SetupError, match=message):
        fit(GaussianNoiseCallback(1.0), [batch])


@pytest.mark.parametrize("noise_first", [True, False])
def test_counterfactuals_get_noise_of_their_own(noise_first):
    seen, zeros = [], torch.zeros(64, 50)

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.last = torch.nn.Linear(50, 2)
            self.last.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].clone()))

        def training_step(self, batch):
            return self.last(batch[0]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.0)

    rules = RuleSet([Rule("any", lambda x: True, "a", lambda x, rng: x + 100)], ["a", "b"])
    callbacks = [GaussianNoiseCallback(2.0), DomainFaithfulCallback(rules)][:: 1 if noise_first else -1]
    data = RuleAugmentDataModule(DataLoader([(x, 0) for x in zeros], batch_size=64), rules)
    L.Trainer(max_epochs=1, callbacks=callbacks, accelerator="cpu", logger=False).fit(Model(), datamodule=data)
    real, made = seen[0], seen[-1] - 100  # the runs between them check that rows keep their places
    assert [float(x.std()) for x in (real, made, real - made)] == pytest.approx([2, 2, 8**0.5], rel=0.05)
    assert not zeros.any()
