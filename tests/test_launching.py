import os
import signal
import time
from pathlib import Path

import lightning as L
import pytest
import pytorch_lightning
import torch
import torch.distributed as dist

from lightning_dfdl import _waiting
from lightning_dfdl._launching import cluster_trainer, launched_processes, plain_trainer, requeuing
from lightning_dfdl._waiting import WaitingRoom
from lightning_dfdl.errors import SetupError
from lightning_dfdl.smoothing.launching import _group_device
from tests.training.world import QUIET

ONE_EPOCH = QUIET | {"accelerator": "cpu", "max_epochs": 1}
JOB = {"SLURM_JOB_NAME": "job", "SLURM_JOB_ID": "1234", "SLURM_NTASKS": "6", "SLURM_NNODES": "3"}


def enter_slurm(monkeypatch, **variables):
    """One task that srun started, with a scontrol that notes its arguments in ``requeued``."""
    Path("bin").mkdir()
    Path("bin/scontrol").write_text(f'#!/bin/sh\necho "$@" >> {Path("requeued").resolve()}\n')
    Path("bin/scontrol").chmod(0o755)
    task = dict.fromkeys(["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_STEP_ID"], "0")
    path = f"{Path('bin').resolve()}:{os.environ['PATH']}"
    for name, value in {**JOB, **task, "SLURM_NTASKS": "1", "SLURM_NNODES": "1", "PATH": path, **variables}.items():
        if value is not None:
            monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        ({"LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}, None),
        ({"LOCAL_RANK": "1", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}, {"devices": 4, "num_nodes": 2}),
        ({**JOB, "SLURM_STEP_ID": "0"}, {"devices": 2, "num_nodes": 3}),
        ({**JOB, "SLURM_STEP_ID": "0", "SLURM_JOB_NAME": "interactive"}, None),
        (JOB, None),
        ({**JOB, "SLURM_STEP_ID": "4294967291"}, None),
        ({**JOB, "LOCAL_RANK": "1", "WORLD_SIZE": "2"}, {"devices": 2, "num_nodes": 1}),
    ],
)
def test_a_launchers_processes_are_found(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert launched_processes() == expected


def with_gpus(monkeypatch, count):
    for package in ("fabric", "pytorch"):
        monkeypatch.setattr(f"lightning.{package}.accelerators.cuda.num_cuda_devices", lambda: count)


@pytest.mark.parametrize(
    ("tasks", "nodes", "gpus", "device", "backend"),
    [
        (4, 2, 0, "cpu", None),  # srun -n 4 -N 2
        (4, 2, 2, "cuda:1", None),  # with --gres gpu:2
        (4, 2, 1, "cuda:0", "gloo"),  # with --gpus-per-task 1
        (5, 2, 0, "cpu", "gloo"),
        (5, 2, 4, "cuda:1", "gloo"),
    ],
)
def test_each_task_of_any_srun_is_a_rank_on_a_device_that_it_sees(monkeypatch, tasks, nodes, gpus, device, backend):
    place = {"SLURM_PROCID": "3", "SLURM_NODEID": "1", "SLURM_LOCALID": "1"}
    enter_slurm(monkeypatch, SLURM_NTASKS=str(tasks), SLURM_NNODES=str(nodes), **place)
    with_gpus(monkeypatch, gpus)
    monkeypatch.setattr(L.pytorch.utilities.rank_zero_only, "rank", 0)  # a Trainer sets it for the whole process
    monkeypatch.setattr(L.fabric.utilities.rank_zero.rank_zero_only, "rank", 0)
    trainer = plain_trainer(**launched_processes())
    strategy = trainer.strategy
    assert strategy.launcher.launch(lambda: (strategy.global_rank, strategy.world_size)) == (3, tasks)
    assert (str(strategy.root_device), strategy.process_group_backend) == (device, backend)
    with requeuing(trainer):
        assert signal.getsignal(signal.SIGUSR1) != signal.SIG_DFL


@pytest.mark.parametrize("package", [L.pytorch, pytorch_lightning])
def test_a_fit_needs_one_of_sruns_tasks_for_each_device(monkeypatch, package):
    enter_slurm(monkeypatch, SLURM_NTASKS="2")
    assert cluster_trainer(package, devices=2, **ONE_EPOCH).strategy.launcher.launch(lambda: "ran") == "ran"
    with pytest.raises(SetupError, match="srun started 2 tasks"):
        cluster_trainer(package, devices=3, **ONE_EPOCH).strategy.launcher.launch(lambda: "ran")


@pytest.mark.parametrize(
    ("backends", "gpus", "expected"),
    [("cuda:nccl", 2, "cuda:1"), ("cpu:gloo,cuda:nccl", 0, "None"), ("cpu:gloo,cuda:gloo", 2, "None")],
)
def test_a_group_with_no_backend_named_finds_its_gpu(monkeypatch, backends, gpus, expected):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(dist, "get_backend", lambda: "undefined")
    monkeypatch.setattr(dist, "get_backend_config", lambda: backends)
    for name, value in {"is_available": gpus > 0, "device_count": gpus, "current_device": 0}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    assert str(_group_device()) == expected


def fitted(package, trainer, start, preempted=False):
    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.tensor(start))

        def training_step(self, batch):
            if preempted:
                os.kill(os.getpid(), signal.SIGUSR1)
            return self.w * 1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1.0)

    trainer.fit(model := Model(), [0])
    return model.w.item()


@pytest.mark.parametrize("package", [L.pytorch, pytorch_lightning])
def test_a_preempted_job_is_requeued_and_no_slurm_checkpoint_is_read_or_written(monkeypatch, package):
    enter_slurm(monkeypatch)
    fitted(package, earlier := package.Trainer(**ONE_EPOCH), 100.0)
    earlier.save_checkpoint("hpc_ckpt_1.ckpt")
    assert fitted(package, package.Trainer(**ONE_EPOCH), 0.0) == 99  # what Lightning alone does
    with requeuing():
        assert fitted(package, cluster_trainer(package, **ONE_EPOCH), 0.0, preempted=True) == -1
    assert [path.name for path in Path().glob("*.ckpt")] == ["hpc_ckpt_1.ckpt"]
    assert Path("requeued").read_text() == "requeue 1234\n"
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL


def test_sbatch_without_srun_is_one_process(monkeypatch):
    enter_slurm(monkeypatch, SLURM_NTASKS="4", SLURM_STEP_ID=None)
    trainer = cluster_trainer(devices=1, **ONE_EPOCH)
    assert (trainer.world_size, fitted(L, trainer, 0.0)) == (1, -1)


def wait_for_rank_one(alive):
    kept = _waiting.HEARTBEAT_SECONDS, _waiting.SILENCE_SECONDS
    _waiting.HEARTBEAT_SECONDS, _waiting.SILENCE_SECONDS = (0.02 if alive or dist.get_rank() == 0 else 99), 0.6
    calls = []
    try:
        with WaitingRoom() as room:
            time.sleep(1.2 * room.rank)
            room.wait(lambda: calls.append(1))
    except RuntimeError as error:
        return str(error)
    finally:
        _waiting.HEARTBEAT_SECONDS, _waiting.SILENCE_SECONDS = kept
    return bool(calls)


def test_a_slow_rank_is_waited_for_and_a_silent_one_is_not(two_ranks):
    assert two_ranks(wait_for_rank_one, alive=True) == [True, False]
    assert two_ranks(wait_for_rank_one, alive=False)[0].startswith("Rank 1 has stopped")
