"""Nothing of the user's changes."""

import random
import subprocess
import sys

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchmetrics.classification import MulticlassAccuracy

from lightning_dfdl import RuleAugmentDataModule, audit
from tests.training.test_two_ranks import RANDOM
from tests.training.world import RULES, Net, Plain, Validated, assert_same, loader, plugin, rows, trainer


def draws():
    return torch.rand(()).item(), np.random.rand(), random.random()


class Jittered(Dataset):
    classes = ("a", "b", "c")

    def __init__(self):
        self.x, self.y = rows()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row] + 0.01 * sum(draws()), self.y[row]


class Busy(Plain):
    """Does before its forward pass all that a replay could repeat."""

    def __init__(self, lr):
        super().__init__(Net(noisy=True), lambda net: torch.optim.SGD(net.parameters(), lr=lr))
        self.accuracy, self.steps = MulticlassAccuracy(3, average="micro"), 0
        self.register_buffer("seen", torch.zeros(()))

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] + 0.01 * sum(draws()), batch[1]]

    def step(self, batch, stage):
        self.steps += 1
        self.seen += batch[0].sum()
        self.log(f"{stage}_input", batch[0].mean() + sum(draws()), on_epoch=True)
        self.accuracy(batch[0][:, :3], batch[1])
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log(f"{stage}_loss", loss, on_epoch=True)
        return loss

    def training_step(self, batch, batch_idx):
        return self.step(batch, "train")

    def validation_step(self, batch, batch_idx):
        return self.step(batch, "val")


class Witness(L.Callback):
    def __init__(self):
        self.saw = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.saw.append((outputs, batch, draws()))

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.saw.append((outputs, batch, draws()))

    def on_train_epoch_end(self, trainer, module):
        self.saw.append([next(iter(trainer.train_dataloader)), next(iter(trainer.val_dataloaders))])
        self.saw.append([trainer.train_dataloader.dataset[0], len(trainer.train_dataloader.dataset.classes)])


def observe(lr, alpha=None, workers=0, **callback):
    module, witness = Busy(lr), Witness()
    L.seed_everything(3, verbose=False)
    train, val = (
        DataLoader(Jittered(), batch_size=8, shuffle=shuffle, num_workers=workers) for shuffle in (True, False)
    )
    run = trainer(
        witness, *([] if alpha is None else [plugin(RANDOM, alpha=alpha, **callback)]), accumulate_grad_batches=2
    )
    if alpha is None:
        run.fit(module, train, val)
    else:
        run.fit(module, datamodule=RuleAugmentDataModule(train, RANDOM, val=val))
    logged = dict(run.callback_metrics)
    ours = {name: logged.pop(name) for name in list(logged) if name.startswith("dfdl/")}
    return [module.state_dict(), module.steps, module.accuracy.compute(), logged, witness.saw, draws()], ours


@pytest.mark.parametrize("workers", [0, 1])
def test_alpha_zero_is_bit_identical_to_no_plugin(workers):
    seen, ours = observe(0.1, alpha=0, workers=workers)
    torch.testing.assert_close(seen, observe(0.1, workers=workers)[0], rtol=0, atol=0)
    assert {name.split("/")[1] for name in ours} == {"val_adherence", "val_counterfactual_adherence"}


@pytest.mark.parametrize(
    "callback", [{}, {"forward": lambda module, batch: module(batch[0])}], ids=["replay", "forward"]
)
def test_only_the_gradient_differs(callback):
    """With a learning rate of 0, all that the user can see must be what they saw without the plugin."""
    seen, ours = observe(0.0, alpha=0.5, **callback)
    torch.testing.assert_close(seen, observe(0.0)[0], rtol=0, atol=0)
    assert {"dfdl/task_loss", "dfdl/concept_loss", "dfdl/head_loss", "dfdl/output_loss"} < set(ours)


def patches(run, module):
    owners = [run.strategy, run.precision_plugin, run.fit_loop.epoch_loop.automatic_optimization, *module.modules()]
    functions = [
        name for owner in owners for name, value in vars(owner).items() if callable(value) and name != "_trainer"
    ]
    hooks = [len(part._forward_hooks) for part in module.modules()]
    return sorted(functions), hooks, [len(o._optimizer_step_post_hooks) for o in run.optimizers]


@pytest.mark.parametrize("fails_at", [None, 1, 2, 4, 6], ids=lambda call: f"forward call {call}")
def test_no_patch_or_hook_remains(fails_at):
    class Failing(Validated):
        def forward(self, x):
            calls.append(1)
            if len(calls) == fails_at:
                raise KeyError("the user's own")
            return self.net(x)

    calls, module, run = [], Failing(Net(noisy=True)), trainer(plugin(), num_sanity_val_steps=1)
    buffers = list(module.buffers())
    data = RuleAugmentDataModule(loader(), RULES, val=loader())
    if fails_at:
        with pytest.raises(KeyError, match="the user's own"):
            run.fit(module, datamodule=data)
    else:
        run.fit(module, datamodule=data)
    plain, plain_run = Validated(Net(noisy=True)), trainer()
    plain_run.fit(plain, loader(), loader())
    assert patches(run, module) == patches(plain_run, plain)
    assert all(now is before for now, before in zip(module.buffers(), buffers, strict=True))


def test_a_test_gains_adherence_and_nothing_else():
    class Data(L.LightningDataModule):
        held = loader()

        def train_dataloader(self):
            return loader()

        def test_dataloader(self):
            return self.held

        predict_dataloader = test_dataloader

    class Tested(Plain):
        def test_step(self, batch, batch_idx):
            self.log("test_loss", self.training_step(batch, batch_idx))

    data = RuleAugmentDataModule(Data(), RULES)
    assert data.test_dataloader() is data.predict_dataloader() is Data.held
    [ours], [plain] = trainer(plugin()).test(Tested(), datamodule=data), trainer().test(Tested(), Data.held)
    assert {name: value for name, value in ours.items() if not name.startswith("dfdl/")} == plain
    assert ours["dfdl/test_adherence"] == pytest.approx(audit(Tested(), Data.held, RULES).adherence)


def test_a_module_keeps_its_own_loaders():
    class Owner(Validated):
        def train_dataloader(self):
            return loader()

        def val_dataloader(self):
            return loader(seed=1)

    results = []
    for wrapped in (lambda module: module, lambda module: loader()):
        module, run = Owner(), trainer(plugin())
        run.fit(module, datamodule=RuleAugmentDataModule(wrapped(module), RULES))
        assert {"val_loss", "dfdl/val_adherence"} < set(run.callback_metrics)
        results.append(module)
    assert_same(*results, 0)


def test_importing_the_plugin_keeps_the_users_log_level():
    script = (
        "import logging, lightning as L\n"
        "logging.getLogger('lightning.pytorch').setLevel(logging.ERROR)\n"
        "from lightning_dfdl import *\n"
        "L.Trainer(accelerator='cpu')"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "GPU available" not in result.stderr


def test_no_step_after_the_first_reads_a_value_back_from_the_model():
    """On a GPU each such read would wait for the device. Here they are found by following the model's tensors."""
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    module, reads = Plain(Net(noisy=True)), []
    tainted = {parameter.data_ptr(): parameter for parameter in module.parameters()}

    class Follow(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if any(torch.is_tensor(arg) and arg.data_ptr() in tainted for arg in tree_leaves(args)):
                tainted.update({out.data_ptr(): out for out in tree_leaves(result) if torch.is_tensor(out)})
                if any(name in str(function) for name in ("_local_scalar_dense", "nonzero", "is_nonzero", "allclose")):
                    reads.append(module.global_step)
            return result

    with Follow():
        trainer(plugin(), gradient_clip_val=1.0).fit(module, datamodule=RuleAugmentDataModule(loader(), RULES))
        assert not any(reads)
        module(rows()[0]).sum().item()
    assert reads[-1] == 6, "the probe does see a read"


def test_a_compiled_module_collects_each_batch_once():
    class Collects(Validated):
        def validation_step(self, batch, batch_idx):
            self.outputs.append(self(batch[0]))
            self.by_name["labels"].append(batch[1])

    module = Collects()
    module.outputs, module.by_name = [], {"labels": []}
    torch.compiler.reset()
    data = RuleAugmentDataModule(loader(), RULES, val=loader())
    trainer(plugin()).validate(torch.compile(module, backend="eager"), datamodule=data, verbose=False)
    assert len(module.outputs) == len(module.by_name["labels"]) == 3
