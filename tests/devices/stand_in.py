"""Tests on a stand-in accelerator, for machines that have no GPU.

    @on_stand_in
    def test_something(device):
        model = Net().to(device)

The test runs twice, with float64 and without. Each run is a forked process, in which the stand-in is the machine's one
GPU: a Trainer of either package takes it unless it asks for ``accelerator="cpu"``. Other fixtures and
``parametrize`` work as usual.
"""

import functools
import multiprocessing
import traceback

import lightning.pytorch as L
import pytest
import pytorch_lightning as PL
import torch
import torch._dynamo  # optimisers import it, which would take seconds in each forked process
from torch.utils import backend_registration

from tests.devices import backend

_MOST_SECONDS = 300

# Autograd counts the devices at a process's first backward pass. After torch.compile it finds a fake GPU, and then
# refuses to run in any forked process.
if not torch.cuda.is_available():
    torch.ones((), requires_grad=True).backward()


def _make_it_the_gpu(package, device):
    class StandIn(package.accelerators.CPUAccelerator):
        def setup_device(self, device):
            pass

    construct = package.Trainer.__init__

    @functools.wraps(construct)
    def with_stand_in(trainer, *, accelerator="auto", strategy="auto", devices="auto", **options):
        if accelerator in ("auto", "gpu", backend.NAME) and strategy == "auto":
            accelerator, devices = "auto", 1
            strategy = package.strategies.SingleDeviceStrategy(device, accelerator=StandIn())
        construct(trainer, accelerator=accelerator, strategy=strategy, devices=devices, **options)
        if isinstance(trainer.precision_plugin, package.plugins.MixedPrecision):
            trainer.precision_plugin.device = trainer.strategy.root_device.type

    package.Trainer.__init__ = with_stand_in


def _run(test, float64, arguments, pipe):
    try:
        device = backend.install(float64=float64)
        for package in (L, PL):
            _make_it_the_gpu(package, device)
        test(device=device, **arguments)
    except BaseException:
        pipe.send(traceback.format_exc())
    else:
        pipe.send(None)


def on_stand_in(test):
    """Run a test that takes ``device``, with and without float64."""

    @pytest.mark.parametrize("device", ["float64", "no float64"])
    @functools.wraps(test)
    def forked(device, **arguments):
        if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend") or torch.cuda.is_available():
            pytest.skip("the stand-in needs a torch with backends in Python, and no real accelerator beside it")
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        process = context.Process(target=_run, args=(test, device == "float64", arguments, theirs))
        process.start()
        theirs.close()
        try:
            failure = ours.recv() if ours.poll(_MOST_SECONDS) else "The test did not end."
        except EOFError:
            failure = "The test's process died."
        finally:
            process.kill()
            process.join()
        if failure is not None:
            pytest.fail(failure, pytrace=False)

    return forked
