"""These skip without CUDA."""

import os
import subprocess
import sys
from pathlib import Path

import lightning.pytorch as L
import pytest
import torch

from lightning_dfdl import RuleAugmentDataModule
from tests.training.world import RULES, Net, Plain, assert_same, by_hand, fit, loader, plugin, trainer

pytestmark = pytest.mark.gpu


def test_cuda_with_pinned_memory():
    module = Plain()
    fit(module, loader(pin_memory=True, num_workers=2), accelerator="cuda", devices=1)
    assert_same(module.net, by_hand(Net().cuda())[0], 1e-5)


def test_16_mixed():
    module = Plain()
    fit(module, accelerator="cuda", devices=1, precision="16-mixed")
    assert_same(module.net, by_hand(Net().cuda(), autocast=torch.half, scaler=torch.amp.GradScaler("cuda"))[0], 1e-3)


def test_no_step_after_the_first_waits_for_the_device():
    class Strict(L.Callback):
        def on_train_batch_start(self, trainer, *args):
            torch.cuda.set_sync_debug_mode("error" if trainer.global_step else "default")

        def on_train_batch_end(self, *args):
            torch.cuda.set_sync_debug_mode("default")

    run = trainer(Strict(), plugin(), accelerator="cuda", devices=1)
    try:
        run.fit(Plain(Net(noisy=True)), datamodule=RuleAugmentDataModule(loader(pin_memory=True), RULES))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert run.global_step == 6


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_nccl():
    script = (
        "from tests.training.world import *\n"
        "module = Plain(); fit(module, loader(batch_size=4), accelerator='cuda', devices=2, strategy='ddp_spawn')\n"
        "assert_same(module.net, by_hand(data=shuffled())[0], 1e-5)"
    )
    subprocess.run(
        [sys.executable, "-c", script], env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}, check=True
    )
