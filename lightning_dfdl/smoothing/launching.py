"""Where a job runs: on the model's device, on a launcher's processes, or on those of a Trainer.

A Trainer lends its processes, devices and precision, and runs no loop. ``Trainer.predict`` would load SLURM's
checkpoints, clear the gradients, and leave the model on the CPU.
"""

import os
import pickle
import re
import sys
import tempfile
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import lightning.pytorch as L
import pytorch_lightning
import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_dfdl._launching import group_exists, in_batch_script, launched_processes, plain_trainer, requeuing
from lightning_dfdl._namespaces import namespace_of
from lightning_dfdl.errors import DFDLError, SetupError
from lightning_dfdl.smoothing.file_format import MARK
from lightning_dfdl.smoothing.job import Job, Results
from lightning_dfdl.smoothing.modules import device_of
from lightning_dfdl.smoothing.precision import Precision

_CPU = torch.device("cpu")


def launch(job: Job, model: nn.Module, trainer: Any) -> Results:
    """Run ``job`` on every rank, and return its result."""
    if trainer is not None:
        _check(trainer)
    with requeuing(trainer):
        if trainer is not None:
            return _on_strategy(job, model, trainer.strategy)
        processes, device = launched_processes(), _accelerator_of(model)
        if processes is None:
            return _run(job, model, device or _single_device(job, model), Precision(), several=False)
        if group_exists():
            return _run(job, model, device or _group_device() or _CPU, Precision(), several=True)
        # A plain .cuda() puts every rank's model on the first GPU, which is no choice of device.
        chosen = device if device is not None and device.index else None
        return _on_strategy(job, model, plain_trainer(**processes).strategy, chosen)


def _accelerator_of(model: nn.Module) -> torch.device | None:
    """Return the accelerator that holds the model, or else that of its last fit, after which Lightning moved it off."""
    trainers = (vars(module).get("_trainer") for module in model.modules())
    fitted = (one.strategy.root_device for one in trainers if isinstance(one, L.Trainer | pytorch_lightning.Trainer))
    return next((device for device in (device_of(model), *fitted) if device and device.type != "cpu"), None)


def _group_device() -> torch.device | None:
    """Return the GPU with which this rank joined an NCCL group."""
    if "nccl" not in dist.get_backend_config() or not torch.cuda.is_available():  # also where no backend was named
        return None
    index = torch.cuda.current_device() or int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
    return getattr(dist.group.WORLD, "bound_device_id", None) or torch.device("cuda", index)


def _single_device(job: Job, model: nn.Module) -> torch.device:
    """For a model on no accelerator: the device of a file that it resumes, or of its data if it has no weights."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if job.out is not None and available.get(stored := _stored_device(job.out)):
        return torch.device(stored)
    if device_of(model) is None and isinstance(x := job.examples[0][0], Tensor):
        return x.device
    if job.progress and available["cuda"]:
        print("Certifying on the CPU, where the model is. For the GPU, pass model.cuda().", file=sys.stderr)
    return _CPU


def _stored_device(out: Path) -> str:
    with suppress(OSError):
        for path in (out, *(one for one in out.parent.iterdir() if one.match(f"{out.stem}.*{out.suffix}"))):
            if path.is_file():
                with path.open(errors="replace") as file:
                    found = re.search(rf"{MARK} .* device=(\w+)", file.readline(4096))
                return found[1] if found else ""
    return ""


def _check(trainer: Any) -> None:
    if not isinstance(trainer, L.Trainer | pytorch_lightning.Trainer):
        raise SetupError(f"trainer must be a Lightning Trainer, got {type(trainer).__name__}. Or leave it out.")
    kinds, strategy = namespace_of(trainer).strategies, trainer.strategy
    if isinstance(strategy, kinds.DeepSpeedStrategy) or not isinstance(
        strategy, kinds.SingleDeviceStrategy | kinds.DDPStrategy
    ):
        raise SetupError(
            f"certify needs a whole copy of the model on each device, which {type(strategy).__name__} does not give. "
            'Use a Trainer with strategy="ddp".'
        )
    if trainer.limit_predict_batches == 0:
        raise SetupError("The Trainer is set to predict nothing. Leave its limit_predict_batches at the default.")
    by_slurm = type(getattr(strategy, "cluster_environment", None)).__name__ == "SLURMEnvironment"
    if by_slurm and in_batch_script() and trainer.world_size > 1 and not group_exists():
        raise SetupError(
            f"The Trainer would wait for {trainer.world_size} tasks, and sbatch started only this one. "
            "Start the script with srun, or leave trainer out."
        )


def _run(job: Job, model: nn.Module, device: torch.device, precision: Precision, *, several: bool) -> Results:
    device = torch.empty(0, device=device).device  # with its index
    current = (_group_device() if several else None) or device  # NCCL sends objects through the current GPU
    with torch.cuda.device(current) if current.type == "cuda" else nullcontext():
        return job(model, device, precision, several=several)


def _on_rank(job: Job, model: nn.Module, strategy: Any, device: torch.device | None) -> Results:
    several = strategy.world_size > 1
    if several and not group_exists():
        strategy.setup_environment()
    precision = Precision.of_trainer(strategy.precision_plugin)
    return _run(job, model, device or strategy.root_device, precision, several=several)


def _on_spawned_rank(job: Job, strategy: Any, handover: Path, model: nn.Module) -> None:
    """Hand the outcome over in a file, since the launcher's queue blocks on more than a pipe holds."""
    outcome: Results | DFDLError
    try:
        strategy.set_world_ranks()
        outcome = _on_rank(job, model, strategy, None)
    except DFDLError as error:
        outcome = error
    if strategy.local_rank == 0:
        handover.write_bytes(pickle.dumps(outcome))


def _on_strategy(job: Job, model: nn.Module, strategy: Any, device: torch.device | None = None) -> Results:
    launcher = strategy.launcher
    results: Results | DFDLError
    if launcher is None or strategy.world_size == 1 or group_exists():
        results = _on_rank(job, model, strategy, device)
    elif getattr(launcher, "_start_method", None) is None:
        results = launcher.launch(_on_rank, job, model, strategy, device)
    else:
        with tempfile.TemporaryDirectory(prefix="dfdl-") as folder:
            handover = Path(folder) / "outcome.pickle"
            launcher.launch(partial(_on_spawned_rank, job, strategy, handover), model)
            results = pickle.loads(handover.read_bytes())
    if isinstance(results, DFDLError):
        raise results
    return results
